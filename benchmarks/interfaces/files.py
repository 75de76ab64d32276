"""Files and dumps. We sync what we write, and so the peers do too."""

import itertools
import os
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import ndlayout as nl

from .case import cases

SHAPES = {"small": (2, 8, 4, 4), "large": (2, 50, 80, 125)}
# It tries axis orders alone, and a few values first.
SEARCH = (
    "next(p for p in permutations(range(4)) if np.allclose(dump[:64], x.transpose(p).flat[:64])"
    " and np.allclose(dump, x.transpose(p).ravel()))"
)
TABLE = {
    "load, npy": ("nl.load('x.npy')", "np.load('x.npy')"),
    "load, npz": ("nl.load('x.npz')", "dict(np.load('x.npz'))"),
    "load, safetensors": ("nl.load('x.safetensors')", "load_file('x.safetensors')"),
    "load, gguf": (
        "nl.load('x.gguf')",
        "{t.name: t.data.copy() for t in GGUFReader('x.gguf').tensors}",
    ),
    **{
        f"save, {suffix}": (
            f"nl.save('a.{suffix}', {value}) => {read}('a.{suffix}')",
            f"{write}; sync('b.{suffix}') => {read}('b.{suffix}')",
        )
        for suffix, value, write, read in [
            ("npy", "x", "np.save('b.npy', x)", "np.load"),
            ("npz", "{'x': x}", "np.savez('b.npz', x=x)", "nl.load"),
            ("safetensors", "{'x': x}", "save_file({'x': x}, 'b.safetensors')", "load_file"),
        ]
    },
    "weights.convert": (
        "nl.weights.convert('x.safetensors', 'a.safetensors', dtype='float16')"
        " => load_file('a.safetensors')",
        "save_file({k: v.astype('f2') for k, v in load_file('x.safetensors').items()},"
        " 'b.safetensors'); sync('b.safetensors') => load_file('b.safetensors')",
    ),
    "compare": ("nl.compare(x, near, atol=1e-3) => bool(_)", "np.allclose(x, near, 0, 1e-3)"),
    "compare, unequal": (
        "nl.compare(x, near) => _.max_error, _.rmse",
        "error = abs(x - near); error.max(), np.sqrt(np.mean(error * error))",
    ),
    "guess_layout": (
        "nl.guess_layout(dump, x) => np.argsort(_[0].layout.strides)[::-1]",
        SEARCH,
    ),
    "Guess.read": (
        "guess.read(dump)",
        "dump.reshape(n, h, w, c).transpose(0, 3, 1, 2)",
    ),
}


def sync(path):
    with open(path, "rb") as file:
        os.fsync(file)


@cache
def variables(size):
    """And the files, which the commands read too."""
    n, c, h, w = shape = SHAPES[size]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    near, dump = x * np.float32(1.0001), x.transpose(0, 2, 3, 1).ravel()
    np.save("x.npy", x)
    np.save("near.npy", near)
    np.savez("x.npz", x=x)
    Path("dump.bin").write_bytes(dump)
    for name in "x.safetensors", "x.gguf":
        nl.save(name, {"x": x})
    guess = nl.guess_layout(dump, x)[0]
    tools = sync, itertools.permutations, gguf.GGUFReader
    tools += safetensors.numpy.load_file, safetensors.numpy.save_file
    return locals() | {tool.__name__: tool for tool in tools}


CASES = cases(TABLE, variables)
