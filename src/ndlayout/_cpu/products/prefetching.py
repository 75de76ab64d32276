"""While one panel is multiplied, the codes of the next are asked for, a few lines at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ..._llvm.ir import Vector
from ..._llvm.target import CACHE_LINE
from ..._lower.dot import BLOCK
from ..codegen.access import prefetch
from .spec import Word
from .walk import Walk

Slot: TypeAlias = Callable[[int, int], Vector]  # by block and number

_PIECE = 4 * CACHE_LINE


class Region(NamedTuple):
    first: str
    streams: str
    pitch: str
    nbytes: str  # of each stream


def region(walk: Walk, row: str, rows: str, period: str, periods: str) -> Region:
    """Of the codes of so many neighbouring rows and periods."""
    b, field = walk.b, walk.spec.codes_field
    access, items = walk.spec.accesses[field], walk.spec.period.fields[field].items
    run, runs = walk.pitch(field, "run"), items // access.run
    first = b.advance(walk.rows(row)[field], b.scalar("mul", b.scalar("mul", period, runs), run))
    bundles = b.scalar("udiv", rows, len(access.phases))
    if access.width:  # it lies column by column
        return Region(
            first, b.scalar("mul", periods, runs), run, b.scalar("mul", bundles, access.width)
        )
    nbytes = b.scalar("mul", periods, access.nbytes(access.run))
    return Region(first, bundles, walk.pitch(field, "bundle"), nbytes)


def next_strip(walk: Walk, unit: str, first: str, end: str) -> Region:
    """For those periods. If it comes next as a whole, each lane's rows are read in order."""
    b, vectors = walk.b, walk.spec.vectors
    row, periods = walk.first_row(b.scalar("add", unit, 1), 0), b.scalar("sub", end, first)
    if walk.spec.is_by_columns:
        return region(walk, row, str(vectors * walk.lanes), first, periods)
    is_whole = b.scalar("icmp eq", walk.operands[Word.UNIT_BLOCK], 1)
    together = b.choose(is_whole, str(vectors), "1")
    rows = b.scalar("udiv", vectors * walk.lanes, together)
    strip = region(walk, row, rows, *[b.scalar("mul", n, together) for n in (first, periods)])
    return strip._replace(
        pitch=b.scalar("mul", b.scalar("smax", walk.spread, together), strip.pitch)
    )


def paced(walk: Walk, rows: Sequence[str], period: str, slot: Slot) -> Slot:
    """`slot`, which also asks for one period's share of the next strip, in the order of memory.

    A burst of prefetches would stall the core until most had come, and with them the arithmetic.
    """
    b, field, slots = walk.b, walk.spec.codes_field, walk.spec.record.slots
    access, items = walk.spec.accesses[field], walk.spec.period.fields[field].items
    bundles = walk.lanes // len(access.phases)
    nbytes = bundles * (items // access.run) * access.nbytes(access.run)
    strip = b.advance(rows[field], b.scalar("mul", walk.pitch(field, "bundle"), bundles))
    first, steps = b.advance(strip, b.scalar("mul", period, nbytes)), walk.length // BLOCK * slots
    lines = range(0, nbytes, CACHE_LINE)

    def prefetching(block: int, number: int) -> Vector:
        step = block * slots + number
        if share := lines[step * len(lines) // steps : (step + 1) * len(lines) // steps]:
            b.do('fence syncscope("singlethread") seq_cst')  # or LLVM would gather them all
            for line in share:
                prefetch(b, b.advance(first, line), walk.target, False)
        return slot(block, number)

    return prefetching


class Prefetcher:
    """It is done after so many `steps`."""

    def __init__(self, walk: Walk, region: Region, steps: str) -> None:
        self.b, self.region = walk.b, region
        self.target = walk.target._replace(memory=walk.target.memory._replace(prefetch_level=2))
        self.pieces = self.b.scalar("mul", self._rounded_up(region.nbytes, _PIECE), region.streams)
        self.each, self.done = self._rounded_up(self.pieces, steps), self.b.counter("0")

    def step(self) -> None:
        b, (first, streams, pitch, _) = self.b, self.region
        done = b.read(self.done)
        b.write(self.done, end := b.scalar("smin", b.scalar("add", done, self.each), self.pieces))
        with b.loop(done, end) as piece:
            stream, turn = (b.scalar(op, piece, streams) for op in ("urem", "udiv"))
            start = b.scalar("add", b.scalar("mul", stream, pitch), b.scalar("mul", turn, _PIECE))
            for line in range(0, _PIECE, CACHE_LINE):
                prefetch(b, b.advance(b.advance(first, start), line), self.target, False)

    def _rounded_up(self, count: str, part: str | int) -> str:
        b = self.b
        return b.scalar("udiv", b.scalar("sub", b.scalar("add", count, part), 1), part)
