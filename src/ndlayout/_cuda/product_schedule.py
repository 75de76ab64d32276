"""Plans a pass with a "dot" node as one kernel, which suits a few tokens.

A block of threads has a strip of rows and a tile of tokens. A thread has one of those rows, and
every so many of its periods: a *share*. So all threads run the same code, with constant shifts.
"""

from collections.abc import Sequence

from .._core import packed_words
from .._expr import Expr
from .._layout import Layout
from .._lower import NoKernel
from .._lower.dot import EXPERTS, Dot, access_of, pitch_of
from .._symbols import fixed, gcd
from .calls import Call, Code
from .schedule import ceiling_power
from .spec import WARP, Access, ProductSpec, parameters

_THREADS = 256
_LEAST_ROWS = 8  # of a strip. They share their loads of tokens.
_MOST_TOKENS = 4  # in a tile


def product_call(node: Expr, layouts: Sequence[Layout], alignments: Sequence[int | None]) -> Call:
    """The operands are the result, and then the node's arguments."""
    dot: Dot = node.value
    period, tokens, rows = dot.period, layouts[1].shape[0], layouts[2].shape[1]
    dtypes, count = [node.dtype, *[arg.dtype for arg in node.args]], len(period.fields)
    readings = [access_of(*field) for field in zip(layouts[2:], dtypes[2:], period.fields)]
    assert all(readings) and not dot.along_rows
    fields, pitches = zip(*filter(None, readings))
    periods, tail = divmod(dot.columns, len(period.values))
    fields = tuple([f._replace(last=f.last if tail else 0, is_by_bytes=False) for f in fields])

    # In bytes: where each operand starts, and its strides.
    places = [
        (layout._form.base * dtype.itemsize, pitch_of(layout) * dtype.itemsize)
        for layout, dtype in zip(layouts, dtypes)
    ]
    places[2 : 2 + count] = pitches
    accesses, sizes = [], dict[tuple[object, ...], int]()
    for operand, (alignment, (start, *strides)) in enumerate(zip(alignments, places)):
        is_field, size = 2 <= operand < 2 + count, dtypes[operand].itemsize
        size = 1 if is_field else size
        if alignment and (is_field or operand == 1):
            alignment = fixed(gcd(alignment, start, *strides))
        elif alignment:
            alignment = min(alignment, size)
        width = max((alignment or 1) // size, 1)
        accesses.append(Access(size, (None,) * len(strides), operand, width, alignment))
        sizes |= {("stride", operand, n): stride // size for n, stride in enumerate(strides)}

    tile = 1 if EXPERTS in dot.extras else ceiling_power(tokens, _MOST_TOKENS)
    # Where neighbouring rows share a line, a whole warp goes across them.
    is_by_columns = any(field.width for field in fields)
    threads, least = (2 * _THREADS, WARP) if is_by_columns else (_THREADS, _LEAST_ROWS)
    shares = ceiling_power(-(-dot.columns // len(period.values)), threads // least)
    strip = max(_THREADS // shares, least)
    spec = ProductSpec(
        period, fields, tail, tuple(dtypes), dot.extras, tuple(accesses), strip, shares, tile
    )
    tiles = -(-tokens // tile)
    if (blocks := tiles * -(-rows // strip)) >= 1 << 31:
        raise NoKernel(f"{tokens} tokens of {rows} results are more than one launch can cover")
    sizes |= {("rows",): rows, ("tokens",): tokens, ("tiles",): tiles, ("periods",): periods}
    words = [sizes[key] for key in parameters(spec) if key in sizes]

    def describe() -> list[str]:
        return [f"{strip} rows by {tile} tokens; blocks: {blocks} of {spec.threads} threads"]

    starts = tuple([start for start, *_ in places])
    return Call(Code(spec, b""), blocks, starts, packed_words(*words), len(words), 1, describe)
