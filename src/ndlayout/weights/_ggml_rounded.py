"""GGUF's types whose scale is a formula of the block's values.

Without importance, the encoders follow ggml's arithmetic step by step, and so give its bytes.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from .._graph.recipes import lookup, narrow_sum, stored
from ._codec import Fields, nearest, reciprocal, rounded_to
from ._ggml_block import Block, pack, times, unpack
from ._search import Blocks, Grid, signed_peak

_F32, _I32 = np.float32, np.int32
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], _F32)


def _peak(x: Any) -> Any:
    return abs(x).max(-1, keepdims=True)


def _searched(x: Any, importance: Any, grid: Grid) -> tuple[Any, Any]:
    """Each block's scale, and the codes from 0 on."""
    blocks = Blocks(x, x.shape[-1], grid, importance)
    return (d := rounded_to(np.float16, blocks.best_scales())), blocks.codes(d)


# Integers


def _low_and_high(f: Fields) -> Any:
    return unpack(f["qs"], 4, 16) | unpack(f["qh"], 1) << 4 if "qh" in f else unpack(f["qs"], 4, 16)


def _split(codes: Any, bits: int) -> Fields:
    # Adding this leaves a whole number in the low bits.
    codes = (np.floor(np.where(codes < (1 << bits) - 1, codes, (1 << bits) - 1)) + 2.0**23).view(
        _I32
    )
    if bits == 4:
        return {"qs": pack(codes, 4, 16)}
    return {"qs": pack(codes := stored(codes), 4, 16), "qh": pack(codes >> 4, 1, 1, np.uint16)}


def _encode_centred(bits: int, x: Any) -> Fields:
    d = signed_peak(x) / -(1 << bits - 1)
    return {"d": d, **_split(x * stored(reciprocal(d)) + ((1 << bits - 1) + 0.5), bits)}


def _encode_lifted(bits: int, x: Any) -> Fields:
    low, high, first = x.min(-1, keepdims=True), x.max(-1, keepdims=True), x[..., :1]
    d = stored(abs(high - low) / ((1 << bits) - 1))
    low = stored(np.where(low == first, first, low))  # of two zeros, the earlier
    return {"d": d, "m": low, **_split((x - low) * stored(reciprocal(d)) + 0.5, bits)}


def _weighted_centred(bits: int, x: Any, importance: Any) -> Fields:
    d, codes = _searched(x, importance, Grid(-(1 << bits - 1), (1 << bits - 1) - 1))
    return {"d": d, **_split(codes.astype(_F32), bits)}


def _weighted_lifted(bits: int, x: Any, importance: Any) -> Fields:
    blocks = Blocks(x, 32, Grid(0, (1 << bits) - 1), importance)
    d, minimum = (rounded_to(np.float16, part) for part in blocks.best_lines(any_sign=True)[:2])
    return {"d": d, "m": -minimum, **_split(blocks.codes(d, minimum).astype(_F32), bits)}


def _weighted_q8_0(x: Any, importance: Any) -> Fields:
    d, codes = _searched(x, importance, Grid(-127, 127))
    return {"d": d, "qs": codes - 127}


def _encode_q8_0(x: Any) -> Fields:
    d = stored(_peak(x) / 127)
    scaled = x * stored(reciprocal(d))
    return {"d": d, "qs": (scaled + np.copysign(0.49999997, scaled)).astype(np.int8)}


def _centred(bits: int, members: str) -> Block:
    def decode(f: Fields) -> Any:
        return times(_low_and_high(f) - (1 << bits - 1), f["d"])

    return Block(
        32, members, decode, partial(_encode_centred, bits), partial(_weighted_centred, bits)
    )


def _lifted(bits: int, members: str) -> Block:
    def decode(f: Fields) -> Any:
        return times(_low_and_high(f), f["d"]) + f["m"].astype(_F32)

    return Block(
        32, members, decode, partial(_encode_lifted, bits), partial(_weighted_lifted, bits)
    )


def _decode_q8(f: Fields) -> Any:
    return times(f["qs"], f["d"])


# Signs, and ternary values


