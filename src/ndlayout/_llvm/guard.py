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
    return _exclusively(function, *args) if _is_on_main_thread() else sheltered(function, *args)


def sheltered(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function on a thread that has room, and runs neither signal handlers nor finalisers.

    A handler that raised inside llvmlite would have its objects freed twice.
    """
    if hasattr(_shelter, "is_entered"):
        return function(*args)

    def work() -> _T:
        _shelter.is_entered = True
        try:
            return function(*args)
        finally:
            del _shelter.is_entered

    result: _T = _exclusively(_make_in_background, BackgroundCall(work))
    return result


def _exclusively(function: Callable[..., _T], *args: Any) -> _T:
    """The collector pauses: a finaliser may need its own thread, or wait for one that compiles."""
    with _lock:
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            return function(*args)
        finally:
            if was_collecting:
                gc.enable()


def _make_in_background(call: BackgroundCall) -> Any:
    try:
        _start_with_room(call)
        return call.result()
    finally:
        call.close()  # the process must not end while LLVM is at work


def _start_with_room(call: BackgroundCall) -> None:
    usual = threading.stack_size(_STACK_BYTES)
    try:
        if not call.start() and not _is_on_main_thread():
            raise RuntimeError(
                "cannot start a thread to compile a kernel on: there are too many, or Python is "
                "ending; make the call on the main thread, or join this one before the script ends"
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
