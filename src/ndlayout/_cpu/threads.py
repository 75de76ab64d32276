"""How many threads a kernel may use."""

import contextlib
import itertools
import math
import operator
import os
import sys
from collections.abc import Iterator
from functools import cache

import threadpoolctl

from .. import _settings
from .._core import MAX_THREADS
from .._platform import cores

chosen: list[int | None] = [None]  # by `set_num_threads`


def set_num_threads(n: int | None) -> None:
    """Limits later calls to `n` threads, the caller's among them. None restores the default."""
    chosen[0] = None if n is None else _checked(operator.index(n), "set_num_threads: n")


def get_num_threads() -> int:
    """The limit: as set, else NDLAYOUT_NUM_THREADS, else OMP_NUM_THREADS, else the free cores."""
    return chosen[0] or _default()


def _default() -> int:
    if text := _settings.current().threads:
        return _checked(int(text) if text.isdecimal() else text, "NDLAYOUT_NUM_THREADS")
    # It has a count for each level of nesting. As OpenMP does, we ignore one that makes no sense.
    outermost = _settings.current().openmp_threads.partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return min(int(outermost), MAX_THREADS)
    return min(cores(), cpu_quota(), MAX_THREADS)


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """Lets `threadpoolctl` list and limit the pool."""

    user_api = internal_api = "ndlayout"
    filename_prefixes = ("_core",)
    check_symbols = ("ndlayout_max_threads",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        """A limit ends by setting the old count, which must not outlast a change of the default."""
        set_num_threads(None if num_threads == _default() else max(num_threads, 1))

    def get_version(self) -> str:
        return str(sys.modules["ndlayout"].__version__)


threadpoolctl.register(_Controller)


@cache
def cpu_quota(root: str | os.PathLike[str] = "/") -> int:
    """The cores' worth of time that this process's control groups grant, rounded up."""
    return max(math.ceil(min([MAX_THREADS, *_quotas(root)])), 1)


def _quotas(root: str | os.PathLike[str]) -> Iterator[float]:
    def read(*path: str) -> str:
        with open(os.path.join(root, *path), "rb") as file:
            return os.fsdecode(file.read())

    try:
        memberships = read("proc/self/cgroup").splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A parent's limit holds too, and a container sees its own group at the top.
        levels = itertools.accumulate(filter(None, group.split("/")), os.path.join, initial="")
        # The folder may name the controllers in another order.
        mounts = map(",".join, itertools.permutations(controllers.split(",")[:4]))
        for mount, level in itertools.product({controllers, *mounts}, levels):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join(read("sys/fs/cgroup", mount, level, name) for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def _checked(count: int | str, what: str) -> int:
    if isinstance(count, str) or count < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {count!r}")
    return min(count, MAX_THREADS)
