"""oneDNN's convolution and inner product on our arrays, in the layouts that it prefers."""

from ._descriptors import MemoryDesc, from_memory_desc, to_memory_desc
from ._layers import Conv2d, Linear
from ._library import OneDNNError, set_library, version

__all__ = [
    "Conv2d",
    "Linear",
    "MemoryDesc",
    "OneDNNError",
    "from_memory_desc",
    "set_library",
    "to_memory_desc",
    "version",
]
