"""Integer codes with a scale and a zero point for each group of columns, in several layouts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray, copyto
from .._dtypes import DType, NDArray
from .._functions.physical import from_physical
from .._graph.recipes import stored
from .._layout.errors import Shape
from . import _streams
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
    scale_dtypes,
)
from ._grouped import Grouped
from ._search import Blocks, Grid

WORDS = "int32", "uint32"


@dataclass(frozen=True)
class Unsigned(Grouped):
    """Codes from 0 to `top`, packed into words."""

    bits: int = 4
    group: int = 128  # -1 for a whole row

    kind, weighs = "integer", True
    widths = tuple(range(1, 9))

    def __post_init__(self) -> None:
        if self.bits not in self.widths:
            widths = ", ".join(map(str, self.widths))
            raise ValueError(f"bits={self.bits} is not supported; use {widths}")
        if self.group < 1 and self.group != -1:
            raise ValueError(f"group={self.group} must be positive, or -1 for whole rows")

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def has_dtype(self) -> bool:
        """Whether a layout can say where each code is. Other widths are streams of bits."""
        return self.bits in (2, 4, 8)

    @property
    def run(self) -> int:
        """So many codes fill whole words."""
        return 32 // self.bits if self.has_dtype else 32

    def words(self, codes: int) -> int:
        return count_of(codes * self.bits, 32)

    def size(self, columns: int) -> int:
        return columns if self.group < 0 else self.group

    def view(self, words: NDArray, format: str, shape: Shape) -> Array:
        return from_physical(words.reshape(-1), format, shape, f"uint{self.bits}")

    def along_rows(self, words: NDArray, shape: Shape) -> Fields:
        """The codes' field, where each row starts a word."""
        rows, columns = self.matrix(shape)
        if self.has_dtype:
            return {"codes": self.view(words, "ab,align=a:4", (rows, columns))}
        return {"words": asarray(words.view(np.uint32).reshape(rows, -1))}

    def unpacked(self, fields: Fields, columns: int) -> Any:
        if "words" in fields:
            return _streams.unpacked(fields["words"], self.bits, columns)
        return fields["codes"]

    def packed(self, codes: Any, fields: Fields) -> Fields:
        if "words" in fields:
            return {"words": _streams.packed(codes, self.bits)}
        return {"codes": codes}

    def reach(self, fields: Fields) -> tuple[float, float]:
        return 0, self.top

    def rounded(self, positions: Any, fields: Fields) -> Any:
        return np.where(positions > 0, np.minimum(positions, self.top), 0)


