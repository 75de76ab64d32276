"""Cuts the operands' layouts into nests that are regular in all of them.

Each axis is cut on its own. 85 channels from `nchw` into blocks of 16 become

    5:(16 planes, 1 block) x 16:(1 plane, 1 lane)     the whole blocks
    5+11:(1 plane, 1 lane)                            the tail, with its padding

and the nests are all combinations of the axes' parts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from .._layout.axis import Axis
from .._layout.form import Form
from .._symbols import gcd
from .nest import Loop, Nest

# Every nest is a pass with its own kernel. Beyond these counts, offset tables are cheaper.
MOST_PARTS_OF_AN_AXIS = 8
MOST_NESTS = 32
LONGEST_PADDED_LOOP = 256


def cut(forms: Sequence[Form], pads: bool) -> tuple[list[Nest], list[int]]:
    """The nests that cover every element once, and how far they reach along each axis.

    With `pads`, they take in the padding of operand 0 that directly follows its elements in memory.
    """
    parts, reached = _parts(forms, pads)
    return _combine(forms, parts), reached


def cut_apart(forms: Sequence[Form], axes: Sequence[int]) -> tuple[list[Nest], list[Nest]]:
    """Nests over all but `axes`, and nests over `axes`. Their products cover every element once."""
    parts, _ = _parts(forms, pads=False)
    unmoved = [form._replace(base=0) for form in forms]
    return (
        _combine(forms, [part for number, part in enumerate(parts) if number not in axes]),
        _combine(unmoved, [parts[number] for number in axes]),
    )


def _parts(forms: Sequence[Form], pads: bool) -> tuple[list[list[Nest]], list[int]]:
    parts, reached = [], []
    for axes in zip(*(form.axes for form in forms)):
        simple = [axis.simplified() for axis in axes]
        parts.append(_axis_parts(simple, 0, axes[0].extent))
        reached.append(axes[0].extent + (_absorb_padding(simple, parts[-1]) if pads else 0))

    too_many = math.prod(map(len, parts)) > MOST_NESTS
    for number in sorted(range(len(parts)), key=reached.__getitem__) if too_many else ():
        if math.prod(map(len, parts)) > MOST_NESTS and len(parts[number]) > 1:
            reached[number] = forms[0].axes[number].extent
            parts[number] = [_tabulated([form.axes[number] for form in forms], 0, reached[number])]
    return parts, reached


def cut_padding(form: Form, reached: Sequence[int]) -> list[Nest]:
    """The nests that cover the padding beyond `reached` once."""
    nests = []
    for number, axis in enumerate(form.axes):
        if reached[number] < axis.padded:
            ranges = [(0, end) for end in reached[:number]] + [(reached[number], axis.padded)]
            ranges += [(0, later.padded) for later in form.axes[number + 1 :]]
            parts = [_axis_parts([a.simplified()], *ends) for a, ends in zip(form.axes, ranges)]
            nests += _combine([form], parts)
    return nests


def _combine(forms: Sequence[Form], parts: list[list[Nest]]) -> list[Nest]:
    origin = Nest(tuple(form.base for form in forms))
    return [reduce(Nest.times, choice, origin).normalized() for choice in itertools.product(*parts)]


def _axis_parts(axes: Sequence[Axis], first: int, stop: int) -> list[Nest]:
    if first == 0 < stop - 1 and all(axis.is_strided for axis in axes):
        strides = tuple([axis.digits[0].stride for axis in axes])
        return [Nest((0,) * len(axes), (Loop(stop, strides),))]
    parts = list(itertools.islice(_regular(axes, first, stop), MOST_PARTS_OF_AN_AXIS + 1))
    if len(parts) <= MOST_PARTS_OF_AN_AXIS:
        return parts
    period = math.lcm(*(axis.period for axis in axes))
    repeats = (stop - first) // period
    if repeats < 2:
        return [_tabulated(axes, first, stop)]
    rest = first + repeats * period
    body = _repeated(_tabulated(axes, first, first + period), axes, first, period, repeats)
    return [body, _tabulated(axes, rest, stop)] if rest < stop else [body]


def _regular(axes: Sequence[Axis], first: int, stop: int) -> Iterator[Nest]:
    """Parts made of strided loops only. There can be very many, so they come lazily."""
    if stop - first <= 1:
        if stop > first:
            yield Nest(tuple(axis.offset(first) for axis in axes))
        return
    weights = [_heaviest_moving(axis, first, stop) for axis in axes]
    periods = [weight // gcd(weight, axis.step) for axis, weight in zip(axes, weights)]
    period = math.lcm(*periods)
    coarsest = periods.index(max(periods))
    boundary = _next_boundary(axes[coarsest], weights[coarsest], first - 1) if period > 1 else first

    repeats = (stop - boundary) // period
    if repeats < 2:
        middle = _next_boundary(axes[coarsest], weights[coarsest], first)
        yield from _regular(axes, first, middle)
        yield from _regular(axes, middle, stop)
        return
    yield from _regular(axes, first, boundary)
    for part in _regular(axes, boundary, boundary + period):
        yield _repeated(part, axes, boundary, period, repeats)
    yield from _regular(axes, boundary + repeats * period, stop)


def _heaviest_moving(axis: Axis, first: int, stop: int) -> int:
    """The weight of the heaviest digit that changes within these indices."""
    low, high = axis.start + axis.step * first, axis.start + axis.step * (stop - 1)
    return next(d.weight for d in axis.digits if low // d.weight != high // d.weight)


def _next_boundary(axis: Axis, weight: int, index: int) -> int:
    """The first index after `index` that lies in another block of this weight."""
    within = (axis.start + axis.step * index) % weight
    room = weight - 1 - within if axis.step > 0 else within
    return index + room // abs(axis.step) + 1


def _repeated(part: Nest, axes: Sequence[Axis], first: int, period: int, repeats: int) -> Nest:
    strides = tuple(axis.offset(first + period) - axis.offset(first) for axis in axes)
    return part._replace(loops=(*part.loops, Loop(repeats, strides)))


def _tabulated(axes: Sequence[Axis], first: int, stop: int) -> Nest:
    return Nest((0,) * len(axes), (), (np.stack([axis.offsets(first, stop) for axis in axes]),))


def _absorb_padding(axes: Sequence[Axis], parts: list[Nest]) -> int:
    """Lengthens the last part over the padding lanes after it, and says by how many."""
    lead, last = axes[0], parts[-1]
    if lead.padded == lead.extent or last.tables or len(last.loops) > 1:
        return 0
    valid = last.loops[0].extent if last.loops else 1
    first = lead.extent - valid
    strides = tuple(axis.offset(first + 1) - axis.offset(first) for axis in axes)
    if last.offsets != tuple(axis.offset(first) for axis in axes) or strides[0] != 1:
        return 0
    if last.loops and last.loops[0].strides != strides:
        return 0
    end = lead.padded
    if lead.blocked:
        end = min(end, _next_boundary(lead, lead.digits[-2].weight, first))
    if not lead.extent < end <= first + LONGEST_PADDED_LOOP:
        return 0
    parts[-1] = last._replace(loops=(Loop(end - first, strides, end - lead.extent),))
    return end - lead.extent
