"""Checks that memory outlives its owner, and that exchanges leak nothing."""

import gc
import sys

import numpy as np
import psutil

from .peers import EMULATOR


def survives(make, read, overwrite):
    """`make` drops every reference but the one that it returns. All elements must be 7."""
    kept = make()
    gc.collect()
    others = [overwrite() for _ in range(50)]
    assert (np.asarray(read(kept)) == 7).all()
    del others


def resident_bytes():
    return psutil.Process().memory_info().rss


def assert_no_growth(exchange, *watched, count=100_000):
    """Neither in the process, nor in the references to `watched`."""
    for _ in range(min(count, 1000)):
        exchange()
    gc.collect()
    references, resident = list(map(sys.getrefcount, watched)), resident_bytes()
    for _ in range(min(count, 1000) if EMULATOR else count):
        exchange()
    gc.collect()
    assert list(map(sys.getrefcount, watched)) == references
    if not EMULATOR:  # whose own memory would count
        assert resident_bytes() - resident < 1 << 20  # by default, ten bytes for each exchange
