"""A product's kernels. They are called as those of `codegen.kernel` are."""

from collections.abc import Callable
from functools import partial, reduce

from ..._llvm.ir import Builder, Vector
from ..._llvm.target import Target
from ..._lower.dot import BLOCK
from . import activations, results
from .multiplying import Multiplier, Weights, tile_sizes
from .prefetching import Prefetcher, Region, next_strip, paced, region
from .spec import ActivationSpec, AnySpec, SortingSpec, Word, lanes_of
from .unpacking import Unpacker, transposed
from .walk import Walk

_FLOAT_STEP = 4  # columns in the innermost loop over floats
_FLOAT_SUMS = 4  # for one token, so that additions do not wait for each other


def body(spec: AnySpec, target: Target) -> Builder:
    if isinstance(spec, SortingSpec):
        return activations.sorting()
    if isinstance(spec, ActivationSpec):
        return activations.records(spec, target)
    walk = Walk(b := Builder(), spec, target)
    way = _direct if spec.is_direct else _along_rows if spec.along_rows else _through_panel
    steps = b.scalar("add", walk.operands[Word.PERIODS], int(spec.tail > 0))
    steps, chunk = walk.operands[Word.ROWS] if spec.along_rows else steps, walk.operands[Word.CHUNK]
    with walk.blocks():
        strips = b.scalar("mul", b.scalar("sub", walk.end_unit, walk.first_unit), walk.strips)
        with b.loop(0, b.scalar("mul", b.scalar("mul", strips, walk.tokens), spec.vectors)) as n:
            b.put(walk.variable(walk.totals(walk.first_unit), n), walk.zero)
        with b.loop(0, steps, chunk) as first, b.loop(walk.first_unit, walk.end_unit) as unit:
            way(walk, unit, first, b.scalar("smin", b.scalar("add", first, chunk), steps))
        results.write(walk)
    return b


# One chunk of one unit


