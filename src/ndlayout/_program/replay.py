"""Functions whose repeated calls the core replays, without entering Python.

While one is recorded, its number and ndarray operands are in boxes, so ask for `x.__class__` and
not `type(x)`. All that is here is safe to use anywhere. docs/architecture.md says more.
"""

import copyreg
import functools
import sys
from collections.abc import Callable, Sequence
from types import MethodDescriptorType
from typing import Any, TypeVar, cast

import numpy as np

from .._core import (
    ArrayType,
    Replayed,
    borrow,
    composite_classes,
    static_classes,
    trusted_packages,
    view,
)
from .._dtypes import NDArray
from .._layout import Layout
from .._symbols import computed
from .arrays import Array
from .recording import commit, conclude, derive, observe, spoil, unrecorded

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

# An error from any other package, in a call that cannot reach one, is a signal handler's.
trusted_packages.update(["ndlayout", "numpy", "ml_dtypes", *sys.stdlib_module_names])
static_classes.update([Layout, np.ufunc, type(np.sum), MethodDescriptorType])


def replayed(
    function: _F, numbers: int = 0, names: frozenset[str] = frozenset(), has_classes: bool = True
) -> _F:
    """Numbers are part of the signature, as an axis must be."""
    wrapper = Replayed(function, numbers, names, has_classes)
    return cast(_F, functools.update_wrapper(wrapper, function))


def replayed_with_numbers(*arguments: int | str) -> Callable[[_F], _F]:
    """Numbers in these positions and keywords, by default in all, are operands: another value is
    no miss.
    """
    names = frozenset(name for name in arguments if isinstance(name, str))
    numbers = sum(1 << position for position in arguments if isinstance(position, int))
    return functools.partial(replayed, numbers=numbers if arguments else -1, names=names)


def static(kind: type[_T]) -> type[_T]:
    """For a class whose instances never change. A signature has their identity."""
    static_classes.add(kind)
    return kind


def composite(kind: type[_T]) -> type[_T]:
    """For a class whose slot `_parts` has a static description, a tuple of Arrays and one of sizes.
    They decide all that a replayed body reads. `description._make(arrays, sizes)` makes one.
    """
    composite_classes.add(kind)
    return kind


def answer(question: Callable[..., _T], *args: Any) -> _T:
    """What a function says of numbers that may be in boxes. A replay must get the same answer."""
    return observe(question, *args)


def contents(array: NDArray) -> tuple[Any, ...]:
    """Hashable arguments for `np.ndarray`, to pass to `tail_call`. The bytes may be in a box."""
    return array.shape, array.dtype, derive(np.ndarray.tobytes, array)


def guarded_copy(values: NDArray) -> NDArray:
    """A copy of a small ndarray that may be in a box. A replay must find the same values."""
    copy: NDArray = unrecorded(np.array, values)
    observe(copy.tobytes().__eq__, derive(np.ndarray.tobytes, values))
    return copy


def held(table: bytes, type: ArrayType) -> Array:
    """An operand that the signature decides."""
    return derive(view, computed(borrow, table), 0, type, 0)


def made_in_each_call(type: ArrayType, function: Callable[..., bytes], *args: Any) -> Array:
    """An operand that depends on the values of what may be in boxes."""
    return derive(view, derive(borrow, derive(function, *args)), 0, type, 0)


def tail_call(
    function: Callable[..., Any],
    *args: Any,
    then: Sequence[tuple[Any, ...]] = (),
    writes: bool = False,
) -> Any:
    """A call's last work, which every replay repeats on real objects, so it may depend on values.

    Each entry of `then` is a function of the result so far, and its further arguments.
    """
    if writes:
        commit()
    for following, *more in then:
        function, args = following, (derive(function, *args), *more)
    return conclude(function, *args)


def without_replay() -> None:
    """The rest of this call may do anything. If it has boxes, it starts again without them."""
    spoil()


def _pickled(function: Any) -> Any:
    """By name, as a function is, if it can be found by that."""
    target: Any = sys.modules.get(function.__module__)
    for name in getattr(function, "__qualname__", "").split("."):
        target = getattr(target, name, None)
    if target is function and function.__module__ != "__main__":
        return function.__qualname__
    if remake := getattr(function, "_remake", None):
        return remake
    return replayed, (function._function, function._numbers, function._number_names)


copyreg.pickle(Replayed, _pickled)
