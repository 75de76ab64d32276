"""The options of `compare` for what a layout and a dtype cannot say of a dump."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import click
import numpy as np

from .._array.array import Array
from .._compare.inputs import Affine
from .._dtypes import DType, NDArray, is_floating, is_integer, limits_of
from .._files.scaling import Scale, is_quantised
from .._guess.items import byteswapped
from .._guess.reindexing import Reindexing
from .._guess.results import Guess
from .inputs import numbers_option, options, scale_options, take_scale


def _order_option(_: object, __: object, text: str | None) -> tuple[int, tuple[int, ...]] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(-?\d+):(\d+(?:,\d+)*)", text.replace(" ", ""))):
        raise click.BadParameter(f"{text!r} is not an axis and an order; write it as 1:2,1,0")
    return int(match[1]), tuple(map(int, match[2].split(",")))


adjustment_options = options(
    scale_options,
    click.option(
        "--bias",
        callback=numbers_option,
        metavar="NUMBERS",
        help="IN, of any dtype, stands for IN * scale + bias.",
    ),
    click.option(
        "--flip", type=int, multiple=True, metavar="AXIS", help="Reverse this axis of IN."
    ),
    click.option(
        "--reorder",
        callback=_order_option,
        metavar="1:2,1,0",
        help="Take IN's channels along an axis in this order.",
    ),
    click.option(
        "--big-endian", is_flag=True, help="IN's items have their high byte, or half byte, first."
    ),
)


class Adjustments(NamedTuple):
    """They apply to IN in this order."""

    big_endian: bool
    reindexing: Reindexing
    scale: Scale | Affine | None

    @classmethod
    def take(cls, arguments: dict[str, Any]) -> Self:
        """Removes the values of `adjustment_options` from a command's arguments."""
        scale: Scale | Affine | None
        if (bias := arguments.pop("bias")) is None:
            scale = take_scale(arguments)
        else:
            factor, zero_point, axis, block_size = map(arguments.pop, Scale._fields)
            if zero_point is not None or block_size is not None:
                raise ValueError("--bias goes with --scale and --axis alone; drop one or the other")
            scale = Affine(np.ones(()) if factor is None else factor, bias, axis)
        reindexing = Reindexing(arguments.pop("flip"), arguments.pop("reorder"))
        return cls(arguments.pop("big_endian"), reindexing, scale)

    @classmethod
    def of(cls, guess: Guess, reference: DType) -> Self:
        """A fit may find any dtype and zero point, but a `Scale` takes only what ONNX does."""
        scale: Scale | Affine | None = None
        if guess.scale is not None:
            scales = np.array(guess.scales or guess.scale)
            zeros = np.array(guess.zero_points or guess.zero_point)
            if is_floating(reference) and not is_quantised(reference) and _fit(zeros, guess.dtype):
                scale = Scale(scales, zeros, guess.axis, None)
            else:
                scale = Affine(scales, np.asarray(0.0 - zeros * scales), guess.axis)
        return cls(guess.big_endian, Reindexing(guess.flipped, guess.reordered), scale)

    @property
    def moves(self) -> bool:
        return self.big_endian or bool(self.reindexing.changes)

    def arranged(self, array: Array) -> Array:
        """All but the scale."""
        return self.reindexing.apply(byteswapped(array) if self.big_endian else array)

    def words(self) -> list[str]:
        """The options that give these."""
        words = ["--big-endian"] if self.big_endian else []
        for axis in self.reindexing.flipped:
            words += ["--flip", str(axis)]
        if reordered := self.reindexing.reordered:
            words += ["--reorder", f"{reordered[0]}:{_listed(reordered[1])}"]
        if scale := self.scale:
            words += [] if scale.axis is None else ["--axis", str(scale.axis)]
            words += ["--scale", _listed(scale.scale.flat)]
            if isinstance(scale, Affine):
                words += ["--bias", _listed(scale.bias.flat)]
            else:
                zeros = scale.zero_point
                words += ["--zero-point", _listed(zeros.flat[: zeros.size if np.ptp(zeros) else 1])]
        return words


def _fit(zero_points: NDArray, dtype: DType) -> bool:
    if not is_quantised(dtype):
        return False
    low, high = limits_of(dtype) if is_integer(dtype) and dtype.itemsize < 4 else (0, 0)
    return bool((zero_points == zero_points.round().clip(low, high)).all())


def _listed(numbers: Iterable[float]) -> str:
    return ",".join(f"{number:.9g}" for number in numbers)
