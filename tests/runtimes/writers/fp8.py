"""FP8, gpt-oss and DeepSeek V4.

Their writers need a GPU or are not public. These files follow the published layouts, and
transformers decodes them.
"""

import re
import tempfile
from functools import partial
from pathlib import Path

import torch

from tests.runtimes import architectures

from .folders import editing, read, store

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _fp8(weight, powers_of_two=False):
    blocks = weight.float().unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scale = blocks.abs().amax((-3, -1), keepdim=True) / 448
    if powers_of_two:
        scale = scale.log2().ceil().exp2()
    return (blocks / scale).reshape(weight.shape).to(torch.float8_e4m3fn), scale.squeeze((-3, -1))


def _mxfp4(weight):
    """Bytes of two codes, and an exponent for each 16 bytes."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    scale, codes = to_mx(weight.contiguous(), torch.float4_e2m1fn_x2, 32)
    return codes.view(torch.uint8), scale


def _save(folder, tensors, quantization):
    store(folder, tensors)
    with editing(folder / "config.json") as config:
        config["quantization_config"] = quantization


def _loaded(folder):
    """What transformers holds after loading, under the names of a float checkpoint."""
    model, missing, unexpected = architectures.load(folder)
    assert not missing | unexpected, (missing, unexpected)
    with tempfile.TemporaryDirectory() as other:
        model.save_pretrained(other)
        return read(Path(other))


def blocks(folder, architecture):
    """As DeepSeek V3 and Qwen3 are published, with each expert apart."""
    tensors = read(architectures.save(architecture, folder))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = _fp8(tensors[name])
    _save(folder, tensors, BLOCKS | {"fmt": "e4m3"})
    return _loaded(folder)


def stacked_experts(folder):
    """Under the names of transformers' FP8Experts, which it cannot load without a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    tensors = read(architectures.save("qwen3-moe", folder, save_original_format=False))
    values = dict(tensors)
    for name in [name for name in tensors if re.search(r"_proj(\.weight)?$", name)]:
        tensors[name], tensors[f"{name}_scale_inv"] = parts = _fp8(tensors[name])
        values[name] = Fp8Dequantize(None)._dequantize_one(*parts)
    _save(folder, tensors, BLOCKS)
    return values


def mistral(folder):
    """One scale for each weight and each input, as in Ministral 3."""
    tensors = read(architectures.save("llama", folder))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale
        tensors[name.replace(".weight", ".activation_scale")] = torch.ones_like(scale) / 32
    _save(folder, tensors, BLOCKS | {"activation_scheme": "static", "weight_block_size": None})
    return _loaded(folder)


def _deepseek_names(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def deepseek_v4(folder):
    tensors = _deepseek_names(read(architectures.save("deepseek-v4", folder)))
    for name in list(tensors):
        scale_name = name.replace(".weight", ".scale")
        if ".experts." in name:
            codes, tensors[scale_name] = _mxfp4(tensors[name])
            tensors[name] = codes.view(torch.int8)
        elif re.search(r"shared_experts|attn\.w|wq_b", name):
            tensors[name], scale = _fp8(tensors[name], powers_of_two=True)
            tensors[scale_name] = scale.to(torch.float8_e8m0fnu)
    _save(folder, tensors, BLOCKS | {"fmt": "e4m3", "scale_fmt": "ue8m0"})
    with editing(folder / "config.json") as config:
        config["expert_dtype"] = "fp4"
    return _deepseek_names(_loaded(folder))


def gpt_oss(folder):
    tensors = read(architectures.save("gpt-oss", folder))
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        codes, scale = _mxfp4(tensors.pop(name).mT)
        tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = scale.view(torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    _save(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return _loaded(folder)


def gpt_oss_original(folder):
    """The experts under OpenAI's names. Its model holds them as (experts, outputs, inputs)."""
    decoded, stored = gpt_oss(folder), read(folder)
    tensors, values = {}, {}
    for layer in range(2):
        for number, projection in enumerate(["gate_up_proj", "down_proj"], 1):
            name = f"block.{layer}.mlp.mlp{number}"
            source = f"model.layers.{layer}.mlp.experts.{projection}"
            tensors[f"{name}_weight.blocks"] = stored[f"{source}_blocks"]
            tensors[f"{name}_weight.scales"] = stored[f"{source}_scales"]
            tensors[f"{name}_bias"] = values[f"{name}_bias"] = stored[f"{source}_bias"]
            values[f"{name}_weight"] = decoded[source].mT
    store(folder, tensors)
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text('{"num_hidden_layers": 2, "num_experts": 4}')
    return values


WRITERS = {
    "fp8-blocks": partial(blocks, architecture="llama"),
    "fp8-experts": partial(blocks, architecture="qwen3-moe"),
    "fp8-stacked-experts": stacked_experts,
    "fp8-static": mistral,
    "deepseek-v4": deepseek_v4,
    "gpt-oss": gpt_oss,
    "gpt-oss-original": gpt_oss_original,
}
