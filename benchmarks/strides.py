"""A conversion between blocked layouts, as peers that know only strides have to do it."""

import itertools
import math
import re

import numpy as np


def strided_pairs(shape, arrays, tags):
    """The conversion as copies between strided views, which is the best that strides can do.

    A ragged axis takes two, and the zeros already in the padding are left as they are.
    """
    digits = [_digits(array, tag) for array, tag in zip(arrays, tags)]
    parts = []
    for axis, extent in enumerate(shape):
        weights = sorted({weight for own in digits for weight in own[axis]}, reverse=True)
        strides = [[_offset(own[axis], weight) for weight in weights] for own in digits]
        parts.append([])
        start = 0
        for level, weight in enumerate(weights):
            if count := (extent - start) // weight:
                counts = [count, *(a // b for a, b in itertools.pairwise(weights[level:]))]
                starts = [_offset(own[axis], start) for own in digits]
                parts[-1].append((counts, starts, [own[level:] for own in strides]))
                start += count * weight
    for box in itertools.product(*parts):
        yield [
            np.ndarray(
                [count for counts, _, _ in box for count in counts],
                array.dtype,
                array,
                sum(starts[side] for _, starts, _ in box),
                [stride for _, _, strides in box for stride in strides[side]],
            )
            for side, array in enumerate(arrays)
        ]


def _digits(array, tag):
    """For each axis, the byte stride of each weight."""
    words = re.findall(r"(\d*)(\D)", tag.lower())
    digits = {}
    for place, (_, letter) in enumerate(words):
        weight = math.prod(int(n) for n, other in words[place + 1 :] if other == letter)
        digits.setdefault(ord(letter) - ord("a"), {})[weight] = array.strides[place]
    return digits


def _offset(digits, index):
    offset = 0
    for weight in sorted(digits, reverse=True):
        value, index = divmod(index, weight)
        offset += value * digits[weight]
    return offset
