"""Launches as the words that `execute` of csrc/launch.c runs."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from .. import _caches, _core
from .._lower.launches import LOCAL, Entry, Launch, Place
from .._symbols import computed, maximum, peek

SLAB_LOOPS = 4  # as in launch.c
_LOADED = attrgetter("loaded")


def link(launches: Sequence[Launch], homes: Sequence[int]) -> Entry:
    """Loads the kernels. Whoever keeps the words has to keep those too."""
    positions = {LOCAL: LOCAL} | {home: number for number, home in enumerate(homes)}
    code = _core.packed_words(*[_words(launch, positions) for launch in launches])
    _caches.charge(2 * len(peek(code)))  # the calls have its tables of offsets too
    return _core.execute, code


def _words(launch: Launch, positions: dict[int, int]) -> tuple[Any, ...]:
    places, calls, room = list[Place](), [], 0
    for dispatch in launch.dispatches:
        for call in dispatch.calls:
            address, accumulator_bytes = computed(_LOADED, call.kernel)
            room = maximum(room, call.workspace_bytes(accumulator_bytes))
            calls.append((address, call.tasks, len(places), call.length, call.words))
        places += dispatch.places
    places += launch.checks
    counts = _fastest_first(launch.slabs, 1 if launch.slabs else 0)
    header = launch.chunks, launch.most_threads, launch.local_bytes, room, *counts
    located = [
        (positions[place.home], place.start, place.nbytes, *_fastest_first(place.steps, 0))
        for place in places
    ]
    return *header, len(calls), len(places), len(launch.checks), *located, *calls


def _fastest_first(values: Sequence[int], fill: int) -> list[int]:
    return [*values[::-1], *[fill] * (SLAB_LOOPS - len(values))]
