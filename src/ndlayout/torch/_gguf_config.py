"""A GGUF's settings, as a config. transformers reads some, and leaves the rest at one checkpoint's
defaults. Here each is read, is known to change nothing, or is refused.
"""

import copy
import re
from collections import UserDict
from collections.abc import Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

from .._files import save
from .._files.tensors import Contents
from ._filling import UnmappedError, dense
from ._packing import listed

ROPE_FACTORS = "rope_freqs.weight"
_TOKENS = "tokenizer.ggml.tokens"
_EPSILONS = "rms_norm_eps", "norm_eps", "norm_epsilon", "layer_norm_eps", "layer_norm_epsilon"
# What configs call a key.
_NAMES = {
    "attention.key_length": ("head_dim",),
    "attention.key_length_swa": ("head_dim",),
    "attention.layer_norm_epsilon": _EPSILONS,
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "decoder_block_count": ("num_decoder_layers",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
}
# Keys with a flag for each layer, and the kind of layer that it stands for.
_LAYER_FLAGS = {
    "attention.recurrent_layers": "linear_attention",
    "attention.sliding_window_pattern": "sliding_attention",
}
_HARMLESS = {
    # The tensors say the same, and must fit the model.
    *("attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("attention.value_length_swa", "expert_count", "expert_feed_forward_length"),
    *("feed_forward_length", "use_parallel_residual", "vocab_size"),
    # These change no logit, or only with a kind of scaling that is refused.
    *("context_length", "pooling_type", "tensor_data_layout"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
}
# The value that switches a feature off, where that is not 0.
_OFF = {"attention.causal": True, "rope.scaling.attn_factor": 1}
_SCALES = "rope.scaling.factor", "rope.scale_linear"
_BLOCKS_OF_27B = {"gemma2": 46, "gemma3": 62}


def check_architecture(contents: Contents, architecture: str) -> None:
    """llama.cpp's converter rearranges tensors. Where transformers cannot undo that, no config
    helps.
    """
    if architecture not in GGUF_CONFIG_ARCHS and not _table(architecture):
        raise UnmappedError("transformers has no GGUF table for it; open the model's own folder")
    heads = _stated(contents, architecture).get("attention.head_count_kv", 1)
    if architecture == "falcon" and heads != 1:
        raise UnmappedError(
            f"its head_count_kv is {heads}, so query_key_value is regrouped, which transformers "
            "does not undo; open the model's own folder"
        )


def config_of(
    file: Path, contents: Contents, architecture: str, options: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """With those of the options that are no settings of it."""
    settings = _settings(file, contents, architecture)
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise UnmappedError("transformers has no config for it; open the model's own folder")
    kind = transformers.CONFIG_MAPPING[settings["model_type"]]
    stated = _stated(contents, architecture)
    read = _read_by_transformers(contents, architecture)
    for key in sorted(stated.keys() - read):
        if names := [name for name in _NAMES.get(key, ()) if hasattr(kind, name)]:
            is_off = stated[key] == 0 and names[0].endswith(("window", "softcapping"))
            settings[names[0]] = None if is_off else stated[key]
            read.add(key)
    settings |= _implied(architecture, stated, contents.tensors)

    draft = kind.from_dict(copy.deepcopy(settings))  # which has the defaults that others decide
    if getattr(draft, "rope_parameters", None):
        read |= _set_rope(draft, stated)
        settings["rope_parameters"] = draft.rope_parameters
    read |= _agreeing_flags(draft, stated)
    if unread := [
        f"{architecture}.{key} = {value!r}"
        for key, value in stated.items()
        if key not in read | _HARMLESS and value != _OFF.get(key, 0)
    ]:
        raise UnmappedError(
            f"transformers does not read {listed(unread)}; pass the original model's config="
        )
    config, unused = kind.from_dict(settings, return_unused_kwargs=True, **options)
    return config, unused


def scale_rope(model: Any, contents: Contents, architecture: str) -> None:
    """Applies a tensor of factors, which no config has. A caller's config may lack the scaling."""
    rotations = [module for module in model.modules() if hasattr(module, "rope_type")]
    types = [module.rope_type for module in rotations]
    kinds = {kind for t in types for kind in (t.values() if isinstance(t, dict) else [t])}
    if kinds - {"default", "linear"}:
        return  # the config has them
    scaling, _ = _scaling(_stated(contents, architecture))
    if rotations and scaling not in {"none", *kinds}:
        raise UnmappedError(f"the config lacks its {scaling} RoPE scaling; pass one that has it")
    if ROPE_FACTORS in contents.tensors:
        factors = dense(contents.tensors[ROPE_FACTORS])
        if {getattr(m, "inv_freq", torch.empty(0)).shape for m in rotations} != {factors.shape}:
            raise UnmappedError(
                f"{ROPE_FACTORS} does not fit its RoPE; pass the original model's config="
            )
        for module in rotations:
            module.inv_freq = module.inv_freq / factors


def _settings(file: Path, contents: Contents, architecture: str) -> dict[str, Any]:
    """As transformers reads them. For its older architectures it would take seconds over the
    tokenizer's lists, so it gets a file without those, and with only the names of the tensors.
    """
    read = transformers.PreTrainedConfig.get_config_dict
    if architecture in GGUF_CONFIG_ARCHS:
        return dict(read(file.parent, gguf_file=file.name)[0])
    metadata = {
        key: value
        for key, value in contents.metadata.items()
        if not key.startswith("tokenizer.") or key.endswith("_id")
    }
    if (tokens := contents.metadata.get(_TOKENS)) is not None:
        metadata[_TOKENS] = tokens[:2]  # with none, it would warn
    with TemporaryDirectory() as folder:
        tensors = dict.fromkeys(contents.tensors, np.zeros(1, np.float32))
        save(Path(folder, "settings.gguf"), tensors, metadata=metadata)
        settings = dict(read(folder, gguf_file="settings.gguf")[0])
    has_size = "vocab_size" in _table(architecture) and f"{architecture}.vocab_size" in metadata
    if tokens is not None and not has_size:
        settings["vocab_size"] = len(tokens)
    return settings


def _stated(contents: Contents, architecture: str) -> dict[str, Any]:
    return {
        key.removeprefix(f"{architecture}."): np.asarray(value).tolist()
        for key, value in contents.metadata.items()
        if key.startswith(f"{architecture}.")
    }


def _table(architecture: str) -> Mapping[str, str | None]:
    tables = {name.replace("_", ""): table for name, table in GGUF_CONFIG_MAPPING.items()}
    return tables.get(re.sub("[-_]|encoder$", "", architecture), {})  # type: ignore[no-any-return]


def _read_by_transformers(contents: Contents, architecture: str) -> set[str]:
    """It has a table for most architectures, and a function for the newer ones."""
    if architecture not in GGUF_CONFIG_ARCHS:
        return {key for key, name in _table(architecture).items() if name}
    read = set()

    class Watched(UserDict[str, Any]):
        def __getitem__(self, key: str) -> Any:
            read.add(key.removeprefix(f"{architecture}."))
            return super().__getitem__(key)

    get_gguf_config(Watched(contents.metadata), tuple(contents.tensors))
    return read


def _implied(
    architecture: str, stated: Mapping[str, Any], tensors: Collection[str]
) -> dict[str, Any]:
    """What no key says, and llama.cpp works out."""
    settings: dict[str, Any] = {}
    if architecture.startswith("t5"):
        is_gated = settings["is_gated_act"] = "enc.blk.0.ffn_gate.weight" in tensors
        settings["feed_forward_proj"] = "gated-gelu" if is_gated else "relu"
    if architecture in _BLOCKS_OF_27B:
        share = stated["embedding_length"] // stated["attention.head_count"]
        is_27b = stated["block_count"] == _BLOCKS_OF_27B[architecture]
        head = stated.get("attention.key_length", share)
        settings["query_pre_attn_scalar"] = share if is_27b else head
    if architecture == "gemma3" and not stated.get("attention.sliding_window"):
        settings["sliding_window_pattern"] = 1
    return settings


def _scaling(stated: Mapping[str, Any]) -> tuple[str, float]:
    """To llama.cpp, a factor with no type is linear."""
    factor = next((stated[key] for key in _SCALES if key in stated), 0) or 1.0
    kind = stated.get("rope.scaling.type", "linear")
    return "none" if (kind, factor) == ("linear", 1) else kind, factor


def _set_rope(config: Any, stated: Mapping[str, Any]) -> set[str]:
    """Returns the keys that it settled. Those of layers with a sliding window end in `_swa`."""
    rope, read = config.rope_parameters, set()
    ropes = {"": rope.get("full_attention", rope), "_swa": rope.get("sliding_attention")}
    for ending, parameters in ropes.items():
        if parameters and (key := f"rope.freq_base{ending}") in stated:
            parameters["rope_theta"] = stated[key]
            read.add(key)
        if parameters and (key := f"rope.dimension_count{ending}") in stated:
            head = stated.get(f"attention.key_length{ending}")
            head = head or config.hidden_size // config.num_attention_heads
            fraction = 1.0
            # Only such a model can leave part of a head unrotated.
            if "partial_rotary_factor" in parameters and parameters["rope_type"] == "default":
                fraction = parameters["partial_rotary_factor"] = stated[key] / head
            if int(head * fraction) == stated[key]:
                read.add(key)
    kind, factor = _scaling(stated)
    if kind == "linear":
        ropes[""] |= {"rope_type": "linear", "factor": factor}
    return read | {"rope.scaling.type", *_SCALES} if kind in ("none", "linear") else read


def _agreeing_flags(config: Any, stated: Mapping[str, Any]) -> set[str]:
    """A file may have flags for blocks that predict further tokens, after the model's."""
    layers = getattr(config, "layer_types", None) or ()
    return {
        key
        for key, kind in _LAYER_FLAGS.items()
        if layers
        and isinstance(flags := stated.get(key), list)
        and flags[: len(layers)] == [layer == kind for layer in layers]
    }
