"""The formats that runtimes usually give to a shape, and which of them take a given size."""

import math
from collections.abc import Iterable, Iterator

from . import formats
from .errors import LayoutError, Shape
from .form import Form
from .layout import Layout, familiar_name, wrap
from .pattern import LETTERS, build
from .vendors import VENDORS

_BLOCKS = 16, 8, 4, 32, 64, 2
_ALIGNMENTS = 64, 16, 32, 128, 256
_SPARE_BLOCKS = 3  # at most
_ACTIVATIONS = {3: "chw", 4: "nchw", 5: "ncdhw"}


def usual_formats(shape: Shape) -> Iterator[str]:
    """About a hundred formats, the commonest first. Some may refuse the shape."""
    yield "C"
    if not 0 < len(shape) <= len(LETTERS):
        return
    axes = _letters(shape)
    if len(shape) in _ACTIVATIONS:
        channels_last = axes.replace("c", "") + "c"
        yield channels_last
        yield from (f"{axes.replace('c', 'C')}{block}c" for block in _BLOCKS)
        yield from (f"{channels_last},align=h:{nbytes}" for nbytes in _ALIGNMENTS)
    if len(shape) > 1:
        yield from (f"{axes},align={axes[-2]}:{nbytes}" for nbytes in _ALIGNMENTS)
    if len(shape) in (4, 5):
        yield from (f"OI{axes[2:]}{block}i{block}o" for block in _BLOCKS[:3])
        yield from (f"OI{axes[2:]}{16 // sub}i16o{sub}i" for sub in (4, 2))
        yield from (f"O{axes[2:]}i{block}o" for block in _BLOCKS[:3])
    yield from vendor_formats()
    if len(shape) > 1:
        outer = axes[:-2] + axes[-2:].upper()
        for height, width in (8, 128), (16, 16), (32, 32), (8, 8):
            yield f"{outer}{height}{axes[-2]}{width}{axes[-1]}"


def vendor_formats() -> Iterator[str]:
    """Each vendor's row with its defaults, and then with the usual values of its parameters."""
    for vendor in VENDORS:
        yield vendor.name
        for parameter in vendor.parameters:
            for value in parameter.usual:
                yield f"{vendor.name},{parameter.name}={value}"


def of_size(names: Iterable[str], shape: Shape, itemsize: float, nbytes: float) -> Iterator[Layout]:
    """The layouts of those formats that suit `shape` and take exactly `nbytes`."""
    if nbytes % itemsize or nbytes < math.prod(shape) * itemsize:
        return
    for name in names:
        form = _form(name, shape, itemsize)
        if form and form.span * itemsize == nbytes:
            yield wrap(form, name)


def pitched_formats(shape: Shape, itemsize: int, nbytes: int) -> Iterator[str]:
    """C order with whatever row pitch would give `nbytes`, if that is less than two rows."""
    rows = math.prod(shape[:-1])
    if len(shape) <= len(LETTERS) and rows > 1 and nbytes < 2 * rows * shape[-1] * itemsize:
        axes = _letters(shape)
        yield f"{axes},stride={axes[-2]}:{nbytes // rows}"


def padded_formats(layout: Layout, itemsize: int, nbytes: int) -> Iterator[str]:
    """Its own format with what would fill `nbytes`: a few more blocks, or a gap after each."""
    form, name = layout._form, familiar_name(layout)
    if not name or nbytes <= form.span * itemsize:
        return
    try:
        letters = formats.parse_with_letters(name, layout.shape, itemsize)[1]
    except LayoutError:  # the name of a layout that was made for another item size
        return
    dims = form.physical_axes()
    for number, (axis, level, count, stride) in enumerate(dims):
        letter = letters[axis : axis + 1].strip()
        if level or not (form.axes[axis].blocked and stride and letter):
            continue
        room = nbytes // math.prod(outer.extent for outer in dims[:number])
        block, pitch = form.axes[axis].block, stride * itemsize
        if not room % pitch and room // pitch <= count + _SPARE_BLOCKS:
            yield f"{name},pad={letter}:{room // pitch * block}"
        elif not room % (count * block * itemsize) and room < 2 * count * pitch:
            yield f"{name},stride={letter}:{room // count}"


def _letters(shape: Shape) -> str:
    return _ACTIVATIONS.get(len(shape), LETTERS[: len(shape)])


def _form(name: str, shape: Shape, itemsize: float) -> Form | None:
    try:  # not through `resolve`, whose cache would fill with formats that nobody asked for
        return build(formats.parse(name, shape, itemsize), shape, itemsize)
    except LayoutError:
        return None
