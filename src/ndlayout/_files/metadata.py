"""Typed metadata, as GGUF has, in a format that holds only text."""

import json
from collections.abc import Mapping
from contextlib import suppress
from operator import methodcaller
from typing import Any

import numpy as np

_JSON = "json"  # the type of a value that JSON alone gives back


def as_text(metadata: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Every value as text, and the types of those that are now JSON."""
    types = {key: _type_of(value) for key, value in metadata.items() if not _is_text(value)}
    return {key: _json(value) if key in types else value for key, value in metadata.items()}, types


def from_text(texts: Mapping[str, str], types: Any) -> dict[str, Any]:
    """A value that another tool has changed, and that no longer fits its type, stays text."""
    metadata: dict[str, Any] = dict(texts)
    for key, kind in types.items() if isinstance(types, dict) else ():
        with suppress(LookupError, ValueError, TypeError, ArithmeticError, RecursionError):
            if _json(value := _typed(json.loads(texts[key]), kind)) == texts[key]:
                metadata[key] = value
    return metadata


def _is_text(value: Any) -> bool:
    """A tokenizer's strings need not be UTF-8, and JSON can escape those."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _json(value: Any) -> str:
    return json.dumps(value, default=methodcaller("tolist"))


def _type_of(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.dtype.name
    if isinstance(value, list | tuple):
        types = [_type_of(entry) for entry in value]
        return types if any(kind != _JSON for kind in types) else _JSON
    return _JSON


def _typed(value: Any, kind: Any) -> Any:
    if kind == _JSON:
        return value
    if isinstance(kind, list):
        return [_typed(*pair) for pair in zip(value, kind, strict=True)]
    if (dtype := np.dtype(str(kind))).kind not in "biuf":
        raise TypeError(f"{kind} is no type of number")
    with np.errstate(over="raise"):
        return np.array(value, dtype)[()]
