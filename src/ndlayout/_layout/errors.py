"""The error that layouts raise, and the checks of arguments that many functions share."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import SupportsIndex, TypeAlias

from numpy.exceptions import AxisError

from .._symbols import as_index, fixed, minimum

Shape: TypeAlias = tuple[int, ...]
IntsLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

MAX_RANK = 32
MAX_BYTES = 2**63 - 1


class LayoutError(ValueError):
    """A format, shape, layout or buffer does not fit."""

    __module__ = "ndlayout"


class RankError(LayoutError):
    """The format is sound, but is for another number of axes."""


@contextmanager
def naming(operation: str) -> Iterator[None]:
    """Inner code states the fact; the public function adds which operation met it."""
    try:
        yield
    except LayoutError as error:
        raise type(error)(f"{operation}: {error}") from None


def as_ints(values: IntsLike, what: str) -> tuple[int, ...]:
    try:
        if type(values) is tuple:
            return tuple(map(as_index, values))
        if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0:
            return tuple(map(as_index, values))
        return (as_index(values),)
    except TypeError:
        raise TypeError(
            f"{what} must be an integer or a sequence of integers, not {values!r}"
        ) from None


def as_axes(axes: IntsLike | None, what: str = "an axis") -> tuple[int, ...] | None:
    return None if axes is None else as_ints(axes, what)


def as_shape(shape: IntsLike) -> Shape:
    extents = as_ints(shape, "a shape")
    if minimum(0, *extents) < 0:
        raise LayoutError(f"shape {extents} has a negative extent")
    check_rank(len(extents))
    if math.prod(filter(None, extents)) > MAX_BYTES:
        raise LayoutError(f"shape {extents} is too large: it has 2**63 elements or more")
    return extents


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape | None:
    """By NumPy's rule; None if they do not broadcast."""
    result: Shape = ()
    for shape in shapes:
        if not result or shape == result:
            result = shape
        elif shape:
            extra = len(shape) - len(result)
            pairs = list(zip((1,) * extra + result, (1,) * -extra + shape))
            if any(a != b and a != 1 != b for a, b in pairs):
                return None
            result = tuple([b if a == 1 else a for a, b in pairs])
    return result


def check_rank(ndim: int) -> None:
    if ndim > MAX_RANK:
        raise LayoutError(f"{ndim} axes are too many; the limit is {MAX_RANK}")


def check_order(order: str) -> None:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")


def normalize_axes(axes: IntsLike, ndim: int) -> tuple[int, ...]:
    """Distinct axis numbers in [0, ndim), in the order given."""
    numbers = fixed(as_ints(axes, "an axis"))
    for axis in numbers:
        if not -ndim <= axis < ndim:
            raise AxisError(axis, ndim)
    normal = tuple(axis % ndim for axis in numbers)
    if len(set(normal)) < len(normal):
        raise ValueError(f"repeated axis in {numbers}; name each of the {ndim} axes at most once")
    return normal


def normalize_position(position: int, extent: int, axis: int) -> int:
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {extent}")
    return position % extent


def normalize_index(index: IntsLike, shape: Shape) -> tuple[int, ...]:
    entries = as_ints(index, "an index")
    if len(entries) != len(shape):
        raise IndexError(
            f"index {entries} has {len(entries)} entries, but shape {shape} has {len(shape)} axes"
        )
    return tuple(map(normalize_position, entries, shape, range(len(shape))))
