"""What a function reads besides its arguments. A trace has those values built in."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from .array import Array

_LIBRARIES = ("numpy", "ndlayout", "ml_dtypes", "math", "builtins")  # taken not to change
_MOST_WATCHED = 512
_ABSENT = object()


class Surroundings:
    """Follows the names in a function's code: to variables, attributes, entries and helpers."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self.arrays: list[Any] = []
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._names: set[Any] = set()
        self._found = {id(root): root for root in (function, *arguments)}
        # A helper's names may apply to an object that was found before it.
        known = None
        while known != (len(self._found), len(self._names)) and not self.too_many:
            known, self._watched, self.arrays = (len(self._found), len(self._names)), [], []
            for value in list(self._found.values()):
                for read in self._readers(value):
                    self._watched.append((read, inner := read()))
                    self._found[id(inner)] = inner

    @property
    def too_many(self) -> bool:
        return len(self._watched) > _MOST_WATCHED

    def unchanged(self) -> bool:
        return all(read() is value for read, value in self._watched)

    def _readers(self, value: Any) -> Iterator[Callable[[], Any]]:
        if isinstance(value, Array | np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, dict):
            yield partial(_size, value)
            yield from (
                partial(value.get, key, _ABSENT) for key in list(value)[: _MOST_WATCHED + 1]
            )
        elif isinstance(value, list | tuple):
            yield partial(_size, value)
            yield from (
                partial(_entry, value, n) for n in range(min(len(value), _MOST_WATCHED + 1))
            )
        elif isinstance(value, MethodType | partial):
            parts = (
                ("__self__", "__func__")
                if isinstance(value, MethodType)
                else ("func", "args", "keywords")
            )
            yield from (partial(getattr, value, part) for part in parts)
        elif isinstance(value, FunctionType):
            yield from self._variables(value)
        elif not _is_library(value):
            yield from self._attributes(value)
        elif isinstance(value, property | staticmethod | classmethod):
            yield partial(getattr, value, "fget" if isinstance(value, property) else "__func__")

    def _attributes(self, value: Any) -> Iterator[Callable[[], Any]]:
        """Through the dictionaries, so that none of the object's code runs."""
        classes = (value if isinstance(value, type) else type(value)).__mro__[:-1]
        tables = [getattr(holder, "__dict__", {}) for holder in (value, *classes)]
        for name in self._names | {"__call__"}:
            found = [table[name] for table in tables if name in table]
            if found and isinstance(found[0], MemberDescriptorType):  # a slot
                yield partial(getattr, value, name, _ABSENT)
            elif found:  # one that a class has can be set on the instance later
                yield from (partial(table.get, name, _ABSENT) for table in tables)

    def _variables(self, function: FunctionType) -> Iterator[Callable[[], Any]]:
        if hasattr(function, "__wrapped__"):
            yield partial(getattr, function, "__wrapped__")
        if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
            return
        names, variables = set(_names_in(function.__code__)), function.__globals__
        self._names |= names
        yield from (partial(variables.get, name, _ABSENT) for name in names & variables.keys())
        yield from (partial(_contents, cell) for cell in function.__closure__ or ())
        if function.__defaults__:
            yield partial(getattr, function, "__defaults__")


def _is_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    kind = value if isinstance(value, type) else type(value)
    return str(kind.__module__).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


_SIZES = tuple(range(_MOST_WATCHED + 2))  # so that equal sizes are identical


def _size(container: Any) -> int:
    return _SIZES[min(len(container), _MOST_WATCHED + 1)]


def _entry(sequence: Any, number: int) -> Any:
    return sequence[number] if number < len(sequence) else _ABSENT


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return _ABSENT
