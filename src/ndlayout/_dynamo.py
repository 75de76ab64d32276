"""Keeps `torch.compile` out of ndlayout's Python, so that a call is a graph break.

It would otherwise trace our frames, with boxes and stand-ins in them. PyTorch has no way to say so
before its compiler is imported, so that import is watched for.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ._core import show_as_getter

_COMPILER = "torch._dynamo"


def keep_out(calls_users: Callable[..., Any]) -> None:
    """Also out of all that this function calls: the bodies of fused functions."""
    if _COMPILER in sys.modules:
        _tell_compiler(calls_users)
    else:
        sys.meta_path.insert(0, _Watcher(partial(_tell_compiler, calls_users)))


def _tell_compiler(calls_users: Callable[..., Any]) -> None:
    import pkgutil

    for part in pkgutil.iter_modules(sys.modules["ndlayout"].__path__, "ndlayout."):
        if part.name not in (__name__, "ndlayout.torch"):  # which are written to be traced
            sys.modules[_COMPILER].trace_rules.add(part.name)
    show_as_getter(_bound)
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # from PyTorch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(calls_users.__code__, frames._FrameExecStrategy(skip, skip))


def _bound(method: Callable[..., Any], instance: object, owner: object = None) -> Any:
    """The compiler ignores a `__get__` that is written in C, and would call without `self`."""
    return method if instance is None else partial(method, instance)


class _Watcher:
    """A finder that leaves the search to the others, and acts when the compiler has been run."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_searching = action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != _COMPILER or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()
