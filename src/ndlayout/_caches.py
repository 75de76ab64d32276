"""A budget in bytes for the caches whose entries can hold tables as long as an array's axis.

Whoever makes such a table charges it. When the budget is spent, those caches start afresh. Repeated
calls do not notice: their tapes have a budget of their own, in `csrc/table.c`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

BUDGET = 32 << 20

_F = TypeVar("_F", bound=Callable[..., Any])
_caches: list[Any] = []
_spent = 0


def budgeted(entries: int) -> Callable[[_F], _F]:
    """`lru_cache`, within the budget."""

    def decorate(function: _F) -> _F:
        cache: Any = lru_cache(entries)(function)
        _caches.append(cache)
        return cache  # type: ignore[no-any-return]

    return decorate


def charge(nbytes: int) -> None:
    global _spent
    if _spent + nbytes > BUDGET:
        clear()
    _spent += nbytes


def clear() -> None:
    global _spent
    _spent = 0
    for cache in _caches:
        cache.cache_clear()
