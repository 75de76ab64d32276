"""A byte for each value, float8 or int8, with a scale for each matrix, row or block.

A block may span rows, so a pass of its own chooses the scales.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray, copyto
from .._dtypes import DType, DTypeLike, NDArray, resolve
from .._functions.quantization import over_blocks
from .._graph.calls import compute
from .._graph.recipes import recipe
from .._layout.errors import Shape
from ._codec import (
    FLOATS,
    Codes,
    Fields,
    LossError,
    Slabs,
    Source,
    Stored,
    Tensors,
    blank,
    count_of,
    integer_traits,
    is_centred,
    of_groups,
    over_groups,
    rounded_to,
    scale_dtypes,
)
from ._floats import E4M3, E8M0
from ._grouped import Grouped, needs_scale

_F32 = np.float32
# Each dtype's largest value, and half a step above it.
_FLOAT8 = {
    E4M3: (448, 464),
    "float8_e5m2": (57344, 61440),
    "float8_e4m3fnuz": (240, 248),
    "float8_e5m2fnuz": (57344, 61440),
}


@dataclass(frozen=True)
class Scaled(Grouped):
    """The fields "scales" and "zeros" have a row for each row, and a column for each block."""

    block: str = "tensor"

    stacks = True
    prepared = "scales", "zeros"
    scales_name = "weight_scale"

    def __post_init__(self) -> None:
        sides = self.block.split("x")
        if self.block not in ("tensor", "channel") and not (
            len(sides) == 2 and all(side.isdecimal() and int(side) for side in sides)
        ):
            raise ValueError(
                f"block={self.block} must be tensor, channel, or sides such as 128x128"
            )

    def sides(self, shape: Shape) -> Shape:
        named = {"tensor": shape[-2:], "channel": (1, shape[-1])}.get(self.block)
        return named or tuple(map(int, self.block.split("x")))

    def size(self, columns: int) -> int:
        return self.sides((1, columns))[1]

    def counts(self, shape: Shape) -> Shape:
        """Of each matrix's blocks."""
        return tuple(map(count_of, shape[-2:], self.sides(shape)))

    def stored_scales(self, shape: Shape, dtype: DType) -> Stored:
        dtypes, names = (*scale_dtypes(dtype), E8M0, "uint8"), ("weight_scale_inv", "scale_weight")
        scales = Stored((*shape[:-2], *self.counts(shape)), dtypes, aliases=(*names, "scale"))
        if self.block != "tensor":
            return scales
        # The matrices of a stack may share one.
        return (
            scales._replace(shape=(1,))
            if len(shape) == 2
            else scales._replace(other_shapes=((1,),))
        )

    def grids(self, tensors: Tensors, shape: Shape) -> dict[str, NDArray]:
        """The scales and any zero points, as (matrices, blocks down, blocks across)."""
        scales = tensors[self.scales_name]
        grids = {"scales": scales.view(resolve(E8M0)) if scales.dtype == np.uint8 else scales}
        if "weight_zero_point" in tensors:
            grids["zeros"] = tensors["weight_zero_point"]
            if grids["zeros"].size != scales.size:
                raise ValueError("weight_zero_point needs as many elements as weight_scale has")
        return {name: grid.reshape(-1, *self.counts(shape)) for name, grid in grids.items()}

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        fields = {"codes": asarray(tensors["weight"].reshape(self.matrix(shape)))}
        each = math.prod(shape[:-2]), shape[-2], self.counts(shape)[1]
        for name, grid in self.grids(tensors, shape).items():
            rows = over_blocks(asarray(grid), (1, self.sides(shape)[0], 1), each)
            fields[name] = rows.broadcast_to(each).reshape(-1, each[2])
        return fields

    def spread(self, values: Any, fields: Fields, columns: int) -> Any:
        return over_groups(values.astype(_F32), self.size(columns), columns)

    def values(self, codes: Any, fields: Fields) -> Any:
        codes, columns = codes.astype(_F32), codes.shape[1]
        if "zeros" in fields:
            codes = codes - self.spread(fields["zeros"], fields, columns)
        return codes * self.spread(fields["scales"], fields, columns)

    def decode_in(self, dtype: DTypeLike, fields: Fields, columns: int) -> Any:
        scales = rounded_to(dtype, fields["scales"].astype(_F32))
        return self.decode(fields | {"scales": scales}, columns)

    def positions(self, x: Any, fields: Fields) -> Any:
        return x / self.spread(fields["scales"], fields, x.shape[1])

    def scales_for(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        return {}, fields["scales"].astype(_F32)

    def steps(self, tensors: Tensors) -> float:
        """How many scales the largest magnitude comes to; with zero points, the whole range."""
        raise NotImplementedError

    def prepare(self, tensors: Tensors, shape: Shape, source: Source) -> None:
        low, high = self._ranges(tensors, shape, source.slabs())
        if self.block == "tensor" and source.peak is not None:
            high[...] = source.reached(float(np.maximum(high, -low).max()))
            low = -high
        self._cover(tensors, shape, low, high, np.True_)

    def widen(self, tensors: Tensors, shape: Shape, slabs: Slabs) -> None:
        fates = self.fates(self.fields(tensors, shape), slabs)
        _, greatest = self._ranges(tensors, shape, ((first, fate) for first, _, fate in fates))
        if (chosen := needs_scale(greatest)).any():
            self._cover(tensors, shape, *self._ranges(tensors, shape, slabs()), chosen)

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        return self.kind, {"block": self.block}

    def placed(self, tensors: Tensors, shape: Shape, fields: Fields) -> Tensors:
        """The tensors, filled from such fields if each block's rows agree."""
        copyto(asarray(tensors["weight"].reshape(self.matrix(shape))), fields["codes"])
        height = self.sides(shape)[0]
        for name, grid in self.grids(tensors, shape).items():
            rows = np.asarray(fields[name].to("C")).reshape(len(grid), shape[-2], -1)
            grid[...] = rows[:, ::height]
            if grid.repeat(min(height, shape[-2]), 1)[:, : shape[-2]].tobytes() != rows.tobytes():
                raise LossError(f"its scales differ within {min(height, shape[-2])} rows")
        return tensors

    def _ranges(
        self, tensors: Tensors, shape: Shape, slabs: Iterable[tuple[int, Array]]
    ) -> tuple[NDArray, NDArray]:
        """Each block's least and greatest value, or 0. Without zero points they are symmetric."""
        grids, (height, width) = self.grids(tensors, shape), self.sides(shape)
        bounds = np.zeros((2 if "zeros" in grids else 1, *grids["scales"].shape), _F32)
        for first, slab in slabs:
            matrices, rows = np.divmod(np.arange(first, first + len(slab)), shape[-2])
            blocks = matrices % bounds.shape[1], rows // height
            extremes = compute(_extremes, (slab,), width=width, signed="zeros" in grids)
            with np.errstate(invalid="ignore"):
                for bound, extreme in zip(bounds, extremes):
                    np.maximum.at(bound, blocks, np.asarray(extreme.to("C")))
        return -bounds[0], bounds[-1]

    def _cover(
        self, tensors: Tensors, shape: Shape, low: NDArray, high: NDArray, chosen: Any
    ) -> None:
        """Gives the chosen blocks the scales for those ranges."""
        grids = self.grids(tensors, shape)
        with np.errstate(all="ignore"):
            span = high - low if "zeros" in grids else high
            wanted = span / _F32(self.steps(tensors))
            scales = _rounded_up(np.where(wanted == 0, 1, wanted), grids["scales"].dtype)
            np.copyto(grids["scales"], scales, where=chosen)
            if "zeros" in grids:
                zeros = np.rint(-low / scales.astype(_F32)) + self.reach({})[0]
                np.copyto(grids["zeros"], zeros, "unsafe", chosen)


@dataclass(frozen=True)
class Fp8(Scaled):
    kind = "fp8"

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        codes = Stored(shape, tuple(_FLOAT8))
        return {"weight": codes, "weight_scale": self.stored_scales(shape, dtype)}

    def steps(self, tensors: Tensors) -> float:
        return _FLOAT8[tensors["weight"].dtype.name][0]

    def reach(self, fields: Fields) -> tuple[float, float]:
        limit = _FLOAT8[fields["codes"].dtype.name][1]
        return -limit, limit

    def rounded(self, positions: Any, fields: Fields) -> Any:
        top = _FLOAT8[fields["codes"].dtype.name][0]
        return positions.clip(-top, top).astype(fields["codes"].dtype)

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        if fields["codes"].dtype.name != E4M3:
            return None
        return Codes(self.kind, fields["codes"], fields["scales"], self.size(columns), 8)

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        tensors = blank(self, shape, codes.scales.dtype)
        fitted = codes.fitted(self.kind, 8, self.size(shape[-1]), tensors["weight_scale"].dtype)
        return self.placed(tensors, shape, fitted._asdict())


@dataclass(frozen=True)
class Int8(Scaled):
    block: str = "channel"
    bits: int = 8  # of each byte that the codes use
    sym: bool = True  # whether encoding does without zero points

    kind = "integer"
    widths = tuple(range(2, 9))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in self.widths:
            raise ValueError(f"bits={self.bits} is not supported; use 2 to 8")

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        scales = self.stored_scales(shape, dtype)
        zeros = scales._replace(dtypes=("int8",), optional=True, written=not self.sym, aliases=())
        return {
            "weight": Stored(shape, ("int8",)),
            "weight_scale": scales,
            "weight_zero_point": zeros,
        }

    def steps(self, tensors: Tensors) -> float:
        return 2 * self.middle - 1 if "weight_zero_point" in tensors else self.middle - 1

    def positions(self, x: Any, fields: Fields) -> Any:
        steps = np.rint(super().positions(x, fields))
        return (
            steps + self.spread(fields["zeros"], fields, x.shape[1]) if "zeros" in fields else steps
        )

    def reach(self, fields: Fields) -> tuple[float, float]:
        return -self.middle, self.middle - 1

    def rounded(self, positions: Any, fields: Fields) -> Any:
        return positions.clip(*self.reach(fields)).astype(np.int8)

    def describes(self, fields: Fields) -> bool:
        return not self.sym or is_centred(self._zeros(fields), self.bits)

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        group = -1 if self.block in ("tensor", "channel") else self.size(columns)
        options = integer_traits(self.bits, group, self._zeros(fields))
        return self.kind, options | {"block": self.block}

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        codes, size = fields["codes"].view(np.uint8) + self.middle, self.size(columns)
        if codes.max().item() >= 2 * self.middle:
            raise LossError(f"its codes need more than bits={self.bits}")
        return Codes(self.kind, codes, fields["scales"], size, self.bits, self._zeros(fields))

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        tensors = blank(self, shape, codes.scales.dtype)
        size, dtype = self.size(shape[-1]), tensors["weight_scale"].dtype
        fitted = codes.fitted(self.kind, self.bits, size, dtype, self.sym)
        if fitted.groups is not None:
            return None
        zeros = np.full(fitted.scales.shape, self.middle) if fitted.zeros is None else fitted.zeros
        signed = {
            name: (asarray(unsigned).astype(np.uint8) - self.middle).view(np.int8)
            for name, unsigned in (("codes", fitted.codes), ("zeros", zeros))
        }
        return self.placed(tensors, shape, signed | {"scales": fitted.scales})

    def _zeros(self, fields: Fields) -> Any:
        return fields["zeros"].astype(np.int32) + self.middle if "zeros" in fields else None


@dataclass(frozen=True)
class BnbInt8(Scaled):
    """SCB is each row's largest magnitude, for which the code is 127."""

    block: str = "channel"

    stacks = False
    scales_name = "SCB"

    def __post_init__(self) -> None:
        if self.block != "channel":
            raise ValueError(f"block={self.block} must be channel")

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        return {
            "weight": Stored(shape, ("int8",)),
            "SCB": Stored(shape[:1], FLOATS[::-1]),
            "weight_format": Stored((), ("uint8",), optional=True),
        }

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        if format := int(tensors.get("weight_format", 0)):
            raise ValueError(
                f"weight_format is {format}, a GPU's tiled order; only 0, row by row, is supported"
            )
        return super().fields(tensors, shape)

    def steps(self, tensors: Tensors) -> float:
        return 1

    def values(self, codes: Any, fields: Fields) -> Any:
        return super().values(codes, fields) * (1 / 127)

    def positions(self, x: Any, fields: Fields) -> Any:
        return np.rint(super().positions(x, fields) * 127)

    def reach(self, fields: Fields) -> tuple[float, float]:
        return -127, 127

    def rounded(self, positions: Any, fields: Fields) -> Any:
        return positions.clip(-127, 127).astype(np.int8)


def _rounded_up(wanted: NDArray, dtype: DType) -> NDArray:
    """Of positive float32, whose bits rise as they do."""
    scales = wanted.astype(dtype)
    scales.view(f"u{dtype.itemsize}")[scales.astype(_F32) < wanted] += 1
    return scales


@recipe
def _extremes(x: Any, width: int, signed: bool) -> Any:
    """How far each group reaches below 0 and above it, or else in either direction."""
    x = x.astype(_F32)
    return tuple(of_groups("maximum", side, width) for side in ((-x, x) if signed else (abs(x),)))
