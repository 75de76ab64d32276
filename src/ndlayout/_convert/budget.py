"""Chooses each weight's scheme for the least error within a number of bytes.

The error estimates a model's KL divergence. In a block, that follows a weight's relative error,
whatever its size, so small weights are cheap to protect. In the output layer, it is half the mean
square error of a logit.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._dtypes import NDArray
from .parts import EXPERT, Part, part_of
from .trials import Errors

# The divergence that a relative squared error of 1 would cause. These were rounded from Fisher
# information measured on SmolLM2 and GPT-2.
_OF_ALL_BLOCKS = 20.0
_OF_EMBEDDING = 1.0
_OF_HEAD = 20.0  # if the scale of its inputs is not known
_SHARES = {Part.JOINED: 4, Part.VALUES: 2, Part.KEYS: 2, Part.DOWN: 1.5}
_SHARES |= {Part.QUERIES: 0.7, Part.ATTENDED: 0.5}
_AT_THE_ENDS = 4  # times as much in the first and in the last block
_NEIGHBOURS = 3  # blocks on either side


class Item(NamedTuple):
    """Weights that get one scheme. With each scheme, they have so many bytes and that error."""

    names: Sequence[str]
    schemes: Sequence[str]
    nbytes: NDArray
    errors: NDArray


class Allocation(NamedTuple):
    schemes: dict[str, str]
    point: tuple[int, float]  # its bytes and its error
    curve: list[tuple[int, float]]  # the same for other budgets


def divergences(
    errors: Mapping[str, Errors], names: Container[str], head_rows: Callable[[str], int]
) -> dict[str, NDArray]:
    """`names` are all the model's. `head_rows` is 0 where the importance has no true scale."""
    parts, series, shares = {name: part_of(name, names) for name in errors}, _series(errors), {}
    experts = Counter(EXPERT.sub("", name) for name in errors)
    for name, part in parts.items():
        blocks, position = series[name]
        is_end = len(blocks) > 2 and position in (0, len(blocks) - 1)
        is_in_block = part not in (Part.HEAD, Part.EMBEDDING)
        share = _SHARES.get(part, 1) * (_AT_THE_ENDS if is_end else 1)
        shares[name] = share / experts[EXPERT.sub("", name)] if is_in_block else 0
    estimates, whole = {}, sum(shares.values())
    for name, (energy, by_scheme) in errors.items():
        # A weight with massive outputs errs in proportion, but the layers after it see only that.
        blocks, position = series[name]
        near = blocks[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS + 1]
        usual = min(energy, float(np.median([errors[other].energy for other in near])) or math.inf)
        relative = by_scheme / (usual or 1)
        if parts[name] is Part.HEAD:
            rows = head_rows(name)
            estimates[name] = by_scheme / (2 * rows) if rows else _OF_HEAD * relative
            estimates[name] += 0 if re.search(Part.HEAD.value, name) else _OF_EMBEDDING * relative
        elif parts[name] is Part.EMBEDDING:
            estimates[name] = _OF_EMBEDDING * relative
        else:
            estimates[name] = _OF_ALL_BLOCKS * shares[name] / whole * relative
    return estimates


def allocated(items: Sequence[Item], fixed: int, size: int) -> Allocation:
    """`fixed` bytes are taken anyway, and the smallest schemes fit beside them."""
    curve = [(fixed + nbytes, error) for nbytes, error in _upgraded(items, math.inf)[1]]
    chosen, path = _upgraded(items, size - fixed)
    nbytes, error = path[-1]
    schemes = {name: item.schemes[n] for item, n in zip(items, chosen) for name in item.names}
    return Allocation(schemes, (fixed + nbytes, error), curve)


def summary(schemes: Mapping[str, str]) -> list[str]:
    """A line for the weights that differ only in their block."""
    kinds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, scheme in schemes.items():
        kind, block = _kind_of(EXPERT.sub(".*", name))
        kinds[kind][scheme] += [] if block is None else [block]
    return [
        f"{kind}: "
        + "; ".join(
            f"{scheme}{_ranges(blocks) if len(by_scheme) > 1 else ''}"
            for scheme, blocks in by_scheme.items()
        )
        for kind, by_scheme in kinds.items()
    ]


def _upgraded(items: Sequence[Item], room: float) -> tuple[list[int], list[tuple[int, float]]]:
    """From the smallest schemes on, it takes the step that gains most for each byte, and fits."""
    width, each = max(len(item.schemes) for item in items), np.arange(len(items))
    nbytes, errors = (
        np.array([np.pad(values, (0, width - len(values)), "edge") for values in side], float)
        for side in zip(*[(item.nbytes, item.errors) for item in items])
    )
    chosen, path = np.lexsort((errors, nbytes))[:, 0], []
    while True:
        costs, gains = nbytes - nbytes[each, chosen, None], errors[each, chosen, None] - errors
        path.append((total := int(nbytes[each, chosen].sum()), float(errors[each, chosen].sum())))
        worth = np.where((gains > 0) & (total + costs <= room), gains / np.maximum(costs, 1), 0)
        if not worth.any():
            return chosen.tolist(), path
        item, scheme = np.unravel_index(worth.argmax(), worth.shape)
        chosen[item] = scheme


def _kind_of(name: str) -> tuple[str, int | None]:
    block = re.search(r"(?<=\.)\d+(?=\.)", name)
    if not block:
        return name, None
    return f"{name[: block.start()]}*{name[block.end() :]}", int(block[0])


def _series(names: Mapping[str, object]) -> dict[str, tuple[list[str], int]]:
    """For each, its like in all blocks, and its position among those."""
    kinds = defaultdict(list)
    for name in sorted(names, key=_kind_of):
        kinds[_kind_of(name)[0]].append(name)
    return {name: (like, n) for like in kinds.values() for n, name in enumerate(like)}


def _ranges(numbers: Sequence[int]) -> str:
    runs = np.split(ordered := np.unique(numbers), np.flatnonzero(np.diff(ordered) > 1) + 1)
    return " in " + ", ".join(
        f"{run[0]}-{run[-1]}" if run[1:].size else str(run[0]) for run in runs
    )
