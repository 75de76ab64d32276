"""Chooses tensors by patterns of their names."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from .errors import quoted
from .tensors import Contents


def chosen(
    names: Collection[str],
    only: Sequence[str],
    skip: Sequence[str],
    groups: Iterable[Collection[str]] = (),
) -> list[str]:
    """A pattern that matches one name of a group is for all of them."""
    groups = list(groups)
    all_names = dict.fromkeys([*names, *(name for group in groups for name in group)])

    def matching(patterns: Sequence[str], option: str) -> set[str]:
        hits = _matching(all_names, patterns, option)
        return hits.union(*(group for group in groups if not hits.isdisjoint(group)))

    selected = (matching(only, "--only") if only else set(names)) - matching(skip, "--skip")
    if names and not selected:
        raise ValueError("--skip leaves no tensor; narrow it")
    return [name for name in names if name in selected]


def chosen_weights(contents: Contents, only: Sequence[str], skip: Sequence[str]) -> list[str]:
    """A quantised weight's tensors are chosen together."""
    groups = {
        name: [name, *t.weight.names.values()] for name, t in contents.tensors.items() if t.weight
    }
    for extra, weight in contents.extras.items():
        groups.get(weight or "", []).append(extra)
    return chosen(contents.tensors, only, skip, groups.values())


def matches(names: Iterable[str], pattern: str) -> list[str]:
    """A name also matches itself, whatever brackets it has."""
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def _matching(names: Collection[str], patterns: Sequence[str], option: str) -> set[str]:
    """A pattern that finds none is a typo."""
    matched: set[str] = set()
    for pattern in patterns:
        if not (hits := matches(names, pattern)):
            examples = ", ".join(map(quoted, list(names)[:3]))
            raise ValueError(
                f"{option} {pattern!r} matches none of the {len(names)} tensors, such as "
                f"{examples}; a pattern must match a whole name"
            )
        matched.update(hits)
    return matched
