"""What llama.cpp needs of a GGUF model's tensors."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from .._files import gguf
from .._files.tensors import Contents, Tensor

# What its graphs add, convolve or index, and so do not take through a matrix product.
_NO_PRODUCT = re.compile(
    r"_norm\.|ffn_gate_(inp|tid2eid)|ffn_router_|engram_gate|altup|laurel|per_layer_model_proj"
    r"|position_embd|token_types|rel_b|rel_pos|patch_(embd|merger)|indexer\.[kq]_proj|^decision\."
    r"|conv(1d|2d|_dw|_grp)|[._]conv\.weight|time_mix_(first|lerp|decay|[wvag]\d)"
    r"|sam\.(pos_embd|neck\.|net_)|a\.(rvq\.codebook|code_embd|gen\.wav\.quant\.)"
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
# What else it keeps as floats in some architectures.
_SENSITIVE = {
    "limite": r"attn_(ve_)?gate\.|mudd_",
    **dict.fromkeys(["inkling2", "inkling2_loop"], r"_(clip|res_query)\.|\.loop_"),
    "metis16": r"^(depth_mem|cont)_|(stream|ffn_exp)_embd|attn_pass_lora|hc_",
    "kimi-k31": _INDEXER,
    "glm5-next": rf"{_INDEXER}|indexer_compressor|hc_|ssm_([fg]_[ab]|beta)\."
    r"|attn_(kv_a_mqa|[kv]_b)\.",
    "xing4_0": "hc_",
}


def is_model(contents: Contents) -> bool:
    return "general.architecture" in contents.metadata


def is_sensitive(name: str, contents: Contents) -> bool:
    pattern = _SENSITIVE.get(str(contents.metadata.get("general.architecture")))
    return bool(pattern and re.search(pattern, name))


def needs_as_it_is(name: str, tensor: Tensor, in_model: bool) -> str:
    """Why it must keep its dtype, if it must."""
    if tensor.layout.ndim < 2:
        return "llama.cpp needs vectors as they are"
    is_one_row = tensor.layout.size == tensor.layout.shape[-1]  # which ggml takes for a vector
    if in_model and (is_one_row or _NO_PRODUCT.search(name) or not name.endswith("weight")):
        return "llama.cpp needs it as it is"
    return ""


def with_file_type(contents: Contents, label: int | None) -> Contents:
    """Without a mixture's `label`, the metadata names the type of most values."""
    kinds = Counter[str]()
    for tensor in contents.tensors.values():
        kinds[tensor.weight.scheme if tensor.weight else tensor.dtype.name] += tensor.layout.size
    metadata = dict(contents.metadata)
    usual = gguf.FILE_TYPES.get(max(kinds, key=kinds.__getitem__, default=""))
    if (label := usual if label is None else label) is not None:
        metadata["general.file_type"] = np.uint32(label)
    if any(kind.startswith("gguf:") for kind in kinds):
        metadata["general.quantization_version"] = np.uint32(2)
    return replace(contents, metadata=metadata)
