"""The sibling layers that vLLM runs as one, which must therefore be stored alike."""

from collections.abc import Collection, Mapping

from .._files.decoded import Decoded
from .._files.errors import quoted
from ..weights._schemes import parse, storage_options

_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wgate"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
)
_GROUP_OF = {member: group for group in _GROUPS for member in group}


def fused_with(name: str, names: Collection[str]) -> list[str]:
    """In one order, and with `name` among them."""
    parent, dot, member = name.removesuffix(".weight").rpartition(".")
    siblings = (f"{parent}{dot}{other}.weight" for other in _GROUP_OF.get(member, ()))
    return [sibling for sibling in siblings if sibling in names] or [name]


def check_all_or_none(
    changed: Collection[str], encoded: Collection[str], names: Collection[str]
) -> None:
    for name in changed:
        for sibling in fused_with(name, names):
            if (name in encoded) != (sibling in encoded):
                raise ValueError(
                    f"vLLM runs {quoted(name)} and {quoted(sibling)} as one layer, so it loads "
                    "them only if both are encoded; choose both, or neither"
                )


def check_alike(weights: Mapping[str, Decoded]) -> None:
    """vLLM reads all parts of a layer by the scheme of the first."""
    for name, weight in weights.items():
        first = fused_with(name, weights)[0]
        if _storage(weights[first]) != _storage(weight):
            raise ValueError(
                f"vLLM runs {quoted(first)} and {quoted(name)} as one layer, so they cannot be "
                f"{weights[first].scheme} and {weight.scheme}; choose both, or neither"
            )


def _storage(weight: Decoded) -> object:
    codec = parse(weight.scheme)[1]
    return type(codec), storage_options(weight.scheme), "weight_zero_point" in weight.parts
