"""RKNN's native dims, such as `dims=[1, 6, 80, 80, 16]`, as the options that say the same."""

import math
import re

from .errors import LayoutError, Shape
from .grammar import positive
from .pattern import needs_dtype


def native_options(dims: str, shape: Shape, itemsize: float | None) -> list[str]:
    """Rockchip's converter takes the size of a plane from the dims, and keeps its rows dense."""
    numbers = re.fullmatch(r"\[([0-9, ]*)\]|\(([0-9, ]*)\)", dims)
    entries = re.findall("[0-9]+", numbers[0]) if numbers else []
    if len(entries) != 5:
        raise LayoutError(
            f"cannot read dims={dims}; give the five native dims N, C1, H, W and C2, "
            "as in 'dims=[1,6,80,80,16]'"
        )
    n, c1, h, w, c2 = (positive(number, f"dims={dims}") for number in entries)
    batch, channels, height, width = shape
    if n != batch or c1 * c2 < channels or h * w < height * width:
        raise LayoutError(
            f"dims={dims} hold a batch of {n}, up to {c1 * c2} channels and {h * w} pixels; "
            "pass the shape (N, C, H, W) of the same tensor"
        )
    options = [f"c2={c2}"]
    if c1 * c2 - channels >= c2:
        options.append(f"pad=c:{c1 * c2}")
    if w == width and h > height:
        options.append(f"pad=h:{h}")
    elif h * w > height * width:
        if itemsize is None:
            raise needs_dtype()
        options.append(f"stride=c:{math.ceil(h * w * c2 * itemsize)}")
    return options
