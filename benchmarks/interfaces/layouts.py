"""Layout and nl.nd4j, beside an ndarray's own bookkeeping and NumPy's index maths."""

from functools import cache

import numpy as np

import ndlayout as nl

from .case import cases

SHAPES = {"small": (1, 16, 4, 4), "large": (1, 64, 125, 125)}
# `x` holds its own offsets, and so a view of it holds those of the same view of `a`.
VIEWS = {
    "T": ("a.T", "x.T"),
    "broadcast_to": ("a.broadcast_to((2, *shape))", "np.broadcast_to(x, (2, *shape))"),
    "expand_dims": ("a.expand_dims(0)", "np.expand_dims(x, 0)"),
    "flip": ("a.flip(1)", "np.flip(x, 1)"),
    "moveaxis": ("a.moveaxis(1, 3)", "np.moveaxis(x, 1, 3)"),
    "reshape": ("a.reshape((-1, w))", "x.reshape((-1, w))"),
    "squeeze": ("a.squeeze()", "x.squeeze()"),
    "strided": ("nl.Layout.strided((h, w), (1, h))", "np.ndarray((h, w), 'i8', x, 0, (8, 8 * h))"),
    "transpose": ("a.transpose((0, 2, 3, 1))", "x.transpose((0, 2, 3, 1))"),
}
TABLE = {
    "Layout": ("nl.Layout('C', shape) => _.offsets()", "np.ndarray(shape, 'i8', x)"),
    **{f"Layout.{name}": (f"{a} => _.offsets()", x) for name, (a, x) in VIEWS.items()},
    **{f"Layout.{name}": (f"a.{name}", f"x.{name}") for name in ("ndim", "shape", "size")},
    "Layout.strides": ("a.strides => np.multiply(_, 8)", "x.strides"),
    "Layout.is_contiguous": ("a.is_contiguous()", "x.flags.c_contiguous"),
    "Layout.order": ("a.order", "'C' if x.flags.c_contiguous else 'F' if x.flags.fnc else None"),
    "Layout.index": ("a.index(77)", "np.unravel_index(77, shape)"),
    "Layout.unravel_index": ("a.unravel_index(77)", "np.unravel_index(77, shape)"),
    "Layout.offset": ("a.offset(index)", "np.ravel_multi_index(index, shape)"),
    "Layout.ravel_index": ("a.ravel_index(index)", "np.ravel_multi_index(index, shape)"),
    "Layout.offsets": (
        "blocked.offsets()",
        "np.arange(x.size).reshape(n, -1, h, w, 8).transpose(0, 1, 4, 2, 3).reshape(shape)",
    ),
    "Layout.normalize_axes": (
        "a.normalize_axes((1, -1))",
        "np.lib.array_utils.normalize_axis_tuple((1, -1), 4)",
    ),
    "Layout.same_mapping": ("a.same_mapping(a)", "x.shape == x.shape and x.strides == x.strides"),
    "Layout.subarrays": ("a.subarrays((2, 3)) => _.offsets", "np.arange(0, x.size, h * w)"),
    "Layout.tile_index": ("a.tile_index((1, w), index)", "index[2] % 1, index[3] % w"),
    "Layout.tile_offsets": ("a.tile_offsets((w,), (2,))", "np.arange(2, x.size, w)"),
    "Layout.element_stride": ("a.element_stride()",),
    "Layout.format": ("blocked.format",),
    "Layout.overlaps_itself": ("gapped.overlaps_itself",),
    "Layout.physical_shape": ("blocked.physical_shape",),
    "Layout.to_c": ("blocked.to_c('tensor')",),
    "nd4j.to_shape_info": ("nl.nd4j.to_shape_info(a, 'float32')",),
    "nd4j.from_shape_info": ("nl.nd4j.from_shape_info(words)",),
    "nd4j.describe": ("nl.nd4j.describe(words)",),
    "nd4j.is_view": ("nl.nd4j.is_view(words)",),
}


@cache
def _variables(size):
    n, c, h, w = shape = SHAPES[size]
    a, blocked = nl.Layout("C", shape), nl.Layout("nChw8c", shape)
    x, index = np.arange(a.size).reshape(shape), (0, 9, 2, 3)
    gapped, words = blocked[..., ::3], nl.nd4j.to_shape_info(a, "float32")
    return locals()


CASES = cases(TABLE, _variables)
