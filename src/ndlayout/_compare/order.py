"""Pairs the tensors of two sides, and puts them in the order of execution if that is known."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from .._text import natural_key
from .model import Model
from .names import Speller, paired

_NUMBERED = re.compile(r"^\d+(?:[\W_]+|$)")


class Listed(NamedTuple):
    name: str
    aliases: tuple[str, ...] = ()
    file: object = None  # the order within one file may be the model's
    dtype: str = ""  # if that file may be sorted by dtype first


class Pairing(NamedTuple):
    a: str
    b: str
    in_model: str | None  # what the model calls it
    is_placed: bool  # whether it is known to come after the pairs before it


def pairings(a: Sequence[Listed], b: Sequence[Listed], model: Model) -> list[Pairing]:
    speller = Speller(model.positions)
    in_a, in_b = ({x.name: _in_model(x, speller) for x in side} for side in (a, b))
    partners = paired(*({x.name: x.aliases for x in side} for side in (a, b)))
    if model.is_graph:
        taken = set(partners.values())
        left = _by_layer(
            {n: model_name for n, model_name in in_a.items() if n not in partners}, model
        )
        right = _by_layer(
            {n: model_name for n, model_name in in_b.items() if n not in taken}, model
        )
        partners |= {name: right[position] for position, name in left.items() if position in right}
    others = {y.name: y for y in b}
    pairs, is_known = _in_execution_order(
        [(x, others[partners[x.name]]) for x in a if x.name in partners], b
    )
    result = [Pairing(x.name, y.name, in_a[x.name] or in_b[y.name], is_known) for x, y in pairs]
    unordered = [pair for pair in result if pair.in_model is None]
    if not model.is_graph or (unordered and is_known):
        return result
    ordered = [pair._replace(is_placed=True) for pair in result if pair.in_model is not None]
    return sorted(ordered, key=lambda pair: model.positions[str(pair.in_model)]) + unordered


def _in_model(tensor: Listed, speller: Speller) -> str | None:
    return speller.find(tensor.name, *tensor.aliases, _NUMBERED.sub("", tensor.name))


def _by_layer(in_model: dict[str, str | None], model: Model) -> dict[int, str]:
    """Of several names for one layer, the one that has its codes."""
    names = [
        (model_name in model.scales, name, model_name)
        for name, model_name in in_model.items()
        if model_name
    ]
    return {model.positions[model_name]: name for _, name, model_name in sorted(names)}


def _in_execution_order(
    pairs: list[tuple[Listed, Listed]], b: Sequence[Listed]
) -> tuple[list[tuple[Listed, Listed]], bool]:
    """A file's, unless its writer only sorted the names; or else that of the names' numbers."""
    positions = {y.name: position for position, y in enumerate(b)}
    for side, order in (1, sorted(pairs, key=lambda pair: positions[pair[1].name])), (0, pairs):
        tensors = [pair[side] for pair in order]
        if len({x.file for x in tensors}) == 1 and not _is_merely_sorted(tensors):
            return order, True
    for side in 1, 0:
        if _are_numbered([pair[side].name for pair in pairs]):
            return sorted(pairs, key=lambda pair: natural_key(pair[side].name)), True
    return sorted(pairs, key=lambda pair: natural_key(pair[0].name)), False


def _is_merely_sorted(tensors: list[Listed]) -> bool:
    """The safetensors library sorts the names of each dtype."""
    if all(x.name < y.name for x, y in itertools.pairwise(tensors)):
        return True
    runs = itertools.groupby(tensors, lambda tensor: tensor.dtype)
    groups = [(dtype, [tensor.name for tensor in run]) for dtype, run in runs]
    return len(dict(groups)) == len(groups) and all(names == sorted(names) for _, names in groups)


def _are_numbered(names: list[str]) -> bool:
    """Whether each has a first number of its own, after the same text: 03_conv, or layer3."""
    starts = [re.match(r"(\D*)(\d+)(.*)", name, re.S) for name in names]
    parts = [start.groups() for start in starts if start]
    prefixes, numbers, rests = ({part[i] for part in parts} for i in range(3))
    is_counted = prefixes == {""} or len(prefixes) == len(rests) == 1
    return len(names) < 2 or (is_counted and len({n.lstrip("0") for n in numbers}) == len(names))
