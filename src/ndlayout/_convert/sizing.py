"""A conversion with `size`: which schemes each weight may have, and the bytes that they take."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import _dtypes
from .._dtypes import DType
from .._files import gguf, safetensors
from .._files.errors import naming_tensor, quoted
from .._files.tensors import Contents
from .._layout.errors import Shape
from .._text import counted
from ..weights._ggml import BLOCKS
from ..weights._schemes import parse, split
from . import budget, trials
from .choosing import Choice
from .encoding import as_stored
from .fusing import fused_with
from .importance import Importance
from .options import Steps
from .parts import EXPERT, Part, part_of

# What every llama.cpp runs, and what no other type beats in both size and error.
_OF_SUPERBLOCKS: tuple[str, ...] = "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"
_OF_BLOCKS = "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"
WIDTHS = {"compressed-tensors": (4, 8), "mlx": (2, 3, 4, 5, 6, 8)}  # that their loaders run
_ENTRY_BYTES = 256  # at most, for a tensor in a .safetensors header, but for its name
_LABEL_BYTES = 512  # of the metadata that encoding adds
_NO_GRIDS = ". Less would need the types from IQ1 to IQ3, which only llama-quantize encodes"


class Limit(NamedTuple):
    nbytes: int
    is_gguf: bool
    lossy: bool  # whether a quantised weight may be quantised again


def allocated(
    contents: Contents,
    choices: Mapping[str, Choice],
    importance: Importance,
    limit: Limit,
    dtypes: Callable[[str], DType],
    steps: Steps,
) -> budget.Allocation:
    """For the `choices` that have a scheme. `dtypes` gives that of a float tensor, or of scales."""
    alignment = gguf.alignment_of(contents.metadata) if limit.is_gguf else 1

    def file_bytes(name: str, parts: Iterable[int]) -> int:
        entry = 0 if limit.is_gguf else _ENTRY_BYTES + 2 * len(name)
        return sum(nbytes + -nbytes % alignment + entry for nbytes in parts)

    # For each weight, the bytes of each scheme. A GGUF weight may keep its own, and never grows.
    sizes, candidates, plain = dict[str, dict[str, int]](), {}, {}
    for name, tensor in contents.tensors.items():
        if name not in choices or not (scheme := choices[name].scheme):
            is_kept = tensor.opaque or (tensor.encoded and name not in choices)
            tensor = tensor if is_kept else replace(tensor, encoded=False, dtype=dtypes(name))
            plain[name] = file_bytes(
                name, [part.nbytes for part in tensor.parts().values() or [tensor]]
            )
            continue
        with naming_tensor(name):
            values = as_stored(tensor, choices[name].transposed)
            shape = values.layout.shape
            schemes = _schemes(scheme, shape[-1], part_of(name, contents.tensors))
            sizes[name] = {s: file_bytes(name, _parts(s, shape, dtypes(name))) for s in schemes}
            if tensor.weight and tensor.weight.scheme.startswith("gguf:"):
                most = file_bytes(name, [tensor.nbytes])
                schemes = tuple([s for s in schemes if limit.lossy and sizes[name][s] < most])
                sizes[name] = {s: sizes[name][s] for s in schemes} | {tensor.weight.scheme: most}
            if schemes:
                candidates[name] = trials.Candidate(values, importance.of(name, shape), schemes)

    header = _LABEL_BYTES + (gguf if limit.is_gguf else safetensors).header_bytes(contents)
    fixed = header + -header % alignment + sum(plain.values())
    groups = {names: np.sum([[*sizes[n].values()] for n in names], 0) for names in _alike(sizes)}
    if (least := fixed + sum(int(nbytes.min()) for nbytes in groups.values())) > limit.nbytes:
        if limit.nbytes < _LABEL_BYTES:
            hint = f". A plain number counts bytes; add a unit, as in {limit.nbytes}MB"
        elif sum(plain.values()) > least // 4:
            name = max(plain, key=plain.__getitem__)
            why = choices[name].note if name in choices else "it is not chosen"
            total = sum(plain.values())
            hint = f". Of those, {total:,} are not encoded, such as {quoted(name)}: {why}"
        elif len(candidates) < len(sizes) and not limit.lossy:
            hint = ". For less, quantise its weights again with lossy=True"
        else:
            hint = _NO_GRIDS if limit.is_gguf else ""
        raise ValueError(
            f"size={limit.nbytes:,} cannot be met: the smallest is {counted(least, 'byte')}{hint}"
        )

    with steps("Trying", sum(c.tensor.layout.size for c in candidates.values())) as advance:
        errors = trials.errors_of(candidates.items(), advance)

    def head_rows(name: str) -> int:
        rows, columns = candidates[name].tensor.layout.shape[-2:]
        return 0 if np.array_equal(candidates[name].importance, np.ones(columns)) else rows

    lost = budget.divergences(errors, contents.tensors, head_rows)
    items = []
    for names, nbytes in groups.items():
        tried = np.sum([lost.get(name, ()) for name in names], 0)
        with_current = np.pad(tried, (0, len(nbytes) - len(tried)))
        items.append(budget.Item(names, [*sizes[names[0]]], nbytes, with_current))
    return budget.allocated(items, fixed, limit.nbytes)


def _parts(scheme: str, shape: Shape, dtype: DType) -> list[int]:
    """The bytes of each of its tensors."""
    parts = (part for part in parse(scheme)[1].stored(shape, dtype).values() if part.written)
    return [math.prod(part.shape) * _dtypes.resolve(part.dtypes[0]).itemsize for part in parts]


def _alike(candidates: Mapping[str, Iterable[str]]) -> list[tuple[str, ...]]:
    """The weights that compressed-tensors' loaders need in one scheme; otherwise each by itself."""
    if not any(min(schemes).startswith("compressed") for schemes in candidates.values()):
        return [(name,) for name in candidates]
    experts = tuple(filter(EXPERT.search, candidates))
    others = (tuple(fused_with(name, candidates)) for name in candidates if not EXPERT.search(name))
    return [*dict.fromkeys(others), *([experts] if experts else [])]


def _schemes(scheme: str, columns: int, part: Part) -> tuple[str, ...]:
    if (family := split(scheme)[0]) in WIDTHS:
        if (group := vars(parse(scheme)[1])["group"]) < 1 or group.bit_count() > 1:
            raise ValueError(f"size= needs a power of two for group=, not {group}")
        return tuple([parse(f"{scheme},bits={bits}")[0] for bits in WIDTHS[family]])
    types = _OF_BLOCKS if columns % BLOCKS[_OF_SUPERBLOCKS[0]].size else _OF_SUPERBLOCKS
    if part is Part.HEAD:  # whose inputs have outliers, which short blocks confine
        types += _OF_BLOCKS
    return tuple([f"gguf:{type}" for type in dict.fromkeys(types)])
