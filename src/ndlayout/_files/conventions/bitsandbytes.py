"""bitsandbytes, whose tensors describe themselves."""

from collections.abc import Mapping
from functools import partial

from ..._layout.errors import Shape
from ...weights._bnb import FP4_STATE, NF4_STATE, state_of
from ...weights._schemes import split
from ..configs import KEY, Configs, Settings
from ..decoded import Decoded
from ..tensors import Contents
from .checkpoint import Checkpoint, Claim, Layer
from .convention import (
    Architecture,
    Convention,
    Role,
    Writer,
    method_of,
    one_scheme,
    unless_replaced,
)

_NESTED = "nested_absmax", "nested_quant_map"
_STATES = "absmax", "quant_map", NF4_STATE, FP4_STATE, *_NESTED
_OF_LAYER = {key: f"weight.{key}" for key in _STATES}
_OF_PARAMETER = {"weight": ""} | {key: f".{key}" for key in _STATES}  # such as stacked experts


def _announced(configs: Configs, _: Contents) -> Settings | None:
    settings = configs.quantization
    loads = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = method_of(settings)
    return settings if method == "bitsandbytes" or (method is None and loads) else None


def read(checkpoint: Checkpoint) -> None:
    for family, state in ("bnb:nf4", NF4_STATE), ("bnb:fp4", FP4_STATE):
        four_bits = partial(_four_bits, checkpoint, family, state)
        checkpoint.each(state, ("uint8",), four_bits, _OF_LAYER)
        checkpoint.each(state, ("uint8",), four_bits, _OF_PARAMETER, weight="")
    checkpoint.each("SCB", (), partial(_eight_bits, checkpoint))


def _four_bits(checkpoint: Checkpoint, family: str, key: str, layer: Layer) -> Claim:
    layer.require("weight", *(_NESTED if layer.dtype("absmax") == "uint8" else ()))
    state = state_of(layer.values(key))
    shape = state.get("shape")
    if not isinstance(shape, list) or not all(type(n) is int and n > 0 for n in shape):
        raise ValueError(f"its {key} has no shape; download it again")
    scheme = f"{family},block={state.get('blocksize')}"
    return Claim(scheme, tuple(shape), ("weight", *_STATES), checkpoint.is_conv1d(layer.weight))


def _eight_bits(checkpoint: Checkpoint, layer: Layer) -> Claim:
    keys = "weight", "SCB", "weight_format"
    return Claim("bnb:int8", layer.shape("weight"), keys, checkpoint.is_conv1d(layer.weight))


def _objection(role: Role, shape: Shape, scheme: str) -> str:
    if reason := unless_replaced(role, "linear", "conv1d", "head"):
        return reason
    if scheme != "bnb:int8" and shape[0] % 32:
        return f"bitsandbytes' CPU kernel needs a multiple of 32 rows, but it has {shape[0]}"
    return ""


def _describe(weights: Mapping[str, Decoded], architecture: Architecture) -> Settings:
    family, _ = split(one_scheme(weights, "bitsandbytes", lambda scheme: scheme == "bnb:int8"))
    width = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": family.removeprefix("bnb:"),
        "bnb_4bit_use_double_quant": any("nested_absmax" in w.parts for w in weights.values()),
    }
    settings = {"quant_method": "bitsandbytes"} | (
        {"load_in_8bit": True} if family == "bnb:int8" else width
    )
    return {KEY: settings | {"llm_int8_skip_modules": architecture.skip_list(weights)}}


BITSANDBYTES: Convention = Convention(
    "bitsandbytes",
    _announced,
    read,
    (),
    Writer(["bnb:nf4", "bnb:fp4", "bnb:int8"], _objection, _describe),
)
