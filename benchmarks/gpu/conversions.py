"""Changes of layout and dtype, into an array that exists."""

import math
import re
from functools import partial

import numpy as np
import torch

import ndlayout as nl

from ..conversions import Case as Conversion
from ..strides import strided_pairs
from .cases import Case, Trial

LARGE = 64, 64, 112, 112
CONVERSIONS = [
    *(Conversion((8192, 8192), "ab", "ba", dtype) for dtype in ("uint8", "float32")),
    Conversion((4097, 4099), "ab", "ba", "float16"),
    Conversion((8192, 8192), "ab", "BA16a64b2a", "bfloat16"),
    Conversion((1 << 26,), "a", "a", dtype="float16"),
    *(Conversion(LARGE, "abcd", "acdb", dtype) for dtype in ("int8", "float32")),
    Conversion(LARGE, "acdb", "abcd", "float16"),
    Conversion(LARGE, "abcd", "aBcd32b", dtype="int8"),
    Conversion(LARGE, "aBcd4b", "aBcd32b", "int8"),
    Conversion((64, 85, 80, 80), "aBcd32b", "abcd", "int8", "float32"),
    Conversion((32, 85, 80, 80), "abcd", "aBcd16b", "float16"),
    Conversion((16, 3, 1080, 1920), "acdb", "abcd", "uint8", "float16"),
    Conversion((64, 3, 224, 224), "abcd", "aBcd8b", dtype="float16"),
    Conversion((512, 512, 7, 7), "acdb", "abcd"),
    Conversion((2048, 1024, 3, 3), "abcd", "ABcd16b16a"),
]


def _plan(tag, shape):
    """The padded shape, that split into digits, and the order of the digits in memory."""
    words = [
        (ord(letter) - ord("a"), int(n or 0)) for n, letter in re.findall(r"(\d*)(\D)", tag.lower())
    ]
    blocks = [math.prod(n for of, n in words if n and of == axis) for axis in range(len(shape))]
    padded = [-(-extent // block) * block for extent, block in zip(shape, blocks)]
    places = sorted(range(len(words)), key=lambda place: words[place][0])
    split = [n or padded[axis] // blocks[axis] for axis, n in (words[place] for place in places)]
    return padded, split, places


def _by_hand(shape, source_tag, destination_tag, dtype):
    """The slice, pad, permute and cast that a user of PyTorch would write."""
    held, _, to_axes = _plan(source_tag, shape)
    padded, split, places = _plan(destination_tag, shape)
    box, to_memory = tuple(map(slice, shape)), np.argsort(places).tolist()
    pads = [n for a, b in zip(padded[::-1], shape[::-1]) for n in (0, a - b)]

    def convert(x):
        x = torch.nn.functional.pad(x.permute(to_axes).reshape(held)[box], pads)
        return x.reshape(split).permute(to_memory).to(dtype).contiguous()

    return convert


def _by_strides(shape, tags, source, result):
    """Eager PyTorch at its best: `copy_` between strided views."""
    # Only the strides of these matter, and with items of one byte they count elements.
    arrays = [np.empty(tensor.shape, np.uint8) for tensor in (source, result)]
    pairs = [
        [
            tensor.as_strided(view.shape, view.strides, view.ctypes.data - array.ctypes.data)
            for tensor, array, view in zip((source, result), arrays, views)
        ]
        for views in strided_pairs(shape, arrays, tags)
    ]

    def convert():
        for read, written in pairs:
            written.copy_(read)
        return result

    return convert


def _set_up(conversion):
    shape, tags = conversion.shape, (conversion.source, conversion.destination)
    dtypes = conversion.source_dtype, conversion.dtype or conversion.source_dtype
    logical = torch.randint(127, shape, dtype=torch.uint8, device="cuda")
    source, expected = (
        _by_hand(shape, "abcd"[: len(shape)], tag, getattr(torch, dtype))(logical)
        for tag, dtype in zip(tags, dtypes)
    )
    result = torch.zeros_like(expected)
    read, written = (nl.from_physical(x, tag, shape) for x, tag in zip((source, result), tags))

    def ours():
        nl.copyto(written, read)
        return result

    return Trial(
        ours,
        expected,
        exact=True,
        out=result,
        peers={"PyTorch": _by_strides(shape, tags, source, torch.zeros_like(expected))},
        to_compile=partial(_by_hand(shape, *tags, expected.dtype), source),
        nbytes=source.nbytes + result.nbytes,
    )


CASES = [Case(conversion.name, partial(_set_up, conversion)) for conversion in CONVERSIONS]
