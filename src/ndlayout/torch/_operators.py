"""The products as PyTorch's compiler and autograd see them.

An operator takes only tensors, so a weight travels as its *key*: a tensor with one random number.
That is an input of a graph, so like layers share their graphs.
"""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..weights import Encoded
from . import _compute


class _Number(np.ndarray):
    """A key's memory, so the weight lives for as long as any tensor of the key does."""

    weight: Encoded


_NUMBERS = weakref.WeakValueDictionary[int, _Number]()


def key_of(weight: Encoded) -> torch.Tensor:
    number = np.array([secrets.randbits(63)], np.int64).view(_Number)
    number.weight = weight
    _NUMBERS[number.item()] = number
    with torch.inference_mode(False):  # or a compiled backward pass could not save it
        return torch.from_numpy(number)


def _weight_of(key: torch.Tensor) -> Encoded:
    if (number := _NUMBERS.get(key.item())) is None:
        raise RuntimeError("this packed weight is gone; keep its layer until the backward pass")
    return number.weight


def _product(x: torch.Tensor, keys: Sequence[torch.Tensor], *others: Any) -> torch.Tensor:
    return _compute.product(x, [*map(_weight_of, keys)], *others)


def _fake_product(x: Any, keys: Any, bias: Any, experts: Any, size: int, *others: Any) -> Any:
    _check_not_exported()
    return x.new_empty((*(x.shape[:-1] if experts is None else experts.shape), size))


def _rows(key: Any, ids: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return _compute.rows(_weight_of(key), ids, dtype, device)


def _fake_rows(key: Any, ids: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    _check_not_exported()
    shape = shape if ids is None else (*ids.shape, *shape[1:])
    return torch.empty(shape, dtype=dtype, device=device)


def _check_not_exported() -> None:
    # Not in traced code, where the compiler of PyTorch 2.11 always says that it is exporting.
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise TypeError(
            "a packed weight cannot be traced or exported; use torch.compile, or a dense layer "
            "with torch.from_dlpack(layer.encoded.decode())"
        )


_LIBRARY = torch.library.Library("ndlayout", "DEF")
_LIBRARY.define(
    "product(Tensor x, Tensor[] keys, Tensor? bias, Tensor? experts, SymInt size, bool backward, "
    "str? activations) -> Tensor"
)
_LIBRARY.define(
    "rows(Tensor key, Tensor? ids, SymInt[] shape, ScalarType dtype, Device device) -> Tensor"
)
for _name, _real, _fake in ("product", _product, _fake_product), ("rows", _rows, _fake_rows):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ndlayout::{_name}", _fake, lib=_LIBRARY)


def _is_watched(operand: torch.Tensor) -> bool:
    """Whether anything needs to see an operator. Otherwise the dispatcher would only cost time."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._is_tracing():
        _check_not_exported()
    return type(operand) is not torch.Tensor or torch._C._len_torch_dispatch_stack() > 0


def rows(
    key: torch.Tensor,
    ids: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """`_compute.rows`, of a weight of that shape."""
    run = torch.ops.ndlayout.rows.default if _is_watched(key if ids is None else ids) else _rows
    return run(key, ids, shape, dtype, device)


def product(
    x: torch.Tensor,
    keys: Sequence[torch.Tensor],
    bias: torch.Tensor | None,
    experts: torch.Tensor | None,
    size: int,
    backward: bool,
    activations: str | None,
) -> torch.Tensor:
    """`_compute.product`, with autocast and gradients."""
    if torch._C._is_any_autocast_enabled() and not backward:
        kind = x.device.type
        if torch.is_autocast_enabled(kind) and x.dtype is not torch.float64:
            x = x.to(torch.get_autocast_dtype(kind))
    if bias is not None and bias.dtype is not x.dtype:
        bias = bias.to(x.dtype)
    needs_grad = torch.is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )
    # The Function refuses a tangent, which would otherwise be lost.
    run = _Product.apply if needs_grad or forward_ad._current_level >= 0 else _runner(x)
    return run(x, keys, bias, experts, size, backward, activations)


def _runner(x: torch.Tensor) -> Any:
    return torch.ops.ndlayout.product.default if _is_watched(x) else _product


class _Product(torch.autograd.Function):
    """It saves no values: only the keys, and the experts' indices."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Any,
        keys: Any,
        bias: Any,
        experts: Any,
        size: int,
        backward: bool,
        activations: str | None,
    ) -> Any:
        ctx.keys, ctx.shape, ctx.was_backward = keys, x.shape, backward
        ctx.save_for_backward(experts)
        return _runner(x)(x, keys, bias, experts, size, backward, activations)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            (experts,), size = ctx.saved_tensors, ctx.shape[-1]
            of_x = product(gradient, ctx.keys, None, experts, size, not ctx.was_backward, None)
            of_x = of_x.sum_to_size(ctx.shape)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_x, None, of_bias, None, None, None, None
