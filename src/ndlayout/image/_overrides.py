"""Keywords of `to_tensor` that replace kept ones."""

from typing import Any

import numpy as np

from ._fits import as_size
from ._formats import ORDERS

_RESIZING = "fit", "shortest_edge", "resized"
_PER_CHANNEL = "fill", "scale", "mean", "std"


def overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Settings depend on each other, so an override may change more than its own."""
    if not overrides:
        return settings
    if overrides.keys() & _RESIZING:
        settings = {name: value for name, value in settings.items() if name not in _RESIZING}
    for name in _RESIZING[1:]:
        if overrides.get("size") is not None and settings.get(name) is not None:
            size, resized = as_size(overrides["size"], "size"), as_size(settings[name], name)
            if size[0] > resized[0] or size[1] > resized[1]:
                raise ValueError(
                    f"Preprocessor: size={overrides['size']!r} is cut from "
                    f"{name}={settings[name]!r}, and would get borders; pass {name}= too, or fit="
                )
    old = settings.get("order", "rgb")
    if (new := overrides.get("order", old)) != old and new in ORDERS:
        settings = settings | {
            n: _reordered(settings[n], old, new) for n in _PER_CHANNEL if n in settings
        }
        if settings.get("quantize") is not None:
            settings["quantize"] = tuple(
                _reordered(part, old, new) for part in settings["quantize"]
            )
    return settings | overrides


def _reordered(values: Any, old: str, new: str) -> Any:
    """One value for each channel. Where a new channel has none, `to_tensor` refuses their count."""
    if np.size(values) != ORDERS[old] or old == "gray":
        return values
    flat = values if isinstance(values, tuple | list) else np.ravel(values)  # in their dtype
    if new == "gray" or not set(new) <= set(old):
        return flat[0] if len(set(flat)) == 1 else values
    return tuple(flat[old.index(name)] for name in new)
