"""PyTorch modules whose weights stay packed."""

from typing import Any

import torch

from ._array.assignment import asarray
from .weights import Encoded, wrap
from .weights._encoded import rebound

__all__ = ["Linear"]

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


class Linear(torch.nn.Module):
    """`x @ weight.T + bias`, for an encoded weight of shape (out, in).

    Each call decodes the weight to the dtype of `x`, into memory from PyTorch's allocator, and uses
    PyTorch's matrix product. The backward pass decodes it again, so no dense weight is kept. `x`
    and the bias get gradients, and the weight none.

    The scheme's tensors are in `state_dict`, and move with `.to(device)`, but are never cast.
    """

    def __init__(self, weight: Encoded, bias: Any = None) -> None:
        super().__init__()
        if not isinstance(weight, Encoded):
            raise TypeError(
                f"Linear: the weight is a {type(weight).__name__}; pass an Encoded, such as "
                "nl.weights.encode(weight, 'gguf:Q8_0') gives"
            )
        if weight.ndim != 2:
            raise ValueError(f"Linear: the weight has shape {weight.shape}, and not (out, in)")
        self.out_features, self.in_features = weight.shape
        self.scheme, self._encoded = weight.scheme, weight
        self._tensors = {name: _tensor(array) for name, array in weight.tensors.items()}
        if bias is not None:
            bias = bias if isinstance(bias, torch.Tensor) else _tensor(bias)
            if bias.shape != (self.out_features,):
                raise ValueError(
                    f"Linear: the bias has shape {tuple(bias.shape)}, but a weight of shape "
                    f"{weight.shape} needs ({self.out_features},)"
                )
            bias = bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        self.register_parameter("bias", bias)

    @property
    def encoded(self) -> Encoded:
        """The weight, where the module is now."""
        return self._encoded

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(x)
        self._check(x)
        if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu") and x.itemsize < 8:
            x = x.to(torch.get_autocast_dtype(kind))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return _Product.apply(x, bias, self._encoded)
        return torch.nn.functional.linear(x, _decoded(self._encoded, x), bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, scheme={self.scheme}"

    def _check(self, x: torch.Tensor) -> None:
        if x.dtype not in _DTYPES:
            raise TypeError(f"Linear: x is {x.dtype}; cast it to float32, bfloat16 or float16")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"Linear: x has shape {tuple(x.shape)}, but its last axis must have the weight's "
                f"{self.in_features} columns"
            )
        if x.device != (device := next(iter(self._tensors.values())).device):
            raise ValueError(f"Linear: x is on {x.device} and the weight on {device}; use .to()")

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`fn` is only asked where a tensor goes, since it may also cast."""
        first = next(iter(self._tensors.values()))
        if (device := fn(first.new_empty(0, dtype=torch.uint8)).device) != first.device:
            if device.type not in ("cpu", "cuda"):
                raise ValueError(f"Linear: a packed weight cannot go to {device}; use cpu or cuda")
            tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
            self._encoded = rebound(self._encoded, {n: asarray(t) for n, t in tensors.items()})
            self._tensors = tensors
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._tensors.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        """The tensors are replaced, since others may share them, or they may be a file's."""
        _, strict, missing, _, errors = others
        tensors = dict(self._tensors)
        for name, old in self._tensors.items():
            if (new := state.pop(prefix + name, None)) is not None:
                tensors[name] = new.detach().to(old.device, copy=True)
            elif strict:
                missing.append(prefix + name)
        try:
            self._hold(tensors)
        except (TypeError, ValueError) as error:
            errors.append(f"While loading {prefix or 'a Linear'}: {error}")
        super()._load_from_state_dict(state, prefix, *others)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_encoded": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_encoded"] != _PICKLE_VERSION:
            raise ValueError("this Linear was pickled by a newer ndlayout; upgrade it")
        super().__setstate__(state)
        self._hold(self._tensors)

    def _hold(self, tensors: dict[str, torch.Tensor]) -> None:
        self._encoded = wrap(self.scheme, tensors, (self.out_features, self.in_features))
        self._tensors = tensors


_PICKLE_VERSION = 1


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, weight: Encoded) -> Any:
        ctx.weight = weight
        return torch.nn.functional.linear(x, _decoded(weight, x), bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        of_x, of_bias, _ = ctx.needs_input_grad
        return (
            gradient @ _decoded(ctx.weight, gradient) if of_x else None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if of_bias else None,
            None,
        )


def _decoded(weight: Encoded, like: torch.Tensor) -> torch.Tensor:
    dense = like.new_empty(weight.shape)
    weight.decode(out=dense)
    return dense


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_dlpack(asarray(array))
