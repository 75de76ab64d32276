"""What a scheme must say: which tensors it stores, their fields, and two expressions.

A codec sees a weight as a matrix. A *field* is a view of a stored tensor whose first axis is the
matrix's rows, so that slicing every field gives a slab, and indexing every field gives chosen rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._array.array import Array
from .._dtypes import DType, DTypeLike, NDArray
from .._functions.creation import zeros
from .._graph import quantization
from .._graph.calls import compute
from .._graph.recipes import lookup, stored
from .._layout.errors import Shape

Tensors: TypeAlias = Mapping[str, NDArray]
Fields: TypeAlias = dict[str, Any]  # Arrays, or within an expression their stand-ins
Slabs: TypeAlias = Callable[[], Iterator[tuple[int, Array]]]  # each with its first row's number

FLOATS = "float16", "bfloat16", "float32"
RECORDS = "records"  # a field with the bytes of all others, where those lie side by side


class Stored(NamedTuple):
    """One tensor of a scheme. Encoding gives it the first of `dtypes`."""

    shape: Shape
    dtypes: tuple[DTypeLike, ...]
    optional: bool = False  # whether a weight may lack it
    written: bool = True  # whether encoding makes it
    aliases: tuple[str, ...] = ()  # what other tools call it
    any_shape: bool = False
    any_dtype: bool = False  # whether its bytes may be declared as anything
    other_shapes: tuple[Shape, ...] = ()  # what other tools give it


class Source(NamedTuple):
    """The floats to encode."""

    slabs: Slabs
    dtype: DType  # the model's
    peak: float | None = None  # what a scale for the whole tensor is to reach
    importance: NDArray | None = None  # float32, (matrices, columns), at most 1

    def reached(self, largest: float) -> float:
        """The magnitude to scale for, given the weight's largest."""
        if self.peak is None or not math.isfinite(largest):
            return largest
        if not largest <= self.peak < math.inf:
            raise ValueError(f"peak={self.peak:g} must be finite, and at least {largest:g}")
        return self.peak


class LossError(ValueError):
    """Repacking would change a weight's values."""


class RangeError(ValueError):
    """A value is beyond a scale that other weights may share, and that therefore cannot grow."""


class Codes(NamedTuple):
    """What schemes of one `kind` have in common, so that one is repacked into another.

    The kind "integer" means `(codes - zeros) * scales`, with a scale and a zero for each `group`.
    The kind "biased" means `codes * scales + zeros`.
    """

    kind: str
    codes: Array
    scales: Array
    group: int
    bits: int = 4
    zeros: Array | None = None  # for the middle code, in every group
    groups: Array | None = None  # each column's group, if they are not in order
    divisor: Array | None = None  # of all scales, for each row
    factor: Array | None = None

    def fitted(
        self, kind: str, bits: int, group: int, scale: DTypeLike, centred: bool = False
    ) -> "Codes":
        """With such codes, groups and scales, or a LossError. `centred` allows no other zero."""
        columns = self.codes.shape[1]
        old, new = min(self.group, columns), min(group, columns)
        if (self.kind, kind) == ("biased", "integer"):
            raise LossError("it adds a float to each group, where a zero point must be an integer")
        if kind != self.kind:
            raise LossError("their codes stand for different values")
        if bits < self.bits:
            raise LossError(f"codes of {self.bits} bits do not fit in {bits}")
        if old != new and self.groups is not None:
            raise LossError(f"its columns are in shuffled groups of {old} (act-order)")
        if new > old or (old % new and old < columns):
            raise LossError(f"groups of {new} columns do not divide its groups of {old}")
        if centred and not is_centred(self.zeros, self.bits):
            raise LossError("its zero points are not all in the middle")
        chosen = np.arange(0, columns, new) // old
        codes, zeros = self.codes, None if self.zeros is None or centred else self.zeros[:, chosen]
        if kind == "integer" and (shift := (1 << bits - 1) - (1 << self.bits - 1)):
            codes = codes.astype(np.uint8) + shift  # so that the middle stays the middle
            zeros = None if zeros is None else zeros + shift
        scales = exactly(self.scales, scale, "scales")[:, chosen]
        return self._replace(codes=codes, scales=scales, group=new, bits=bits, zeros=zeros)


