"""A NumPy-compatible array whose memory layout is a value.

A layout never changes an array's logical shape, only where its elements lie:

>>> import numpy as np
>>> import ndlayout as nl
>>> x = nl.asarray(np.ones((1, 20, 7, 7), np.float32)).to("nChw16c", "bfloat16")
>>> x.shape, x.physical.shape
((1, 20, 7, 7), (1, 2, 7, 7, 16))
"""

from . import nd4j
from ._array.array import Array, asarray, copyto
from ._array.creation import empty, full, ones, zeros
from ._array.physical import from_physical
from ._array.views import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    transpose,
)
from ._engine.explain import explain
from ._engine.runtime.threads import get_num_threads, set_num_threads
from ._files import load, save
from ._layout import Layout, LayoutError
from ._layout.layout import _unpickle_layout as _unpickle_layout

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Layout",
    "LayoutError",
    "asarray",
    "broadcast_to",
    "copyto",
    "empty",
    "expand_dims",
    "explain",
    "flip",
    "from_physical",
    "full",
    "get_num_threads",
    "load",
    "moveaxis",
    "nd4j",
    "ones",
    "permute_dims",
    "reshape",
    "save",
    "set_num_threads",
    "squeeze",
    "transpose",
    "zeros",
]
