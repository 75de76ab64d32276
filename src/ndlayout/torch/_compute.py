"""Products and decoding, from plain tensors to plain tensors. Autograd sees none of it."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from .._array.array import Array
from .._array.assignment import asarray
from .._core import ArrayType, on_team, owned_by, view
from .._cuda import streams
from .._dtypes import resolve
from .._layout import Layout
from .._program.arrays import array_type
from ..weights import Encoded

_FEW_TOKENS = 8  # for each matrix; with more, a GPU is quicker to decode it for its tensor cores


def _openmp() -> int:
    """The address of `GOMP_parallel` in the runtime that PyTorch links to, or 0."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0


class _Team(ctypes.Structure):
    """As in workers.h."""

    _fields_ = ("parallel", ctypes.c_void_p), ("threads", ctypes.c_int)


_teams: dict[int, _Team] = {}  # by size. They are never freed, since other threads may be using one


def _team() -> int:
    """Its address. Asking for the size also gives a new thread's OpenMP team that size."""
    if (threads := torch.get_num_threads()) not in _teams:
        _teams.setdefault(threads, _Team(_openmp(), threads))
    return ctypes.addressof(_teams[threads])


def product(
    x: torch.Tensor,
    weights: Sequence[Encoded],
    bias: torch.Tensor | None,
    experts: torch.Tensor | None,
    size: int,
    backward: bool,
    activations: str | None,
) -> torch.Tensor:
    """`x @ weight.T + bias`, or `x @ weight` if `backward`, with `size` columns.

    `experts` has the result's leading axes, and chooses from one stack, or among `weights`.
    """
    weight = weights[0]
    leading = x.shape[:-1] if experts is None else experts.shape
    matrices = len(weight) if weight.ndim == 3 else 1
    is_quicker = x.is_cpu or (not backward and 0 < leading.numel() <= _FEW_TOKENS * matrices)
    has_kernel = is_quicker and x.dtype is not torch.float64
    if experts is not None and not (has_kernel and weight.ndim == 3):
        return _by_expert(x, weights, experts, size, backward, activations)
    if not has_kernel:
        return _dense_product(x, rows(weight, None, x.dtype, x.device), bias, backward)
    if not x.is_cpu:
        y, bias = x.new_empty((*leading, size)), None if bias is None else bias.detach()
        _on_pytorchs_stream(weight.linear, x.detach(), bias, experts=experts, out=y)
        return y
    chosen = None if experts is None else _array(experts)
    if backward:
        y = on_team(_team(), Encoded.matmul, weight, _array(x), experts=chosen)
    else:
        operands = _array(x), None if bias is None else _array(bias)
        y = on_team(
            _team(), Encoded.linear, weight, *operands, experts=chosen, activations=activations
        )
    return _tensor(y, x.dtype)


def rows(
    weight: Encoded, ids: torch.Tensor | None, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Those that `ids` choose along the first axis, or all."""
    if ids is not None and device.type != "cpu":  # a negative index must fail, without a wait
        ids = ids.where(ids >= 0, len(weight))
    elif ids is not None and ids.numel() and (least := int(ids.min())) < 0:
        raise IndexError(f"index {least} is negative; the weight has rows 0 to {len(weight) - 1}")
    shape = weight.shape if ids is None else (*ids.shape, *weight.shape[1:])
    values = torch.empty(shape, dtype=dtype, device=device)
    _on_pytorchs_stream(on_team, _team(), _decode, weight, ids, values)
    return values


def _on_pytorchs_stream(function: Callable[..., object], *args: Any, **options: Any) -> None:
    """There the values will be used, whichever stream has been chosen."""
    token = streams.chosen.set({})
    try:
        function(*args, **options)
    finally:
        streams.chosen.reset(token)


def _decode(weight: Encoded, ids: torch.Tensor | None, out: torch.Tensor) -> None:
    if ids is None:
        weight.decode(out=out)
    elif ids.numel() and out.is_cpu:
        _array(out)[...] = weight[_array(ids)]
    elif ids.numel():
        out.copy_(torch.from_dlpack(weight[ids]))


def _dense_product(
    x: torch.Tensor, dense: torch.Tensor, bias: torch.Tensor | None, backward: bool
) -> torch.Tensor:
    # Autograd would forbid changing a view in place, as this can be.
    return (x @ dense if backward else torch.nn.functional.linear(x, dense, bias)).detach()


def _by_expert(
    x: torch.Tensor,
    weights: Sequence[Encoded],
    experts: torch.Tensor,
    size: int,
    backward: bool,
    activations: str | None,
) -> torch.Tensor:
    x, y = x.expand(*experts.shape, x.shape[-1]), x.new_empty((*experts.shape, size))
    is_stack = weights[0].ndim == 3
    count = len(weights[0] if is_stack else weights)
    for expert in experts.unique().tolist():
        if not 0 <= expert < count:
            raise IndexError(f"expert {expert} is out of range for {count} experts")
        routed = torch.where(experts == expert)
        if is_stack:
            dense = rows(weights[0], experts.new_tensor([expert]), x.dtype, x.device)[0]
            y[routed] = _dense_product(x[routed], dense, None, backward).to(y.dtype)
        else:
            part = product(x[routed], [weights[expert]], None, None, size, backward, activations)
            y[routed] = part.to(y.dtype)
    return y


def _array(tensor: torch.Tensor) -> Array:
    """Of a tensor on the host. DLPack takes longer, and `.numpy()` forbids resizing it for good."""
    tensor = tensor.resolve_neg().contiguous()
    if not (address := tensor.data_ptr()):
        return asarray(tensor)
    dense = _dense_type(tensor.shape, tensor.dtype)
    return view(owned_by(tensor, address, dense.nbytes), 0, dense, 0)


def _tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Quicker than DLPack, and than having PyTorch allocate it."""
    values = array._ndarray()
    if dtype is torch.bfloat16:  # which PyTorch does not take from NumPy
        return torch.from_numpy(values.view("u2")).view(dtype).contiguous().detach()
    return torch.from_numpy(values).contiguous()


@lru_cache(maxsize=1024)
def _dense_type(shape: Any, dtype: torch.dtype) -> ArrayType:
    return array_type(Layout("C", tuple(shape)), resolve(str(dtype).removeprefix("torch.")))
