"""Fills a model that was built on the meta device. The world is closed: every tensor finds its
parameter, and every parameter its tensor.
"""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from .._array.assignment import asarray
from .._files.tensors import Tensor
from ._experts import adopt_stack, projections
from ._layers import adopt, can_adopt, is_conv1d
from ._naming import Group
from ._packing import listed
from ._tracing import Placed, traced


class UnmappedError(Exception):
    """The checkpoint and the model do not fit each other."""


def fill(
    model: Any,
    tensors: Mapping[str, Tensor],
    groups: Mapping[str, Group],
    activations: str | None,
    swaps_head: bool,
) -> list[str]:
    """Returns what to warn of. With `swaps_head`, the heads of the two need not fit."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        setattr(*_place(model, name), torch.empty_like(buffer, device="cpu"))
    expected = model.state_dict(keep_vars=True)
    left = {name: group for name, group in groups.items() if name not in expected}
    dropped = _old_head(groups, left) if swaps_head else []
    _check_claimed(model, tensors, {n: group for n, group in left.items() if n not in dropped})
    values, decoded = _converted(model, tensors, groups, expected)
    values |= (head := _new_head(model, values, expected) if swaps_head else {})
    model.initialize_weights()  # the buffers and a new head; all else is on the meta device
    decoded += _assign(model, values, expected, activations)
    _check_stacks_alike(model)
    notes = {
        "cannot stay packed here, and were decoded": decoded,
        "belong to another head, and were left out": dropped,
        "are not in the checkpoint, so start at random and need training": list(head),
    }
    return [f"{listed(names)} {note}" for note, names in notes.items() if names]


def _old_head(groups: Mapping[str, Group], left: Mapping[str, Group]) -> list[str]:
    """Those of `left` whose tensors' names start as no used one's does, as `lm_head.` would."""

    def roots(group: Group) -> set[str]:
        return {name.partition(".")[0] for name in group.names}

    used = {root for name, group in groups.items() if name not in left for root in roots(group)}
    return [name for name, group in left.items() if not roots(group) & used]


def _new_head(model: Any, values: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Gives memory to the unfilled parameters that come after the base model's last layer."""
    settled = {id(expected[name]) for name in values}
    settled |= {
        id(p) for n, p in model.base_model.named_parameters() if not n.startswith("pooler.")
    }
    head = {
        name: torch.nn.Parameter(torch.zeros_like(old, device="cpu"))
        for name, old in model.named_parameters()
        if id(old) not in settled
    }
    for name, parameter in head.items():
        setattr(*_place(model, name), parameter)
    return head


def _converted(
    model: Any,
    tensors: Mapping[str, Tensor],
    groups: Mapping[str, Group],
    expected: Mapping[str, Any],
) -> tuple[dict[str, Any], list[str]]:
    """Each parameter's tensor or `Placed`, and the names of those that had to be decoded."""
    values: dict[str, Any] = {}
    decoded: list[str] = []
    for parameter, (names, convert) in groups.items():
        if parameter not in expected:
            continue
        members = {name: tensors[name] for name in names}
        made: Any = traced(convert, members)
        if made is None:
            if any(tensor.weight for tensor in members.values()):
                _check_may_decode(model, parameter, expected[parameter])
                decoded.append(parameter)
            made = convert({name: dense(tensor) for name, tensor in members.items()})
        for name, value in made.items():
            _check_shape(name, value, expected, names)
        values |= made
    return values, decoded


def _sources(model: Any, values: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, str]:
    """A tied parameter is one object under several names, of which a checkpoint may have one."""
    by_identity = {id(expected[name]): name for name in values}
    sources = {n: n if n in values else by_identity.get(id(old)) for n, old in expected.items()}
    _check_filled(model, [name for name, source in sources.items() if not source])
    return {name: source for name, source in sources.items() if source}


