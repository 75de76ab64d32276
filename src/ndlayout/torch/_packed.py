"""A layer's weight, and its state."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from .._array.assignment import asarray
from .._core import READ_ONLY
from ..weights import Encoded, wrap
from ..weights._encoded import overwrite
from . import _operators
from ._stand_ins import Values

SCHEME = "packed_as"  # a key of the state, since several schemes have tensors that look alike


class Packed:
    """Tied layers share one, which changes in place as a Parameter does. Pickles name this class.

    A file may hold a weight otherwise than its model does. So that it can stay mapped, a product
    then applies these `adjustments`, in this order:

    - `input_order`: the input's column for each stored column;
    - `input_scales`: a factor for each stored column;
    - `output_order`: the stored row for each output.
    """

    def __init__(self, encoded: Encoded, **adjustments: torch.Tensor) -> None:
        self._hold(encoded, adjustments)

    def _hold(self, encoded: Encoded, adjustments: Mapping[str, torch.Tensor]) -> None:
        self.encoded, self.device = encoded, torch.device(encoded.device)
        self.key, self.stored_shape = _operators.key_of(encoded), encoded.shape
        self.adjustments = {name: tensor.to(self.device) for name, tensor in adjustments.items()}
        *stack, rows, columns = encoded.shape
        self.shape = *stack, len(adjustments.get("output_order", range(rows))), columns
        self._shown = weakref.WeakValueDictionary[torch.dtype, Values]()

    def linear(self, x: torch.Tensor, bias: Any, activations: str | None) -> torch.Tensor:
        adjustments, size = self.adjustments, self.stored_shape[0]
        if "input_order" in adjustments:
            x = x.index_select(-1, adjustments["input_order"])
        if "input_scales" in adjustments:
            x = (x * adjustments["input_scales"]).to(x.dtype)
        if "output_order" not in adjustments:
            return _operators.product(x, [self.key], bias, None, size, False, activations)
        y = _operators.product(x, [self.key], None, None, size, False, activations)
        y = y.gather(-1, adjustments["output_order"].expand(*y.shape[:-1], -1))
        return y if bias is None else y + bias.to(y.dtype)

    def rows(self, ids: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """The values of those rows, or of all."""
        return _rows(self.key, self.stored_shape, self.device, self.adjustments, ids, dtype)

    def as_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        if torch.compiler.is_compiling():  # which drops the decoding if no value is used
            return self.rows(None, dtype)
        if (values := self._shown.get(dtype)) is None:
            read = partial(_rows, self.key, self.stored_shape, self.device, self.adjustments)
            meta = torch.empty(self.shape, dtype=dtype, device="meta")
            values = self._shown[dtype] = Values.like(meta, self.device, partial(read, None, dtype))
            values.packed = self
        return values

    def move(self, device: torch.device) -> None:
        if (moved := self.encoded.to_device(device)) is not self.encoded:
            self._hold(moved, self.adjustments)

    def names(self) -> list[str]:
        """The keys of its state."""
        return [*self.encoded.tensors, *self.adjustments, SCHEME]

    def state(self) -> dict[str, torch.Tensor]:
        scheme = torch.tensor(list(self.encoded.scheme.encode()), dtype=torch.uint8, device="cpu")
        return self._tensors() | self.adjustments | {SCHEME: scheme.to(self.device)}

    def load(self, state: Mapping[str, torch.Tensor]) -> None:
        """On a GPU it loads in place, for CUDA graphs. On the host the weight may be a file's."""
        scheme, shape = self.encoded.scheme, self.stored_shape
        if SCHEME in state and (saved := bytes(state[SCHEME].tolist()).decode()) != scheme:
            raise ValueError(f"the weight is {saved!r}, and the layer's is {scheme!r}")
        adjustments = {name: state.get(name, old) for name, old in self.adjustments.items()}
        for name, new in adjustments.items():
            if new.shape != (old := self.adjustments[name]).shape:
                raise ValueError(f"{name} has shape {tuple(new.shape)}, not {tuple(old.shape)}")
        names, encoded = self.encoded.tensors.keys(), self.encoded
        if tensors := {name: state[name] for name in names if name in state}:
            whole = tensors if len(tensors) == len(names) else self._tensors() | tensors
            encoded = _copy_of(scheme, whole, shape, self.device)
        if encoded.device == "cpu" or not overwrite(self.encoded, encoded):
            self._hold(encoded, {name: tensor.clone() for name, tensor in adjustments.items()})
        else:
            for name, new in adjustments.items():
                self.adjustments[name].copy_(new)

    def _tensors(self) -> dict[str, torch.Tensor]:
        """PyTorch would write to a mapped file's, so those are copies."""
        arrays = {name: asarray(tensor) for name, tensor in self.encoded.tensors.items()}
        return {
            name: torch.from_dlpack(array.copy() if array._flags & READ_ONLY else array)
            for name, array in arrays.items()
        }

    def __getstate__(self) -> tuple[Any, ...]:
        return self.encoded.scheme, self._tensors(), self.stored_shape, self.adjustments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        scheme, tensors, shape, adjustments = state
        device = next(iter(tensors.values())).device
        self._hold(_copy_of(scheme, tensors, shape, device), adjustments)


def _rows(
    key: torch.Tensor,
    shape: tuple[int, ...],
    device: torch.device,
    adjustments: Mapping[str, torch.Tensor],
    ids: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    if (order := adjustments.get("output_order")) is not None:
        ids = order if ids is None else order.index_select(0, ids.flatten()).view_as(ids)
    values = _operators.rows(key, ids, shape, dtype, device)
    if "input_scales" in adjustments:
        values = (values * adjustments["input_scales"]).to(dtype)
    if "input_order" in adjustments:
        values = values.index_select(-1, adjustments["input_order"].argsort())
    return values


def _copy_of(
    scheme: str, tensors: Mapping[str, torch.Tensor], shape: tuple[int, ...], device: torch.device
) -> Encoded:
    copies = {name: asarray(tensor.cpu(), copy=True) for name, tensor in tensors.items()}
    return wrap(scheme, copies, shape).to_device(device)
