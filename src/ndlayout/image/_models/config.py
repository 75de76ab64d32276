"""A processor's settings, under transformers' names."""

import math
from collections.abc import Mapping
from typing import Any

from .._formats import Size

_SIZES = "size", "crop_size", "pad_size", "max_image_size"


class Refused(ValueError):
    def __init__(self, name: str, value: Any, why: str) -> None:
        super().__init__(f"{name!r}: {value!r} cannot be honoured; {why}")


class Config(dict[str, Any]):
    """Its keys are attributes too, and one that it lacks is None."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    def edges(self, name: str, *keys: str) -> tuple[int, ...]:
        """The entries of a size, which must have these keys."""
        size = self.get(name)
        if not isinstance(size, dict) or not size.keys() >= set(keys):
            raise Refused(name, size, f"it needs a {' and a '.join(keys)}")
        return tuple([size[key] for key in keys])

    def sides(self, name: str) -> Size:
        height, width = self.edges(name, "height", "width")
        return height, width

    def check(self, defaults: Mapping[str, Any]) -> None:
        """Each setting that is read has the kind of its default. Sizes get their long form."""
        for name in defaults.keys() & self.keys():
            value, default = self[name], defaults[name]
            if name in _SIZES:
                is_square = name != "size" or self.default_to_square
                self[name] = None if value is None else as_edges(name, value, is_square)
            elif isinstance(default, bool):
                if value not in (None, True, False):
                    raise Refused(name, value, "write true or false, without quotes")
            elif name == "size_divisor" and value == 0:
                self[name] = 1
            elif type(default) is int and name != "resample" and not _is_count(value):
                raise Refused(name, value, "it must be a positive whole number")
            elif type(default) is float and not (
                isinstance(value, int | float) and 0 < value < math.inf
            ):
                raise Refused(name, value, "it must be a positive number")


def as_edges(name: str, size: Any, is_square: bool) -> dict[str, int]:
    edges = size
    if isinstance(size, int):
        edges = {"height": size, "width": size} if is_square else {"shortest_edge": size}
    elif isinstance(size, list) and len(size) == 2:
        edges = dict(zip(("height", "width"), size))
    if isinstance(edges, dict):
        edges = {key: value for key, value in edges.items() if value is not None}
        if all(map(_is_count, edges.values())):
            return edges
    raise Refused(name, size, "it needs positive whole numbers of pixels")


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
