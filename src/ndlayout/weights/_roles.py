"""Checks a weight's shape and tensors against what its scheme stores."""

import math
import operator
from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from .. import _dtypes
from .._dtypes import DType
from .._layout.errors import Shape
from ._codec import Stored, Tensors
from ._schemes import parse


def check_shape(scheme: str, shape: Shape) -> None:
    codec = parse(scheme)[1]
    has_rank = len(shape) == 2 or codec.any_rank or (codec.stacks and len(shape) > 2)
    if not shape or 0 in shape or not has_rank:
        raise ValueError(f"{scheme} needs a weight of shape (out, in), not {shape}; reshape it")
    for extent, unit, what in zip((1, *shape)[-2:], codec.units(), ("rows", "columns")):
        if extent % unit:
            other = (
                "gguf:Q8_0 or gguf:Q5_0" if unit == 256 and not extent % 32 else "another scheme"
            )
            raise ValueError(
                f"{scheme} needs a multiple of {unit} {what}, but shape {shape} has {extent}; "
                f"pad it to {-(-extent // unit) * unit}, or use {other}"
            )


def roles_of(
    scheme: str, shape: Shape, kinds: Mapping[str, tuple[Shape, DType]]
) -> dict[str, tuple[str, Shape, DType]]:
    """For each of the codec's tensors, its key in `kinds`, and how to read it."""
    check_shape(scheme, shape)
    roles, wanted = {}, parse(scheme)[1].stored(shape, np.dtype(np.float32))
    for role, tensor in wanted.items():
        if (
            key := next((key for key in (role, *tensor.aliases) if key in kinds), None)
        ) is not None:
            extents, dtype = kinds[key]
            if tensor.any_dtype and dtype.itemsize > 1:
                extents, dtype = (math.prod(extents) * dtype.itemsize,), np.dtype(np.uint8)
            roles[role] = key, _checked(scheme, shape, key, extents, dtype, tensor), dtype
        elif not tensor.optional:
            raise ValueError(
                f"{scheme} needs the tensor {role!r}, which is not among {list(kinds)}; add it, or "
                "check the scheme"
            )
    if unknown := kinds.keys() - {key for key, *_ in roles.values()}:
        raise ValueError(
            f"{scheme} has no tensor {min(unknown)!r}; it takes {', '.join(map(repr, wanted))}"
        )
    return roles


def by_role(scheme: str, shape: Shape, tensors: Tensors) -> Tensors:
    """As the codec names and shapes them. Only a tensor with gaps is copied."""
    kinds = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    return {
        role: np.ascontiguousarray(tensors[key]).reshape(-1).view(dtype).reshape(extents)
        for role, (key, extents, dtype) in roles_of(scheme, shape, kinds).items()
    }


def _checked(
    scheme: str, shape: Shape, key: str, extents: Shape, dtype: DType, tensor: Stored
) -> Shape:
    """The shape to read it as."""
    if _dtypes.name_of(dtype) not in tensor.dtypes:
        names = " or ".join(dict.fromkeys(map(str, tensor.dtypes)))
        raise TypeError(f"{scheme} needs {key!r} as {names}, but it is {dtype}; check the scheme")
    if tensor.any_shape:
        return extents
    for wanted in tensor.shape, *tensor.other_shapes:
        if _is_regrouped(extents, wanted):
            return wanted
    raise ValueError(
        f"{scheme} needs {key!r} of shape {tensor.shape} for a weight of shape {shape}, but it "
        f"has {extents}; check the shape, which is (out, in), and the options"
    )


def _is_regrouped(extents: Shape, wanted: Shape) -> bool:
    """Tools merge or split the last axes. Any other shape of that size may be a transposition."""
    if math.prod(extents) != math.prod(wanted):
        return False
    ours, theirs = (set(accumulate(shape, operator.mul)) for shape in (wanted, extents))
    return len(extents) < 2 or (extents[:1] == wanted[:1] and (ours <= theirs or theirs <= ours))
