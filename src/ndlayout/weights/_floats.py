"""Small floats in short blocks, whose scales have one byte: MXFP4, MXFP8 and NVFP4."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray, copyto
from .._dtypes import DType, NDArray, resolve
from .._functions.physical import from_physical
from .._functions.quantization import over_blocks
from .._graph.recipes import lookup, stored
from .._layout.errors import Shape
from ._codec import (
    Codes,
    Fields,
    LossError,
    RangeError,
    Slabs,
    Source,
    Stored,
    Tensors,
    blank,
    count_of,
    of_groups,
    peak_of,
)
from ._grouped import OUT_OF_REACH, Grouped

_F32, _I32 = np.float32, np.int32
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], _F32)
E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"


def halves(packed: Any, high_first: bool) -> Any:
    """Two int32 for each byte, whose low four bits are its codes."""
    shifts = np.array((4, 0) if high_first else (0, 4), _I32)
    return (packed.astype(_I32)[..., None] >> shifts).reshape(len(packed), -1)


def paired(codes: Any, high_first: bool) -> Any:
    """The inverse of `halves`."""
    codes = stored(codes.astype(np.uint8) & 15)
    first, second = codes[:, ::2], codes[:, 1::2]
    return first << 4 | second if high_first else first | second << 4


@dataclass(frozen=True)
class Microscaled(Grouped):
    """A power of two for every 32 codes."""

    tiled: bool = False  # whether the scales lie in tiles of 128 by 4, as tensor cores read them

    any_rank = True
    block = 32
    scale_dtypes = "uint8", E8M0
    limit = 0.0  # half a step above the largest code

    def units(self) -> tuple[int, int]:
        return 1, self.block

    def size(self, columns: int) -> int:
        return self.block

    def stored_scales(self, shape: Shape) -> Stored:
        rows, blocks = self.matrix(shape)[0], shape[-1] // self.block
        names = "scales", "scale", "weight_scale_inv"
        if not self.tiled:
            return Stored((*shape[:-1], blocks), self.scale_dtypes, aliases=names)
        down, across = count_of(rows, 128), count_of(blocks, 4)
        padded = ((128 * down, 4 * across),)
        return Stored(
            (32 * down, 16 * across), self.scale_dtypes, aliases=names, other_shapes=padded
        )

    def views(self, codes: NDArray, scales: NDArray, shape: Shape) -> Fields:
        (rows, columns), format = self.matrix(shape), "AB32a(1)4a(32)4b" if self.tiled else "ab"
        blocks = rows, columns // self.block
        return {
            "codes": asarray(codes.view(np.uint8).reshape(rows, -1)),
            "scales": from_physical(
                scales.view(np.uint8).reshape(-1), format, blocks, self.scale_dtypes[0]
            ),
        }

    def levels(self, codes: Any) -> Any:
        raise NotImplementedError

    def real_scales(self, fields: Fields) -> Any:
        return fields["scales"].view(E8M0).astype(_F32)

    def inverse_scales(self, fields: Fields) -> Any:
        return (254 - fields["scales"].astype(_I32) << 23).view(_F32)

    def values(self, codes: Any, fields: Fields) -> Any:
        return self.levels(codes) * self.spread(self.real_scales(fields), fields, codes.shape[1])

    def positions(self, x: Any, fields: Fields) -> Any:
        return x * self.spread(self.inverse_scales(fields), fields, x.shape[1])

    def reach(self, fields: Fields) -> tuple[float, float]:
        return -self.limit, self.limit

    def peaks(self, x: Any) -> Any:
        return stored(of_groups("maximum", abs(x), self.block))

    def covering(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        peaks = self.peaks(x)
        exponents = ((peaks / self.limit).view(_I32) >> 23) + 1
        return {"scales": stored(np.where(peaks == 0, 0, exponents).astype(np.uint8))}, peaks


@dataclass(frozen=True)
class Mxfp8(Microscaled):
    kind, limit = "fp8", 464.0

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        codes = Stored(shape, (E4M3,), aliases=("qdata",))
        return {"weight": codes, "weight_scale": self.stored_scales(shape)}

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        return self.views(tensors["weight"], tensors["weight_scale"], shape)

    def levels(self, codes: Any) -> Any:
        return codes.view(E4M3).astype(_F32)

    def rounded(self, positions: Any, fields: Fields) -> Any:
        return positions.clip(-448, 448).astype(E4M3).view(np.uint8)

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        return self.kind, {"block": "1x32"}

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        return Codes(self.kind, fields["codes"].view(E4M3), fields["scales"].view(E8M0), 32, 8)

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        fitted = codes.fitted(self.kind, 8, self.block, E8M0)
        fields = self.fields(tensors := blank(self, shape, resolve("float32")), shape)
        copyto(fields["codes"], fitted.codes.view(np.uint8))
        copyto(fields["scales"], fitted.scales.view(np.uint8))
        return tensors


@dataclass(frozen=True)
class Mxfp4(Microscaled):
    """E2M1 codes, two to a byte."""

    high_first: bool = False  # whether a byte's high half comes first

    kind, limit = "mx", 7.0

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        names, packed = ("weight", "blocks", "qdata"), (*shape[:-1], shape[-1] // 2)
        codes = Stored(packed, ("uint8", "int8"), aliases=names)
        return {"weight_packed": codes, "weight_scale": self.stored_scales(shape)}

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        return self.views(tensors["weight_packed"], tensors["weight_scale"], shape)

    def unpacked(self, fields: Fields, columns: int) -> Any:
        return halves(fields["codes"], self.high_first)

    def packed(self, codes: Any, fields: Fields) -> Fields:
        return {"codes": paired(codes, self.high_first)}

    def levels(self, codes: Any) -> Any:
        return lookup(_E2M1, codes.astype(_I32))

    def rounded(self, positions: Any, fields: Fields) -> Any:
        return positions.astype("float4_e2m1fn").view("uint4").astype(np.uint8)

    def scales_for(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        """As the OCP's specification does: the peak's exponent, less that of the largest code."""
        peaks = self.peaks(x)
        exponents = np.maximum((peaks.view(_I32) >> 23) - 2, 0)
        return {"scales": stored(exponents.astype(np.uint8))}, peaks

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        packed = self._ordered(fields["codes"])
        codes = from_physical(packed.storage, "ab", (len(packed), columns), "uint4")
        whole: Fields = {name: fields.get(name) for name in ("divisor", "factor")}
        return Codes(self.kind, codes, fields["scales"], self.block, **whole)

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        fitted = codes.fitted(self.kind, 4, self.block, self.scale_dtypes[0])
        tensors = blank(self, shape, resolve("float32")) | self.global_scales(codes, shape)
        fields = self.fields(tensors, shape)
        packed = fields["codes"]
        copyto(from_physical(packed.storage, "ab", fitted.codes.shape, "uint4"), fitted.codes)
        if self.high_first:
            copyto(packed, self._ordered(packed))
        copyto(fields["scales"], fitted.scales)
        return tensors

    def global_scales(self, codes: Codes, shape: Shape) -> dict[str, NDArray]:
        """The tensors that hold those of `codes`."""
        if not (_is_one(codes.divisor) and _is_one(codes.factor)):
            raise LossError("it has a global scale")
        return {}

    def _ordered(self, packed: Any) -> Any:
        """From the low half first to this scheme's order, or back."""
        return packed << 4 | packed >> 4 if self.high_first else packed


