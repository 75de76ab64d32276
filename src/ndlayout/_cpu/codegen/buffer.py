"""Staging buffers, and the copies from them that go past the cache."""

from collections.abc import Sequence

from ..._llvm.ir import Builder, Vector
from ..._llvm.target import CACHE_LINE, Target, whole_lines
from ..spec import KernelSpec
from . import parameters as word
from .access import Address, copy_bytes, prefetch, store_past_cache


class StagingBuffer:
    """That of `_cpu/buffering.py`."""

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
            head, tail = _copy_ends(b, place, source, nbytes, to.ahead, self.target)
            with b.loop(head, tail, CACHE_LINE) as at:
                _stream_line(b, place, source, at)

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


class Drain:
    """A run that leaves a buffer a few lines at a time, while the kernel computes the next one."""

    def __init__(self, b: Builder, source: str, target: Target) -> None:
        self.b, self.source, self.target = b, source, target
        self.to, self.done, self.end = (b.counter("0") for _ in range(3))

    def start(self, to: str, nbytes: str, ahead: str) -> None:
        b = self.b
        head, tail = _copy_ends(b, to, self.source, nbytes, ahead, self.target)
        b.write(self.to, b.pure(f"ptrtoint ptr {to} to i64"))
        b.write(self.done, head)
        b.write(self.end, tail)

    def step(self, nbytes: int) -> None:
        """Takes so many bytes, rounded up to lines, if they are left."""
        b, done = self.b, self.b.read(self.done)
        reached = b.scalar("add", done, whole_lines(nbytes))
        with b.when(b.scalar("icmp sle", reached, b.read(self.end))):
            to, source = b.advance(self._to(), done), b.advance(self.source, done)
            for at in range(0, nbytes, CACHE_LINE):
                _stream_line(b, to, source, at)
            b.write(self.done, reached)

    def finish(self) -> None:
        b, to, end = self.b, self._to(), self.b.read(self.end)
        with b.loop(b.read(self.done), end, CACHE_LINE) as at:
            _stream_line(b, to, self.source, at)

    def _to(self) -> str:
        return self.b.pure(f"inttoptr i64 {self.b.read(self.to)} to ptr")


def _copy_ends(
    b: Builder, to: str, source: str, nbytes: str, ahead: str | None, target: Target
) -> tuple[str, str]:
    """Of a run, through the cache, and asks for those `ahead`. It gives where whole lines are."""
    address = b.pure(f"ptrtoint ptr {to} to i64")
    to_line = b.scalar("and", b.scalar("sub", 0, address), CACHE_LINE - 1)
    head = b.scalar("smin", to_line, nbytes)
    tail = b.scalar("add", head, b.scalar("and", b.scalar("sub", nbytes, head), -CACHE_LINE))
    for start, count in (0, head), (tail, b.scalar("sub", nbytes, tail)):
        with b.when(b.scalar("icmp sgt", count, 0)):
            if ahead:
                prefetch(b, b.advance(b.advance(to, start), ahead), target, writes=True)
            copy_bytes(b, b.advance(to, start), b.advance(source, start), count)
    return head, tail


def _stream_line(b: Builder, to: str, source: str, at: str | int) -> None:
    line = b.get(Vector(b.advance(source, at), "i64", CACHE_LINE // 8))
    store_past_cache(b, line, b.advance(to, at))
