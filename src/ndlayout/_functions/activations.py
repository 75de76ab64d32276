"""The functions of neural networks that NumPy lacks. All can be used in `fuse`."""

from typing import Any

from .._array.array import Array
from .._graph import activations
from .._graph.calls import Out, compute
from .._graph.purity import pure
from .._layout import LayoutLike
from .._layout.errors import IntsLike, as_axes
from .._program.replay import replayed, replayed_with_numbers


@pure
@replayed
def softmax(
    x: Any, axis: IntsLike | None = -1, *, out: Out = None, layout: LayoutLike | None = None
) -> Array:
    """`exp(x)` over its sum along these axes, without overflow, in one trip through memory.

    >>> softmax([[0.0, 0.0], [1000.0, -1000.0]])
    Array([[0.5, 0.5],
           [1. , 0. ]], dtype=float64)
    """
    return compute(activations.softmax, (x,), out, layout, axes=as_axes(axis), logarithm=False)


@pure
@replayed
def log_softmax(
    x: Any, axis: IntsLike | None = -1, *, out: Out = None, layout: LayoutLike | None = None
) -> Array:
    """The logarithm of `softmax`, which stays finite where that is 0."""
    return compute(activations.softmax, (x,), out, layout, axes=as_axes(axis), logarithm=True)


@pure
@replayed_with_numbers()
def sigmoid(x: Any, *, out: Out = None, layout: LayoutLike | None = None) -> Array:
    """`1 / (1 + exp(-x))`, within 4 ULP."""
    return compute(activations.sigmoid, (x,), out, layout)


@pure
@replayed_with_numbers()
def erf(x: Any, *, out: Out = None, layout: LayoutLike | None = None) -> Array:
    """The error function, within 4 ULP."""
    return compute(activations.erf, (x,), out, layout)
