"""PyTorch modules whose weights stay packed."""

from collections.abc import Mapping
from typing import Any

import torch

from ._array.assignment import asarray
from ._core import READ_ONLY
from ._cuda import streams
from .weights import Encoded, wrap
from .weights._encoded import overwrite

__all__ = ["Linear"]

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_PICKLE_VERSION = 1
_SCHEME = "packed_as"  # a key of `state_dict`, since several schemes have tensors that look alike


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
        self.scheme = weight.scheme
        self._hold(weight)
        if isinstance(bias, bool):
            raise TypeError(f"Linear: bias={bias} has no values; pass a tensor, or None for none")
        if bias is not None:
            if not isinstance(bias, torch.Tensor):
                bias = torch.from_dlpack(asarray(bias, copy=True))
            if bias.shape != (self.out_features,):
                raise ValueError(
                    f"Linear: the bias has shape {tuple(bias.shape)}, but a weight of shape "
                    f"{weight.shape} needs ({self.out_features},)"
                )
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.to(self._device))
            if bias.device != self._device:
                raise ValueError(
                    f"Linear: the bias is on {bias.device} and the weight on {self._device}"
                )
        self.register_parameter("bias", bias)

    @property
    def encoded(self) -> Encoded:
        """The weight, where the module is now."""
        return self._encoded

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._product)(x)
        return self._product(x)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, scheme={self.scheme}"

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        # Not in `forward`, where the compiler of PyTorch 2.11 says that it is exporting.
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise TypeError(
                "Linear: a packed weight cannot be traced or exported; use torch.nn.Linear with "
                "torch.from_dlpack(layer.encoded.decode())"
            )
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"Linear: x is a {type(x).__name__}; pass torch.from_dlpack(x)")
        if x.dtype not in _DTYPES:
            raise TypeError(f"Linear: x is {x.dtype}; cast it to float32, bfloat16 or float16")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"Linear: x has shape {tuple(x.shape)}, but its last axis must have the weight's "
                f"{self.in_features} columns"
            )
        if x.device != self._device:
            raise ValueError(
                f"Linear: x is on {x.device} and the weight on {self._device}; use .to()"
            )
        if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu") and x.itemsize < 8:
            x = x.to(torch.get_autocast_dtype(kind))
        bias = None if (parameter := self.bias) is None else parameter.to(x.dtype)
        needs_grad = x.requires_grad or (bias is not None and bias.requires_grad)
        if needs_grad and torch.is_grad_enabled():
            return _Product.apply(x, bias, self._encoded)
        return torch.nn.functional.linear(x, _decoded(self._encoded, x), bias)

    # The weight is no buffer, since PyTorch casts those, and moves their memory to share it.

    def _hold(self, weight: Encoded) -> None:
        self._encoded, self._device = weight, torch.device(weight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_encoded" in vars(self) and name in (*self._encoded.tensors, _SCHEME):
            raise AttributeError(
                f"Linear: {name} is part of the packed weight; use load_state_dict"
            )
        super().__setattr__(name, value)

    def _copy_of(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Encoded:
        copies = {name: asarray(tensor.cpu(), copy=True) for name, tensor in tensors.items()}
        weight = wrap(self.scheme, copies, (self.out_features, self.in_features))
        return weight.to_device(device)

    def _tensors(self) -> dict[str, torch.Tensor]:
        """PyTorch would write to a mapped file's, so those are copies."""
        arrays = {name: asarray(tensor) for name, tensor in self._encoded.tensors.items()}
        return {
            name: torch.from_dlpack(array.copy() if array._flags & READ_ONLY else array)
            for name, array in arrays.items()
        }

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        device = fn(torch.empty(0, dtype=torch.uint8, device=self._device)).device
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"Linear: a packed weight cannot go to {device}; use cpu or cuda")
        self._hold(self._encoded.to_device(device))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._tensors().items()})
        name = torch.tensor(list(self.scheme.encode()), dtype=torch.uint8, device="cpu")
        destination[prefix + _SCHEME] = name.to(self._device)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        """On a GPU it loads in place, for CUDA graphs. On the host the weight may be a file's."""
        _, _, missing, unexpected, errors = others
        super()._load_from_state_dict(state, prefix, *others)
        keys = {prefix + name: name for name in (*self._encoded.tensors, _SCHEME)}
        unexpected[:] = [key for key in unexpected if key not in keys]
        missing += [key for key in keys if key not in state]
        given = {name: state[key] for key, name in keys.items() if key in state}
        try:
            saved = bytes(given.pop(_SCHEME).tolist()).decode() if _SCHEME in given else self.scheme
            if saved != self.scheme:
                raise ValueError(f"the weight is {saved!r}, and the layer's is {self.scheme!r}")
            if given:
                whole = given if len(given) == len(keys) - 1 else self._tensors() | given
                weight = self._copy_of(whole, self._device)
                if weight.device == "cpu" or not overwrite(self._encoded, weight):
                    self._hold(weight)
        except (TypeError, ValueError) as error:
            errors.append(f"While loading {prefix or 'a Linear'}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_encoded": _PICKLE_VERSION, "_tensors": self._tensors()}
        del state["_device"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_encoded"] != _PICKLE_VERSION:
            raise ValueError("this Linear was pickled by a newer ndlayout; upgrade it")
        super().__setstate__({k: v for k, v in state.items() if k not in ("_encoded", "_tensors")})
        tensors = state["_tensors"]
        self._hold(self._copy_of(tensors, next(iter(tensors.values())).device))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, weight: Encoded) -> Any:
        ctx.weight = weight
        # Autograd would forbid changing a view in place, as this can be.
        return torch.nn.functional.linear(x, _decoded(weight, x), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        of_x, of_bias, _ = ctx.needs_input_grad
        return (
            gradient @ _decoded(ctx.weight, gradient) if of_x else None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if of_bias else None,
            None,
        )


def _decoded(weight: Encoded, like: torch.Tensor) -> torch.Tensor:
    """On PyTorch's stream, where the product will be, whichever has been chosen."""
    dense, token = like.new_empty(weight.shape), streams.chosen.set({})
    try:
        weight.decode(out=dense)
    finally:
        streams.chosen.reset(token)
    return dense
