"""Seconds for one call of each contender. They take turns, and the median round counts."""

import statistics
import time

import torch

ROUNDS = 7
DEVICE_BURST, HOST_BURST = 20, 200
BURST_SECONDS = 0.02  # a slow contender gets fewer calls
HEAD_START_CYCLES = 10_000_000


def plain_copy(nbytes_moved):
    """A device-to-device copy that reads and writes this many bytes in all."""
    shape = 2, nbytes_moved // 512 * 256
    source, destination = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    return lambda: destination.copy_(source)


def device_seconds(calls):
    return _medians(calls, _on_device, DEVICE_BURST)


def host_seconds(calls):
    return _medians(calls, _on_host, HOST_BURST)


def _medians(calls, time_burst, longest_burst):
    counts = {
        name: min(longest_burst, 1 + int(BURST_SECONDS / time_burst(call, 1)))
        for name, call in calls.items()
    }
    rounds = [
        {name: time_burst(calls[name], counts[name]) for name in calls} for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _on_device(call, count):
    """The GPU waits while the host queues the burst, so the host's time is left out."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


def _on_host(call, count):
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count
