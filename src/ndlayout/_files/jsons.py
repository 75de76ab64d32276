"""The JSON in headers and indexes."""

import json
from typing import Any

from .errors import quoted


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_distinct)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is damaged, or is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is damaged: it is not a JSON object")
    return value


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{quoted(name)} appears twice")
        found[name] = value
    return found
