"""The array's views as functions. They take anything that `asarray` does."""

from typing import Any

from .._array.array import Array
from .._array.assignment import asarray
from .._graph.values import broadcast
from .._layout.errors import IntsLike, as_shape
from .._layout.layout import Order
from .._program.replay import replayed


@replayed
def permute_dims(x: Any, /, axes: IntsLike) -> Array:
    """A view with the axes in another order."""
    return asarray(x).transpose(axes)


@replayed
def transpose(x: Any, /, axes: IntsLike | None = None) -> Array:
    """`permute_dims`, which by default reverses the axes."""
    return asarray(x).transpose(axes)


@replayed
def moveaxis(x: Any, /, source: IntsLike, destination: IntsLike) -> Array:
    """A view with some axes moved to new places, the others keeping their order."""
    return asarray(x).moveaxis(source, destination)


@replayed
def flip(x: Any, /, axis: IntsLike | None = None) -> Array:
    """A view with these axes, by default all, running backwards."""
    return asarray(x).flip(axis)


@replayed
def squeeze(x: Any, /, axis: IntsLike | None = None) -> Array:
    """A view without these unit axes; by default without all of them."""
    return asarray(x).squeeze(axis)


@replayed
def expand_dims(x: Any, /, axis: IntsLike = 0) -> Array:
    """A view with new unit axes at these places of the result."""
    return asarray(x).expand_dims(axis)


@replayed
def broadcast_to(x: Any, /, shape: IntsLike) -> Array:
    """A read-only view, repeated to `shape` by NumPy's rule."""
    return asarray(x).broadcast_to(shape)


@replayed
def reshape(x: Any, /, shape: IntsLike, order: Order = "C", *, copy: bool | None = None) -> Array:
    """The same elements in another shape: a view where there is one. See `Array.reshape`."""
    return asarray(x).reshape(shape, order=order, copy=copy)


@replayed
def matrix_transpose(x: Any, /) -> Array:
    """A view with the last two axes swapped."""
    return asarray(x).mT


def broadcast_shapes(*shapes: IntsLike) -> tuple[int, ...]:
    """The shape to which all of these broadcast."""
    return broadcast("broadcast_shapes", list(map(as_shape, shapes)))


@replayed
def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    """Views of one shape. Those that repeat elements are read-only."""
    inputs = list(map(asarray, arrays))
    shape = broadcast("broadcast_arrays", [array.shape for array in inputs])
    return tuple(array if array.shape == shape else array.broadcast_to(shape) for array in inputs)
