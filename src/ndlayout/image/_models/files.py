"""Finds a model's configs as transformers does, and reads them or timm's."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .config import Refused
from .families import FAMILIES, IMAGENET, VIDEO_FAMILIES, find, stem_of
from .processor import PILLOW_FILTERS, Processor, as_setting, plain_data

_IMAGES, _VIDEOS = "preprocessor_config.json", "video_preprocessor_config.json"
_PROCESSOR, _MODEL = "processor_config.json", "config.json"
_KINDS = "image_processor_type", "feature_extractor_type"


class Configs(NamedTuple):
    where: str
    images: Any
    videos: Any
    prompt: Mapping[str, Any]  # of the processor that holds the others
    model: Mapping[str, Any]


def configs_at(model: str | os.PathLike[str] | Mapping[str, Any]) -> Configs:
    """A file that is named counts for the pictures, whatever lies beside it."""
    model = model.to_dict() if hasattr(model, "to_dict") else model  # a processor of transformers
    if isinstance(model, Mapping):
        return _configs("the config", model, {})
    path = Path(model)
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        holder = folder / _PROCESSOR
        names = [_PROCESSOR] if holder.is_file() and "image_processor" in _read(holder) else []
        path = next((folder / n for n in (*names, _IMAGES, _MODEL) if (folder / n).exists()), path)
    if not path.is_file():
        raise FileNotFoundError(
            f"from_config: {str(path)!r} is neither a config nor a folder with one of {_IMAGES}, "
            f"{_PROCESSOR} and {_MODEL}; nothing is downloaded, so fetch those first, as with "
            "huggingface_hub.snapshot_download(name, allow_patterns='*.json')"
        )
    beside = {n: _read(folder / n) for n in (_VIDEOS, _PROCESSOR, _MODEL) if (folder / n).is_file()}
    return _configs(repr(str(path)), _read(path), beside)


def _read(path: Path) -> Mapping[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{str(path)!r}: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{str(path)!r}: it holds a {type(config).__name__}, and no JSON object")
    return config


def _configs(where: str, config: Mapping[str, Any], beside: Mapping[str, Any]) -> Configs:
    prompt = config if "image_processor" in config else beside.get(_PROCESSOR, {})
    images = config.get("image_processor", config)
    videos = prompt.get("video_processor") or beside.get(_VIDEOS) or images
    rest = {k: v for k, v in prompt.items() if k not in ("image_processor", "video_processor")}
    return Configs(where, images, videos, rest, beside.get(_MODEL, {}))


def timm_settings(configs: Configs) -> dict[str, Any] | None:
    config = configs.images
    if not isinstance(config, Mapping):
        raise ValueError(f"it holds a {type(config).__name__}, and no JSON object")
    if config.keys() & _KINDS or not ("pretrained_cfg" in config or "input_size" in config):
        return None
    return _of_timm(plain_data(config.get("pretrained_cfg", config)))


def image_processor(configs: Configs, settings: Mapping[str, Any]) -> Processor:
    """Some `settings` may be what makes the config acceptable."""
    name = _family(configs)
    keys = {key: settings[key] for key in settings.keys() & FAMILIES[name].defaults.keys()}
    keys = {
        key: value for key, value in keys.items() if key != "size" or isinstance(value, Mapping)
    }
    if isinstance(keys.get("resample"), str):
        keys["resample"] = 2  # any will do, since the keyword of `to_tensor` overrides it
    return Processor(name, False, configs.images, configs.prompt, _model(configs), keys)


def video_state(configs: Configs) -> tuple[Any, ...] | None:
    """The arguments of its Processor, which need not be sound until a video comes."""
    if not isinstance(videos := configs.videos, Mapping):
        return None
    named = videos.get("video_processor_type") or videos.get(_KINDS[0]) or _model(configs)
    name = find(named, VIDEO_FAMILIES)
    return (name, True, dict(videos), {}, _model(configs), {}) if name else None


def _model(configs: Configs) -> str:
    named = configs.prompt.get("processor_class") or configs.images.get("processor_class")
    return stem_of(named or configs.model.get("model_type") or "")


def _family(configs: Configs) -> str:
    config = configs.images
    if not {"size", "do_resize", "image_mean", *_KINDS} & set(config):
        raise ValueError(
            "it describes no preprocessing; pass a preprocessor_config.json of transformers, or a "
            "config.json of timm"
        )
    key = next((key for key in _KINDS if config.get(key)), "model_type")
    if (named := config.get(key) or configs.model.get("model_type")) is None:
        return _unnamed(config)
    if (name := find(named, FAMILIES)) is None:
        raise Refused(key, named, f"the known ones are {', '.join(FAMILIES)}")
    return name


def _unnamed(config: Mapping[str, Any]) -> str:
    """It has to say everything itself."""
    if config.get("do_center_crop") and not isinstance(config.get("size"), Mapping):
        raise ValueError("it names no image_processor_type, so its size has two meanings; add one")
    needed = ["size"] if config.get("do_resize", True) else []
    needed += ["image_mean", "image_std"] if config.get("do_normalize", True) else []
    if missing := [name for name in needed if config.get(name) is None]:
        raise ValueError(
            f"it names no image_processor_type, so its {missing[0]} is not known; add either"
        )
    name = "ConvNext" if "crop_pct" in config else "ViT"
    others = {key for family in FAMILIES.values() for key in family.defaults}
    for key, value in config.items():
        is_unread = key == "do_pad" or key not in {*FAMILIES[name].defaults, "do_reduce_labels"}
        if value and is_unread and (key in others or key.startswith("do_")):
            raise Refused(key, value, "add the image_processor_type that says what it means")
    return name


def _of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    shape = config.get("input_size") or 224
    channels, *size = shape if isinstance(shape, list | tuple) else (3, shape, shape)
    resample, mode = config.get("interpolation") or "bicubic", config.get("crop_mode") or "center"
    if len(size) != 2 or channels not in (1, 3):
        raise Refused("input_size", config["input_size"], "it needs 1 or 3 channels and two sides")
    if resample not in PILLOW_FILTERS.values():
        raise Refused("interpolation", resample, "only bilinear, bicubic and lanczos can")
    if config.get("crop_border_pixels"):
        raise Refused("crop_border_pixels", config["crop_border_pixels"], "pass roi= instead")
    resized = tuple(math.floor(side / _share(config.get("crop_pct") or 0.875)) for side in size)
    if mode != "squash" and (mode != "center" or resized[0] != resized[1]):
        raise Refused("crop_mode", mode, "only 'squash' can, and 'center' with a square input_size")
    return {
        "size": tuple(size),
        **({"resized": resized} if mode == "squash" else {"shortest_edge": resized[0]}),
        "resample": resample,
        "antialias": True,
        "mean": as_setting(config.get("mean") or IMAGENET["image_mean"]),
        "std": as_setting(config.get("std") or IMAGENET["image_std"]),
        **({"order": "gray"} if channels == 1 else {}),
    }


def _share(crop_pct: Any) -> float:
    if not isinstance(crop_pct, int | float) or not 0 < crop_pct < math.inf:
        raise Refused("crop_pct", crop_pct, "it must be a positive number")
    return crop_pct
