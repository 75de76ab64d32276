"""Which tensors are linear layers: as the model itself says, or else as far as that is certain."""

import importlib.util
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from .._files.configs import Settings, model_types, unquantised
from .._files.conventions.checkpoint import is_conv1d
from .._files.conventions.convention import Architecture, Kind, Role
from .._files.tensors import Tensor
from . import probe

_PROJECTION = re.compile(r"(^|\.)(q|k|v|o|qkv|gate|up|down|gate_up)_proj\.weight$")
_IN_BLOCK = re.compile(r"\.\d+\.")
_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")
_EMBEDDING = re.compile(r"(embed_tokens|embeddings?|wte|wpe)\.weight$")
TENSORS_ALONE = "write the tensors alone, to a file, with extract=True"
UNSURE = "only the model says whether it is a linear layer; choose it with --only"


def probed(config: Settings, tensors: Mapping[str, Tensor]) -> Architecture | None:
    """None without transformers, or for a model that it does not have."""
    names = config.get("architectures")
    if not (
        isinstance(names, list)
        and names
        and all(map(importlib.util.find_spec, ("torch", "transformers")))
    ):
        return None
    question = unquantised(config), list(tensors)
    try:
        # Importing PyTorch would more than double the memory that a conversion takes.
        answer = probe.probe(*question) if "transformers" in sys.modules else _in_a_child(question)
    except Exception as error:  # a config may break the model's constructor in any way
        raise ValueError(
            f"transformers cannot build {names[0]} from config.json: {' '.join(str(error).split())}"
            f". Mend that, or {TENSORS_ALONE}"
        ) from None
    if answer is None:
        return None
    roles = {name: Role(*role) for name, role in answer["roles"].items()}
    return Architecture(**answer | {"roles": roles})


def _in_a_child(question: object) -> Any:
    command = [sys.executable, "-P", probe.__file__]
    child = subprocess.run(command, input=json.dumps(question).encode(), capture_output=True)
    if child.returncode:
        raise RuntimeError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return json.loads(child.stdout)


def assumed(config: Settings, tensors: Mapping[str, Tensor], named: set[str]) -> Architecture:
    """The user's word makes a linear layer of each of `named`."""
    # With no class and no numbered blocks, these are just matrices, and no model's layers.
    is_flat = "architectures" not in config and not any(map(_IN_BLOCK.search, tensors))
    roles = {}
    for name, tensor in tensors.items():
        kind = _kind(name, tensors, config, name in named or tensor.encoded, is_flat)
        is_matrix = tensor.layout.ndim == 2 and kind == "other"
        roles[name] = Role(
            kind,
            name.removesuffix(".weight"),
            UNSURE if is_matrix else "",
            "",
            is_flat or bool(_IN_BLOCK.search(name)),
        )
    matrices = (n for n, t in tensors.items() if t.layout.ndim == 2 and n.endswith(".weight"))
    modules = {roles[name].module for name in matrices if roles[name].kind != "expert"}
    return Architecture(roles, sorted({"lm_head", *modules}))


def check_is_certain(config: Settings) -> None:
    """A config must name every layer that stays float, and a tied one is not in the checkpoint."""
    names = config.get("architectures")
    if isinstance(names, list) and names and not str(names[0]).endswith("ForCausalLM"):
        raise ValueError(
            f"only the model says which of its layers loaders need as floats, and {names[0]} "
            "cannot be built here; install ndlayout's `transformers` extra, or a transformers that "
            "has it, or choose the layers with only="
        )


def _kind(
    name: str, tensors: Mapping[str, Tensor], config: Settings, is_named: bool, is_flat: bool
) -> Kind:
    shape, bias = tensors[name].layout.shape, tensors.get(f"{name.removesuffix('weight')}bias")
    if (config or not is_named) and _EMBEDDING.search(name):
        return "embedding"
    if config and _EXPERT.search(name):
        return "expert"
    if (config or not is_named) and name.endswith("lm_head.weight"):
        return "head"
    if is_conv1d(name, model_types(config)):
        return "conv1d"
    has_linear_bias = (
        len(shape) == 2 and shape[0] != shape[1] and bias and bias.layout.shape == shape[:1]
    )
    is_linear = is_named or is_flat or _PROJECTION.search(name) or (has_linear_bias and not config)
    return "linear" if is_linear else "other"
