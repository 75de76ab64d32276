""".safetensors files. Each tensor is its physical array; the metadata says how to read it.

The metadata's "ndlayout" entry is JSON, described in docs/files.md.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, TypeGuard

from .. import _dtypes
from .._dtypes import DType, bytes_for, is_packed, packing_of
from .._layout import Layout, LayoutError
from .._layout.errors import Shape, as_shape
from .._layout.form import Form
from .._layout.formats import stored_meaning
from .._layout.layout import wrap
from ..weights._schemes import parse
from .decoded import Decoded
from .describe import Description
from .errors import about_tensor, quoted
from .metadata import as_text, from_text
from .opaque import Declared
from .reader import LARGEST_HEADER, Reader, require
from .sources import InFile
from .streaming import Streamer
from .tensors import KINDS, Contents, Tensor, stored_shape

EXTENSION = ".safetensors"
KEY = "ndlayout"
FRAMEWORK = {"format": "pt"}  # Hugging Face's loaders refuse metadata that names none
# The second adds int4 and uint4 as U8, the third all other dtypes that have no code, and the fourth
# the types of metadata and transposed weights. A file has the first version that can describe it.
_VERSIONS = 1, 2, 3, 4
_NEEDS = {None: 1, "int4": 2, "uint4": 2}

_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    "C64": "complex64",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(reader: Reader, description: Description) -> Contents:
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
    annotations = _annotations(metadata.pop(KEY, None))

    tensors = {}
    for name, entry in header.items():
        try:
            tensors[name] = _tensor(
                reader, 8 + length, name, entry, annotations["tensors"].get(name)
            )
        except (ValueError, TypeError) as error:
            raise about_tensor(name, error) from None
    _check_tiling(
        sorted(entry["data_offsets"] for entry in header.values()), reader.size - 8 - length
    )
    tensors = _with_weights(tensors, annotations.get("weights", {}))
    metadata = from_text(metadata, annotations.get("types"))
    return Contents(tensors, not (annotations.get("unnamed") and len(tensors) == 1), metadata)


def write(file: BinaryIO, contents: Contents, streamer: Streamer) -> None:
    tensors, weights = _in_parts(contents.tensors)
    entries, described, widths = {}, {}, {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == _METADATA:
            raise ValueError(f"{name!r} cannot name a tensor; use a string other than {_METADATA}")
        if opaque := tensor.opaque:
            tensor.check_container(EXTENSION)
            code, shape, description = opaque.dtype, opaque.shape, opaque.metadata
            widths[name] = tensor.nbytes // (math.prod(shape) or 1)
        else:
            code, shape, description = _encoded(tensor.layout._form, tensor.dtype)
            widths[name] = tensor.dtype.itemsize
            if not code:
                raise TypeError(f".safetensors has no {tensor.dtype} for tensor {name!r}; use .npy")
        entries[name] = {"dtype": code, "shape": shape}
        if description:
            described[name] = description

    # With the widest items first, every tensor is aligned to its item size.
    order, end = sorted(tensors, key=widths.__getitem__, reverse=True), 0
    for name in order:
        start, end = end, end + tensors[name].nbytes
        entries[name]["data_offsets"] = start, end

    version = max((_NEEDS.get(entry.get("dtype"), 3) for entry in described.values()), default=1)
    texts, types = as_text(contents.metadata)
    if types or any("transposed" in entry for entry in weights.values()):
        version = 4
    optional = {"unnamed": not contents.named, "weights": weights, "types": types}
    annotations = {"version": version, "tensors": described}
    annotations |= {key: value for key, value in optional.items() if value}
    header = {_METADATA: FRAMEWORK | texts | {KEY: _compact(annotations)}, **entries}
    text = _compact(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > LARGEST_HEADER:
        raise ValueError(
            f"its header would have {len(text)} bytes, and readers stop at {LARGEST_HEADER}; "
            "write a sharded checkpoint"
        )
    file.write(len(text).to_bytes(8, "little") + text)
    streamer.append(file, *(tensors[name] for name in order))


def header_bytes(contents: Contents) -> int:
    """At most, for the metadata that is no tensor's."""
    texts, types = as_text(contents.metadata)
    return len(_compact([texts, _compact(types)]).encode())


