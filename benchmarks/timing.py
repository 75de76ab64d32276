"""Times contenders fairly, and the plain copy that they are all held against."""

import statistics
import time

import numpy as np
import torch

import ndlayout as nl

ROUNDS = 7
BURST_SECONDS = 0.02
PAUSE_SECONDS = 0.03  # for the last contender's threads to stop spinning


def aligned(shape, dtype):
    """A zeroed ndarray on a cache line. Every contender gets its memory from here."""
    return np.asarray(nl.zeros(shape, dtype=dtype))


def as_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def plain_copies(nbytes_moved, arenas=None):
    """Copies that read and write this many bytes in all. The faster one counts."""
    if arenas:
        source, destination = (arena.view(np.float32)[: nbytes_moved // 8] for arena in arenas[:2])
    else:
        source, destination = (aligned(nbytes_moved // 8, np.float32) for _ in range(2))
        source[:] = 1
    tensors = as_tensor(destination), as_tensor(source)
    return {
        "copy:memcpy": lambda: np.copyto(destination, source),
        "copy:threaded": lambda: tensors[0].copy_(tensors[1]),
    }


def medians(contenders, rounds=ROUNDS, burst_seconds=BURST_SECONDS):
    """Seconds per call. Contenders take turns, each running a warm-up call and then a burst."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(PAUSE_SECONDS)
            call()
            burst, deadline = [], time.perf_counter() + burst_seconds
            while not burst or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                burst.append(time.perf_counter() - start)
            samples[name].append(statistics.median(burst))
    times = {name: statistics.median(seconds) for name, seconds in samples.items()}
    if copies := [times.pop(name) for name in contenders if name.startswith("copy:")]:
        times["copy"] = min(copies)
    return times
