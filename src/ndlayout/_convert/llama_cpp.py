"""What llama.cpp needs of a GGUF model's tensors."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from .._files import gguf
from .._files.tensors import Contents, Tensor
from ..weights._schemes import parse

# What its graphs add, convolve or index, and so do not take through a matrix product.
_NO_PRODUCT = re.compile(
    r"_norm\.|ffn_gate_(inp|tid2eid)|ffn_router_|engram_gate|altup|laurel|per_layer_model_proj"
    r"|position_embd|token_types|conv|rel_b|rel_pos|patch_(embd|merger)|hc_|indexer"
    r"|time_mix_(first|lerp|decay|[wvag]\d)"
)
_FALLBACKS = {
    **dict.fromkeys(["Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"], "Q4_0"),
    "IQ4_XS": "IQ4_NL",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "NVFP4": "Q4_0",
}


def is_model(contents: Contents) -> bool:
    return "general.architecture" in contents.metadata


def needs_as_it_is(name: str, tensor: Tensor, in_model: bool) -> str:
    """Why it must keep its dtype, if it must."""
    if tensor.layout.ndim < 2:
        return "llama.cpp needs vectors as they are"
    is_one_row = tensor.layout.size == tensor.layout.shape[-1]  # which ggml takes for a vector
    if in_model and (is_one_row or _NO_PRODUCT.search(name) or not name.endswith("weight")):
        return "llama.cpp needs it as it is"
    return ""


def scheme_in_model(
    scheme: str, name: str, columns: int, names: Collection[str]
) -> tuple[str, str]:
    """The type that one tensor of a whole model gets, and a note if that is another."""
    type, note = scheme.removeprefix("gguf:"), ""
    output = "output.weight" if "output.weight" in names else "token_embd.weight"
    if name == output and type not in ("Q6_K", "Q8_0"):
        type, note = "Q6_K", "the output layer needs more bits"
    if columns % parse(f"gguf:{type}")[1].units()[1] and type in _FALLBACKS:
        type, note = _FALLBACKS[type], note or f"{columns} columns do not fit {type}"
    return f"gguf:{type}", note


def with_file_type(contents: Contents) -> Contents:
    """The metadata names the type of most values."""
    kinds = Counter[str]()
    for tensor in contents.tensors.values():
        kinds[tensor.weight.scheme if tensor.weight else tensor.dtype.name] += tensor.layout.size
    metadata = dict(contents.metadata)
    if (main := max(kinds, key=kinds.__getitem__, default="")) in gguf.FILE_TYPES:
        metadata["general.file_type"] = np.uint32(gguf.FILE_TYPES[main])
    if any(kind.startswith("gguf:") for kind in kinds):
        metadata["general.quantization_version"] = np.uint32(2)
    return replace(contents, metadata=metadata)
