"""Applies what a user says that a file holds."""

from dataclasses import replace

import numpy as np

from .._array.physical import from_physical
from .._dtypes import DType
from .._layout import Layout, LayoutError, LayoutLike
from .._layout.errors import IntsLike, RankError
from .tensors import Contents, Tensor


def described(
    contents: Contents, layout: LayoutLike | None, shape: IntsLike | None, dtype: DType | None
) -> Contents:
    """Among many tensors, `layout` applies to those whose rank fits."""
    if layout is None and shape is None and dtype is None:
        return contents
    many = len(contents.tensors) != 1
    if many and (shape is not None or dtype is not None):
        raise ValueError(
            f"a shape or dtype describes one tensor, but it has {len(contents.tensors)}; "
            "leave them out"
        )
    tensors, fitted = dict(contents.tensors), False
    for name, tensor in contents.tensors.items():
        try:
            tensors[name], fitted = _as_physical(tensor, layout, shape, dtype or tensor.dtype), True
        except RankError:
            if not many:
                raise
    if not fitted:
        raise LayoutError(f"none of its {len(tensors)} tensors has the rank of {layout!r}")
    return replace(contents, tensors=tensors)


def _as_physical(
    tensor: Tensor, layout: LayoutLike | None, shape: IntsLike | None, dtype: DType
) -> Tensor:
    if tensor.layout not in (Layout(order, tensor.layout.shape) for order in "CF"):
        said = tensor.layout.shape if shape is None else shape
        if dtype == tensor.dtype and Layout(layout or tensor.layout, said, dtype) == tensor.layout:
            return tensor
        raise LayoutError(f"it records its own layout, {tensor.layout!r}; do not give it another")
    if layout is None and shape is None and dtype == tensor.dtype:
        return tensor
    # Wrapping checks the description, and a mapped file is not read to be wrapped.
    stored = np.asarray(tensor.fetch().to("C"))
    return Tensor.of(from_physical(stored, "C" if layout is None else layout, shape, dtype))
