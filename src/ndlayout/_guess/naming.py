"""Turns a layout that a search found into a format, and finds what vendors call it."""

import math
from collections.abc import Iterator

from .._layout import Layout, formats
from .._layout.common_formats import of_size, usual_formats, vendor_formats
from .._layout.errors import Shape
from .._layout.form import Gap
from .._layout.layout import resolve
from .._layout.pattern import Pattern, TagEntry, build, pattern_of, spell
from .candidates import SearchDigit
from .screening import Finalist

_ALIGNMENTS = 64, 16, 32, 128, 256, 512, 1024, 4096, 8, 4
_RKNN_BLOCKS = 4, 8, 16, 32
_SPARE_BLOCKS = 3  # more are likelier to be another tensor


def layout_of(finalist: Finalist, shape: Shape, itemsize: float, nbytes: int) -> Layout:
    """Under its usual name if it has one, and filling `nbytes` if a format can say how."""
    pattern = _pattern(finalist, shape, itemsize, may_pad=True)
    needed = math.ceil(build(pattern, shape, itemsize).span * itemsize)
    if needed > nbytes:  # a dump may lack its last gap, but none of its padding
        pattern = _pattern(finalist, shape, itemsize, may_pad=False)
    elif needed < nbytes and (tail := _alignment(needed, nbytes)):
        pattern = pattern._replace(tail=tail)
    name = formats.familiar_name(pattern) or spell(pattern)
    if name is None:  # more axes than letters
        raise ValueError(f"guess_layout: no format names a layout of shape {shape}; squeeze it")
    layout = resolve(name, shape, itemsize)
    blocked = _padded_blocks(layout, itemsize, int(nbytes // itemsize))
    names = [*usual_formats(shape), *(f"nChw{block}c{pads}" for block, pads in blocked), name]
    names.sort(key=lambda text: "stride=" in text)  # an alignment also suits other shapes
    return next(filter(layout.same_mapping, of_size(names, shape, itemsize, nbytes)), layout)


def vendor_names(layout: Layout, itemsize: float) -> tuple[str, ...]:
    """For each vendor's format that has the same offsets and size, its shortest spelling."""
    pattern = pattern_of(layout._form)
    assert pattern is not None
    blocked = _padded_blocks(layout, itemsize, layout.span)
    rknn = (f"rknn:NC1HWC2,c2={block}{pads}" for block, pads in blocked)
    names = [*vendor_formats(), *rknn, *_xla(pattern)]
    spellings: dict[str, str] = {}
    for other in of_size(names, layout.shape, itemsize, layout.span * itemsize):
        if other._name and layout.same_mapping(other):
            spellings.setdefault(other._name.partition(",")[0], other._name)
    return tuple(spellings.values())


def _pattern(finalist: Finalist, shape: Shape, itemsize: float, may_pad: bool) -> Pattern:
    family, outer = finalist.family, finalist.outer
    tile = family.tiles[finalist.tile]
    outer_digits = [family.digits[number] for number in family.outers.orders[outer]]
    plain = Pattern.plain(range(len(shape)))
    pads, gaps = list(plain.pads), list(plain.gaps)

    run = math.prod(digit.extent for digit in tile)
    inner: SearchDigit | None = None
    for digit, stride in zip(outer_digits, map(int, family.outers.strides[outer])):
        if stride > run:
            alignment = _alignment(run * itemsize, stride * itemsize)
            step = run // inner.extent if inner else 0
            # Bytes suit a pitch of single items, and an extent one of whole blocks or rows.
            can_pad = may_pad or stride * itemsize % 1  # a stride is in whole bytes
            if can_pad and inner and stride % step == 0 and (step > 1 or not alignment):
                pads[inner.axis] = stride // step * inner.weight
            elif alignment:
                gaps[digit.axis] = Gap("align", alignment)
            else:
                gaps[digit.axis] = Gap("stride", int(stride * itemsize))
        run, inner = stride * digit.extent, digit
    return Pattern(_pieces([*tile, *outer_digits][::-1], len(shape)), tuple(pads), tuple(gaps))


def _pieces(digits: list[SearchDigit], ndim: int) -> tuple[TagEntry, ...]:
    def level(digit: SearchDigit) -> int:
        return sum(d.block and d.axis == digit.axis and d.weight >= digit.weight for d in digits)

    entries = [
        TagEntry(d.axis, level(d), d.extent) if d.block else TagEntry(d.axis) for d in digits
    ]
    for axis in range(ndim):
        if TagEntry(axis) not in entries:  # it never moves, so it follows its logical predecessor
            entries.insert(entries.index(TagEntry(axis - 1)) + 1 if axis else 0, TagEntry(axis))
    return tuple(entries)


def _alignment(nbytes: float, aligned: float) -> int | None:
    return next((unit for unit in _ALIGNMENTS if -(-nbytes // unit) * unit == aligned), None)


def _padded_blocks(layout: Layout, itemsize: float, span: int) -> Iterator[tuple[int, str]]:
    """Blocks and options that may make it nChw*c in `span` items, with room to spare as in RKNN."""
    if layout.ndim != 4 or min(layout.shape[2:]) < 2:
        return
    batch, channels, height, width = layout.shape
    block, row = layout.offset((0, 0, 0, 1)), layout.offset((0, 0, 1, 0))
    if not 1 < block < row:
        return
    image, used = span // batch, -(-channels // block)
    # With one block in use, the rest of the image may be spare blocks, or a part of its plane.
    for plane in [layout.offset((0, block, 0, 0))] if used > 1 else [height * row, image]:
        blocks = image // plane
        has_spare = block in _RKNN_BLOCKS and used < blocks <= used + _SPARE_BLOCKS
        options = f",pad=c:{blocks * block}" if has_spare else ""
        if plane % row:
            options += f",stride=c:{math.ceil(plane * itemsize)}"
        elif plane > height * row:
            options += f",pad=h:{plane // row}"
        yield block, options + (f",pad=w:{row // block}" if row > width * block else "")


def _xla(pattern: Pattern) -> Iterator[str]:
    """A tile over the two fastest axes, with or without one that pairs up its rows."""
    blocks = [entry for entry in pattern.entries if entry.level]
    if len({entry.axis for entry in blocks}) != 2:
        return
    rows, columns = blocks[0].axis, blocks[1].axis
    others = [
        p.axis for p in pattern.entries[::-1] if not p.level and p.axis not in (rows, columns)
    ]
    order = ",".join(map(str, [columns, rows, *others]))
    tile = f"({pattern.weight(TagEntry(rows))},{pattern.weight(TagEntry(columns))})"
    yield f"xla:{{{order}:T{tile}}}"
    yield f"xla:{{{order}:T{tile}({blocks[-1].block},1)}}"
