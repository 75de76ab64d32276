"""PyTorch's checkpoints, read only by its loader for weights, which runs no code from the file."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _dtypes
from .describe import Description
from .errors import library_for, naming_tensor, quoted, read_by_library
from .opaque import Declared
from .reader import Reader
from .tensors import UNNAMED, Contents, Tensor

EXTENSIONS: tuple[str, ...] = ".pt", ".pth"
# Hugging Face's names, with their shards and variants. Any other .bin is a raw dump.
BIN_NAME = re.compile(r".*(pytorch|adapter)_model.*\.bin", re.I | re.S)


def read(reader: Reader, description: Description) -> Contents:
    torch, path = library_for("torch", "torch", reader.path), reader.path
    mapped = reader.mapped and zipfile.is_zipfile(path)  # the older format cannot be
    with read_by_library("a PyTorch checkpoint of weights"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are for the authors of the program that loads
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if "weights_only" not in str(error):
                raise
            # PyTorch's own message advises running the file's code.
            needs = re.search(r"GLOBAL (\S+)|TorchScript", str(error))
            raise ValueError(
                f"it needs {quoted(needs[1] or needs[0]) if needs else 'more than tensors'}, and "
                "no code is run for a file; save the model's state_dict() instead"
            ) from None
        if isinstance(saved, torch.Tensor):
            return Contents({UNNAMED: _tensor(torch, saved, UNNAMED)}, named=False)
        contents = Contents({}, named=True)
        for name, leaf in _leaves(saved, ()):
            if isinstance(leaf, torch.Tensor):
                with naming_tensor(name):
                    if name in contents.tensors:
                        raise ValueError("two tensors have this name")
                    contents.tensors[name] = _tensor(torch, leaf, name)
            elif isinstance(leaf, str | int | float):
                contents.metadata[name] = leaf
    return contents


def _leaves(saved: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """What nested dicts and lists hold, under their keys joined by dots."""
    if isinstance(saved, Mapping | list | tuple):
        for key, inner in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _leaves(inner, (*keys, str(key)))
    else:
        yield ".".join(keys), saved


def _tensor(torch: Any, tensor: Any, name: str) -> Tensor:
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    try:
        _dtypes.resolve(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        declared = Declared(name, str(tensor.dtype), (*tensor.shape,), EXTENSIONS[0])
        return Tensor.of_opaque(declared, tensor.reshape(-1).view(torch.uint8).numpy())
    return Tensor.of(tensor)
