"""A whole kernel: the loops over blocks and tiles, around two versions of the tile's body.

    void kernel(const int64_t *parameters, char *const *operands, int64_t first, int64_t end,
                char *workspace)

does tasks `first` to `end`. A task is one block, or in a reduction all blocks that add to the same
results. `operands` holds the start and the end of each operand's memory. The workspace is the
thread's own, starts on a cache line, and has `parameters.workspace_bytes`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from ..._llvm.ir import Builder
from ..._llvm.target import Target
from ..spec import KernelSpec
from . import parameters as word
from .access import Address, Tile, finish_streaming
from .accumulators import Accumulators
from .body import TileBody
from .buffer import StagingBuffer
from .odometer import Odometer

SYMBOL = "kernel"


def signature(symbol: str) -> str:
    return f"void @{symbol}(ptr %parameters, ptr %operands, i64 %first, i64 %end, ptr %workspace)"


def body(spec: KernelSpec, target: Target) -> Builder:
    b = Builder()
    _Kernel(b, spec, target).emit()
    return b


def accumulator_bytes(spec: KernelSpec, target: Target) -> int:
    """What the totals of one tile take in the workspace."""
    return _blank_accumulators(Builder(), spec, target).nbytes if spec.accumulates else 0


def _blank_accumulators(b: Builder, spec: KernelSpec, target: Target) -> Accumulators:
    nowhere = [Address("null", [], "null", "null")]
    return Accumulators(TileBody(Tile(b, spec.dims, [], [], []), spec, nowhere, target))


def module(functions: Mapping[str, Builder], target: Target, constants: Sequence[str] = ()) -> str:
    """`functions` has the body for each signature."""
    lines = [f'target triple = "{target.triple}"', *constants]
    functions = {**functions, **{k: v for b in functions.values() for k, v in b.helpers.items()}}
    for head, b in functions.items():
        end = "  ret void" if "void @" in head else "  ret i32 0"
        lines += [f"define {head} #0 {{", "entry:", *b.stack_slots, *b.lines, end, "}"]
    lines += sorted(set().union(*(b.declarations for b in functions.values())))
    bits = 8 * target.vector_bytes
    widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    # Otherwise a spilled vector may straddle two pages, and a whole process run three times slower.
    stack = f"alignstack={target.vector_bytes}"
    return "\n".join([*lines, f"attributes #0 = {{ nounwind {stack} {widths} }}"])


class _Kernel:
    def __init__(self, b: Builder, spec: KernelSpec, target: Target) -> None:
        if spec.prefetches_slab:  # which is too large for the first cache
            target = target._replace(memory=target.memory._replace(prefetch_level=2))
        self.b, self.spec, self.target = b, spec, target
        self.words = word.Words.of(spec)
        self.operands = range(len(spec.itemsizes))
        first = b.scalar("mul", "%first", self._parameter(word.TASK_BLOCKS))
        self.odometer = Odometer(b, self.words, first)

    def emit(self) -> None:
        b = self.b
        if self.spec.accumulates:
            self._accumulate()
        elif self.spec.buffered:
            self._buffer()
        else:
            with b.loop("%first", "%end"):
                self._tiles(*self._enter(), self._finish_at_once)
        if self.spec.streams or self.spec.buffered:
            finish_streaming(b, self.target)

    def _finish_at_once(self, body: TileBody, whole: bool) -> None:
        reduced = Accumulators(body).of_this_tile() if self.spec.reduces else None
        body.emit(self.spec.streams and whole, reduced)

    def _buffer(self) -> None:
        buffer = StagingBuffer(self.b, self.spec, self.target)
        with self.b.loop("%first", "%end"):
            (to, *sources), counts = self._enter()
            aside = to._replace(block="%workspace", ahead=None)
            self._tiles([aside, *sources], counts, self._finish_at_once)
            buffer.stream_out(to, counts)

    def _accumulate(self) -> None:
        b, dims = self.b, self.spec.dims
        pitches: dict[int, str] = {}  # in sets of accumulators
        sets = "1"
        for number, dim in enumerate(dims):
            if dim.loops and not dim.reduced:
                length = self._parameter(self.words.sweep(number) + word.LENGTH)
                tiles = b.scalar("udiv", b.scalar("add", length, dim.size - 1), dim.size)
                pitches[number], sets = sets, b.scalar("mul", sets, tiles)
        blank = _blank_accumulators(b, self.spec, self.target)
        nbytes = b.scalar("mul", sets, blank.nbytes)

        def place(body: TileBody) -> str:
            at = "%workspace"
            for number, pitch in reversed(pitches.items()):
                tile = b.scalar("udiv", body.tile.starts[number], dims[number].size)
                at = b.advance(at, b.scalar("mul", tile, b.scalar("mul", pitch, blank.nbytes)))
            return at

        def add(body: TileBody, whole: bool) -> None:
            Accumulators(body).add(place(body))

        def finish(body: TileBody, whole: bool) -> None:
            body.emit(stream=False, reduced=Accumulators(body).results(place(body)))

        blocks = self._parameter(word.TASK_BLOCKS)
        with b.loop("%first", "%end"):
            with b.loop(0, nbytes, blank.nbytes) as offset:
                blank.reset(b.advance("%workspace", offset))
            first = self._here()
            with b.loop(0, blocks):
                self._tiles(*self._enter(), add)
            self._tiles(*first, finish, kept_only=True)

    def _enter(self) -> tuple[list[Address], list[str]]:
        """The addresses and counts of the block that the odometer is at. It then moves on."""
        addresses, counts = self._here()
        for operand, jump in enumerate(self.odometer.advance()):
            if operand in self.spec.prefetched:
                if self.spec.prefetches_slab:
                    jump = self._parameter(word.OFFSETS + len(self.operands) + operand)
                interleaved = operand in self.spec.interleaved
                addresses[operand] = addresses[operand]._replace(
                    ahead=jump, interleaved=interleaved
                )
        return addresses, counts

    def _here(self) -> tuple[list[Address], list[str]]:
        offsets = self.odometer.offsets()
        return list(map(self._address, self.operands, offsets)), self.odometer.counts(
            self.spec.dims
        )

    def _parameter(self, index: int | str) -> str:
        return self.b.word("%parameters", index)

    def _address(self, operand: int, offset: str) -> Address:
        b = self.b
        lowest, end = (b.word("%operands", 2 * operand + side, "ptr") for side in (0, 1))
        tables: list[str | None] = []
        for number, dim in enumerate(self.spec.dims):
            table = None
            if dim.strides[operand] is None:
                start = self._parameter(self.words.sweep(number) + word.TABLES + operand)
                table = b.advance("%parameters", b.scalar("mul", start, 8))
            tables.append(table)
        return Address(b.advance(lowest, offset), tables, lowest, end)

    def _tiles(
        self,
        addresses: list[Address],
        counts: list[str],
        emit: Callable[[TileBody, bool], None],
        kept_only: bool = False,
    ) -> None:
        """The innermost loop runs first over whole tiles, then over those that need masks."""
        b, dims = self.b, self.spec.dims
        valids = {
            number: self._parameter(self.words.sweep(number) + word.VALID)
            for number, dim in enumerate(dims)
            if dim.padding is None
        }
        inner, *outer = [
            n for n, dim in enumerate(dims) if dim.loops and not (kept_only and dim.reduced)
        ]
        if self.spec.swapped:
            inner, outer[0] = outer[0], inner
        ragged = [
            n
            for n in (inner, *outer)
            if self.spec.ragged and dims[n].size > 1 and not dims[n].overlaps
        ]
        short = [n for n, dim in enumerate(dims) if dim.short and not (kept_only and dim.reduced)]
        starts = ["0"] * len(dims)

        def body(masked: list[int]) -> TileBody:
            left = [
                b.scalar("sub", counts[n], starts[n]) if n in masked else None
                for n in range(len(dims))
            ]
            data = [
                b.scalar("sub", valids[n], starts[n]) if n in valids else left[n]
                for n in range(len(dims))
            ]
            return TileBody(Tile(b, dims, starts, left, data), self.spec, addresses, self.target)

        @contextmanager
        def along(number: int, first: int | str, end: str) -> Iterator[None]:
            dim = dims[number]
            last = b.scalar("sub", counts[number], dim.size) if dim.overlaps else None
            with b.loop(first, end, dim.size) as start:
                starts[number] = b.scalar("smin", start, last) if last else start
                yield

        with ExitStack() as loops:
            for number in reversed(outer):
                loops.enter_context(along(number, 0, counts[number]))
            fits = [
                b.scalar("icmp sle", b.scalar("add", starts[n], dims[n].size), counts[n])
                for n in ragged
                if n != inner
            ]
            body(short).hoist(inner, kept_only)
            whole_tiles = counts[inner]
            if not dims[inner].overlaps:
                assert dims[inner].size.bit_count() == 1
                whole_tiles = b.scalar("and", whole_tiles, -dims[inner].size)
            split = b.pure(f"select i1 {b.every(fits)}, i64 {whole_tiles}, i64 0")
            # With few registers, an offset is better read from its table than from the stack.
            roomy = self.target.scalar_registers > 16 and not self.spec.reduces
            with b.when(b.scalar("icmp sgt", split, 0) if roomy else "true"):
                if roomy:
                    body(short).hoist_rows(inner, kept_only)
                with along(inner, 0, split):
                    emit(body(short), not short)
            if ragged:
                with along(inner, split, counts[inner]):
                    emit(body(short + ragged), False)
