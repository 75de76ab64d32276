"""Folds a PEFT adapter into a checkpoint's weights."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import _dtypes, _files
from .._dtypes import NDArray
from .._files.configs import Settings, model_types, read_json
from .._files.conventions.checkpoint import is_conv1d
from .._files.conventions.convention import Architecture
from .._files.derived import Derived, reader_of
from .._files.encoding import Encoder
from .._files.errors import naming_file, naming_tensor, quoted
from .._files.slabs import slab_shape
from .._files.sources import SlabBuffer
from .._files.tensors import Tensor
from .._layout.slabs import Box
from .encoding import as_stored
from .options import Steps

LEAST_KEPT = 0.5  # of an adapter's change, once it is rounded to a weight's steps
CONFIG = "adapter_config.json"
_FILES = "adapter_model.safetensors", "adapter_model.bin"
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_B\.bias"
    r"|lora_magnitude_vector(?:\.weight)?|(?:base_layer\.)?(?:weight|bias))"
)
# With these, a merged model is not the base plus a product.
_REFUSED = (
    *("target_parameters", "trainable_token_indices", "layer_replication", "use_qalora"),
    *("alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
    "megatron_config",
)
_ENDS = re.compile(
    r"(embed_tokens|embed_in|(word_|backbone\.)embeddings|wte|shared|lm_head)\.weight$"
)
_CHANGE_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga", "astra"


class Update(NamedTuple):
    """`weight + left @ right`, as (out, in), after `replacement` has taken the weight's place."""

    replacement: Any = None
    left: NDArray | None = None
    right: NDArray | None = None
    magnitudes: NDArray | None = None  # DoRA's, for each row
    transposed: bool = False  # whether the model holds it as (in, out)


class Merged(NamedTuple):
    tensors: dict[str, Tensor]
    kept_share: float | None  # the share of the change that quantised weights hold


def files_of(folder: Path) -> list[Path]:
    weights = next((folder / name for name in _FILES if (folder / name).exists()), None)
    if not weights or not (folder / CONFIG).exists():
        raise ValueError(
            f"{str(folder)!r} is no PEFT adapter; name the folder that has {CONFIG} and {_FILES[0]}"
        )
    return [folder / CONFIG, weights]


class Adapter:
    """`targets` has the update of each tensor of the checkpoint that it changes."""

    def __init__(
        self,
        folder: Path,
        tensors: Mapping[str, Tensor],
        config: Settings,
        architecture: Architecture | None,
    ) -> None:
        config_file, weights = files_of(folder)
        self._settings, self._tensors, self._config = read_json(config_file), tensors, config
        self._architecture = architecture
        roles = architecture.roles.items() if architecture else ()
        self._renamed = {role.module: name for name, role in roles if role.kind != "expert"}
        self.targets: dict[str, Update] = {}
        with naming_file(config_file):
            self._check_settings()
        modules: dict[str, dict[str, Any]] = {}
        with naming_file(weights):
            for key, values in _files.load(weights, mmap=True).items():
                if not (match := _KEY.fullmatch(key)):
                    raise ValueError(
                        f"tensor {quoted(key)} is no part of a LoRA; merge it with PEFT"
                    )
                modules.setdefault(match[1], {})[match[2].removeprefix("base_layer.")] = values
            if not modules:
                raise ValueError("it has no tensors; check the folder")
            for module, parts in modules.items():
                with naming_tensor(module):
                    self._add(module, parts)

    def _check_settings(self) -> None:
        settings = self._settings
        start = str(settings.get("init_lora_weights")).lower()
        refused = [*filter(settings.get, _REFUSED)]
        refused += ["peft_type"] if settings.get("peft_type") != "LORA" else []
        refused += ["init_lora_weights"] if start.startswith(_CHANGE_THE_BASE) else []
        if refused:
            raise ValueError(
                f"{refused[0]} is {quoted(settings.get(refused[0]))}, so the adapter is more than "
                "a product to add; merge it with PEFT"
            )

    def _add(self, module: str, parts: dict[str, Any]) -> None:
        is_embedding = "lora_embedding_A" in parts or "lora_embedding_B" in parts
        keys = (
            ("lora_embedding_A", "lora_embedding_B")
            if is_embedding
            else ("lora_A.weight", "lora_B.weight")
        )
        right, left = (_floats(parts.get(key)) for key in keys)
        magnitudes = _floats(
            parts.get("lora_magnitude_vector", parts.get("lora_magnitude_vector.weight"))
        )
        if (left is None) != (right is None) or (left is None and magnitudes is not None):
            raise ValueError(f"it lacks one of {' and '.join(keys)}; download the adapter again")
        scale = 0.0 if right is None else self._scale(module, len(right))
        if left is not None or "weight" in parts:
            name = self._target(module, "weight")
            transposed = is_embedding or self._is_transposed(name)
            if left is not None and right is not None:
                left, right = scale * left.reshape(len(left), -1), right.reshape(len(right), -1)
            self._set(name, Update(parts.get("weight"), left, right, magnitudes, transposed))
        if "bias" in parts or "lora_B.bias" in parts:
            name, shift = self._target(module, "bias"), _floats(parts.get("lora_B.bias"))
            bias = parts["bias"] if "bias" in parts else self._tensors[name].fetch()
            self._set(name, Update(bias if shift is None else _floats(bias) + scale * shift))

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._settings.get("alpha_pattern") or {}
        matches = (
            alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", module)
        )
        alpha = next(matches, self._settings.get("lora_alpha"))
        if not isinstance(alpha, int | float):
            raise ValueError(f"lora_alpha is {quoted(alpha)}; give a number in {CONFIG}")
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _is_transposed(self, name: str) -> bool:
        """PEFT goes by each layer's class, whatever `fan_in_fan_out` says."""
        if types := list(model_types(self._config)):
            return is_conv1d(name, types)
        return bool(self._settings.get("fan_in_fan_out"))

    def _target(self, module: str, parameter: str) -> str:
        """PEFT has the names of the loaded model, which may not be the checkpoint's."""
        if (name := f"{module}.{parameter}") not in self._tensors:
            name = self._renamed.get(name.removesuffix(".weight"), "")
        if not name:
            raise ValueError(
                f"the checkpoint has no such {parameter}. It may be tied to another, or be for "
                "another model, or have another name there, which takes the `transformers` extra"
            )
        if parameter == "weight" and self._is_tied(name):
            raise ValueError(
                "another layer is tied to it, and would change too; merge it with PEFT"
            )
        return name

    def _is_tied(self, name: str) -> bool:
        if self._architecture:
            return self._architecture.roles[name].module in self._architecture.tied
        has_head = any(other.endswith("lm_head.weight") for other in self._tensors)
        is_end = _ENDS.search(name) is not None
        return is_end and bool(self._config.get("tie_word_embeddings", not has_head))

    def _set(self, name: str, update: Update) -> None:
        shape = self._tensors[name].layout.shape
        replacement, left, right, magnitudes, transposed = update
        stored = shape[::-1] if transposed else shape
        fits = replacement is None or replacement.shape == shape
        if left is not None and right is not None:
            fits &= (len(left), right.shape[1]) == (stored[0], math.prod(stored[1:]))
            fits &= left.shape[1] == len(right) and (
                magnitudes is None or magnitudes.size == len(left)
            )
        if not fits:
            raise ValueError(
                f"it does not fit {quoted(name)}, of shape {shape}; check the base model"
            )
        self.targets[name] = update


