"""PyTorch modules and transformers models whose weights stay packed."""

from importlib.util import find_spec as _find_spec

if not _find_spec("torch"):
    raise ModuleNotFoundError(
        "nl.torch needs PyTorch: pip install 'ndlayout[transformers]'", name="torch"
    )

from ._importance import importance
from ._layers import Embedding, Linear
from ._packing import pack
from ._pretrained import from_pretrained

__all__ = ["Embedding", "Linear", "from_pretrained", "importance", "pack"]

# Pickles name these, so their home must not change.
Embedding.__module__ = Linear.__module__ = __name__
