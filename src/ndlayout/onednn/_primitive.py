"""A oneDNN primitive with weights, running on our buffers."""

import ctypes
import threading
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._core import Memory, distance
from .._functions.delegation import deliver
from .._functions.reductions import any as any_of
from .._graph.calls import Out, destination
from .._graph.tracer import untraceable
from .._layout import Layout
from .._layout.derived import padding_of
from .._layout.errors import Shape
from .._layout.layout import describe
from .._program import explain
from .._program.aliasing import check_writable
from .._program.arrays import array_type, flat_type, new, view
from .._program.conversion import converted
from ._descriptors import any_layout, from_memory_desc, to_memory_desc
from ._library import Handle, OneDNNError, call, library

FORWARD_INFERENCE = 96

_CPU = _IN_ORDER = _OWN_SCRATCHPAD = 1
_SRC, _DST, _WEIGHTS, _BIAS, _SCRATCHPAD = 1, 17, 33, 41, 80
_DESCRIPTOR_OF_ARGUMENT = 255
_FLOATS = ("float32", "bfloat16", "float16")


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class Primitive:
    """The weights are packed once. Calls from several threads take turns."""

    src_layout: Layout
    """The layout in which the input is used without a copy."""
    weights_layout: Layout
    """The layout into which the weights were packed."""
    dst_layout: Layout
    """The layout of the result."""

    def _prepare(
        self,
        maker: str,
        settings: tuple[tuple[Any, ...], tuple[Any, ...]],
        weights: Array,
        bias: Any,
        shapes: tuple[Shape, Shape],
    ) -> None:
        """`settings` are the maker's arguments before and after the four descriptors."""
        name, dtype, (input_shape, output_shape) = type(self).__name__, weights.dtype, shapes
        if dtype.name not in _FLOATS:
            raise TypeError(f"{name}: the weights are {dtype}; cast them to {' or '.join(_FLOATS)}")
        if not 0 < min(*input_shape, *weights.shape) <= max(*input_shape, *output_shape) < 2**31:
            raise ValueError(
                f"{name}: the extents of input_shape {input_shape} and of the weights "
                f"{weights.shape} must be from 1 to 2**31 - 1"
            )
        self._dtype, self._lock = dtype, threading.Lock()
        if bias is not None and (bias := asarray(bias)).shape != output_shape[1:2]:
            raise ValueError(f"{name}: the bias has shape {bias.shape}, not ({output_shape[1]},)")

        attributes = Handle("primitive_attr", "primitive_attr_create")
        # The library's own scratchpad would tie the primitive to the thread that made it.
        call("primitive_attr_set_scratchpad_mode", attributes, _OWN_SCRATCHPAD)
        src, packed, dst = (
            any_layout(s, dtype) for s in (input_shape, weights.shape, output_shape)
        )
        offsets = None if bias is None else to_memory_desc(Layout("C", bias.shape), "float32")
        arguments = _engine(), *settings[0], src, packed, offsets, dst, *settings[1], attributes
        try:
            plan = Handle("primitive_desc", maker, *arguments)
        except OneDNNError as error:
            raise OneDNNError(f"{name} of {dtype} {weights.shape} on this CPU: {error}") from None

        query = library().dnnl_primitive_desc_query_md
        roles = [_SRC, _WEIGHTS, _DST, _SCRATCHPAD] + ([] if bias is None else [_BIAS])
        described = {role: c_void_p(query(plan, _DESCRIPTOR_OF_ARGUMENT, role)) for role in roles}
        self.src_layout, self.weights_layout, self.dst_layout = (
            from_memory_desc(described[role])[0] for role in (_SRC, _WEIGHTS, _DST)
        )
        self._title = f"{name}, {describe(self.src_layout)} -> {describe(self.dst_layout)}"
        self._primitive = Handle("primitive", "primitive_create", plan)
        self._stream = Handle("stream", "stream_create", _engine(), _IN_ORDER)
        self._memories = {
            role: Handle("memory", "memory_create", described[role], _engine(), None)
            for role in roles
        }
        self._arguments = (_Argument * len(roles))(
            *(_Argument(role, memory._as_parameter_) for role, memory in self._memories.items())
        )

        self._constants = {
            _WEIGHTS: weights.to(self.weights_layout, copy=True)._memory,
            _SCRATCHPAD: new(
                flat_type(library().dnnl_memory_desc_get_size(described[_SCRATCHPAD]))
            )._memory,
        }
        if bias is not None:
            self._constants[_BIAS] = bias.to("C", "float32", copy=True)._memory
        for role, memory in self._constants.items():
            self._bind(role, memory)
        paddings = (padding_of(self.src_layout, axis) for axis in range(len(input_shape)))
        self._paddings = [padding for padding in paddings if padding]

    def __call__(self, x: Any, *, out: Out = None) -> Array:
        """The result, in `dst_layout` or in `out`. An input not in `src_layout` is converted."""
        source = self._source(asarray(x))
        result = None if out is None else destination(out)
        if result is None or not self._can_write(result, source):
            result = new(array_type(self.dst_layout, self._dtype))
            self._execute(source, result)
            return deliver(result, out, None)
        check_writable(result)
        self._execute(source, result)
        return out  # type: ignore[return-value]

    def __reduce__(self) -> Any:
        raise TypeError(
            f"a {type(self).__name__} holds code for this CPU; copy or pickle its weights instead"
        )

    def _execute(self, source: Array, result: Array) -> None:
        with self._lock:
            self._bind(_SRC, source._memory)
            self._bind(_DST, result._memory)
            arguments = self._arguments
            call("primitive_execute", self._primitive, self._stream, len(arguments), arguments)
            call("stream_wait", self._stream)
        explain.record("onednn", self._title)

    def _source(self, x: Array) -> Array:
        name = type(self).__name__
        if not isinstance(x, Array):
            raise untraceable(name)
        if x.shape != self.src_layout.shape:
            raise ValueError(
                f"{name}: the input has shape {x.shape}, but input_shape is "
                f"{self.src_layout.shape}; make another {name} for it"
            )
        if x.dtype != self._dtype:
            raise TypeError(
                f"{name}: the input is {x.dtype}; cast it to the weights' {self._dtype}"
            )
        source = x.to(self.src_layout)
        shared = distance(source, x) is not None
        if shared and (source._memory.address % x.itemsize or self._has_dirty_padding(source)):
            explain.remark("copy: oneDNN needs aligned items, and zeros in the padding")
            return converted(source, self.src_layout, self._dtype)
        return source

    def _has_dirty_padding(self, source: Array) -> bool:
        """Its kernels multiply the padding by zero weights, which a NaN survives."""
        words = np.dtype(f"u{source.dtype.itemsize}")
        return any(any_of(view(source, padding, words)) for padding in self._paddings)

    def _can_write(self, out: Array, source: Array) -> bool:
        fits = out.layout == self.dst_layout and out.dtype == self._dtype
        aligned = not out._memory.address % out.dtype.itemsize
        return fits and aligned and distance(out, source) is None

    def _bind(self, role: int, memory: Memory) -> None:
        call("memory_set_data_handle", self._memories[role], c_void_p(memory.address))


@cache
def _engine() -> c_void_p:
    """Never destroyed: everything else refers to it."""
    engine = c_void_p()
    call("engine_create", ctypes.byref(engine), _CPU, c_size_t(0))
    return engine
