"""Seeded random shapes, tags, values and index keys."""

import math
import os

import numpy as np

from .oracle import FLOATS

SEEDS = int(os.environ.get("NDLAYOUT_TEST_SEEDS", 4))  # raise it for a longer search
EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 20, 31, 32, 33, 49, 64, 65, 85, 130]
BLOCKS = [2, 3, 4, 4, 5, 8, 8, 16, 16, 16, 32, 64]


def choice(rng, options):
    return options[rng.integers(len(options))]


def shape(rng, ndim=None, most=20_000):
    ndim = rng.integers(1, 6) if ndim is None else ndim
    extents = [choice(rng, EXTENTS) for _ in range(ndim)]
    while math.prod(extents) > most:
        axis = rng.integers(ndim)
        extents[axis] = max(extents[axis] // 3, 1)
    return tuple(extents)


def tag(rng, ndim, blocks=None):
    """A positional tag with up to three blocks, nearly always at its end."""
    if not ndim:
        return "C"
    letters = "abcdefgh"[:ndim]
    words = list(letters) if rng.random() < 0.3 else list(rng.permutation(list(letters)))
    sizes = [
        choice(rng, BLOCKS)
        for _ in range(choice(rng, [0, 0, 1, 1, 1, 2, 3]) if blocks is None else blocks)
    ]
    while math.prod(sizes) > 256:
        sizes[sizes.index(max(sizes))] = 4
    for size in sizes:
        place = len(words) if rng.random() < 0.9 else rng.integers(len(words) + 1)
        words.insert(place, f"{size}{choice(rng, letters)}")
    return "".join(words)


def values(rng, shape, dtype):
    """Mostly ordinary numbers, and some arbitrary bit patterns."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    raw = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype not in FLOATS:
        return raw
    ordinary = np.asarray(rng.standard_normal(shape) * 100).astype(dtype)
    return np.where(rng.random(shape) < 0.8, ordinary, raw)


def one_slice(rng, extent):
    ends = [None, None, *range(-extent - 1, extent + 2)]
    first, stop = choice(rng, ends), choice(rng, ends)
    step = choice(rng, [None, None, None, 1, -1, -1, 2, 3, -2, 5, 16])
    if not range(extent)[first:stop:step] and rng.random() < 0.95:
        return slice(first, None, step) if range(extent)[first::step] else slice(None, None, step)
    return slice(first, stop, step)


def key(rng, shape):
    """A basic index. It has an Ellipsis, so NumPy too always gives a view."""
    entries = [
        int(rng.integers(-extent, extent))
        if extent and rng.random() < 0.15
        else one_slice(rng, extent)
        for extent in shape
    ]
    start = rng.integers(len(entries) + 1)
    entries[start : rng.integers(start, len(entries) + 1)] = [...]
    if rng.random() < 0.2:
        entries.insert(rng.integers(len(entries) + 1), None)
    return tuple(entries)
