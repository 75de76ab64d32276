"""A form as its skeleton, which is the same for any shape, and its sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .._symbols import fixed
from .axis import Axis, Digit
from .errors import Shape
from .form import Form, Spacing


class Bone(NamedTuple):
    """An axis without its extent and strides."""

    weights: tuple[int, ...]
    positions: tuple[int, ...]
    start: int
    step: int
    is_padded: bool


class Skeleton(NamedTuple):
    axes: tuple[Bone, ...]
    spacing: Spacing | None
    is_dense: bool  # its shape then gives all its sizes


def split(form: Form) -> tuple[Skeleton, list[int]]:
    """With the sizes that `joined` needs besides the shape."""
    is_dense, bones = form.is_dense, []
    sizes = [] if is_dense else [form.base, form.span]
    for extent, padded, digits, start, step in form.axes:
        weights, strides, positions = zip(*digits)
        is_padded = not is_dense and padded != extent
        bones.append(Bone(weights, positions, start, step, is_padded))
        if not is_dense:
            sizes += [padded, *strides] if is_padded else strides
    return fixed(Skeleton(tuple(bones), form.spacing, is_dense)), sizes


def joined(skeleton: Skeleton, shape: Shape, sizes: Sequence[int]) -> Form:
    if skeleton.is_dense:
        return _dense(skeleton, shape)
    base, span, *others = sizes
    rest, axes = iter(others), []
    for extent, (weights, positions, start, step, is_padded) in zip(shape, skeleton.axes):
        padded = next(rest) if is_padded else extent
        digits = [Digit(weight, next(rest), at) for weight, at in zip(weights, positions)]
        axes.append(Axis(extent, padded, tuple(digits), start, step))
    return Form(base, tuple(axes), span, skeleton.spacing)


def _dense(skeleton: Skeleton, shape: Shape) -> Form:
    counts = [-(-extent // bone.weights[0]) for extent, bone in zip(shape, skeleton.axes)]
    strides, run = {}, 1
    for position, axis, block in _fastest_first(skeleton):
        strides[position], run = run, run * (block or counts[axis])
    axes = [
        Axis(extent, count * weights[0], tuple(map(Digit, weights, map(strides.get, at), at)))  # type: ignore[arg-type]
        for extent, count, (weights, at, *_) in zip(shape, counts, skeleton.axes)
    ]
    return Form(0, tuple(axes), run)


@lru_cache(maxsize=256)
def _fastest_first(skeleton: Skeleton) -> list[tuple[int, int, int]]:
    """Each digit's position, its axis, and how many values it has unless it is the heaviest."""
    return sorted(
        (
            (position, axis, weights[level - 1] // weights[level] if level else 0)
            for axis, (weights, positions, *_) in enumerate(skeleton.axes)
            for level, position in enumerate(positions)
        ),
        reverse=True,
    )
