"""A check that fails on a GPU leaves a record in the host's memory, to be raised later."""

import atexit
import collections
import ctypes
import itertools
import warnings
from collections.abc import Callable
from weakref import WeakValueDictionary

from .._lower.launches import Refuse
from . import DeviceError
from .driver import call, ordinal_of

_CHECKS = 1 << 24  # of one Executable
_MOST_IDLE = 1024  # Executables that are gone, but whose kernels may still be queued
_PORTABLE_AND_MAPPED = 3


class Failures:
    """The record is two words, which a kernel stores at once: a check's serial, and its value."""

    def __init__(self) -> None:
        self.host_address = int(call("cuMemHostAlloc", 16, _PORTABLE_AND_MAPPED))
        self.address = int(call("cuMemHostGetDevicePointer", self.host_address, 0))
        self._record = (ctypes.c_uint64 * 2).from_address(self.host_address)
        self._record[0] = 0
        self._refusers: WeakValueDictionary[int, Refuse] = WeakValueDictionary()
        self._recent: collections.deque[Refuse] = collections.deque(maxlen=_MOST_IDLE)
        self._serials = itertools.count(1)
        self._at_exit: Callable[[], None] | None = None

    def register(self, refuse: Refuse) -> int:
        """The serial of its first check."""
        self._refusers[serial := next(self._serials)] = refuse
        self._recent.append(refuse)
        self._at_exit = self._at_exit or atexit.register(self._warn)
        return serial * _CHECKS

    def raise_any(self) -> None:
        if not self._record[0]:
            return
        (serial, number), value = divmod(self._record[0], _CHECKS), bytes(self._record)[8:]
        self._record[0] = 0
        try:
            if refuse := self._refusers.get(serial):
                refuse(number, value)
            raise DeviceError("an index or a scale was out of range")
        except Exception as error:
            error.add_note("This is from an earlier call on the GPU, whose results are not valid.")
            error._is_of_an_earlier_call = True  # type: ignore[attr-defined]  # for the core
            raise

    def _warn(self) -> None:
        try:
            ordinal_of(self.address)
        except DeviceError:  # the record has gone with its context, as in a forked child
            return
        try:
            self.raise_any()
        except Exception as error:
            warnings.warn(f"a call on the GPU failed: {error}", RuntimeWarning, stacklevel=1)
