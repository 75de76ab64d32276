"""Asks transformers what a model does with each tensor of its checkpoint.

It builds the model on the meta device, so no weight is read, and it never runs a repository's own
code. It also runs as a script, from JSON to JSON, and so imports nothing of ndlayout.
"""

import importlib
import inspect
import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from typing import Any

# Each gives the path to a layer. An input that is cast to the dtype of packed codes is destroyed.
_READS_WEIGHT = re.compile(r"([\w.]+)\.weight\b(?!\.(?:dtype|device)|, torch\.Tensor)")
_CASTS_TO_WEIGHT = re.compile(r"\.to\((?:dtype=)?([\w.]+)\.weight\.dtype\)")


def probe(config: dict[str, Any], names: list[str]) -> dict[str, Any] | None:
    """The fields of an `Architecture`. None if transformers does not have the model."""
    with warnings.catch_warnings(action="ignore"):
        torch, transformers = map(importlib.import_module, ("torch", "transformers"))
        model_class: Any = getattr(transformers, str(config["architectures"][0]), None)
        if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
            return None
        config_class = model_class.config_class
        settings = config_class._decode_special_floats(config)  # which also copies it
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = model_class(config_class.from_dict(settings))
            return _Probe(torch, transformers, model).answer(names)


class _Watched(dict[str, Any]):
    """A layer's parameters. It notes when something looks for the weight."""

    was_asked = False

    def __contains__(self, name: object) -> bool:
        self.was_asked |= name == "weight"
        return super().__contains__(name)


