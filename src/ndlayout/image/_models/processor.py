"""A family with its config: one of transformers' image or video processors."""

from collections.abc import Mapping
from typing import Any

from .._formats import Size
from .._pictures import Picture
from . import sizes
from .arrangements import Inputs, Stack
from .config import Config, Refused
from .families import FAMILIES, VIDEO_FAMILIES
from .prompts import passed

PILLOW_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
_EXAMPLE = 480, 640


class Processor:
    """`prompt` is the config of the processor that writes the prompt, and `model` the stem of that.

    `overrides` are the caller's, under the config's keys, and "backend".
    """

    def __init__(
        self,
        name: str,
        is_video: bool,
        settings: Mapping[str, Any],
        prompt: Mapping[str, Any],
        model: str,
        overrides: Mapping[str, Any],
    ) -> None:
        self.state = name, is_video, dict(settings), dict(prompt), model, dict(overrides)
        self.name, self.family = name, (VIDEO_FAMILIES if is_video else FAMILIES)[name]
        self.saved_config, defaults = plain_data(_over(settings, overrides)), self.family.defaults
        lengths = {key: settings[key] for key in settings.keys() & {"image_seq_length"}}
        self.prompt = Config(plain_data(lengths | dict(prompt)), stem=model)
        if overrides.get("do_sample_frames"):
            raise Refused("do_sample_frames", True, "every frame is used, so choose them first")
        stated = plain_data(_over({**settings, **passed(name, is_video, self.prompt)}, overrides))
        self.config = Config(defaults)
        for key in stated.keys() & defaults.keys():
            # Null turns a switch off, and leaves another setting its default.
            if stated[key] is not None or isinstance(defaults[key], bool) or key == "pad_size":
                self.config[key] = stated[key]
        self.config.check(defaults)
        backend = self.family.backend or overrides.get("backend", "pillow")
        self.config["backend"] = "pillow" if backend == "pil" else backend  # as transformers has it
        if self.family.adjustment:
            self.config.update(stated=stated, overrides=overrides)
            self.family.adjustment(self.config)
        try:  # so that what a config lacks shows at once
            self.of_size(_EXAMPLE, 2 if is_video else 1)
        except Refused:
            raise
        except ValueError:  # which is the example's fault
            pass
        self.geometry = self._geometry()
        self.settings = {**(self.geometry or {}), **self._values()}

    def overridden(self, overrides: Mapping[str, Any]) -> "Processor":
        *others, earlier = self.state
        return Processor(*others, _over(earlier, overrides))  # type: ignore[call-arg,arg-type]

    @property
    def only_stretches(self) -> bool:
        has_size = self.geometry is not None and self.geometry.keys() == {"size"}
        return has_size and self.config.default_to_square and not self.config.do_center_crop

    def is_key(self, name: str, value: Any) -> bool:
        """Whether a keyword is for the config. Two are also those of `to_tensor`."""
        if name == "size":
            return self.geometry is None or isinstance(value, Mapping)
        if name == "resample":
            return not isinstance(value, str)
        return name in ("backend", "do_sample_frames") or name in self.family.defaults

    def of_size(self, size: Size, frames: int = 1) -> Inputs:
        return self.family.arrangement(self.config, [[Picture.of(None, size)] * frames])

    def tokens(self, size: Size, frames: int) -> int:
        return self.family.tokens(self.config, self.prompt, self.of_size(size, frames))

    def _geometry(self) -> dict[str, Any] | None:
        """As keywords of `to_tensor`, if they can say it."""
        config, stack = self.config, self.family.arrangement
        if (
            not isinstance(stack, Stack)
            or stack.rule not in (sizes.usual, sizes.detr)
            or config.do_pad
        ):
            return None
        crop = config.sides("crop_size") if config.do_center_crop else None
        if not config.do_resize:
            return None if crop else {}
        if config.size.keys() == {"shortest_edge"}:
            geometry = dict(config.size)
        elif config.size.keys() == {"height", "width"}:
            size = config.sides("size")
            geometry = {"resized" if crop and crop != size else "size": size}
        else:
            return None
        return {"size": crop, **geometry} if crop else geometry

    def _values(self) -> dict[str, Any]:
        config, settings = self.config, dict[str, Any]()
        if config.do_resize or not isinstance(self.family.arrangement, Stack):
            if config.resample not in list(PILLOW_FILTERS):
                raise Refused(
                    "resample", config.resample, f"pass resample= one of {PILLOW_FILTERS}"
                )
            settings = {"resample": PILLOW_FILTERS[config.resample], "antialias": True}
        if self.geometry and config.do_center_crop:
            settings["crop_rounding"] = "down" if config.backend == "pillow" else "truncate"
        settings |= {} if config.backend == "pillow" else {"backend": config.backend}
        settings |= {"background": "white"} if config.do_convert_rgb else {}
        settings |= {"order": "bgr"} if config.do_flip_channel_order else {}
        scale = config.rescale_factor if config.do_rescale else 1
        settings |= {} if scale == 1 / 255 else {"scale": scale}
        if config.do_normalize:
            for name, key in ("mean", "image_mean"), ("std", "image_std"):
                if config[key] is None:
                    raise Refused("do_normalize", True, f"it needs an {key}")
                settings[name] = as_setting(config[key])
        return settings


def _over(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Qwen's budgets would override a later size."""
    dropped = ("min_pixels", "max_pixels") if overrides.get("size") is not None else ()
    return {key: value for key, value in config.items() if key not in dropped} | dict(overrides)


def as_setting(numbers: Any) -> Any:
    return tuple(numbers) if isinstance(numbers, list) else numbers


def plain_data(value: Any) -> Any:
    """As JSON would have it. That has one kind of number, so 224.0 is 224."""
    if hasattr(value, "items"):
        return {key: plain_data(entry) for key, entry in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(plain_data, value))
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole or (isinstance(value, int) and type(value) is not bool) else value
