"""A NumPy-compatible array whose memory layout is a value."""

from ._array.array import Array, asarray, copyto
from ._array.creation import empty, full, ones, zeros
from ._array.physical import from_physical
from ._engine.explain import explain
from ._engine.runtime.threads import get_num_threads, set_num_threads
from ._layout import Layout, LayoutError
from ._layout.layout import _unpickle_layout as _unpickle_layout

__version__ = "0.1.0"
