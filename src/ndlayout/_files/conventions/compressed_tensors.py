"""compressed-tensors, which llm-compressor writes and vLLM reads."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._layout.errors import Shape
from ...weights._codec import count_of
from ...weights._schemes import parse, split
from ..configs import KEY, Configs, Settings
from ..decoded import Decoded
from ..errors import quoted
from ..tensors import Contents
from .checkpoint import Checkpoint, Claim, Layer, group_size
from .convention import Architecture, Convention, Role, Writer, method_of, unless_replaced
from .scaled import four_bit_floats, has_idle_zero_point, scaled

_FORMATS = {
    "compressed-tensors": "pack-quantized",
    "int8": "int-quantized",
    "fp8": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_READABLE = {*_FORMATS.values(), "naive-quantized", "mixed-precision", "dense", None}
_PACKED = "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"
_OTHER_TOOLS_OPTIONS = "tiled", "high_first", "factor", "byte_zeros"
# vLLM has int8 kernels only for such activations.
_INT8_TOKENS = {
    "num_bits": 8,
    "type": "int",
    "symmetric": True,
    "dynamic": True,
    "strategy": "token",
}


def _announced(configs: Configs, _: Contents) -> Settings | None:
    """The first releases nested their settings, and named SparseML or no method."""
    settings = configs.quantization
    nested = settings[KEY] if isinstance(settings.get(KEY), dict) else {}
    settings = {**settings, **nested}
    method = method_of(settings)
    is_announced = method == "compressed-tensors" or (
        method in ("sparseml", None) and "config_groups" in settings
    )
    return settings if is_announced else None


def _groups(settings: Settings) -> list[Settings]:
    groups = settings.get("config_groups")
    return [g for g in groups.values() if isinstance(g, dict)] if isinstance(groups, dict) else []


def _read(checkpoint: Checkpoint) -> None:
    settings, groups = checkpoint.settings, _groups(checkpoint.settings)
    sparsity = settings.get("sparsity_config")
    for config in settings, *groups, sparsity if isinstance(sparsity, dict) else {}:
        if not isinstance(format := config.get("format"), str | None) or format not in _READABLE:
            raise ValueError(
                f"compressed-tensors' format {quoted(format)} is not supported; start from the "
                "float model"
            )
    if settings.get("transform_config"):
        raise ValueError(
            "its transform_config rotates the layers, which ndlayout cannot undo; start from the "
            "float model"
        )
    declared = [group["weights"] for group in groups if isinstance(group.get("weights"), dict)]
    read_packed(checkpoint, declared)
    checkpoint.each("weight", ("int8", "float8"), partial(_unpacked, declared))
    checkpoint.drop_cache_scales()


def read_packed(checkpoint: Checkpoint, declared: list[Settings] | None = None) -> None:
    checkpoint.each("weight_packed", ("int32",), partial(_packed, declared or []))
    checkpoint.each("weight_packed", ("uint8",), _four_bit_floats)


def _packed(declared: list[Settings], layer: Layer) -> Claim:
    """Shapes pick a layer's group, since targets match names that only transformers knows."""
    extents, (*_, words) = layer.values("weight_shape"), layer.shape("weight_packed")
    if extents.ndim != 1 or extents.size < 2 or extents.dtype.kind != "i" or extents.min() < 1:
        raise ValueError("its 'weight_shape' must be positive integers; download it again")
    shape = tuple(extents.tolist())
    named = [bits for bits in range(1, 9) if any(w.get("num_bits") == bits for w in declared)]
    # Early releases let no code straddle words, so that 7 bits took the room of 8.
    widths = [bits for bits in named or range(1, 9) if count_of(shape[-1] * bits, 32) == words]
    if len(widths) != 1:
        if named:
            raise ValueError(
                f"{words} words for {shape[-1]} columns do not fit one num_bits of its config, "
                f"{named}; start from the float model"
            )
        raise ValueError(
            f"{words} words for {shape[-1]} columns do not say how many bits a code has; put its "
            "config.json beside it"
        )
    fitting = [weights for weights in declared if weights.get("num_bits") == widths[0]]
    sizes = [weights.get("group_size") or -1 for weights in fitting] or [-1]
    group = group_size(shape[-1], layer.shape("weight_scale")[-1], sizes)
    _check_parts(layer, [w for w, size in zip(fitting, sizes) if size == group] or declared)
    scheme, unused = f"compressed-tensors:bits={widths[0]},group={group}", _unfilled(layer)
    if "weight_zero_point" in layer and layer.dtype("weight_zero_point") == "int8":
        if has_idle_zero_point(layer):
            unused.append("weight_zero_point")
        else:
            scheme += ",sym=0,byte_zeros=1"
    return Claim(scheme, shape, [key for key in _PACKED if key not in unused], unused=unused)


def _unfilled(layer: Layer) -> list[str]:
    is_unfilled = "weight_g_idx" in layer and (layer.values("weight_g_idx") == -1).all()
    return ["weight_g_idx"] if is_unfilled else []


def _four_bit_floats(layer: Layer) -> Claim:
    if layer.dtype("weight_scale") != "float8_e4m3fn":
        return four_bit_floats(layer, "weight_packed", "mxfp4", "weight_scale")
    return four_bit_floats(layer, "weight_packed", "nvfp4", "weight_scale", "weight_global_scale")


