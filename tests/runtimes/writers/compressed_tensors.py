"""compressed-tensors rounds, packs, writes the config and unpacks. The ranges are plain extrema."""

from functools import partial

import torch

from tests.runtimes import architectures

from .folders import layers, read, with_weights


def _calibrate(module):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight
    rows, columns = weight.shape
    whole = weight.shape if args.strategy == "tensor" else (1, args.group_size or columns)
    height, width = args.block_structure or whole
    blocks = weight.view(rows // height, height, columns // width, width)
    shared = None
    if hasattr(module, "weight_global_scale"):
        shared = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data = shared
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, shared)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape).to(weight.dtype)
    module.weight_zero_point.data = zero.reshape(module.weight_scale.shape)
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.fill_(0 if name.endswith("zero_point") else 0.03125)


@torch.no_grad()
def compressed(folder, groups, architecture="llama"):
    """`groups` has targets for the names of presets, or whole schemes."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor

    model = architectures.build(architecture)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = dict(model.named_modules())
    for module in modules.values():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    weights = {}
    for layer, parts in layers(read(folder), "weight_scale").items():
        scheme = modules[layer].quantization_scheme
        if parts["weight_scale"].dtype == torch.bfloat16:
            parts["weight_scale"] = parts["weight_scale"].float()
        codec = BaseCompressor.get_value_from_registry(scheme.format.value)
        weights[layer] = codec.decompress(parts, scheme)["weight"]
    return with_weights(folder, weights)


def _preset(name):
    return partial(compressed, groups={name: ["Linear"]})


def _integers(*targets, **weights):
    return {"targets": list(targets), "weights": {"type": "int"} | weights}


STATIC_W8A8 = _integers("Linear", num_bits=8, strategy="tensor") | {
    "input_activations": {"type": "int", "num_bits": 8, "strategy": "tensor", "symmetric": False}
}
# A name wins over a pattern, and a pattern over a class, whatever their order.
MIXED = {
    "group_0": _integers("Linear", num_bits=4, group_size=64),
    "group_1": _integers(r"re:.*mlp\.", num_bits=8, group_size=128),
    "group_2": _integers(
        "model.layers.1.mlp.down_proj", num_bits=4, group_size=32, symmetric=False
    ),
}
WRITERS = {
    "compressed-w4a16": _preset("W4A16"),
    "compressed-w4a16-asymmetric": _preset("W4A16_ASYM"),
    "compressed-w3a16": partial(
        compressed, groups={"group_0": _integers("Linear", num_bits=3, group_size=64)}
    ),
    "compressed-w8a16": _preset("W8A16"),
    "compressed-w8a8": _preset("W8A8"),
    "compressed-w8a8-static": partial(compressed, groups={"group_0": STATIC_W8A8}),
    "compressed-fp8": _preset("FP8"),
    "compressed-fp8-dynamic": _preset("FP8_DYNAMIC"),
    "compressed-fp8-block": _preset("FP8_BLOCK"),
    "compressed-nvfp4": _preset("NVFP4"),
    "compressed-mxfp4": _preset("MXFP4A16"),
    "compressed-mxfp8": _preset("MXFP8A16"),
    "compressed-mixed": partial(compressed, groups=MIXED),
    "compressed-mixed-formats": partial(
        compressed, groups={"FP8_DYNAMIC": [r"re:.*self_attn\."], "NVFP4A16": [r"re:.*mlp\."]}
    ),
}
