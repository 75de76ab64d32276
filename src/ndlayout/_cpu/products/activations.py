"""The kernels that get tokens ready. Their operands are the scratch memory, and what they read."""

import numpy as np

from ..._llvm.casts import cast, element_of
from ..._llvm.elementary import multiply_add
from ..._llvm.ir import Builder, Vector, constant, like
from ..._llvm.target import Target
from ..._lower.dot import BLOCK
from .operands import Operands, copy
from .spec import BASE, TOP_DIGIT, ActivationSpec, Record, Word

_WHOLE = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the low bits


def sorting() -> Builder:
    """A counting sort."""
    args = Operands(b := Builder(), 0)
    experts, tokens = args.address(1, args[Word.EXPERTS_FIRST]), args[Word.TOKENS]
    end = b.scalar("add", args[Word.MATRICES], 1)

    def counted(token: str, by: int) -> str:
        place = args.start(args.number(b.advance(experts, b.scalar("mul", token, 4))))
        args.set_number(place, count := b.scalar("add", args.number(place), by))
        return count

    with b.loop(0, end) as matrix:
        args.set_number(args.start(matrix), "0")
    with b.loop(0, tokens) as token:
        counted(token, 1)
    with b.loop(1, end) as matrix:
        places = args.start(b.scalar("sub", matrix, 1)), args.start(matrix)
        args.set_number(places[1], b.scalar("add", *map(args.number, places)))
    with b.loop(0, tokens) as turn:
        token = b.scalar("sub", b.scalar("sub", tokens, 1), turn)
        args.set_number(args.listed(counted(token, -1)), token)
    return b


def records(spec: ActivationSpec, target: Target) -> Builder:
    """A task is a token. Zeros fill up its last blocks."""
    args = Operands(b := Builder(), 0)
    length, size, element = len(spec.order), spec.dtype.itemsize, element_of(spec.dtype)
    spare, nbytes = b.stack_slot(length * size), b.scalar("mul", args[Word.INNER], size)
    with b.loop("%first", "%end") as position:
        token = args.number(args.listed(position)) if spec.is_sorted else position
        row = b.scalar("add", args[Word.X_FIRST], b.scalar("mul", token, args[Word.X_PITCH]))
        row = args.address(1, row)
        with b.loop(0, nbytes, length * size) as at:
            source, left = b.advance(row, at), b.scalar("sub", nbytes, at)
            with b.when(is_short := b.scalar("icmp slt", left, length * size), rare=True):
                b.store(spare, constant(element, [0] * length))
                copy(b, element, b.scalar("udiv", left, size), (spare, 1), (source, 1))
            source = b.choose(is_short, spare, source, "ptr")
            block = b.scalar("udiv", at, BLOCK * size)
            for first in range(0, length, BLOCK):
                x = b.load(b.advance(source, first * size), element, BLOCK)
                x = cast(b, x, spec.dtype, np.dtype(np.float32), target)
                to = args.record(
                    b.scalar("add", block, first // BLOCK), position, spec.record.nbytes
                )
                if spec.record.digits:
                    order = [column - first for column in spec.order[first : first + BLOCK]]
                    _store_digits(b, to, x, spec.record, order)
                else:
                    b.store(to, x)
    return b


def _store_digits(b: Builder, to: str, x: Vector, record: Record, order: list[int]) -> None:
    """A NaN becomes the scale. So does an infinity, and then only its own digit is not 0."""
    sizes = b.intrinsic("fabs", x)
    peak = b.convert("bitcast", _of_groups(b, "smax", b.bits_of(sizes), BLOCK), "float")
    b.store(b.advance(to, record.scale), b.op("fmul", peak, 1 / TOP_DIGIT))
    peaks = b.shuffle(peak, None, [0] * BLOCK)
    units = b.intrinsic("copysign", like(x, 1.0), x)
    rest = b.select(b.compare("oeq", sizes, peaks), units, b.op("fdiv", x, peaks))
    sums = None
    for digit in range(record.digits):
        rest = b.op("fmul", rest, BASE if digit else TOP_DIGIT)
        moved = b.op("fadd", rest, _WHOLE)
        whole = b.op("fsub", moved, _WHOLE)
        rest, codes = b.op("fsub", rest, whole), b.convert("trunc", b.bits_of(moved), "i8")
        b.store(b.advance(to, BLOCK * digit), b.shuffle(codes, None, order))
        total = _of_groups(b, "fadd", whole, record.group)
        sums = multiply_add(b, total, float(BASE) ** -digit, sums) if sums else total
        starts = b.convert("fptosi", b.op("fmul", total, -record.zero), "i32")
        starts = starts._replace(name=b.pure(f"freeze {starts}"))
        for group in range(total.lanes if record.zero else 0):
            b.store(b.advance(to, record.start(group, digit)), b.shuffle(starts, None, [group]))
    if record.has_sums and sums:
        b.store(b.advance(to, record.sum(0)), sums)


def _of_groups(b: Builder, op: str, x: Vector, size: int) -> Vector:
    """A lane for each so many."""
    for half in (size >> n for n in range(1, size.bit_length())):
        low = [n for n in range(x.lanes) if not n & half]
        parts = b.shuffle(x, None, low), b.shuffle(x, None, [n + half for n in low])
        x = b.intrinsic(op, *parts) if op == "smax" else b.op(op, *parts)
    return x
