"""Codes as a stream of bits along each row of 32-bit words, from the lowest bit up.

32 codes fill as many words as a code has bits, so one table of shifts serves every such run.
"""

from functools import reduce
from typing import Any

import numpy as np

from .._dtypes import NDArray
from .._graph.calls import compute
from .._graph.recipes import narrow_sum, recipe, stored
from ._codec import count_of


def unpacked(words: Any, bits: int, count: int) -> Any:
    """The first `count` codes of each row, as uint8."""
    return compute(_unpacked, (words,), bits=bits, count=count)


def packed(codes: Any, bits: int) -> Any:
    """As uint32, with zeros after the last code."""
    return compute(_packed, (codes,), bits=bits)


def _shifts(bits: int) -> tuple[NDArray, NDArray, NDArray]:
    """For each word and code of a run: how far the code starts into the word, or before it; and
    a mask that is 0 if they share no bit."""
    starts = np.arange(32) * bits - 32 * np.arange(bits)[:, None]
    mask = np.where((starts > -bits) & (starts < 32), (1 << bits) - 1, 0)
    return starts.clip(0, 31).astype("u4"), (-starts).clip(0, 31).astype("u4"), mask.astype("u4")


def _runs(x: Any, length: int) -> Any:
    if missing := -x.shape[1] % length:
        x = stored(np.pad(x, ((0, 0), (0, missing))))
    return x.reshape(len(x), -1, length)


@recipe
def _unpacked(words: Any, bits: int, count: int) -> Any:
    runs = _runs(words, bits)
    parts = (
        runs[..., word : word + 1] >> into << before & mask
        for word, (into, before, mask) in enumerate(zip(*_shifts(bits)))
    )
    return reduce(np.bitwise_or, parts).astype(np.uint8).reshape(len(words), -1)[:, :count]


@recipe
def _packed(codes: Any, bits: int) -> Any:
    into, before, mask = _shifts(bits)
    runs = _runs(stored(codes.astype(np.uint8)), 32).astype(np.uint32)[:, :, None]
    words = narrow_sum((runs & mask) >> before << into, -1).reshape(len(codes), -1)
    return words[:, : count_of(codes.shape[1] * bits, 32)]
