"""Sub-arrays along a set of axes, and a small array repeated over a large one."""

import numpy as np

from .._caches import memoised
from . import views
from .axis import Offsets
from .errors import IntsLike, LayoutError, Shape, as_shape, normalize_axes, normalize_index
from .form import Form
from .index_maths import outer_sum


def key_of(
    shape: Shape, axes: tuple[int, ...], linear: int, keepdims: bool
) -> tuple[int | slice, ...]:
    """The index that selects sub-array number `linear`, counting the other axes in C order."""
    key: list[int | slice] = [slice(None)] * len(shape)
    for number in reversed(range(len(shape))):
        if number not in axes:
            linear, position = divmod(linear, shape[number])
            key[number] = slice(position, position + 1) if keepdims else position
    return tuple(key)


def split(form: Form, axes: tuple[int, ...], keepdims: bool) -> tuple[Form, Offsets]:
    """The first sub-array, and how far each one lies from it."""
    others = [axis for number, axis in enumerate(form.axes) if number not in axes]
    offsets = outer_sum(0, [axis.offsets(0, axis.extent) - axis.offset(0) for axis in others])
    return _first(form, axes, bool(keepdims)), offsets.reshape(-1)


@memoised(256)
def _first(form: Form, axes: tuple[int, ...], keepdims: bool) -> Form:
    # The other axes are made unit and strided: what they own is not any one sub-array's.
    moved, cut = 0, list(form.axes)
    for number, axis in enumerate(form.axes):
        if number not in axes:
            moved += axis.offset(0)
            cut[number] = axis.strided(1, *axis.digits[0][1:])
    first = views.with_axes(form, cut, moved)
    if not keepdims:
        first = views.squeeze(first, [n for n in range(len(cut)) if n not in axes])
    return first


class Tiling:
    """A small shape repeated to fill a large one. Broadcasting repeats its unit axes."""

    def __init__(self, large: Shape, small: IntsLike, axes: IntsLike | None) -> None:
        self.large, self.small = large, as_shape(small)
        trailing = range(max(len(large) - len(self.small), 0), len(large))
        self.axes = normalize_axes(trailing if axes is None else axes, len(large))
        if len(self.axes) != len(self.small) or any(
            large[axis] % extent if extent else large[axis]
            for axis, extent in zip(self.axes, self.small)
        ):
            raise LayoutError(
                f"shape {self.small} does not tile axes {self.axes} of shape {large}: it needs "
                "one extent for each of them, which divides it"
            )

    def source(self, index: IntsLike) -> tuple[int, ...]:
        position = normalize_index(index, self.large)
        return tuple(position[axis] % extent for axis, extent in zip(self.axes, self.small))

    def served(self, form: Form, index: IntsLike) -> Offsets:
        repeats = dict(zip(self.axes, zip(normalize_index(index, self.small), self.small)))
        terms = []
        for number, axis in enumerate(form.axes):
            first, every = repeats.get(number, (0, 1))
            terms.append(axis.offset(np.arange(first, axis.extent, every, dtype=np.int64)))
        return outer_sum(form.base, terms).reshape(-1)
