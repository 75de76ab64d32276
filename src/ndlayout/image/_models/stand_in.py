"""An image processor of transformers whose pixels come from here."""

import importlib
import os
import sys
from functools import cache, lru_cache
from typing import Any

from .._opening import Opened, is_file
from . import inputs
from .families import FAMILIES
from .processor import PILLOW_FILTERS, Processor, plain_data

# Each with the switch that it needs, and its key.
_SAVED = {
    "mean": ("do_normalize", "image_mean"),
    "std": ("do_normalize", "image_std"),
    "scale": ("do_rescale", "rescale_factor"),
    "resample": ("", "resample"),
}
_KEPT = {"dtype", "exif", "background", "pixel"}
_FILTERS = {name: number for number, name in PILLOW_FILTERS.items()}
_LABELS = "annotations", "segmentation_maps", "masks_path", "instance_id_to_semantic_id"


def stand_in(processor: Processor, settings: dict[str, Any]) -> Any:
    """`settings` are the caller's keywords of `to_tensor`. Those that it can save become keys."""
    if others := settings.keys() - {*_SAVED, *_KEPT}:
        raise TypeError(
            f"for_transformers: it cannot keep {min(others)}= as to_tensor means it; pass the "
            "config's own keys, with a size as a dict"
        )
    config = {key: value for key, value in processor.saved_config.items() if key != "backend"}
    for name in settings.keys() & _SAVED.keys():
        switch, key = _SAVED[name]
        config |= {key: plain_data(settings[name])} | ({switch: True} if switch else {})
    kind = _subclass(processor.name, processor.config.backend == "pillow")
    instance = kind.from_dict({key: _value(key, value) for key, value in config.items()})
    instance._ndlayout = {name: settings[name] for name in settings.keys() & _KEPT}
    return instance


@cache
def _subclass(name: str, is_pillow: bool) -> Any:
    """It has its base's name, so that it saves the same config and does all else as that does."""
    transformers = importlib.import_module("transformers")
    base = getattr(transformers, f"{name}ImageProcessor{'Pil' if is_pillow else ''}")
    backend = "pillow" if is_pillow else "torchvision"

    def preprocess(self: Any, images: Any, *labels: Any, **keywords: Any) -> Any:
        if any(label is not None for label in (*labels, *map(keywords.get, _LABELS))):
            raise TypeError("this stand-in takes no annotations or maps; use transformers' own")
        settings = vars(self) | keywords
        if str(settings.get("device") or "cpu") != "cpu":
            raise TypeError(
                f"this stand-in works on the CPU, not {settings['device']}; move its result"
            )
        keys = FAMILIES[name].defaults
        config = {key: _value(key, settings[key]) for key in keys if key in settings}
        processor, reading = _prepared(name, backend, _Frozen(config), _Frozen(self._ndlayout))
        reading = reading._replace(channels=_text(settings.get("input_data_format")))
        samples = inputs.samples_of(self.fetch_images(images), reading)
        arrays = inputs.arrays_of(processor.family.arrangement(processor.config, samples), reading)
        kind = _text(settings.get("return_tensors")) or ("np" if is_pillow else "pt")
        return transformers.BatchFeature(inputs.converted(arrays, kind))

    def fetch_images(self: Any, images: Any) -> Any:
        """The processor that writes the prompt calls it. Only an address is left to the base."""
        if isinstance(images, list | tuple):
            return [self.fetch_images(image) for image in images]
        if is_file(images) and (not isinstance(images, str) or os.path.isfile(images)):
            return Opened(
                images, self._ndlayout.get("exif"), "background" in self._ndlayout
            ).decoded()
        return base.fetch_images(self, images) if isinstance(images, str) else images

    def to_dict(self: Any) -> dict[str, Any]:
        return {key: value for key, value in base.to_dict(self).items() if key != "_ndlayout"}

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _restored, (name, is_pillow), vars(self)

    members = {
        method.__name__: method for method in (preprocess, fetch_images, to_dict, __reduce__)
    }
    return type(base.__name__, (base,), members | {"_ndlayout": {}, "__module__": base.__module__})


def _restored(name: str, is_pillow: bool) -> Any:
    return object.__new__(_subclass(name, is_pillow))


def _text(member: Any) -> Any:
    return getattr(member, "value", member)


def _value(key: str, value: Any) -> Any:
    """As a config has it."""
    if key == "resample":
        return _FILTERS.get(_text(value), value)
    is_size = isinstance(value, sys.modules["transformers.image_utils"].SizeDict)
    return dict(value) if is_size else value


class _Frozen(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


@lru_cache(maxsize=32)
def _prepared(
    name: str, backend: str, config: _Frozen, settings: _Frozen
) -> tuple[Processor, inputs.Reading]:
    processor = Processor(name, False, config, {}, "", {"backend": backend})
    return processor, inputs.reading_of(processor.settings | settings, "background" in settings)