class Codec:
    """Subclasses are frozen dataclasses, whose fields are the scheme's options."""

    kind = ""  # of its `Codes`
    any_rank = False  # whether there may be more or fewer axes than (out, in)
    stacks = False  # whether there may be more
    weighs = False  # whether encoding heeds an importance for each value
    prepared: tuple[str, ...] = ()  # the fields that `prepare` fills

    def matrix(self, shape: Shape) -> tuple[int, int]:
        return math.prod(shape[:-1]), shape[-1]

    def units(self) -> tuple[int, int]:
        """Each matrix's rows and columns must be multiples of these."""
        return 1, 1

    def stored(self, shape: Shape, dtype: DType) -> dict[str, Stored]:
        """For a weight of that shape, in a model of that dtype."""
        raise NotImplementedError

    def fields(self, tensors: Tensors, shape: Shape) -> Fields:
        """A field that no layout describes is a copy, which `write_back` stores."""
        raise NotImplementedError

    def span(self, fields: Fields, start: int, stop: int) -> tuple[Fields, int]:
        """Fields that hold at least those columns, and the column that they begin with."""
        return fields, 0

    def write_back(self, fields: Fields, tensors: Tensors, shape: Shape) -> None:
        pass

    def decode(self, fields: Fields, columns: int) -> Any:
        """The float32 matrix."""
        raise NotImplementedError

    def records(self, tensors: Tensors, shape: Shape) -> Fields:
        """RECORDS, if it has them. Products then read just that field."""
        return {}

    def spans(self, fields: Fields, columns: int) -> dict[str, Fraction | None]:
        """For each field that a product reads, the columns that one of its items stands for. None
        is all of them, and 0 those that the field "groups" gives it.
        """
        raise NotImplementedError

    def members(self, records: Any) -> Fields:
        """Within a recipe: the other fields, from RECORDS."""
        raise NotImplementedError

    def decode_in(self, dtype: DTypeLike, fields: Fields, columns: int) -> Any:
        """As a tool that computes in that dtype decodes it, but for the last rounding."""
        return self.decode(fields, columns)

    def unchanged(self, x: Any, fields: Fields) -> Any:
        """Where these rows hold what the fields decode to, in any precision."""
        same = x == (values := self.decode(fields, x.shape[1]))
        for dtype in "float16", "bfloat16":
            coarse = self.decode_in(dtype, fields, x.shape[1])
            same = same | (x == rounded_to(dtype, values)) | (x == rounded_to(dtype, coarse))
        return same

    def prepare(self, tensors: Tensors, shape: Shape, source: Source) -> None:
        """Before encoding, fills the tensors that serve many rows."""

    def encode(self, x: Any, fields: Fields, importance: Any = None) -> tuple[Fields, Any]:
        """The other fields for these float32 rows; and what is finite if all went well."""
        raise NotImplementedError

    def widen(self, tensors: Tensors, shape: Shape, slabs: Slabs) -> None:
        """Before `recode`, replaces each scale that a changed value has outgrown."""

    def recoded(self, fields: Fields) -> tuple[str, ...]:
        """The fields that `recode` gives."""
        return tuple(fields)

    def recode(self, x: Any, fields: Fields) -> tuple[Fields, Any]:
        """As `encode`, but it changes the fields as little as it can.

        This one suits fields of shape (rows, blocks, items). A block stays unless a new one is
        closer to values that have changed.
        """
        fresh, finite = self.encode(x, fields)
        fresh = {name: stored(fresh[name].astype(field.dtype)) for name, field in fields.items()}
        blocks = len(x), -1, self.units()[1]
        old, new = (
            np.square(self.decode(choice, x.shape[1]) - x).reshape(blocks).sum(-1, keepdims=True)
            for choice in (fields, fresh)
        )
        same = self.unchanged(x, fields).reshape(blocks).all(-1, keepdims=True)
        kept = stored(same | ((old <= new) & np.isfinite(old)))
        return {name: np.where(kept, fields[name], fresh[name]) for name in fields}, finite

    def describes(self, fields: Fields) -> bool:
        """Whether the options that only encoding heeds are true of these fields."""
        return True

    def traits(self, fields: Fields, columns: int) -> tuple[str, dict[str, Any]]:
        """A kind, and the options with which a scheme of that kind would hold these fields."""
        if (codes := self.codes(fields, columns)) is None or codes.kind != "integer":
            return "", {}
        return codes.kind, integer_traits(codes.bits, codes.group, codes.zeros)

    def codes(self, fields: Fields, columns: int) -> Codes | None:
        return None

    def repacked(self, codes: Codes, shape: Shape) -> Tensors | None:
        """A LossError, or None, unless it can hold them without loss."""
        return None


