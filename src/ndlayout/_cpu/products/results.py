"""Writes a block's totals, with the bias, in the result's dtype."""

import numpy as np

from ..._llvm.casts import as_stored, cast, element_of
from ..._llvm.ir import Vector
from ..._lower.dot import BIAS, EXPERTS
from .operands import copy
from .spec import Word
from .walk import Walk

_F32 = np.dtype(np.float32)


def write(walk: Walk) -> None:
    b, args, spec = walk.b, walk.operands, walk.spec
    with b.loop(0, walk.tokens) as token:
        position = b.scalar("add", walk.token, token)
        row = args.number(args.listed(position)) if EXPERTS in spec.extras else position
        row = b.scalar("mul", b.scalar("mul", row, args[Word.OUTPUTS]), spec.dtype.itemsize)
        row = args.address(0, b.scalar("add", args[Word.OUT_FIRST], row))
        with (
            b.loop(walk.first_unit, walk.end_unit) as unit,
            b.loop(0, walk.strips * spec.vectors) as n,
        ):
            totals = walk.totals(unit, b.scalar("udiv", n, spec.vectors), token)
            value = b.get(walk.variable(totals, b.scalar("urem", n, spec.vectors)))
            if spec.along_rows:
                first = b.scalar(
                    "add", b.scalar("mul", unit, walk.length), b.scalar("mul", n, walk.lanes)
                )
            else:
                first = walk.first_row(unit, n)
            _write_vector(walk, row, first, value)


def _write_vector(walk: Walk, row: str, first: str, value: Vector) -> None:
    """Lane by lane if those are spread, or go past the last column."""
    b, args, dtype = walk.b, walk.operands, walk.spec.dtype
    spare = b.stack_slot(walk.vector_bytes)
    count = b.scalar("smin", b.scalar("sub", args[Word.OUTPUTS], first), walk.lanes)
    is_whole = b.every(
        [b.scalar("icmp eq", count, walk.lanes), b.scalar("icmp eq", walk.spread, 1)]
    )
    if (bias_dtype := walk.spec.bias) is not None:
        matrix = b.scalar("mul", walk.matrix, args[Word.BIAS_PITCH])
        start = b.scalar("add", matrix, b.scalar("mul", first, bias_dtype.itemsize))
        source = b.advance(walk.extra(BIAS, Word.BIAS_FIRST), start)
        with b.unless(is_whole):
            copy(b, element_of(bias_dtype), count, (spare, 1), (source, walk.spread))
        bias = b.load(b.choose(is_whole, source, spare, "ptr"), element_of(bias_dtype), walk.lanes)
        value = b.op("fadd", value, cast(b, bias, bias_dtype, _F32, walk.target))
    value = as_stored(b, cast(b, value, _F32, dtype, walk.target), dtype)
    to = b.advance(row, b.scalar("mul", first, dtype.itemsize))
    b.store(b.choose(is_whole, to, spare, "ptr"), value)
    with b.unless(is_whole):
        copy(b, value.element, count, (to, walk.spread), (spare, 1))
