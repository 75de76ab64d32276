"""Buffers between inaccessible pages: a stray read or write kills the process."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(nbytes, at_end):
    """`nbytes` that touch the guard page after them, or else the one before."""
    page = mmap.PAGESIZE
    inner = -(-nbytes // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert _libc.mprotect(whole.ctypes.data + start, page, 0) == 0
    start = page + (inner - nbytes) * at_end
    return whole[start : start + nbytes]


def misaligned(nbytes, by):
    """`nbytes` that start `by` bytes after a cache line."""
    whole = np.empty(nbytes + 128, np.uint8)
    start = -whole.ctypes.data % 64 + by
    return whole[start : start + nbytes]
