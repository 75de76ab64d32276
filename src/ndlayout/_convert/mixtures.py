"""The type that each weight has in llama-quantize's named mixtures."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._files import gguf
from .._files.tensors import Contents
from ..weights._ggml import BLOCKS
from ..weights._schemes import parse
from .parts import Part, block_of, is_tied, part_of

# Each one's usual type, and its "general.file_type". The others are named as their types are.
_NAMED = {
    "Q2_K_S": ("Q2_K", 21),
    "Q3_K_S": ("Q3_K", 11),
    "Q3_K_M": ("Q3_K", 12),
    "Q3_K_L": ("Q3_K", 13),
    "Q4_K_S": ("Q4_K", 14),
    "Q4_K_M": ("Q4_K", 15),
    "Q5_K_S": ("Q5_K", 16),
    "Q5_K_M": ("Q5_K", 17),
    "MXFP4_MOE": ("MXFP4", 38),
}
_OF_GRIDS = "IQ2_M", "IQ3_XS", "IQ3_M"
_BARE = "Q3_K", "Q4_K", "Q5_K", "MXFP4", "NVFP4"  # no mixture's name
_FALLBACKS = {
    **dict.fromkeys(["Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "NVFP4"], "Q4_0"),
    "IQ4_XS": "IQ4_NL",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
_IN_8_BITS = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj", "muse-spark": r"ffn_latent|attn_gate\."}
_LARGEST = {"llama": 80, "qwen2": 80, "olmo": 80, "deci": 80, "jais2": 68}  # the blocks of a 70B


class Mixture(NamedTuple):
    name: str
    type: str

    @property
    def file_type(self) -> int | None:
        """None if only the types of its weights can say."""
        if self.name in _BARE:
            return None
        return _NAMED[self.name][1] if self.name in _NAMED else gguf.FILE_TYPES[f"gguf:{self.type}"]


def mixture_of(scheme: str) -> Mixture | None:
    """None for a scheme that is not GGUF's."""
    family, _, name = scheme.replace(" ", "").upper().partition(":")
    if family in _NAMED:
        raise ValueError(f"scheme {scheme!r} is unknown; did you mean gguf:{family}?")
    if family != "GGUF":
        return None
    if name in _NAMED:
        return Mixture(name, _NAMED[name][0])
    if name in _OF_GRIDS:
        raise ValueError(
            f"gguf:{name} mixes types from IQ1 to IQ3, which can be read but not encoded; use "
            "llama-quantize, or let size= choose among the others"
        )
    try:
        return Mixture(name, parse(scheme)[0].removeprefix("gguf:"))
    except ValueError as error:
        raise ValueError(f"{error} The mixtures are {', '.join(_NAMED)}") from None


def base_of(scheme: str) -> str:
    """The scheme itself, or a mixture's usual one."""
    return f"gguf:{mixture.type}" if (mixture := mixture_of(scheme)) else parse(scheme)[0]


def types_of(
    mixture: Mixture, contents: Contents, has_importance: bool
) -> dict[str, tuple[str, str]]:
    """For each tensor, if it is to be encoded: its scheme, and a note if that is not the usual."""
    model, types, counts = _Model.of(contents.metadata), {}, Counter[Part]()
    weights = sorted([name for name in contents.tensors if name.endswith("weight")], key=_order)
    parts = {name: part_of(name, contents.tensors) for name in weights}
    values = sum(part in (Part.VALUES, Part.JOINED) for part in parts.values())
    for name, part in parts.items():
        columns, note = (contents.tensors[name].layout.shape or (1,))[-1], ""
        part = Part.VALUES if part is Part.JOINED else part
        number = (block_of(name) or 0) if part is Part.DOWN and model.experts > 1 else counts[part]
        count = values if part is Part.VALUES else model.blocks
        counts[part] += 1
        if part is Part.HEAD or (part is Part.EMBEDDING and is_tied(contents.tensors)):
            is_wide = mixture.type == "Q8_0" or mixture.name == "MXFP4_MOE" or model.is_falcon
            type, note = "Q8_0" if is_wide else "Q6_K", "the output layer needs more bits"
        elif (pattern := _IN_8_BITS.get(model.architecture)) and re.search(pattern, name):
            type, note = "Q8_0", "llama-quantize gives it more bits"
        elif mixture.name == "MXFP4_MOE":
            type = "MXFP4" if re.search(r"_(ch)?exps\.", name) else "Q8_0"
        else:
            raised = None
            if mixture.name not in _BARE:
                raised = _raised(mixture, part, number, count, model, has_importance)
            type, note = raised or mixture.type, f"{mixture.name} gives it more bits"
        note = "" if type == mixture.type else note
        if columns % BLOCKS[type].size and type in _FALLBACKS:
            type, note = _FALLBACKS[type], note or f"{columns} columns do not fit {type}"
        types[name] = f"gguf:{type}", note
    return types


