"""The buffer of `_cpu/buffering.py`, and the copy from it to the destination."""

from collections.abc import Sequence

from ..._llvm.ir import Builder, Vector
from ..._llvm.target import CACHE_LINE, Target
from ..spec import KernelSpec
from . import parameters as word
from .access import Address, copy_bytes, prefetch, store_past_cache


class StagingBuffer:
    def __init__(self, b: Builder, spec: KernelSpec, target: Target) -> None:
        self.b, self.spec, self.target = b, spec, target
        self.record = b.advance("%parameters", b.scalar("mul", self._parameter(word.BUFFER), 8))

    def stream_out(self, to: Address, counts: Sequence[str]) -> None:
        """For a block with this many indices along each dim."""
        b = self.b
        kind = b.advance(self.record, b.scalar("mul", self._kind(counts), 8 * word.KIND_SIZE))
        nbytes, first, end = (
            b.word(kind, field) for field in (word.RUN_BYTES, word.FIRST_RUN, word.RUNS_END)
        )
        with b.loop(first, end, 2) as run:
            place = b.advance(to.block, self._parameter(run))
            source = b.advance("%workspace", self._parameter(b.scalar("add", run, 1)))
            stream(b, place, source, nbytes, to.ahead, self.target)

    def _kind(self, counts: Sequence[str]) -> str:
        b, words, kind = self.b, word.Words.of(self.spec), "0"
        for number, dim in enumerate(self.spec.dims):
            if dim.loops:
                length = self._parameter(words.sweep(number) + word.LENGTH)
                last = b.pure(f"zext i1 {b.scalar('icmp ne', counts[number], length)} to i64")
                kind = b.scalar("add", b.scalar("mul", kind, 2), last)
        return kind

    def _parameter(self, index: int | str) -> str:
        return self.b.word("%parameters", index)


def stream(
    b: Builder, to: str, source: str, nbytes: str, ahead: str | None, target: Target
) -> None:
    """Copies a run. Its ends go through the cache, and those `ahead` of them are asked for."""
    address = b.pure(f"ptrtoint ptr {to} to i64")
    to_line = b.scalar("and", b.scalar("sub", 0, address), CACHE_LINE - 1)
    head = b.scalar("smin", to_line, nbytes)
    tail = b.scalar("add", head, b.scalar("and", b.scalar("sub", nbytes, head), -CACHE_LINE))
    for start, count in (0, head), (tail, b.scalar("sub", nbytes, tail)):
        with b.when(b.scalar("icmp sgt", count, 0)):
            if ahead:
                prefetch(b, b.advance(b.advance(to, start), ahead), target, writes=True)
            copy_bytes(b, b.advance(to, start), b.advance(source, start), count)
    with b.loop(head, tail, CACHE_LINE) as at:
        line = b.get(Vector(b.advance(source, at), "i64", CACHE_LINE // 8))
        store_past_cache(b, line, b.advance(to, at))
