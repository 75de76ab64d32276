"""The one way in which NumPy serves what has no kernel: on the logical values.

A strided array is passed as a view. A blocked one is passed as a snapshot, which is read-only
unless the function is known to write to it, and then is written back. So no write is ever lost.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray, copyto
from .._core import DEVICE, SCALAR, apply
from .._dtypes import NUMBERS, NDArray
from .._graph.build import check_out
from .._graph.calls import Out, Symbolic, destinations
from .._graph.tracer import untraceable
from .._interop import importing
from .._layout import LayoutLike
from .._layout.derived import dense_layout, leading
from .._program import devices, explain
from .._program.aliasing import check_writable
from .._program.arrays import of_number
from .._program.conversion import snapshot, values
from .._program.program import check_distinct
from .._program.replay import replayed, replayed_with_numbers, tail_call

_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range)
_WRITE_FIRST_ARGUMENT = {
    np.copyto,
    np.put,
    np.put_along_axis,
    np.putmask,
    np.place,
    np.fill_diagonal,
}
_WRITE_FIRST_ARGUMENT |= {np.ndarray.sort, np.ndarray.partition}
_ELEMENTWISE = {np.where, np.clip, np.round, np.around, np.fix, np.nan_to_num, np.isclose, np.isin}
_ELEMENTWISE |= {np.isposinf, np.isneginf, np.angle, np.sinc, np.i0, np.copy}
# In older NumPy, functions written in C have no signature.
_UNSIGNED: dict[Any, list[str]] = {
    np.copyto: ["dst"],
    np.dot: ["a", "b", "out"],
    np.concatenate: ["arrays", "axis", "out"],
}


@replayed
def delegate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls NumPy's `function`, and gives its arrays back as Arrays. It also takes `layout=`."""
    layout = kwargs.pop("layout", None)
    written = {id(array) for array in _written(function, args, kwargs)}
    passed: dict[int, tuple[Any, NDArray, bool]] = {}  # the caller's, NumPy's, whether written

    def unwrap(value: Any) -> Any:
        if isinstance(value, Array) and value._flags & DEVICE:
            if typos := sorted(kwargs.keys() & {"dim", "keepdim"}):
                raise TypeError(f"{_name(function)} has no {typos[0]}=; use axis= and keepdims=")
            options = "".join(f" with {name}=" for name in kwargs.keys() & {"where"})
            raise devices.no_kernel(f"{_name(function)}{options} has no GPU kernel", value._flags)
        if isinstance(value, (Array, np.ndarray)):
            if (key := id(value)) not in passed:
                passed[key] = value, _for_numpy(value, key in written), key in written
            return passed[key][1]
        if value.__class__ in NUMBERS or value is None:
            return value
        if isinstance(value, Symbolic):
            if value.shape:
                name = function.__name__.lstrip("_")
                raise untraceable("where with one argument" if function is np.where else name)
            return value._concrete()
        if isinstance(value, Sequence) and not isinstance(value, _FLAT_SEQUENCES):
            return (tuple if isinstance(value, tuple) else list)(map(unwrap, value))
        return importing.readable(value)

    if isinstance(kwargs.get("dtype"), str):
        kwargs["dtype"] = _dtypes.parse(kwargs["dtype"])
    call = function, tuple(map(unwrap, args)), {key: unwrap(kwargs[key]) for key in kwargs}
    explain.record("numpy", f"{function.__name__.lstrip('_')}, on the logical values")
    write_backs = [
        (_written_back, original, ndarray)
        for original, ndarray, is_written in passed.values()
        if is_written and isinstance(original, Array) and not original._type.strided
    ]
    follows = "all" if _is_elementwise(function) else "first" if kwargs.get("keepdims") else None
    operands = [entry for entries in passed.values() for entry in entries]
    passed.clear()  # `unwrap` refers to itself, and would hold them until the collector ran
    then = [*write_backs, (_as_arrays, layout, follows, *operands)]
    return tail_call(apply, *call, then=then, writes=True)


def _written_back(result: Any, original: Array, snapshot: NDArray) -> Any:
    copyto(original, snapshot)
    return result


