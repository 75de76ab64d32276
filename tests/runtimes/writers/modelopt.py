"""NVIDIA's Model Optimizer calibrates and exports; its tensor classes decode the export."""

import copy
from functools import partial

import torch

from tests.runtimes import architectures

from .folders import layers, read, with_weights


def _decode(parts, shape):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

    codes, scale = parts["weight"], parts["weight_scale"]
    if "weight_scale_2" in parts:
        return qtensor.NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )
    if codes.dtype == torch.int8:
        return from_quantized_weight(codes, scale, "int8_sq", torch.float32)
    if scale.dtype == torch.uint8:
        return qtensor.MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    if codes.dtype == torch.uint8:
        # It has no reader for INT4. Rows 2i and 2i + 1 share a byte, and its packer confirms that.
        from modelopt.torch.export.quant_utils import pack_int4_in_uint8

        group, signed = shape[1] // scale.shape[1], codes.view(torch.int8)
        integers = torch.stack([signed << 4 >> 4, signed >> 4], 1).reshape(shape)
        weight = integers * scale.repeat_interleave(group, 1)
        assert torch.equal(pack_int4_in_uint8(weight, scale, group), codes)
        return weight
    tensor = qtensor.FP8QTensor(shape, torch.float32, codes)
    if scale.ndim > 1:
        return tensor.dequantize(scale=scale.squeeze((1, -1)), block_sizes={-2: 128, -1: 128})
    return tensor.dequantize(scale=scale.reshape(-1, 1))


def modelopt(folder, preset, attention=None, cache=False):
    """`attention` is another preset for those layers, and `cache` adds FP8 keys and values."""
    from modelopt.torch import export, quantization

    config = copy.deepcopy(getattr(quantization, preset))
    if attention:
        for rule in getattr(quantization, attention)["quant_cfg"]:
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                name = "*self_attn" + rule["quantizer_name"]
                config["quant_cfg"].append(rule | {"quantizer_name": name})
    if cache:
        config["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]
    model = architectures.build("llama")
    model.config.architectures = [type(model).__name__]
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    quantization.quantize(model, config, lambda model: model(**architectures.tokens()))
    export.export_hf_checkpoint(model, export_dir=folder)
    weights = {
        # The layer multiplies its input by `pre_quant_scale`.
        layer: _decode(parts, shapes[f"{layer}.weight"]) * parts.get("pre_quant_scale", 1)
        for layer, parts in layers(read(folder), "weight_scale").items()
    }
    return with_weights(folder, weights)


WRITERS = {
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG", cache=True),
    "modelopt-fp8-by-row": partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": partial(modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mxfp8": partial(modelopt, preset="MXFP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, preset="W4A16_NVFP4_CFG"),
    "modelopt-nvfp4-w4a4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-int4-awq": partial(modelopt, preset="INT4_AWQ_CFG"),
    "modelopt-int8-smoothed": partial(modelopt, preset="INT8_SMOOTHQUANT_CFG"),
    "modelopt-mixed": partial(modelopt, preset="W4A16_NVFP4_CFG", attention="FP8_DEFAULT_CFG"),
}