class _Probe:
    def __init__(self, torch: Any, transformers: Any, model: Any) -> None:
        self.torch, self.transformers, self.model = torch, transformers, model
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.conv1d = importlib.import_module("transformers.pytorch_utils").Conv1D
        quantizers = "transformers.quantizers"
        self.converts = importlib.import_module(
            f"{quantizers}.quantizers_utils"
        ).should_convert_module
        self.quantizers = importlib.import_module(f"{quantizers}.base")
        self.outputs = self.quantizers.get_keys_to_not_convert(model)
        self.tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
        rules = mapping.get_model_conversion_mapping(model)
        self.renamings = [rule for rule in rules if isinstance(rule, self.loading.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, self.loading.WeightConverter)]
        layers = torch.nn.Linear, self.conv1d
        self.linears = {name: m for name, m in self.modules.items() if isinstance(m, layers)}

    def answer(self, names: list[str]) -> dict[str, Any]:
        parameters, stays = dict(self._parameters(names)), self._floats()
        initialised, state, roles = self._initialised(), self.model.state_dict(), {}
        for name, (parameter, is_merged) in parameters.items():
            module = parameter.removesuffix(".weight")
            kind = self._kind(parameter, is_merged)
            in_block = bool(re.search(r"\.\d+\.", module))
            roles[name] = kind, module, stays.get(module, ""), initialised.get(module, ""), in_block
        return {
            "roles": roles,
            "linears": list(self.linears),
            "takes_tokens": self.model.main_input_name == "input_ids",
            "activation_scales": self._activation_scales(parameters),
            "unexpected": [
                name for name, (parameter, _) in parameters.items() if parameter not in state
            ],
            "tied": sorted(parameter.removesuffix(".weight") for parameter in self.tied),
            "unloadable": self._unloadable(),
        }

    def _parameters(self, names: list[str]) -> Iterator[tuple[str, tuple[str, bool]]]:
        """What each tensor is loaded into, and whether it is merged or split on the way."""
        prefix, state = self.model.base_model_prefix, self.model.state_dict()
        for name in sorted(names, key=self.loading.dot_natural_key):
            parameter, rule = self.loading.rename_source_key(
                name, self.renamings, self.converters, prefix, state
            )
            yield name, (parameter, rule is not None) if parameter in state else (name, False)

    def _kind(self, parameter: str, is_merged: bool) -> str:
        name, _, last = parameter.rpartition(".")
        module = self.modules.get(name)
        if is_merged:
            return "expert" if name.endswith("experts") else "other"
        if last != "weight":
            return "other"
        if not self.converts(name, self.outputs) and name in self.linears:
            return "head" if type(module) is self.torch.nn.Linear else "other"
        kinds = {self.torch.nn.Linear: "linear", self.conv1d: "conv1d"}
        return (
            "embedding"
            if isinstance(module, self.torch.nn.Embedding)
            else kinds.get(type(module), "other")
        )

    def _floats(self) -> dict[str, str]:
        """Why a linear layer must stay float in any scheme."""
        precise = [
            pattern
            for model in self.modules.values()
            for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
            for pattern in getattr(model, attribute, None) or ()
        ]
        read, reasons = self._read_directly(), {}
        for name, layer in self.linears.items():
            if f"{name}.weight" in self.tied:
                reasons[name] = "it is tied to another weight"
            elif not self.converts(name, precise):
                reasons[name] = "the model keeps it in float32"
            elif hasattr(self.modules[name.rpartition(".")[0]], "experts"):
                reasons[name] = "a router"
            elif name in read:
                reasons[name] = "the model reads its .weight directly"
            elif type(layer) not in (self.torch.nn.Linear, self.conv1d):
                reasons[name] = f"it is a {type(layer).__name__}, which has code of its own"
        return reasons

    def _read_directly(self) -> set[str]:
        """As `self.mlp.down.weight`, or through a variable, as `block.mlp.down.weight`."""
        paths = {}
        for kind in set(map(type, self.modules.values())):
            source = _source_of_methods(kind)
            paths[kind] = {*_READS_WEIGHT.findall(source), *_CASTS_TO_WEIGHT.findall(source)}
        read = set()
        for name, module in self.modules.items():
            prefix = f"{name}." if name else ""
            for start, _, rest in (path.partition(".") for path in paths[type(module)]):
                if start == "self":
                    read.add(prefix + rest)
                elif rest:
                    inner = (layer for layer in self.linears if layer.startswith(prefix))
                    read.update(layer for layer in inner if layer.endswith(f".{rest}"))
        return read

    def _unloadable(self) -> dict[str, str]:
        """By `quant_method`, why its loader fails on this model, whichever layers are encoded."""
        classes = {type(module).__name__ for module in self.modules.values()}
        reasons = {
            method.value: "its loader needs each of this model's experts as layers of its own"
            for name, patch in self.quantizers.MODULES_TO_PATCH_FOR_QUANTIZATION.items()
            if name in classes
            for method in patch["quantization_methods"]
        }
        for rule in self.converters:
            source = rule._original_source_patterns[0]
            if source.endswith(".weight") and len(rule.target_patterns) > 1:
                reasons["compressed-tensors"] = f"its loader fails on the rule that splits {source}"
        return reasons

    def _initialised(self) -> dict[str, str]:
        """Loading initialises every module, and fails where that needs a `.weight`."""
        names = {module: name for name, module in self.linears.items()}
        weights = {module: module._parameters.pop("weight") for module in names}
        for module in names:
            vars(module)["_parameters"] = _Watched(module._parameters)
        reasons = {}
        for model, module in self._with_models(self.model, self.model):
            returned: list[Any] = []
            while True:
                try:
                    model._init_weights(module)
                except AttributeError as error:
                    if error.obj not in names or error.obj in returned:
                        break
                    layer: Any = error.obj
                    returned.append(layer)
                    layer._parameters["weight"] = weights[layer]
                    if layer is not module:
                        reasons[names[layer]] = "by parent"
                    elif not isinstance(layer, self.conv1d):  # which is replaced, not emptied
                        reasons.setdefault(names[layer], "by class")
                else:
                    break
            for layer in returned:
                del layer._parameters["weight"]
            for layer in filter(names.__contains__, module.modules()):
                if layer._parameters.was_asked and layer is not module:
                    reasons.setdefault(names[layer], "if present")
                layer._parameters.was_asked = False
        for module, weight in weights.items():
            module._parameters["weight"] = weight
        return reasons

    def _with_models(self, model: Any, module: Any) -> Iterator[tuple[Any, Any]]:
        """Each module with the innermost model around it."""
        model = module if isinstance(module, self.transformers.PreTrainedModel) else model
        for child in module.children():
            yield from self._with_models(model, child)
        yield model, module

    def _activation_scales(self, parameters: dict[str, tuple[str, bool]]) -> dict[str, int]:
        by_model_type = importlib.import_module("transformers.integrations.awq").AWQ_SCALES_MAPPINGS
        if not (layer_names := by_model_type.get(self.model.config.model_type)):
            return {}
        before, scales = f".{layer_names['layer_before_act']}.weight", {}
        for name, (parameter, _) in parameters.items():
            if name.endswith(before) and (
                layer := self.linears.get(parameter.removesuffix(".weight"))
            ):
                scales[f"{name.removesuffix(before)}.{layer_names['act']}.scales"] = (
                    layer.out_features
                )
        return scales


def _source_of_methods(kind: type) -> str:
    """Of those that a forward pass may call."""
    sources = []
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if (
            "init" not in name
            and "tie" not in name
            and method.__module__.startswith("transformers.models")
        ):
            with suppress(OSError):
                sources.append(inspect.getsource(method))
    return "\n".join(sources)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        answer = probe(*json.load(sys.stdin))
    json.dump(answer, sys.stdout)
