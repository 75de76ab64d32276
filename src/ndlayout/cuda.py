"""Streams and memory on NVIDIA GPUs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._cuda import streams
from ._program import devices

__all__ = ["empty_cache", "stream", "synchronize"]


@contextlib.contextmanager
def stream(stream: Any) -> Iterator[None]:
    """Within `with`, this thread's calls on the stream's device queue their work there.

    `stream` is one of PyTorch, CuPy or anything else that has `__cuda_stream__`, or a handle.
    Outside, work goes to PyTorch's current stream, or without PyTorch to the default one.
    """
    from ._cuda import driver

    if (handle := _handle_of(stream)) == streams.LEGACY:
        chosen: dict[int | None, int] = {None: handle}
    else:
        chosen = streams.chosen.get() | {driver.ordinal_of_stream(handle): handle}
    token = streams.chosen.set(chosen)
    try:
        yield
    finally:
        streams.chosen.reset(token)


def synchronize(device: Any = "cuda") -> None:
    """Waits for all work on a GPU, and raises if a check there has failed."""
    _gpu("synchronize", device).synchronize()


def empty_cache(device: Any = "cuda") -> None:
    """Waits for all work on a GPU, and gives the memory that no array uses back to the driver."""
    _gpu("empty_cache", device).empty_cache()


def _gpu(operation: str, device: Any) -> Any:
    if not (place := devices.place_of(device)):
        raise ValueError(f"{operation}: device must be 'cuda' or 'cuda:N', not {device!r}")
    return devices.gpu(place)


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
    else:  # PyTorch's and CuPy's names, in releases from before that protocol
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 1 << 64:
        raise TypeError(
            f"stream: {stream!r} is not a CUDA stream; pass one of PyTorch or CuPy, or its handle"
        )
    if handle == streams.PER_THREAD:
        raise ValueError(
            "stream: the per-thread default stream cannot be told from another thread's; create "
            "a stream, and pass that"
        )
    return handle or streams.LEGACY