class _Model(NamedTuple):
    blocks: int
    experts: int
    queries_for_each_key: int
    architecture: str
    is_largest: bool

    @property
    def is_falcon(self) -> bool:
        return self.architecture == "falcon"

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "_Model":
        architecture = str(metadata.get("general.architecture"))

        def number(key: str, default: int = 0) -> int:
            """Of the first block, if they differ."""
            values = np.ravel(metadata.get(f"{architecture}.{key}", default))
            return int(values[0]) if values.size and values.dtype.kind in "iu" else default

        blocks, queries = number("block_count"), number("attention.head_count")
        keys = number("attention.head_count_kv", queries)
        is_largest = _LARGEST.get(architecture) == blocks and (
            architecture != "llama" or keys != queries
        )
        return cls(
            blocks,
            number("expert_count"),
            keys and queries // keys,
            architecture,
            is_largest,
        )


def _order(name: str) -> tuple[int, str]:
    return -1 if (block := block_of(name)) is None else block, name


def _raised(
    mixture: Mixture, part: Part, number: int, count: int, model: _Model, has_importance: bool
) -> str | None:
    """The wider type, if any, for a part that is that number among so many."""
    name, is_early, shares_keys = mixture.name, number < count // 8, model.queries_for_each_key >= 4
    is_favoured = is_early or number >= 7 * count // 8 or (number - count // 8) % 3 == 2
    # Each rule has its mixtures, its type and its condition. The first that holds counts.
    rules: list[tuple[str, str, bool]] = []
    if part in (Part.VALUES, Part.KEYS) and model.experts == 8:
        return "Q8_0"
    if part is Part.EMBEDDING:
        rules = [("TQ1_0 TQ2_0 Q2_0", "Q4_K", True)]
    elif part is Part.VALUES:
        rules = [
            ("Q2_K Q2_K_S", "Q4_K", shares_keys),
            ("Q2_K", "Q3_K", True),
            ("Q3_K_M", "Q5_K" if number < 2 else "Q4_K", True),
            ("Q3_K_L", "Q5_K", True),
            ("Q4_K_S", "Q5_K", number < 4),
            ("IQ4_NL IQ4_XS", "Q5_K", shares_keys),
            ("Q4_K_M Q5_K_M", "Q6_K", is_favoured),
        ]
    elif part is Part.DOWN:
        rules = [
            ("Q2_K", "Q3_K", True),
            ("Q2_K_S", "Q4_K", is_early),
            ("Q3_K_M", "Q5_K", number < count // 16),
            ("Q3_K_M", "Q4_K", is_favoured or not model.is_falcon),
            ("Q3_K_L", "Q4_K" if model.is_falcon else "Q5_K", True),
            ("Q4_K_S", "Q5_K", is_early and not model.is_falcon),
            ("Q4_K_M", "Q5_K", model.is_falcon and is_favoured and number >= count // 16),
            ("Q4_K_M Q5_K_M", "Q6_K", is_favoured),
            ("IQ4_NL IQ4_XS", "Q5_K", is_early and not has_importance),
            ("Q4_0", "Q4_1", is_early and has_importance),
            ("Q5_0", "Q5_1", is_early and has_importance),
        ]
    elif part is Part.ATTENDED and model.is_falcon:
        rules = [("Q3_K_L", "Q4_K", True)]
    elif part is Part.ATTENDED and model.experts == 8:
        rules = [("Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M IQ4_NL IQ4_XS", "Q5_K", True)]
    elif part is Part.ATTENDED:
        rules = [("Q2_K", "Q3_K", True), ("Q3_K_M", "Q4_K", True), ("Q3_K_L", "Q5_K", True)]
    type = next((type for names, type, holds in rules if holds and name in names.split()), None)
    is_narrow = (
        part is Part.VALUES and model.is_largest and (type or mixture.type) in ("Q3_K", "Q4_K")
    )
    return "Q5_K" if is_narrow else type