def _assign(
    model: Any, values: dict[str, Any], expected: Mapping[str, Any], activations: str | None
) -> list[str]:
    """Returns the names of those whose modules take no packed weight."""
    decoded = []
    precise = [p.replace("*", ".*") for p in model._get_dtype_plan(model.config.dtype)]
    for name, source in _sources(model, values, expected).items():
        old, value = expected[name], values[source]
        dtype = torch.float32 if any(re.search(p, name) for p in precise) else old.dtype
        if isinstance(value, Placed):
            if _adopted(*_place(model, name), value, dtype, activations):
                continue
            _check_may_decode(model, name, old)
            decoded.append(name)
            matrix = value.parts[0][0].rows(None, dtype)
            value = matrix.T if value.is_transposed else matrix
        if not isinstance(value, torch.nn.Parameter):
            value = value.to(dtype if old.is_floating_point() else old.dtype).contiguous()
            if isinstance(old, torch.nn.Parameter):
                value = torch.nn.Parameter(value, old.requires_grad)
            if not isinstance(values[source], Placed):
                values[source] = value
        setattr(*_place(model, name), value)
    return decoded


def dense(tensor: Tensor) -> torch.Tensor:
    """A copy of its values, since PyTorch would write to a mapped file's."""
    values = tensor.source.whole() if tensor.weight else tensor.fetch()
    return torch.from_dlpack(asarray(values).to("C", copy=True))


def _place(model: Any, name: str) -> tuple[Any, str]:
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def _adopted(
    module: Any, name: str, placed: Placed, dtype: torch.dtype, activations: str | None
) -> bool:
    if len(placed.shape) == 3:
        if fits := name in projections(module) and module.is_transposed == placed.is_transposed:
            adopt_stack(module, name, placed.parts, dtype, activations)
    elif fits := can_adopt(module, name) and is_conv1d(module) == placed.is_transposed:
        adopt(module, placed.parts[0][0], dtype, activations)
    return bool(fits)


def _check_stacks_alike(model: Any) -> None:
    for name, module in model.named_modules():
        stacks = [getattr(module, stack) for stack in projections(module)]
        if len({isinstance(stack, torch.Tensor) for stack in stacks}) > 1:
            raise UnmappedError(f"only some projections of {name} are packed; pack all or none")


def _check_may_decode(model: Any, name: str, parameter: torch.Tensor) -> None:
    """Stacks of experts are nearly the whole model."""
    if parameter.ndim > 2:
        raise UnmappedError(
            f"{type(_place(model, name)[0]).__name__} cannot use {name} packed as it is stored; "
            "decode the checkpoint with `ndlayout convert --decode`"
        )


def _check_shape(name: str, value: Any, expected: Mapping[str, Any], sources: list[str]) -> None:
    shape = tuple(expected[name].shape) if name in expected else None
    if tuple(value.shape) != shape:
        raise UnmappedError(
            f"{listed(sources)} would give {name} the shape {tuple(value.shape)}, but the config "
            f"gives it {shape}; pass the original model's config=, or the setting that differs"
        )


def _check_claimed(model: Any, tensors: Mapping[str, Tensor], left: Mapping[str, Group]) -> None:
    names = [
        name
        for parameter in _without_harmless(model, unexpected=set(left)).unexpected_keys
        for name in left[parameter].names
        # AutoGPTQ writes a bias of zeros for a layer that has none.
        if not name.endswith(".bias") or dense(tensors[name]).any()
    ]
    if names:
        raise UnmappedError(
            f"transformers knows no parameter for the tensors {listed(sorted(names))}; pass "
            "the original model's config=, or architectures= if they are another head's"
        )


def _check_filled(model: Any, names: list[str]) -> None:
    needed = _without_harmless(model, missing=set(names)).missing_keys
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if names := [name for name in names if name in needed or name in parameters]:
        raise UnmappedError(
            f"no tensor fills the parameters {listed(names)}; add the files that have them, or "
            "pass the original model's config="
        )


def _without_harmless(model: Any, missing: Any = (), unexpected: Any = ()) -> Any:
    keys = SimpleNamespace(missing_keys=missing, unexpected_keys=unexpected)
    model._adjust_missing_and_unexpected_keys(keys)
    return keys
