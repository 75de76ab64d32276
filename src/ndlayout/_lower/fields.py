"""Restates a stage with packed operands in whole bytes, so that no back end meets one.

A packed element is a bit field in a *group*: the fewest elements that fill whole bytes. Its *phase*
is its place there. An expression cuts it out of the group's bytes, or joins fields into them.

A nest is split until each packed operand moves by whole groups, but for one short loop that goes
through the phases:

    int8 (3, 5) in F order to int4     rows 0 and 2: 2 groups, and a lone field of phase 0
                                       row 1: a lone field of phase 1, and 2 groups

Lone fields are merged into their bytes in a stage for each phase, so two threads never write to
one byte.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import TypeAlias, TypeVar

import numpy as np

from .._dtypes import DType, Packing, is_floating, is_packed, limits_of, packing_of
from .._expr import Expr, Op, cast, constant, load, loads, rewrite, walk
from .._layout.axis import Offsets
from .._symbols import fixed, gcd, minimum
from . import NoKernel
from .nest import Loop, Nest
from .stage import PHASES, Stage, itemsizes_of

MOST_NESTS = 256

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
Packings: TypeAlias = Mapping[int, Packing]  # by the operand's place in a nest
_Column: TypeAlias = tuple[int, list[int], list[Offsets]]  # an operand's offset, strides and rows
_T = TypeVar("_T")


def in_bytes(stage: Stage) -> list[Stage]:
    """A packed destination must be the only one, and that of no reduction."""
    if not any(is_packed(node.dtype) for node in walk(stage.outputs)):
        return [stage]
    return list(map(_reading, _writing(stage) if is_packed(stage.outputs[0].dtype) else [stage]))


def packed_sources(outputs: Sequence[Expr], first_source: int) -> Packings:
    packed = (node for node in loads(outputs) if is_packed(node.dtype))
    return {first_source + node.value: packing_of(node.dtype) for node in packed}


def regular_terms(kept: Sequence[Nest], reduced: Sequence[Nest], packed: Packings) -> list[Nest]:
    """A reduction's boxes of terms, cut so that `in_bytes` need not part one result's terms."""
    phases = {tuple(fixed(box.offsets[n] % p.items) for n, p in packed.items()) for box in kept}
    alike = len(phases) == 1 and all(_keeps_phase(box, packed) for box in kept)
    walks = alike or all(p.items == 2 for p in packed.values())
    there, back = (Nest(tuple(sign * offset for offset in kept[0].offsets)) for sign in (1, -1))
    return _limited(
        (part._replace(loops=(step, *part.loops)) if step else part).times(back)
        for box in reduced
        for part, step in _split(box.times(there), packed, walks)
    )


# Stages


def _writing(stage: Stage) -> Iterator[Stage]:
    """Whole groups get each source once for each phase. Lone fields read the destination."""
    (output,), (written, *sources) = stage.outputs, stage.operands
    packing, count = packing_of(output.dtype), len(sources)
    read, nests = range(1, 1 + count), dict[int | None, list[Nest]]()
    for part, step in _limited(
        p for nest in stage.nests for p in _split(nest, {0: packing}, fills=True)
    ):
        phase = None if step else fixed(part.offsets[0] % packing.items)
        bytes_ = range(packing.nbytes) if phase is None else packing.bytes_of(phase)
        columns = [_byte(part, 0, packing, byte) for byte in bytes_]
        moves = step.strides if step else (0,) * (1 + count)
        for times in range(packing.items if step else 1):
            columns += [_column(part, n, times * moves[n]) for n in read]
        if phase is not None:
            columns += columns[: len(bytes_)]
        nests.setdefault(phase, []).append(_from_columns(part, columns))

    def code(copy: int) -> Expr:
        moved = {node: load(node.value + copy * count, node.dtype) for node in loads([output])}
        return Expr(Op.VIEW, _UINT8, *rewrite([output], moved.get))

    for phase, parts in nests.items():
        if phase is None:
            fields = {own_phase: code(own_phase) for own_phase in range(packing.items)}
            outputs = tuple(_joined(fields, packing, byte) for byte in range(packing.nbytes))
            title, operands = f"groups of {packing.items} elements", sources * packing.items
        else:
            outputs = tuple(
                _joined({phase: code(0)}, packing, byte, old=load(count + n, _UINT8))
                for n, byte in enumerate(packing.bytes_of(phase))
            )
            title, operands = "lone fields", sources + [written] * len(outputs)
        used = (*[written] * len(outputs), *operands)
        yield Stage(title, used, outputs, itemsizes_of(outputs), parts, overwrites=phase is None)


def _reading(stage: Stage) -> Stage:
    """A packed source becomes the bytes of its groups, and an operand for its phases."""
    first = len(stage.operands) - len(loads(stage.outputs))
    packed, operands = packed_sources(stage.outputs, first), list(stage.operands)
    fields = {}
    for number, packing in packed.items():
        added = [load(len(operands) - first + n, _UINT8) for n in range(packing.nbytes)]
        operands += [*[stage.operands[number]] * (packing.nbytes - 1), PHASES]
        fields[number - first] = _field(
            [load(number - first, _UINT8), *added[:-1]], added[-1], packing
        )

    def restated(part: Nest, step: Loop | None) -> Nest:
        part = part._replace(loops=(*part.loops, step)) if step else part
        columns = [_column(part, number) for number in range(len(part.offsets))]
        for number, packing in packed.items():
            phase = fixed(part.offsets[number] % packing.items)
            walks = step and step.strides[number] % packing.items
            # A last group may be cut short, so a byte that the field lacks is not read.
            needed = range(packing.nbytes) if walks else packing.bytes_of(phase)
            bytes_ = (min(max(byte, needed[0]), needed[-1]) for byte in range(packing.nbytes))
            columns[number], *others = (_byte(part, number, packing, byte) for byte in bytes_)
            moves = [(phase + loop.strides[number]) % packing.items - phase for loop in part.loops]
            columns += [*others, (phase, moves, [table[0] * 0 for table in part.tables])]
        return _from_columns(part, columns)

    reduces = first > len(stage.outputs)
    nests = _limited(restated(*p) for n in stage.nests for p in _split(n, packed, reduces=reduces))
    outputs = _without_packed_integers(stage.outputs, fields)
    itemsizes = (*stage.itemsizes, *[1] * (len(operands) - len(stage.operands)))
    return stage._replace(
        operands=tuple(operands), outputs=outputs, itemsizes=itemsizes, nests=nests
    )


def _limited(parts: Iterator[_T]) -> list[_T]:
    if len(listed := list(itertools.islice(parts, MOST_NESTS + 1))) > MOST_NESTS:
        raise NoKernel("too many of the packed array's strides end within a byte")
    return listed


# Nests


def _split(
    nest: Nest, packed: Packings, walks: bool = True, fills: bool = False, reduces: bool = False
) -> Iterator[tuple[Nest, Loop | None]]:
    """Parts whose loops keep every phase, each with the loop that goes through them, if any.

    With `fills`, that loop covers just one group. With `reduces`, the loops that stand still in
    operand 1 have been through `regular_terms`, and stay in one part.
    """
    count = max((p.items for p in packed.values()), default=1)
    moving = [loop for loop in nest.loops if not _keeps_phase(Nest((), (loop,)), packed)]
    terms = [loop for loop in moving if reduces and not loop.strides[1]]
    units = (loop for loop in moving if any(abs(loop.strides[n]) == 1 for n in packed))
    if (unit := next(iter(terms), None) or next(units, None)) is None or not walks:
        yield from ((part, None) for part in _by_phase(nest, packed, count))
        return
    rest = list(nest.loops)
    rest.remove(unit)
    for part in _by_phase(nest._replace(loops=tuple(rest)), packed, count):
        heads = (n for n in range(count) if _is_walk(part.offsets, unit, n, packed, fills))
        if (head := next(heads, None)) is None or unit.extent < head + count:
            loop = part._replace(loops=(*part.loops, unit))
            yield from ((piece, None) for piece in _by_phase(loop, packed, count))
            continue
        groups, tail = divmod(unit.extent - head, count)
        yield part.times(_stepped(unit, head, count, groups)), unit._replace(extent=count)
        for lone in *range(head), *(unit.extent - 1 - n for n in reversed(range(tail))):
            yield part.times(_stepped(unit, lone, count, 1)), None


def _is_walk(offsets: Sequence[int], loop: Loop, head: int, packed: Packings, fills: bool) -> bool:
    """Whether from `head` on, a few steps move each group and each phase evenly."""
    if not fills and all(p.items == 2 for p in packed.values()):
        return True  # any two steps do
    longest = max(p.items for p in packed.values())
    for number, packing in packed.items():
        stride = loop.strides[number]
        phase = (offsets[number] + head * stride) % packing.items
        through = packing.items == longest and (stride, phase) in ((1, 0), (-1, packing.items - 1))
        if stride % packing.items and not through:
            return False
    return True


def _by_phase(nest: Nest, packed: Packings, count: int) -> Iterator[Nest]:
    choices = []
    for loop in nest.loops:
        step = fixed(
            count // gcd(count, *(loop.strides[n] * count // p.items for n, p in packed.items()))
        )
        firsts = range(minimum(step, loop.extent))
        choices.append([_stepped(loop, n, step, -((n - loop.extent) // step)) for n in firsts])
    for table in nest.tables:
        kinds = sum((table[n] % p.items * count**n for n, p in packed.items()), table[0] * 0)
        alike = (table[:, kinds == kind] for kind in np.unique(kinds))
        choices.append([Nest(tuple(t[:, 0].tolist()), (), (t - t[:, :1],)) for t in alike])
    for choice in itertools.product(*choices):
        yield reduce(Nest.times, choice, Nest(nest.offsets))


def _keeps_phase(nest: Nest, packed: Packings) -> bool:
    return not any(
        any(loop.strides[n] % packing.items for loop in nest.loops)
        or any((table[n] % packing.items).any() for table in nest.tables)
        for n, packing in packed.items()
    )


def _stepped(loop: Loop, first: int, step: int, count: int) -> Nest:
    steps = Loop(count, tuple(step * stride for stride in loop.strides))
    return Nest(tuple(first * stride for stride in loop.strides), (steps,) if count > 1 else ())


def _column(nest: Nest, operand: int, moved: int = 0) -> _Column:
    strides = [loop.strides[operand] for loop in nest.loops]
    return nest.offsets[operand] + moved, strides, [table[operand] for table in nest.tables]


def _byte(nest: Nest, operand: int, packing: Packing, byte: int) -> _Column:
    """That byte of each of the operand's groups."""
    offset, strides, rows = _column(nest, operand)
    group, phase = divmod(offset, packing.items)
    return (
        group * packing.nbytes + byte,
        [(phase + stride) // packing.items * packing.nbytes for stride in strides],
        [row // packing.items * packing.nbytes for row in rows],
    )


def _from_columns(nest: Nest, columns: Sequence[_Column]) -> Nest:
    offsets, strides, rows = zip(*columns)
    loops = (Loop(loop.extent, steps) for loop, steps in zip(nest.loops, zip(*strides)))
    return Nest(offsets, tuple(loops), tuple(map(np.stack, zip(*rows)))).normalized()


# Expressions


def _field(bytes_: Sequence[Expr], phase: Expr, packing: Packing) -> Expr:
    """At the top of a byte, with anything below it."""
    result = None
    for number in range(packing.items):
        end = (number + 1) * packing.bits
        parts = [_shifted(bytes_[n], 8 * (n + 1) - end) for n in packing.bytes_of(number)]
        top = reduce(_or, parts)
        is_this = Expr("equal", np.dtype(bool), phase, constant(number, _UINT8))
        result = Expr(Op.WHERE, _UINT8, is_this, top, result) if result else top
    assert result
    return result


def _joined(
    codes: Mapping[int, Expr], packing: Packing, byte: int, old: Expr | None = None
) -> Expr:
    """One byte of a group with these fields by phase. The others stay as they are in `old`."""
    places = {n: n * packing.bits - 8 * byte for n in codes if byte in packing.bytes_of(n)}
    parts = [_shifted(codes[phase], place) for phase, place in places.items()]
    if old:
        masks = ((1 << packing.bits) - 1 << place + 8 >> 8 for place in places.values())
        parts.append(_with("bitwise_and", old, ~sum(masks) & 255))
    return reduce(_or, parts)


def _without_packed_integers(roots: Sequence[Expr], fields: Mapping[int, Expr]) -> tuple[Expr, ...]:
    """Those are held as int8 or uint8. A packed float is its code, which casts understand."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args, dtype = [new[arg] for arg in node.args], _held_as(node.dtype)
        if node.op == Op.LOAD and node.value in fields:
            new[node] = _from_top(fields[node.value], node.dtype)
        elif node.op == Op.CAST and dtype != node.dtype:
            new[node] = _narrowed(args[0], node.dtype)
        elif node.op == Op.CAST:
            new[node] = cast(args[0], dtype)
        elif node.op == Op.VIEW and is_packed(node.dtype):
            new[node] = _wrapped(args[0], node.dtype)
        elif node.op == Op.VIEW and is_packed(node.args[0].dtype):
            mask = (1 << packing_of(node.args[0].dtype).bits) - 1
            new[node] = _with("bitwise_and", _viewed(args[0], dtype), mask)
        elif node.op == Op.CONST and dtype != node.dtype:
            new[node] = _wrapped(Expr(Op.CONST, _UINT8, value=node.value), node.dtype)
        else:
            new[node] = Expr(node.op, dtype, *args, value=node.value)
    return tuple(new[root] for root in roots)


def _held_as(dtype: DType) -> DType:
    if not is_packed(dtype) or is_floating(dtype):
        return dtype
    return _INT8 if limits_of(dtype)[0] else _UINT8


def _from_top(top: Expr, dtype: DType) -> Expr:
    signed = _viewed(top, _INT8 if _held_as(dtype) == _INT8 else _UINT8)
    return _viewed(_with("right_shift", signed, 8 - packing_of(dtype).bits), _held_as(dtype))


def _wrapped(byte: Expr, dtype: DType) -> Expr:
    return _from_top(_shifted(_viewed(byte, _UINT8), 8 - packing_of(dtype).bits), dtype)


def _narrowed(value: Expr, dtype: DType) -> Expr:
    """As to any integer, floats saturate and integers wrap."""
    byte = cast(value, _held_as(dtype))
    if not is_floating(value.dtype):
        return _wrapped(byte, dtype)
    low, high = limits_of(dtype)
    return _with("minimum", _with("maximum", byte, low), high)


def _viewed(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Expr(Op.VIEW, dtype, value)


def _shifted(value: Expr, left: int) -> Expr:
    return _with("left_shift" if left > 0 else "right_shift", value, abs(left)) if left else value


def _or(x: Expr, y: Expr) -> Expr:
    return Expr("bitwise_or", x.dtype, x, y)


def _with(op: str, value: Expr, number: int) -> Expr:
    return Expr(op, value.dtype, value, constant(number, value.dtype))
