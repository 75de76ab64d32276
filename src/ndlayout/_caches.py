"""Caches whose keys may have symbols, and a budget in bytes for those that can hold large tables.

Whoever makes a table as long as an array's axis charges it. When the budget is spent, those caches
start afresh. Repeated calls do not notice: tapes and paths have budgets of their own, in the core.
"""

from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from typing import Any, TypeVar

from ._core import hashing

BUDGET = 32 << 20

_F = TypeVar("_F", bound=Callable[..., Any])
_caches: list[Any] = []
_spent = 0


def memoised(entries: int, is_budgeted: bool = False) -> Callable[[_F], _F]:
    """`lru_cache` for positional arguments. A symbol in a key counts by its identity."""

    def decorate(function: _F) -> _F:
        cache = lru_cache(entries)(partial(hashing, False, function))
        if is_budgeted:
            _caches.append(cache)
        return update_wrapper(partial(hashing, True, cache), function, updated=())  # type: ignore[return-value]

    return decorate


def budgeted(entries: int) -> Callable[[_F], _F]:
    return memoised(entries, is_budgeted=True)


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
