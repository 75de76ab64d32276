"""The CPU that kernels are compiled for. LLVM is asked once, and its answer kept on disk."""

import marshal
import sys
from functools import cache

from .. import _settings
from .._core import cpu_identity
from . import disk_cache
from .guard import sheltered
from .target import Costs, Memory, Target


def target() -> Target:
    """This CPU, or the one that NDLAYOUT_CPU names."""
    return _target(_settings.current().cpu)


def is_known() -> bool:
    """Whether `target` is quick."""
    return "llvmlite.binding" in sys.modules or _stored(_settings.current().cpu) is not None


@cache
def _target(cpu: str) -> Target:
    if stored := _stored(cpu):
        *fields, costs, memory = marshal.loads(stored)
        return Target._make([*fields, Costs(*costs), Memory(*memory)])
    from .cpu_features import host_target  # loads LLVM

    host = sheltered(host_target, cpu)
    plain = *host[:-2], tuple(host.costs), tuple(host.memory)
    disk_cache.write(_key(cpu), marshal.dumps(plain), "cpu")
    return host


def _stored(cpu: str) -> bytes | None:
    return disk_cache.read(_key(cpu), "cpu") if cpu_identity() else None


def _key(cpu: str) -> str:
    return f"{disk_cache.generator_version()} {cpu_identity().hex()} {cpu!r}"
