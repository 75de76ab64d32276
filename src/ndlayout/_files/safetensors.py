""".safetensors files. Each tensor is its physical array; the metadata says how to read it.

The metadata's "ndlayout" entry is JSON, described in docs/files.md.
"""

import math
from collections.abc import Sequence
from typing import Any, BinaryIO, TypeGuard

from .. import _dtypes
from .._layout import Layout, LayoutError
from .describe import Description
from .errors import naming_tensor, quoted
from .jsons import compact, json_object
from .reader import LARGEST_HEADER, Reader, require
from .sources import InFile
from .streaming import Streamer
from .tensors import Contents, Tensor

KEY = "ndlayout"
# The second adds 4-bit tensors. A file without any keeps the first, which more releases read.
_PLAIN, _WITH_PACKED = _VERSIONS = 1, 2

_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(reader: Reader, said: Description) -> Contents:
    require(reader, 8, "the length of its header")
    length = int.from_bytes(reader.file.read(8), "little")
    if length > LARGEST_HEADER:
        raise ValueError(
            f"it is not a .safetensors file: its header would have {length} bytes, and the limit "
            f"is {LARGEST_HEADER}"
        )
    require(reader, 8 + length, "its header")
    if not reader.file.peek().lstrip().startswith(b"{"):  # spares reading up to the limit
        raise ValueError("its header is damaged: it is not a JSON object")
    header = json_object(reader.file.read(length), "its header")
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("its metadata is damaged: it must map strings to strings")
    ours = _our_metadata(metadata.pop(KEY, None))

    tensors = {}
    for name, entry in header.items():
        with naming_tensor(name):
            tensors[name] = _tensor(reader, 8 + length, entry, ours["tensors"].get(name))
    _check_tiling(
        sorted(entry["data_offsets"] for entry in header.values()), reader.size - 8 - length
    )
    return Contents(tensors, not (ours.get("unnamed") and len(tensors) == 1), metadata)


def write(file: BinaryIO, contents: Contents, streamer: Streamer) -> None:
    tensors = {name: tensor.storable() for name, tensor in contents.tensors.items()}
    # With the widest items first, every tensor is aligned to its item size.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    ranges, end = {}, 0
    for name in order:
        start, end = end, end + tensors[name].nbytes
        ranges[name] = [start, end]

    described = {name: _description(tensor) for name, tensor in tensors.items()}
    version = _WITH_PACKED if any("dtype" in entry for entry in described.values()) else _PLAIN
    ours = {"version": version, "tensors": described} | (
        {} if contents.named else {"unnamed": True}
    )
    header: dict[str, Any] = {_METADATA: contents.metadata | {KEY: compact(ours)}}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == _METADATA:
            raise ValueError(f"{name!r} cannot name a tensor; use a string other than {_METADATA}")
        code = "U8" if _dtypes.is_packed(tensor.dtype) else _CODES.get(tensor.dtype.name)
        if code is None:
            raise TypeError(f".safetensors has no {tensor.dtype} for tensor {name!r}; use .npy")
        header[name] = {"dtype": code, "shape": _shape(tensor), "data_offsets": ranges[name]}

    text = compact(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > LARGEST_HEADER:
        raise ValueError(
            f"its header would have {len(text)} bytes, and readers stop at {LARGEST_HEADER}; "
            "write a sharded checkpoint"
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        streamer.append(file, tensors[name])


def _description(tensor: Tensor) -> dict[str, Any]:
    entry = {"format": tensor.layout.format, "shape": tensor.layout.shape}
    return entry | {"dtype": tensor.dtype.name} if _dtypes.is_packed(tensor.dtype) else entry


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """In the header. Packed bytes keep their rows, if those are whole bytes."""
    shape = tensor.stored_shape
    if not _dtypes.is_packed(tensor.dtype):
        return shape
    return (*shape[:-1], shape[-1] // 2) if shape and shape[-1] % 2 == 0 else (tensor.nbytes,)


def _tensor(reader: Reader, data: int, entry: Any, ours: Any) -> Tensor:
    fields = entry if isinstance(entry, dict) else {}
    code, shape, offsets = map(fields.get, ("dtype", "shape", "data_offsets"))
    if not (
        isinstance(code, str) and _are_counts(shape) and _are_counts(offsets) and len(offsets) == 2
    ):
        raise ValueError("its entry is damaged: it needs a dtype, a shape and two data_offsets")
    if code not in _DTYPES:
        raise ValueError(f"dtype {quoted(code)} is not one of {', '.join(_DTYPES)}")
    dtype, layout = _dtypes.resolve(_DTYPES[code]), Layout("C", shape)
    start, nbytes = data + offsets[0], _dtypes.bytes_for(math.prod(shape), dtype)
    if offsets[1] - offsets[0] != nbytes:
        raise ValueError(
            f"shape {tuple(shape)} of {dtype} takes {nbytes} bytes, but its offsets are {offsets}"
        )
    require(reader, start + nbytes, "its data")
    if ours is not None:
        if not (
            isinstance(ours, dict)
            and isinstance(ours.get("format"), str)
            and _are_counts(ours.get("shape"))
        ):
            raise ValueError("its layout in the metadata is damaged: it needs a format and a shape")
        if "dtype" in ours:
            if code != "U8" or ours["dtype"] not in ("int4", "uint4"):
                raise ValueError(
                    f"the metadata says that its {code} items hold {quoted(ours['dtype'])}, but "
                    "only U8 can hold another dtype, which is int4 or uint4"
                )
            dtype = _dtypes.resolve(ours["dtype"])
        layout = Layout(ours["format"], ours["shape"], dtype)

    tensor = Tensor.stored(InFile(reader, start, layout, dtype))
    if _shape(tensor) != tuple(shape):
        raise LayoutError(
            f"the metadata says {layout!r}, which is stored with shape {_shape(tensor)}, but "
            f"it has shape {tuple(shape)}; another tool may have changed it and kept the metadata"
        )
    return tensor


def _our_metadata(text: str | None) -> dict[str, Any]:
    if text is None:
        return {"tensors": {}}
    ours = json_object(text, f"its {KEY!r} metadata")
    if ours.get("version") not in _VERSIONS:
        raise ValueError(
            f"its layouts are in version {str(ours.get('version'))[:40]} of the format, and this "
            f"ndlayout reads up to version {_VERSIONS[-1]}; upgrade ndlayout"
        )
    if not isinstance(ours.get("tensors"), dict):
        raise ValueError(f"its {KEY!r} metadata is damaged: it lists no tensors")
    return ours


def _check_tiling(ranges: Sequence[list[int]], size: int) -> None:
    end = 0
    for start, stop in [*ranges, [size, size]]:
        if start != end:
            raise ValueError(
                f"it is damaged: its tensors {'overlap' if start < end else 'leave a hole'} "
                f"between bytes {min(start, end)} and {max(start, end)} of the data"
            )
        end = stop


def _are_counts(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)
