"""Schemes in which each value has a code, and each group of columns a scale.

Such a codec says how scales are chosen, and how codes are, as separate steps. So it can keep a
weight's scales and choose only its codes.
"""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from .._array.array import Array
from .._graph.calls import compute
from .._graph.recipes import recipe, stored
from .._layout.errors import Shape
from ._codec import Codec, Fields, Slabs, Tensors, of_groups, over_groups, rows_of
from ._search import Blocks, Grid

# What became of a value. The greatest in a group decides whether the group keeps its scale.
STILL_ZERO, WAS_ZERO, IN_REACH, OUT_OF_REACH = range(4)


def needs_scale(fate: Any) -> Any:
    """The scale of a group of zeros is arbitrary, so it is not kept for other values."""
    return (fate == WAS_ZERO) | (fate == OUT_OF_REACH)


class Grouped(Codec):
    """Its codes are in the field "codes", or in "words" if they straddle bytes."""

    scaling: tuple[str, ...] = ("scales", "zeros", "biases")  # the fields with one for each group

    def size(self, columns: int) -> int:
        """Of a group."""
        raise NotImplementedError

    def unpacked(self, fields: Fields, columns: int) -> Any:
        """A code for each value."""
        return fields["codes"]

    def packed(self, codes: Any, fields: Fields) -> Fields:
        return {"codes": codes}

    def values(self, codes: Any, fields: Fields) -> Any:
        raise NotImplementedError

    def positions(self, x: Any, fields: Fields) -> Any:
        """The values on the scale of the codes."""
        raise NotImplementedError

    def reach(self, fields: Fields) -> tuple[float, float]:
        """The lowest and highest position that is within half a step of a code."""
        raise NotImplementedError

    def rounded(self, positions: Any, fields: Fields) -> Any:
        """The nearest codes."""
        raise NotImplementedError

    def covering(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        """Scales that reach every value; and what is finite if all went well."""
        raise NotImplementedError

    def scales_for(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        """Those of a new weight, which may give up some reach for accuracy."""
        return self.covering(x, fields)

    def spread(self, values: Any, fields: Fields, columns: int) -> Any:
        """Each group's value for each of its columns."""
        if "groups" in fields:
            return np.take_along_axis(stored(values), fields["groups"][:1], 1)
        return over_groups(stored(values), self.size(columns), columns)

    def codes_for(self, x: Any, fields: Fields) -> Any:
        return self.rounded(self.positions(x, fields), fields)

    def decode(self, fields: Fields, columns: int) -> Any:
        return self.values(self.unpacked(fields, columns), fields)

    def spans(self, fields: Fields, columns: int) -> dict[str, Fraction | None]:
        def span(name: str) -> Fraction | None:
            if name == "words":
                return Fraction(32, vars(self)["bits"])
            if name == "codes":
                return Fraction(1 if fields[name].shape[1] == columns else 2)
            if fields[name].shape[1] == 1:
                return None
            return Fraction(0 if "groups" in fields else self.size(columns))

        return {name: span(name) for name in fields if name != "groups"}

    def searched(self, blocks: Callable[[Grid], Blocks], fields: Fields) -> Fields:
        """The scales that a search finds, given a function that makes its blocks."""
        raise NotImplementedError

    def encode(self, x: Any, fields: Fields, importance: Any = None) -> tuple[Fields, Any]:
        scales, finite = self.scales_for(x, fields)
        if importance is not None:
            size = self.size(x.shape[1])
            spare = (
                (0, 0),
                (0, -x.shape[1] % size),
            )  # a short last group has values of no importance
            values, weights = (
                (np.pad(x, spare, "edge"), np.pad(importance, spare))
                if spare[1][1]
                else (x, importance)
            )
            searched = self.searched(partial(Blocks, values, size, importance=weights), fields)
            scales = self.closest(x, fields, scales, searched, importance=importance)
        return scales | self.packed(self.codes_for(x, fields | scales), fields), finite

    def closest(self, x: Any, fields: Fields, *choices: Fields, importance: Any = 1) -> Fields:
        """For each group, the first of these scales that leaves the least squared error."""

        def error(scales: Fields) -> Any:
            values = self.values(self.codes_for(x, fields | scales), fields | scales)
            return stored(
                of_groups("add", np.square(values - x) * importance, self.size(x.shape[1]))
            )

        best, least = choices[0], error(choices[0])
        for choice in choices[1:]:
            better = (candidate := error(choice)) < least
            best = {name: stored(np.where(better, choice[name], best[name])) for name in best}
            least = np.where(better, candidate, least)
        return best

    def recoded(self, fields: Fields) -> tuple[str, ...]:
        return ("words",) if "words" in fields else ("codes",)

    def recode(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        new = self.codes_for(x, fields)
        old = self.unpacked(fields, x.shape[1]).astype(new.dtype)
        codes = stored(np.where(self.unchanged(x, fields), old, new))
        return self.packed(codes, fields), self.values(codes, fields) - x

    def fates(self, fields: Fields, slabs: Slabs) -> Iterator[tuple[int, Array, Array]]:
        """Each slab, with what became of each of its values."""
        for first, slab in slabs():
            rows = rows_of(fields, first, len(slab))
            args = slab, *rows.values()
            yield first, slab, compute(_fates, args, None, "C", codec=self, names=tuple(rows))

    def widen(self, tensors: Tensors, shape: Shape, slabs: Slabs) -> None:
        fields = self.fields(tensors, shape)
        for first, slab, fates in self.fates(fields, slabs):
            if needs_scale(fates).any():
                self.rescale(slab, fates, rows_of(fields, first, len(slab)))
        self.write_back(fields, tensors, shape)

    def rescale(self, slab: Array, fates: Array, rows: Fields) -> None:
        written = tuple(name for name in self.scaling if name in rows)
        outs: Any = tuple(rows[name] for name in written)
        args = slab, fates, *rows.values()
        compute(_rescaled, args, outs, codec=self, names=tuple(rows), written=written)


@recipe
def _fates(x: Any, *arrays: Any, codec: Grouped, names: Sequence[str]) -> Any:
    x, fields = x.astype(np.float32), dict(zip(names, arrays))
    positions, (low, high) = codec.positions(x, fields), codec.reach(fields)
    unchanged, was_zero = codec.unchanged(x, fields), codec.decode(fields, x.shape[1]) == 0
    fates = np.where(was_zero, np.where(unchanged, STILL_ZERO, WAS_ZERO), IN_REACH)
    in_reach = unchanged | ((positions >= low) & (positions <= high))
    return np.where(in_reach, fates, OUT_OF_REACH).astype(np.uint8)


@recipe
def _rescaled(
    x: Any, fates: Any, *arrays: Any, codec: Grouped, names: Sequence[str], written: Sequence[str]
) -> Any:
    fields = dict(zip(names, arrays))
    scales, _ = codec.covering(x.astype(np.float32), fields)
    chosen = needs_scale(stored(of_groups("maximum", fates, codec.size(x.shape[1]))))
    return tuple(
        np.where(chosen, scales[name].astype(fields[name].dtype), fields[name]) for name in written
    )
