"""`guess_layout`: finds how a dump holds a reference's values."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray
from .._dtypes import DType, DTypeLike, NDArray, bytes_for, size_of
from .._layout import Layout, LayoutError
from .._layout.errors import Shape
from .._program.arrays import storage
from .._program.devices import check_on_host
from . import naming
from .channels import usual_channel_axes
from .items import Items, bytes_of
from .reindexing import colour_axes
from .results import GOOD, Guess, Guesses
from .sampling import Sample
from .search import BRIEF, GLANCE, QUICK, THOROUGH, Effort, Reading, Search

# The commonest first in each width.
_REAL = (
    *("float64", "int64", "float32", "int32", "float16", "bfloat16", "int16", "uint16"),
    *("int8", "uint8", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "float4_e2m1fn"),
)
_COMPLEX = "complex128", "complex64"

_MOST = 8
_FAMILIAR = 0.9  # the score at which a dump is taken to be like an earlier one
_CLOSE = 0.99
_SMALL_POOL = 4096


def guess_layout(
    buffer: Any, reference: Any, *, dtype: DTypeLike | None = None, offset: int = 0
) -> Guesses:
    """The layouts and dtypes in which `buffer` holds the values of `reference`, best first.

    `buffer` is bytes, an ndarray of any shape, or an Array, whose storage is used. Its values may
    be noisy, rounded or quantised, also by channel, and its padding may hold anything. It may be
    big-endian, and have flipped axes or swapped channels. `dtype` is the only one to try, and
    `offset` skips so many bytes. The result is empty if nothing fits, and says why.

    >>> import ndlayout as nl
    >>> golden = np.random.default_rng(0).normal(size=(2, 20, 7, 7))
    >>> dump = nl.asarray(golden).to("OIhw4i16o4i", "bfloat16").storage
    >>> guess_layout(dump, golden)[0]
    <Guess OIhw4i16o4i bfloat16, score 1.000>
    """
    return guess_like((), buffer, reference, dtype, offset)


def guess_like(
    earlier: Sequence[Guess],
    buffer: Any,
    reference: Any,
    dtype: DTypeLike | None,
    offset: int,
    hurried: bool = False,
    admits: Callable[[DType], bool] | None = None,
) -> Guesses:
    """One device writes its dumps alike, so the formats of `earlier` ones are tried first.

    If one has the right size, it stands in where nothing fits, and the search is brief: if
    `hurried`, only for plain layouts. Without a `dtype`, those that `admits` refuses are left out.
    """
    data, buffer_dtype = bytes_of(buffer)
    reference, offset = _unpacked(asarray(reference)), operator.index(offset)
    if not 0 <= offset <= data.size:
        raise ValueError(f"guess_layout: offset={offset} is outside the buffer's {data.size} bytes")
    usual = reference.dtype if buffer_dtype == np.uint8 else buffer_dtype
    is_open = dtype is None and not (earlier or offset) and (admits is None or admits(usual))
    if is_open and (plain := _at_a_glance(data, reference, usual)):
        return plain
    if dtype is not None:
        dtypes = [_dtypes.resolve(dtype)]
        if not _is_searched(dtypes[0]):
            raise TypeError(
                f"guess_layout: of packed dtypes only those of 4 bits are searched, not "
                f"{dtypes[0]}; unpack the dump to int8 first"
            )
    elif buffer_dtype == np.uint8:
        dtypes = _likely_dtypes(reference.dtype)
    else:  # a .npy file, for one, holds bfloat16 under another name
        dtypes = _likely_dtypes(reference.dtype, buffer_dtype)
    if dtype is None and admits:
        dtypes = list(filter(admits, dtypes))

    # A loose fit may be a wrong reading, which a sound dump would fit better still.
    is_trusted, alike = all(guess.score >= GOOD for guess in earlier), []
    for guess in _refitted(earlier, data, reference, dtypes):
        # A picture's channels are so alike that they fit well in the wrong order.
        if is_trusted and guess.score >= (1 if colour_axes(reference.shape) else _FAMILIAR):
            return Guesses((guess,), 1)
        alike.append(guess)
    best = max(alike, key=lambda guess: guess.score, default=None)
    if best and best.score >= GOOD and is_trusted:
        dtypes = [dtype for dtype in dtypes if size_of(dtype) == size_of(best.dtype)]
    guesses = _search(
        data, reference, dtypes, offset, (QUICK if hurried else BRIEF) if alike else THOROUGH
    )
    is_first_sure = not is_trusted and guesses and guesses[0].score >= GOOD
    if best is None or is_first_sure or (guesses and _is_better(guesses[0], best)):
        return guesses
    return Guesses((best,), guesses.tried)


def _at_a_glance(data: NDArray, reference: Array, dtype: DType) -> Guesses | None:
    """Wide floats that fill the dump and fit closely leave nothing for another dtype to explain.
    Trying those takes longer than the search, since ml_dtypes is slow to load.
    """
    if dtype.kind != "f" or dtype.itemsize < 4:
        return None
    guesses = _search(data, reference, [dtype], 0, GLANCE)
    best = guesses[0] if guesses else None
    is_plain = best and best.score >= _CLOSE and best.scale is None and best.offset is None
    return guesses if is_plain else None


def _is_better(guess: Guess, familiar: Guess) -> bool:
    """A faulty dump fits some other reading a little better by chance, or its other sign does."""
    if guess.dtype != familiar.dtype and guess.score < _FAMILIAR:
        return False
    return guess.score > familiar.score + (0.01 if guess.score >= _FAMILIAR else 0.1)


def quick_search(array: Array, reference: Array) -> Guesses:
    """A brief one, and briefer still where each look may have to wait for a disk."""
    data, reference = storage(array), _unpacked(reference)
    effort = QUICK if data.size < 2**30 else QUICK._replace(layouts=1_000)
    return _search(data, reference, _likely_dtypes(reference.dtype, array.dtype), 0, effort)


def _unpacked(reference: Array) -> Array:
    check_on_host(reference, "guess_layout")
    if _dtypes.is_packed(reference.dtype):
        return reference.to("C", _dtypes.unpacked(reference.dtype))
    return reference


def _likely_dtypes(reference: DType, *first: DType) -> list[DType]:
    """The dtypes that a dump of such a reference may have, in the order that settles ties."""
    names = _COMPLEX if reference.kind == "c" else _REAL
    return [*filter(_is_searched, dict.fromkeys([*first, reference, *map(_dtypes.resolve, names)]))]


def _is_searched(dtype: DType) -> bool:
    return not _dtypes.is_packed(dtype) or size_of(dtype) == 0.5


def _refitted(
    earlier: Sequence[Guess], data: NDArray, reference: Array, dtypes: list[DType]
) -> Iterator[Guess]:
    """Each whose format would have the dump's size, with a scale and a score of its own."""
    for like in (guess for guess in earlier if guess.dtype in dtypes):
        try:
            layout = Layout(like.format, reference.shape, like.dtype)
        except LayoutError:
            continue
        start = like.offset or 0
        if start + bytes_for(layout.span, like.dtype) != data.size:
            continue
        if reference.size < 2 or not (pool := Sample.of(reference, _SMALL_POOL)).telling:
            # All layouts look alike, and nothing shows another scale.
            scale_and_offset = like.scale, like.zero_point, like.offset
            yield Guess(layout, like.dtype, 0, *scale_and_offset, (), True, like.big_endian)
            continue
        # The bits of a wide float rise with its value, and so pass for another dtype with a scale.
        rivals = [dtype for dtype in dtypes if size_of(dtype) == size_of(like.dtype) > 1]
        items = Items(data[start:], (*dict.fromkeys([like.dtype, *rivals]),), like.big_endian)
        reading = Search(items.data, reference, pool, items.dtypes).try_layout(
            layout, items, usual_channel_axes(reference.shape)
        )
        yield _guess(reading, reference.shape, start, items.data.size, tied=False)


