"""Text dumps: a value on each line, or rows of them. NumPy parses the numbers."""

import math
import re
from functools import partial

import numpy as np

from .. import _dtypes
from .._dtypes import DType, NDArray
from .._layout import Layout
from .._layout.errors import as_shape
from .._layout.layout import describe, resolve
from .describe import Description, as_physical
from .errors import quoted
from .reader import Reader
from .tensors import UNNAMED, Contents, Tensor

EXTENSIONS: tuple[str, ...] = ".txt", ".csv", ".tsv"

# Neither a spreadsheet's #N/A nor an old C library's 1.#INF starts one.
_COMMENT = re.compile(r"(?://|#(?<!\d\.#)(?!N/A|DIV/0!|[A-Z]{3,5}[!?])).*")


def read(reader: Reader, description: Description) -> Contents:
    """`description.dtype` is that of the numbers. With a shape, the lines' lengths mean nothing."""
    text = _COMMENT.sub("", reader.path.read_text(encoding="utf-8-sig", errors="replace"))
    # printf loops leave a separator at the end of a row.
    separators = ";,\t" if reader.path.suffix.lower() == ".tsv" else ";,"
    separator = next((mark for mark in separators if mark in text), None)
    lines = enumerate((line.rstrip().removesuffix(separator or "") for line in text.split("\n")), 1)
    # A spreadsheet writes a blank row as its separators.
    rows = {number: line for number, line in lines if line.strip(separator)}
    if not rows:
        raise ValueError("it has no numbers; write the dump again")
    values = _numbers(rows, separator, description.dtype)
    if separator == "," and "." not in text:
        _check_commas(rows, values.size, description)
    shape = (
        description.layout.shape if isinstance(description.layout, Layout) else description.shape
    )
    if shape is None:
        values = values.reshape(_shape(rows, separator))
    else:
        layout = resolve(description.layout or "C", as_shape(shape), _dtypes.size_of(values.dtype))
        if not layout._form.bounds()[1] <= values.size <= layout.span:
            raise ValueError(
                f"it has {values.size:,} values, but {describe(layout)} with shape {layout.shape} "
                f"needs {layout.span:,}; check the format and shape="
            )
    return Contents({UNNAMED: as_physical(Tensor.of(values), description)}, named=False)


def _check_commas(rows: dict[int, str], count: int, description: Description) -> None:
    """1,5 may be one number or two."""
    pairs = {number: row.partition(",")[2] for number, row in rows.items() if "," in row}
    if not pairs or not all(rest[:1].isdigit() and "," not in rest for rest in pairs.values()):
        return
    are_integers = description.dtype is not None and _dtypes.is_integer(description.dtype)
    are_counted = description.shape is not None and math.prod(as_shape(description.shape)) == count
    if len(pairs) < len(rows) or not (are_integers or are_counted):
        raise ValueError(
            f"line {min(pairs)}, {quoted(rows[min(pairs)][:40])}, may have a decimal comma; write "
            "decimal points, or if it has two columns, pass shape= or an integer dtype="
        )


def _numbers(rows: dict[int, str], separator: str | None, dtype: DType | None) -> NDArray:
    cells = (separator or " ").join(rows.values())
    wide: DType = np.dtype(np.float64)
    if not any(mark in cells for mark in ".eEnN") and (dtype is None or _dtypes.is_integer(dtype)):
        wide = np.dtype(np.uint64 if dtype == np.uint64 else np.int64)
    parse = partial(np.loadtxt, dtype=wide, delimiter=separator, comments=None, quotechar='"')
    try:
        values: NDArray = parse([cells], ndmin=1)
    except ValueError:
        for number, row in rows.items():
            try:
                parse([row])
            except ValueError as error:
                reason = str(error).partition(" at row ")[0][:200]
                raise ValueError(
                    f"line {number}: {reason}. Write UTF-8 with one kind of separator, decimal "
                    "points, no empty cell, and # before a heading; or for a raw dump, pass dtype= "
                    "and an offset of 0"
                ) from None
        raise
    if dtype is None or dtype == wide:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    is_exact = _dtypes.is_integer(dtype) or dtype.kind == "b"
    if is_exact and (lost := cast.astype(wide) != values).any():
        raise ValueError(
            f"value {lost.argmax() + 1}, {values[lost.argmax()]}, does not fit {dtype}; choose "
            "another dtype="
        )
    return cast


def _shape(rows: dict[int, str], separator: str | None) -> tuple[int, ...]:
    """Rows make a matrix, unless they only wrap a list, so that the last is short."""
    widths = {number: len(row.split(separator)) for number, row in rows.items()}
    first, last = min(rows), max(rows)
    odd = next((number for number, width in widths.items() if width != widths[first]), None)
    if odd and (odd != last or widths[odd] > widths[first]):
        raise ValueError(
            f"line {odd} has {widths[odd]} values, but line {first} has {widths[first]}; mend it, "
            "or pass shape= to read them all in turn"
        )
    return (-1,) if odd or 1 in (widths[first], len(rows)) else (len(rows), widths[first])
