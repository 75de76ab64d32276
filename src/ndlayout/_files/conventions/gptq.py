"""GPTQ, AWQ and AutoRound, which all call their tensors qweight, qzeros and scales."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..._layout.errors import Shape
from ...weights._encoded import is_symmetric
from ...weights._schemes import parse
from ..configs import KEY, Configs, Settings, without_nulls
from ..decoded import Decoded
from ..errors import quoted
from ..tensors import Contents
from .checkpoint import Checkpoint, Claim, Layer, group_size, sizes_in
from .convention import (
    Architecture,
    Convention,
    Role,
    Writer,
    method_of,
    one_scheme,
    unless_replaced,
)

_FILES = "quantize_config.json", "quant_config.json", "quantization_config.json"
_KEYS = "qweight", "qzeros", "scales", "g_idx"
_WORDS = "int32", "uint32"
_VERSIONS = {"gptq": 1, "gptq_v2": 2}
FORMAT_KEYS = "format", "checkpoint_format", "version"
# What AutoRound's `packing_format` stands for: a version of GPTQ, or None for AWQ.
_PACKINGS = {
    **dict.fromkeys(["auto", "auto_round:auto_gptq", "auto_round:gptq", "auto_gptq", "gptq"], 1),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], 2),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq", "auto_awq", "awq"], None),
}
_KERNEL = re.compile(r":(exllamav2|tritonv2|cuda|gemm)$")  # which ended its first releases' names
# Settings for which a loader adds steps to the model. GPTQModel writes AWQ too.
_TRANSFORMS = "adapter", "rotation", "rotation_config", "spinquant_config"
_GROUPS = -1, 16, 32, 64, 128  # that every loader has kernels for
_ACTIVATION_SCALES = re.compile(r"\.(act|gelu_impl)\.scales$")
_BLOCKS = re.compile(r"(.*?)\.\d+\.(.*)")


def _announced(method: str, configs: Configs, _: Contents) -> Settings | None:
    """The tools' own files need not name their method."""
    beside = without_nulls(next(filter(None, map(configs.beside, _FILES)), {}))
    settings = {**beside, **configs.quantization}
    named = method_of(settings)
    if named is None and {"bits", "wbits", "w_bit"} & beside.keys():
        named = "awq" if {"zero_point", "w_bit"} & beside.keys() else "gptq"
    return settings if (named or "").removeprefix("intel/") == method else None


def _unsupported(setting: str, value: Any, supported: str) -> ValueError:
    return ValueError(
        f"{setting} {quoted(value)} is not supported, only {supported}; start from the float model"
    )


