"""AutoRound's plain rounding in each of its formats. Its own layers give the values."""

import json
import shutil
from functools import partial

import torch

from .folders import float_folder, layers, read, with_weights
from .gptqmodel import awq_weights


def _unpacked(folder):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    config = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    packing = config.get("packing_format", config["quant_method"])
    if packing.endswith("awq"):
        return awq_weights(folder)
    kernel = qlinear_torch_zp if packing.endswith("gptq") else qlinear_torch
    weights = {}
    for layer, parts in layers(read(folder), "qweight").items():
        settings = config | config.get("extra_config", {}).get(layer, {})
        bits, (words, outputs) = settings["bits"], parts["qweight"].shape
        inputs = words * 32 // bits
        module = kernel.QuantLinear(bits, settings["group_size"], inputs, outputs, bias=False)
        module.load_state_dict({name: parts[name] for name in module.state_dict()})
        weights[layer] = module.float()(torch.eye(inputs)).T
    return weights


def auto_round(folder, format, **options):
    from auto_round import AutoRound

    with float_folder("llama", torch.float16) as source:
        options = {"scheme": "W4A16", "group_size": 64, "device_map": "cpu"} | options
        tool = AutoRound(
            str(source),
            iters=0,
            disable_opt_rtn=True,
            disable_model_free=True,
            enable_torch_compile=False,
            **options,
        )
        tool.quantize_and_save("output", format=format)
        (config,) = (source.parent / "output").rglob("config.json")
        shutil.copytree(config.parent, folder, dirs_exist_ok=True)
    return with_weights(folder, _unpacked(folder))


WIDTHS = {
    "model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 32},
    "model.layers.1.self_attn.o_proj": {"bits": 2},
    "model.layers.1.mlp.down_proj": {"bits": 16},
}
WRITERS = {
    "auto-round": partial(auto_round, format="auto_round"),
    "auto-round-asymmetric": partial(auto_round, format="auto_round", sym=False),
    "auto-round-3-bits": partial(auto_round, format="auto_round", bits=3),
    "auto-round-mixed": partial(auto_round, format="auto_round", layer_config=WIDTHS),
    "auto-round-gptqmodel": partial(auto_round, format="auto_round:gptqmodel", sym=False),
    "auto-round-as-gptq": partial(auto_round, format="auto_gptq"),
    "auto-round-as-awq": partial(auto_round, format="auto_awq", sym=False),
}
