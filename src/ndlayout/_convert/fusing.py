"""The sibling layers that vLLM runs as one, which must therefore be stored alike."""

from collections.abc import Collection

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