def _read_gptq(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    formats = {str(settings[key]).lower() for key in FORMAT_KEYS if key in settings}
    formats = {name for name in formats if not name[:1].isdecimal()}  # a tool's release
    formats |= {"marlin"} if settings.get("is_marlin_format") else set()
    if unknown := formats - _VERSIONS.keys():
        raise _unsupported("GPTQ's format", min(unknown), "gptq and gptq_v2")
    if len(formats) > 1:
        raise ValueError(
            "its config says both gptq and gptq_v2, whose zero points differ by one; say which "
            "with convention=gptq or convention=gptq_v2"
        )
    if settings.get("pack_dtype", "int32") != "int32":
        raise _unsupported("GPTQ's pack_dtype", settings["pack_dtype"], "int32")
    _check_unrotated(settings)
    _claim_gptq(checkpoint, _VERSIONS[min(formats, default="gptq")], (2, 3, 4, 8))


def _read_awq(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    version = str(settings.get("version", settings.get("format", "gemm"))).lower()
    if version != "gemm" or settings.get("backend") == "llm-awq":
        raise _unsupported(
            "AWQ's version", settings.get("backend") if version == "gemm" else version, "gemm"
        )
    _check_unrotated(settings)
    _claim_awq(checkpoint)


def _read_auto_round(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    packing = _KERNEL.sub("", str(settings.get("packing_format", settings.get("backend", "auto"))))
    if packing not in _PACKINGS:
        raise _unsupported("AutoRound's packing_format", packing, ", ".join(_PACKINGS))
    if settings.get("data_type", "int") != "int":
        raise _unsupported("AutoRound's data_type", settings["data_type"], "int")
    _check_unrotated(settings)
    if version := _PACKINGS[packing]:
        _claim_gptq(checkpoint, version, tuple(range(2, 9)))
    else:
        _claim_awq(checkpoint)


def read_unannounced(checkpoint: Checkpoint) -> None:
    """Shapes tell AWQ from GPTQ, but not one version of GPTQ from the other."""

    def read(layer: Layer) -> Claim:
        if layer.shape("qweight")[1] != layer.shape("scales")[1]:
            return _awq(checkpoint, set(), layer)
        raise ValueError(
            "no config says which version of GPTQ this is, and their zero points differ by one; "
            "put its config.json beside it, or pass convention=gptq or convention=gptq_v2"
        )

    checkpoint.each("qweight", _WORDS, read)
    _fold_activation_scales(checkpoint)


def _check_unrotated(settings: Settings) -> None:
    for key in filter(settings.get, _TRANSFORMS):
        raise ValueError(
            f"its {key} changes the layers in a way that ndlayout cannot undo; start from the "
            "float model"
        )


def _claim_gptq(checkpoint: Checkpoint, version: int, widths: tuple[int, ...]) -> None:
    settings = checkpoint.settings
    sizes = sizes_in(_group_sizes(settings))
    # AutoRound clamps where GPTQModel subtracts from whole words.
    by_words = "auto-round" not in f"{method_of(settings)} {settings.get('provider')}"

    def read(layer: Layer) -> Claim:
        (words, rows), (groups, _) = layer.shape("qweight")[:2], layer.shape("scales")[:2]
        bits = 32 * layer.shape("qzeros")[1] // rows
        if bits not in widths:  # GPTQModel's other widths lie in planes
            raise _unsupported("GPTQ's width", bits, f"{', '.join(map(str, widths))} bits")
        if settings.get("desc_act") and not settings.get("static_groups") and groups > 1:
            layer.require("g_idx")
        columns = 32 * words // bits
        scheme = f"gptq:bits={bits},group={group_size(columns, groups, sizes)},version={version}"
        codec: Any = parse(scheme)[1]
        if by_words and layer.dtype("qzeros") in _WORDS and codec.borrows(layer.values("qzeros")):
            scheme += ",borrow=1"
        return Claim(scheme, (rows, columns), _KEYS, checkpoint.is_conv1d(layer.weight))

    checkpoint.each("qweight", _WORDS, read)


def _claim_awq(checkpoint: Checkpoint) -> None:
    sizes = sizes_in(_group_sizes(checkpoint.settings))
    checkpoint.each("qweight", _WORDS, partial(_awq, checkpoint, sizes))
    _fold_activation_scales(checkpoint)


def _awq(checkpoint: Checkpoint, sizes: set[int], layer: Layer) -> Claim:
    layer.require("qzeros")
    (columns, words), (groups, rows) = layer.shape("qweight")[:2], layer.shape("scales")[:2]
    scheme = f"awq:bits={32 * words // rows},group={group_size(columns, groups, sizes)}"
    return Claim(scheme, (rows, columns), _KEYS[:3], checkpoint.is_conv1d(layer.weight))


def _group_sizes(config: Any) -> Iterator[Any]:
    """A layer may have a size of its own, so any that the config names and that fits will do."""
    for key, value in config.items() if isinstance(config, Mapping) else ():
        yield from [value] if key in ("group_size", "q_group_size") else _group_sizes(value)


def _fold_activation_scales(checkpoint: Checkpoint) -> None:
    """AWQ divides an activation's result by these, before the layer that takes so many inputs."""
    takers = defaultdict(list)  # by parent and number of inputs
    for weight, tensor in checkpoint.weights.items():
        if tensor.weight:
            takers[weight.rsplit(".", 2)[0], tensor.weight.shape[-1]].append(weight)
    for name in list(filter(_ACTIVATION_SCALES.search, checkpoint.free)):
        layers = takers[name.rsplit(".", 2)[0], checkpoint.free[name].layout.size]
        if len(layers) == 1:
            checkpoint.fold(layers[0], name, divides=True)
        elif (np.asarray(checkpoint.free[name].fetch()) == 1).all():
            checkpoint.extras[name] = None
        else:
            raise ValueError(
                f"tensor {quoted(name)} scales an activation, but {len(layers)} quantised layers "
                "beside it take as many inputs; start from the float model"
            )


# Writing


def _objection(role: Role, shape: Shape, scheme: str) -> str:
    codec: Any = parse(scheme)[1]
    is_gptq = scheme.startswith("gptq")
    if reason := unless_replaced(role, "linear", "conv1d" if is_gptq else "linear"):
        return reason
    # GPTQ's layers have a stand-in for their weight.
    if role.initialised == "by parent" or (is_gptq and role.initialised == "if present"):
        return "transformers reads its .weight while loading, which this scheme does not have"
    if is_gptq and not role.is_in_block:
        return "GPTQ's loader only looks in the numbered blocks"
    if shape[1] % max(codec.group, 1):
        return f"loaders need whole groups of {codec.group}, but it has {shape[1]} columns"
    return ""


def _codec(weights: Mapping[str, Decoded], tool: str, widths: tuple[int, ...]) -> Any:
    def sizes(scheme: str) -> object:
        codec: Any = parse(scheme)[1]
        return codec.bits, codec.group, getattr(codec, "version", 0)

    codec: Any = parse(one_scheme(weights, tool, sizes))[1]
    if codec.bits not in widths or codec.group not in _GROUPS:
        raise ValueError(
            f"{tool}'s loaders take bits={' or '.join(map(str, widths))} and group="
            f"{' or '.join(map(str, _GROUPS))}, not {codec.bits} and {codec.group}; choose those, "
            "or compressed-tensors"
        )
    return codec


def _describe_gptq(weights: Mapping[str, Decoded], architecture: Architecture) -> Settings:
    codec = _codec(weights, "GPTQ", (2, 3, 4, 8))
    symmetric = all(is_symmetric(weight.borrowed()) for weight in weights.values())
    if not architecture.takes_tokens:
        raise ValueError("transformers loads GPTQ only for models of text; choose another scheme")
    if codec.version == 1 and not symmetric:
        raise ValueError(
            "vLLM and GPTQModel refuse version 1 of GPTQ unless it is symmetric; choose version=2, "
            "or sym=1"
        )
    orders = (np.asarray(w.parts["g_idx"].whole()) for w in weights.values() if "g_idx" in w.parts)
    shuffled = any((np.diff(order) < 0).any() for order in orders)
    format = next(name for name, version in _VERSIONS.items() if version == codec.version)
    settings = {"quant_method": "gptq", "bits": codec.bits, "group_size": codec.group}
    settings |= {"sym": symmetric, "desc_act": shuffled, "format": format}
    return {KEY: settings | {"checkpoint_format": format} | _gptq_layers(weights, architecture)}


def _gptq_layers(weights: Mapping[str, Decoded], architecture: Architecture) -> dict[str, Any]:
    """Its loader has no list of exceptions: it takes one prefix of names, and their endings."""
    modules = [architecture.roles[name].module for name in weights]
    if not all(matches := list(map(_BLOCKS.fullmatch, modules))):
        return {}
    stacks = Counter(match[1] for match in matches if match)
    prefix = ".".join(
        part for part, *others in zip(*(s.split(".") for s in stacks)) if {part}.issuperset(others)
    )
    if not all(stack.startswith(prefix) for stack in stacks):
        prefix = ""
    endings = tuple(sorted({match[2] for match in matches if match}))
    if not prefix:
        raise ValueError(
            f"GPTQ's loader takes one list of blocks, and the model has {' and '.join(stacks)}; "
            f"choose one with only='{min(stacks)}.*', or another scheme"
        )
    # vLLM ignores the prefix, and looks for an ending anywhere in a name, a vision tower's too.
    if any(map(re.compile("|".join(map(re.escape, endings))).search, architecture.floats(weights))):
        endings = tuple(module for name in weights for module in architecture.spellings(name))
    settings: dict[str, Any] = {"block_name_to_quantize": prefix}
    if any(role.kind == "expert" and n not in weights for n, role in architecture.roles.items()):
        settings["dynamic"] = {r"-:.*\.experts(\..*)?$": {}}  # or vLLM takes them to be packed
    return settings | {"modules_in_block_to_quantize": [list(endings)]}


def _describe_awq(weights: Mapping[str, Decoded], architecture: Architecture) -> Settings:
    codec = _codec(weights, "AWQ", (4,))
    experts = {
        name.partition(".experts.")[0] + ".experts"
        for name, role in architecture.roles.items()
        if role.kind == "expert" and name not in weights
    }
    settings = {"quant_method": "awq", "bits": 4, "group_size": codec.group, "zero_point": True}
    skipped = [*architecture.skip_list(weights), *sorted(experts)]
    return {KEY: settings | {"version": "gemm", "modules_to_not_convert": skipped}}


GPTQ: Convention = Convention(
    "gptq",
    partial(_announced, "gptq"),
    _read_gptq,
    _FILES,
    Writer(["gptq"], _objection, _describe_gptq),
)
AWQ: Convention = Convention(
    "awq", partial(_announced, "awq"), _read_awq, _FILES, Writer(["awq"], _objection, _describe_awq)
)
AUTO_ROUND: Convention = Convention(
    "auto-round", partial(_announced, "auto-round"), _read_auto_round, _FILES
)
