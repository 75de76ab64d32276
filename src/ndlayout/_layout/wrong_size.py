"""Says what a buffer of an unexpected size might hold."""

from .common_formats import of_size, padded_formats, pitched_formats, usual_formats
from .derived import copy_layout
from .errors import LayoutError
from .formats import vendor_of
from .layout import Layout, familiar_name

_DTYPES = {4: "float32", 2: "float16", 1: "int8", 8: "float64"}
_MOST = 3  # formats for each item size


def readings_of_size(layout: Layout, itemsize: int, nbytes: int) -> list[str]:
    """Phrases for the layouts and dtypes in which `layout`'s shape takes `nbytes`.

    Those that change one thing come first: the layout, and then the dtype.
    """
    if not layout.size:
        return []
    usual = list(usual_formats(layout.shape))
    one_change, two_changes = [_other_layouts(usual, layout, itemsize, nbytes)], []
    for size, name in _DTYPES.items():
        if size == itemsize:
            continue
        dtype = f"a dtype of {size} byte{'s' if size > 1 else ''} ({name})"
        if _nbytes_as(layout, size) == nbytes:
            one_change.append(f"{dtype} in this layout")
        elif layouts := _fitting(usual, layout, size, nbytes):
            two_changes.append(f"{dtype} in {layouts}")
    return [phrase for phrase in one_change + two_changes if phrase]


def _other_layouts(usual: list[str], layout: Layout, itemsize: int, nbytes: int) -> str:
    padded = list(padded_formats(layout, itemsize, nbytes))
    if vendor := vendor_of(layout._name or ""):
        # Its runtime reported the block, so other blocks of the same size would only mislead.
        if vendor.native and (names := _fitting(padded, layout, itemsize, nbytes)):
            return f"{names} (dims= takes the runtime's native dims)"
        usual = sorted(usual, key=lambda name: not name.startswith(vendor.name))
    pitched = pitched_formats(layout.shape, itemsize, nbytes)
    return _fitting([*usual, *pitched, *padded], layout, itemsize, nbytes)


def _fitting(names: list[str], like: Layout, itemsize: int, nbytes: int) -> str:
    if nbytes == like.size * itemsize:
        return "any layout without padding, such as 'C'"
    layouts: list[Layout] = []
    for layout in of_size(names, like.shape, itemsize, nbytes):
        if not any(map(layout.same_mapping, layouts)):
            layouts.append(layout)
        if len(layouts) == _MOST:
            break
    return " or ".join(repr(familiar_name(layout)) for layout in layouts)


def _nbytes_as(layout: Layout, itemsize: int) -> int | None:
    try:
        return (copy_layout(layout, itemsize) if layout.itemsize else layout).span * itemsize
    except LayoutError:  # too large with wider items
        return None
