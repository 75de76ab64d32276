"""Finds libdnnl 3.x, and calls its C API."""

import ctypes
import os
import site
import sys
import threading
import weakref
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from .._platform import shared_library

_FOLDER, _FILE = shared_library("dnnl", 3)
_INSTALL = (
    "pip install 'ndlayout[onednn]' (x86-64 Linux) or conda install -c conda-forge onednn, or name "
    "the library with NDLAYOUT_ONEDNN_LIBRARY or nl.onednn.set_library"
)
_STATUS = {1: "it is out of memory", 2: "the arguments are invalid", 3: "it has no implementation"}
_RESULTS = {
    "dnnl_version": ctypes.POINTER(c_int * 3),
    "dnnl_memory_desc_get_size": c_size_t,
    "dnnl_primitive_desc_query_md": c_void_p,
}

_lock = threading.Lock()
_chosen: str | None = None
_loaded: ctypes.CDLL | None = None


class OneDNNError(RuntimeError):
    """oneDNN refused a call."""

    __module__ = "ndlayout.onednn"


class Handle:
    """One of oneDNN's objects, destroyed with this. ctypes takes it as a pointer."""

    def __init__(self, kind: str, maker: str, *args: Any) -> None:
        self._as_parameter_ = c_void_p()
        call(maker, byref(self._as_parameter_), *args)
        destroy = getattr(library(), f"dnnl_{kind}_destroy")
        finalizer = weakref.finalize(self, destroy, self._as_parameter_)
        finalizer.atexit = False  # another thread may still be using it

    def __reduce__(self) -> Any:
        raise TypeError("oneDNN's objects cannot be copied or pickled; keep the Layout instead")


def set_library(path: str | os.PathLike[str]) -> None:
    """Names the libdnnl to use. It must be called before the first use of oneDNN."""
    global _chosen
    with _lock:
        if _loaded is not None and _loaded._name != os.fspath(path):
            raise RuntimeError(f"set_library: {_loaded._name} is in use already; call this earlier")
        _chosen = os.fspath(path)


def version() -> tuple[int, ...]:
    """The major, minor and patch numbers of the library in use."""
    return tuple(library().dnnl_version().contents)


def library() -> ctypes.CDLL:
    global _loaded
    if _loaded is None:
        with _lock:
            _loaded = _loaded or _load()
    return _loaded


def call(function: str, *args: Any) -> None:
    if status := getattr(library(), f"dnnl_{function}")(*args):
        raise OneDNNError(f"oneDNN's {function} failed: {_STATUS.get(status, f'status {status}')}")


def _load() -> ctypes.CDLL:
    failures = []
    for path in _candidates():
        try:
            dll = ctypes.CDLL(path)
            for name, result in _RESULTS.items():
                getattr(dll, name).restype = result
        except (OSError, AttributeError) as error:
            failures.append(str(error))
            continue
        if (major := dll.dnnl_version().contents[0]) == 3:
            return dll
        failures.append(f"{path} is version {major}")
    reasons = "; ".join(failures)
    if "CXXABI" in reasons or "GLIBCXX" in reasons:
        raise ImportError(
            f"oneDNN needs a newer libstdc++ than this process has loaded ({reasons}). Start "
            "Python with LD_PRELOAD set to the libstdc++.so.6 that lies beside libdnnl"
        )
    raise ImportError(f"nl.onednn needs oneDNN 3.x ({reasons}). To get it, {_INSTALL}")


def _candidates() -> list[str]:
    """A library that the user names is the only one tried."""
    if named := _chosen or os.environ.get("NDLAYOUT_ONEDNN_LIBRARY"):
        return [named]
    prefixes = filter(None, [sys.prefix, site.USER_BASE, os.environ.get("CONDA_PREFIX")])
    paths = (Path(prefix, _FOLDER, _FILE) for prefix in prefixes)
    return [*(str(path) for path in paths if path.exists()), _FILE]
