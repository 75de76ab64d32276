"""The ways in which an array gives out its contents: to Python, NumPy and native code."""

# Its methods serve Array alone, and say so in the type of `self`.
# mypy: disable-error-code="misc"

import operator
from typing import Any

import numpy as np

from .._core import DEVICE
from .._dtypes import DTypeLike, NDArray, is_from_ml_dtypes
from .._interop import buffer, cuda, dask, dlpack
from .._layout.layout import Order
from .._program.arrays import Array
from .._program.conversion import moved, read, snapshot
from .._program.replay import replayed, without_replay
from .printing import array_repr, array_str


class Exporter:
    __slots__ = ()

    def _values(self: "Array") -> NDArray:
        """The logical values, to be read only."""
        return self._ndarray() if self._type.strided else read(self)

    def _on_host(self: "Array") -> NDArray:
        """For a call that asks for Python's numbers, and so for a copy from a GPU."""
        return (moved(self, 0) if self._flags & DEVICE else self)._values()

    def _as_number(self: "Array") -> NDArray:
        """NumPy refuses all but a single element, so no more are fetched."""
        if self.size > 1 and self._flags & DEVICE:
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        return self._on_host()

    def tolist(self: "Array") -> Any:
        """The values as nested lists of Python numbers."""
        return self._on_host().tolist()

    def tobytes(self: "Array", order: Order = "C") -> bytes:
        """The logical values, densely in `order`. `storage` has the bytes as they lie."""
        return self._values().tobytes(order)

    def tofile(self: "Array", *args: Any, **kwargs: Any) -> None:
        """Writes the logical values in C order, as `ndarray.tofile` does."""
        self._values().tofile(*args, **kwargs)

    def __array__(
        self: "Array", dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray:
        """The same memory if it is strided; if it is blocked, a read-only snapshot in C order."""
        wanted = self.dtype if dtype is None else np.dtype(dtype)
        if self._type.strided:
            return np.array(self._ndarray(), wanted, copy=copy)
        without_replay()
        return (snapshot(self) if copy else self._values()).astype(wanted, copy=False)

    def _buffer_for(self: "Array", flags: int) -> NDArray:
        return buffer.stand_in(self, flags)

    @property
    def __array_interface__(self: "Array") -> dict[str, Any]:
        """A blocked array's has no pointer, so its consumer asks for the buffer."""
        if is_from_ml_dtypes(self.dtype):
            raise AttributeError(f"the array interface has no name for {self.dtype}")
        if self._flags & DEVICE:  # NumPy goes on to `__array__`, which says what to do
            raise AttributeError(f"the array is on {self.device}; see __cuda_array_interface__")
        if self._type.strided:
            return self._ndarray().__array_interface__
        shape, code = self.layout.shape, self.dtype.str
        return {"shape": shape, "typestr": code, "data": None, "strides": None, "version": 3}

    @property
    def __cuda_array_interface__(self: "Array") -> dict[str, Any]:
        if not self._flags & DEVICE:
            raise AttributeError("the array is on the CPU; copy it with .to_device('cuda')")
        return cuda.interface(self)

    @replayed
    def __dlpack__(
        self: "Array",
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule. A blocked or reversed array needs `copy=True`."""
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: "Array") -> tuple[int, int]:
        """DLPack's device type and number."""
        return dlpack.device_of(self._flags)

    def __tvm_ffi_object__(self: "Array") -> Any:
        """A plain tensor if DLPack can share it for writing, else an `ndlayout.Array` handle."""
        try:
            return self._native
        except AttributeError:
            from .._interop import tvm  # loads TVM FFI

        self._native = tvm.to_object(self)
        return self._native

    def __dask_tokenize__(self: "Array") -> object:
        return dask.token(self)

    def __sizeof__(self: "Array") -> int:
        """With its storage, so that Dask's workers know when to spill."""
        return object.__sizeof__(self) + dask.footprint(self)

    def __bool__(self: "Array") -> bool:
        return bool(self._as_number())

    def __int__(self: "Array") -> int:
        return int(self._as_number())

    def __float__(self: "Array") -> float:
        return float(self._as_number())

    def __complex__(self: "Array") -> complex:
        return complex(self._as_number())

    def __index__(self: "Array") -> int:
        return operator.index(self._as_number())

    def __format__(self: "Array", spec: str) -> str:
        return format(self._as_number(), spec) if spec else str(self)

    def __repr__(self: "Array") -> str:
        return array_repr(self)

    def __str__(self: "Array") -> str:
        return array_str(self)
