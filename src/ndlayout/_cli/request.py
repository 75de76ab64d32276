"""The running command, as a transaction records it."""

import json
import os
from pathlib import Path

import click
import numpy as np

from .._files.journal import Request, entry_of
from .._platform import command_line
from .terminal import ARGUMENTS


def this_request(folder: Path) -> Request:
    """For a transaction in `folder`. Its key is the same however and wherever it is typed."""

    def plain(value: object) -> object:
        if isinstance(value, Path):
            entry, root = entry_of(value), os.path.realpath(folder)
            return (entry.relative_to(root) if entry.is_relative_to(root) else entry).as_posix()
        return value.tolist() if isinstance(value, np.ndarray) else str(value)

    context = click.get_current_context()
    meaning = json.dumps([context.info_name, context.params], default=plain, sort_keys=True)
    typed = command_line(["ndlayout", *context.meta[ARGUMENTS]])
    return Request.here(typed, meaning)
