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
    r"|position_embd|token_types|conv|rel_b|rel_pos|patch_(embd|merger)|hc_|indexer"
    r"|time_mix_(first|lerp|decay|[wvag]\d)"
)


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
