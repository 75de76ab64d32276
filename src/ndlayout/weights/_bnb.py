"""bitsandbytes' 4-bit schemes, whose codes are the entries of a codebook."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._array.assignment import asarray
from .._dtypes import DType, NDArray
from .._graph.recipes import lookup, stored
from .._layout.errors import Shape
from ._codec import FLOATS, Fields, Source, Stored, Tensors, count_of, nearest, of_groups
from ._floats import halves, paired
from ._grouped import Grouped

_F32 = np.float32
# fmt: off
_NORMAL_QUANTILES = np.array([
    -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1,
], _F32)
# fmt: on
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3], _F32)
_FP4 /= 12
NF4_STATE, FP4_STATE = "quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"
_NESTED = 256  # scales that share a scale


@dataclass(frozen=True)
class Nf4(Grouped):
    """Blocks run on from row to row. Unless rows are whole blocks, the matrix is one long row."""

    block: int = 64

    kind, any_rank = "codebook", True
    quant_type, state_name, codebook = "nf4", NF4_STATE, _NORMAL_QUANTILES

    def __post_init__(self) -> None:
        if self.block < 2 or self.block % 2:
            raise ValueError(f"block={self.block} must be even and positive; 64 is usual")

    def matrix(self, shape: Shape) -> tuple[int, int]:
        return (1, math.prod(shape)) if shape[-1] % self.block else super().matrix(shape)

    def size(self, columns: int) -> int:
        return self.block

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        blocks, state = count_of(math.prod(shape), self.block), self._state(shape, dtype)
        return {
            "weight": Stored((count_of(math.prod(shape), 2), 1), ("uint8",), any_dtype=True),
            "absmax": Stored((blocks,), (*FLOATS[::-1], "uint8")),
            "quant_map": Stored((16,), ("float32",), optional=True),
            self.state_name: Stored((len(state),), ("uint8",), True, any_shape=True),
            "nested_absmax": Stored((count_of(blocks, _NESTED),), ("float32",), True, False),
            "nested_quant_map": Stored((256,), ("float32",), True, False),
        }

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        rows = self.matrix(shape)[0]
        if not np.array_equal(tensors.get("quant_map", self.codebook), self.codebook):
            raise ValueError(
                f"quant_map is not {self.quant_type.upper()}'s codebook; check the scheme"
            )
        return {
            "codes": asarray(tensors["weight"].reshape(rows, -1)),
            "scales": asarray(self._scales(tensors).reshape(rows, -1)),
        }

    def span(self, fields: Fields, start: int, stop: int) -> tuple[Fields, int]:
        first, last, pairs = start // self.block, count_of(stop, self.block), self.block // 2
        codes, scales = fields["codes"], fields["scales"]
        blocks = {"codes": codes[:, first * pairs : last * pairs], "scales": scales[:, first:last]}
        return blocks, first * self.block

    def write_back(self, fields: Fields, tensors: Tensors, shape: Shape) -> None:
        """Scales that are themselves quantised are rounded up, and their scale grows if it must."""
        if (codes := tensors["absmax"]).dtype != np.uint8:
            return
        scales, steps = np.asarray(fields["scales"]).ravel(), tensors["nested_absmax"]
        changed, levels = scales != self._scales(tensors), tensors["nested_quant_map"]
        above, order = scales - self._offset(tensors), np.argsort(levels)
        starts = np.arange(0, codes.size, _NESTED)
        needed = np.maximum.reduceat(np.where(changed, above, 0), starts) / levels.max()
        changed |= np.repeat(needed > steps, _NESTED)[: codes.size]
        np.maximum(steps, needed, out=steps)
        with np.errstate(all="ignore"):
            wanted = above[changed] / steps[np.flatnonzero(changed) // _NESTED]
        codes[changed] = order[np.searchsorted(levels[order], wanted).clip(max=255)]

    def unpacked(self, fields: Fields, columns: int) -> Any:
        return halves(fields["codes"], high_first=True)[:, :columns]

    def packed(self, codes: Any, fields: Fields) -> Fields:
        if codes.shape[1] % 2:
            zero = int(np.argmin(abs(self.codebook)))
            codes = np.pad(codes - zero, ((0, 0), (0, 1))) + zero
        return {"codes": paired(codes, high_first=True)}

    def values(self, codes: Any, fields: Fields) -> Any:
        scales = self.spread(fields["scales"].astype(_F32), fields, codes.shape[1])
        return lookup(self.codebook, codes) * scales

    def positions(self, x: Any, fields: Fields) -> Any:
        inverse = 1 / np.maximum(fields["scales"].astype(_F32), 1e-38)
        return x * self.spread(inverse, fields, x.shape[1])

    def reach(self, fields: Fields) -> tuple[float, float]:
        lowest, low, *_, high, highest = np.sort(self.codebook).tolist()
        return lowest - (low - lowest) / 2, highest + (highest - high) / 2

    def rounded(self, positions: Any, fields: Fields) -> Any:
        return nearest(self.codebook, positions)

    def covering(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        peaks = stored(of_groups("maximum", abs(x), self.block))
        return {"scales": peaks}, peaks

    def prepare(self, tensors: Tensors, shape: Shape, source: Source) -> None:
        tensors["quant_map"][:] = self.codebook
        tensors[self.state_name][:] = list(self._state(shape, source.dtype))

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        return self.kind, {"block": self.block}

    def _scales(self, tensors: Tensors) -> NDArray:
        if (scales := tensors["absmax"]).dtype != np.uint8:
            return scales
        if missing := {self.state_name, "nested_absmax", "nested_quant_map"} - tensors.keys():
            raise ValueError(f"absmax is uint8, so it also needs {', '.join(sorted(missing))}")
        steps = np.repeat(tensors["nested_absmax"], _NESTED)[: scales.size]
        return np.asarray(tensors["nested_quant_map"][scales] * steps + self._offset(tensors))

    def _offset(self, tensors: Tensors) -> np.float32:
        offset: Any = state_of(tensors[self.state_name]).get("nested_offset")
        if type(offset) not in (int, float) or not abs(offset) <= float(np.finfo(_F32).max):
            raise ValueError("its quant_state is damaged: nested_offset is not a finite number")
        return _F32(offset)

    def _state(self, shape: Shape, dtype: DType) -> bytes:
        name = dtype.name if dtype.name in FLOATS else "float32"
        state = {"quant_type": self.quant_type, "blocksize": self.block}
        return json.dumps(state | {"dtype": name, "shape": shape}).encode()


@dataclass(frozen=True)
class Fp4(Nf4):
    """A sign, and one of eight magnitudes, which are not in order."""

    quant_type, state_name, codebook = "fp4", FP4_STATE, _FP4

    def rounded(self, positions: Any, fields: Fields) -> Any:
        order = np.argsort(_FP4[:8]).astype(np.int32)
        magnitudes = lookup(np.tile(order, 2), nearest(_FP4[order], abs(positions)))
        return np.where(positions < 0, magnitudes + 8, magnitudes)


def state_of(text: NDArray) -> dict[str, Any]:
    try:
        return dict(json.loads(text.tobytes()))
    except (ValueError, TypeError, RecursionError):
        raise ValueError("its quant_state is damaged: it is not a JSON object") from None
