"""Quantised checkpoints: which sibling tensors are one weight, and what config.json says of it."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .._layout.errors import Shape
from ..weights import _bnb, _floats
from ..weights._schemes import parse
from .decoded import Decoded
from .errors import naming_file, naming_tensor, quoted
from .folder import config_of
from .reader import Reader
from .safetensors import json_object
from .tensors import Contents, Tensor

KEY = "quantization_config"

_Parts: TypeAlias = Mapping[str, Tensor]
_Config: TypeAlias = Mapping[str, Any]
_Reading: TypeAlias = tuple[str, Shape]  # a scheme and a shape


def recognised(contents: Contents, path: Path) -> Contents:
    """With each set of siblings as one encoded tensor, in the place of the first."""
    found = siblings(contents.tensors)
    owners = {name: weight for weight, (_, names) in found.items() for name in names.values()}
    bare = [n for n, t in contents.tensors.items() if n not in owners and _holds_codes(n, t)]
    config = quantization_of(path) if found or bare else {}
    if config and bare:
        with naming_file(path), naming_tensor(bare[0]):
            raise _unreadable(contents.tensors[bare[0]], config)
    tensors = {}
    for name, tensor in contents.tensors.items():
        if (weight := owners.get(name)) is None:
            tensors[name] = tensor
        elif weight not in tensors:
            read, names = found[weight]
            parts = {key: contents.tensors[own] for key, own in names.items()}
            with naming_file(path), naming_tensor(weight):
                scheme, shape = read(_Needed(parts), config)
                sources: Any = {key: part.source for key, part in parts.items()}
                tensors[weight] = Tensor.of_weight(Decoded(parse(scheme)[0], shape, sources, names))
    if sharding := contents.sharding:
        shards = {owners.get(name, name): shard for name, shard in sharding.shards.items()}
        sharding = sharding._replace(shards=shards)
    return replace(contents, tensors=tensors, sharding=sharding)


def siblings(
    tensors: _Parts,
) -> dict[str, tuple[Callable[[_Parts, _Config], _Reading], dict[str, str]]]:
    """By the weight's name: how to read it, and the names of its parts."""
    found: dict[str, Any] = {}
    for name, tensor in tensors.items():
        for ending, dtypes, read, others in _KINDS:
            if (
                f".{name}".endswith(ending)
                and tensor.dtype.name.startswith(dtypes)
                and not tensor.encoded
            ):
                key = ending[1:]
                stem = name.removesuffix(key)
                names = {key: name} | {
                    k: stem + own for k, own in others.items() if stem + own in tensors
                }
                if len(names) > 1 or key in ("qweight", "weight_packed"):
                    found[stem[:-1] if key == "blocks" else f"{stem}weight"] = read, names
                    break
    return found


def _holds_codes(name: str, tensor: Tensor) -> bool:
    """Whether, in a quantised checkpoint, it means nothing without a scale."""
    narrow = tensor.dtype.name.startswith(("int8", "float8")) and tensor.layout.ndim == 2
    return narrow and name.endswith((".weight", "weight_qdata"))


def _unreadable(codes: Tensor, config: _Config) -> ValueError:
    method = config.get("quant_method")
    if codes.dtype != np.int8 and method != "torchao":
        return _missing("weight_scale")
    return ValueError(
        f"{codes.dtype} weights of {quoted(method)} are not supported; start from the float "
        "model, or apply one tensor's scale with --only and --scale"
    )


def quantization_of(path: Path) -> _Config:
    """What the config.json beside a checkpoint says, or the older files of GPTQ and AWQ."""
    config = read_config(config_of(path))
    nested = config.get("text_config") if isinstance(config.get("text_config"), dict) else {}
    found = config.get(KEY) or (nested or {}).get(KEY)
    found = found or read_config(path.with_name("quantize_config.json"))
    return found if isinstance(found, dict) else {}


def read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with naming_file(path), closing(Reader(path, mapped=False)) as reader:
        return json_object(reader.file.read(reader.size), "it")


class _Needed(dict[str, Tensor]):
    def __missing__(self, key: str) -> Tensor:
        raise _missing(key)


def _missing(key: str) -> ValueError:
    return ValueError(f"it needs the sibling {key!r}, which is missing; add its file or shard")


def _need(parts: _Parts, *keys: str) -> None:
    """Parts that a scheme can do without, but whose absence here would change the values."""
    for key in keys:
        if key not in parts:
            raise _missing(key)


def _matrix(parts: _Parts, key: str) -> Shape:
    if len(shape := parts[key].layout.shape) != 2 or 0 in shape:
        raise ValueError(f"its {key!r} must be a matrix, but has shape {shape}; download it again")
    return shape


