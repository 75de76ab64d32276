"""Llama 4's experts, which quantisers store one by one, and its float model as two stacks."""

import re
from dataclasses import replace

from .._files.configs import Settings, model_types
from .._files.derived import Derived, Stacked
from .._files.errors import quoted
from .._files.tensors import Contents, Tensor
from .._layout import Layout

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(?:gate|up|down)_proj\.weight")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def with_stacked_experts(contents: Contents, config: Settings) -> Contents:
    """transformers merges other models' experts as it loads them, but not these."""
    is_llama4 = any(kind in ("llama4", "llama4_text") for kind in model_types(config))
    if not is_llama4 or any(
        t.encoded and _EXPERT.fullmatch(n) for n, t in contents.tensors.items()
    ):
        return contents
    counts: dict[str, int] = {}
    for match in filter(None, map(_EXPERT.fullmatch, contents.tensors)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    tensors = dict(contents.tensors)
    shards = dict(contents.sharding.shards) if contents.sharding else {}
    for parent, count in counts.items():
        for stack, layers in _STACKS.items():
            first = f"{parent}.0.{layers[0]}.weight"
            tensors[f"{parent}.{stack}"] = _stack(tensors, parent, count, layers)
            if first in shards:
                shards[f"{parent}.{stack}"] = shards[first]
    sharding = contents.sharding and contents.sharding._replace(shards=shards)
    return replace(contents, tensors=tensors, sharding=sharding)


def _stack(tensors: dict[str, Tensor], parent: str, count: int, layers: tuple[str, ...]) -> Tensor:
    """Takes its matrices out of `tensors`."""
    matrices: list[Tensor] = []
    for name in (f"{parent}.{n}.{layer}.weight" for n in range(count) for layer in layers):
        if name not in tensors:
            raise ValueError(f"tensor {quoted(name)} is missing; add the shard that has it")
        matrices.append(tensors.pop(name))
        if (shape := matrices[-1].layout.shape) != matrices[0].layout.shape or len(shape) != 2:
            raise ValueError(
                f"tensor {quoted(name)} has shape {shape}, unlike its stack; download it again"
            )
    source = Derived(Stacked([matrix.source for matrix in matrices], len(layers)), transposed=True)
    return Tensor(source, Layout("C", source.layout.shape), matrices[0].dtype)
