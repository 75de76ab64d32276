"""What a "dot" node multiplies by: a packed matrix, as an expression for each column of a period.

Its arguments keep their layouts, and do not broadcast. They are the tokens, (count, inner); the
weight's fields, each (matrices, rows, items); and then those that the node has of GROUPS, BIAS and
EXPERTS. The result is in C order, with a row for each token.
"""

from typing import NamedTuple

from .._dtypes import DType, packing_of
from .._expr import Expr
from .._layout import Layout
from .._symbols import exceeds, fixed

BLOCK = 32  # columns whose activations share a scale; a period has whole blocks
LEAST_ROWS = 16  # of each matrix, so that they fill the widest vector
# Each column's group, (columns,) of int32; (matrices, rows) of floats; each token's matrix, int32.
GROUPS, BIAS, EXPERTS = "groups", "bias", "experts"
NEVER, BY_TABLE = 0, -1  # for a field's `every`


class Field(NamedTuple):
    items: int  # that a period reads
    every: int  # after so many periods it goes on to the next ones


class Period(NamedTuple):
    """A load's value is (field, item). Where a field goes BY_TABLE, the item is that of the
    column's group, and the load names the column.
    """

    values: tuple[Expr, ...]  # float32
    fields: tuple[Field, ...]

    def __repr__(self) -> str:
        return f"Period({Expr('all', self.values[0].dtype, *self.values)}, {self.fields})"


class Dot(NamedTuple):
    period: Period
    columns: int
    extras: tuple[str, ...]
    along_rows: bool  # whether it is `x @ w`, and not `x @ w.T`
    is_coarse: bool  # whether activations may be rounded to 8 bits

    def __str__(self) -> str:
        return f"{self.columns} columns in periods of {len(self.period.values)}"


class Access(NamedTuple):
    """Where a field's items lie, as far as code depends on it. Its rows come in *bundles* that
    share words, and its items in *runs*. `Pitches` lead from one to the next.
    """

    bits: int  # of an item
    step: int  # in bits, between the items of a run
    run: int
    phases: tuple[int, ...]  # the bit at which each row of a bundle starts
    width: int  # the bytes of a run, if those of neighbouring bundles touch; or else 0
    last: int  # the items that a tail reads
    is_by_bytes: bool = False  # whether a word is put together from a byte of each of four runs

    def nbytes(self, items: int) -> int:
        """Of a run with so many."""
        return -(-((items - 1) * self.step + max(self.phases) + self.bits) // 8)


class Pitches(NamedTuple):
    """In bytes."""

    first: int
    matrix: int
    bundle: int
    run: int


def access_of(layout: Layout, dtype: DType, field: Field) -> tuple[Access, Pitches] | None:
    """None if a kernel cannot read it so. It can read C order, with a byte or more for an item."""
    bits, form = packing_of(dtype).bits, layout._form
    stack, rows, items = axes = [axis.simplified() for axis in form.axes]
    if any(axis.start or axis.step != 1 for axis in axes) or stack.blocked or items.digits[2:]:
        return None
    bundle, pitch = rows.block, rows.digits[0].stride * bits
    while pitch % 8:
        bundle, pitch = 2 * bundle, 2 * pitch
    if bundle > 8 or 8 % bundle or rows.extent % bundle:
        return None
    phases = fixed(tuple([rows.offset(row) * bits for row in range(bundle)]))
    step = 1 << (max(phases) + bits - 1).bit_length()
    run, onward = items.block, items.digits[0].stride * bits if items.extent > 1 else 0
    if not items.blocked and onward == step and field.every != BY_TABLE:
        run, onward = field.items, field.items * step
    elif items.blocked and items.digits[1].stride * bits != step:
        return None
    between_matrices = stack.digits[0].stride * bits if stack.extent > 1 else 0
    pitches = form.base * bits, between_matrices, pitch, onward
    if min(phases) < 0 or step > 32 or field.items % run or any(p % 8 for p in pitches):
        return None
    run = fixed(run)
    touch = run * step in (8, 16, 32) and pitch == run * step and not items.extent % run
    last = fixed((items.extent - 1) % field.items + 1)
    access = Access(bits, step, run, phases, run * step // 8 if touch else 0, last)
    if touch and run == 1 and bits <= 8 and not field.items % 4:
        access = access._replace(is_by_bytes=True)
    return access, Pitches(*[p // 8 for p in pitches])


def bias_dtype(node: Expr) -> DType | None:
    dot: Dot = node.value
    extras = dict(zip(dot.extras, node.args[1 + len(dot.period.fields) :]))
    return extras[BIAS].dtype if BIAS in extras else None


def pitch_of(layout: Layout) -> int:
    """Between the rows of a matrix."""
    rows = layout._form.axes[0]
    return (rows.offset(1) - rows.offset(0)) * exceeds(rows.extent, 1)
