"""comfy-kitchen encodes and decodes. The markers around its tensors follow ComfyUI's loader."""

import json
from functools import partial

import torch

from .folders import store

# The scales of the last two fill no whole tile.
SHAPES = {"blocks.0.attn.qkv": (384, 256), "blocks.0.mlp.fc": (160, 512), "final": (96, 96)}
LAYOUTS = {
    "float8_e4m3fn": "TensorCoreFP8Layout",
    "float8_e5m2": "TensorCoreFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "int8_tensorwise": "TensorWiseINT8Layout",
}


def _encode(format, **options):
    from comfy_kitchen.tensor import QuantizedTensor

    tensors = {"embedding.weight": torch.randn(40, 64).bfloat16()}
    values = dict(tensors)
    for layer, shape in SHAPES.items():
        weight = QuantizedTensor.from_float(torch.randn(shape) / 50, LAYOUTS[format], **options)
        tensors |= weight.state_dict(f"{layer}.weight")
        tensors[f"{layer}.bias"] = values[f"{layer}.bias"] = torch.randn(shape[0]).bfloat16()
        values[f"{layer}.weight"] = weight.dequantize()
    return tensors, values


def marked(folder, format, smoothed=False, **options):
    tensors, values = _encode(format, **options)
    marker = list(json.dumps({"format": format}).encode())
    for layer, (_, inputs) in SHAPES.items():
        tensors[f"{layer}.comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
        if smoothed:
            tensors[f"{layer}.pre_quant_scale"] = scale = (torch.rand(inputs) + 0.5).bfloat16()
            values[f"{layer}.weight"] = values[f"{layer}.weight"] * scale
    store(folder, tensors)
    return values


def in_metadata(folder):
    tensors, values = _encode("nvfp4")
    tensors |= {f"{layer}.input_scale": torch.tensor(0.25) for layer in SHAPES}
    listing = {"format_version": "1.0", "layers": {layer: {"format": "nvfp4"} for layer in SHAPES}}
    store(folder, tensors, _quantization_metadata=json.dumps(listing))
    return values


def scaled_fp8(folder):
    tensors, values = _encode("float8_e4m3fn")
    for layer in SHAPES:
        tensors[f"{layer}.scale_weight"] = tensors.pop(f"{layer}.weight_scale")
        tensors[f"{layer}.scale_input"] = torch.tensor(1.0)
    store(folder, tensors | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)})
    return values


WRITERS = {
    "comfy-fp8": partial(marked, format="float8_e4m3fn"),
    "comfy-fp8-e5m2": partial(marked, format="float8_e5m2", dtype=torch.float8_e5m2),
    "comfy-nvfp4": partial(marked, format="nvfp4"),
    "comfy-nvfp4-smoothed": partial(marked, format="nvfp4", smoothed=True),
    "comfy-nvfp4-in-metadata": in_metadata,
    "comfy-mxfp8": partial(marked, format="mxfp8"),
    "comfy-int8": partial(marked, format="int8_tensorwise"),
    "comfy-int8-by-row": partial(marked, format="int8_tensorwise", per_channel=True),
    "comfy-scaled-fp8": scaled_fp8,
}
