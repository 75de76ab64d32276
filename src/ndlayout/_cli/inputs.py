"""The options that describe an input file, choose its tensors and give their scales."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import click
import numpy as np

from .. import _files
from .._dtypes import DType, NDArray
from .._files import conventions, gguf, raw, text
from .._files.describe import Description
from .._files.scaling import Scale
from .._files.selection import chosen
from .._files.tensors import Contents
from .terminal import dtype_option, shape_option, size_option

_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
FILE_OR_FOLDER = click.Path(path_type=Path)


def options(*each: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    """Several options as one decorator."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(each), command)


# Their values are the fields of `Input`.
input_options = options(
    click.option("--from", "held", metavar="FORMAT", help="IN holds memory in this format."),
    click.option("--shape", callback=shape_option, metavar="1,3,8,8", help="Its logical shape."),
    click.option("--from-dtype", callback=dtype_option, metavar="DTYPE", help="Its dtype."),
    click.option(
        "--offset", callback=size_option, metavar="BYTES", help="Where it starts in a raw dump."
    ),
    click.option(
        "--only", multiple=True, metavar="GLOB", help="Choose the tensors with such names."
    ),
    click.option("--skip", multiple=True, metavar="GLOB", help="Choose all but these."),
)

convention_option = click.option(
    "--convention",
    type=click.Choice(conventions.NAMES),
    metavar="NAME",
    help="Whose quantised checkpoint it is, if no config says, as in gptq_v2.",
)


class Input(NamedTuple):
    path: Path
    held: str | None  # --from. The options' names are hashed into journals, so they must stay
    shape: tuple[int, ...] | None
    from_dtype: DType | None
    offset: int | None
    only: Sequence[str]
    skip: Sequence[str]

    @property
    def description(self) -> Description:
        return Description(self.held, self.shape, self.from_dtype, self.offset)

    @property
    def format(self) -> ModuleType:
        """A GGUF file keeps its names and shapes for a command that only asks about its dtype."""
        named = _files.format_of(self.path)
        return named if named is gguf else _files.format_of(self.path, self.description)

    def of_entry(self, path: Path) -> "Input":
        """The whole description is for a file that was named on its own."""
        return self._replace(only=(), skip=()) if path == self.path else self.among_many(path)

    def among_many(self, path: Path) -> "Input":
        """A shape, dtype or offset is only for the files that lack their own."""
        kind = _files.format_of(path)
        shape, dtype = (self.shape, self.from_dtype) if kind in (raw, text) else (None, None)
        return Input(path, self.held, shape, dtype, self.offset if kind is raw else None, (), ())

    @contextmanager
    def opened(self, weights: bool | str = False) -> Iterator[tuple[Contents, list[str]]]:
        """Its tensors, and the names of the chosen ones."""
        with _files.opened(
            self.path,
            False,
            *self.description,
            choose=lambda contents: self.chosen(contents.tensors),
            weights=weights,
        ) as contents:
            yield contents, self.chosen(contents.tensors)

    def chosen(
        self, names: Collection[str], partners: Mapping[str, str] | None = None
    ) -> list[str]:
        """A pattern that matches one of two `partners` is for both."""

        return chosen(names, self.only, self.skip, (partners or {}).items())


def numbers_option(_: object, __: object, text: str | None) -> NDArray | None:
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
        callback=numbers_option,
        metavar="NUMBERS",
        help="Of the quantised side: a number, or with --axis a list or a .npy file.",
    ),
    click.option(
        "--zero-point", callback=numbers_option, metavar="NUMBERS", help="Likewise; by default 0."
    ),
    click.option("--axis", type=int, metavar="N", help="The logical axis that they vary along."),
    click.option(
        "--block-size",
        type=click.IntRange(min=1),
        metavar="N",
        help="There is one for each block of so many along --axis.",
    ),
)


def take_scale(arguments: dict[str, Any]) -> Scale | None:
    """Removes the values of `scale_options` from a command's arguments."""
    return Scale.checked(*map(arguments.pop, Scale._fields))
