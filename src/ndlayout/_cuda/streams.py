"""Streams' handles, and the one that `nl.cuda.stream` has chosen."""

from contextvars import ContextVar

LEGACY, PER_THREAD = 1, 2  # as in the driver, in DLPack and in the CUDA array interface
UNKNOWN = -1  # DLPack's word for a consumer that orders its work itself

# By a device's number, or under None for every device. The core reads it, and else asks PyTorch.
chosen: ContextVar[dict[int | None, int]] = ContextVar("stream", default={})  # noqa: B039
