"""A Preprocessor for export: each plane's pointer, pitch and length, and the region, come late."""

from typing import Any

import numpy as np

from .._dtypes import DTypeLike
from .._graph.build import build
from .._graph.recipes import recipe
from .._graph.values import Value, argument, unless
from .._layout import Layout
from .._program.arrays import ANY_MEMORY, NO_AXES, array_type, flat_type
from .._program.program import Refusal
from ..image import Preprocessor
from ..image._fits import boxes_of, check_boxes, checked_inverse, matrices_of
from ..image._frames import take_frame
from ..image._pixels import Held, grids_of
from ..image._programs import layout_of, writable
from ..image._records import EMPTY, OUTLYING, SINGULAR
from ..image._to_tensor import check_settings, sampled_at_run_time
from .functions import homes_of
from .header import describe_type
from .interface import Interface, Parameter

_PITCH = Refusal(ValueError, "a pitch is shorter than a row, or above 2**31")
_SHORT = Refusal(ValueError, "a plane is too short for its rows and pitch")
_ERRORS = [
    ("BAD_PITCH", _PITCH),
    ("SHORT_PLANE", _SHORT),
    ("OUTLYING_REGION", OUTLYING),
    ("EMPTY_REGION", EMPTY),
    ("SINGULAR_MATRIX", SINGULAR),
]
_NUMBER = array_type(NO_AXES, np.dtype(np.int64))


def interface_of(
    step: Preprocessor, example: Any, layout: Any, dtype: DTypeLike | None, is_open: bool
) -> Interface:
    given: dict[str, Any] = step.settings | {
        k: v for k, v in (("layout", layout), ("dtype", dtype)) if v is not None
    }
    settings, planes = check_settings(given), take_frame(example, given.get("pixel", "rgb"))[1]
    if planes.count != 1:
        raise ValueError(f"export: the example has {planes.count} frames; pass one")
    groups, size, itemsize = planes.colours.format.groups, planes.size, planes.dtype.itemsize
    place, box = _place(given, size, settings.geometry, is_open)
    own_size = settings.geometry.size or tuple(
        int(side.resized) for side in settings.geometry.sides(box)
    )
    settings = settings._replace(geometry=settings.geometry._replace(size=own_size))  # type: ignore[arg-type]

    pixel, matrix, span = planes.colours
    kind = f", of {pixel}"
    if planes.colours.format.is_yuv:
        kind += f" in {matrix} with {span} range"
    parameters, held, least = [], [], []
    for number, group in enumerate(groups):
        (rows, items), name = group.extents(size), group.items if groups[1:] else "pixels"
        least.append((rows, items * itemsize))
        held.append(Held(number, (1, rows, items, 1), (0, 0, itemsize, 0), 0, 0))
        parameters += [
            Parameter(
                name, flat_type(1, planes.dtype), f"{rows} rows of {items * itemsize} bytes{kind}"
            ),
            Parameter(f"{name}_pitch", None, "the bytes from one row to the next"),
            Parameter(f"{name}_bytes", None, f"the bytes that may be read from {name} on"),
        ]
    grids = grids_of(pixel, held)
    if any(
        a.fields != b.fields or (a.step != b.step and size[1] > 2)
        for a, b in zip(grids, planes.grids)
    ):
        raise ValueError(
            f"export: the example is a view that skips or reorders the items of {pixel}, but the "
            "function would read whole rows; pass the frame as it lies, with its own pixel="
        )
    planes = planes._replace(grids=grids)
    memories = [argument(3 * n, ANY_MEMORY) for n in range(len(groups))]
    numbers = [argument(n, _NUMBER) for n in range(len(parameters)) if n % 3]
    assert place.type
    where = argument(len(parameters), place.type).cast(np.dtype(np.float64))
    for fault, refusal in zip(recipe(_faults)(*numbers, least=tuple(least)), (_PITCH, _SHORT)):
        where = unless(fault, refusal, where)

    pixels: Value = sampled_at_run_time(where, memories, numbers, planes, settings)
    own = layout_of(pixels.shape, pixels.dtype, given.get("layout"), None)
    program = build([writable(pixels, own)], tensor := array_type(own, pixels.dtype))
    if is_open and own._form.axes[0].blocked:
        raise ValueError(f"export: the batch cannot be left open, for {own!r} has it in blocks")
    note = f"{describe_type(tensor)}; its channels are {settings.output.order}"
    out = Parameter("out", tensor, note, label="out0", item_bytes=tensor.nbytes * is_open)
    homes = list(homes_of(program, (), range(len(parameters) + 1)))
    constants = [
        ("FRAME_HEIGHT", size[0]),
        ("FRAME_WIDTH", size[1]),
        ("HEIGHT", own_size[0]),
        ("WIDTH", own_size[1]),
    ]
    return Interface(program, [out, *parameters, place], homes, is_open, _ERRORS, constants)


def _place(
    given: dict[str, Any], size: tuple[int, int], geometry: Any, is_open: bool
) -> tuple[Parameter, list[Any]]:
    """The parameter for the region or the matrix, and the box that is meant without it."""
    box: Any = np.array([0, 0, size[1], size[0]])
    if given.get("affine") is not None:
        checked_inverse(usual := matrices_of(given["affine"], geometry, given.get("roi")))
        name, note = "matrix", "2 rows of 3, as in cv2.warpAffine"
    else:
        check_boxes(box := boxes_of(box if given.get("roi") is None else given["roi"]), size)
        name, note, usual = "region", "x1, y1, x2, y2", box.astype(np.int32)
    if usual.ndim > 1:
        raise ValueError(f"export: pass one {name} and batch=True; the others come at run time")
    note += f"; NULL for {', '.join(f'{n:g}' for n in usual.tolist())}"
    type = array_type(Layout("C", usual.shape), usual.dtype)
    return Parameter(name, type, note, "", type.nbytes * is_open, usual.tobytes()), box.tolist()


def _faults(*numbers: Any, least: tuple[tuple[int, int], ...]) -> tuple[Any, Any]:
    wrong = short = numbers[0] != numbers[0]
    for pitch, nbytes, (rows, row_bytes) in zip(numbers[::2], numbers[1::2], least):
        wrong = wrong | (pitch < row_bytes) | (pitch > 2**31)
        short = short | (nbytes < pitch * (rows - 1) + row_bytes)
    return wrong, short & ~wrong
