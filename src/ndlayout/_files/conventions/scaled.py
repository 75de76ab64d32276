"""Float8 or int8 codes beside their scales, as transformers, DeepSeek and Mistral store them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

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
    shape, counts = layer.shape("weight"), layer.shape(key, 0)
    is_float, keys = layer.dtype("weight") != "int8", ("weight", key, "weight_zero_point")
    (*stack, rows, columns), family = shape, "fp8:" if is_float else f"int8:bits={bits},"
    if len(counts) == len(shape) + 2:  # ModelOpt leaves an axis for the inside of a block
        counts = (*counts[:-4], *counts[-4::2])
    if math.prod(counts) == 1 or (stack and counts == (*stack,)):
        counts = (*stack, 1, 1)
    elif counts == (*stack, rows):
        counts = (*counts, 1)
    if len(counts) != len(shape):
        raise ValueError(
            f"scales of shape {counts} do not fit its shape, {shape}; download it again"
        )
    if is_float and layer.dtype(key) in _POWERS_OF_TWO and counts[-2:] == (rows, columns / 32):
        return Claim("mxfp8", shape, keys)
    sides = [block for block in blocks if isinstance(block, list | tuple) and len(block) == 2]
    named = {(rows, 1): "channel", (1, 1): "tensor"}.get(counts[-2:])  # type: ignore[arg-type]
    if named and not (named == "tensor" and any(rows <= a and columns <= b for a, b in sides)):
        return Claim(f"{family}block={named}", shape, keys)
    down = 1 if counts[-2] == rows else group_size(rows, counts[-2], [a for a, _ in sides])
    across = group_size(columns, counts[-1], [b for _, b in sides])
    return Claim(f"{family}block={down}x{across}", shape, keys)


def four_bit_floats(layer: Layer, key: str, scheme: str, *scales: str) -> Claim:
    """Two codes to a byte. All of `scales` are needed."""
    *outer, last = layer.shape(key)
    layer.require(*scales)
    return Claim(scheme, (*outer, 2 * last), (key, *scales))


def _announced(configs: Configs, contents: Contents) -> Settings | None:
    if settings := by_method("fp8", "fbgemm_fp8")(configs, contents):
        return settings
    is_mistrals = any(name.endswith(".qscale_weight") for name in contents.tensors)
    mistrals = configs.beside("params.json").get("quantization") if is_mistrals else None
    return mistrals if isinstance(mistrals, dict) else None


def _read(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    mistrals = settings.get("block_size_out"), settings.get("block_size_in")
    read = partial(scaled, blocks=[settings.get("weight_block_size"), all(mistrals) and mistrals])
    checkpoint.each("weight", ("float8",), read)
    checkpoint.each("weight", ("float8",), read, _MISTRALS)
    checkpoint.each("weight_scale_inv", (), partial(_stacked, read), _STACKED, weight="")
    if checkpoint.is_announced:
        checkpoint.each("weight", ("int8",), _deepseeks_expert)


def read_unannounced(checkpoint: Checkpoint) -> None:
    def int8(layer: Layer) -> Claim | None:
        is_plain = "weight_scale" in layer and layer.dtype("weight_scale") not in _POWERS_OF_TWO
        return scaled(layer) if is_plain else None

    _read(checkpoint)
    checkpoint.each("weight", ("int8",), int8)


def _stacked(read: Any, layer: Layer) -> Claim | None:
    """A layer's experts in one tensor, which is not called `weight`."""
    return read(layer) if "weight" in layer and layer.dtype("weight").startswith("float8") else None


def _deepseeks_expert(layer: Layer) -> Claim | None:
    """DeepSeek V4 declares pairs of FP4 codes as int8."""
    key = next(filter(layer.__contains__, _SCALES), None)
    is_fp4 = key is not None and layer.dtype(key) in _POWERS_OF_TWO
    return four_bit_floats(layer, "weight", "mxfp4", str(key)) if is_fp4 else None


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
