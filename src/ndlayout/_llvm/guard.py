"""What LLVM needs of the process: a deep stack, and no signal or fork in the middle of its work."""

import gc
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .._background import BackgroundCall
from .._platform import around_forks

_T = TypeVar("_T")
_STACK_BYTES = 8 << 20

_lock = threading.RLock()
_shelter = threading.local()  # marks a thread that works for the one which holds the lock
_held_for_fork: list[Any] = []


def guarded(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function that may load or use LLVM. Only the main thread is sure to have room."""
    if not _is_on_main_thread():
        return sheltered(function, *args)
    with _lock:
        return function(*args)


def sheltered(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function on a thread that has room, and runs neither signal handlers nor finalisers.

    A handler that raised inside llvmlite would have its objects freed twice. A finaliser may need
    the caller's thread, or a lock that the caller holds.
    """
    if hasattr(_shelter, "is_entered"):
        return function(*args)

    def work() -> _T:
        _shelter.is_entered = True
        try:
            return function(*args)
        finally:
            del _shelter.is_entered

    with _lock:
        call, was_collecting = BackgroundCall(work), gc.isenabled()
        try:
            gc.disable()
            _start_with_room(call)
            result: _T = call.result()
        finally:
            try:
                call.close()  # the process must not end while LLVM is at work
            finally:
                if was_collecting:
                    gc.enable()
    return result


def _start_with_room(call: BackgroundCall) -> None:
    usual = threading.stack_size(_STACK_BYTES)
    try:
        if not call.start() and not _is_on_main_thread():
            raise RuntimeError(
                "cannot start a thread to compile a kernel on; end some threads, or make the "
                "call on the main thread"
            )
    finally:
        threading.stack_size(usual)


def _is_on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _before_fork() -> None:
    """Waits for our own work, and for any other user of llvmlite, such as numba."""
    _lock.acquire()
    _held_for_fork.append(_lock)
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    if library is not None:
        library._lock._lock.acquire()
        _held_for_fork.append(library._lock._lock)


def _after_fork() -> None:
    held = _held_for_fork[::-1]
    _held_for_fork.clear()  # before another thread can begin to fork
    for ours in held:
        ours.release()


around_forks(_before_fork, _after_fork)
