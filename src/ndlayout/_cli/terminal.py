"""Arguments from the terminal, and text and progress to it."""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import click

from .. import _dtypes
from .._text import aligned, printable

# Here a number counts bits, as it does in ML. In NumPy's "i8" it counts bytes.
_KINDS = {"i": "int", "s": "int", "u": "uint", "f": "float", "fp": "float", "c": "complex"}
_DTYPE_WORDS = {
    "half": "float16",
    "float": "float32",
    "single": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    **{
        f"{prefix}{word}": name
        for prefix in ("", "f8", "f8_", "fp8", "fp8_", "float8_")
        for word, name in [
            ("e4m3", "float8_e4m3fn"),
            ("e4m3fn", "float8_e4m3fn"),
            ("e5m2", "float8_e5m2"),
            ("e8m0", "float8_e8m0fnu"),
        ]
    },
    **dict.fromkeys(["e2m1", "fp4", "float4"], "float4_e2m1fn"),
}
ARGUMENTS = "ndlayout.arguments"  # in click's `meta`
BAD_INPUT = OSError, ValueError, TypeError, MemoryError, ImportError
# Where a message asks for one of the library's keywords, as in "pass shape=".
_OPTIONS = {"dtype": "--from-dtype"} | {
    keyword: f"--{keyword.replace('_', '-')}"
    for keyword in (
        *("scale", "zero_point", "axis", "block_size"),
        "shape",
        "offset",
        "scales",
        "min_cosine",
        "min_sqnr",
    )
}
_KEYWORD = re.compile(rf"(?<= )({'|'.join(_OPTIONS)})=(?=[ ,;.]|$)")
_FLAG = re.compile(r"(?<= )(lossy|decode|extract|stored)=True")
_VALUED = re.compile(r"(?<!\S)(convention|only|encode|imatrix|like|size)=([^\s,;]?)")
_UNLIMITED = 10_000  # columns
_UNITS = {"": 1} | {
    f"{letter}{kind}": base**power
    for power, letter in enumerate("kmgt", 1)
    for kind, base in [("", 1000), ("i", 1024)]
}


def shape_option(_: object, __: object, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    inside = text.strip().removeprefix("torch.Size").strip("()[] ").removesuffix(",")
    words = re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*|\s+", inside) if inside else []
    if not all(word.isascii() and word.isdigit() for word in words):
        raise click.BadParameter(f"{text!r} is not a shape; write it as 1,3,8,8 or 1x3x8x8")
    return tuple(map(int, words))


def dtype_option(_: object, __: object, text: str | None) -> _dtypes.DType | None:
    if text is None:
        return None
    name = re.sub(r"^(torch|numpy|np)\.", "", text.strip().lower())
    name, note = _DTYPE_WORDS.get(name, name), ""
    if (short := re.fullmatch(r"([a-z]+)(\d+)", name)) and short[1] in _KINDS:
        name, note = _KINDS[short[1]] + short[2], f"the number in {text!r} counts bits, and "
    try:
        return _dtypes.resolve(name)
    except TypeError as error:
        raise click.BadParameter(f"{note}{error}") from None


def size_option(_: object, __: object, text: str | None) -> int | None:
    """A number of bytes, such as 4096, 0x1000, 4KiB or 1.5GB."""
    if text is None:
        return None
    word = text.strip().lower()
    if re.fullmatch(r"0x[0-9a-f]+", word):
        return int(word, 16)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?)?b?", word, re.ASCII)
    if not match or (size := Fraction(match[1]) * _UNITS[match[2] or ""]).denominator != 1:
        raise click.BadParameter(
            f"{text!r} is not a number of bytes; write it as 4096, 0x1000, 4KiB or 2GB"
        )
    return int(size)


def as_argument(path: Path) -> str:
    """So that a printed command does not take it for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def explained(error: Exception) -> str:
    """In one line, and in the command's terms."""
    if isinstance(error, OSError):
        return f"{str(error.filename)!r}: {error.strerror}" if error.filename else str(error)
    message = _VALUED.sub(lambda m: f"--{m[1]} {m[2]}".rstrip(), _FLAG.sub(r"--\1", str(error)))
    return _KEYWORD.sub(lambda keyword: _OPTIONS[keyword[1]], message) or "out of memory"


def print_by_heading(rows: Sequence[Mapping[str, str]]) -> None:
    """A column with nothing in it would only crowd the others."""
    columns = dict.fromkeys(heading for row in rows for heading in row)
    headings = [heading for heading in columns if any(row.get(heading) for row in rows)]
    if rows:
        print_table(headings, ([row.get(heading, "") for heading in headings] for row in rows))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    lines = aligned([list(headings), *cells])
    # In a pipe there is no limit, so that a name is never wrapped for grep.
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED
    if all(line.isascii() and len(line) <= room for line in lines):
        lines[0] = click.style(lines[0], bold=True)
    else:
        lines = _fitted(headings, cells, room)
    click.echo("\n".join(lines))


def _fitted(headings: Sequence[str], rows: Iterable[Sequence[str]], width: int) -> list[str]:
    """rich folds cells and knows how wide any character is, but is slow to load."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=width)
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


@contextmanager
def progress_bar(verb: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives the function that advances it. It goes to standard error, and is erased at the end."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress  # slow to load

    bar = progress.Progress(
        verb,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    with bar:
        yield partial(bar.advance, bar.add_task(verb, total=total))
