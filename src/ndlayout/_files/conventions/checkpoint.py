"""A checkpoint while a convention claims its tensors, and the check that none is left over."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._dtypes import NDArray, name_of
from ..._layout.errors import Shape
from ...weights._codec import count_of
from ...weights._schemes import parse
from ..configs import Settings, model_types
from ..decoded import Decoded
from ..derived import Derived
from ..errors import naming_tensor, quoted
from ..tensors import Contents, Tensor

# Scales of activations, and markers. They mean nothing once their layer's weight is float.
_EXTRAS = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "scale_input"),
    *("output_scale", "output_zero_point", "activation_scale", "qscale_act", "comfy_quant"),
    *("k_scale", "v_scale", "k_bias", "v_bias"),
)
# Those that lie on other modules. Some models have parameters of such names.
_CACHE_SCALES = re.compile(r"(^|\.)((q|k|v|kv|prob)_(scale|zero_point)|qscale_act)$")
_PARTS = re.compile(
    r"((^|\.)(qweight|qzeros|g_idx|SCB|scale_weight|qscale_weight|pre_quant_scale|comfy_quant"
    r"|weight_(packed|scale|scale_2|global_scale|zero_point|g_idx|qdata)"
    r"|weight\.(absmax|quant_map)|quant_state\..*)|_scale_inv)$"
)
_CODES_NAME = re.compile(r"(weight|proj|_data|qdata|W_q|codes)$")
_CODES = "int8", "uint8", "int16", "int32", "uint32", "float8", "float4"
# Conv1D stores (in, out), and quantisers store it as they do a Linear.
_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder"
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")


class Claim(NamedTuple):
    scheme: str
    shape: Shape  # as it is stored: (..., out, in)
    keys: Sequence[str]  # the layer's tensors that are its parts, where they exist
    transposed: bool = False  # whether the float model holds (..., in, out)
    unused: Sequence[str] = ()  # the layer's tensors that its tool wrote, but that change nothing


class Layer:
    """The tensors whose names begin alike, by the keys that a scheme has for them."""

    def __init__(
        self, tensors: Mapping[str, Tensor], prefix: str, weight: str, suffixes: Mapping[str, str]
    ) -> None:
        self._tensors, self._suffixes = tensors, suffixes
        self.prefix, self.weight = prefix, weight

    def name(self, key: str) -> str:
        return self.prefix + self._suffixes.get(key, key)

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self._tensors

    def require(self, *keys: str) -> None:
        for key in keys:
            if key not in self:
                raise ValueError(
                    f"it needs the sibling {key!r}, which is missing; add the file or shard that "
                    f"has {quoted(self.name(key))}"
                )

    def __getitem__(self, key: str) -> Tensor:
        self.require(key)
        return self._tensors[self.name(key)]

    def shape(self, key: str, least_rank: int = 2) -> Shape:
        if len(shape := self[key].layout.shape) < least_rank or 0 in shape:
            raise ValueError(f"its {key!r} cannot have the shape {shape}; download it again")
        return shape

    def dtype(self, key: str) -> str:
        return name_of(self[key].dtype)

    def values(self, key: str) -> NDArray:
        return np.asarray(self[key].fetch())


class Checkpoint:
    """`settings` are None unless a config, a marker or the user has named the convention."""

    def __init__(self, contents: Contents, model: Settings, settings: Settings | None) -> None:
        self.contents, self.model = contents, model
        self.settings, self.is_announced = settings or {}, settings is not None
        self.weights = {name: t for name, t in contents.tensors.items() if t.encoded}
        self.free = {name: t for name, t in contents.tensors.items() if not t.encoded}
        self.extras: dict[str, str | None] = {}  # each with the weight that it belongs to, if any
        self.has_plain_float8 = False  # whether float8 without a scale is the weight itself
        self._owners: dict[str, str] = {}  # by part
        self._prefixes: dict[str, str] = {}  # of the layers that were claimed, with their weights

    def each(
        self,
        key: str,
        dtypes: tuple[str, ...],
        read: Callable[[Layer], Claim | None],
        suffixes: Mapping[str, str] = {},
        weight: str = "weight",
    ) -> None:
        """Offers `read` every layer that has such a tensor. `weight` ends the float one's name."""
        suffix = suffixes.get(key, key)
        ending = suffix if suffix.startswith(("_", ".")) else f".{suffix}"
        for name in [name for name in self.free if f".{name}".endswith(ending)]:
            if name in self.free and name_of(self.free[name].dtype).startswith(dtypes or ""):
                prefix = name.removesuffix(suffix)
                layer = Layer(self.free, prefix, prefix + weight, suffixes)
                with naming_tensor(layer.weight):
                    if claim := read(layer):
                        self._claim(layer, claim)

    def is_conv1d(self, weight: str) -> bool:
        if not _CONV1D.search(weight):
            return False
        if not (types := list(model_types(self.model))):
            raise ValueError(
                "only the model says whether this layer is (in, out), as GPT-2's are; put its "
                "config.json beside it"
            )
        return is_conv1d(weight, types)

    def fold(self, weight: str, vector: str, divides: bool = False) -> None:
        """The layer's input is scaled by this vector, which so belongs in the float weight."""
        tensor = self.weights[weight]
        factors = np.asarray(self.free.pop(vector).fetch(), np.float32)
        assert tensor.weight
        if factors.size != tensor.weight.shape[-1] or (divides and not factors.all()):
            raise ValueError(
                f"tensor {quoted(vector)} does not have a usable scale for each of the "
                f"{tensor.weight.shape[-1]} inputs of {quoted(weight)}; download it again"
            )
        self.extras[vector] = weight
        if (factors != 1).any():
            apply, factors = np.divide if divides else np.multiply, factors.ravel()
            source = Derived(
                tensor.weight, tensor.is_transposed, lambda box, x: apply(x, factors[box[-1]])
            )
            self.weights[weight] = replace(tensor, source=source)

    def drop_cache_scales(self) -> None:
        """For a convention whose tool calibrates attention's keys and values."""
        if self.is_announced and self.weights:
            self.extras |= dict.fromkeys(filter(_CACHE_SCALES.search, self.free))

    def finished(self) -> Contents:
        """With each weight in the place of its first part."""
        for weight in self.weights:
            prefix = (
                weight.removesuffix("weight") if f".{weight}".endswith(".weight") else f"{weight}_"
            )
            if f"{prefix}pre_quant_scale" in self.free:
                self.fold(weight, f"{prefix}pre_quant_scale")
            for name in filter(self.free.__contains__, (prefix + extra for extra in _EXTRAS)):
                self.extras[name] = weight
        scaled = {name.rpartition(".")[0] for name in self.free if _is_scale(name)}
        for name in self.free:
            if name not in self.extras:
                self._check_is_plain(name, scaled)
        names = [self._owners.get(name, name) for name in self.contents.tensors]
        tensors = {name: self.weights.get(name) or self.contents.tensors[name] for name in names}
        if sharding := self.contents.sharding:
            shards = {
                self._owners.get(name, name): shard for name, shard in sharding.shards.items()
            }
            sharding = sharding._replace(shards=shards)
        return replace(self.contents, tensors=tensors, sharding=sharding, extras=self.extras)

    def _claim(self, layer: Layer, claim: Claim) -> None:
        names = {key: layer.name(key) for key in claim.keys if key in layer}
        if layer.weight in self.contents.tensors and layer.weight not in names.values():
            raise ValueError(f"it is also stored as {quoted(min(names.values()))}; remove one")
        for name in names.values():
            if (opaque := self.free[name].opaque) is not None:
                raise opaque.unreadable()
        parts: Any = {key: self.free.pop(name).source for key, name in names.items()}
        weight = Decoded(parse(claim.scheme)[0], claim.shape, parts, names)
        self.weights[layer.weight] = Tensor.of_weight(weight, claim.transposed)
        self._owners |= dict.fromkeys(names.values(), layer.weight)
        self._prefixes[layer.prefix] = layer.weight
        self.extras |= dict.fromkeys(map(layer.name, claim.unused), layer.weight)

    def _check_is_plain(self, name: str, scaled: Collection[str]) -> None:
        """A weight would be wrong without any scale or code that is left.

        `scaled` are the layers that still have a scale.
        """
        layer, _, last = name.rpartition(".")
        owner = self._prefixes.get(f"{layer}.") if last != "bias" else None
        if owner or _PARTS.search(name) or self._holds_codes(name, scaled):
            beside = (
                f"lies beside the quantised {quoted(owner)}" if owner else "has scales or codes"
            )
            raise ValueError(
                f"tensor {quoted(name)} {beside}, but no convention that ndlayout knows claims it. "
                "If a shard or config.json is missing, add it; or else start from the float model"
            )

    def _holds_codes(self, name: str, scaled: Collection[str]) -> bool:
        """Without a config, narrow numbers may be just that, unless they come with a scale."""
        tensor, (layer, _, last) = self.free[name], name.rpartition(".")
        dtype = name_of(tensor.dtype)
        if tensor.opaque or tensor.layout.ndim < 2 or not dtype.startswith(_CODES):
            return False
        if self.is_announced:
            if dtype.startswith("float"):
                return not self.has_plain_float8
            return bool(re.search("weight|proj|blocks", last))
        if layer:
            return layer in scaled and bool(_CODES_NAME.search(last))
        return f"{name}_scale" in self.free and bool(_CODES_NAME.search(last))


def _is_scale(name: str) -> bool:
    return "scale" in name.rpartition(".")[2]


def is_conv1d(weight: str, types: Iterable[object]) -> bool:
    return bool(_CONV1D.search(weight)) and any(
        model_type in _CONV1D_MODELS for model_type in types
    )


def sizes_in(declared: Iterable[Any]) -> set[int]:
    """The distinct sizes of groups among a config's values."""
    return {size for size in declared if type(size) is int and (size > 0 or size == -1)}


def group_size(extent: int, count: int, declared: Iterable[Any]) -> int:
    """The size of `count` groups, of which the last may be short. -1 is the whole extent."""
    sizes = sizes_in(declared)
    fitting = {size for size in sizes if count_of(extent, extent if size < 0 else size) == count}
    if not fitting:
        usual = extent // count, 1 << (count_of(extent, count) - 1).bit_length()
        fitting = {size for size in usual if size and count_of(extent, size) == count}
    if fitting and (count == 1 or len(fitting) == 1):
        return min(fitting)
    fits = f"could be of {' or '.join(map(str, sorted(fitting)))}" if fitting else "do not fit"
    raise ValueError(f"{count} groups {fits} in {extent} values; put its config.json beside it")
