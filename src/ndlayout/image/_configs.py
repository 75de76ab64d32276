"""The settings of `to_tensor` that the configs of transformers and timm stand for."""

import math
import re
from collections.abc import Mapping
from typing import Any

_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_BILINEAR, _BICUBIC = {"resample": 2}, {"resample": 3}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_OVER_WHITE = {"do_convert_rgb": True}
_BY_EDGE = {"default_to_square": False}  # one number for a size is then the shortest edge

# The processors that only resize, crop and normalise, with what each does unless it is told.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "vit": {"size": 224, **_BILINEAR, **_HALF},
    "deit": {"size": 256, **_BICUBIC, **_CROPPED, **_HALF},
    "beit": {"size": 224, "crop_size": 224, **_BICUBIC, **_HALF},
    "convnext": {"size": 384, "crop_pct": 0.875, **_BY_EDGE, **_BICUBIC, **_HALF},
    **{
        name: {"size": 224, **_BY_EDGE, **_BICUBIC, **_CROPPED, **_CLIP, **_OVER_WHITE}
        for name in ("bit", "clip", "chineseclip")
    },
    "siglip": {
        "size": {"height": 224, "width": 224},
        **_BY_EDGE,
        **_BICUBIC,
        **_HALF,
        **_OVER_WHITE,
    },
    "blip": {"size": 384, **_BICUBIC, **_CLIP, **_OVER_WHITE},
    **{
        name: {"size": 256, **_BY_EDGE, **_BILINEAR, **_CROPPED, **_HALF}
        for name in ("mobilenetv1", "mobilenetv2")
    },
    "segformer": {"size": 512, **_BILINEAR, **_IMAGENET},
}
_OF_MODELS = {
    **dict.fromkeys(["vitmae", "vitmsn", "swin", "swinv2"], "vit"),
    **dict.fromkeys(["resnet", "regnet", "cvt", "convnextv2"], "convnext"),
    "dinov2": "bit",
}
_KINDS = "image_processor_type", "feature_extractor_type"
_READ = {"do_resize", "do_rescale", "rescale_factor", "do_normalize", "do_center_crop", "crop_size"}
_READ |= {
    "size",
    "resample",
    "image_mean",
    "image_std",
    "default_to_square",
    "do_convert_rgb",
    *_KINDS,
}
# These leave the values of an RGB picture alone.
_HARMLESS = {"do_reduce_labels", "reduce_labels", "processor_class", "device"}
_HARMLESS |= {"data_format", "input_data_format", "return_tensors", "disable_grouping"}
_HARMLESS |= {"image_seq_length", "transformers_version"}
_PILLOW = {1: "lanczos", 2: "bilinear", 3: "bicubic"}


def settings_in(config: Any, model: Any) -> dict[str, Any]:
    """`model` is the config.json beside it, which names the processor where it does not."""
    if not isinstance(config, Mapping):
        raise ValueError(f"it holds a {type(config).__name__}, and no JSON object")
    config = _with_ints(config)
    if "pretrained_cfg" in config or "input_size" in config:
        return _of_timm(config.get("pretrained_cfg", config))
    config = config.get("image_processor", config)
    if not {"size", "do_resize", "image_mean", *_KINDS} & set(config):
        raise ValueError(
            "it describes no preprocessing; pass a preprocessor_config.json of transformers, or a "
            "config.json of timm"
        )
    return _of_transformers(config, model.get("model_type") if isinstance(model, Mapping) else None)


