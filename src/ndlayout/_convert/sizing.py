"""A conversion with `size`: which schemes each weight may have, and the bytes that they take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from .. import _dtypes
from .._dtypes import DType
from .._files import gguf, safetensors
from .._files.errors import naming_tensor
from .._files.tensors import Contents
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


def allocated(
    contents: Contents,
    choices: Mapping[str, Choice],
    importance: Importance,
    size: int,
    dtypes: Callable[[str], DType],
    is_gguf: bool,
    steps: Steps,
) -> budget.Allocation:
    """For the `choices` that have a scheme. `dtypes` gives that of a float tensor, or of scales."""
    candidates = {}
    for name, (scheme, _, transposed) in choices.items():
        with naming_tensor(name):
            if scheme:
                tensor = as_stored(contents.tensors[name], transposed)
                shape = tensor.layout.shape
                schemes = _schemes(scheme, shape[-1], part_of(name, contents.tensors))
                candidates[name] = trials.Candidate(tensor, importance.of(name, shape), schemes)

    alignment = gguf.alignment_of(contents.metadata) if is_gguf else 1
    fixed = _LABEL_BYTES + (gguf if is_gguf else safetensors).header_bytes(contents)
    fixed += -fixed % alignment

    def taken(name: str, *parts: int) -> int:
        entry = 0 if is_gguf else _ENTRY_BYTES + 2 * len(name)
        return sum(nbytes + -nbytes % alignment + entry for nbytes in parts)

    def encoded_bytes(name: str, scheme: str) -> int:
        stored = (
            parse(scheme)[1].stored(candidates[name].tensor.layout.shape, dtypes(name)).values()
        )
        sizes = (
            math.prod(it.shape) * _dtypes.resolve(it.dtypes[0]).itemsize
            for it in stored
            if it.written
        )
        return taken(name, *sizes)

    for name, tensor in contents.tensors.items():
        if name not in candidates:
            is_kept = tensor.opaque or (tensor.encoded and name not in choices)
            plain = tensor if is_kept else replace(tensor, encoded=False, dtype=dtypes(name))
            fixed += taken(name, *[part.nbytes for part in plain.parts().values() or [plain]])
    is_ggml = any(it.schemes[0].startswith("gguf:") for it in candidates.values())
    sizes = {
        names: np.sum([[encoded_bytes(n, it) for it in candidates[n].schemes] for n in names], 0)
        for names in _alike(candidates)
    }
    if (least := fixed + sum(int(nbytes.min()) for nbytes in sizes.values())) > size:
        raise ValueError(
            f"size={size:,} cannot be met: the smallest is {counted(least, 'byte')}"
            f"{_NO_GRIDS if is_ggml else ''}"
        )

    with steps("Trying", sum(it.tensor.layout.size for it in candidates.values())) as advance:
        errors = trials.errors_of(candidates.items(), advance)

    def head_rows(name: str) -> int:
        rows, columns = candidates[name].tensor.layout.shape[-2:]
        return 0 if np.array_equal(candidates[name].importance, np.ones(columns)) else rows

    lost = budget.divergences(errors, contents.tensors, head_rows)
    items = [
        budget.Item(
            names, candidates[names[0]].schemes, nbytes, np.sum([lost[n] for n in names], 0)
        )
        for names, nbytes in sizes.items()
    ]
    return budget.allocated(items, fixed, size)


def _alike(candidates: Mapping[str, trials.Candidate]) -> list[tuple[str, ...]]:
    """The weights that compressed-tensors' loaders need in one scheme; otherwise each by itself."""
    if not any(it.schemes[0].startswith("compressed") for it in candidates.values()):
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
