"""GGUF's IQ1, IQ2 and IQ3 types, in which an index names 4 or 8 values at once: a row of a grid.

With its sign, every value is one of 16 levels. So one pass looks up a word of eight 4-bit codes for
each 8 values, and the pass over the values gathers nothing.
"""

from functools import cache
from typing import Any

import numpy as np

from .._dtypes import NDArray
from .._graph.recipes import lookup, stored, taken
from ._codec import Fields
from ._ggml_block import Block, pack, times, unpack

_NEGATIVE = 8  # the bit of a code that is its sign


def _as_words(codes: NDArray) -> NDArray:
    return np.array((codes << 4 * np.arange(codes.shape[1])).sum(1), np.uint32)


_SIGNS = _as_words((np.arange(256)[:, None] >> np.arange(8) & 1) * _NEGATIVE)
# Seven signs imply the eighth: an even number are negative.
_EVEN_SIGNS = _SIGNS[[bits | bits.bit_count() % 2 << 7 for bits in range(128)]]


@cache
def _grid(type: str) -> tuple[NDArray, NDArray]:
    """Its distinct values, filled up to 8, and each row as a word of their numbers."""
    from gguf import quants  # slow to import

    codec = getattr(quants, type)
    codec.init_grid()
    levels, codes = np.unique(codec.grid, return_inverse=True)
    return np.resize(levels, 8), _as_words(codes.reshape(codec.grid_shape))


def _signs(table: NDArray, bits: Any) -> Any:
    """Each bit flips signs whatever the others are, so two tables of 16 serve for all."""
    bits, table = bits.astype(np.int32), table.view(np.int32)
    return (lookup(table[:16], bits) ^ lookup(np.resize(table[::16], 16), bits >> 4)).view(
        np.uint32
    )


def _signed(type: str, indices: Any, signs: Any, d: Any, counts: Any) -> Any:
    levels, rows = _grid(type)
    if indices.shape[-1] == signs.shape[-1]:
        words = taken(rows, indices)
    else:
        halves = stored(taken(rows, indices))
        words = halves[..., ::2] | halves[..., 1::2] << 16
    codes = unpack(stored(words | signs), 4)
    return times(lookup(np.concatenate([levels, -levels]), codes), d, counts)


def _signs_and_counts(halves: Any) -> tuple[Any, Any]:
    """From a word for each 32 values, which has four times seven signs and then a 4-bit scale."""
    words = stored(halves.view(np.uint32))
    return _signs(_EVEN_SIGNS, unpack(words, 7)), words >> 28


def _odd(counts: Any) -> Any:
    return (2 * counts + 1).astype(np.float32)


def _decode_iq2_xxs(f: Fields) -> Any:
    groups = f["qs"].reshape(*f["qs"].shape[:2], 8, 2, 2)
    indices, rest = (groups[..., n, :].reshape(*groups.shape[:2], -1) for n in range(2))
    signs, counts = _signs_and_counts(rest)
    indices = unpack(stored(indices.view(np.uint32)), 8)
    return _signed("IQ2_XXS", indices, signs, f["d"], _odd(counts) / 8)


def _decode_iq2_xs(f: Fields) -> Any:
    signs = _signs(_EVEN_SIGNS, f["qs"] >> 9)
    return _signed("IQ2_XS", f["qs"] & 511, signs, f["d"], _odd(unpack(f["scales"], 4)) / 8)


def _decode_iq2_s(f: Fields) -> Any:
    indices, signs = f["qs"] | unpack(f["qh"], 2) << 8, _signs(_SIGNS, f["signs"])
    return _signed("IQ2_S", indices, signs, f["d"], _odd(unpack(f["scales"], 4)) / 8)


def _decode_iq3_xxs(f: Fields) -> Any:
    signs, counts = _signs_and_counts(f["rest"])
    return _signed("IQ3_XXS", f["qs"], signs, f["d"], _odd(counts) / 4)


def _decode_iq3_s(f: Fields) -> Any:
    indices, signs = f["qs"] | unpack(f["qh"], 1) << 8, _signs(_SIGNS, f["signs"])
    return _signed("IQ3_S", indices, signs, f["d"], _odd(unpack(f["scales"], 4)))


def _shifted(indices: Any, down: Any, d: Any, counts: Any) -> Any:
    """IQ1's rows are ternary. Their sign moves all 8 values by an eighth, up or down."""
    levels, rows = _grid("IQ1_S")
    codes = unpack(stored(taken(rows, indices) | down.astype(np.uint32) * int(_SIGNS[-1])), 4)
    return times(lookup(np.concatenate([levels + 1 / 8, levels - 1 / 8]), codes), d, _odd(counts))


def _decode_iq1_s(f: Fields) -> Any:
    indices = f["qs"] | unpack(f["qh"], 3, count=4) << 8
    return _shifted(indices, (f["qh"] >> 15).repeat(4, -1), f["d"], f["qh"] >> 12 & 7)


def _decode_iq1_m(f: Fields) -> Any:
    """The float16 scale is in the top 4 bits of the four words that have the others."""
    high, quarters = unpack(f["qh"], 4), f["scales"] >> 12
    d = stored(pack(quarters, 4, 1, np.uint16).view(np.float16))
    return _shifted(f["qs"] | (high & 7) << 8, high >> 3, d, unpack(f["scales"], 3, count=4))


_REFUSAL = (
    "that needs a search of its grid. Use llama-quantize, or encode as gguf:Q2_K or gguf:Q3_K"
)
BLOCKS = {
    type: Block(256, members, decode, _REFUSAL)
    for type, members, decode in [
        ("IQ1_S", "d:f2 qs:u1*32 qh:u2*8", _decode_iq1_s),
        ("IQ1_M", "qs:u1*32 qh:u1*16 scales:u2*4", _decode_iq1_m),
        ("IQ2_XXS", "d:f2 qs:u2*32", _decode_iq2_xxs),
        ("IQ2_XS", "d:f2 qs:u2*32 scales:u1*8", _decode_iq2_xs),
        ("IQ2_S", "d:f2 qs:u1*32 signs:u1*32 qh:u1*8 scales:u1*8", _decode_iq2_s),
        ("IQ3_XXS", "d:f2 qs:u1*64 rest:u2*16", _decode_iq3_xxs),
        ("IQ3_S", "d:f2 qs:u1*64 qh:u1*8 signs:u1*32 scales:u1*4", _decode_iq3_s),
    ]
}
