"""Open extents: the function is traced on symbols, once for each class of sizes that is found.

Exported code checks each class's guards in turn, so sizes of a class that was missed get an error,
and never a wrong result.
"""

import bisect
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
from .._layout.layout import describe, from_pattern
from .._layout.pattern import pattern_of
from .._program.arrays import array_type
from .._program.program import spelt
from .._symbols import Family, is_symbolic, peek
from .interface import Interface

_MOST_PATH_BYTES = 3 << 20  # of all classes together; compiling more takes minutes
_MOST_FAILURES = 2000  # sizes for which the function raises, before the search ends
_LONG = 70  # a shorter extent may well have a class of its own
_MOST_SINGLES = 4  # long values of one extent that have a class of their own
_LARGEST = 1 << 40  # the product of the extents that are tried
# Powers of two and their neighbours, since rules have their thresholds there.
_USUAL = [*range(1, _LONG), 71, 75, 83, 90, 99, 113]
_USUAL += [(1 << n) + by for n in range(7, 31) for by in (0, 1)]


class _Open(NamedTuple):
    axis: int
    extent: int  # its number
    factor: int


class OpenExtents:
    """`names` are those of the C function's parameters, and `usual` the examples' own values."""

    def __init__(self, examples: Sequence[Any], extents: Any) -> None:
        per_example = [extents] if isinstance(extents, Mapping) else list(extents)
        are_dicts = all(axes is None or isinstance(axes, Mapping) for axes in per_example)
        if len(per_example) > len(examples) or not any(per_example) or not are_dicts:
            raise ValueError(
                f"export: extents={extents!r} must have a dict from axes to names, as in "
                f"{{2: 'height'}}, or a list with one or None for each example"
            )
        values: dict[str, int] = {}
        self.axes: dict[int, tuple[ArrayType, list[_Open]]] = {}
        for position, axes in enumerate(per_example):
            if axes:
                type = asarray(examples[position])._type
                opened = [_opened(type, axis, name, values) for axis, name in axes.items()]
                if len({entry.axis for entry in opened}) < len(opened):
                    raise ValueError(f"export: extents={axes!r} names one axis twice")
                self.axes[position] = type, opened
        self.names, self.usual = list(values), tuple(values.values())

    def types(self, sizes: Sequence[int]) -> dict[int, ArrayType]:
        """Of the examples that have open axes, in their own formats."""
        types = {}
        for position, (type, axes) in self.axes.items():
            shape, pattern = list(type.shape), pattern_of(type.layout._form)
            assert pattern
            for axis, extent, factor in axes:
                shape[axis] = factor * sizes[extent]
            layout = from_pattern(pattern, tuple(shape), size_of(type.dtype))
            types[position] = array_type(layout, type.dtype)
        return types

    def classes(
        self, interface_at: Callable[..., Interface], planned: Callable[[Interface], object]
    ) -> list[tuple[object, bytes, list[object]]]:
        """For each, what `planned` gave, and the path's instructions and objects.

        Sizes near the examples' come first, since a class gets the tiles of its first member.
        """
        search = _Search(self.names, interface_at, planned)
        search.visit(self.usual, may_fail=False)
        choose = random.Random(0).choice
        for member in search.members:  # which grow meanwhile
            for number, usual in enumerate(self.usual):
                near_first = sorted(_USUAL, key=lambda n: abs(math.log(n / usual)))
                search.along(member, number, [*member, *near_first])
            for _ in range(30):
                search.visit(tuple([choose(_USUAL[:86]) for _ in member]))
        if closed := [name for name in self.names if name not in search.open_names]:
            raise _fixed(closed[0], "; is it also that of another example, and not named there?")
        return [(result, *search.family[number]) for number, result in enumerate(search.results)]


