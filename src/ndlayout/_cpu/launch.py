"""The CPU back end: plans a pass once, then launches its kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import _caches, _core
from .._expr import Expr
from .._layout import Layout
from .._llvm import host
from .._llvm.guard import guarded
from .._llvm.target import CACHE_LINE, Target
from .._lower.launches import Launch, Launches, Site
from . import kernels
from .codegen.parameters import encode, workspace_bytes
from .plan import AnySchedule, Plan, Scheduled

_COARSE = 4  # usual chunks in one that samples frames
_SAMPLING_BYTES = 8 << 20  # for the workspaces of all threads that sample frames


class _Linked(NamedTuple):
    stage: Scheduled
    kernels: list[kernels.Kernel]
    code: bytes  # the `Stage` of launch.c
    most_threads: int


class Compiled:
    def __init__(self, outputs: tuple[Expr, ...], layouts: Sequence[Layout]) -> None:
        self.destinations, self.plan = len(outputs), Plan(outputs, layouts, host.target())
        self.linked: dict[tuple[int | None, int], list[_Linked]] = {}

    def is_at_hand(self) -> bool:
        """Whether its kernels are loaded or on disk."""
        specs = (plan.spec for stage in self.plan.cached for plan in stage.schedules)
        return all(kernels.find(spec, self.plan.target) for spec in specs)

    def loaded(self) -> "Compiled":
        if not self.plan.may_stream and not self.plan.samples:  # otherwise it depends on the call
            self._linked(None, 0)
        return self

    def launches(self, site: Site) -> Launches:
        linked = self._at(site)
        launches = [
            Launch(_core.launch, (code, _threads(site, most)), stage.operands)
            for stage, _, code, most in linked
        ]
        return Launches(launches, self.plan.scratch_bytes, [stage.kernels for stage in linked])

    def explain(self, site: Site) -> tuple[str, Sequence[str]]:
        lines = []
        for stage, _, _, most in self._at(site):
            lines.append(f"{stage.title}, threads: {_threads(site, most)}")
            lines += [f"  {line}" for plan in stage.schedules for line in plan.describe()]
        return "jit", lines

    def _at(self, site: Site) -> list[_Linked]:
        threads = site.thread_limit() if self.plan.samples else 0
        return self._linked(self._alignment_offset(site), threads)

    def _alignment_offset(self, site: Site) -> int | None:
        """How far into a cache line all destinations start; None if they are not to be streamed."""
        if not self.plan.may_stream:
            return None
        destinations, sources = range(self.destinations), range(self.destinations, site.count)
        if any(site.coincide(read, written) for written in destinations for read in sources):
            return None  # it is read, and so is cached anyway
        offsets = {site.alignment_offset(written, CACHE_LINE) for written in destinations}
        return offsets.pop() if len(offsets) == 1 else None

    def _linked(self, offset: int | None, threads: int) -> list[_Linked]:
        if (key := (offset, threads)) not in self.linked:
            self.linked[key] = guarded(self._compile, *key)
        return self.linked[key]

    def _compile(self, offset: int | None, threads: int) -> list[_Linked]:
        launches = []
        for stage in self.plan.cached if offset is None else self.plan.streamed(offset):
            chunks, most = stage.chunks, stage.chunks // 2 if stage.chunks > 3 else 1
            if threads:  # each chunk makes its tables again, and reads rows that others do
                room = max(workspace_bytes(plan, 0) for plan in stage.schedules)
                threads = min(threads, sampling_threads(room))
                chunks = (
                    1
                    if threads == 1
                    else min(chunks, threads * max(chunks // (_COARSE * threads), 1))
                )
                most = min(chunks, threads)
            calls = [(plan, 0) for plan in stage.schedules]
            launches.append(_Linked(stage, *link(calls, chunks, self.plan.target), most))
        return launches


def sampling_threads(workspace: int) -> int:
    """How many can each have a workspace of so many bytes."""
    return max(_SAMPLING_BYTES // max(workspace, 1), 1)


def workspace_of(stage: bytes) -> int:
    """The bytes that each thread needs for what `link` made."""
    return memoryview(stage).cast("q")[2]


def link(
    calls: Sequence[tuple[AnySchedule, int]],
    chunks: int,
    target: Target,
    rows: Sequence[int] = (),
    reserved: int = 0,
) -> tuple[list[kernels.Kernel], bytes]:
    """The kernels, and the `Stage` of launch.c: a header, the calls, `rows`, then the parameters.

    Each call has the number of its first operand. `reserved` is a part of each thread's workspace.
    """
    loaded = [kernels.load(plan.spec, target) for plan, _ in calls]
    room = max(workspace_bytes(plan, k.accumulator_bytes) for (plan, _), k in zip(calls, loaded))
    start = 5 + 4 * len(calls)
    header, parameters = [len(calls), chunks, reserved + room, reserved, start if rows else 0], []
    start += len(rows)
    for (plan, first), kernel in zip(calls, loaded):
        header += [kernel.address, plan.tasks, start, first]
        parameters.append(words := encode(plan))
        start += len(words)
    code = np.concatenate([header, np.array(rows, np.int64), *parameters]).tobytes()
    _caches.charge(2 * len(code))  # the plans have its tables of offsets too
    return loaded, code


def _threads(site: Site, most: int) -> int:
    return min(site.thread_limit(), most) if most > 1 else 1
