"""Random chains of views, applied alike to a Layout or an Array and to an ndarray."""

import math

import numpy as np

from . import generate
from .generate import choice


def random_view(rng, shape):
    """Our method's name, its arguments, and NumPy's function for them."""
    ndim = len(shape)
    some = tuple(rng.permutation(ndim)[: rng.integers(ndim + 1)].tolist())
    kind = rng.integers(10)
    if kind == 0:
        return "transpose", (tuple(rng.permutation(ndim) - ndim * rng.integers(2)),), np.transpose
    if kind == 1:
        return "moveaxis", (some, tuple(rng.permutation(ndim)[: len(some)])), np.moveaxis
    if kind == 2 and ndim:
        return "flip", (some,), np.flip
    if kind == 3:
        return "squeeze", (tuple(axis for axis in some if shape[axis] == 1),), np.squeeze
    if kind == 4:
        return "expand_dims", (int(rng.integers(-ndim - 1, ndim + 1)),), np.expand_dims
    if kind == 5:
        wider = (*[2] * rng.integers(2), *(choice(rng, [1, 3]) if n == 1 else n for n in shape))
        return "broadcast_to", (wider,), np.broadcast_to
    if kind == 6:
        return "reshape", (regrouped(rng, shape),), np.reshape
    return "__getitem__", (generate.key(rng, shape),), np.ndarray.__getitem__


def regrouped(rng, shape):
    """A shape of the same size, with some neighbours merged, split, added or dropped."""
    extents = list(shape)
    for _ in range(rng.integers(1, 3)):
        place, kind = rng.integers(len(extents) + 1), rng.integers(3)
        merged = math.prod(extents[place : place + 1 + kind % 2])
        factor = choice(rng, [k for k in range(1, 9) if merged % k == 0])
        extents[place : place + 1 + kind % 2] = [merged] if kind else [merged // factor, factor]
    return tuple(extents)
