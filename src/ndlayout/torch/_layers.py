"""Modules over a packed weight."""

import sys
from functools import cache
from typing import Any

import torch

from .._array.assignment import asarray
from ..weights import Encoded
from ._hosting import prepare_transformers
from ._packed import Packed
from ._stand_ins import Frozen, Values, refuse_write

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_PICKLE_VERSION = 2


class Layer(torch.nn.Module):
    """Holds a packed weight: moves, saves and loads it. Pickles name this class."""

    _packed: Packed

    def __init__(self, packed: Packed, dtype: torch.dtype | None = None) -> None:
        torch.nn.Module.__init__(self)  # that of a dense layer would make its weight
        self._hold(packed, dtype)

    def _hold(self, packed: Packed, dtype: torch.dtype | None) -> None:
        prepare_transformers(Layer)
        self._packed = packed
        self.frozen = Frozen(torch.empty(0, dtype=dtype, device=packed.device), False)

    @property
    def encoded(self) -> Encoded:
        """The weight as it is stored, where the module is now."""
        return self._packed.encoded

    @property
    def scheme(self) -> str:
        """The name of the weight's scheme."""
        return self._packed.encoded.scheme

    @property
    def weight(self) -> torch.Tensor:
        """A read-only tensor, which is decoded whenever its values are used.

        Assigning that of another packed layer ties the two.
        """
        return self._packed.as_tensor(self.frozen.dtype)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"scheme={self.scheme}"]))

    def __setattr__(self, name: str, value: Any) -> None:
        packed = vars(self).get("_packed")
        if packed and name == "weight" and name not in self._parameters:
            tied = value.packed if isinstance(value, Values) else None
            if not tied or (tied.shape, tied.device) != (packed.shape, packed.device):
                refuse_write("assigning anything but a packed weight of its shape and device")
            name, value = "_packed", tied
        elif packed and name in packed.names():
            raise AttributeError(f"{name} is part of the packed weight; use load_state_dict")
        super().__setattr__(name, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        moved = fn(torch.empty(0, dtype=self.frozen.dtype, device=self._packed.device))
        if moved.device.type not in ("cpu", "cuda"):
            raise ValueError(f"a packed weight cannot go to {moved.device}; use cpu or cuda")
        self._packed.move(moved.device)
        super()._apply(fn, recurse)
        if not isinstance(self.frozen, Frozen):  # PyTorch may have made a new Parameter
            self._hold(self._packed, moved.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self._packed.state().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}frozen"]

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        _, _, missing, unexpected, errors = others
        super()._load_from_state_dict(state, prefix, *others)
        keys = {prefix + name: name for name in self._packed.names()}
        unexpected[:] = [key for key in unexpected if key not in keys]
        missing[:] = [key for key in missing if key != f"{prefix}frozen"]
        missing += [key for key in keys if key not in state]
        try:
            if tensors := {name: state[key] for key, name in keys.items() if key in state}:
                self._packed.load(tensors)
            elif f"{prefix}weight" in state:  # which strict=False would pass over
                raise ValueError("the weight is dense, and the layer's packed; load it, then pack")
        except (TypeError, ValueError) as error:
            errors.append(f"While loading {prefix or type(self).__name__}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_encoded": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("_encoded")) > _PICKLE_VERSION:
            raise ValueError("this layer was pickled by a newer ndlayout; upgrade it")
        if version == 1:  # a Linear with its tensors
            state |= {"_packed": Packed.__new__(Packed), "activations": None}
            shape = state["out_features"], state["in_features"]
            state["_packed"].__setstate__((state.pop("scheme"), state.pop("_tensors"), shape, {}))
        super().__setstate__(state)
        typed = self._parameters.get("frozen", self._parameters.get("bias"))
        self._hold(self._packed, None if typed is None else typed.dtype)


class Linear(Layer, torch.nn.Linear):
    """`x @ weight.T + bias`, for an encoded weight of shape (out, in).

    `x` and the bias get gradients, and no dense weight is kept for them. `activations="int8"`
    rounds `x` as ggml does, which is faster on a CPU.

    The scheme's tensors are in `state_dict`, and move with `.to(device)`, but are never cast.
    """

    def __init__(
        self, weight: Encoded, bias: Any = None, *, activations: str | None = None
    ) -> None:
        check_activations("Linear", activations)
        packed = _matrix("Linear", weight, "(out, in)")
        if isinstance(bias, bool):
            raise TypeError(f"Linear: bias={bias} has no values; pass a tensor, or None for none")
        if bias is not None:
            if not isinstance(bias, torch.Tensor):
                bias = torch.from_dlpack(asarray(bias, copy=True))
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"Linear: the bias has shape {tuple(bias.shape)}, but a weight of shape "
                    f"{weight.shape} needs {weight.shape[:1]}"
                )
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.to(packed.device))
            if bias.device != packed.device:
                raise ValueError(
                    f"Linear: the bias is on {bias.device} and the weight on {packed.device}"
                )
        super().__init__(packed, None if bias is None else bias.dtype)
        self.out_features, self.in_features = weight.shape
        self.activations = activations
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        packed = self._packed
        _check_input("Linear", input, _DTYPES, "float32, bfloat16 or float16", packed)
        if not input.ndim or input.shape[-1] != self.in_features:
            raise ValueError(
                f"Linear: the input has shape {tuple(input.shape)}, but its last axis must have "
                f"the weight's {self.in_features} columns"
            )
        return packed.linear(input, self.bias, self.activations)


