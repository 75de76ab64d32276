"""What steers a call. The environment is read at first need, and again in a forked child."""

import os
import sys
from typing import NamedTuple

from ._core import forget

ENGINES = "auto", "jit", "numpy"


class Settings(NamedTuple):
    """As the user wrote them. It is also their version: what depends on them has it in its key."""

    engine: str
    cpu: str
    threads: str
    openmp_threads: str


latest: list[Settings | None] = [None]  # None while the environment is yet to be read
_earlier: Settings | None = None
_chosen: dict[str, str] = {}


def current() -> Settings:
    return latest[0] or _read()


def configure(*, engine: str | None = None, cpu: str | None = None) -> None:
    """Chooses the engine and the CPU for later calls, in all threads.

    Whatever is left out is read from the environment again, and so are the thread counts there.

    >>> import ndlayout as nl
    >>> nl.configure(engine="numpy")
    >>> nl.explain(nl.exp, nl.zeros(100_000)).engines
    ('numpy',)
    >>> nl.configure()
    """
    global _chosen
    if engine not in (None, *ENGINES):
        raise ValueError(f"configure: engine must be 'auto', 'jit' or 'numpy', not {engine!r}")
    if not isinstance(cpu, str | None):
        raise TypeError(f"configure: cpu must be an LLVM CPU name such as 'haswell', not {cpu!r}")
    named = {"engine": engine, "cpu": cpu}
    _chosen = {name: value for name, value in named.items() if value is not None}
    _read()


def _read() -> Settings:
    global _earlier
    names = "NDLAYOUT_ENGINE", "NDLAYOUT_CPU", "NDLAYOUT_NUM_THREADS", "OMP_NUM_THREADS"
    settings = Settings(*(os.environ.get(name, "").strip() for name in names))._replace(**_chosen)
    loading = sys.modules.get("torch.utils.data")
    if hasattr(loading, "get_worker_info") and loading.get_worker_info():  # type: ignore[union-attr]
        # A DataLoader's workers share the cores, so each keeps to PyTorch's count.
        settings = settings._replace(openmp_threads=str(sys.modules["torch"].get_num_threads()))
    earlier = _earlier
    latest[0] = _earlier = settings = earlier if earlier == settings else settings
    if earlier not in (None, settings):
        forget()
    return settings


if hasattr(os, "register_at_fork"):  # a worker often sets its own thread count first
    os.register_at_fork(after_in_child=lambda: latest.__setitem__(0, None))
