"""The options that give a quantised tensor's scale and zero point."""

from typing import Any

import click
import numpy as np

from .. import _files
from .._dtypes import NDArray
from .._files.scaling import Scale
from .inputs import options


def _numbers_option(_: object, __: object, text: str | None) -> NDArray | None:
    if text is None:
        return None
    if text.lower().endswith(".npy"):
        return np.asarray(_files.load(text, mmap=True))
    try:
        return np.array([float(word) for word in text.strip("()[] ").split(",")]).squeeze()
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is neither numbers nor a .npy file; write 0.5, or 0.5,0.25 with --axis"
        ) from None


scale_options = options(
    click.option(
        "--scale",
        callback=_numbers_option,
        metavar="NUMBERS",
        help="Of the quantised side: a number, or with --axis a list or a .npy file.",
    ),
    click.option(
        "--zero-point", callback=_numbers_option, metavar="NUMBERS", help="Likewise; by default 0."
    ),
    click.option("--axis", type=int, metavar="N", help="The logical axis that they vary along."),
    click.option(
        "--block-size",
        type=click.IntRange(min=1),
        metavar="N",
        help="There is one for each block of so many along --axis.",
    ),
)


def take_scale(given: dict[str, Any]) -> Scale | None:
    """Removes the values of `scale_options` from a command's arguments."""
    return Scale.given(*map(given.pop, Scale._fields))
