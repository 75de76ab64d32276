"""GPTQ and AWQ, quantised, saved, loaded again and unpacked by GPTQModel."""

from functools import partial

import torch

from tests.runtimes import architectures

from .folders import editing, float_folder, layers, read, store, with_weights

# Its default packer takes a minute to compile.
SETTINGS = {"offload_to_disk": False, "pack_impl": "original"}


def _quantise(source, folder, config):
    from gptqmodel import GPTQModel

    samples = torch.randint(3, architectures.VOCABULARY, (8, 128)).tolist()
    model = GPTQModel.load(str(source), config, device="cpu")
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples])
    model.save(str(folder))


def _gptq_weights(source, folder, **options):
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.config import GPTQConfig

    options = {"bits": 4, "group_size": 64, "desc_act": False} | options
    _quantise(source, folder, GPTQConfig(**SETTINGS, **options))
    model = GPTQModel.load(str(folder), device="cpu", backend="torch", dtype=torch.float16).model
    weights = {}
    for name, module in model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[name] = module.dequantize_weight().T
    return weights


def gptq(folder, **options):
    with float_folder("llama", torch.float16) as source:
        return with_weights(folder, _gptq_weights(source, folder, **options))


def gptq_conv1d(folder):
    with float_folder("gpt2", torch.float16) as source:
        weights = _gptq_weights(source, folder)
    return with_weights(folder, {name: weight.T for name, weight in weights.items()})


def gptq_zero_points_of_zero(folder):
    """Version 1 subtracts from whole words, so these borrow from their neighbours."""
    with float_folder("llama", torch.float16) as source:
        tensors = read(source)
        for name, tensor in tensors.items():
            if name.endswith("_proj.weight"):
                tensor[::3].abs_()
        store(source, tensors)
        return with_weights(folder, _gptq_weights(source, folder, sym=False))


def gptq_side_file(folder):
    """AutoGPTQ's early checkpoints have quantize_config.json, and nothing in config.json."""
    values = gptq(folder)
    with editing(folder / "config.json") as config:
        del config["quantization_config"]
    (folder / "quantize_config.json").write_text(
        '{"bits": 4, "group_size": 64, "damp_percent": 0.01, "desc_act": false, "sym": true}'
    )
    return values


def awq_weights(folder):
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    weights = {}
    for layer, parts in layers(read(folder), "qweight").items():
        group = len(parts["qweight"]) // len(parts["scales"])
        scales = parts["scales"].float()
        weights[layer] = dequantize_gemm(parts["qweight"], parts["qzeros"], scales, 4, group).T
    return weights


def awq(folder, architecture="llama"):
    from gptqmodel.quantization.config import AWQConfig

    with float_folder(architecture, torch.float16) as source:
        _quantise(source, folder, AWQConfig(bits=4, group_size=64, sym=False, **SETTINGS))
    return with_weights(folder, awq_weights(folder))


def awq_scaled_activation(folder):
    """AutoAWQ divides GELU's output by `act.scales`. Here they are added to GPTQModel's file."""
    from gptqmodel.quantization.awq.modules.act import ScaledActivation

    awq(folder, "gpt-neox")
    tensors, weights = read(folder), awq_weights(folder)
    values = with_weights(folder, weights)
    for layer, weight in weights.items():
        if layer.endswith("dense_4h_to_h"):
            scales = (torch.rand(weight.shape[1]) + 0.5).half()
            tensors[layer.replace("dense_4h_to_h", "act.scales")] = scales
            values[f"{layer}.weight"] = ScaledActivation(torch.nn.Identity(), scales)(weight)[0]
    store(folder, tensors)
    return values


WIDTHS = {
    r"+:.*\.0\.mlp\..*": {"bits": 8, "group_size": 32},
    r".*\.1\.self_attn\.o_proj": {"bits": 2},
    r"-:.*\.1\.mlp\.down_proj": {},
}
WRITERS = {
    "gptq": gptq,
    "gptq-asymmetric": partial(gptq, sym=False),
    "gptq-zero-points-of-zero": gptq_zero_points_of_zero,
    "gptq-v2": partial(gptq, sym=False, format="gptq_v2"),
    "gptq-2-bits": partial(gptq, bits=2, sym=False),
    "gptq-3-bits": partial(gptq, bits=3, sym=False),
    "gptq-8-bits-by-row": partial(gptq, bits=8, group_size=-1, act_group_aware=False),
    "gptq-act-order": partial(gptq, desc_act=True, act_group_aware=False),
    "gptq-dynamic": partial(gptq, dynamic=WIDTHS),
    "gptq-lm-head": partial(gptq, lm_head=True),
    "gptq-gpt2": gptq_conv1d,
    "gptq-side-file": gptq_side_file,
    "awq": awq,
    "awq-scaled-activation": awq_scaled_activation,
}
