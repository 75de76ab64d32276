"""`fuse`: a Python function of arrays, run as the fewest kernels that can do it.

Its body runs in every call, on stand-ins, and each step is looked up. Only a function that is
provably pure is recorded, and from then on replayed.
"""

import functools
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._core import Replayed, composite_classes, has_signature, is_foreign
from .._dtypes import NUMBERS
from .._program import explain
from .._program.recording import conclude, constant, recording, spoil, unrecorded
from .._symbols import computed
from .calls import Symbolic, check_nothing_is_stored, evaluate
from .methods import Methods
from .purity import frozen
from .tracer import Trace, Tracer
from .values import Term

_ARRAYS = (Methods, np.ndarray, np.generic)
_MOST_RETRACES = 64  # for the values of scalars; beyond that, recording costs more than it saves

# A list, tuple or dict: its class, its keys, and the nesting of each entry. None is a leaf.
# A composite has its description for a class, and its sizes for keys.
_Nesting: TypeAlias = tuple[Any, tuple[Any, ...], tuple[Any, ...]] | None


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
    shadowed = _parameters(function) & {"out", "layout"}
    may_be_pure, has_failed, retraces, why_impure = True, False, 0, ""

    def fused(*args: Any, out: Any = None, layout: Any = None, **kwargs: Any) -> Any:
        nonlocal may_be_pure, has_failed, retraces, why_impure
        if shadowed and (out is not None or layout is not None):
            _check_keywords(function, shadowed, out, layout)
        leaves: list[Any] = []
        nesting = flatten((args, kwargs), leaves)
        for leaf in leaves:
            # Within another fused function; or a masked array or a matrix, which has its own rules.
            if isinstance(leaf, Symbolic) or (
                isinstance(leaf, np.ndarray) and leaf.__array_priority__ > 0
            ):
                check_nothing_is_stored(out, layout)
                return function(*args, **kwargs)

        run, tried = None, may_be_pure and (recording() or explain.steps.get() is not None)
        if tried:
            # Such an attempt has no effects, so if it fails, the function itself can say why.
            try:
                run = Run(nesting, leaves, Trace(), for_scalars=True)
                run.call(frozen(function, leaves, fuse, run.trace))
                retraces += bool(run.trace.needed)
                may_be_pure = retraces < _MOST_RETRACES
                why_impure = "it looks at numbers that keep changing"
            except Exception as error:
                if is_foreign(error.__traceback__) or hasattr(error, "_is_of_an_earlier_call"):
                    raise
                why_impure = str(error)
        if explain.steps.get() is not None:
            _explain_reruns(run, why_impure, (args, kwargs, out, layout))
        originals = containers((*args, *kwargs.values()))
        if run is None or not run.terms:
            has_failed = has_failed or tried
            spoil()
            failed, has_failed = has_failed, False
            run = Run(nesting, leaves, Trace(), for_scalars=False)
            run.use_those_without_arrays(args, kwargs)
            try:
                run.call(function)
            finally:
                run.pass_changes_on(originals)
            may_be_pure = may_be_pure and not failed
        else:
            has_failed = False
            run.pass_changes_on(originals)
        trace, results = run.trace, run.results
        inputs = _recorded_inputs(trace) if recording() else trace.inputs
        arrays = evaluate(run.terms, inputs, _listed(out), _listed(layout))
        if _is_plain(results):
            return _rebuild(results, iter(arrays))
        return conclude(operator.call, computed(functools.partial, _rebuilt, results), *arrays)

    result: Any = functools.update_wrapper(Replayed(fused, -1, frozenset()), function)
    result._remake = fuse, (function,)
    return result  # type: ignore[no-any-return]


def _explain_reruns(run: "Run | None", why_impure: str, arguments: Sequence[Any]) -> None:
    """Every body runs again for new shapes, layouts and dtypes. This is about the other times."""
    if not has_signature(*arguments):
        leaves: list[Any] = []
        flatten(arguments, leaves)
        kind = next((type(leaf).__name__ for leaf in leaves if not has_signature(leaf)), None)
        why = f"an argument is of the class {kind}" if kind else "it has too many arguments"
        explain.remark(f"fuse: the body runs in every call: {why}")
    elif run is None or not run.terms:
        explain.remark(f"fuse: the body runs in every call: {why_impure}")
    elif any(isinstance(run.trace.inputs[n], Methods) for n in run.trace.needed):
        explain.remark("fuse: the body runs in every call: it looks at a NumPy scalar's value")
    elif run.trace.needed:
        explain.remark("fuse: the body runs again for each new value of a number that it looks at")


def _parameters(function: Callable[..., Any]) -> set[str]:
    """Those that a keyword can reach. The `out` of a library's function means what ours does."""
    if str(getattr(function, "__module__", "")).partition(".")[0] in ("ndlayout", "numpy"):
        return set()
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it is written in C
        return set()
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _check_keywords(function: Any, shadowed: set[str], out: Any, layout: Any) -> None:
    for name, value in ("out", out), ("layout", layout):
        if name in shadowed and value is not None:
            raise TypeError(
                f"fuse: {name}= could be for the result, or for the parameter of that name in "
                f"{getattr(function, '__name__', 'the function')}; rename the parameter, or pass "
                "it by position"
            )