def _unpacked(declared: list[Settings], layer: Layer) -> Claim | None:
    kind = "int" if layer.dtype("weight") == "int8" else "float"
    fitting = [weights for weights in declared if weights.get("type", "int") == kind]
    blocks = [_sides(weights) for weights in fitting]
    widths = [bits for bits in range(2, 9) if any(w.get("num_bits") == bits for w in fitting)]
    _check_parts(layer, fitting)
    layer.require("weight_scale")
    claim = scaled(layer, blocks, max(widths, default=8))
    return claim and claim._replace(unused=[*claim.unused, *_unfilled(layer)])


def _sides(weights: Settings) -> Any:
    block = weights.get("block_structure")
    if isinstance(block, str):
        return [int(side) for side in block.split("x") if side.isdecimal()]
    return block or [1, weights.get("group_size")]


def _check_parts(layer: Layer, candidates: list[Settings]) -> None:
    """A scheme can do without these, so their loss would only change the values."""
    if candidates and all(weights.get("symmetric") is False for weights in candidates):
        layer.require("weight_zero_point")
    if candidates and all(w.get("actorder") in ("group", "dynamic", True) for w in candidates):
        layer.require("weight_g_idx")


# Writing


def _objection(role: Role, shape: Shape, scheme: str) -> str:
    family, codec = split(scheme)[0], parse(scheme)[1]
    if reason := unless_replaced(role, "linear", "head", "expert"):
        return reason
    if role.initialised in ("by class", "by parent") and "pack" in _FORMATS[family]:
        return "transformers reads its .weight while loading, which this scheme does not have"
    if shape[1] % max(group := getattr(codec, "group", 1), 1):
        return f"loaders need whole groups of {group}, but it has {shape[1]} columns"
    return ""


def _group(weight: Decoded) -> dict[str, Any]:
    """The entry of `config_groups` for a weight, but for its targets."""
    (family, options), codec = split(weight.scheme), parse(weight.scheme)[1]
    if any(map(options.get, _OTHER_TOOLS_OPTIONS)) or "weight_g_idx" in weight.parts:
        feature = "shuffled groups (act-order)" if "weight_g_idx" in weight.parts else weight.scheme
        raise ValueError(f"no loader of compressed-tensors reads {feature}; choose another scheme")
    is_integer = family in ("compressed-tensors", "int8")
    settings: dict[str, Any] = {
        "num_bits": getattr(codec, "bits", 4 if "fp4" in family else 8),
        "type": "int" if is_integer else "float",
        "symmetric": "weight_zero_point" not in weight.parts,
        "dynamic": False,
    }
    block: Any = getattr(codec, "block", None)
    if family in ("mxfp4", "mxfp8", "nvfp4"):
        is_nv = family == "nvfp4"
        settings |= {
            "strategy": "tensor_group" if is_nv else "group",
            "group_size": 16 if is_nv else 32,
        }
        settings["scale_dtype"] = "torch.float8_e4m3fn" if is_nv else "torch.uint8"
    elif family == "compressed-tensors":
        group = codec.group  # type: ignore[attr-defined]
        settings |= (
            {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
        )
    elif block in ("tensor", "channel"):
        settings["strategy"] = block
    else:
        settings |= {"strategy": "block", "block_structure": list(map(int, block.split("x")))}
    activations = {"input_activations": _INT8_TOKENS} if family == "int8" else {}
    return {"weights": settings, **activations, "format": _FORMATS[family]}


def _describe(weights: Mapping[str, Decoded], architecture: Architecture) -> Settings:
    members: dict[str, list[str]] = {}
    for name, weight in weights.items():
        members.setdefault(json.dumps(_group(weight)), []).append(name)
    groups = [json.loads(text) for text in members]
    _check_experts(weights, architecture, groups)
    for group, names in zip(groups, members.values()):
        experts = {name for name in names if architecture.roles[name].kind == "expert"}
        others = [s for name in names if name not in experts for s in architecture.spellings(name)]
        by_name = [*others, *([r"re:.*\.experts\.\d+\..*"] if experts else [])]
        group["targets"] = by_name if len(groups) > 1 else ["Linear"]
    formats = {group["format"] for group in groups}
    settings = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": architecture.floats(weights),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }
    return {KEY: settings}


def _check_experts(
    weights: Mapping[str, Decoded], architecture: Architecture, groups: list[Any]
) -> None:
    """transformers unpacks all experts by one rule as it merges them, and knows only a few."""
    names = [name for name, role in architecture.roles.items() if role.kind == "expert"]
    kinds = {json.dumps(_group(weights[name])) if name in weights else None for name in names}
    if not kinds or (kinds == {None} and all(g["format"] == "float-quantized" for g in groups)):
        return
    group = json.loads(kinds.pop() or "null") if len(kinds) == 1 else None
    formats = "pack-quantized", "float-quantized", "mxfp4-pack-quantized"
    if not (group and group["format"] in formats and group["weights"]["symmetric"]):
        raise ValueError(
            "transformers loads this model's experts only if all of them are in one of "
            "compressed-tensors with sym=1, fp8 and mxfp4; choose one of those that fits their "
            "shapes, and skip no expert"
        )


COMPRESSED_TENSORS: Convention = Convention(
    "compressed-tensors",
    _announced,
    _read,
    ["recipe.yaml"],
    Writer(list(_FORMATS), _objection, _describe),
)
