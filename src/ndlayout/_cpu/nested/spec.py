"""The description of a nested kernel, and the phases in which it walks a row.

    exp(x - max(x)) / sum(exp(x - max(x)))      m = max(x)
                                                s = sum(t = exp(x - m)); r = 1 / s
                                                t * r

A node is *of the row* if it has one value for a whole row, as `m`, `s` and `r` have.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from ..._caches import budgeted
from ..._expr import Expr, Op, is_narrow_sum, walk
from ..._llvm.target import Target
from ..cost import instructions

# The kernel's parameters. Then come each operand's offset, and for each loop over rows, the fastest
# first, its extent and each operand's stride. Those count bytes. Across rows, the length counts
# blocks, and the loop over those comes last.
LENGTH, GROUP, PITCH, ROOM, OFFSETS = range(5)  # ROOM: the rows that the workspace has values for
FOLDED_ROWS = 8  # at once, by the kernel for contiguous rows
ROW_VALUE_BYTES = 8
_WORTH_KEEPING = 6  # instructions


class Moves(NamedTuple):
    """An operand's strides within a vector that lies across rows."""

    in_block: int  # 0 or 1
    in_rows: int  # 0, 1 or a block


class AcrossSpec(NamedTuple):
    """For rows that lie side by side, block by block."""

    block: int  # elements
    lanes: int  # of a vector
    moves: tuple[Moves, ...]
    ragged: bool  # whether the rows end within a vector
    shifted: bool  # whether a destination streams although its runs start within lines

    def least_rows(self, target: Target) -> int:
        """Of a group: enough for a vector of their elements, and for one of their values."""
        return max(self.lanes // self.block, target.vector_bytes // 4)


class NestedSpec(NamedTuple):
    """The operands are the destinations, one for each output, and then the sources."""

    outputs: tuple[Expr, ...]
    itemsizes: tuple[int, ...]
    along: tuple[bool, ...]  # for each operand, whether it moves along a row
    loops: int
    prefetched: tuple[int, ...] = ()  # operands whose next group of rows is asked for
    interleaved: bool = False  # whether they are each one stream, to be taken from several pages
    # Whether the first destination that moves goes past the cache: at once, for which its rows must
    # be whole lines, or from a staging buffer while the next group is computed.
    streams: bool = False
    buffered: bool = False
    across: AcrossSpec | None = None

    @property
    def first_destination(self) -> int:
        return 0

    @property
    def first_source(self) -> int:
        return len(self.outputs)


class Phase(NamedTuple):
    """One walk along a row. The last has no totals, and writes the destinations."""

    totals: tuple[Expr, ...]
    roots: tuple[Expr, ...]  # what it computes for each element: a term of each total
    kept: tuple[Expr, ...]  # what it stores for later phases, since that is dear to compute again
    adds_narrowly: bool  # whether its terms are not yet widened


class Phases(NamedTuple):
    phases: tuple[Phase, ...]
    of_row: dict[Expr, int]  # each with the number of phases that must come before it

    @property
    def kept(self) -> list[Expr]:
        return [node for phase in self.phases for node in phase.kept]

    @property
    def totals(self) -> list[Expr]:
        return [node for phase in self.phases for node in phase.totals]

    def row_words(self, total_lanes: int) -> int:
        """What a row takes in the workspace: its totals, and two sets of its values."""
        return total_lanes * len(self.totals) + 2 * len(self.of_row)


@budgeted(128)
def phases_of(outputs: tuple[Expr, ...], along: tuple[bool, ...]) -> Phases:
    levels, of_row = dict[Expr, int](), dict[Expr, int]()
    for node in walk(outputs):
        level = max((levels[arg] for arg in node.args), default=0)
        levels[node] = level + 1 if node.combiner else level
        moves = node.op == Op.LOAD and along[len(outputs) + node.value]
        if node.combiner or not (moves or any(arg not in of_row for arg in node.args)):
            of_row[node] = levels[node]

    phases = []
    for level in range(1, max(levels.values()) + 1):
        totals = tuple(node for node in of_row if node.combiner and levels[node] == level)
        is_narrow = all(map(is_narrow_sum, totals))  # a variance needs its plain sum exact too
        terms = tuple(node.args[0].args[0] if is_narrow else node.args[0] for node in totals)
        phases.append(Phase(totals, terms, (), is_narrow))
    phases.append(Phase((), tuple(n for n, moves in zip(outputs, along) if moves), (), False))

    known = set(of_row)
    for number, phase in enumerate(phases):
        here = needed(phase.roots, known)
        later = [root for other in phases[number + 1 :] for root in other.roots]
        wanted = {*later, *(arg for node in needed(later, {*known, *here}) for arg in node.args)}
        kept = tuple(n for n in here if n in wanted and _cost(n, known) >= _WORTH_KEEPING)
        phases[number] = phase._replace(kept=kept)
        known.update(kept)
    return Phases(tuple(phases), of_row)


def needed(roots: Sequence[Expr], known: Container[Expr]) -> list[Expr]:
    """What must be computed for them, each after its arguments."""
    wanted = set(roots)
    for node in reversed(nodes := walk(roots)):
        if node in wanted and node not in known:
            wanted.update(node.args)
    return [node for node in nodes if node in wanted and node not in known]


def _cost(root: Expr, known: Container[Expr]) -> int:
    return sum(instructions(node) for node in needed([root], known) if node.args)
