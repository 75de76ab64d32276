"""A mixture's experts, for the modules that have transformers' interface for them."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _operators
from ._layers import Layer, mixed
from ._packed import Packed


class Stack(torch.nn.ModuleList):
    """One projection of all experts. Pickles name this class.

    Its parts, such as gate and up, lie one below the other. Each is one stack of matrices, or a
    matrix for each expert, as its file has it.
    """

    activations: str | None = None

    def forward(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        outputs = []
        for part in self:
            keys, size = [layer._packed.key for layer in part], part[0]._packed.shape[-2]
            outputs.append(
                _operators.product(x, keys, None, experts, size, False, self.activations)
            )
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


class Experts(torch.nn.Module):
    """Goes before the model's own class, which has the gate. Pickles name this class."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        up, down = projections(self)
        experts = top_k_index.flatten()
        hidden = self._project(up, hidden_states.unsqueeze(1), top_k_index).flatten(0, 1)
        y = self._project(down, _activated(self, hidden), experts)
        if self.has_post_expert_norm:
            y = self._apply_post_expert_norm(y, experts)
        y = y.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)
        return y.sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        y = getattr(self, name)(x, experts)
        return y + getattr(self, f"{name}_bias")[experts] if self.has_bias else y


def projections(module: Any) -> tuple[str, ...]:
    """The names of its stacks, if it has the interface."""
    if not all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate")):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def input_of_down(module: Any, x: torch.Tensor, expert: int) -> torch.Tensor:
    """For tokens that go to that expert. The module may be dense or packed."""
    up, _ = projections(module)
    if isinstance(module, Experts):
        return _activated(
            module, module._project(up, x, x.new_full(x.shape[:1], expert, dtype=torch.int64))
        )
    weight = getattr(module, up)[expert]
    y = x @ (weight if module.is_transposed else weight.T)
    return _activated(module, y + getattr(module, f"{up}_bias")[expert] if module.has_bias else y)


def _activated(module: Any, y: torch.Tensor) -> torch.Tensor:
    return module._apply_gate(y) if module.has_gate else module.act_fn(y)


def adopt_stack(
    module: Any,
    name: str,
    parts: Sequence[Sequence[Packed]],
    dtype: torch.dtype,
    activations: str | None,
) -> None:
    stack = Stack(torch.nn.ModuleList(Layer(packed, dtype) for packed in part) for part in parts)
    stack.activations = activations
    delattr(module, name)
    module.add_module(name, stack)
    if not isinstance(module, Experts):
        module.__class__ = mixed(Experts, module.__class__)
