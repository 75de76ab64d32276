"""How operators, NumPy's ufuncs and NumPy's functions reach ours, or else NumPy's own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray, copyto
from .._dtypes import NUMBERS
from .._graph.calls import apply_ufunc, traceable
from .._graph.methods import Methods, dispatch
from .._graph.tracer import Tracer
from .._interop import dask, foreign, importing
from .._program.aliasing import spans_overlap
from .._program.replay import replayed, replayed_with_numbers
from . import arranging, creation, data_types, elementwise, gathers, joining, reductions, views
from .delegation import delegate, deliver

_OURS = NUMBERS | {Array, Tracer}
_PLAIN = _OURS | {np.ndarray}
_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default  # wrappers pass it on


def operate(ufunc: np.ufunc, args: Sequence[Any], out: Array | None = None) -> Any:
    for arg in args:
        if arg.__class__ not in _PLAIN and not _is_operand(arg):
            if _takes_precedence(arg) or ufunc not in (np.equal, np.not_equal):
                return _defer_ufunc(ufunc, "__call__", args, {}) if out is None else NotImplemented
            compare = np.ndarray.__eq__ if ufunc is np.equal else np.ndarray.__ne__
            return delegate(compare, *args)  # with None or a string, as NumPy does
    if ufunc is np.matmul:
        result = delegate(ufunc, *args)
        return result if out is None else deliver(result, out, None)
    return apply_ufunc(ufunc, args, out)


def array_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (
        not kwargs
        and method == "__call__"
        and all(arg.__class__ in _OURS for arg in args)
        and traceable(ufunc)
    ):
        return apply_ufunc(ufunc, args)
    out = kwargs.get("out")
    if any(map(_overrides_ufuncs, (*args, *(out or ())))):
        return _defer_ufunc(ufunc, method, args, kwargs)
    plain = method == "__call__" and traceable(ufunc) and kwargs.keys() <= {"out", "dtype"}
    if plain and all(map(_is_operand, args)) and all(map(_is_destination, out or ())):
        dtype = kwargs.get("dtype")
        return apply_ufunc(
            ufunc, args, out, dtype=None if dtype is None else _dtypes.resolve(dtype)
        )
    return delegate(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def route(function: Callable[..., Any], types: tuple[type, ...]) -> Callable[..., Any]:
    """What stands in for NumPy's function when its arrays have these classes."""
    masked = any(issubclass(kind, np.ma.MaskedArray) for kind in types if kind not in _PLAIN)
    ours = None if masked else _FUNCTIONS.get(function)

    def hand_over(*args: Any, **kwargs: Any) -> Any:
        return dask.hand_over(
            Array,
            (*args, *kwargs.values()),
            lambda lazy: lazy.__array_function__(function, types, args, kwargs),
        )

    def serve(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs = {name: value for name, value in kwargs.items() if value is not _NOT_GIVEN}
        if ours and _accepts(ours, len(args), *kwargs):
            result = ours(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return delegate(function, *args, **kwargs)

    if all(issubclass(kind, (Methods, np.ndarray)) for kind in types):
        return replayed(serve, getattr(ours, "_numbers", 0))
    return hand_over


def _defer_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return dask.hand_over(
        Array, args, lambda lazy: lazy.__array_ufunc__(ufunc, method, *args, **kwargs)
    )


def _is_operand(value: Any) -> bool:
    """Whether it is an array of numbers, with no meaning beyond that."""
    if isinstance(value, Methods) or value.__class__ in NUMBERS:
        return True
    if _takes_precedence(value) or isinstance(value, str | bytes):
        return False
    if isinstance(value, list | tuple) and any(isinstance(entry, Methods) for entry in value):
        return True
    if foreign.importer(value.__class__) or foreign.is_on_gpu(value):
        return True
    if isinstance(value, memoryview):
        value = importing.to_ndarray(value, None)
    typed = isinstance(value, np.ndarray | np.generic)
    dtype = (value if typed else np.asarray(importing.readable(value))).dtype
    return _dtypes.is_supported(dtype if dtype.isnative else dtype.newbyteorder())


def _is_destination(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return _is_operand(value) and value.dtype.isnative and value.flags.aligned
    return True


def _takes_precedence(value: Any) -> bool:
    """Masked arrays and matrices say so by their priority."""
    subclass = isinstance(value, np.ndarray) and value.__array_priority__ > 0
    return subclass or _overrides_ufuncs(value)


def _overrides_ufuncs(value: Any) -> bool:
    theirs = getattr(value.__class__, "__array_ufunc__", np.ndarray.__array_ufunc__)
    return theirs is not np.ndarray.__array_ufunc__ and not isinstance(value, Methods)


@functools.lru_cache(maxsize=1024)
def _accepts(function: Callable[..., Any], positional: int, *keywords: str) -> bool:
    """NumPy serves the options that ours lack, such as `where=`."""
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@replayed_with_numbers(1)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind") -> Any:
    # NumPy checks the cast on a sample, for which any Python number of its class will do.
    sample: Any = src.__class__() if src.__class__ in NUMBERS else np.zeros((), asarray(src).dtype)
    with np.errstate(all="ignore"):
        np.copyto(np.zeros((), _dtypes.parse(dst.dtype)), sample, casting)
    return copyto(dst, src)


@replayed_with_numbers()
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **options: Any) -> Any:
    if not options.keys() <= {"min", "max", "layout"}:
        return NotImplemented
    low, high = options.pop("min", a_min), options.pop("max", a_max)
    return elementwise.clip(a, low, high, out, **options)


def _nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    """In a fused function."""
    if not isinstance(x, Tracer) or not copy or x.dtype.kind != "f":
        return NotImplemented
    limits = np.finfo(x.dtype)
    result: Any = x
    for chosen, fill, usual in (
        (np.isnan(x), nan, 0),
        (x == np.inf, posinf, limits.max),
        (x == -np.inf, neginf, limits.min),
    ):
        number = usual if fill is None else fill
        result = elementwise.where(chosen, asarray(number, dtype=x.dtype), result)
    return result


def _sharing(function: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """On a GPU, arrays count as sharing memory if their spans overlap."""

    def shares(a: Any, b: Any) -> bool:
        if any(isinstance(x, Array) and x.device != "cpu" for x in (a, b)):
            return type(a) is type(b) and spans_overlap(a, b)
        return function(_memory_of(a), _memory_of(b))

    return shares


def _memory_of(value: Any) -> Any:
    if not isinstance(value, Array):
        return value
    return value.storage if not value._type.strided else np.asarray(value)


def _like(ours: Callable[..., Array]) -> Callable[..., Any]:
    return lambda x, dtype=None, order="K": ours(x, dtype=dtype) if order == "K" else NotImplemented


def _on_numbers(ours: Callable[..., Array]) -> Callable[..., Any]:
    """NumPy also indexes its own arrays of strings and objects with ours."""

    @functools.wraps(ours, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        usual = args and _is_operand(args[0])
        return ours(*args, **kwargs) if usual else NotImplemented

    return function


def _pad(array: Any, *args: Any, **kwargs: Any) -> Array:
    """In NumPy's order."""
    if isinstance(array, Array):
        fortran = array.layout.is_contiguous("F") and not array.layout.is_contiguous()
        kwargs.setdefault("layout", "F" if fortran and array._type.strided else "C")
    return arranging.pad(array, *args, **kwargs)


def _stacking(axis: int) -> Callable[..., Any]:
    def stack(arrays: Any) -> Any:
        plain = all(getattr(array, "ndim", 0) > 1 for array in arrays)
        return joining.concat(arrays, axis) if plain else NotImplemented

    return stack


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: reductions.sum,
    np.prod: reductions.prod,
    np.mean: reductions.mean,
    np.var: reductions.var,
    np.std: reductions.std,
    np.min: reductions.min,
    np.amin: reductions.min,
    np.max: reductions.max,
    np.amax: reductions.max,
    np.argmin: reductions.argmin,
    np.argmax: reductions.argmax,
    np.any: reductions.any,
    np.all: reductions.all,
    np.count_nonzero: reductions.count_nonzero,
    np.where: elementwise.where,
    np.nan_to_num: _nan_to_num,
    np.clip: _clip,
    np.round: elementwise.round,
    np.around: elementwise.round,
    np.real: elementwise.real,
    np.imag: elementwise.imag,
    np.concatenate: joining.concat,
    np.stack: joining.stack,
    np.vstack: _stacking(0),
    np.hstack: _stacking(1),
    np.split: joining.split,
    np.array_split: joining.array_split,
    np.unstack: joining.unstack,
    np.take: _on_numbers(gathers.take),
    np.take_along_axis: _on_numbers(gathers.take_along_axis),
    np.nonzero: gathers.nonzero,
    np.pad: _on_numbers(_pad),
    np.roll: _on_numbers(arranging.roll),
    np.repeat: _on_numbers(arranging.repeat),
    np.tile: _on_numbers(arranging.tile),
    np.transpose: views.transpose,
    np.matrix_transpose: views.matrix_transpose,
    np.swapaxes: Methods.swapaxes,
    np.moveaxis: views.moveaxis,
    np.flip: views.flip,
    np.squeeze: views.squeeze,
    np.expand_dims: views.expand_dims,
    np.broadcast_to: views.broadcast_to,
    np.reshape: lambda x, shape, order="C", *, copy=None: (
        views.reshape(x, shape, order, copy=copy) if order in ("C", "F") else NotImplemented
    ),
    np.ravel: lambda x: x.reshape(-1),
    np.copy: lambda x: x.copy(),
    np.copyto: _copyto,
    np.astype: data_types.astype,
    np.result_type: data_types.result_type,
    np.can_cast: data_types.can_cast,
    np.empty_like: _like(creation.empty_like),
    np.zeros_like: _like(creation.zeros_like),
    np.ones_like: _like(creation.ones_like),
    np.full_like: replayed_with_numbers(1)(
        lambda x, fill_value, dtype=None: creation.full_like(x, fill_value, dtype=dtype)
    ),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x: x.size,
    np.shares_memory: _sharing(np.shares_memory),
    np.may_share_memory: _sharing(np.may_share_memory),
}

dispatch.operate, dispatch.array_ufunc = operate, array_ufunc
dispatch.route, dispatch.delegate = route, delegate
