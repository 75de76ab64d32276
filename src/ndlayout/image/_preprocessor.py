"""`Preprocessor`: the settings of `to_tensor`, kept, or read from a model's config."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

import numpy as np

from .._array.array import Array
from ._configs import settings_in
from ._fits import as_size
from ._formats import ORDERS
from ._geometry import placement
from ._to_tensor import check_settings, to_tensor

_PICKLE_VERSION = 2
_FILES = "preprocessor_config.json", "processor_config.json", "config.json"
_RESIZING = "fit", "shortest_edge", "resized"
_PER_CHANNEL = "fill", "scale", "mean", "std"


@final
class Preprocessor:
    """Keywords of `to_tensor`, kept for reuse. Call it on a frame, or give it to `nl.export`.

    >>> Preprocessor(size=224, shortest_edge=256, antialias=True)
    Preprocessor(size=224, shortest_edge=256, antialias=True)
    """

    __slots__ = ("_settings",)

    def __init__(self, **settings: Any) -> None:
        try:
            check_settings(settings)
        except (ValueError, TypeError) as error:
            raise type(error)(f"Preprocessor: {error}") from None
        self._settings = settings

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any], /, **settings: Any
    ) -> "Preprocessor":
        """The preprocessing that a model's config describes. `settings` override the config's.

        With another `order`, each mean and std stays with its colour. `fit`, `shortest_edge` and
        `resized` each replace the config's way of resizing.

        `config` is a preprocessor_config.json of transformers or a config.json of timm: the file,
        its folder, or its contents. A setting that cannot be honoured raises a ValueError.

        >>> timm = {"input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.95}
        >>> Preprocessor.from_config(timm).settings["shortest_edge"]
        235
        """
        where, model = "the config", None
        try:
            if not isinstance(config, Mapping):
                path = Path(config)
                if path.is_dir():
                    path = next((path / n for n in _FILES if (path / n).exists()), path)
                if not path.is_file():
                    raise FileNotFoundError(
                        f"from_config: {str(path)!r} is neither a config nor a folder with one of "
                        f"{', '.join(_FILES)}; nothing is downloaded, so fetch a model's first"
                    )
                where, beside = repr(str(path)), path.with_name(_FILES[-1])
                config = json.loads(path.read_bytes())
                model = json.loads(beside.read_bytes()) if beside.exists() else {}
            found = settings_in(config, model)
        except (ValueError, TypeError) as error:
            raise ValueError(f"from_config: {where}: {error}") from None
        return cls(**_overridden(found, settings))

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the keywords that it passes to `to_tensor`."""
        return dict(self._settings)

    def __call__(self, image: Any, **settings: Any) -> Array:
        """`to_tensor` of `image`. These settings override the kept ones, as in `from_config`."""
        return to_tensor(image, **_overridden(self._settings, settings))

    def placement(self, frame: Any, **settings: Any) -> Any:
        """`nl.image.placement` for the same call."""
        check_settings(settings := _overridden(self._settings, settings))
        names = settings.keys() & {"size", "fit", *(placement.__kwdefaults__ or ())}
        return placement(frame, **{name: settings[name] for name in names})

    def __repr__(self) -> str:
        return f"Preprocessor({', '.join(f'{k}={v!r}' for k, v in self._settings.items())})"

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        return _PICKLE_VERSION, self._settings

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        version, settings = state
        if version not in (1, _PICKLE_VERSION):
            raise ValueError(
                f"this Preprocessor was pickled in version {version}; upgrade ndlayout"
            )
        self._settings = _from_version_1(settings) if version == 1 else settings


def _from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """There the scale was 1/255 for every frame, and a zero point's dtype meant nothing."""
    settings = {"scale": 1 / 255} | settings
    if settings.get("quantize") is not None:
        scale, zero_point = settings["quantize"]
        settings["quantize"] = scale, np.asarray(zero_point).tolist()
    return settings


def _overridden(kept: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Settings depend on each other, so an override may change more than its own."""
    if not overrides:
        return kept
    if overrides.keys() & _RESIZING:
        kept = {name: value for name, value in kept.items() if name not in _RESIZING}
    for name in _RESIZING[1:]:
        if overrides.get("size") is not None and kept.get(name) is not None:
            size, resized = as_size(overrides["size"], "size"), as_size(kept[name], name)
            if size[0] > resized[0] or size[1] > resized[1]:
                raise ValueError(
                    f"Preprocessor: size={overrides['size']!r} is cut from {name}={kept[name]!r}, "
                    f"and would get borders; pass {name}= too, or fit="
                )
    old = kept.get("order", "rgb")
    if (new := overrides.get("order", old)) != old and new in ORDERS:
        kept = kept | {n: _reordered(kept[n], old, new) for n in _PER_CHANNEL if n in kept}
        if kept.get("quantize") is not None:
            kept["quantize"] = tuple(_reordered(part, old, new) for part in kept["quantize"])
    return kept | overrides


def _reordered(values: Any, old: str, new: str) -> Any:
    """One value for each channel. Where a new channel has none, `to_tensor` refuses their count."""
    if np.size(values) != ORDERS[old] or old == "gray":
        return values
    flat = values if isinstance(values, tuple | list) else np.ravel(values)  # in their dtype
    if new == "gray" or not set(new) <= set(old):
        return flat[0] if len(set(flat)) == 1 else values
    return tuple(flat[old.index(name)] for name in new)
