"""The config.json that tells loaders how a converted checkpoint is quantised."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import _files
from .._files import safetensors, sharded
from .._files.checkpoints import KEY, quantization_of, read_config
from .._files.decoded import Decoded
from .._files.errors import quoted
from .._files.folder import config_of, overlap, owns_config, private_config
from .._files.journal import entry_of
from .._files.tensors import Tensor
from ..weights import _affine, _bnb, _floats, _scaled
from ..weights._schemes import parse
from .terminal import warn

# What each method calls the list of modules that stay as floats.
_SKIPPED = {"compressed-tensors": "ignore", "bitsandbytes": "llm_int8_skip_modules"}
_BEYOND_WEIGHTS = (
    "input_activations",
    "output_activations",
    "activation_scheme",
    "kv_cache_scheme",
    "transform_config",
)


def new_config(
    source: Path, destination: Path, before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> tuple[Path, bytes] | None:
    """Where the output's config goes, and what it says. One that is still needed stays."""
    if _files.output_format(destination) not in (safetensors, sharded):
        return None
    path = config_of(destination)
    present = read_config(path)
    own = read_config(config_of(source))
    config = _unquantised(own or present)
    old = dict(quantization_of(source) or ({} if own else quantization_of(destination)))
    if "bits" in old and not own.get(KEY):  # GPTQ's own file need not name its method
        old.setdefault("quant_method", "gptq")
    same_folder = entry_of(destination).parent == entry_of(source).parent
    in_place = overlap(source, destination)
    schemes = sorted({tensor.weight.scheme for tensor in after.values() if tensor.weight})
    if (new := _quantization(old, before, after)) is None:
        fact = f"No {KEY} can describe {' with '.join(schemes)}"
        if in_place and old:
            raise ValueError(f"{fact}, and {str(path)!r} would be wrong; write to another folder")
        if config and (present != _unquantised(present) or len(schemes) > 1):
            warn(f"{fact}, so none is written")
        return None
    if not new and not old and (same_folder or not config):
        return None
    if lost := sorted(_beyond_weights(old) - _beyond_weights(new)):
        warn(f"The new {KEY} is for weights alone. It lacks IN's {', '.join(lost)}")
    if new and (doubt := _doubt(config, new, after)):
        warn(f"transformers will not load OUT correctly: {doubt}")
    is_anothers = not in_place and (same_folder or _unquantised(present) != config)
    if (present and is_anothers) or not owns_config(destination):
        path = private_config(destination)
    return path, f"{json.dumps(config | ({KEY: new} if new else {}), indent=2)}\n".encode()


def _unquantised(config: dict[str, Any]) -> dict[str, Any]:
    """Loaders also look in a multimodal model's `text_config`."""
    rest = {key: own for key, own in config.items() if key != KEY}
    if isinstance(nested := rest.get("text_config"), dict):
        rest["text_config"] = _unquantised(nested)
    return rest


def _quantization(
    old: dict[str, Any], before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> dict[str, Any] | None:
    """Empty if nothing is quantised, and None if no config can say how."""
    weights = {n: replace(t.weight, names=t.part_names(n)) for n, t in after.items() if t.weight}
    if not weights:
        return {}
    method = str(old.get("quant_method"))
    if old and all(after[name].weight is before[name].weight for name in weights):
        decoded = [_module(n) for n, t in after.items() if before[n].weight and not t.weight]
        key = _SKIPPED.get(method, "modules_to_not_convert")
        if not decoded:
            return old
        if method != "gptq":
            return old | {key: [*(old.get(key) or ["lm_head"]), *decoded]}
    if len({weight.scheme for weight in weights.values()}) > 1:
        return None
    matrices = (n for n, t in after.items() if t.layout.ndim == 2 and n.endswith(".weight"))
    left = {"lm_head", *map(_module, matrices)} - {*map(_module, weights)}
    new = _described(list(weights.values()), sorted(left))
    return old | new if new and new["quant_method"] == method else new


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _beyond_weights(config: Any) -> set[str]:
    if not isinstance(config, dict):
        return set()
    own = {key for key in _BEYOND_WEIGHTS if config.get(key)}
    return own.union(*map(_beyond_weights, config.values()))


def _doubt(config: dict[str, Any], new: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    names = [name for name, tensor in tensors.items() if tensor.weight]
    if config.get("model_type") in ("gpt2", "openai-gpt", "imagegpt"):
        return f"{config['model_type']} stores its matrices as (in, out), in layers of its own"
    for name in names:
        if re.search(r"embed(_tokens|dings?)\.weight", name):
            return f"it needs {quoted(name)} as floats, so leave that out with --skip"
        if ".experts." in name and new.get("quant_method") == "bitsandbytes":
            return "it merges experts, which NF4 cannot follow, so add --skip '*.experts.*'"
    return ""


def _described(weights: Sequence[Decoded], left: Sequence[str]) -> dict[str, Any] | None:
    """For weights of one scheme. `left` are the modules whose matrices stay as they are."""
    codec, parts = parse(weights[0].scheme)[1], {key for weight in weights for key in weight.parts}
    if isinstance(codec, _affine.Gptq):
        format = "gptq" if codec.version == 1 else "gptq_v2"
        orders = (np.asarray(w.parts["g_idx"].whole()) for w in weights if "g_idx" in w.parts)
        shuffled = any((np.diff(order) < 0).any() for order in orders)
        inner = {
            re.sub(r".*?\.\d+\.", "", n)
            for w in weights
            for n in w.names.values()
            if n.endswith(".qweight")
        }
        return {
            "quant_method": "gptq",
            "bits": codec.bits,
            "group_size": codec.group,
            "sym": codec.sym,
            "desc_act": shuffled,
            "checkpoint_format": format,
            "modules_in_block_to_quantize": [
                sorted(name.removesuffix(".qweight") for name in inner)
            ],
        }
    if isinstance(codec, _affine.Awq):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": codec.group,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": list(left),
        }
    if isinstance(codec, _bnb.Nf4):
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": "nested_absmax" in parts,
            "llm_int8_skip_modules": list(left),
        }
    own: dict[str, Any] = {"type": "float", "symmetric": True, "dynamic": False}
    if isinstance(codec, _affine.PackQuantized):
        format, own["type"], own["symmetric"] = (
            "pack-quantized",
            "int",
            "weight_zero_point" not in parts,
        )
        own |= {"num_bits": codec.bits, "strategy": "channel" if codec.group < 0 else "group"}
        own |= {"group_size": codec.group} if codec.group > 0 else {}
        own |= {"actorder": "group"} if "weight_g_idx" in parts else {}
    elif isinstance(codec, _floats.Mxfp4) and not codec.tiled:
        format = f"{codec.kind}fp4-pack-quantized"
        own |= {
            "num_bits": 4,
            "group_size": codec.block,
            "scale_dtype": f"torch.{codec.scale_dtypes[0]}",
        }
        own["strategy"] = "group" if codec.kind == "mx" else "tensor_group"
    elif isinstance(codec, _scaled.Fp8):
        format, named = "float-quantized", codec.block in ("tensor", "channel")
        own |= {"num_bits": 8, "strategy": codec.block if named else "block"}
        own |= {} if named else {"block_structure": list(codec.sides((0, 0)))}
    else:
        return None
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": list(left),
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": own, "format": format}},
    }
