"""From a nest to kernels with their parameters. As on a CPU, that has its own classes of shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, final

from .._caches import budgeted
from .._core import packed_words
from .._expr import reductions
from .._lower.nest import Nest
from .._lower.stage import Stage
from .._symbols import Family, computed, fixed
from . import reduction_schedule, tile_schedule
from .schedule import Problem, Schedule
from .spec import VECTOR_BYTES, Checks, Spec


@final
class Code:
    """What a class of shapes shares. A trace only passes it on."""

    def __init__(self, spec: Spec, tables: bytes) -> None:
        self.spec, self.tables = spec, tables


class Call(NamedTuple):
    code: Code
    blocks: int
    starts: tuple[int, ...]  # in bytes, of each operand's first element
    words: bytes  # the parameters that follow the addresses and the check
    length: int  # of the words
    destinations: int
    describe: Callable[[], list[str]]
    checks: Checks = Checks()
    serial: int = 0  # of the first check that it reports


def calls_for(nest: Nest, stage: Stage, alignments: Sequence[int | None]) -> list[Call]:
    problem = Problem(stage.outputs, stage.itemsizes, tuple(alignments))
    return [
        Call(*facts, len(stage.outputs), partial(_described, problem, nest, number))  # type: ignore[call-arg]
        for number, facts in enumerate(_planned(_facts, problem, nest))
    ]


def blocks_of(stage: Stage) -> int:
    """Of a reduction, if each is to have long runs."""
    problem = Problem(stage.outputs, stage.itemsizes, (VECTOR_BYTES,) * len(stage.itemsizes))
    return sum([_planned(reduction_schedule.blocks_of, problem, nest) for nest in stage.nests])


def _planned(function: Callable[[Problem, Nest], Any], problem: Problem, nest: Nest) -> Any:
    return computed(partial(function, problem) if nest.tables else _family(function, problem), nest)


@budgeted(512)
def _family(function: Callable[[Problem, Nest], Any], problem: Problem) -> Family:
    return Family(partial(function, problem))


def _facts(problem: Problem, nest: Nest) -> tuple[Any, ...]:
    return tuple(
        (Code(fixed(spec), tables), blocks, starts, packed_words(*words), len(words))
        for spec, _, blocks, starts, tables, words in _schedules(problem, nest)
    )


def _schedules(problem: Problem, nest: Nest) -> list[Schedule]:
    scheduler = reduction_schedule if reductions(problem.outputs) else tile_schedule
    return list(scheduler.schedules(problem, nest))


def _described(problem: Problem, nest: Nest, number: int) -> list[str]:
    return _schedules(problem, nest)[number].describe()
