"""What LLVM needs of the process: a deep stack, and no fork in the middle of its work."""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .._platform import around_forks

_T = TypeVar("_T")
_STACK_BYTES = 8 << 20

lock = threading.RLock()
_starting = threading.RLock()  # the stack size of new threads is the whole process's
_roomy = threading.local()
_held_for_fork: list[Any] = []


def guarded(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function that may load or use LLVM. Only the main thread is sure to have room."""
    outcome: list[Any] = []

    def call() -> None:
        try:
            with lock:
                outcome.append(function(*args))
        except BaseException as error:
            outcome.extend([None, error])

    def call_with_room(done: threading.Lock) -> None:
        _roomy.thread = True
        try:
            call()
        finally:
            done.release()

    # A finaliser can ask for a kernel anywhere, so no thread waits for another while it has a lock.
    if hasattr(_roomy, "thread") or threading.get_ident() == threading.main_thread().ident:
        call()
    else:
        (done := threading.Lock()).acquire()
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                _thread.start_new_thread(call_with_room, (done,))
            finally:
                threading.stack_size(usual)
        done.acquire()
    if outcome[1:]:
        raise outcome.pop()
    result: _T = outcome[0]
    return result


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
