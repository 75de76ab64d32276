"""How many threads a kernel may use."""

import contextlib
import math
import operator
import os
from collections.abc import Iterator
from functools import cache

from ._native import MAX_THREADS, getenv

_chosen: int | None = None


def set_num_threads(n: int | None) -> None:
    """Limits later calls to `n` threads, the caller's among them. None restores the default."""
    global _chosen
    _chosen = None if n is None else _checked(operator.index(n), "set_num_threads: n")


def get_num_threads() -> int:
    """The limit: as set, else NDLAYOUT_NUM_THREADS, else what affinity and CPU quota allow."""
    if _chosen:
        return _chosen
    if text := getenv(b"NDLAYOUT_NUM_THREADS").strip():
        return _checked(int(text) if text.isdecimal() else text, "NDLAYOUT_NUM_THREADS")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cpu_quota(), MAX_THREADS)


@cache
def cpu_quota(root: str | os.PathLike[str] = "/") -> int:
    """The cores' worth of time that this process's control groups grant, rounded up."""
    return max(math.ceil(min([MAX_THREADS, *_quotas(root)])), 1)


def _quotas(folder_name: str | os.PathLike[str]) -> Iterator[float]:
    from pathlib import Path  # too slow for `import ndlayout`

    root = Path(folder_name)
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A parent's limit holds too, and a container sees its own group at the top.
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def _checked(count: int | str, what: str) -> int:
    if isinstance(count, str) or count < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {count!r}")
    return min(count, MAX_THREADS)
