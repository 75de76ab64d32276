"""Carries a Python exception through native frames, which know only an error's kind and text."""

import threading
from typing import Any

from .._interop.tvm import tvm_ffi

# For each thread, the native error that its last failing callback raised, and the exception.
in_flight: dict[int, tuple[Any, BaseException]] = {}

_KINDS = (
    *(ValueError, TypeError, AttributeError, KeyError, IndexError, AssertionError, MemoryError),
    BaseException,
)


def carrier(exception: BaseException) -> Exception:
    """What a callback raises in its place. Callers that are not ours see the nearest kind."""
    kind = next(kind for kind in _KINDS if isinstance(exception, kind))
    try:
        text = str(exception).encode(errors="backslashreplace").decode()
    except Exception:
        text = ""
    if type(exception) is not kind:
        text = f"{type(exception).__name__}: {text}"
    error = tvm_ffi.core.Error("RuntimeError" if kind is BaseException else kind.__name__, text, "")
    in_flight[threading.get_ident()] = error, exception
    stand_in = Exception()
    stand_in.__tvm_ffi_error__ = error  # type: ignore[attr-defined]
    return stand_in


def original(caught: Exception) -> BaseException | None:
    """The exception that `caught` stands for, on whichever thread its callback ran."""
    arrived = getattr(caught, "__tvm_ffi_error__", None)
    for thread, (error, exception) in list(in_flight.items()):
        if arrived is not None and error.same_as(arrived):
            in_flight.pop(thread, None)
            return exception
    return None


def forget() -> None:
    """Native code has dealt with the error itself."""
    in_flight.pop(threading.get_ident(), None)