def _in_parts(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, and for our metadata those that are an encoded weight together."""
    stored, weights = {}, dict[str, Any]()
    for name, tensor in tensors.items():
        if not (weight := tensor.weight):
            stored[name] = tensor.storable()
            continue
        names = tensor.part_names(name)
        if clashes := {*names.values()} & (stored.keys() | tensors.keys() - {name}):
            raise ValueError(f"{quoted(min(clashes))} would also be a part of {name!r}; rename one")
        stored |= {names[key]: part for key, part in tensor.parts().items()}
        weights[name] = {"scheme": weight.scheme, "shape": weight.shape, "tensors": names}
        weights[name] |= {"transposed": True} if tensor.is_transposed else {}
    return stored, weights


def _with_weights(tensors: dict[str, Tensor], weights: Any) -> dict[str, Tensor]:
    """A weight that another tool has changed, or whose scheme is a later one, stays in parts."""
    owners: dict[str, tuple[str, Tensor]] = {}
    for name, entry in weights.items() if isinstance(weights, dict) else ():
        with suppress(LookupError, AttributeError, ValueError, TypeError):
            names, (scheme, _) = entry["tensors"], parse(entry["scheme"])
            parts: Any = {key: tensors[part].source for key, part in names.items()}
            if name not in tensors or name in names.values():
                decoded = Decoded(scheme, as_shape(entry["shape"]), parts, names)
                weight = Tensor.of_weight(decoded, entry.get("transposed") is True)
                owners |= dict.fromkeys(names.values(), (name, weight))
    return dict(owners.get(name, (name, t)) for name, t in tensors.items()) if owners else tensors


@lru_cache(maxsize=KINDS)
def _encoded(form: Form, dtype: DType) -> tuple[str, Shape, dict[str, Any] | None]:
    """The dtype and shape for the header, and the entry for our metadata, unless it needs none."""
    layout = wrap(form)
    annotation = {"format": layout.format, "shape": layout.shape}
    if _is_held_as_bytes(layout, dtype):
        return "U8", _shape(layout, dtype), annotation | {"dtype": dtype.name}
    plain = layout.itemsize is None and layout == Layout("C", layout.shape)
    return _CODES.get(dtype.name, ""), _shape(layout, dtype), None if plain else annotation


def _is_held_as_bytes(layout: Layout, dtype: DType) -> bool:
    """If the format has no code for a narrow dtype, or its items do not fill whole bytes."""
    lacking = dtype.name not in _CODES and dtype.itemsize == 1
    return lacking or bool(layout.span % packing_of(dtype).items)


def _shape(layout: Layout, dtype: DType) -> Shape:
    """In the header. Packed bytes keep their rows, if those are whole bytes."""
    shape = stored_shape(layout)
    if not (is_packed(dtype) and _is_held_as_bytes(layout, dtype)):
        return shape
    if shape and not shape[-1] % packing_of(dtype).items:
        return *shape[:-1], bytes_for(shape[-1], dtype)
    return (bytes_for(layout.span, dtype),)


def _tensor(reader: Reader, data: int, name: str, entry: Any, annotation: Any) -> Tensor:
    members = entry if isinstance(entry, dict) else {}
    code, shape, offsets = members.get("dtype"), members.get("shape"), members.get("data_offsets")
    if not (
        isinstance(code, str)
        and _are_counts(shape)
        and _are_counts(offsets)
        and len(offsets) == 2
        and offsets[0] <= offsets[1]
    ):
        raise ValueError("its entry is damaged: it needs a dtype, a shape and two data_offsets")
    start, nbytes = data + offsets[0], offsets[1] - offsets[0]
    require(reader, start + nbytes, "its data")
    if annotation is not None and not (
        isinstance(annotation, dict)
        and isinstance(annotation.get("format"), str)
        and _are_counts(annotation.get("shape"))
    ):
        raise ValueError("its layout in the metadata is damaged: it needs a format and a shape")
    if code not in _DTYPES:
        declared = Declared(name, code, as_shape(shape), EXTENSION, metadata=annotation)
        return Tensor.of_bytes(reader, start, nbytes, declared)
    if annotation is not None:
        dtype_name = str(annotation.get("dtype", _DTYPES[code]))
        annotation = annotation["format"], tuple(annotation["shape"]), dtype_name
    layout, dtype = _decoded(code, tuple(shape), nbytes, annotation)
    return Tensor(InFile(reader, start, layout, dtype), layout, dtype)


@lru_cache(maxsize=KINDS)
def _decoded(
    code: str, shape: Shape, nbytes: int, annotation: tuple[str, Shape, str] | None
) -> tuple[Layout, DType]:
    """`annotation` is the format, logical shape and dtype that our metadata gives."""
    dtype, layout = _dtypes.resolve(_DTYPES[code]), Layout("C", shape)
    if nbytes != (needed := bytes_for(layout.size, dtype)):
        raise ValueError(
            f"shape {shape} of {dtype} takes {needed} bytes, but its offsets span {nbytes}"
        )
    if annotation is None:
        return layout, dtype
    format, logical_shape, dtype_name = annotation
    if dtype_name != _DTYPES[code] and (code != "U8" or dtype_name not in _dtypes.ML_NAMES[1:]):
        raise ValueError(
            f"the metadata says that its {code} items hold {quoted(dtype_name)}, but only U8 can "
            "hold another dtype, which is one of 8 bits or fewer"
        )
    dtype = _dtypes.resolve(dtype_name)
    layout = Layout(stored_meaning(format, _dtypes.size_of(dtype)), logical_shape, dtype)
    if _shape(layout, dtype) != shape:
        raise LayoutError(
            f"the metadata says {layout!r}, which is stored with shape {_shape(layout, dtype)}, "
            f"but it has shape {shape}; another tool may have changed it and kept the metadata"
        )
    return layout, dtype


def _annotations(text: str | None) -> dict[str, Any]:
    if text is None:
        return {"tensors": {}}
    annotations = json_object(text, f"its {KEY!r} metadata")
    if (version := annotations.get("version")) not in _VERSIONS:
        raise ValueError(
            f"its layouts are in version {str(version)[:40]} of the format, and this "
            f"ndlayout reads up to version {_VERSIONS[-1]}; upgrade ndlayout"
        )
    if not isinstance(annotations.get("tensors"), dict):
        raise ValueError(f"its {KEY!r} metadata is damaged: it lists no tensors")
    return annotations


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
    if not isinstance(value, list):
        return False
    for item in value:  # noqa: SIM110 (a generator costs more than the test)
        if type(item) is not int or item < 0:
            return False
    return True


def json_object(text: str | bytes, subject: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_distinct)
        if re.search(rb"\\u[dD]|\xed", text.encode() if isinstance(text, str) else text):
            _compact(value).encode()  # half a surrogate pair is no text, and could not be written
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject} is damaged, or is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{subject} is damaged: it is not a JSON object")
    return value


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{quoted(name)} appears twice")
    return entries
