"""PEP 3118, as a producer. NumPy fills in the view; what it may not give is refused here first."""

from .._dtypes import NDArray, is_from_ml_dtypes
from .._engine import execute
from .._engine.operand import Operand
from .._layout.layout import describe

_WRITABLE, _FORMAT, _STRIDES = 0x1, 0x4, 0x10
_C_CONTIGUOUS, _F_CONTIGUOUS, _ANY_CONTIGUOUS = 0x20, 0x40, 0x80
_DEMANDS = _WRITABLE | _STRIDES | _C_CONTIGUOUS | _F_CONTIGUOUS | _ANY_CONTIGUOUS


def stand_in(operand: Operand, flags: int) -> NDArray:
    """The ndarray that answers a request: the same memory, or a snapshot if that is blocked."""
    if flags & _FORMAT and is_from_ml_dtypes(operand.dtype):
        raise BufferError(
            f"the buffer protocol has no format for {operand.dtype}; use np.asarray, or "
            ".storage for the bytes"
        )
    view = operand.strided()
    if view is not None and flags & _DEMANDS == _STRIDES:
        return view
    if flags & _WRITABLE and operand.memory.readonly:
        raise BufferError("the array is read-only, so it has no writable buffer; pass a copy")
    if view is None:
        if flags & _WRITABLE:
            raise BufferError(
                f"{describe(operand.layout)} is blocked or packed, so its buffer is a snapshot and "
                "writes to it would be lost; pass .physical or .storage"
            )
        view = execute.values(operand)

    c_order, f_order = view.flags.c_contiguous, view.flags.f_contiguous
    needs_c = flags & _C_CONTIGUOUS or not flags & _STRIDES
    for needed, met, order in [
        (needs_c, c_order, "C"),
        (flags & _F_CONTIGUOUS, f_order, "F"),
        (flags & _ANY_CONTIGUOUS, c_order or f_order, "C"),
    ]:
        if needed and not met:
            raise BufferError(
                f"a contiguous buffer is asked for, but the layout is {describe(operand.layout)}; "
                f"pass .to({order!r})"
            )
    return view
