"""Apple's MLX."""

from collections import ChainMap, Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._layout.errors import Shape
from ...weights._schemes import parse, split
from ..configs import KEY, Configs, Settings
from ..decoded import Decoded
from ..errors import quoted
from ..tensors import Contents
from .checkpoint import Checkpoint, Claim, Layer
from .convention import Architecture, Convention, Role, Writer, method_of, unless_replaced

_FLOATS = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}  # each mode's bits and group


def _announced(configs: Configs, _: Contents) -> Settings | None:
    has_section = isinstance(section := configs.model.get("quantization"), dict) and bool(section)
    settings: Any = section if has_section else configs.quantization
    is_mlx = {"bits", "group_size"} <= settings.keys() and (has_section or "mode" in settings)
    return settings if is_mlx and method_of(settings) is None else None


def _read(checkpoint: Checkpoint) -> None:
    checkpoint.each("weight", ("uint32",), partial(_weight, checkpoint.settings))


def _weight(settings: Any, layer: Layer) -> Claim:
    """Shapes give only the product of the bits and the group, so the config must agree."""
    entry = settings.get(layer.prefix[:-1])
    chosen = ChainMap(entry, {"mode": "affine"}, settings) if isinstance(entry, dict) else settings
    mode = chosen.get("mode") or "affine"
    if mode not in ("affine", *_FLOATS):
        raise ValueError(f"MLX's mode {quoted(mode)} is not supported; start from the float model")
    bits, group = _FLOATS.get(mode) or (chosen.get("bits"), chosen.get("group_size"))
    (*outer, words), groups = layer.shape("weight"), layer.shape("scales")[-1]
    if type(bits) is not int or type(group) is not int or 32 * words != bits * group * groups:
        raise ValueError(
            f"{words} words in {groups} groups are not bits={bits} and group_size={group}; add "
            "the layer's settings to 'quantization' in its config.json"
        )
    if mode == "affine":
        layer.require("biases")
    scheme = f"mlx:{mode}" if mode in _FLOATS else f"mlx:bits={bits},group={group}"
    return Claim(scheme, (*outer, group * groups), ("weight", "scales", "biases"))


def _objection(role: Role, shape: Shape, scheme: str) -> str:
    return unless_replaced(role, "linear", "head", "embedding")


def _entry(scheme: str) -> dict[str, Any]:
    codec: Any = parse(scheme)[1]
    mode = split(scheme)[0].partition(":")[2] or "affine"
    bits, group = _FLOATS.get(mode) or (codec.bits, codec.group)
    return {"group_size": group, "bits": bits, "mode": mode}


def _describe(weights: Mapping[str, Decoded], _: Architecture) -> Settings:
    ((usual, _count),) = Counter(weight.scheme for weight in weights.values()).most_common(1)
    others = {
        name.removesuffix(".weight"): _entry(weight.scheme)
        for name, weight in weights.items()
        if weight.scheme != usual
    }
    # With the second, transformers refuses the model instead of misreading it.
    return dict.fromkeys(["quantization", KEY], _entry(usual) | others)


MLX: Convention = Convention(
    "mlx",
    _announced,
    _read,
    (),
    Writer(["mlx", *(f"mlx:{mode}" for mode in _FLOATS)], _objection, _describe),
)
