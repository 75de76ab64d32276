"""Kernels by their descriptions: those that are loaded, then those on disk."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from . import disk_cache
from .target import Target

MOST_IDLE = 256  # kernels that stay loaded though no plan or tape uses them

_Spec = TypeVar("_Spec", bound=Hashable)

_loaded: WeakValueDictionary[tuple[Hashable, ...], Any] = WeakValueDictionary()
_recent: collections.deque[Any] = collections.deque(maxlen=MOST_IDLE)


def loaded(spec: Hashable, target: Target, device: Hashable = None) -> Any:
    return _loaded.get((spec, target, device))


def obtain(
    spec: _Spec,
    target: Target,
    compile: Callable[[_Spec, Target], bytes] | None,
    load: Callable[[bytes], object],
    device: Hashable = None,
) -> Any:
    """Without `compile`, it is None unless it is at hand. A kernel unloads itself when dropped.

    The caller is `guarded`.
    """
    if cached := loaded(spec, target, device):
        return cached
    key = f"{disk_cache.generator_version(target.is_gpu)} {target} {spec}"
    if not (stored := disk_cache.read(key)):
        if compile is None:
            return None
        disk_cache.write(key, stored := compile(spec, target))
    _loaded[spec, target, device] = kernel = load(stored)
    _recent.append(kernel)
    return kernel
