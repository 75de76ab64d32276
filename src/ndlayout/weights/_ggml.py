"""The codec for GGUF's block types."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from .._array.assignment import asarray
from .._dtypes import DType
from .._graph.calls import compute
from .._graph.recipes import recipe
from .._layout.errors import Shape
from . import _ggml_grids, _ggml_rounded, _ggml_searched
from ._codec import RECORDS, Codec, Codes, Fields, Stored, Tensors, blank
from ._ggml_block import Block, pack, unpack

_F16, _F32 = np.float16, np.float32
BLOCKS = _ggml_rounded.BLOCKS | _ggml_searched.BLOCKS | _ggml_grids.BLOCKS
# Those that other schemes can hold: the kind of their codes, its bits, and the scales' member.
_SHARED = {"Q4_0": ("integer", 4, "d"), "Q8_0": ("integer", 8, "d"), "MXFP4": ("mx", 4, "e")}


@dataclass(frozen=True)
class Gguf(Codec):
    type: str

    any_rank = weighs = True

    @property
    def block(self) -> Block:
        return BLOCKS[self.type]

    def units(self) -> tuple[int, int]:
        return 1, self.block.size

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        nbytes = shape[-1] // self.block.size * self.block.record.itemsize
        return {"data": Stored((*shape[:-1], nbytes), ("uint8",))}

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        records = tensors["data"].reshape(self.matrix(shape)[0], -1).view(self.block.record)
        return {name: asarray(records[name]) for name in records.dtype.names or ()}

    def decode(self, fields: Fields, columns: int) -> Any:
        return self.block.decode(fields).reshape(-1, columns)

    def records(self, tensors: Tensors, shape: Shape) -> Fields:
        """A block's members lie side by side, so one load can serve several."""
        return {RECORDS: asarray(tensors["data"].reshape(self.matrix(shape)[0], -1))}

    def spans(self, fields: Fields, columns: int) -> dict[str, Fraction | None]:
        return {RECORDS: Fraction(self.block.size, self.block.record.itemsize)}

    def members(self, records: Any) -> Fields:
        blocks = records.reshape(records.shape[0], -1, self.block.record.itemsize)
        return {
            name: blocks[..., start : start + dtype.itemsize].view(dtype.base)
            for name, (dtype, start, *_) in (self.block.record.fields or {}).items()
        }

    def encode(self, x: Any, fields: Fields, importance: Any = None) -> tuple[Fields, Any]:
        plain = check_can_encode(f"gguf:{self.type}")
        blocks = len(x), -1, self.block.size
        if importance is None:
            encoded = plain(x.reshape(blocks))
        else:
            assert self.block.weighted
            encoded = self.block.weighted(x.reshape(blocks), importance.reshape(blocks))
        members = {name: encoded[name].astype(field.dtype) for name, field in fields.items()}
        checked = [(encoded | members)[name] for name in ("d", "m") if name in encoded]
        return members, reduce(np.add, (abs(scale.astype(_F32)) for scale in checked))

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        if self.type not in _SHARED:
            return None
        kind, bits, scales = _SHARED[self.type]
        codes = compute(_unpacked, (fields["qs"],), None, "C")
        return Codes(kind, codes, fields[scales][..., 0], 32, bits)

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        kind, bits, member = _SHARED.get(self.type, ("", 0, ""))
        fitted = codes.fitted(kind, bits, 32, _F16 if member == "d" else np.uint8, centred=True)
        if fitted.groups is not None:
            return None
        fields = self.fields(tensors := blank(self, shape, np.dtype(_F32)), shape)
        fields[member][..., 0] = fitted.scales
        compute(_packed, (fitted.codes,), fields["qs"], bits=bits)
        return tensors


def check_can_encode(scheme: str) -> Callable[[Any], Fields]:
    """It gives the encoder."""
    if isinstance(encode := BLOCKS[scheme.removeprefix("gguf:")].encode, str):
        raise ValueError(f"{scheme} can be read but not encoded: {encode}")
    return encode


@recipe
def _unpacked(qs: Any) -> Any:
    codes = qs.view(np.uint8) ^ 128 if qs.dtype == np.int8 else unpack(qs, 4, 16).astype("uint4")
    return codes.reshape(len(qs), -1)


@recipe
def _packed(codes: Any, bits: int) -> Any:
    blocks = codes.astype(np.uint8).reshape(len(codes), -1, 32)
    return pack(blocks, 4, 16) if bits == 4 else (blocks ^ 128).view(np.int8)
