"""Pairs and orders the names of tensors, as different tools spell them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from urllib.parse import unquote

from .._text import mangled


def paired(a: Mapping[str, Sequence[str]], b: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For names in `a`, the partner in `b`. Each maps its names to what else they may be called.

    The closest spellings pair first. A spelling that fits two names on one side pairs neither.

    >>> paired({"_conv_1_Relu": (), "fc": ()}, {"/conv.1/Relu:0": (), "fc": (), "pool": ()})
    {'fc': 'fc', '_conv_1_Relu': '/conv.1/Relu:0'}
    """
    partners = {name: name for name in a if name in b}
    if len(partners) in (len(a), len(b)):
        return partners
    for with_aliases in False, True:
        for spell in _SPELLINGS:
            taken = set(partners.values())
            left = {n: a[n] if with_aliases else () for n in a if n not in partners}
            right = {n: b[n] if with_aliases else () for n in b if n not in taken}
            right_names = _by_spelling(right, spell)
            for spelling, name in _by_spelling(left, spell).items():
                if (
                    spelling in right_names
                    and name not in partners
                    and right_names[spelling] not in taken
                ):
                    partners[name] = right_names[spelling]
                    taken.add(right_names[spelling])
    return partners


class Speller:
    """Finds which of many names another tool's spelling stands for."""

    def __init__(self, names: Iterable[str]) -> None:
        plain = dict.fromkeys(names, ())
        self._tables = [(spell, _by_spelling(plain, spell)) for spell in _SPELLINGS]

    def find(self, *aliases: str) -> str | None:
        matches = (table.get(spell(name)) for name in aliases for spell, table in self._tables)
        return next(filter(None, matches), None)


def _by_spelling(names: Mapping[str, Sequence[str]], spell: Callable[[str], str]) -> dict[str, str]:
    owners: dict[str, set[str]] = {}
    for name, aliases in names.items():
        for spelling in map(spell, (name, *aliases)):
            owners.setdefault(spelling, set()).add(name)
    return {
        spelling: keys.pop() for spelling, keys in owners.items() if spelling and len(keys) == 1
    }


def _without_output(name: str) -> str:
    """TensorFlow calls an operation's first output NAME:0."""
    return mangled(unquote(name).removesuffix(":0"))


_SPELLINGS: tuple[Callable[[str], str], ...] = str, mangled, _without_output