class Run:
    """One run of a body on stand-ins. `nesting` is that of its arguments and keywords."""

    def __init__(
        self, nesting: _Nesting, leaves: Sequence[Any], trace: Trace, for_scalars: bool
    ) -> None:
        self.trace, self.leaves = trace, leaves
        self.stand_ins = trace.stand_ins(leaves, for_scalars)
        self.args, self.kwargs = _rebuild(nesting, iter(self.stand_ins))
        # The function gets copies of lists and dicts. Each is here with what it held at first.
        copies = containers((*self.args, *self.kwargs.values()))
        self.containers = [(copy, _contents(copy)) for copy in copies]
        self.terms: tuple[Term, ...] = ()
        self.results: _Nesting = None

    def use_those_without_arrays(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A list or dict that holds no stand-in need not be a copy."""

        def chosen(copy: Any, original: Any) -> Any:
            leaves: list[Any] = []
            flatten(copy, leaves)
            return copy if Tracer in map(type, leaves) else original

        if self.containers:
            self.args = tuple(map(chosen, self.args, args))
            self.kwargs = {name: chosen(self.kwargs[name], kwargs[name]) for name in kwargs}

    def call(self, function: Callable[..., Any]) -> None:
        unrecorded(self._call, function)

    def _call(self, function: Callable[..., Any]) -> None:
        results: list[Any] = []
        try:
            self.results = flatten(function(*self.args, **self.kwargs), results)
            if not results or not all(
                isinstance(r, _ARRAYS) or r.__class__ in NUMBERS for r in results
            ):
                raise TypeError(f"fuse: the function must return one or more arrays, not {results}")
            self.terms = tuple(map(self.trace.term_of, results))
        finally:
            self.trace.finished = True

    def pass_changes_on(self, originals: Sequence[Any]) -> None:
        """What the function did to its copies is done to the caller's lists and dicts."""
        if all(_is_unchanged(*pair) for pair in self.containers):
            return
        by_id = dict(zip(map(id, self.stand_ins), self.leaves))
        by_id |= {id(copy): original for (copy, _), original in zip(self.containers, originals)}

        def real(entry: Any) -> Any:
            if id(entry) in by_id:
                return by_id[id(entry)]
            if isinstance(entry, Tracer):
                return entry._computed()
            leaves: list[Any] = []
            nesting = flatten(entry, leaves, by_id)
            return _rebuild(nesting, map(real, leaves)) if nesting else entry

        for (copy, before), original in zip(self.containers, originals):
            if not _is_unchanged(copy, before):
                spoil()
                entries = list(map(real, copy.items() if isinstance(copy, dict) else copy))
                original.clear()
                (original.update if isinstance(copy, dict) else original.extend)(entries)


def containers(entries: Iterable[Any]) -> list[Any]:
    """Those of which a body gets a copy: lists, dicts, encoded weights and Frames."""
    copied = []
    for entry in entries:
        if (kind := type(entry)) in (list, dict, OrderedDict):
            copied += [entry, *containers(entry if kind is list else entry.values())]
        elif kind is tuple or (isinstance(entry, tuple) and hasattr(kind, "_make")):
            copied += containers(entry)
        elif kind in composite_classes:
            copied.append(entry)
    return copied


def _contents(container: Any) -> list[Any]:
    if type(container) in composite_classes:
        return []
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_unchanged(container: Any, contents: list[Any]) -> bool:
    return list(map(id, _contents(container))) == list(map(id, contents))


def _recorded_inputs(trace: Trace) -> list[Any]:
    """The arrays that a pure function makes are the same in every call."""
    for array in trace.made:
        constant(array)
    if (inputs := trace.replayable_inputs()) is None:
        spoil()
    return inputs or trace.inputs


def _listed(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def flatten(value: Any, leaves: list[Any], whole: Container[int] = ()) -> _Nesting:
    """`whole` has the ids of objects that are leaves, whatever their class."""
    kind = object if whole and id(value) in whole else type(value)
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return kind, (), tuple([flatten(entry, leaves, whole) for entry in value])
    if kind is dict or kind is OrderedDict:
        entries = [flatten(entry, leaves, whole) for entry in value.values()]
        return kind, tuple(value), tuple(entries)
    if kind in composite_classes:
        description, arrays, sizes = value._parts
        return description, sizes, tuple([flatten(array, leaves) for array in arrays])
    leaves.append(value)
    return None


def _rebuild(nesting: _Nesting, leaves: Iterator[Any]) -> Any:
    if nesting is None:
        return next(leaves)
    kind, keys, inner = nesting
    entries = [next(leaves) if entry is None else _rebuild(entry, leaves) for entry in inner]
    if kind is dict or kind is OrderedDict:
        return kind(zip(keys, entries))
    if kind is tuple or kind is list:
        return kind(entries)
    return kind._make(entries, *[] if isinstance(kind, type) else [keys])


def _rebuilt(nesting: _Nesting, *leaves: Any) -> Any:
    return _rebuild(nesting, iter(leaves))


def _is_plain(nesting: _Nesting) -> bool:
    """Whether a tape can build it."""
    if nesting is None:
        return True
    kind, keys, entries = nesting
    return kind in (tuple, list) and not keys and all(map(_is_plain, entries))