def _search(
    data: NDArray, reference: Array, dtypes: list[DType], start: int, effort: Effort
) -> Guesses:
    """Looks at the bytes from `start` on."""
    data, shape = data[start:], reference.shape
    fitting = [dtype for dtype in dtypes if bytes_for(reference.size, dtype) <= data.size]
    if not fitting:
        narrowest = min(dtypes, key=size_of)
        needs = f"{bytes_for(reference.size, narrowest)} even as {narrowest}"
        return Guesses((), 0, f"the dump has {data.size} bytes, but shape {shape} needs {needs}")
    if reference.size < 2 or not (pool := Sample.of(reference)).telling:
        reason = "the reference has no two different finite values, so all layouts look alike"
        return Guesses((), 0, reason)

    search = Search(data, reference, pool, fitting)
    search.run(effort)
    plausible = search.in_order_of_trial(search.believed())
    if not plausible or (effort.must_settle and not search.is_settled):
        tried = f"the first {search.tried:,}" if search.exhausted else f"{search.tried:,}"
        reason = (
            f"none of {tried} layouts of shape {shape} in {data.size:,} bytes follows the "
            "reference. Check that both are the same tensor, from the same input"
        )
        return Guesses((), search.tried, reason)
    ranked, ties = _ranked(plausible)
    guesses = (
        _guess(reading, shape, start, data.size, tied=ties > 1 and number < ties)
        for number, reading in enumerate(ranked[:_MOST])
    )
    return Guesses(tuple(guesses), search.tried)


