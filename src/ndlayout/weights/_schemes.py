"""The names of schemes, such as "gptq:bits=4,group=128", and the codecs that they stand for."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ._affine import Awq, Gptq, MatMulNBits, ModelOptInt4, PackQuantized
from ._bnb import Fp4, Nf4
from ._codec import Codec
from ._floats import ModelOptNvfp4, Mxfp4, Mxfp8, Nvfp4
from ._ggml import BLOCKS, Gguf
from ._mlx import Mlx, MlxMxfp4, MlxMxfp8, MlxNvfp4
from ._scaled import BnbInt8, Fp8, Int8


class _Family(NamedTuple):
    make: Callable[..., Any]
    shown: tuple[str, ...] = ()  # the options that its name always has
    hidden: tuple[str, ...] | None = ()  # the codec's fields that are no options; None for all


_SIZES = "bits", "group"
# A name comes before any that it begins with.
_FAMILIES = {
    **{f"gguf:{type}": _Family(partial(Gguf, type), hidden=None) for type in BLOCKS},
    "gptq": _Family(Gptq, _SIZES),
    "awq": _Family(Awq, ("group",)),
    "compressed-tensors": _Family(PackQuantized, _SIZES),
    "onnx:MatMulNBits": _Family(MatMulNBits, _SIZES),
    "modelopt:int4": _Family(ModelOptInt4, ("group",), ("bits", "sym")),
    "modelopt:nvfp4": _Family(ModelOptNvfp4, hidden=None),
    "mxfp4": _Family(Mxfp4),
    "mxfp8": _Family(Mxfp8),
    "nvfp4": _Family(Nvfp4),
    "fp8": _Family(Fp8),
    "int8": _Family(Int8),
    "bnb:nf4": _Family(Nf4),
    "bnb:fp4": _Family(Fp4),
    "bnb:int8": _Family(BnbInt8, hidden=None),
    "mlx:mxfp4": _Family(MlxMxfp4, hidden=None),
    "mlx:mxfp8": _Family(MlxMxfp8, hidden=None),
    "mlx:nvfp4": _Family(MlxNvfp4, hidden=None),
    "mlx": _Family(Mlx, _SIZES),
}
_TRUTHS = {"": True, "1": True, "true": True, "0": False, "false": False}


@lru_cache(maxsize=256)
def parse(scheme: str) -> tuple[str, Codec]:
    """Its usual spelling, and its codec."""
    return _spelt(scheme, *split(scheme))


def split(scheme: str) -> tuple[str, dict[str, Any]]:
    """Its family, and the options that it names."""
    if not isinstance(scheme, str):
        raise TypeError(f"a scheme is a name such as 'gguf:Q4_K', not {scheme!r}")
    words = scheme.lower().replace(":", ",").replace(" ", "").split(",")
    for family in _FAMILIES:
        if words[: len(head := family.lower().split(":"))] == head:
            break
    else:
        near = [name for name in _FAMILIES if name.lower().split(":")[-1] in scheme.lower()]
        nearest = max(near, key=lambda name: (len(name.split(":")[-1]), -len(name)), default=None)
        fix = f"did you mean {nearest}?" if near else f"use one of {', '.join(_FAMILIES)}"
        if re.fullmatch(r"i?q\d_k_[sml]", words[-1]):
            fix = f"a mixture is for whole models, in `convert`. For one weight, {fix}"
        raise ValueError(f"scheme {scheme[:80]!r} is unknown; {fix}")
    try:
        return family, dict(_option(word, _defaults(family)) for word in words[len(head) :])
    except ValueError as error:
        raise ValueError(f"scheme {scheme[:80]!r}: {error}") from None


def storage_options(scheme: str) -> dict[str, Any]:
    """`sym` and `borrow` only say how zero points came about, so they are left out."""
    options = vars(parse(scheme)[1])
    return {key: value for key, value in options.items() if key not in ("sym", "borrow")}


def following(scheme: str, kind: str, traits: Mapping[str, Any]) -> str:
    """With the options that it leaves out as near to a weight's `traits` as its family allows."""
    (family, options), codec = split(scheme), parse(scheme)[1]
    for name in _defaults(family) if codec.kind == kind else ():
        if name in traits and name not in options:
            for value in _substitutes(name, traits[name]):
                with suppress(ValueError):
                    _FAMILIES[family].make(**options, **{name: value})
                    options[name] = value
                    break
    return _spelt(scheme, family, options)[0]


def _substitutes(name: str, value: Any) -> list[Any]:
    """The value, and then others that lose nothing."""
    if name == "bits":
        return list(range(value, 9))
    if name == "group":
        return [value, *(size for size in (128, 64, 32, 16) if value < 0 or not value % size)]
    return [value]


def _defaults(family: str) -> dict[str, Any]:
    make, _, hidden = _FAMILIES[family]
    if hidden is None:
        return {}
    return {name: value for name, value in dataclasses.asdict(make()).items() if name not in hidden}


def _spelt(scheme: str, family: str, options: dict[str, Any]) -> tuple[str, Codec]:
    (make, shown, _), usual = _FAMILIES[family], _defaults(family)
    try:
        codec = make(**options)
    except ValueError as error:
        raise ValueError(f"scheme {scheme[:80]!r}: {error}") from None
    words = [
        f"{name}={int(value) if isinstance(value, bool) else value}"
        for name, value in (usual | options).items()
        if name in shown or value != usual[name]
    ]
    separator = "," if ":" in family else ":"
    return family + separator + ",".join(words) if words else family, codec


def _option(word: str, usual: dict[str, Any]) -> tuple[str, Any]:
    name, _, text = word.partition("=")
    if word in ("tensor", "channel"):
        name, text = "block", word
    if name not in usual:
        raise ValueError(f"it has no option {name!r}; it takes {', '.join(usual) or 'none'}")
    try:
        return name, _TRUTHS[text] if isinstance(usual[name], bool) else type(usual[name])(text)
    except (KeyError, ValueError):
        kind = "0 or 1" if isinstance(usual[name], bool) else "a whole number"
        raise ValueError(f"{name}={text} must be {kind}") from None
