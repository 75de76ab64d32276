"""Which of a checkpoint's tensors make which parameter, and how, as transformers says."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers import modeling_gguf_pytorch_utils as gguf_tables
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations import gguf as gguf_rules

from ._tracing import Conversion


class Group(NamedTuple):
    """Tensors that are converted together."""

    names: list[str]
    convert: Conversion


def of_folder(model: Any, names: Collection[str], key_mapping: Any) -> dict[str, Group]:
    """By the first parameter that each makes. That of an unknown tensor is not the model's."""
    return _by_rules(model, names, get_model_conversion_mapping(model, key_mapping))


def of_gguf(model: Any, names: Collection[str], architecture: str) -> dict[str, Group]:
    """The same. transformers has rules for its newer architectures, and tables for the others."""
    if gguf_rules.is_gguf_arch_supported(architecture):
        rules = gguf_rules.get_gguf_conversion_mapping(architecture, model.config)
        return _by_rules(model, names, rules)
    kind = gguf_tables.TENSOR_PROCESSORS.get(architecture, gguf_tables.TensorProcessor)
    processor = kind(config=model.config.to_dict())
    table = _gguf_table(model, processor)
    members = defaultdict(list)
    for name in names:
        members[table.get(name) or table.get(name.removesuffix(".weight"), name)].append(name)
    convert = partial(_processed, processor, table)
    return {parameter: Group(names, convert) for parameter, names in members.items()}


def _gguf_table(model: Any, processor: Any) -> dict[str, str]:
    """transformers would build gguf's whole table again for each module. It is spared those in a
    block, since names that start there lack the block's number.
    """
    table: dict[str, str] = {}
    for name, module in model.named_modules():
        if not any(part.isdecimal() for part in name.split(".")):
            childless = SimpleNamespace(
                config=model.config, state_dict=module.state_dict, named_children=tuple
            )
            prefix = f"{name}." if name else ""
            entries = gguf_tables.get_gguf_hf_weights_map(childless, processor, qual_name=prefix)
            table = entries | table
    return table


def _processed(
    processor: Any, table: Mapping[str, str], tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    results: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        values, name, _ = processor.process(
            weights=tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy(),
            name=name,
            tensor_key_mapping=table,
            parsed_parameters={"tensors": results},
        )
        if name is not None:  # or the processor has entered it
            parameter = table.get(name) or table[name.removesuffix(".weight")]
            if "ffn_gate_inp_shexp" in name:  # transformers adds an axis that newer files have
                values = values.reshape(1, -1)
            results[parameter] = torch.from_numpy(values)
    return results


def _by_rules(model: Any, names: Collection[str], rules: list[Any]) -> dict[str, Group]:
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix, state = model.base_model_prefix, model.state_dict()
    members: dict[str, dict[str, str | None]] = defaultdict(dict)  # with the pattern that matched
    for name in sorted(names, key=loading.dot_natural_key):
        parameter, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if parameter not in state and name in state:
            parameter, pattern = name, None
        members[parameter][name] = pattern

    def convert(parameter: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        patterns = members[parameter]
        if None in patterns.values():
            if len(tensors) > 1:
                raise ValueError(f"{' and '.join(tensors)} are both {parameter}; remove one")
            return dict.fromkeys([parameter], *tensors.values())
        rule = copy.deepcopy(by_pattern[next(iter(patterns.values()))])
        for name, tensor in tensors.items():
            rule.add_tensor(parameter, name, patterns[name], tensor)
        results = rule.convert(parameter, model=model, config=model.config)
        return {name: made[0] if isinstance(made, list) else made for name, made in results.items()}

    return {name: Group(list(group), partial(convert, name)) for name, group in members.items()}