def _direct(walk: Walk, unit: str, first: str, end: str) -> None:
    b, spec, multiplier = walk.b, walk.spec, Multiplier(walk)
    rows, total = walk.rows(walk.first_row(unit, 0)), walk.variable(walk.totals(unit), 0)
    ahead = None
    spare = 0 if spec.record.digits else _FLOAT_SUMS * lanes_of(walk.target) // walk.lanes - 1
    if not (spec.spreads or spec.is_by_columns or spec.is_paced):  # the CPU foresees the first two
        ahead = Prefetcher(walk, next_strip(walk, unit, first, end), b.scalar("sub", end, first))

    def multiply(period: str, columns: int) -> None:
        if ahead:
            ahead.step()
        unpacker, sums = Unpacker(walk, rows, period, columns), [b.get(total), *[walk.zero] * spare]
        slot = paced(walk, rows, period, unpacker.slot) if spec.is_paced else unpacker.slot
        for block in range(-(-columns // BLOCK)):
            number = b.scalar("add", b.scalar("mul", period, walk.length // BLOCK), block)
            operands = [partial(slot, block)], [walk.record(number, "0")]
            if spec.record.digits:
                sums = multiplier.integers(*operands, sums)
                continue
            for column in range(BLOCK):
                sums = sums[1:] + multiplier.floats(*operands, column, sums[:1])
        b.put(total, reduce(partial(b.op, "fadd"), sums))

    _periods(walk, first, end, multiply)


def _through_panel(walk: Walk, unit: str, first: str, end: str) -> None:
    """A panel has, for each block and slot, a strip's vectors."""
    b, slots = walk.b, walk.spec.record.slots
    period_bytes = walk.length // BLOCK * slots * walk.strip_bytes

    def fill(period: str, columns: int) -> None:
        unpacker = Unpacker(walk, rows, period, columns)
        to = b.advance(panel, b.scalar("mul", b.scalar("sub", period, first), period_bytes))
        for n in range(-(-columns // BLOCK) * slots):
            b.store(b.advance(to, n * walk.strip_bytes), unpacker.slot(*divmod(n, slots)))

    with b.loop(0, walk.spec.vectors) as vector:
        rows = walk.rows(walk.first_row(unit, vector))
        panel = walk.variable("%workspace", vector).name
        _periods(walk, first, end, fill)
    columns = b.scalar("mul", first, walk.length), b.scalar("mul", end, walk.length)
    _multiply(walk, "%workspace", walk.totals(unit), *columns, next_strip(walk, unit, first, end))


def _along_rows(walk: Walk, unit: str, first: str, end: str) -> None:
    """Each strip has a panel, with room before it for the rows that a last vector repeats."""
    b, lanes, vectors = walk.b, walk.lanes, walk.spec.vectors
    pitch = b.scalar("mul", b.scalar("add", walk.operands[Word.CHUNK], lanes), walk.strip_bytes)

    def place(vector: int, row: str) -> str:
        strip = b.advance("%workspace", b.scalar("mul", pitch, vector // vectors))
        index = b.scalar("add", b.scalar("sub", row, first), lanes)
        start = b.advance(strip, b.scalar("mul", index, walk.strip_bytes))
        return b.advance(start, vector % vectors * walk.vector_bytes)

    def fill(period: str, columns: int) -> None:
        with b.loop(first, end, lanes) as wanted:
            row = b.scalar("smin", wanted, b.scalar("sub", walk.operands[Word.ROWS], lanes))
            unpacker = Unpacker(walk, walk.rows(row), period, columns)
            for vector in range(walk.length // lanes):
                square = [unpacker.slot(0, vector * lanes + n) for n in range(lanes)]
                for n, values in enumerate(transposed(b, square)):
                    b.store(b.advance(place(vector, row), n * walk.strip_bytes), values)

    _periods(walk, unit, b.scalar("add", unit, 1), fill)
    with b.loop(end, b.scalar("and", b.scalar("add", end, BLOCK - 1), -BLOCK)) as row:
        for vector in range(walk.length // lanes):
            b.store(place(vector, row), walk.zero)
    with b.loop(0, walk.strips) as strip:
        panel = b.advance(place(0, first), b.scalar("mul", pitch, strip))
        rows = b.scalar("udiv", walk.operands[Word.CHUNK], walk.strips)  # this strip's share
        row = b.scalar("add", first, b.scalar("mul", strip, rows))
        following = region(walk, row, rows, b.scalar("add", unit, 1), "1")
        _multiply(walk, panel, walk.totals(unit, strip), first, end, following)


def _periods(walk: Walk, first: str, end: str, emit: Callable[[str, int], None]) -> None:
    b, whole = walk.b, walk.operands[Word.PERIODS]
    with b.loop(first, b.scalar("smin", end, whole)) as period:
        emit(period, walk.length)
    if walk.spec.tail:
        with b.when(b.scalar("icmp sgt", end, whole)):
            emit(whole, walk.spec.tail)


def _multiply(
    walk: Walk,
    panel: str,
    totals: str,
    start: str,
    stop: str,
    following: Region,
) -> None:
    """A panel with those indices of the inner axis, by all tokens of the block."""
    b, spec, record, multiplier = walk.b, walk.spec, walk.spec.record, Multiplier(walk)
    stop = b.scalar("add", b.scalar("smin", stop, walk.operands[Word.INNER]), BLOCK - 1)
    first, sizes = b.scalar("udiv", start, BLOCK), tile_sizes(spec, walk.target)
    count = b.scalar("sub", b.scalar("udiv", stop, BLOCK), first)
    tiles = b.scalar("udiv", b.scalar("add", walk.tokens, sizes[0] - 1), sizes[0])
    ahead = Prefetcher(walk, following, b.scalar("mul", tiles, count))

    def operands(block: str, column: str) -> tuple[list[Weights], list[str]]:
        def weight(vector: int, slot: int) -> Vector:
            element = "i32" if record.digits and slot < BLOCK // 4 else "float"
            at = slot * walk.strip_bytes + vector * walk.vector_bytes
            return b.load(b.advance(weights, at), element, walk.lanes)

        slot = b.scalar("add", b.scalar("mul", block, record.slots), column)
        weights = b.opaque(b.advance(panel, b.scalar("mul", slot, walk.strip_bytes)))
        moved = b.scalar("mul", block, walk.operands[Word.RECORD_PITCH])
        x = b.opaque(b.advance(records, b.scalar("add", moved, b.scalar("mul", column, 4))))
        xs = [b.advance(x, n * record.nbytes) for n in range(size)]
        return [partial(weight, vector) for vector in range(spec.vectors)], xs

    def of_block(block: str, sums: list[Vector]) -> list[Vector]:
        def of_floats(number: str, sums: list[Vector]) -> list[Vector]:
            weights, xs = operands(block, b.scalar("mul", number, _FLOAT_STEP))
            for column in range(_FLOAT_STEP):
                sums = multiplier.floats(weights, xs, column, sums)
            return sums

        ahead.step()
        if record.digits:
            return multiplier.integers(*operands(block, "0"), sums)
        return b.fold(str(BLOCK // _FLOAT_STEP), sums, of_floats)

    start = "0"
    for size in sizes:
        left = b.scalar("urem", b.scalar("sub", walk.tokens, start), size)
        stop = b.scalar("sub", walk.tokens, left)
        with b.loop(start, stop, size) as token:
            records = walk.record(first, token)
            tile = b.opaque(b.advance(totals, b.scalar("mul", token, walk.strip_bytes)))
            places = [walk.variable(tile, n) for n in range(size * spec.vectors)]
            for place, value in zip(places, b.fold(count, list(map(b.get, places)), of_block)):
                b.put(place, value)
        start = stop