def blank(codec: Codec, shape: Shape, dtype: DType, *also: str) -> dict[str, NDArray]:
    """Zeros for the tensors that encoding makes, and for those in `also`."""
    return {
        name: np.asarray(zeros(tensor.shape, dtype=tensor.dtypes[0]))
        for name, tensor in codec.stored(shape, dtype).items()
        if tensor.written or name in also
    }


def scale_dtypes(model: DType) -> tuple[str, ...]:
    """For scales that loaders keep in the model's dtype."""
    return model.name if model.name in FLOATS else "float32", *FLOATS


def is_centred(zeros: Array | None, bits: int) -> bool:
    return zeros is None or bool((zeros == 1 << bits - 1).all())


def integer_traits(bits: int, group: int, zeros: Array | None) -> dict[str, Any]:
    block = "channel" if group < 0 else f"1x{group}"
    return {"bits": bits, "group": group, "block": block, "sym": is_centred(zeros, bits)}


def exactly(values: Array, dtype: DTypeLike, what: str) -> Array:
    cast = values.astype(dtype)
    if not np.array_equal(cast.astype(np.float32), values.astype(np.float32), equal_nan=True):
        raise LossError(f"{cast.dtype} cannot hold its {what} exactly")
    return cast


def rounded_to(dtype: DTypeLike, values: Any) -> Any:
    return values.astype(dtype).astype(np.float32)


def peak_of(slabs: Slabs) -> float:
    """The largest magnitude, or NaN."""
    return float(np.max([abs(slab.astype(np.float32)).max().item() for _, slab in slabs()]))


def rows_of(fields: Fields, first: int, count: int) -> Fields:
    return {name: field[first : first + count] for name, field in fields.items()}


def count_of(extent: int, part: int) -> int:
    return -(-extent // part)


def of_groups(combiner: str, x: Any, size: int) -> Any:
    """The maximum, minimum or sum of each `size` columns."""
    return compute(_of_blocks, (x,), combiner=combiner, blocks=(1, size))


def _of_blocks(x: Any, combiner: str, blocks: Shape) -> Any:
    return quantization.of_blocks(combiner, x, blocks)


def over_groups(values: Any, size: int, columns: int) -> Any:
    """Each column of `values` for `size` of the result's."""
    return values if values.shape[1] == 1 else values.repeat(size, 1)[:, :columns]


def nearest(levels: NDArray, x: Any) -> Any:
    """The index of the nearest of 8 or 16 rising float32, by bisection. Ties go down."""
    middles = np.resize((levels[:-1] + levels[1:]) / 2, 16)
    step = len(levels) // 2
    index = (x > float(middles[step - 1])).astype(np.int32) * step
    while step := step // 2:
        index = np.where(x > lookup(np.roll(middles, 1 - step), index), index + step, index)
    return index


def reciprocal(x: Any) -> Any:
    """0 for 0."""
    return np.where(x == 0, 0, 1 / x)
