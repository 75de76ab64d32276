"""PEP 3118, as a producer. NumPy fills in the view; what it may not give is refused here first."""

import threading

import numpy as np

from .._core import READ_ONLY
from .._dtypes import NDArray, is_from_ml_dtypes
from .._layout.layout import describe
from .._program.arrays import Array

_WRITABLE, _FORMAT, _STRIDES = 0x1, 0x4, 0x10
_C_CONTIGUOUS, _F_CONTIGUOUS, _ANY_CONTIGUOUS = 0x20, 0x40, 0x80
_DEMANDS = _WRITABLE | _STRIDES | _C_CONTIGUOUS | _F_CONTIGUOUS | _ANY_CONTIGUOUS
_MOST_PINNED, _MOST_PINNED_BYTES = 16, 64 << 20  # an array's snapshots are within one of these


class Snapshots:
    """Those of one blocked array that a consumer may point into after releasing its view.

    `np.ndarray(buffer=x)` and its like keep only the pointer and the array. They are known by
    asking for a writable buffer first. Nothing tells when they are done, so their snapshots live
    as long as the array, and never change.
    """

    def __init__(self) -> None:
        self._pinned: list[NDArray] = []
        self._refused: set[int] = set()  # the threads whose last request was for writing

    def note_refusal(self) -> None:
        self._refused.add(threading.get_ident())

    def offer(self, fresh: NDArray) -> NDArray:
        if (thread := threading.get_ident()) not in self._refused:
            return fresh
        self._refused.remove(thread)
        if self._pinned and np.array_equal(_bytes_of(self._pinned[-1]), _bytes_of(fresh)):
            return self._pinned[-1]
        count = len(self._pinned)
        if count >= _MOST_PINNED and count * (fresh.nbytes + 256) > _MOST_PINNED_BYTES:
            raise BufferError(
                f"this blocked array has given {count} different snapshots to consumers such as "
                "np.ndarray(buffer=x), which never give them back; pass np.asarray(x) instead"
            )
        self._pinned.append(fresh)
        return fresh


def _bytes_of(array: NDArray) -> NDArray:
    return array.reshape(-1).view(np.uint8)


def stand_in(array: Array, flags: int) -> NDArray:
    """The ndarray that answers a request: the same memory, or a snapshot if that is blocked."""
    if flags & _FORMAT and is_from_ml_dtypes(array.dtype):
        raise BufferError(
            f"the buffer protocol has no format for {array.dtype}; use np.asarray, or "
            ".storage for the bytes"
        )
    view = array._ndarray() if array._type.strided else None
    if view is not None and flags & _DEMANDS == _STRIDES:
        return view
    if view is None and not hasattr(array, "_snapshots"):
        array._snapshots = Snapshots()  # type: ignore[misc]  # the core has the slot
    if view is None and flags & _WRITABLE:
        array._snapshots.note_refusal()
    if flags & _WRITABLE and array._flags & READ_ONLY:
        raise BufferError("the array is read-only, so it has no writable buffer; pass a copy")
    if view is None:
        if flags & _WRITABLE:
            raise BufferError(
                f"{describe(array.layout)} is blocked or packed, so its buffer is a snapshot and "
                "writes to it would be lost; pass .physical or .storage"
            )
        view = array._snapshots.offer(array._values())

    c_order, f_order = view.flags.c_contiguous, view.flags.f_contiguous
    needs_c = flags & _C_CONTIGUOUS or not flags & _STRIDES
    for needed, met, order in [
        (needs_c, c_order, "C"),
        (flags & _F_CONTIGUOUS, f_order, "F"),
        (flags & _ANY_CONTIGUOUS, c_order or f_order, "C"),
    ]:
        if needed and not met:
            raise BufferError(
                f"a contiguous buffer is asked for, but the layout is {describe(array.layout)}; "
                f"pass .to({order!r})"
            )
    return view
