"""Moves a buffer from or to runs of equal length in a file, which begin at the given bytes."""

import os

from .._dtypes import NDArray
from .._layout.axis import Offsets


def read_runs(descriptor: int, buffer: NDArray, starts: Offsets) -> None:
    data, length, done = buffer.data, buffer.size // len(starts), 0
    if len(starts) > 1 and _is_on_disk(descriptor, int(starts[-1])):
        # The kernel sees no pattern to read ahead by, and the disk is fast only with a long queue.
        for start in starts.tolist():
            os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)
    for start in starts.tolist():
        end = done + length
        while done < end:
            if not (count := os.preadv(descriptor, (data[done:end],), start)):
                raise ValueError("the file was truncated while it was being read")
            done, start = done + count, start + count


def write_runs(descriptor: int, buffer: NDArray, starts: Offsets) -> None:
    data, length, done = buffer.data, buffer.size // len(starts), 0
    for start in starts.tolist():
        end = done + length
        while done < end:
            count = os.pwrite(descriptor, data[done:end], start)
            done, start = done + count, start + count


def _is_on_disk(descriptor: int, start: int) -> bool:
    """Whether this byte is known not to be in the page cache."""
    try:
        os.preadv(descriptor, (bytearray(1),), start, getattr(os, "RWF_NOWAIT", 0))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
