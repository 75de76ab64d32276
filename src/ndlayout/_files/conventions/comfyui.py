"""ComfyUI, which has no config: a tensor beside each layer, or the metadata, names its format."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..configs import Configs, Settings
from ..errors import quoted
from ..safetensors import json_object
from ..tensors import Contents
from .checkpoint import Checkpoint, Claim, Layer
from .convention import Convention
from .scaled import four_bit_floats, scaled

METADATA = "_quantization_metadata"
_OLD_MARKER = "scaled_fp8"
_BY_DTYPE = {"uint8": "nvfp4", "int8": "int8_tensorwise"}


def _announced(_: Configs, contents: Contents) -> Settings | None:
    if METADATA in contents.metadata:
        return json_object(contents.metadata[METADATA], f"its {METADATA}")
    return {} if is_marked(contents) else None


def is_marked(contents: Contents) -> bool:
    markers = ".comfy_quant", f".{_OLD_MARKER}"
    return METADATA in contents.metadata or any(f".{n}".endswith(markers) for n in contents.tensors)


def _read(checkpoint: Checkpoint) -> None:
    layers = checkpoint.settings.get("layers")
    declared = layers if isinstance(layers, dict) else {}
    checkpoint.each("weight", ("float8", "int8", "uint8"), partial(_weight, declared))
    checkpoint.each("scale_weight", (), partial(_drop_scale_of_one, checkpoint))
    for name in checkpoint.free:
        if f".{name}".endswith(f".{_OLD_MARKER}"):
            checkpoint.extras[name] = None
    checkpoint.has_plain_float8 = True


def _drop_scale_of_one(checkpoint: Checkpoint, layer: Layer) -> None:
    """The first format gave scales to every linear layer, even to one that stayed float."""
    if "weight" in layer and (layer.values("scale_weight") == 1).all():
        for key in filter(layer.__contains__, ("scale_weight", "scale_input")):
            checkpoint.extras[layer.name(key)] = None


def _weight(declared: Mapping[str, Any], layer: Layer) -> Claim | None:
    settings = _settings(declared, layer)
    format = settings.get("format") or _BY_DTYPE.get(layer.dtype("weight"), "float8_e4m3fn")
    if any(
        isinstance(part, dict) and part.get("convrot")
        for part in (settings, settings.get("params"))
    ):
        format = "convrot"
    if format == "nvfp4":
        scheme = "nvfp4:tiled=1,high_first=1,factor=1"
        claim = four_bit_floats(layer, "weight", scheme, "weight_scale", "weight_scale_2")
    elif format == "mxfp8":
        claim = Claim("mxfp8:tiled=1", layer.shape("weight"), ("weight", "weight_scale"))
    elif format in ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise"):
        return scaled(layer)
    else:
        raise ValueError(
            f"ComfyUI's format {quoted(format)} is not supported; start from the float model"
        )
    if "bias" in layer and layer["bias"].layout.size != claim.shape[0]:
        raise ValueError(
            f"its {layer['bias'].layout.size} rows are padded to {claim.shape[0]}, and ComfyUI "
            "does not store the true shape; start from the float model"
        )
    return claim


def _settings(declared: Mapping[str, Any], layer: Layer) -> Settings:
    """The metadata wins. It may name a layer without the prefix that the whole model has."""
    parts = layer.prefix[:-1].split(".")
    for name in (".".join(parts[first:]) for first in range(len(parts))):
        if name in declared:
            entry = declared[name]
            return entry if isinstance(entry, dict) else {"format": entry}
    return (
        json_object(layer.values("comfy_quant").tobytes(), "its marker")
        if "comfy_quant" in layer
        else {}
    )


COMFYUI: Convention = Convention("comfyui", _announced, _read)