class _Search:
    """Tries sizes, and traces the function for those that no class has yet."""

    def __init__(
        self,
        names: Sequence[str],
        interface_at: Callable[..., Interface],
        planned: Callable[[Interface], object],
    ) -> None:
        self.names, self.interface_at, self.planned = names, interface_at, planned
        self.family = Family(self._traced, True)
        self.members: list[tuple[int, ...]] = []  # the first of each class
        self.results: list[object] = []
        self.is_taken: dict[tuple[int, ...], bool] = {}
        self.open_names: set[str] = set()
        self.singles: dict[str, set[int]] = {name: set() for name in names}
        self.meaning: list[tuple[Expr, ...]] = []
        self.path_bytes = self.failures = 0

    def along(self, member: tuple[int, ...], number: int, values: Sequence[int]) -> None:
        """One extent changes. Where the function starts to raise, the exact limit is found."""

        def is_taken(value: int) -> bool:
            return self.visit((*member[:number], value, *member[number + 1 :]))

        answers = {value: is_taken(value) for value in values}
        for low, high in itertools.pairwise(sorted(answers)):
            if answers[low] != answers[high] and high < _LARGEST // math.prod(member):
                bisect.bisect(range(low, high), False, key=lambda n: is_taken(n) != answers[low])

    def visit(self, sizes: tuple[int, ...], may_fail: bool = True) -> bool:
        """Whether the function takes these sizes."""
        if sizes in self.is_taken or math.prod(sizes) > _LARGEST:
            return self.is_taken.get(sizes, False)
        try:
            self.family(*sizes)
            self.is_taken[sizes] = True
        except (ValueError, IndexError, ArithmeticError) as error:
            self.is_taken[sizes], self.failures = False, self.failures + 1
            if not may_fail:
                raise
            if self.failures > _MOST_FAILURES:
                raise ValueError(
                    f"export: the function raises for most sizes, as for {sizes}: {error}. If it "
                    "needs multiples, say so as in {2: '14*rows'}"
                ) from None
        if len(self.results) > len(self.members):
            self.members.append(sizes)
            self._check_new_class(sizes)
        return self.is_taken[sizes]

    def _traced(self, *sizes: int) -> None:
        self.results.append(self.planned(interface := self.interface_at(*sizes)))
        self.meaning = list(_meaning(interface))
        for name, size in zip(self.names, sizes):
            if is_symbolic(size + 0):
                self.open_names.add(name)
            elif peek(size) >= _LONG:
                self.singles[name].add(peek(size))

    def _check_new_class(self, sizes: tuple[int, ...]) -> None:
        if len(self.results) > len(self.family):
            raise _fixed(" or ".join(self.names))
        for name, values in self.singles.items():
            if len(values) > _MOST_SINGLES:
                raise _fixed(name)
        self.path_bytes += len(self.family[len(self.results) - 1][0])
        if self.path_bytes > _MOST_PATH_BYTES:
            raise ValueError(
                f"export: the extents {', '.join(self.names)} need other code for too many sizes; "
                "leave fewer open, or make them multiples as in {1: '16*blocks'}"
            )
        if self.meaning != list(_meaning(self.interface_at(*sizes))):
            raise ValueError(
                f"export: with the extents {sizes} left open, the function computes something "
                "else than with them fixed; it must give the same in every call, and use "
                "isinstance(n, int) in place of type(n) or `is`"
            )


def _fixed(name: str, hint: str = "") -> ValueError:
    return ValueError(
        f"export: {name} cannot be left open, for the function uses it as a fixed number"
        + (
            hint
            or ". Write x.shape[0] for len(x), and pass a table that it slices as an example; "
            "math.sqrt, **, sets and new arrays need the number itself"
        )
    )


def _meaning(interface: Interface) -> Iterator[tuple[Expr, ...]]:
    """Each pass, with what it reads in place of its operands' numbers."""
    homes = [
        np.array(peek(home.value), home.dtype).tobytes() if isinstance(home, Size) else home
        for home in interface.homes
    ]
    for step in interface.program.passes:
        sources = [(homes[slot], start, spelt(type)) for slot, start, type, _ in peek(step.views)]
        named = {
            load: Expr(load.op, load.dtype, value=sources[len(step.outputs) + load.value])
            for load in loads(step.outputs)
        }
        yield rewrite(step.outputs, named.get)


def _opened(type: ArrayType, axis: int, name: Any, values: dict[str, int]) -> _Open:
    (axis,) = type.layout.normalize_axes(axis)
    match = re.fullmatch(r"(?:([1-9]\d*)\*)?(\w+)", str(name))
    if not match:
        raise ValueError(
            f"export: an open extent is a name, or a multiple as in '14*rows', not {name!r}"
        )
    if not pattern_of(type.layout._form):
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
