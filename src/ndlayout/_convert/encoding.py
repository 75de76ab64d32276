"""Gives each tensor the scheme that was chosen for it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from .. import _dtypes
from .._array.assignment import asarray
from .._dtypes import DType
from .._files.decoded import Decoded
from .._files.derived import Derived
from .._files.encoding import Encoder, largest_magnitude
from .._files.errors import naming_tensor
from .._files.sources import InMemory
from .._files.tensors import Tensor
from .._layout import Layout
from ..weights._codec import FLOATS, LossError
from ..weights._schemes import parse, split
from .choosing import Choice
from .fusing import fused_with
from .importance import Importance

LOSSLESS = "lossless"


def encoded(
    tensors: Mapping[str, Tensor],
    choices: Mapping[str, Choice],
    encoder: Encoder,
    lossy: bool,
    dtype: DType | None,
    for_loaders: bool,
    importance: Importance | None,
) -> Iterator[tuple[str, Tensor, str]]:
    """Each of `choices` that has a scheme, with a note. `dtype` is the model's, if it changes."""
    usual = usual_dtype(tensors)
    peak = cache(lambda name: largest_magnitude(replace(tensors[name], encoded=False)))
    for name, (scheme, note, transposed) in choices.items():
        if scheme is None:
            continue
        tensor, weight = tensors[name], None
        with naming_tensor(name):
            if tensor.weight:
                try:
                    weight, note = _repacked(tensor, scheme, encoder, for_loaders), LOSSLESS
                except LossError as error:
                    if not lossy:
                        raise LossError(f"{error}; pass lossy=True to quantise it again") from None
                    note = "quantised again, with a loss"
            if weight is None:
                fused = [other for other in fused_with(name, choices) if choices[other].scheme]
                shared = max(map(peak, fused)) if fused[1:] and _has_one_scale(scheme) else None
                is_decoded = isinstance(tensor.source, Decoded) or tensor.encoded
                model_dtype = dtype or (usual if is_decoded else tensor.dtype)
                values = as_stored(tensor, transposed)
                weights = importance.of(name, values.layout.shape) if importance else None
                weight = encoder.encoded(
                    values, scheme, dtype=model_dtype, peak=shared, importance=weights
                ).weight
        assert weight
        yield name, Tensor.of_weight(weight, transposed), note


def as_stored(tensor: Tensor, transposed: bool) -> Tensor:
    """Its float values, the way round that the scheme has them."""
    source = Derived(tensor.source, transposed=True) if transposed else tensor.source
    return Tensor(source, Layout("C", source.layout.shape), tensor.dtype)


def _repacked(tensor: Tensor, scheme: str, encoder: Encoder, for_loaders: bool) -> Decoded:
    """With the names and the tensors that the scheme's own tool has."""
    assert tensor.weight
    if isinstance(tensor.source, Derived) and tensor.source.change:
        raise LossError(f"its inputs have scales of their own, which {scheme} has no place for")
    weight = encoder.encoded(Tensor.of_weight(tensor.weight), scheme).weight
    assert weight
    if for_loaders and "weight_g_idx" in weight.parts:
        raise LossError(
            "its groups are shuffled (act-order), which compressed-tensors no longer loads"
        )
    if split(scheme)[0] == "gptq" and "g_idx" not in weight.parts:
        columns = weight.shape[-1]
        order = np.arange(columns, dtype=np.int32) // parse(scheme)[1].size(columns)  # type: ignore[attr-defined]
        return replace(weight, parts={**weight.parts, "g_idx": InMemory(asarray(order))})
    return weight


def _has_one_scale(scheme: str) -> bool:
    """vLLM keeps just one of these for the layers that it fuses."""
    return split(scheme)[0] == "nvfp4" or getattr(parse(scheme)[1], "block", None) == "tensor"


def usual_dtype(tensors: Mapping[str, Tensor]) -> DType:
    sizes = Counter[DType]()
    for tensor in tensors.values():
        if not tensor.encoded and _dtypes.name_of(tensor.dtype) in FLOATS:
            sizes[tensor.dtype] += tensor.layout.size
    return max(sizes, key=sizes.__getitem__, default=np.dtype(np.float32))