def _encode_q1_0(x: Any) -> Fields:
    # The last bit of the mean depends on the order of the sum, so its terms are added one by one.
    sizes = stored(abs(x).mT)
    total = sizes[:, 0]
    for first in range(1, 128, 16):
        terms = (sizes[:, n] for n in range(first, min(first + 16, 128)))
        total = stored(reduce(np.add, terms, total))
    return {"d": total[..., None] / 128, "qs": pack((x >= 0).astype(_I32), 1)}


def _weighted_q1_0(x: Any, importance: Any) -> Fields:
    importance = importance + 1e-12
    along, total = (
        narrow_sum(terms, -1, keepdims=True) for terms in (importance * abs(x), importance)
    )
    return {"d": along / total, "qs": pack((x >= 0).astype(_I32), 1)}


def _ternary(x: Any, importance: Any, top: int = 1) -> tuple[Any, Any]:
    """The scale, and the codes 0, 1 and 2 for -1, 0 and 1. A search may go up to `top`."""
    if importance is not None:
        return _searched(x, importance, Grid(-1, top))
    d = stored(_peak(x))
    scaled = x * stored(reciprocal(d))
    return d, (scaled > -0.5).astype(_I32) + (scaled >= 0.5).astype(_I32)


def _in_two_bits(size: int, members: str, run: int, top: int) -> Block:
    def encode(x: Any, importance: Any = None) -> Fields:
        d, codes = _ternary(x, importance, top)
        return {"d": d, "qs": pack(codes, 2, run)}

    return Block(
        size, members, lambda f: times(unpack(f["qs"], 2, run) - 1, f["d"]), encode, encode
    )


# TQ1_0's byte is a fraction, whose digits in base 3 are the codes. Each member has so many of them.
_DIGITS = {"qs": 5, "qm": 5, "qh": 4}


def _decode_tq1_0(f: Fields) -> Any:
    parts = []
    for name, count in _DIGITS.items():
        # The product wraps, which drops the digits before the wanted one.
        fractions = f[name][..., None, :] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
        parts.append(fractions.reshape(*fractions.shape[:2], -1))
    fractions = np.concatenate(parts, -1)
    digits = (fractions > 85).astype(np.uint8) + (fractions > 170).astype(np.uint8)  # its third
    return times(digits.astype(_I32) - 1, f["d"])


def _encode_tq1_0(x: Any, importance: Any = None) -> Fields:
    d, codes = _ternary(x, importance)
    members, codes, start = {"d": d}, stored(codes.astype(np.uint8)), 0
    for (name, count), run in zip(_DIGITS.items(), (32, 16, 4)):
        number = 0
        for digit in range(count):
            number += codes[..., start : start + run].astype(_I32) * 3 ** (4 - digit)
            start += run
        members[name] = (number * 256 + 242) // 243
    return members


# Floats of 4 bits


def _e2m1_codes(x: Any, scales: Any) -> Any:
    sizes = nearest(_DOUBLED_E2M1[:8], abs(x) / scales)
    return np.where((x < 0) & (sizes > 0), sizes + 8, sizes)


def _best_byte(x: Any, importance: Any, bytes_: Sequence[Any], value: Any) -> Any:
    """Of these scales for each block, the first that leaves the least error."""
    best: Any = None
    least: Any = None
    for e in map(stored, bytes_):
        blocks, scales = (*e.shape, -1), stored(value(e))[..., None]
        sizes = abs(x).reshape(blocks)
        misses = lookup(_DOUBLED_E2M1, nearest(_DOUBLED_E2M1[:8], sizes / scales)) * scales - sizes
        error = stored(narrow_sum(importance.reshape(blocks) * misses * misses, -1))
        if best is not None:
            e, error = np.where(error < least, e, best), np.minimum(error, least)
        best, least = e, error
    return stored(best)


def _half_power(e: Any) -> Any:
    """2 ** (e - 128)."""
    e = e.astype(_I32)
    return np.where(e < 2, (e + 1) << 21, (e - 1) << 23).view(_F32)


def _decode_mxfp4(f: Fields) -> Any:
    return times(lookup(_DOUBLED_E2M1, unpack(f["qs"], 4, 16)), stored(_half_power(f["e"])))


