"""What the three kernels of a product depend on, and their parameters."""

from enum import IntEnum
from typing import NamedTuple, TypeAlias

from ..._dtypes import DType
from ..._llvm.target import Target
from ..._lower.codes import Codes, codes_of
from ..._lower.dot import BLOCK, Access, Period

TOP_DIGIT = 127
BASE = 2 * TOP_DIGIT  # a digit is worth this many of the next

# From FIELDS on, each field has its Pitches.
Word = IntEnum(
    "Word",
    "TOKENS MATRICES RECORDS RECORD_PITCH INNER X_FIRST X_PITCH OUTPUTS OUT_FIRST UNITS SHARES "
    "TOKEN_BLOCK UNIT_BLOCK SPREAD CHUNK PERIODS ROWS TOTALS GROUPS_FIRST BIAS_FIRST BIAS_PITCH "
    "EXPERTS_FIRST FIELDS",
    start=0,
)


def lanes_of(target: Target) -> int:
    """At least as many as the rows that share a word."""
    return max(target.vector_bytes // 4, 8)


def registers_of(target: Target) -> int:
    """For vectors of so many lanes."""
    return target.registers * target.vector_bytes // (4 * lanes_of(target))


class Record(NamedTuple):
    """How one token's block of activations is stored: as floats, or with `digits` as

    each digit's bytes, the scale, each group's sum, each group's and digit's sum times -zero
    """

    digits: int = 0
    group: int = BLOCK
    zero: int = 0
    has_sums: bool = False

    @property
    def scale(self) -> int:
        return BLOCK * self.digits

    def sum(self, group: int) -> int:
        return self.scale + 4 + (4 * group if self.has_sums else 0)

    def start(self, group: int, digit: int) -> int:
        first = self.sum(BLOCK // self.group)
        return first + 4 * (group * self.digits + digit) if self.zero else first

    @property
    def nbytes(self) -> int:
        return self.start(BLOCK // self.group, 0) if self.digits else 4 * BLOCK

    @property
    def slots(self) -> int:
        """The vectors that a block of weights takes: words, scales and offsets, or else floats."""
        for_each_group = 2 if self.has_sums else 1
        return BLOCK // 4 + BLOCK // self.group * for_each_group if self.digits else BLOCK


class SortingSpec(NamedTuple):
    """Lists the tokens by their matrices."""

    name: str = "sorting"


class ActivationSpec(NamedTuple):
    dtype: DType
    record: Record
    order: tuple[int, ...]  # of the columns in some whole blocks
    is_sorted: bool


class ProductSpec(NamedTuple):
    period: Period
    accesses: tuple[Access, ...]
    tail: int
    record: Record
    dtype: DType
    bias: DType | None
    extras: tuple[str, ...]
    along_rows: bool
    is_direct: bool = False  # whether weights go from registers to one token, with no panel
    spreads: bool = False  # whether each lane may go through rows of its own, far from the next's
    is_paced: bool = False  # whether the next strip is prefetched between the multiplications
    lanes: int = 1
    vectors: int = 1  # of outputs that are multiplied side by side: a *strip*

    @property
    def codes_field(self) -> int:
        sizes = [
            field.items * access.bits for field, access in zip(self.period.fields, self.accesses)
        ]
        return sizes.index(max(sizes))

    @property
    def is_by_columns(self) -> bool:
        """Whether neighbouring rows' codes are neighbours in memory."""
        return self.accesses[self.codes_field].width > 0

    @property
    def may_spread(self) -> bool:
        """Whether a vector's rows need not be neighbours."""
        return not self.along_rows and all(
            not access.width and len(access.phases) == 1 for access in self.accesses
        )

    @property
    def codes(self) -> Codes:
        codes = codes_of(self.period, self.accesses)
        assert codes
        return codes


AnySpec: TypeAlias = SortingSpec | ActivationSpec | ProductSpec


def shift_of(top: int, target: Target) -> int:
    """What is taken off codes up to `top`, if they must be multiplied as signed bytes."""
    return 128 if top > 127 and not (target.is_x86 and target.byte_terms == 4) else 0