@replayed_with_numbers(0)
def _as_arrays(value: Any, layout: LayoutLike | None, follows: str | None, *passed: Any) -> Any:
    """NumPy's result. `passed` has the three entries of each operand."""
    if isinstance(value, (list, tuple)):
        entries = (_as_arrays(entry, layout, follows, *passed) for entry in value)
        return getattr(type(value), "_make", type(value))(entries)
    originals = passed[::3]
    for original, ndarray, is_written in zip(originals, passed[1::3], passed[2::3]):
        if value is ndarray and (is_written or isinstance(original, Array)):
            return original if layout is None else asarray(original).to(layout)
    if not _is_supported(value):
        return value
    if isinstance(value, np.generic):
        return of_number(value, _dtypes.resolve(value.dtype), SCALAR).to(layout)
    result = asarray(value)
    if layout is not None or not follows:
        return result.to(layout)
    # As a kernel's does, a reduction that keeps its axes keeps their order and blocks.
    layouts = [
        x.layout for x in originals[: 1 if follows == "first" else None] if isinstance(x, Array)
    ]
    shape = layouts[0].shape if layouts and follows == "first" else result.shape
    leader = leading(layouts, shape) if len(shape) == result.ndim else None
    return result.to(leader and dense_layout(leader, result.shape))


def served(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's function as one of ours: it takes and gives Arrays, and has `out=` and `layout=`."""

    @functools.wraps(function, assigned=(), updated=())
    def ours(*args: Any, out: Out = None, layout: LayoutLike | None = None, **kwargs: Any) -> Any:
        if devices.place_of(kwargs.get("device")):
            device = kwargs.pop("device")
            return deliver(delegate(function, *args, **kwargs).to_device(device), out, layout)
        return by_numpy(function, out, layout, *args, **kwargs)

    ours.__name__ = ours.__qualname__ = function.__name__.lstrip("_")
    ours.__module__ = "ndlayout"
    ours.__doc__ = (
        f"The array API's `{ours.__name__}`, computed by NumPy on the logical values. "
        "It also takes `out=` and `layout=`."
    )
    return replayed(ours)


def by_numpy(
    function: Callable[..., Any], out: Out, layout: LayoutLike | None, *args: Any, **kwargs: Any
) -> Array:
    result: Array = delegate(function, *args, layout=layout if out is None else None, **kwargs)
    return result if out is None else deliver(result, out, layout)


def deliver(result: Array, out: Out, layout: LayoutLike | None) -> Array:
    """A finished result, put where `out=` or `layout=` says."""
    if out is None:
        return result.to(layout)
    _, (target,) = destinations(out, layout)
    check_out(result.shape, result.dtype, target)
    copyto(out, result)
    return out  # type: ignore[return-value]


def _for_numpy(value: Array | NDArray, written: bool) -> NDArray:
    if not isinstance(value, Array):
        return value
    if written:
        check_writable(value)
        check_distinct(value.layout)
    return snapshot(value) if written and not value._type.strided else values(value)


def _written(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    names = _parameters(function)
    named = dict(zip(names, args)) | kwargs
    out = named.get("out")
    yield from out if isinstance(out, tuple) else [out]
    in_place = function is np.nan_to_num and not named.get("copy", True)
    if in_place or function in _WRITE_FIRST_ARGUMENT or _ufunc_method(function) == "at":
        yield args[0] if args else named.get(names[0] if names else "")
    if named.get("overwrite_input"):
        yield named.get("a")


@functools.lru_cache(maxsize=512)
def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return _UNSIGNED.get(function, [])
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _name(function: Any) -> str:
    ufunc = f"{function.__self__.__name__}." if _ufunc_method(function) else ""
    return f"{ufunc}{function.__name__.strip('_')}"


def _ufunc_method(function: Any) -> str | None:
    return function.__name__ if isinstance(getattr(function, "__self__", None), np.ufunc) else None


def _is_elementwise(function: Any) -> bool:
    return (
        function.signature is None if isinstance(function, np.ufunc) else function in _ELEMENTWISE
    )


def _is_supported(value: Any) -> bool:
    is_plain = value.__class__ is np.ndarray or isinstance(value, np.generic)
    return is_plain and _dtypes.is_supported(value.dtype)
