"""A call on a thread of its own.

`threading.Thread` will not do: a signal handler that raises inside its `start` can have its error
replaced, or leave a thread that the exit waits for in vain.
"""

import _thread
import sys
from collections.abc import Callable
from typing import Any


class BackgroundCall:
    """Once `close` has returned, the call is over or will never begin."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._pending = [call]
        self._value: Any = None
        self._errors: list[BaseException] = []
        self._running, self._unfinished = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self) -> bool:
        """False if no thread can start, as at exit. `result` then makes the call itself."""
        if sys.is_finalizing():  # Python 3.11 would start one that never runs
            return False
        self._unfinished.acquire()
        try:
            _thread.start_new_thread(self._run_and_finish, ())
        except RuntimeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's
                raise
            self._unfinished.release()
            return False
        return True

    def result(self) -> Any:
        with self._unfinished:
            self._run()
        if self._errors:
            raise self._errors.pop()
        return self._value

    def close(self) -> None:
        with self._running:
            self._pending.clear()

    def _run(self) -> None:
        with self._running:
            try:
                if self._pending:
                    self._value = self._pending.pop()()
            except BaseException as error:
                self._errors.append(error)

    def _run_and_finish(self) -> None:
        try:
            self._run()
        finally:
            self._unfinished.release()
