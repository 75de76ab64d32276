"""Whether the tests run under `make sanitize`."""

import ctypes

import pytest

SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")

measures_memory = pytest.mark.skipif(SANITIZED, reason="the sanitizer has memory of its own")
