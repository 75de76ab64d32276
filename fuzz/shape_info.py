"""libnd4j's shapeInfo. An input is its int64 words."""

import numpy as np

from ndlayout import Layout, LayoutError, nd4j

from .layouts import check_layout

_LAYOUTS = [Layout("C", ()), Layout("C", (5,)), Layout("F", (2, 3)), Layout("C", (0, 3))]
_LAYOUTS += [Layout("nhwc", (2, 3, 4, 5))[::-1, 1:, ::2], Layout.strided((4, 1, 3), (0, 9, 1))]
SEEDS = [nd4j.to_shape_info(layout, "float32").tobytes() for layout in _LAYOUTS]
WORDS = [
    np.int64(word).tobytes()
    for word in (0, 1, -1, 2, 32, 99, 102, 8192, 8200, 2**31, 2**61, 2**62, 2**63 - 1, -(2**63))
]


def check(data):
    words = np.frombuffer(data, np.int64, len(data) // 8)
    try:
        layout, dtype = nd4j.from_shape_info(words)
    except LayoutError:
        return
    check_layout(layout, dtype)
    assert nd4j.describe(words)
    again, same_dtype = nd4j.from_shape_info(
        nd4j.to_shape_info(layout, dtype, view=nd4j.is_view(words))
    )
    assert (again.shape, again.strides, same_dtype) == (layout.shape, layout.strides, dtype)