class Embedding(Layer, torch.nn.Embedding):
    """The rows of an encoded weight that the input's indices choose. Only those are decoded.

    They have `dtype`, by default PyTorch's, which `.to()` changes.
    """

    def __init__(self, weight: Encoded, *, dtype: torch.dtype | None = None) -> None:
        if dtype not in (None, *_DTYPES):
            raise TypeError(f"Embedding: dtype is {dtype!r}; pass one such as torch.float32")
        super().__init__(_matrix("Embedding", weight, "(rows, columns)"), dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = self.max_norm = None
        self.norm_type, self.scale_grad_by_freq, self.sparse = 2.0, False, False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _check_input("Embedding", input, (torch.int64, torch.int32), "int64", self._packed)
        return self._packed.rows(input, self.frozen.dtype)


def check_model(operation: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"{operation}: the model is a {type(model).__name__}; pass a torch.nn.Module"
        )


def check_activations(operation: str, activations: object) -> None:
    if activations not in (None, "int8"):
        raise ValueError(f"{operation}: activations is {activations!r}; pass 'int8' or None")


def is_conv1d(module: torch.nn.Module) -> bool:
    """transformers' linear layer whose weight is (in, out)."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def can_adopt(module: torch.nn.Module, name: str) -> bool:
    """Whether a packed weight can take the place of this parameter."""
    if name != "weight":
        return False
    if isinstance(module, torch.nn.Embedding):
        return module.max_norm is None  # which writes to the weight
    return is_linear(module)


def adopt(module: Any, packed: Packed, dtype: torch.dtype, activations: str | None) -> None:
    """Makes a dense layer a packed one in place, so its hooks and all references to it stay."""
    ours = Embedding if isinstance(module, torch.nn.Embedding) else Linear
    is_plain = is_conv1d(module) or type(module) in (torch.nn.Linear, torch.nn.Embedding)
    del module.weight
    # A subclass keeps its own code, whose `super().forward` is then ours.
    module.__class__ = ours if is_plain else mixed(module.__class__, ours)
    module._hold(packed, dtype)
    if ours is Linear:
        module.out_features, module.in_features = packed.shape
        module.activations = activations


@cache
def mixed(*bases: type) -> type:
    """A class with these bases, named as the one that is not ours."""

    def reduce(module: Any, protocol: int) -> Any:
        return new_mixed, bases, module.__getstate__()

    name = next(base.__name__ for base in bases if not base.__module__.startswith(__package__))
    return type(name, bases, {"__reduce_ex__": reduce})


def new_mixed(*bases: type) -> Any:
    """Pickles name this function."""
    return object.__new__(mixed(*bases))


def _matrix(operation: str, weight: Encoded, axes: str) -> Packed:
    if not isinstance(weight, Encoded):
        gradient = getattr(weight, "requires_grad", False)
        raise TypeError(
            f"{operation}: the weight is a {type(weight).__name__}"
            f"{' that asks for a gradient, which a packed one cannot have' if gradient else ''}; "
            "pass an Encoded, such as nl.weights.encode(weight, 'gguf:Q8_0') gives"
        )
    if weight.ndim != 2:
        raise ValueError(f"{operation}: the weight has shape {weight.shape}, and not {axes}")
    return Packed(weight)


def _check_input(operation: str, x: Any, dtypes: Any, usual: str, packed: Packed) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{operation}: the input is a {type(x).__name__}; use torch.from_dlpack")
    if x.dtype not in dtypes:
        raise TypeError(f"{operation}: the input is {x.dtype}; cast it to {usual}")
    if x.device != packed.device:
        raise ValueError(
            f"{operation}: the input is on {x.device} and the weight on {packed.device}; use .to()"
        )
