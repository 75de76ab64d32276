"""Exchange with ncnn. Its Mats may be packed, which neither NumPy nor its own binding can view."""

import operator
import sys
from typing import Any

from . import _dtypes
from ._array.array import Array
from ._array.assignment import asarray, copyto
from ._dtypes import DTypeLike
from ._interop import mat as _mat
from ._layout import Layout, LayoutError

__all__ = ["from_mat", "to_mat"]

_ELEMPACKS = 1, 4, 8, 16


def from_mat(mat: Any, dtype: DTypeLike | None = None) -> Array:
    """The logical array in a Mat, on the same memory, which it keeps alive.

    A Mat that does not own its memory, such as `mat.channel(0)`, gives a read-only copy.
    The shape is (w,), (h, w), (c, h, w) or (c, d, h, w), unpacked, after `n` if that is above 1.
    A Mat has no dtype: `dtype` names it, by default float32 for 4 bytes and int8 for one.
    """
    if not isinstance(mat, getattr(sys.modules.get("ncnn"), "Mat", ())):
        raise TypeError(f"from_mat takes an ncnn.Mat, not {type(mat).__name__}")
    return _mat.share(mat, None if dtype is None else _dtypes.resolve(dtype))


def to_mat(
    x: Any,
    elempack: int | None = None,
    *,
    batch: bool | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """A new Mat that owns its memory, with the values of `x`, packed and cast in one pass.

    By default `elempack` is the block that `x` has, if a Mat can have it, and otherwise 1. `batch`
    says whether the first axis counts images. It is needed at rank 4, unless `x` is in the format
    `ncnn:batch`, or is a view of a Mat that keeps its rank and its first axis' stride.
    """
    try:
        import ncnn  # noqa: F401
    except ImportError:
        raise ImportError("to_mat needs ncnn: pip install 'ndlayout[ncnn]'") from None
    array = asarray(x)
    wanted = array.dtype if dtype is None else _dtypes.resolve(dtype)
    if _dtypes.size_of(wanted) not in (1, 2, 4):
        raise TypeError(
            f"to_mat: ncnn has no {wanted}; pass dtype='float32', or another of 1, 2 or 4 bytes"
        )
    batched = _is_batched(array, batch)
    packed_axis = 1 if batched else 0
    if not array.size or not 1 <= array.ndim - packed_axis <= 4:
        raise LayoutError(
            f"to_mat: a Mat has 1 to 4 axes besides its batch, none of them empty, so shape "
            f"{array.shape} with batch={batched} does not fit"
        )
    pack = _elempack_of(array.layout, packed_axis) if elempack is None else operator.index(elempack)
    if pack not in _ELEMPACKS:
        raise LayoutError(f"to_mat: elempack must be one of {_ELEMPACKS}, not {pack}")
    if (extent := array.shape[packed_axis]) % pack:
        raise LayoutError(
            f"to_mat: elempack={pack} does not divide the {extent} of axis {packed_axis}, and a "
            f"Mat cannot say that some lanes are padding; use one of "
            f"{tuple(fitting for fitting in _ELEMPACKS if not extent % fitting)}"
        )
    mat, inside = _mat.new(array.shape, wanted, pack, batched)
    copyto(inside, array)
    return mat


def _is_batched(array: Array, batch: bool | None) -> bool:
    if batch is not None:
        return bool(batch)
    if (array.layout._name or "").startswith("ncnn:batch"):
        return True
    origin, is_doubtful = array._owner, array.ndim == 4
    if isinstance(origin, _mat.Holder) and origin.layout.ndim == array.ndim:
        if _first_strides(origin.layout) == _first_strides(array.layout):
            return origin.batched
        is_doubtful = is_doubtful or origin.batched
    if is_doubtful:
        raise LayoutError(
            f"to_mat: the first axis of shape {array.shape} could count images, as in "
            "(N, C, H, W), or be the Mat's own, as in (c, d, h, w); pass batch=True for the "
            "first, or batch=False"
        )
    return array.ndim == 5


def _first_strides(layout: Layout) -> list[int]:
    return [abs(digit.stride) for digit in layout._form.axes[0].digits]


def _elempack_of(layout: Layout, packed_axis: int) -> int:
    axis, level, block, _ = layout._form.physical_axes()[-1]
    usable = (
        axis == packed_axis and level and block in _ELEMPACKS and not layout.shape[axis] % block
    )
    return block if usable else 1
