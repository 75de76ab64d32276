"""Launches as the words that `execute` of csrc/launch.c runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _caches, _core
from .._symbols import maximum, peek
from .launches import LOCAL, Launch, Place

SLAB_LOOPS = 4  # as in launch.c


class Linked(NamedTuple):
    """A call whose kernel is loaded."""

    kernel: int
    tasks: int
    length: int  # of its words
    words: Any
    workspace_bytes: int = 0  # for each thread


def link(
    launches: Sequence[Launch],
    homes: Sequence[int],
    linked: Callable[[Any], Linked],
    device: int = 0,
) -> bytes:
    """Whoever keeps the words has to keep the kernels too."""
    positions = {LOCAL: LOCAL} | {home: number for number, home in enumerate(homes)}
    code = _core.packed_words(*[(device, _words(launch, positions, linked)) for launch in launches])
    _caches.charge(2 * len(peek(code)))  # the calls have its tables of offsets too
    return code


def _words(
    launch: Launch, positions: dict[int, int], linked: Callable[[Any], Linked]
) -> tuple[Any, ...]:
    places, calls, room = list[Place](), [], 0
    for dispatch in launch.dispatches:
        for kernel, tasks, length, words, workspace_bytes in map(linked, dispatch.calls):
            room = maximum(room, workspace_bytes)
            calls.append((kernel, tasks, len(places), length, words))
        places += dispatch.places
    places += launch.checks
    counts = _fastest_first(launch.slabs, 1 if launch.slabs else 0)
    header = launch.chunks, launch.most_threads, launch.burst, launch.local_bytes, room, *counts
    located = [
        (positions[place.home], place.start, place.nbytes, *_fastest_first(place.steps, 0))
        for place in places
    ]
    return *header, len(calls), len(places), len(launch.checks), *located, *calls


def _fastest_first(values: Sequence[int], fill: int) -> list[int]:
    return [*values[::-1], *[fill] * (SLAB_LOOPS - len(values))]
