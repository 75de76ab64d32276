"""Float8 or int8 codes beside their scales, as transformers, DeepSeek and Mistral store them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._layout.errors import Shape
from ..configs import Configs, Settings
from ..tensors import Contents
from .checkpoint import Checkpoint, Claim, Layer, group_size
from .convention import Convention, by_method

_SCALES = "weight_scale", "weight_scale_inv", "scale_weight", "scale"  # all of which multiply
_POWERS_OF_TWO = "uint8", "float8_e8m0fnu"
_STACKED = {"weight": "", "weight_scale_inv": "_scale_inv"}
_MISTRALS = {"weight_scale": "qscale_weight"}


def scaled(layer: Layer, blocks: Sequence[Any] = (), bits: int = 8) -> Claim | None:
    """`blocks` are the sides that the config names. None if the layer has no scale."""
    if (key := next(filter(layer.__contains__, _SCALES), None)) is None:
        return None
    is_float, has_exponents = layer.dtype("weight") != "int8", layer.dtype(key) in _POWERS_OF_TWO
    if has_exponents and not is_float:  # DeepSeek V4 declares pairs of FP4 codes as int8
        return four_bit_floats(layer, "weight", "mxfp4", key)
    shape = layer.shape("weight")
    counts = _block_counts(shape, layer.shape(key, 0))
    if has_exponents and counts == (shape[-2], shape[-1] / 32):
        scheme = "mxfp8"
    else:
        block = _block(shape, counts, list(filter(_are_sides, blocks)))
        scheme = f"fp8:block={block}" if is_float else f"int8:bits={bits},block={block}"
    if is_float and has_idle_zero_point(layer):
        return Claim(scheme, shape, ("weight", key), unused=["weight_zero_point"])
    return Claim(scheme, shape, ("weight", key, "weight_zero_point"))


def has_idle_zero_point(layer: Layer) -> bool:
    """Early releases of compressed-tensors stored one of 0 for a symmetric weight."""
    return "weight_zero_point" in layer and not layer.values("weight_zero_point").any()


def _block_counts(shape: Shape, scales: Shape) -> Shape:
    """Down and across each matrix, given the shape of its scales."""
    stack = shape[:-2]
    if len(scales) == len(shape) + 2:  # ModelOpt leaves an axis for the inside of a block
        return scales[-4::2]
    if math.prod(scales) == 1 or scales == stack:
        return 1, 1
    if scales == shape[:-1]:
        return shape[-2], 1
    if len(scales) != len(shape):
        raise ValueError(
            f"scales of shape {scales} do not fit its shape, {shape}; download it again"
        )
    return scales[-2:]


def _are_sides(block: Any) -> bool:
    return isinstance(block, list | tuple) and [type(side) for side in block] == [int, int]


def _block(shape: Shape, counts: Shape, declared: Sequence[Sequence[int]]) -> str:
    (rows, columns), (down, across) = shape[-2:], counts
    if counts == (1, 1) and not any(rows <= a and columns <= b for a, b in declared):
        return "tensor"
    if counts == (rows, 1) and rows > 1:
        return "channel"
    height = 1 if down == rows else group_size(rows, down, [a for a, _ in declared])
    return f"{height}x{group_size(columns, across, [b for _, b in declared])}"


def four_bit_floats(layer: Layer, key: str, scheme: str, *scales: str) -> Claim:
    """Two codes to a byte. All of `scales` are needed."""
    *outer, last = layer.shape(key)
    layer.require(*scales)
    return Claim(scheme, (*outer, 2 * last), (key, *scales))


def _announced(configs: Configs, contents: Contents) -> Settings | None:
    if settings := by_method("fp8", "fbgemm_fp8", "mxfp8")(configs, contents):
        return settings
    is_mistrals = any(name.endswith(".qscale_weight") for name in contents.tensors)
    mistrals = configs.beside("params.json").get("quantization") if is_mistrals else None
    return mistrals if isinstance(mistrals, dict) else None


def _read(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    mistrals = settings.get("block_size_out"), settings.get("block_size_in")
    read = partial(scaled, blocks=[settings.get("weight_block_size"), mistrals])
    checkpoint.each("weight", ("float8",), read)
    checkpoint.each("weight", ("float8",), read, _MISTRALS)
    checkpoint.each("weight_scale_inv", (), partial(_stacked, read), _STACKED, weight="")
    if checkpoint.is_announced:
        checkpoint.each("weight", ("int8",), _deepseeks_expert)
    checkpoint.drop_cache_scales()


def read_unannounced(checkpoint: Checkpoint) -> None:
    def int8(layer: Layer) -> Claim | None:
        is_plain = "weight_scale" in layer and layer.dtype("weight_scale") not in _POWERS_OF_TWO
        return scaled(layer) if is_plain else None

    _read(checkpoint)
    # A model whose config names no method has code of its own, and ChatGLM's packs int4 in these.
    if not checkpoint.model:
        checkpoint.each("weight", ("int8",), int8)


def _stacked(read: Any, layer: Layer) -> Claim | None:
    """A layer's experts in one tensor, which is not called `weight`."""
    return read(layer) if "weight" in layer and layer.dtype("weight").startswith("float8") else None


def _deepseeks_expert(layer: Layer) -> Claim | None:
    has_exponents = any(key in layer and layer.dtype(key) in _POWERS_OF_TWO for key in _SCALES)
    return scaled(layer) if has_exponents else None


def read_gpt_oss(checkpoint: Checkpoint) -> None:
    """transformers' float model holds the experts as (in, out), and OpenAI's own as (out, in)."""

    def read(transposed: bool, layer: Layer) -> Claim | None:
        if "scales" not in layer and not checkpoint.is_announced:
            return None
        *outer, blocks, nbytes = layer.shape("blocks", 3)
        layer.require("scales")
        return Claim("mxfp4", (*outer, 2 * blocks * nbytes), ("blocks", "scales"), transposed)

    for separator in "_", ".":
        suffixes = {key: separator + key for key in ("blocks", "scales")}
        checkpoint.each("blocks", ("uint8",), partial(read, separator == "_"), suffixes, weight="")


FP8: Convention = Convention("fp8", _announced, _read)
GPT_OSS: Convention = Convention("gpt-oss", by_method("mxfp4"), read_gpt_oss)