def _group(columns: int, groups: int, said: Any) -> int:
    """What the config says, if that fits; else the power of two or the divisor that does."""
    if groups == 1 and said == -1:
        return -1
    for size in said, columns // groups, 1 << (-(-columns // groups) - 1).bit_length():
        if type(size) is int and size > 0 and -(-columns // size) == groups:
            return size
    raise ValueError(f"{groups} groups do not fit {columns} columns; put its config.json beside it")


def _gptq_or_awq(parts: _Parts, config: _Config) -> _Reading:
    words, (groups, rows) = _matrix(parts, "qweight"), _matrix(parts, "scales")
    bits = config.get("bits")
    bits = bits if type(bits) is int else 32 * _matrix(parts, "qzeros")[1] // rows
    if config.get("quant_method", "gptq" if words[1] == rows else "awq") == "awq":
        if (version := str(config.get("version", "gemm")).lower()) != "gemm":
            raise ValueError(
                f"AWQ's version {version[:20]!r} is not supported; use a GEMM checkpoint"
            )
        return f"awq:bits={bits},group={_group(words[0], groups, config.get('group_size'))}", (
            rows,
            words[0],
        )
    if (format := config.get("checkpoint_format", "gptq")) not in ("gptq", "gptq_v2"):
        raise ValueError(
            f"GPTQ's format {str(format)[:20]!r} is not supported; use gptq or gptq_v2"
        )
    if bits not in (2, 4, 8):
        raise ValueError(f"GPTQ with {str(bits)[:20]} bits is not supported; only 2, 4 and 8 are")
    if config.get("desc_act") and not config.get("static_groups") and groups > 1:
        _need(parts, "g_idx")
    columns = words[0] * 32 // bits
    group = _group(columns, groups, config.get("group_size"))
    return f"gptq:bits={bits},group={group},version={1 + (format != 'gptq')}", (rows, columns)


def _packed(parts: _Parts, config: _Config) -> _Reading:
    if parts["weight_packed"].dtype == np.uint8:
        return _e2m1(parts, config)
    extents = np.asarray(parts["weight_shape"].fetch())
    if extents.shape != (2,) or extents.dtype.kind != "i" or extents.min() < 1:
        raise ValueError("its 'weight_shape' must be two positive integers; download it again")
    rows, columns = extents.tolist()
    said, words = _common(config), _matrix(parts, "weight_packed")[1]
    if said.get("symmetric") is False:
        _need(parts, "weight_zero_point")
    if said.get("actorder") in ("group", "dynamic", True):
        _need(parts, "weight_g_idx")
    widths = [bits for bits in (8, 4, 2, 1, 3, 5, 6, 7) if -(-columns * bits // 32) == words]
    bits = min(widths, key=lambda bits: bits != said.get("num_bits"), default=4)
    group = _group(columns, _matrix(parts, "weight_scale")[1], said.get("group_size") or -1)
    return f"compressed-tensors:bits={bits},group={group}", (rows, columns)


def _e2m1(parts: _Parts, config: _Config) -> _Reading:
    key = next(iter(parts))
    *outer, last = parts[key].layout.shape or (0,)
    if key == "blocks":
        return "mxfp4", (*outer[:-1], 2 * last * math.prod(outer[-1:]))
    if parts["weight_scale"].dtype.name in _floats.Mxfp4.scale_dtypes:
        return "mxfp4", (*outer, 2 * last)
    if "weight_global_scale" not in parts and "weight_scale_2" not in parts:
        _need(parts, "weight_scale_2" if key == "weight" else "weight_global_scale")
    return "nvfp4", (*outer, 2 * last)


def _nf4(parts: _Parts, config: _Config) -> _Reading:
    if _FP4_STATE in parts:
        raise ValueError("of bitsandbytes, NF4 is supported and FP4 is not; use an NF4 checkpoint")
    if parts["absmax"].dtype == np.uint8:
        _need(parts, "nested_absmax", "nested_quant_map")
    state = _bnb.state_of(np.asarray(parts[_bnb.NF4_STATE].fetch()))
    shape = state.get("shape")
    if not isinstance(shape, list) or not all(
        type(extent) is int and extent > 0 for extent in shape
    ):
        raise ValueError(f"its {_bnb.NF4_STATE} has no shape; download it again")
    return f"bnb:nf4,block={state.get('blocksize')}", tuple(shape)


def _fp8(parts: _Parts, config: _Config) -> _Reading:
    shape, counts = _matrix(parts, "weight"), list(parts.values())[1].layout.shape
    said = config.get("weight_block_size") or _common(config).get("block_structure")
    if math.prod(counts) == 1 and not said:
        return "fp8", shape
    if counts in ((shape[0],), (shape[0], 1)) and not said:
        return "fp8:block=channel", shape
    counts, said = (
        (*counts, 1, 1),
        said if isinstance(said, list) and len(said) == 2 else (128, 128),
    )
    return f"fp8:block={'x'.join(map(str, map(_group, shape, counts, said)))}", shape


def _common(config: _Config) -> _Config:
    """What all groups of compressed-tensors say of their weights. The shapes decide the rest."""
    groups = config.get("config_groups")
    each = (
        [g.get("weights") for g in groups.values() if isinstance(g, dict)]
        if isinstance(groups, dict)
        else []
    )
    first, *others = [own for own in each if isinstance(own, dict)] or [{}]
    return {key: own for key, own in first.items() if all(o.get(key) == own for o in others)}


def _named(*keys: str, prefix: str = "") -> dict[str, str]:
    return {key: prefix + key for key in keys}


_SCALES = "weight_scale", "weight_global_scale", "weight_scale_2"
_FP4_STATE = "quant_state.bitsandbytes__fp4"
_NF4 = "absmax", "quant_map", _bnb.NF4_STATE, _FP4_STATE, "nested_absmax", "nested_quant_map"
# How the codes' name ends, how their dtype's begins, how to read them, and their siblings' endings.
_KINDS: list[tuple[str, str | tuple[str, ...], Any, dict[str, str]]] = [
    (".qweight", ("int32", "uint32"), _gptq_or_awq, _named("qzeros", "scales", "g_idx")),
    (
        ".weight_packed",
        "",
        _packed,
        _named(*_SCALES, "weight_shape", "weight_zero_point", "weight_g_idx"),
    ),
    (".weight", "", _nf4, _named(*_NF4, prefix="weight.")),
    (".weight", "uint8", _e2m1, _named(*_SCALES)),
    (".weight", "float8", _fp8, _named("weight_scale", "weight_scale_inv", "scale_weight")),
    ("_blocks", "uint8", _e2m1, _named("scales")),
]
