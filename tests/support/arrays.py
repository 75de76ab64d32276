"""Arrays in hostile memory: NaN in their padding, and guard pages or odd alignments around them."""

import numpy as np

import ndlayout as nl

from . import generate, oracle
from .generate import choice
from .guard import guarded, misaligned

JUNK = 0xA5


def placed(rng, nbytes):
    """Dirty memory that ends or starts at a guard page, or has an odd alignment."""
    kind = rng.integers(4)
    buffer = guarded(nbytes, kind > 0) if kind < 3 else misaligned(nbytes, rng.integers(64))
    buffer[:] = JUNK
    return buffer


def holding(rng, logical, tag):
    """An Array of these values with junk in its padding (NaN, for floats), and its buffer."""
    junk = np.full(logical.itemsize, 0xFF, np.uint8).view(logical.dtype)[0]
    physical = oracle.pack(logical, tag, junk).reshape(-1).view(np.uint8)
    buffer = placed(rng, physical.size)
    buffer[:] = physical
    return nl.from_physical(buffer, tag, logical.shape, logical.dtype), buffer


def dirty(logical, tag):
    return holding(np.random.default_rng(0), np.asarray(logical), tag)[0]


def disguised(rng, logical):
    """An Array of these values in a random layout. Some are views into a larger array."""
    tag = generate.tag(rng, logical.ndim)
    if not logical.ndim or rng.random() < 0.7:
        return holding(rng, logical, tag)[0]
    axis, step, margin = rng.integers(logical.ndim), choice(rng, [1, 1, -1, 2, 3]), rng.integers(6)
    shape = list(logical.shape)
    shape[axis] = shape[axis] * abs(step) + margin
    part = slice(margin, None, step) if step > 0 else slice(-1 - margin, None, step)
    key = (*[slice(None)] * axis, part)
    whole = generate.values(rng, shape, logical.dtype)
    whole[key] = logical
    return holding(rng, whole, tag)[0][key]


def broadcastable(rng, shape):
    """`shape`, or one that broadcasts to it."""
    if rng.random() < 0.6:
        return shape
    return tuple(choice(rng, [1, n]) for n in shape[rng.integers(len(shape) + 1) :])


def assert_holds(array, expected, context=""):
    """It has these values, and zeros in all other bytes."""
    oracle.assert_same_bits(array, expected, context)
    rest = array.storage.reshape(-1, array.itemsize).copy()
    rest[array.layout.offsets().reshape(-1)] = 0
    assert not rest.any(), f"{context}: the padding is dirty"
