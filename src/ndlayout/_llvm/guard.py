"""What LLVM needs of the process: a deep stack, and no signal or fork in the middle of its work."""

import _thread
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

from .._platform import around_forks

_T = TypeVar("_T")
_STACK_BYTES = 8 << 20

lock = threading.RLock()
_starting = threading.RLock()  # the stack size of new threads is the whole process's
_held_for_fork: list[Any] = []


def guarded(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function that plans or loads kernels. Only the main thread is sure to have room."""
    if not _is_on_main_thread():
        return sheltered(function, *args)
    with lock:
        return function(*args)


def sheltered(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function that uses LLVM, on a thread that has room and runs no signal handlers.

    If one raised inside llvmlite, its objects would be freed twice or out of order.
    """
    outcome: list[Any] = []

    def call() -> None:
        try:
            with lock:
                outcome.append(function(*args))
        except BaseException as error:
            outcome.extend([None, error])

    # A finaliser can ask for a kernel anywhere, so no thread waits for another while it has a lock.
    if lock._is_owned() or not _ran_on_new_thread(call):  # type: ignore[attr-defined]
        call()
    if outcome[1:]:
        raise outcome.pop()
    result: _T = outcome[0]
    return result


def _ran_on_new_thread(call: Callable[[], None]) -> bool:
    def run() -> None:
        try:
            call()
        finally:
            done.release()

    if sys.is_finalizing():  # the thread would never begin
        return False
    (done := threading.Lock()).acquire()
    with _starting:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(copy_context().run, (run,))
        except RuntimeError:  # from Python 3.12, no thread starts at exit
            if _is_on_main_thread():
                return False
            raise
        finally:
            threading.stack_size(usual)
    try:
        return done.acquire()
    except BaseException:
        with lock:  # the process must not end while LLVM is at work
            raise


def _is_on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _before_fork() -> None:
    """Waits for our own work, and for any other user of llvmlite, such as numba."""
    for ours in _starting, lock:
        ours.acquire()
        _held_for_fork.append(ours)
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