def _ranked(readings: list[Reading]) -> tuple[list[Reading], int]:
    """Best first, and how many tie for that. Of those, the simplest come first."""
    best = min(readings, key=lambda reading: reading.fit.error).fit
    ties = [reading for reading in readings if reading.fit.ties_with(best)]
    # A scale that merely undoes a wrong dtype, as from int16 to float16, does not tie.
    unscaled = {id(reading.candidate) for reading in ties if reading.fit.scale is None}
    ties = [r for r in ties if r.fit.scale is None or id(r.candidate) not in unscaled]
    # Nor do the leading bytes of big-endian items, which merely round them.
    widest = max(reading.items.itemsize for reading in ties)
    ties = [r for r in ties if not r.items.big_endian or r.items.itemsize == widest]
    ties.sort(key=lambda reading: reading.fit.scale is not None)
    ranked, listed = ties.copy(), {id(reading.candidate) for reading in ties}
    for reading in sorted(readings, key=lambda reading: reading.fit.error):
        if id(reading.candidate) not in listed:
            ranked.append(reading)
            listed.add(id(reading.candidate))
    return ranked, len(ties)


def _guess(reading: Reading, shape: Shape, start: int, nbytes: int, tied: bool) -> Guess:
    candidate, items, reindexing, dtype, fit = reading
    if isinstance(candidate, Layout):
        header, layout, vendors = 0, candidate, tuple[str, ...]()
    else:
        header = int(candidate.header * items.itemsize)
        layout = naming.layout_of(candidate, shape, items.itemsize, nbytes - header)
        vendors = naming.vendor_names(layout, items.itemsize)
    is_whole = not start and bytes_for(layout.span, dtype) == nbytes
    offset = None if is_whole else start + header
    facts = layout, dtype, max(1 - fit.error, 0), fit.scale, fit.zero_point, offset, vendors, tied
    guess = Guess(*facts, items.big_endian, *reindexing)
    if not fit.channels:
        return guess
    axis, gains, zeros = fit.channels
    return replace(
        guess, axis=axis, scales=(*(1 / gains).tolist(),), zero_points=(*zeros.tolist(),)
    )
