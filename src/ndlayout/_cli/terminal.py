"""Arguments from the terminal, and text to it."""

import re
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .. import _dtypes


def shape_option(_: object, __: object, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    words = [word for word in re.split(r"[,xX\s]+", text.strip().strip("()[]")) if word]
    if not all(word.isascii() and word.isdigit() for word in words):
        raise click.BadParameter(f"{text!r} is not a shape; write it as 1,3,8,8 or 1x3x8x8")
    return tuple(map(int, words))


def dtype_option(_: object, __: object, text: str | None) -> _dtypes.DType | None:
    try:
        return None if text is None else _dtypes.resolve(text.lower())
    except TypeError as error:
        raise click.BadParameter(str(error)) from None


def printable(text: str) -> str:
    """Names from a file must not move the cursor or start an escape sequence."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:  # so that a name is never wrapped for grep
        console = Console(width=10_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(map(str.rstrip, captured.get().splitlines())))