def merged(
    adapter: Adapter, tensors: Mapping[str, Tensor], encoder: Encoder | None, steps: Steps
) -> Merged:
    """With an `encoder`, quantised weights keep their schemes and scales."""
    results, achieved, intended = {}, 0.0, 0.0
    with steps("Merging", sum(tensors[name].layout.size for name in adapter.targets)) as advance:
        for name, update in adapter.targets.items():
            tensor = tensors[name]
            with naming_tensor(name):
                results[name] = result = _updated(tensor, update)
                if tensor.weight and encoder:
                    if isinstance(tensor.source, Derived) and tensor.source.change:
                        raise ValueError("its inputs have scales of their own; add decode=True")
                    transposed = tensor.is_transposed
                    values = as_stored(result, transposed)
                    weight = encoder.encoded_like(values, tensor.weight).weight
                    assert weight
                    results[name] = Tensor.of_weight(weight, transposed)
                    part, whole = _agreement(tensor, result, results[name])
                    achieved, intended = achieved + part, intended + whole
            advance(tensor.layout.size)
    return Merged(results, achieved / intended if intended else None)


def _updated(tensor: Tensor, update: Update) -> Tensor:
    replacement, left, right, magnitudes, transposed = update
    if not _dtypes.is_floating(tensor.dtype):
        raise TypeError(f"it is {tensor.dtype}, and an adapter changes only floats")
    source = tensor.source if replacement is None else Tensor.of(replacement).source
    if left is not None and right is not None:
        shape = tensor.layout.shape[::-1] if transposed else tensor.layout.shape
        columns = right.reshape(len(right), *shape[1:])

        def plus_product(box: Box, values: NDArray) -> NDArray:
            return values + np.tensordot(left[box[0]], columns[:, *box[1:]], 1)  # type: ignore[no-any-return]

        source = Derived(Derived(source, transposed), change=plus_product)
        if magnitudes is not None:
            source = Derived(source, change=_with_norms(source, magnitudes))
        source = Derived(source, transposed)
    return replace(tensor, source=source, encoded=False)


def _with_norms(source: Derived, magnitudes: NDArray) -> Callable[[Box, NDArray], NDArray]:
    squares = np.zeros(magnitudes.size)
    for box, slab in source.slabs(slab_shape(source.endpoint), SlabBuffer()):
        squares[box[0]] += np.square(np.asarray(slab)).reshape(slab.shape[0], -1).sum(1, np.float64)
    factors = (magnitudes.ravel() / np.sqrt(squares)).astype(np.float32)
    factors = factors.reshape(-1, *[1] * (source.layout.ndim - 1))
    return lambda box, values: values * factors[box[0]]


def _agreement(before: Tensor, exact: Tensor, rounded: Tensor) -> tuple[float, float]:
    """The dot products of the wanted change with the one that was made, and with itself."""
    read_before, read_rounded = reader_of(before.source), reader_of(rounded.source)
    part = whole = 0.0
    for box, slab in exact.source.slabs(slab_shape(exact.source.endpoint), SlabBuffer()):
        change = slab - (old := read_before(box))
        part += float(((read_rounded(box) - old) * change).sum())
        whole += float((change * change).sum())
    return part, whole


def _floats(values: Any) -> Any:
    return None if values is None else np.asarray(values.astype(np.float32))