@dataclass(frozen=True)
class Nvfp4(Mxfp4):
    """A float8 for every 16 codes, and a float32 that divides or multiplies them all."""

    factor: bool = False  # whether encoding writes the one that multiplies

    kind, block = "nv", 16
    scale_dtypes = E4M3, "uint8"
    prepared = "divisor", "factor"
    least_scale = 2**-6

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        each = ((*shape[:-2], 1),)  # one for each matrix of a stack
        scale = Stored((1,), ("float32",), optional=True, other_shapes=each)
        return super().stored(shape, dtype) | {
            "weight_global_scale": scale._replace(written=not self.factor),
            "weight_scale_2": scale._replace(written=self.factor, aliases=("per_tensor_scale",)),
        }

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        fields, rows = super().fields(tensors, shape), self.matrix(shape)[0]
        for field, name in _GLOBAL_SCALES.items():
            if name in tensors:
                scales = asarray(tensors[name].reshape(-1, 1))
                scales = over_blocks(scales, (rows // len(scales), 1), (rows, 1))
                fields[field] = scales.broadcast_to((rows, 1))
        return fields

    def real_scales(self, fields: Fields) -> Any:
        scales = fields["scales"].astype(_F32)
        scales = scales * fields["factor"] if "factor" in fields else scales
        return scales / fields["divisor"] if "divisor" in fields else scales

    def inverse_scales(self, fields: Fields) -> Any:
        return self._gain(fields) / fields["scales"].astype(_F32)

    def prepare(self, tensors: Tensors, shape: Shape, source: Source) -> None:
        peak = source.reached(peak_of(source.slabs))
        peak = peak if 1e-30 < peak < math.inf else 448 * 6
        if self.factor:
            tensors["weight_scale_2"][:] = peak / (448 * 6)
        else:
            tensors["weight_global_scale"][:] = 448 * 6 / peak

    def covering(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        peaks = self.peaks(x)
        scales = (peaks / 6 * self._gain(fields)).clip(self.least_scale, 448)
        return {"scales": stored(scales.astype(E4M3))}, peaks

    def scales_for(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        return self.covering(x, fields)

    def widen(self, tensors: Tensors, shape: Shape, slabs: Slabs) -> None:
        super().widen(tensors, shape, slabs)
        for first, slab, fates in self.fates(self.fields(tensors, shape), slabs):
            if (beyond := fates == OUT_OF_REACH).any() and np.isfinite(slab).all():
                row, column = np.argwhere(np.asarray(beyond))[0]
                value = slab[row, column].astype(_F32).item()
                index = np.unravel_index((first + row) * shape[-1] + column, shape)
                raise RangeError(
                    f"the weight has {value:g} at {list(map(int, index))}, beyond the reach of "
                    "its global scale, which other weights may share; encode it anew"
                )

    def describes(self, fields: Fields) -> bool:
        return self.factor == ("factor" in fields)

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        return self.kind, {"factor": "factor" in fields}

    def global_scales(self, codes: Codes, shape: Shape) -> dict[str, NDArray]:
        kept, other = (
            (codes.factor, codes.divisor) if self.factor else (codes.divisor, codes.factor)
        )
        if not _is_one(other):
            raise LossError("one's global scale multiplies, and the other's divides (see factor=)")
        scales = np.ones(1, _F32) if kept is None else np.asarray(kept[:, 0].to("C"))
        if (scales == scales[0]).all():
            scales = scales[:1]
        else:
            scales = scales[:: shape[-2]].reshape(*shape[:-2], 1)
        return {_GLOBAL_SCALES["factor" if self.factor else "divisor"]: scales.copy()}

    def _gain(self, fields: Fields) -> Any:
        """From a block's real scale to its float8."""
        gain = fields.get("divisor", 1)
        return gain / fields["factor"] if "factor" in fields else gain


@dataclass(frozen=True)
class ModelOptNvfp4(Nvfp4):
    """Each matrix's codes and scales are transposed, for experts that are held as (in, out)."""

    factor: bool = True

    kind, any_rank, stacks = "", False, True

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        tensors, (*stack, rows, columns) = super().stored(shape, dtype), shape
        for name, width in ("weight_packed", 2), ("weight_scale", self.block):
            tensors[name] = tensors[name]._replace(shape=(*stack, columns // width, rows))
        return tensors

    def views(self, codes: NDArray, scales: NDArray, shape: Shape) -> Fields:
        def view(tensor: NDArray, dtype: str) -> Array:
            extents = self.matrix(shape)[0], tensor.shape[-2]
            return from_physical(tensor.view(np.uint8).ravel(), f"Ab{shape[-2]}a", extents, dtype)

        return {"codes": view(codes, "uint8"), "scales": view(scales, E4M3)}

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        return None

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        raise LossError("nothing is repacked into its transposed form")


_GLOBAL_SCALES = {"divisor": "weight_global_scale", "factor": "weight_scale_2"}


def _is_one(scales: Array | None) -> bool:
    return scales is None or bool((scales == 1).all())
