"""Works on ever new shapes, and prints Python's live blocks and the resident KiB on the way.

usage: many_shapes.py SHAPES REPORTS [ENTRIES]

ENTRIES shrinks every bounded cache, so that a short run fills them all.
"""

import functools
import gc
import pickle
import sys

import psutil


def shrink_caches(entries):
    lru_cache = functools.lru_cache

    def shrunk(maxsize=128, typed=False):
        return lru_cache(min(maxsize, entries) if type(maxsize) is int else maxsize, typed)

    functools.lru_cache = shrunk


def resident_kilobytes():
    return psutil.Process().memory_info().rss >> 10


def main(shapes, reports, entries=None):
    if entries:
        shrink_caches(entries)
    import numpy as np

    import ndlayout as nl

    fused = nl.fuse(lambda x: x * 2 + 1)
    ramp, long = nl.fuse(lambda x: x * np.arange(len(x), dtype="f4")), nl.ones(300_000, dtype="f4")
    calls = [
        lambda x: x.to("nChw16c", "float16"),
        lambda x: x[:, 1:].to("nhwc"),
        lambda x: x + x,
        lambda x: np.sum(x, axis=1),
        fused,
        lambda x: (np.from_dlpack(x), memoryview(x), nl.from_dlpack(np.asarray(x))),
        lambda x: pickle.loads(pickle.dumps(nl.zeros(x.shape, layout="nChw8c"))),
    ]
    # A stride that shares no factor with the count visits each shape once, sizes well mixed.
    extents = (4, 60, 24, 24)
    for number in range(shapes):
        if entries:  # these share their kernels, and are all past Python's cached integers
            shape = (300 + number, 16, 2, 2)
        else:
            place = np.unravel_index(number * 7919 % np.prod(extents), extents)
            shape = tuple(2 + int(index) for index in place)
        calls[number % len(calls)](nl.asarray(np.ones(shape, np.float32)))
        if not entries and not number % 20:  # constants of a megabyte, in tapes and in Programs
            ramp(part := long[: 200_000 + number % 100_000])
            nl.argmax(part[::-1], layout="C")
        if (number + 1) % (shapes // reports) == 0:
            if entries:  # the table of tapes cannot shrink
                nl._core.forget()
            sys._clear_type_cache()  # it holds the names that unpickling has looked up
            gc.collect()
            print(number + 1, sys.getallocatedblocks(), resident_kilobytes(), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