def _with_ints(value: Any) -> Any:
    """JSON has one kind of number, so 224.0 is 224."""
    if isinstance(value, Mapping):
        return {key: _with_ints(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_ints, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    shape = config.get("input_size") or 224
    channels, *size = shape if isinstance(shape, list | tuple) else (3, shape, shape)
    resample, mode = config.get("interpolation") or "bicubic", config.get("crop_mode") or "center"
    if len(size) != 2 or channels not in (1, 3):
        raise _refusal("input_size", config["input_size"], "it needs 1 or 3 channels and two sides")
    if resample not in _PILLOW.values():
        raise _refusal("interpolation", resample, "only bilinear, bicubic and lanczos can")
    if config.get("crop_border_pixels"):
        raise _refusal("crop_border_pixels", config["crop_border_pixels"], "pass roi= instead")
    resized = tuple(math.floor(side / _share(config.get("crop_pct") or 0.875)) for side in size)
    if mode != "squash" and (mode != "center" or resized[0] != resized[1]):
        raise _refusal(
            "crop_mode", mode, "only 'squash' can, and 'center' with a square input_size"
        )
    return {
        "size": tuple(size),
        **({"resized": resized} if mode == "squash" else {"shortest_edge": resized[0]}),
        "resample": resample,
        "antialias": True,
        "mean": _plain(config.get("mean") or _IMAGENET["image_mean"]),
        "std": _plain(config.get("std") or _IMAGENET["image_std"]),
        **({"order": "gray"} if channels == 1 else {}),
    }


def _of_transformers(given: Mapping[str, Any], model_type: str | None) -> dict[str, Any]:
    defaults = _PROCESSORS[_processor(given, model_type)]
    # A switch that is null is off.
    config = defaults | {k: v for k, v in given.items() if v is not None or k.startswith("do_")}
    for name, value in config.items():
        if name.startswith("do_") and isinstance(value, str):
            raise _refusal(name, value, "write true or false, without quotes")
        if value and name[0] != "_" and name not in {*_READ, *_HARMLESS, *defaults}:
            raise _refusal(name, value, "if it does not change the pixels, remove it")
    settings: dict[str, Any] = {}
    crop = _sides(config, "crop_size", True) if config.get("do_center_crop") else None
    if isinstance(crop, int):
        raise _refusal("crop_size", config["crop_size"], "it needs a height and a width")
    if config.get("do_resize", True):
        if config["resample"] not in _PILLOW:
            raise _refusal("resample", config["resample"], f"only these can: {_PILLOW}")
        size = _sides(config, "size", config.get("default_to_square", True))
        if "crop_pct" in config:
            if crop or not isinstance(size, int):
                raise _refusal(
                    "crop_pct", config["crop_pct"], "it needs a shortest_edge and no crop"
                )
            is_cropped = size < 384  # which is where ConvNeXt starts to stretch
            crop, size = (
                (size, size),
                int(size / _share(config["crop_pct"])) if is_cropped else (size, size),
            )
        name = (
            "shortest_edge"
            if isinstance(size, int)
            else "resized"
            if crop and crop != size
            else "size"
        )
        settings = {name: size, "resample": _PILLOW[config["resample"]], "antialias": True}
    elif crop:
        raise _refusal("do_resize", config["do_resize"], "for a crop alone, pass roi=")
    if crop:
        settings = {"size": crop, **settings, "crop_rounding": "down"}
    if config.get("do_convert_rgb"):
        settings["background"] = "white"
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    settings |= {} if scale == 1 / 255 else {"scale": scale}
    if config.get("do_normalize", True):
        settings |= {"mean": _plain(config["image_mean"]), "std": _plain(config["image_std"])}
    return settings


def _processor(config: Mapping[str, Any], model_type: str | None) -> str:
    key = next((key for key in _KINDS if config.get(key)), "model_type")
    if (named := config.get(key) or model_type) is None:
        if config.get("do_center_crop") and not isinstance(config.get("size"), Mapping):
            raise ValueError(
                "it names no image_processor_type, so its size has two meanings; add one"
            )
        needed = ["size"] if config.get("do_resize", True) else []
        needed += ["image_mean", "image_std"] if config.get("do_normalize", True) else []
        if missing := [name for name in needed if config.get(name) is None]:
            raise ValueError(
                f"it names no image_processor_type, so its {missing[0]} is not known; add either"
            )
        return "convnext" if "crop_pct" in config else "vit"
    name = re.sub(r"(imageprocessor|featureextractor)(fast|pil)?$|[-_]", "", str(named).lower())
    if (name := _OF_MODELS.get(name, name)) not in _PROCESSORS:
        raise _refusal(key, named, f"the known ones are {', '.join(_PROCESSORS)}")
    return name


def _sides(config: Mapping[str, Any], name: str, is_square: bool) -> Any:
    """A (height, width), or the shortest edge."""
    size = config.get(name)
    if isinstance(size, int):
        return (size, size) if is_square else size
    if isinstance(size, list | tuple) and len(size) == 2:
        return tuple(size)
    given = {k: v for k, v in size.items() if v is not None} if isinstance(size, Mapping) else {}
    if set(given) == {"height", "width"}:
        return given["height"], given["width"]
    if set(given) == {"shortest_edge"}:
        return given["shortest_edge"]
    raise _refusal(name, size, "it needs a height and a width, or only a shortest_edge")


def _share(crop_pct: Any) -> float:
    if not isinstance(crop_pct, int | float) or not 0 < crop_pct < math.inf:
        raise _refusal("crop_pct", crop_pct, "it must be a positive number")
    return crop_pct


def _plain(numbers: Any) -> Any:
    return tuple(numbers) if isinstance(numbers, list) else numbers


def _refusal(name: str, value: Any, why: str) -> ValueError:
    return ValueError(f"{name!r}: {value!r} cannot be honoured; {why}")
