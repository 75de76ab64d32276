"""Runs a rule on a caller's arguments: at once, as a Program, or as a step of a trace."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._dtypes import NUMBERS, DType, DTypeLike, NDArray, resolve
from .._interop import importing
from .._layout import LayoutLike
from .._program.arrays import Array
from .._program.program import cached, cached_for_layouts
from .._program.replay import answer
from .._program.run import run
from . import elementwise
from .build import build
from .methods import Methods
from .values import Number, Priority, Term, argument

if TYPE_CHECKING:
    Out: TypeAlias = Array | NDArray | None
else:
    Out = Any
Rule: TypeAlias = Callable[..., Any]  # from Terms and options to a Value, or a tuple of them
Options: TypeAlias = tuple[tuple[str, Any], ...]
Questions: TypeAlias = Mapping[type, Callable[[Any], Any]]  # what a rule must know of a number


class Symbolic(Methods):
    """What a fused function gets in place of an argument."""

    __slots__ = ()

    def _record(self, rule: Rule, options: Options, args: Sequence[Any], asks: Questions) -> Any:
        raise NotImplementedError

    @property
    def _is_known(self) -> bool:
        """Whether it is a scalar that depends on no array."""
        raise NotImplementedError

    def _concrete(self) -> Any:
        """Its value, if it is known."""
        raise NotImplementedError


def compute(
    rule: Rule,
    args: Sequence[Any],
    out: Out = None,
    layout: LayoutLike | None = None,
    **options: Any,
) -> Array:
    """The options are hashable."""
    asks = elementwise.QUESTIONS.get(rule, {})
    result: Array = _compute(rule, tuple(options.items()), args, asks, out, layout)
    return result


def apply_ufunc(
    ufunc: np.ufunc,
    args: Sequence[Any],
    out: Any = None,
    layout: LayoutLike | None = None,
    dtype: DType | None = None,
) -> Any:
    """For the ufuncs that are `traceable`."""
    rule, asks = _rule_of(ufunc)
    return _compute(rule, () if dtype is None else (("dtype", dtype),), args, asks, out, layout)


@lru_cache(maxsize=256)
def traceable(ufunc: np.ufunc) -> bool:
    ours = getattr(np, ufunc.__name__, None) is ufunc and ufunc.signature is None
    return ours and (ufunc.nout == 1 or ufunc is np.divmod)


def step(rule: Rule, options: Options, *terms: Term) -> Any:
    return rule(*terms, **dict(options))


def take_in(arg: Any) -> tuple[Array, Priority]:
    if isinstance(arg, Array):
        return arg, Priority.ARRAY
    return importing.take(arg, None)[0], Priority.NDARRAY


def destinations(out: Any, layout: Any) -> tuple[Sequence[Array | None], Any]:
    """The arrays of `out=`, and what a Program must know of it or of `layout=`.

    Either may be a tuple, with an entry for each result.
    """
    if out is None:
        return (), layout
    if layout is not None:
        raise TypeError("pass out= or layout=, not both: out has its own layout")
    arrays = [None if one is None else destination(one) for one in _as_tuple(out)]
    return arrays, tuple([None if one is None else one._type for one in arrays])


def destination(out: Any) -> Array:
    if (shared := importing.destination(out, "out")) is None:
        raise TypeError(
            f"no layout describes out, with dtype {out.dtype} and byte strides "
            f"{out.strides}; compute the result first, then nl.copyto(out, result)"
        )
    return shared


def result_dtype(operation: str, dtype: DTypeLike | None, out: Out, default: str) -> DType:
    """For a function whose values depend on the dtype, so that `out=` must not cast them."""
    out_dtype = None if out is None else destination(out).dtype
    if dtype is None:
        return resolve(default) if out_dtype is None else out_dtype
    if (wanted := resolve(dtype)) != (wanted if out_dtype is None else out_dtype):
        raise TypeError(f"{operation}: dtype is {wanted}, but out is {out_dtype}; leave dtype out")
    return wanted


def evaluate(terms: tuple[Term, ...], inputs: Sequence[Any], out: Any, layout: Any) -> list[Any]:
    """The results, which are the caller's own objects where `out=` has them."""
    outs, targets = destinations(out, layout)
    results = run(cached_for_layouts(build, terms, targets), inputs, outs)
    if out is None:
        return results
    return [new if old is None else old for new, old in zip(results, _as_tuple(out))]


def check_nothing_is_stored(out: Any, layout: Any) -> None:
    if out is not None or layout is not None:
        raise TypeError(
            "fuse: nothing is stored until the function returns, so out= and layout= belong "
            "on the outermost fused function, and a += b is written a = a + b"
        )


def _compute(
    rule: Rule, options: Options, args: Sequence[Any], asks: Questions, out: Any, layout: Any
) -> Any:
    for arg in args:
        if isinstance(arg, Symbolic):
            check_nothing_is_stored(out, layout)
            return arg._record(rule, options, args, asks)
    inputs: list[Any] = []
    terms: list[Term] = []
    for position, arg in enumerate(args):
        if (kind := arg.__class__) in NUMBERS:
            inputs.append(arg)
            terms.append(Number(kind, position, answer(asks[kind], arg) if kind in asks else None))
        else:
            array, priority = take_in(arg)
            inputs.append(array)
            terms.append(cached(argument, position, array._type, priority))
    result = cached(step, rule, options, *terms)
    if type(result) is tuple:
        return tuple(evaluate(result, inputs, out, layout))
    return evaluate((result,), inputs, out, layout)[0]


@lru_cache(maxsize=256)
def _rule_of(ufunc: np.ufunc) -> tuple[Rule, Questions]:
    special = {np.divmod: elementwise.divmod_, np.power: elementwise.power}.get(ufunc)
    return special or partial(elementwise.call, ufunc), elementwise.QUESTIONS.get(ufunc, {})


def _as_tuple(out: Any) -> tuple[Any, ...]:
    return out if isinstance(out, tuple) else (out,)
