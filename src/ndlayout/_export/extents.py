"""Open extents: the function is traced on symbols, once for each class of sizes that is found.

Exported code checks each class's guards in turn, so sizes of a class that was missed get an error,
and never a wrong result.
"""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._array.assignment import asarray
from .._core import ArrayType
from .._cpu.object_body import Size
from .._dtypes import size_of
from .._expr import Expr, loads, rewrite
from .._layout.layout import describe, from_recipe
from .._layout.recipe import recipe_of
from .._program.arrays import array_type
from .._program.program import spelt
from .._symbols import Family, peek
from .interface import Interface

_MOST_CLASSES = 400
_MOST_FAILURES = 2000  # sizes for which the function raises, before the search ends
_LONGEST_STREAK = 7  # of long extents that each have a class of their own
_LONG = 128
_LARGEST = 1 << 40  # the product of the extents that are tried
# Powers of two and their neighbours, since rules have their thresholds there.
_USUAL = [*range(1, 70), *((1 << n) + by for n in range(7, 31) for by in (0, 1))]


class _Open(NamedTuple):
    axis: int
    extent: int  # its number
    factor: int


class OpenExtents:
    """`names` are those of the C function's parameters, and `usual` the examples' own values."""

    def __init__(self, examples: Sequence[Any], extents: Any) -> None:
        given = [extents] if isinstance(extents, Mapping) else list(extents)
        if len(given) > len(examples) or not any(given):
            raise ValueError(
                f"export: extents={extents!r} must have a dict from axes to names, as in "
                f"{{2: 'height'}}, or a list with one or None for each example"
            )
        values: dict[str, int] = {}
        self.axes: dict[int, tuple[ArrayType, list[_Open]]] = {}
        for position, axes in enumerate(given):
            if axes:
                type = asarray(examples[position])._type
                self.axes[position] = (
                    type,
                    [_opened(type, at, name, values) for at, name in axes.items()],
                )
        self.names, self.usual = list(values), tuple(values.values())

    def types(self, sizes: Sequence[int]) -> dict[int, ArrayType]:
        """Of the examples that have open axes, in their own formats."""
        types = {}
        for position, (type, axes) in self.axes.items():
            shape, recipe = list(type.shape), recipe_of(type.layout._form)
            assert recipe
            for axis, extent, factor in axes:
                shape[axis] = factor * sizes[extent]
            layout = from_recipe(recipe, tuple(shape), size_of(type.dtype))
            types[position] = array_type(layout, type.dtype)
        return types

    def classes(
        self, interface_at: Callable[..., Interface], planned: Callable[[Interface], object]
    ) -> list[tuple[object, bytes, list[object]]]:
        """For each, what `planned` gave, and the path's instructions and objects.

        Sizes near the examples' come first, since a class gets the tiles of its first member.
        """
        results, queue, failures, streak = list[object](), [self.usual], 0, 0

        meaning: list[tuple[Expr, ...]] = []

        def traced(*sizes: int) -> None:
            results.append(planned(interface := interface_at(*sizes)))
            meaning[:] = _meaning(interface)

        family = Family(traced, True)
        for sizes, is_long in itertools.chain([(self.usual, False)], self._trials(queue)):
            known = len(results)
            try:
                family(*sizes)
            except (ValueError, IndexError, ArithmeticError):
                failures += 1
                if sizes == self.usual:
                    raise
            if is_long:
                streak = streak + 1 if len(results) > known else 0
            is_endless = streak > _LONGEST_STREAK or failures > _MOST_FAILURES
            if is_endless or len(results) > min(len(family), _MOST_CLASSES):
                raise ValueError(
                    f"export: the extents {', '.join(self.names)} cannot be left open, for the "
                    "function uses one as a fixed number, or raises for most sizes; if it needs "
                    "multiples, say so as in {2: '14*rows'}"
                )
            if len(results) > known and meaning != list(_meaning(interface_at(*sizes))):
                raise ValueError(
                    f"export: with the extents {sizes} left open, the function computes something "
                    "else than with them fixed; it must give the same in every call, and use "
                    "isinstance(n, int) in place of type(n) or `is`"
                )
            queue += [sizes] * (len(results) - known)
        return [(result, *family[number]) for number, result in enumerate(results)]

    def _trials(self, queue: list[tuple[int, ...]]) -> Iterator[tuple[tuple[int, ...], bool]]:
        """From each class's first member, one extent changes at a time; and then all do.

        Each comes with whether it is just one that has changed, to a long one.
        """
        choose, seen = random.Random(0).choice, {self.usual}
        for member in queue:
            trials = [
                ((*member[:number], value, *member[number + 1 :]), value >= _LONG)
                for number, usual in enumerate(self.usual)
                for value in (*member, *sorted(_USUAL, key=lambda n: abs(math.log(n / usual))))
            ]
            trials += [(tuple([choose(_USUAL[:80]) for _ in member]), False) for _ in range(30)]
            for sizes, is_long in trials:
                if sizes not in seen and math.prod(sizes) <= _LARGEST:
                    seen.add(sizes)
                    yield sizes, is_long


def _meaning(interface: Interface) -> Iterator[tuple[Expr, ...]]:
    """Each pass, with what it reads in place of its operands' numbers."""
    homes = [
        np.array(peek(it.value), it.dtype).tobytes() if isinstance(it, Size) else it
        for it in interface.homes
    ]
    for step in interface.program.passes:
        sources = [(homes[slot], start, spelt(type)) for slot, start, type, _ in peek(step.views)]
        named = {
            it: Expr(it.op, it.dtype, value=sources[len(step.outputs) + it.value])
            for it in loads(step.outputs)
        }
        yield rewrite(step.outputs, named.get)


def _opened(type: ArrayType, axis: int, name: Any, values: dict[str, int]) -> _Open:
    (axis,), match = (
        type.layout.normalize_axes(axis),
        re.fullmatch(r"(?:([1-9]\d*)\*)?(\w+)", str(name)),
    )
    if not match:
        raise ValueError(
            f"export: an open extent is a name, or a multiple as in '14*rows', not {name!r}"
        )
    if not recipe_of(type.layout._form):
        raise ValueError(
            f"export: an example with open extents needs a format, but has {describe(type.layout)}"
        )
    value, rest = divmod(type.shape[axis], factor := int(match[1] or 1))
    if rest or values.setdefault(match[2], value) != value or not value:
        raise ValueError(
            f"export: axis {axis} of an example of shape {type.shape} is not {name!r}: a name "
            "stands for one positive number in all examples"
        )
    return _Open(axis, list(values).index(match[2]), factor)
