"""A progress bar, where someone is watching."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


@contextmanager
def progress_bar(verb: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives the function that advances it. It goes to standard error, and is erased at the end."""
    bar = progress.Progress(
        verb,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task(verb, total=total)
    if bar.disable:  # some releases print an empty line even so
        yield lambda _: None
        return
    with bar:
        yield partial(bar.advance, task)
