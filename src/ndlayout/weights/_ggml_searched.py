"""GGUF's K and IQ4 types, whose scales are searched for. All but IQ4_NL have superblocks of 256."""

from functools import partial
from typing import Any, cast

import numpy as np

from .._graph.recipes import lookup, stored
from ._codec import Fields
from ._ggml_block import Block, pack, spread, times, unpack
from ._search import Blocks, Grid

_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_IQ4 = Grid(-127, 113, np.array(_IQ4_LEVELS, np.float32))
# Where a block's peak is tried. Ties go to the first, which takes the lowest level.
_Q3_PEAKS = -4, -4.7, -4.15, -3.6, 3.13
_Q6_PEAKS = -32, -33.6, -33, -32.35, -31.7, -31.1, 31.3
_IQ4_PEAKS = -146.2, -138.7, -131.2, -123.7, -116.2, 116.6, 124


def _bytes(codes: Any) -> Any:
    """For codes that go into two members."""
    return stored(codes.astype(np.uint8))


def _decode_q2_k(f: Fields) -> Any:
    scaled = times(unpack(f["qs"], 2, 32), f["d"], f["scales"] & 15)
    return scaled - spread(f["m"], f["scales"] >> 4, 256)


def _encode_q2_k(x: Any, importance: Any = None) -> Fields:
    d, m, scales, minima, codes = Blocks(x, 16, Grid(0, 3), importance).with_minima(Grid(0, 15))
    return {"d": d, "m": m, "scales": scales | minima << 4, "qs": pack(codes, 2, 32)}


def _decode_q3_k(f: Fields) -> Any:
    counts = (unpack(f["sl"], 4, 8) | unpack(f["sh"], 2, 4) << 4) - 32
    return times((unpack(f["qs"], 2, 32) | unpack(f["qh"], 1, 32) << 2) - 4, f["d"], counts)


def _encode_q3_k(x: Any, importance: Any = None) -> Fields:
    d, counts, codes = Blocks(x, 16, Grid(-4, 3), importance).with_scales(_Q3_PEAKS, Grid(-32, 31))
    scales = {"sl": pack(counts + 32, 4, 8), "sh": pack(counts + 32 >> 4, 2, 4)}
    codes = _bytes(codes)
    return {"d": d, "qs": pack(codes, 2, 32), "qh": pack(codes >> 2, 1, 32), **scales}


def _decode_q4_k(f: Fields) -> Any:
    """Also Q5_K. Four of the eight 6-bit scales have their top bits beside the other four."""
    codes = (
        unpack(f["qs"], 4, 32) | unpack(f["qh"], 1, 32) << 4
        if "qh" in f
        else unpack(f["qs"], 4, 32)
    )
    later = np.arange(8) >= 4

    def counts(first: Any, rest: Any) -> Any:
        first, rest = np.tile(first, 2), np.tile(rest, 2)
        return np.where(later, rest | first >> 6 << 4, first & 63)

    scaled = times(codes, f["d"], counts(f["sd"], f["sr"] & 15))
    return scaled - spread(f["m"], counts(f["sm"], f["sr"] >> 4), 256)


def _encode_q4_k(bits: int, x: Any, importance: Any = None) -> Fields:
    d, m, scales, minima, codes = Blocks(x, 32, Grid(0, (1 << bits) - 1), importance).with_minima(
        Grid(0, 63)
    )
    sd, sm = (six[..., :4] | six[..., 4:] >> 4 << 6 for six in (scales, minima))
    members = {
        "d": d,
        "m": m,
        "sd": sd,
        "sm": sm,
        "sr": scales[..., 4:] & 15 | minima[..., 4:] << 4,
    }
    if bits == 5:
        members["qh"] = pack((codes := _bytes(codes)) >> 4, 1, 32)
    return members | {"qs": pack(codes, 4, 32)}


def _decode_q6_k(f: Fields) -> Any:
    return times((unpack(f["qs"], 4, 64) | unpack(f["qh"], 2, 32) << 4) - 32, f["d"], f["scales"])


def _encode_q6_k(x: Any, importance: Any = None) -> Fields:
    d, counts, codes = Blocks(x, 16, Grid(-32, 31), importance).with_scales(
        _Q6_PEAKS, Grid(-128, 127)
    )
    codes = _bytes(codes)
    return {"d": d, "scales": counts, "qs": pack(codes, 4, 64), "qh": pack(codes >> 4, 2, 32)}


def _decode_iq4_xs(f: Fields) -> Any:
    counts = (unpack(f["sl"], 4) | unpack(f["sh"], 2) << 4) - 32
    return times(_levels(f), f["d"], counts)


def _encode_iq4_xs(x: Any, importance: Any = None) -> Fields:
    d, counts, codes = Blocks(x, 32, _IQ4, importance).with_scales(_IQ4_PEAKS, Grid(-32, 31))
    scales = {"sl": pack(counts + 32, 4, 1), "sh": pack(counts + 32 >> 4, 2, 1, np.uint16)}
    return {"d": d, "qs": pack(codes, 4, 16), **scales}


def _encode_iq4_nl(x: Any, importance: Any = None) -> Fields:
    blocks = Blocks(x, 32, _IQ4, importance)
    d = blocks.best_scales(_IQ4_PEAKS).astype(np.float16)
    return {"d": d, "qs": pack(blocks.codes(d.astype(np.float32)), 4, 16)}


def _levels(f: Fields) -> Any:
    return lookup(np.array(_IQ4_LEVELS, np.float32), unpack(f["qs"], 4, 16))


_SCALES = "d:f2 m:f2 sd:u1*4 sm:u1*4 sr:u1*4"
BLOCKS = {
    "IQ4_NL": Block(32, "d:f2 qs:u1*16", lambda f: times(_levels(f), f["d"]), _encode_iq4_nl),
    "Q2_K": Block(256, "scales:u1*16 qs:u1*64 d:f2 m:f2", _decode_q2_k, _encode_q2_k),
    "Q3_K": Block(256, "qh:u1*32 qs:u1*64 sl:u1*8 sh:u1*4 d:f2", _decode_q3_k, _encode_q3_k),
    "Q4_K": Block(256, f"{_SCALES} qs:u1*128", _decode_q4_k, partial(_encode_q4_k, 4)),
    "Q5_K": Block(256, f"{_SCALES} qh:u1*32 qs:u1*128", _decode_q4_k, partial(_encode_q4_k, 5)),
    "Q6_K": Block(256, "qs:u1*128 qh:u1*64 scales:i1*16 d:f2", _decode_q6_k, _encode_q6_k),
    "IQ4_XS": Block(256, "d:f2 sh:u2 sl:u1*4 qs:u1*128", _decode_iq4_xs, _encode_iq4_xs),
}
BLOCKS = {type: b._replace(weighted=cast(Any, b.encode)) for type, b in BLOCKS.items()}
