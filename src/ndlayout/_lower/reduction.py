"""Lowers a pass whose outputs contain reductions, along the axes that the destinations lack.

One task of a kernel owns some results and adds up all their terms, in a fixed order. That is
enough if there are many results, and the reduced axes are regular. Otherwise the terms are shared
out, each share's total goes to scratch memory, and a second reduction combines those:

    sum of nhwc over (n, h, w)    100352 pixels -> 64 shares of 1568 -> 64 totals for each channel

The shares depend on shapes and layouts alone, so the bits do not depend on the thread count.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._expr import Expr, load, loads, reductions, renumbered, rewrite
from .._layout import Layout
from .._layout.axis import Axis
from .._layout.derived import reduced_layout
from .._layout.errors import MAX_RANK, Shape, broadcast_shapes
from .._layout.form import Form, assemble
from .._layout.layout import wrap
from .._symbols import maximum, minimum
from . import NoKernel
from .cut import cut_apart
from .fields import in_bytes, packed_sources, regular_terms
from .nest import Loop, Nest
from .stage import SCRATCH, Stage, itemsizes_of, padding_stages

SHARE_GRAIN = 256  # elements of an innermost loop: whole tiles, whatever the tile
MOST_IN_TURN = 1 << 28

_Operand = tuple[int, Layout]  # its number in the call


class Parallelism(NamedTuple):
    """What a back end can make use of."""

    tasks_of: Callable[[Stage], int]  # into how many it can split a stage
    tasks: int  # that keep it busy
    task_bytes: int  # a share smaller than this is not worth a total of its own
    scratch_bytes: int  # for all those totals
    # Whether its shares take the terms in turn. Their loop then moves only the destinations.
    interleaves: bool = False
    most_task_bytes: int = 0  # if any: a longer share would keep Ctrl-C waiting


class Reduction:
    def __init__(
        self, outputs: tuple[Expr, ...], layouts: Sequence[Layout], parallelism: Parallelism
    ) -> None:
        self.parallelism = parallelism
        self.stages: list[Stage] = []
        self.scratch_bytes = 0
        self._plan(outputs, list(enumerate(_below_the_rank_limit(layouts))))
        forms = [layout._form for layout in layouts]
        self.stages += padding_stages(outputs, forms, layouts[0].shape)

    def _plan(self, outputs: tuple[Expr, ...], operands: list[_Operand]) -> None:
        call = Call(outputs, operands)
        tasks_of, tasks, task_bytes, scratch_bytes, _, most_task_bytes = self.parallelism
        kept, reduced = call.cut()
        totals_bytes = call.results * sum(node.dtype.itemsize for node in call.totals)
        shares = minimum(tasks, call.nbytes // task_bytes)
        if most_task_bytes:
            shares = maximum(shares, call.nbytes // most_task_bytes)
        room = minimum(scratch_bytes, call.nbytes // 8) // totals_bytes  # for this many shares
        if len(reduced) == 1:
            stage = call.stage("reduction", kept, reduced)
            if minimum(shares // tasks_of(stage), room) < 2:
                return self.stages.append(stage)
            shares //= tasks_of(stage)
        elif len(reduced) * totals_bytes > scratch_bytes:
            for half in call.halves():
                self._plan(outputs, half)
            return None
        return self._through_scratch(call, minimum(shares, room))

    def _through_scratch(self, call: "Call", wanted: int) -> None:
        totals, sources = renumbered(call.totals)
        one_share = reduced_layout(call.order, call.axes)
        first = Call(
            totals,
            [(SCRATCH, one_share)] * len(totals) + [call.sources[n] for n in sources],
            call.order,
        )
        kept, reduced = first.cut()
        terms = sum(box.size for box in reduced)
        boxes, count = [], 0
        share_out = _in_turn if self.parallelism.interleaves else _shared_out
        for box in reduced:
            for part, share_loops in share_out(box, wanted * box.size // terms):
                boxes.append(_numbered(part, share_loops, count, call.results, len(totals)))
                count += math.prod(loop.extent for loop in share_loops)

        starts, end = [], 0
        for node in totals:
            starts.append(end // node.dtype.itemsize)
            end += -(-count * call.results * node.dtype.itemsize // 64) * 64  # each on a cache line
        self.scratch_bytes = maximum(self.scratch_bytes, end)
        origin = Nest((0, *starts, *[0] * len(sources)))
        self.stages.append(first.stage("totals of shares", list(map(origin.times, kept)), boxes))

        axes = Axis.strided(count, call.results, -1), *one_share._form.axes
        inputs = [*call.sources, *((SCRATCH, wrap(assemble(start, axes))) for start in starts)]
        combined = {
            node: Expr(node.op, node.dtype, load(number, node.dtype))
            for number, node in enumerate(call.totals, len(call.sources))
        }
        outputs, used = renumbered(rewrite(call.outputs, combined.get))
        destinations = [(number, layout[None]) for number, layout in call.destinations]
        last = Call(outputs, destinations + [inputs[number] for number in used])
        self.stages.append(last.stage("their combination", *last.cut()))


class Call:
    """A reduction's operands, not yet broadcast, after a layout for the iteration order.

    `totals` is for destinations that differ in shape. It becomes the nests' last operand.
    """

    def __init__(
        self,
        outputs: tuple[Expr, ...],
        operands: list[_Operand],
        order: Layout | None = None,
        totals: Layout | None = None,
    ) -> None:
        self.outputs, self.totals = outputs, reductions(outputs)
        self.destinations, self.sources = operands[: len(outputs)], operands[len(outputs) :]
        self.shape: Shape = broadcast_shapes([layout.shape for _, layout in operands]) or ()
        kept = totals or operands[0][1]
        self.axes = tuple(n for n, extent in enumerate(self.shape) if extent != kept.shape[n])
        self.results = kept.size

        terms = [
            (node.dtype.itemsize, self.sources[node.value][1].broadcast_to(self.shape))
            for node in loads(self.totals)
        ]
        full = [term for term in terms if not term[1]._form.is_broadcast]
        itemsize, widest = max(full, key=lambda term: term[0], default=(terms[0][0], None))
        self.order = order or widest or Layout("C", self.shape)
        self.nbytes = self.order.size * max(sum(size for size, _ in full), 1)

        self.numbers = (0, *(number for number, _ in operands))
        self.forms: list[Form] = [self.order._form]
        self.forms += [layout.broadcast_to(self.shape)._form for _, layout in operands]
        self.forms += [totals.broadcast_to(self.shape)._form] if totals else []
        self.itemsizes = (itemsize, *itemsizes_of(outputs))

    def cut(self) -> tuple[list[Nest], list[Nest]]:
        """The boxes of results, and those of terms."""
        kept, reduced = cut_apart(self.forms, self.axes)
        packed = packed_sources(self.outputs, 1 + len(self.outputs))
        return kept, regular_terms(kept, reduced, packed) if packed else reduced

    def stage(self, title: str, kept: list[Nest], reduced: list[Nest]) -> Stage:
        nests = [results.times(terms).normalized() for results in kept for terms in reduced]
        stage = Stage(title, self.numbers, self.outputs, self.itemsizes, nests, overwrites=False)
        return in_bytes(stage)[0]

    def halves(self) -> Iterator[list[_Operand]]:
        """The same call for two halves of the results, cut across the slowest kept axis."""
        dims = self.order._form.physical_axes()
        axis = next(p.axis for p in dims if p.axis not in self.axes and self.shape[p.axis] > 1)
        middle = 1 << (self.shape[axis] - 1).bit_length() - 1  # between blocks, if it can be
        for part in slice(middle), slice(middle, None):
            key = (..., part, *[slice(None)] * (len(self.shape) - axis - 1))
            yield [
                (number, layout[key] if _extent(layout, axis - len(self.shape)) > 1 else layout)
                for number, layout in (*self.destinations, *self.sources)
            ]


def _below_the_rank_limit(layouts: Sequence[Layout]) -> Sequence[Layout]:
    """Shares take an axis of their own. At the limit, one that all operands lack makes room."""
    if max(layout.ndim for layout in layouts) < MAX_RANK:
        return layouts
    for axis in range(-MAX_RANK, 0):
        if all(_extent(layout, axis) == 1 for layout in layouts):
            return [one.squeeze(axis) if one.ndim >= -axis else one for one in layouts]
    raise NoKernel(f"a reduction's kernels take at most {MAX_RANK - 1} axes that are not 1")


def _extent(layout: Layout, axis_from_end: int) -> int:
    return layout.shape[axis_from_end] if -axis_from_end <= layout.ndim else 1


def _in_turn(box: Nest, shares: int) -> Iterator[tuple[Nest, list[Loop]]]:
    """Positions within a share's terms are counted in 32 bits, so a huge box is cut first."""
    parts = box.size // MOST_IN_TURN + 1
    turns = [Loop(shares // parts, (0,) * len(box.offsets))] if shares // parts > 1 else []
    return ((part, counting + turns) for part, counting in _shared_out(box, parts))


def _shared_out(box: Nest, shares: int) -> Iterator[tuple[Nest, list[Loop]]]:
    """Cuts a box into about this many shares: the loops within one, and those that count them."""
    loops, counting = list(box.loops), list[Loop]()
    while loops and shares > 1:
        top = loops.pop()
        if top.extent <= shares:
            counting.append(top)
            shares //= top.extent
            continue
        grain = 1 if loops else SHARE_GRAIN
        length = -(-top.extent // (shares * grain)) * grain
        whole, rest = divmod(top.extent, length)
        if whole:
            step = Loop(whole, tuple(stride * length for stride in top.strides))
            yield box._replace(loops=(*loops, top._replace(extent=length))), [*counting, step]
        if rest:
            skipped = Nest(tuple(stride * length * whole for stride in top.strides))
            yield box._replace(loops=(*loops, top._replace(extent=rest))).times(skipped), counting
        return
    yield box._replace(loops=tuple(loops)), counting


def _numbered(box: Nest, counting: list[Loop], first: int, pitch: int, destinations: int) -> Nest:
    """Gives each share its own place in the destinations, starting with place number `first`."""

    def moved(values: tuple[int, ...], by: int) -> tuple[int, ...]:
        return tuple(
            value + by if 1 <= n <= destinations else value for n, value in enumerate(values)
        )

    offsets, loops = moved(box.offsets, first * pitch), list(box.loops)
    for loop in reversed(counting):
        loops.append(loop._replace(strides=moved(loop.strides, pitch)))
        pitch *= loop.extent
    return Nest(offsets, tuple(loops), box.tables)
