"""Which part of a language model a weight is, by llama.cpp's name for it or the usual other."""

import re
from collections.abc import Container
from enum import Enum

EXPERT = re.compile(r"(?<=\.experts)\.\d+(?=\.)")  # in a folder; a GGUF has a stack of them


class Part(Enum):
    """Each with the pattern for its names."""

    HEAD = r"^(output|lm_head)\.weight"
    EMBEDDING = r"^(per_layer_)?token_embd\.|(?<!nextn\.)embed_tokens|\bwte\.|word_embeddings\."
    JOINED = r"attn_(qkv|qkv_gate|kv_b)\.|\bqkv_proj"  # the values' projection, with others
    VALUES = r"attn_v\.|\bv_proj"
    KEYS = r"attn_k\.|\bk_proj"
    QUERIES = r"attn_q\.|\bq_proj"
    ATTENDED = r"attn_output\.|\bo_proj"
    DOWN = r"ffn_down|\bdown_proj"
    OTHER = ""


def part_of(name: str, names: Container[str]) -> Part:
    """An embedding is the head too, unless the model has another."""
    part = next(part for part in Part if re.search(part.value, name))
    is_head = part is Part.EMBEDDING and is_tied(names) and "per_layer" not in name
    return Part.HEAD if is_head else part


def is_tied(names: Container[str]) -> bool:
    return "output.weight" not in names and "lm_head.weight" not in names


def block_of(name: str) -> int | None:
    """By llama.cpp's names."""
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else None