@dataclass(frozen=True)
class Affine(Unsigned):
    """Its other fields are "scales", and perhaps "zeros" and "groups", as in `Codes`."""

    sym: bool = False  # whether encoding puts 0 at the middle code

    zero_offset = 0  # how much less than a zero point its field holds
    lowest_zero = 0  # that all loaders read alike
    groups_name = ""
    interleaved = False  # whether a stream has rows 0, 2, 4, 6, 1, 3, 5 and 7 of each eight

    def group_count(self, shape: Shape) -> int:
        return count_of(shape[-1], self.size(shape[-1]))

    def views(self, tensors: Tensors, shape: Shape) -> Fields:
        raise NotImplementedError

    def streams(self, tensors: Tensors, shape: Shape) -> dict[str, NDArray]:
        """The other fields, which run down the rows, as uint32 of (matrices, columns, words)."""
        return {}

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        fields = self.views(tensors, shape) | self._groups(tensors, shape)
        for name, words in self.streams(tensors, shape).items():
            lines = asarray(words.reshape(-1, words.shape[-1]))
            codes = np.asarray(_streams.unpacked(lines, self.bits, shape[-2]).to("C"))
            codes = codes.reshape(-1, 2, 4).swapaxes(1, 2) if self.interleaved else codes
            codes = codes.reshape(*words.shape[:2], -1).swapaxes(1, 2)
            fields[name] = asarray(codes.reshape(-1, words.shape[1]))
        return fields

    def write_back(self, fields: Fields, tensors: Tensors, shape: Shape) -> None:
        for name, words in self.streams(tensors, shape).items():
            codes = np.asarray(fields[name]).reshape(len(words), shape[-2], -1).swapaxes(1, 2)
            codes = codes.reshape(-1, 4, 2).swapaxes(1, 2) if self.interleaved else codes
            lines = _streams.packed(asarray(codes.reshape(-1, shape[-2])), self.bits)
            words[...] = np.asarray(lines.to("C")).reshape(words.shape)

    def values(self, codes: Any, fields: Fields) -> Any:
        zeros, scales = self._spread(fields, codes.shape[1])
        return (codes.astype(np.float32) - zeros) * scales

    def positions(self, x: Any, fields: Fields) -> Any:
        zeros, scales = self._spread(fields, x.shape[1])
        return np.rint(x / scales) + zeros

    def covering(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        size, middle, top = self.size(x.shape[1]), 1 << self.bits - 1, self.top
        if self.sym:
            wanted = of_groups("maximum", abs(x), size) / (top / 2)
        else:
            low = stored(np.minimum(of_groups("minimum", x, size), 0))
            high = np.maximum(of_groups("maximum", x, size), 0)
            wanted = np.maximum((high - low) / top, high / (top - self.lowest_zero))
        scales = stored(_cast_scales(stored(wanted), fields["scales"].dtype))
        step = scales.astype(np.float32)
        zeros = step * 0 + middle if self.sym else np.rint(-low / step)
        zeros = stored(zeros.clip(self.lowest_zero, top)) - self.zero_offset
        return {"scales": scales} | ({"zeros": zeros} if "zeros" in fields else {}), step

    def searched(self, blocks: Callable[[Grid], Blocks], fields: Fields) -> Fields:
        middle = 1 << self.bits - 1
        zeros = (middle, middle) if self.sym else (self.lowest_zero, self.top)
        scales, zeros = blocks(Grid(0, self.top)).best_zeros(Grid(*zeros))
        best = {"scales": stored(_cast_scales(scales, fields["scales"].dtype))}
        return best | ({"zeros": zeros - self.zero_offset} if "zeros" in fields else {})

    def widen(self, tensors: Tensors, shape: Shape, slabs: Slabs) -> None:
        """A symmetric weight stays so, whatever its scheme's name says."""
        sym = is_centred(self._zeros(self.fields(tensors, shape)), self.bits)
        Grouped.widen(replace(self, sym=sym), tensors, shape, slabs)

    def rescale(self, slab: Array, fates: Array, rows: Fields) -> None:
        if "groups" not in rows:
            return super().rescale(slab, fates, rows)
        # Each group's columns side by side. A short group repeats some.
        order = np.asarray(rows["groups"][0])
        members = [np.flatnonzero(order == group) for group in range(rows["scales"].shape[1])]
        size = max(map(len, members))
        columns = np.concatenate([np.resize(group, size) for group in members])
        scaling = {name: rows[name] for name in self.scaling if name in rows}
        return replace(self, group=size).rescale(slab[:, columns], fates[:, columns], scaling)

    def describes(self, fields: Fields) -> bool:
        return not self.sym or is_centred(self._zeros(fields), self.bits)

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        return self.kind, integer_traits(self.bits, self.group, self._zeros(fields))

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        codes, zeros, size = self.unpacked(fields, columns), self._zeros(fields), self.size(columns)
        return Codes(
            self.kind, codes, fields["scales"], size, self.bits, zeros, fields.get("groups")
        )

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        shuffled = () if codes.groups is None else (self.groups_name,)
        tensors = blank(self, shape, codes.scales.dtype, *shuffled)
        self.prepare(tensors, shape, Source(lambda: iter(()), codes.scales.dtype))
        fields = self.fields(tensors, shape)
        size, dtype = self.size(shape[-1]), fields["scales"].dtype
        fitted = codes.fitted(self.kind, self.bits, size, dtype, self.sym)
        if fitted.groups is not None and not self.groups_name:
            return None
        if fitted.zeros is not None and (fitted.zeros < self.lowest_zero).any():
            raise LossError(
                "it has a zero point of 0, which loaders of GPTQ's version 1 read in different "
                "ways (version=2 holds it)"
            )
        for name, field in self.packed(fitted.codes, fields).items():
            copyto(fields[name], field)
        copyto(fields["scales"], fitted.scales)
        if "zeros" in fields:
            zeros: Any = np.int32(1 << self.bits - 1) if fitted.zeros is None else fitted.zeros
            copyto(fields["zeros"], (zeros - self.zero_offset).astype(fields["zeros"].dtype))
        if fitted.groups is not None:
            tensors[self.groups_name][:] = fitted.groups[0]
        self.write_back(fields, tensors, shape)
        return tensors

    def _zeros(self, fields: Fields) -> Any:
        if "zeros" not in fields:
            return None
        return fields["zeros"].astype(np.int32) + self.zero_offset & self.top

    def _spread(self, fields: Fields, columns: int) -> tuple[Any, Any]:
        """Each value's zero point and scale."""
        scales = self.spread(fields["scales"].astype(np.float32), fields, columns)
        if (zeros := self._zeros(fields)) is None:
            return 1 << self.bits - 1, scales
        return self.spread(zeros.astype(np.float32), fields, columns), scales

    def _groups(self, tensors: Tensors, shape: Shape) -> Fields:
        """Nothing, if the columns are in order."""
        order, size = tensors.get(self.groups_name), self.size(shape[-1])
        if order is None or np.array_equal(order, np.arange(shape[-1]) // size):
            return {}
        if not order.any() or (order == -1).all():  # it was never filled in
            return {}
        if order.min() < 0 or order.max() >= self.group_count(shape):
            raise ValueError(
                f"{self.groups_name} runs from {order.min()} to {order.max()}, but there are "
                f"{self.group_count(shape)} groups; check group="
            )
        return {"groups": asarray(order).broadcast_to(self.matrix(shape))}


@dataclass(frozen=True)
class Gptq(Affine):
    """The first version stores each zero point less one, and the second as it is."""

    version: int = 1
    borrow: bool = False  # whether the ones were taken from whole words, as GPTQModel takes them

    widths = tuple(range(2, 9))
    groups_name = "g_idx"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.version not in (1, 2):
            raise ValueError(f"version={self.version} must be 1 or 2")
        if self.borrow and not (self.version == 1 and self.has_dtype):
            raise ValueError("borrow=1 needs version=1, and 2, 4 or 8 bits")

    @property
    def zero_offset(self) -> int:  # type: ignore[override]
        return 0 if self.borrow else self.lowest_zero

    @property
    def lowest_zero(self) -> int:  # type: ignore[override]
        return 1 if self.version == 1 else 0

    def borrows(self, qzeros: NDArray) -> bool:
        """Whether borrow=1 would change what these zero points are read as."""
        if self.version != 1 or not self.has_dtype:
            return False
        codes = self.view(np.ascontiguousarray(qzeros), "a", (qzeros.size * self.run,))
        return bool((codes.astype(np.uint8) == self.top).any())

    def units(self) -> tuple[int, int]:
        return self.run, self.run

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        (rows, columns), groups = shape, self.group_count(shape)
        return {
            "qweight": Stored((self.words(columns), rows), WORDS),
            "qzeros": Stored((groups, self.words(rows)), WORDS),
            "scales": Stored((groups, rows), FLOATS),
            "g_idx": Stored((columns,), ("int32", "int64"), optional=True),
        }

    def views(self, tensors: Tensors, shape: Shape) -> Fields:
        scales = asarray(tensors["scales"].T)
        if not self.has_dtype:
            return {"words": asarray(tensors["qweight"].view(np.uint32).T), "scales": scales}
        zeros = tensors["qzeros"].view(np.uint32)
        return {
            "codes": self.view(tensors["qweight"], f"Ba{self.run}b", shape),
            "zeros": self.view(zeros + self._ones if self.borrow else zeros, "ba", scales.shape),
            "scales": scales,
        }

    def streams(self, tensors: Tensors, shape: Shape) -> dict[str, NDArray]:
        return {} if self.has_dtype else {"zeros": tensors["qzeros"].view(np.uint32)[None]}

    def write_back(self, fields: Fields, tensors: Tensors, shape: Shape) -> None:
        super().write_back(fields, tensors, shape)
        if self.borrow:
            words = tensors["qzeros"].view(np.uint32)
            copyto(self.view(words, "ba", fields["zeros"].shape), fields["zeros"])
            words -= self._ones

    def prepare(self, tensors: Tensors, shape: Shape, source: Source) -> None:
        tensors["g_idx"][:] = np.arange(shape[1]) // self.size(shape[1])

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        kind, options = super().traits(fields, columns)
        return kind, options | {"version": self.version}

    @property
    def _ones(self) -> np.uint32:
        """A word whose every code is 1."""
        return np.uint32(0xFFFFFFFF // self.top)


@dataclass(frozen=True)
class Awq(Affine):
    """The GEMM kind. Only AutoRound has the widths above 4."""

    widths = 4, 5, 6, 7
    interleaved = True

    def units(self) -> tuple[int, int]:
        return self.run, 1

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        (rows, columns), groups = shape, self.group_count(shape)
        return {
            "qweight": Stored((columns, self.words(rows)), WORDS),
            "qzeros": Stored((groups, self.words(rows)), WORDS),
            "scales": Stored((groups, rows), FLOATS),
        }

    def views(self, tensors: Tensors, shape: Shape) -> Fields:
        scales, format = asarray(tensors["scales"].T), "bA2a(1)4a(2)"
        if not self.has_dtype:
            return {"scales": scales}
        return {
            "codes": self.view(tensors["qweight"], format, shape),
            "zeros": self.view(tensors["qzeros"], format, scales.shape),
            "scales": scales,
        }

    def streams(self, tensors: Tensors, shape: Shape) -> dict[str, NDArray]:
        names = {} if self.has_dtype else {"codes": "qweight", "zeros": "qzeros"}
        return {field: tensors[name].view(np.uint32)[None] for field, name in names.items()}


@dataclass(frozen=True)
class PackQuantized(Affine):
    sym: bool = True
    byte_zeros: bool = False  # whether each zero point is an int8, as early releases stored it

    stacks = True
    groups_name = "weight_g_idx"

    @property
    def zero_offset(self) -> int:  # type: ignore[override]
        return 1 << self.bits - 1 if self.byte_zeros else 0

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        (*outer, rows, columns), groups = shape, self.group_count(shape)
        zeros = Stored((*outer, self.words(rows), groups), ("int32",), True, not self.sym)
        if self.byte_zeros:
            zeros = zeros._replace(shape=(*outer, rows, groups), dtypes=("int8",))
        return {
            "weight_packed": Stored((*outer, rows, self.words(columns)), WORDS),
            "weight_scale": Stored((*outer, rows, groups), scale_dtypes(dtype)),
            "weight_shape": Stored((len(shape),), ("int64", "int32"), optional=True),
            "weight_zero_point": zeros,
            "weight_g_idx": Stored((columns,), ("int32", "int64"), True, False),
        }

    def views(self, tensors: Tensors, shape: Shape) -> Fields:
        scales = asarray(tensors["weight_scale"].reshape(-1, self.group_count(shape)))
        fields = self.along_rows(tensors["weight_packed"], shape) | {"scales": scales}
        if (zeros := tensors.get("weight_zero_point")) is None or self.streams(tensors, shape):
            return fields
        if self.byte_zeros:
            return fields | {"zeros": asarray(zeros.reshape(scales.shape))}
        return fields | {"zeros": self.view(zeros, f"Ab{self.run}a", scales.shape)}

    def streams(self, tensors: Tensors, shape: Shape) -> dict[str, NDArray]:
        zeros = tensors.get("weight_zero_point")
        has_layout = self.has_dtype and (len(shape) == 2 or not shape[-2] % self.run)
        if zeros is None or self.byte_zeros or has_layout:
            return {}
        return {"zeros": zeros.view(np.uint32).reshape(-1, *zeros.shape[-2:]).swapaxes(1, 2)}

    def prepare(self, tensors: Tensors, shape: Shape, source: Source) -> None:
        tensors["weight_shape"][:] = shape


@dataclass(frozen=True)
class MatMulNBits(Affine):
    group: int = 32

    widths = 2, 4, 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group < 16 or self.group.bit_count() > 1:
            raise ValueError(f"group={self.group} must be a power of two from 16 for MatMulNBits")

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        rows, groups = shape[0], self.group_count(shape)
        scales = "float16" if dtype == np.float16 else "float32"
        return {
            "B": Stored(
                (rows, groups, self.group * self.bits // 8), ("uint8",), aliases=("qweight",)
            ),
            "scales": Stored((rows, groups), (scales, *FLOATS)),
            "zero_points": Stored(
                (rows, count_of(groups * self.bits, 8)), ("uint8",), True, not self.sym, ("qzeros",)
            ),
        }

    def views(self, tensors: Tensors, shape: Shape) -> Fields:
        scales = asarray(tensors["scales"])
        padded = self.view(tensors["B"], "ab", (shape[0], scales.shape[1] * self.group))
        fields = {"codes": padded[:, : shape[1]], "scales": scales}
        if (zeros := tensors.get("zero_points")) is not None:
            fields["zeros"] = self.view(zeros, "ab,align=a:1", scales.shape)
        return fields


@dataclass(frozen=True)
class ModelOptInt4(Affine):
    """A byte holds two rows' codes, in two's complement."""

    sym: bool = True

    stacks = True
    widths = (4,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.sym:
            raise ValueError("it has no zero points, so sym must be 1")

    def units(self) -> tuple[int, int]:
        return 2, 1

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        *outer, rows, columns = shape
        return {
            "weight": Stored((*outer, rows // 2, columns), ("uint8", "int8")),
            "weight_scale": Stored((*outer, rows, self.group_count(shape)), FLOATS[::-1]),
        }

    def views(self, tensors: Tensors, shape: Shape) -> Fields:
        return {
            "codes": self.view(tensors["weight"], "Ab2a", self.matrix(shape)),
            "scales": asarray(tensors["weight_scale"].reshape(-1, self.group_count(shape))),
        }

    def unpacked(self, fields: Fields, columns: int) -> Any:
        return fields["codes"].astype(np.uint8) ^ 8

    def packed(self, codes: Any, fields: Fields) -> Fields:
        return {"codes": codes.astype(np.uint8) ^ 8}


def _cast_scales(wanted: Any, dtype: DType) -> Any:
    """1 for 0. A subnormal float16 is rounded up, since the nearest may be far too small."""
    if dtype == np.float16:
        wanted = np.where(wanted < 2.0**-14, np.ceil(wanted * 2.0**24) * 2.0**-24, wanted)
    scales = wanted.astype(dtype)
    return np.where(scales.astype(np.float32) == 0, np.ones((), dtype), scales)
