"""While one panel is multiplied, the codes of the next are asked for, a few lines at a time."""

from ..._llvm.target import CACHE_LINE
from ..codegen.access import prefetch
from .spec import Word
from .walk import Walk

_PIECE = 4 * CACHE_LINE


class Prefetcher:
    """For those periods of the unit after this one. It is done after so many `steps`."""

    def __init__(self, walk: Walk, unit: str, first: str, end: str, steps: str) -> None:
        b, spec = self.b, _ = walk.b, walk.spec
        self.target = walk.target._replace(memory=walk.target.memory._replace(prefetch_level=2))
        field, periods = spec.codes_field, b.scalar("sub", end, first)
        access, items = spec.accesses[field], spec.period.fields[field].items
        runs, bundles = items // access.run, walk.lanes // len(access.phases)
        run, bundle = walk.pitch(field, "run"), walk.pitch(field, "bundle")
        if access.width:  # it lies column by column
            self.streams, self.pitch = b.scalar("mul", periods, runs), run
            nbytes, skipped = (
                str(spec.vectors * bundles * access.width),
                b.scalar("mul", first, runs),
            )
        else:  # a unit that comes next as a whole is read in order, and not chunk by chunk
            is_whole = b.scalar("icmp eq", walk.given[Word.UNIT_BLOCK], 1)
            together = b.choose(is_whole, str(spec.vectors), "1")
            self.streams = b.scalar("udiv", spec.vectors * bundles, together)
            self.pitch = b.scalar("mul", b.scalar("smax", walk.spread, together), bundle)
            skipped = b.scalar("mul", first, together)
            nbytes = b.scalar("mul", b.scalar("mul", periods, together), access.nbytes(access.run))
        row = walk.first_row(b.scalar("add", unit, 1), 0)
        self.first = b.advance(walk.rows(row)[field], b.scalar("mul", skipped, run))
        self.pieces = b.scalar("mul", self._rounded_up(nbytes, _PIECE), self.streams)
        self.each, self.done = self._rounded_up(self.pieces, steps), b.counter("0")

    def step(self) -> None:
        b = self.b
        done = b.read(self.done)
        b.write(self.done, end := b.scalar("smin", b.scalar("add", done, self.each), self.pieces))
        with b.loop(done, end) as piece:
            stream, turn = (b.scalar(op, piece, self.streams) for op in ("urem", "udiv"))
            start = b.scalar(
                "add", b.scalar("mul", stream, self.pitch), b.scalar("mul", turn, _PIECE)
            )
            for line in range(0, _PIECE, CACHE_LINE):
                prefetch(b, b.advance(b.advance(self.first, start), line), self.target, False)

    def _rounded_up(self, count: str, part: str | int) -> str:
        b = self.b
        return b.scalar("udiv", b.scalar("sub", b.scalar("add", count, part), 1), part)
