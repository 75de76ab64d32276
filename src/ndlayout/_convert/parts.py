"""Which part of a language model a weight is, by llama.cpp's name for it or the usual other."""

import re
from collections.abc import Container
from enum import Enum


class Part(Enum):
    """Each with the pattern for its names."""

    HEAD = r"^(output|lm_head)\.weight"
    EMBEDDING = r"^(per_layer_)?token_embd\.|embed_tokens"
    JOINED = r"attn_qkv|attn_kv_b\.|qkv_proj"  # the values' projection, with others
    VALUES = r"attn_v\.|v_proj"
    KEYS = r"attn_k\.|k_proj"
    QUERIES = r"attn_q\.|q_proj"
    ATTENDED = r"attn_output\.|o_proj"
    DOWN = r"ffn_down|down_proj"
    OTHER = ""


def part_of(name: str, names: Container[str]) -> Part:
    """An embedding is the head too, unless the model has another."""
    part = next(part for part in Part if re.search(part.value, name))
    is_tied = "output.weight" not in names and "lm_head.weight" not in names
    return Part.HEAD if part is Part.EMBEDDING and is_tied and "per_layer" not in name else part