def _encode_mxfp4(x: Any, importance: Any = None) -> Fields:
    peak = stored(_peak(x))
    exponent = np.floor((np.log(peak.astype(np.float64)) / np.log(2)).astype(_F32))
    e = stored((exponent + 125).astype(np.uint8))
    if importance is not None:
        e = _best_byte(
            x, importance, [e, np.minimum(e, 253) + 1, np.maximum(e, 1) - 1], _half_power
        )
    return {"e": e, "qs": pack(_e2m1_codes(x, stored(_half_power(e))), 4, 16), "d": peak}


def _half_e4m3(e: Any) -> Any:
    """ggml ignores the sign, and reads the positive NaN as 0."""
    size = e.astype(_I32) & 127
    normal = (size + (119 << 3) << 20).view(_F32)
    return np.where(e == 127, 0, np.where(size < 8, size.astype(_F32) / 1024, normal))


def _decode_nvfp4(f: Fields) -> Any:
    return times(lookup(_DOUBLED_E2M1, unpack(f["qs"], 4, 8)), stored(_half_e4m3(f["e"])))


def _encode_nvfp4(x: Any, importance: Any = None) -> Fields:
    """ggml's E4M3 rounds halves up, keeps a subnormal one so, and makes 448 of all from 256 on."""
    wanted = stored(_peak(x.reshape(*x.shape[:2], 4, 16))[..., 0] / 6)
    subnormal = np.minimum((wanted * 512 + 0.5).astype(_I32), 7)
    normal = (wanted.view(_I32) + (1 << 19) >> 20) - (120 << 3)
    e = stored(np.where(wanted < 2**-6, subnormal, np.where(normal < 15 << 3, normal, 126)))
    if importance is not None:
        e = _best_byte(
            x, importance, [(e + n).clip(0, 126) for n in (0, -1, 1, -2, 4, 5)], _half_e4m3
        )
    codes = _e2m1_codes(x, stored(np.where(e == 0, np.inf, _half_e4m3(e))).repeat(16, -1))
    return {"e": e, "qs": pack(codes, 4, 8), "d": np.where(wanted > 448, np.inf, wanted)}


_FOR_ACTIVATIONS = "ggml uses it only for activations. Encode as gguf:Q8_0"
BLOCKS = {
    "Q4_0": _centred(4, "d:f2 qs:u1*16"),
    "Q4_1": _lifted(4, "d:f2 m:f2 qs:u1*16"),
    "Q5_0": _centred(5, "d:f2 qh:u2*2 qs:u1*16"),
    "Q5_1": _lifted(5, "d:f2 m:f2 qh:u2*2 qs:u1*16"),
    "Q8_0": Block(32, "d:f2 qs:i1*32", _decode_q8, _encode_q8_0, _weighted_q8_0),
    "Q8_1": Block(32, "d:f2 sum:f2 qs:i1*32", _decode_q8, _FOR_ACTIVATIONS),
    "Q8_K": Block(256, "d:f4 qs:i1*256 sums:i2*16", _decode_q8, _FOR_ACTIVATIONS),
    "Q1_0": Block(
        128,
        "d:f2 qs:u1*16",
        lambda f: times(2 * unpack(f["qs"], 1) - 1, f["d"]),
        _encode_q1_0,
        _weighted_q1_0,
    ),
    "Q2_0": _in_two_bits(64, "d:f2 qs:u1*16", 1, top=2),
    "TQ2_0": _in_two_bits(256, "qs:u1*64 d:f2", 32, top=1),
    "TQ1_0": Block(
        256, "qs:u1*32 qm:u1*16 qh:u1*4 d:f2", _decode_tq1_0, _encode_tq1_0, _encode_tq1_0
    ),
    "MXFP4": Block(32, "e:u1 qs:u1*16", _decode_mxfp4, _encode_mxfp4, _encode_mxfp4),
    "NVFP4": Block(64, "e:u1*4 qs:u1*32", _decode_nvfp4, _encode_nvfp4, _encode_nvfp4),
}
