"""`fuse`: a Python function of arrays, run as the fewest kernels that can do it."""

import contextlib
import functools
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from .._trace.graph import Number, Trace, Value
from .._trace.program import Program
from .calls import NUMBERS, Symbolic, build, destinations, returned, take_in
from .methods import Methods
from .tracer import NeedsValue, Tracer, term_of

_MOST_PROGRAMS = 256
_ARRAYS = (Methods, np.ndarray, np.generic)


class _Fixed(NamedTuple):
    """An argument that the function sees as it is. Another value is traced anew."""

    kind: object  # tells apart values that are equal, such as 1 and 1.0
    value: Any


class _Nested(NamedTuple):
    """A list, tuple or dict. Its entries are nested too, or None for a leaf."""

    kind: Any
    keys: tuple[Any, ...]
    entries: tuple["_Nested | None", ...]


def fuse(function: Callable[..., Any], /) -> Callable[..., Any]:
    """Makes a function of arrays and scalars run as one kernel, without temporaries.

    It may use operators, elementwise functions, views and reductions, and return several arrays.
    If it goes on to use a reduction's result, that takes an earlier kernel. The fused function
    also takes `out=` or `layout=`.

    >>> import ndlayout as nl
    >>> @nl.fuse
    ... def leaky(x, slope):
    ...     return nl.where(x > 0, x, slope * x)
    >>> leaky(nl.asarray([-2.0, 3.0]), 0.25)
    Array([-0.5,  3. ], dtype=float64)
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {function!r}")
    cache = _Cache(function)

    @functools.wraps(function)
    def fused(*args: Any, out: Any = None, layout: Any = None, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        nesting = _flatten((args, kwargs), leaves)
        if any(isinstance(leaf, Symbolic) for leaf in leaves) and out is None and layout is None:
            return function(*args, **kwargs)  # another fused function is being traced
        out, layout = _listed(out), _listed(layout)
        given, targets = destinations(out, layout)
        program, inputs, results = cache.find(nesting, leaves, targets)
        return _rebuild(results, iter(returned(program(inputs, given), out)))

    return fused


class _Cache:
    """The programs of one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.programs: dict[object, tuple[Program, _Nested | None]] = {}
        self.needed: dict[_Nested | None, frozenset[int]] = {}  # scalars whose values it looks at
        self.names = _global_names(getattr(function, "__code__", None))
        self.surroundings: list[Any] = []

    def find(
        self, nesting: _Nested | None, leaves: list[Any], targets: Any
    ) -> tuple[Program, list[Any], _Nested | None]:
        surroundings = self._surroundings()
        if len(surroundings) != len(self.surroundings) or any(
            map(operator.is_not, surroundings, self.surroundings)
        ):
            self.programs, self.surroundings = {}, surroundings

        needed = self.needed.get(nesting, frozenset())
        taken = [_take_in(leaf, number in needed) for number, leaf in enumerate(leaves)]
        kinds = tuple(kind for _, kind in taken)
        if (found := self.programs.get((nesting, kinds, targets))) is None:
            try:
                found = self._trace(nesting, kinds, targets)
            except NeedsValue as need:
                self.needed[nesting] = needed | need.positions
                return self.find(nesting, leaves, targets)
            if len(self.programs) >= _MOST_PROGRAMS:
                self.programs = {}
            self.programs[nesting, kinds, targets] = found
        return found[0], [value for value, _ in taken], found[1]

    def _trace(
        self, nesting: _Nested | None, kinds: tuple[Any, ...], targets: Any
    ) -> tuple[Program, _Nested | None]:
        trace = Trace()
        stand_ins = (
            kind.value
            if isinstance(kind, _Fixed)
            else Tracer(trace.argument(number, kind), frozenset([number]), shared=True)
            for number, kind in enumerate(kinds)
        )
        args, kwargs = _rebuild(nesting, stand_ins)
        results: list[Any] = []
        shape_of_results = _flatten(self.function(*args, **kwargs), results)
        if not results or not all(isinstance(r, _ARRAYS) or type(r) in NUMBERS for r in results):
            raise TypeError(f"fuse: the function must return one or more arrays, not {results}")
        terms: list[Value | Number] = [term_of(result, trace) for result in results]
        return build(trace, terms, targets), shape_of_results

    def _surroundings(self) -> list[Any]:
        """The variables that the function names. A program has their old values built in."""
        variables = getattr(self.function, "__globals__", {})
        values = [variables.get(name) for name in self.names]
        for cell in getattr(self.function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                values.append(cell.cell_contents)
        return values


def _take_in(leaf: Any, value_needed: bool) -> tuple[Any, Any]:
    if type(leaf) in NUMBERS:
        return (None, _Fixed(repr(leaf), leaf)) if value_needed else take_in(leaf)
    if isinstance(leaf, _ARRAYS) or (hasattr(leaf, "__array__") and not isinstance(leaf, type)):
        return take_in(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"fuse: an argument must be an array, a number or hashable, not {type(leaf).__name__}; "
            "nl.asarray makes an array"
        ) from None
    return None, _Fixed(type(leaf), leaf)


def _listed(given: Any) -> Any:
    return tuple(given) if isinstance(given, list) else given


def _flatten(value: Any, leaves: list[Any]) -> _Nested | None:
    if not isinstance(value, list | tuple | dict):
        leaves.append(value)
        return None
    keys, entries = (tuple(value), value.values()) if isinstance(value, dict) else ((), value)
    return _Nested(type(value), keys, tuple(_flatten(entry, leaves) for entry in entries))


def _rebuild(nesting: _Nested | None, leaves: Any) -> Any:
    if nesting is None:
        return next(leaves)
    entries = [_rebuild(entry, leaves) for entry in nesting.entries]
    if issubclass(nesting.kind, dict):
        return dict(zip(nesting.keys, entries))
    return getattr(nesting.kind, "_make", nesting.kind)(entries)


def _global_names(code: CodeType | None) -> list[str]:
    if code is None:
        return []
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for nested in inner for name in _global_names(nested))]
