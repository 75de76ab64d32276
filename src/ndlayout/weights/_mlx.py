"""MLX's modes. In all of them, a row's codes are a stream of bits in uint32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._array.assignment import asarray, copyto
from .._dtypes import DType, DTypeLike
from .._graph.recipes import stored
from .._layout.errors import Shape
from ._affine import WORDS, Unsigned
from ._codec import (
    Codes,
    Fields,
    LossError,
    Source,
    Stored,
    Tensors,
    blank,
    exactly,
    integer_traits,
    of_groups,
    rounded_to,
    scale_dtypes,
)
from ._floats import E4M3, Microscaled, Mxfp4, Mxfp8, Nvfp4
from ._search import Blocks, Grid

_F32 = np.float32


@dataclass(frozen=True)
class Mlx(Unsigned):
    """A value is `code * scale + bias`. Scales may be negative."""

    group: int = 64

    any_rank = True
    widths = 1, 2, 3, 4, 5, 6, 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group not in (32, 64, 128):
            raise ValueError(f"group={self.group} must be 32, 64 or 128 for MLX")

    def units(self) -> tuple[int, int]:
        return 1, self.group

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        scales = Stored((*shape[:-1], shape[-1] // self.group), scale_dtypes(dtype))
        codes = Stored((*shape[:-1], self.words(shape[-1])), WORDS[::-1])
        return {"weight": codes, "scales": scales, "biases": scales}

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        rows = self.matrix(shape)[0]
        scaling = {name: asarray(tensors[name].reshape(rows, -1)) for name in ("scales", "biases")}
        return self.along_rows(tensors["weight"], shape) | scaling

    def values(self, codes: Any, fields: Fields) -> Any:
        scales, biases = self._spread(fields, codes.shape[1])
        return codes.astype(_F32) * scales + biases

    def decode_in(self, dtype: DTypeLike, fields: Fields, columns: int) -> Any:
        scales, biases = self._spread(fields, columns)
        return rounded_to(dtype, self.unpacked(fields, columns).astype(_F32) * scales) + biases

    def positions(self, x: Any, fields: Fields) -> Any:
        scales, biases = self._spread(fields, x.shape[1])
        return np.rint((x - biases) / scales)

    def covering(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        low, high = self._extremes(x)
        line = self._line((high - low) / self.top, low, fields)
        return line, line["scales"].astype(_F32) + line["biases"].astype(_F32)

    def scales_for(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        """The best of the range, of MLX's own choice, and of a line fitted to either's codes."""
        whole, finite = self.covering(x, fields)
        best = self.closest(x, fields, whole, self._through_zero(x, fields))
        return self.closest(x, fields, best, self._fitted(x, fields | best)), finite

    def searched(self, blocks: Callable[[Grid], Blocks], fields: Fields) -> Fields:
        scales, minima, _ = blocks(Grid(0, self.top)).best_lines(any_sign=True)
        return self._line(scales, -minima, fields)

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        zeros = self._zeros(fields)
        options = integer_traits(self.bits, self.group, zeros)
        return self.kind, options | {"sym": options["sym"] and zeros is not None}

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        codes = Codes(self.kind, self.unpacked(fields, columns), fields["scales"], self.group)
        if (zeros := self._zeros(fields)) is None:
            return codes._replace(kind="biased", bits=self.bits, zeros=fields["biases"])
        return codes._replace(bits=self.bits, zeros=zeros)

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        fields = self.fields(tensors := blank(self, shape, codes.scales.dtype), shape)
        kind, dtype = "biased" if codes.kind == "biased" else self.kind, fields["scales"].dtype
        fitted = codes.fitted(kind, self.bits, self.group, dtype)
        if fitted.groups is not None:
            return None
        biases: Any = fitted.zeros
        if kind == self.kind:
            if not self._has_exact_products(fitted.scales):
                raise LossError("its scales are too precise for a bias to stand for a zero point")
            zeros = 1 << self.bits - 1 if fitted.zeros is None else fitted.zeros.astype(_F32)
            biases = -(fitted.scales.astype(_F32) * zeros)
        scaling = {"scales": fitted.scales, "biases": exactly(biases, dtype, "biases")}
        for name, field in (self.packed(fitted.codes, fields) | scaling).items():
            copyto(fields[name], field)
        return tensors

    def _spread(self, fields: Fields, columns: int) -> list[Any]:
        return [self.spread(fields[n].astype(_F32), fields, columns) for n in ("scales", "biases")]

    def _extremes(self, x: Any) -> list[Any]:
        return [stored(of_groups(combiner, x, self.group)) for combiner in ("minimum", "maximum")]

    def _line(self, scales: Any, biases: Any, fields: Fields) -> Fields:
        line = {"scales": scales, "biases": biases}
        return {name: stored(part.astype(fields[name].dtype)) for name, part in line.items()}

    def _through_zero(self, x: Any, fields: Fields) -> Fields:
        """The largest magnitude is code 0, and 0 is a whole number of steps from it."""
        low, high = self._extremes(x)
        edge = np.where(abs(low) > abs(high), low, high)
        steps = np.maximum(np.rint(abs(edge) / ((high - low) / self.top)), 1)
        return self._line(-edge / steps, edge, fields)

    def _fitted(self, x: Any, fields: Fields) -> Fields:
        """By least squares. It is NaN, and so never the closest, where all codes are the same."""
        codes = stored(self.codes_for(x, fields))
        code, value, square, product = (
            stored(of_groups("add", terms, self.group)) / self.group
            for terms in (codes, x, codes * codes, codes * x)
        )
        scales = (product - code * value) / (square - code * code)
        scales = rounded_to(fields["scales"].dtype, scales)
        return self._line(scales, value - scales * code, fields)

    def _has_exact_products(self, scales: Any) -> bool:
        """Whether float32 holds a scale times any code, so that the order of steps is no matter."""
        return not (scales.astype(_F32).view(np.int32) & self.top).any()

    def _zeros(self, fields: Fields) -> Any:
        """The zero points that the biases stand for exactly, or None."""
        scales, biases = fields["scales"].astype(_F32), fields["biases"].astype(_F32)
        zeros = np.where(scales == 0, 1 << self.bits - 1, np.rint(-biases / scales))
        exact = (zeros * scales == -biases) & (zeros >= 0) & (zeros <= self.top)
        return zeros.astype(np.int32) if exact.all() and self._has_exact_products(scales) else None


class _Mode(Microscaled):
    """MLX's tensors for a microscaled scheme. Each block takes the best of three scales."""

    bits = 4

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        return {
            "weight": Stored((*shape[:-1], shape[-1] * self.bits // 32), WORDS[::-1]),
            "scales": Stored((*shape[:-1], shape[-1] // self.block), ("uint8",)),
        }

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        return self.views(tensors["weight"], tensors["scales"], shape)

    def scales_for(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        usual, finite = self.covering(x, fields)
        scales = usual["scales"]
        byte = scales.view(np.uint8)
        others = (
            {"scales": stored(b.view(scales.dtype))} for b in (np.maximum(byte, 1) - 1, byte + 1)
        )
        return self.closest(x, fields, usual, *others), finite


@dataclass(frozen=True)
class MlxMxfp4(_Mode, Mxfp4):
    pass


@dataclass(frozen=True)
class MlxMxfp8(_Mode, Mxfp8):
    bits = 8


@dataclass(frozen=True)
class MlxNvfp4(_Mode, Nvfp4):
    """It has no global scale, so most weights need subnormal block scales."""

    least_scale = 2**-9

    def prepare(self, tensors: Tensors, shape: Shape, source: Source) -> None:
        pass

    def covering(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        usual, peaks = super().covering(x, fields)
        scales = usual["scales"]
        short = (scales.astype(_F32) * self.limit < peaks) & (scales.astype(_F32) < 448)
        scales = np.where(short, scales.view(np.uint8) + 1, scales.view(np.uint8)).view(E4M3)
        return {"scales": stored(scales)}, np.where(peaks > 448 * self.limit, np.inf, peaks)

    def global_scales(self, codes: Codes, shape: Shape) -> dict[str, Any]:
        return Mxfp4.global_scales(self, codes, shape)
