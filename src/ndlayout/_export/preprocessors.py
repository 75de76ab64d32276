"""A Preprocessor for export: the planes, the region and perhaps the frame's size come late."""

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
from ..image._fits import Geometry, boxes_of, check_boxes, checked_inverse, matrices_of
from ..image._formats import Group, Size
from ..image._frames import take_frame
from ..image._pixels import Strided, grids_of
from ..image._programs import layout_of, writable
from ..image._records import EMPTY, OUTLYING, SINGULAR, USUAL_SIDE, Late, side_by_side
from ..image._to_tensor import check_settings, sampled_at_run_time
from .functions import homes_of
from .header import describe_type
from .interface import Interface, Parameter

_LEAST_WIDTH = 16  # every plane's rows then hold the widest word that a kernel reads
# In the region that stands for NULL. It is not -2**31, which is what x86 casts a NaN to.
_TO_THE_EDGE = -(2**31) + 1

_SIZE = Refusal(ValueError, "the frame is empty, too narrow or too large")
_PITCH = Refusal(ValueError, "a pitch is shorter than a row, or above 2**31")
_SHORT = Refusal(ValueError, "a plane is too short for its rows and pitch")
_ERRORS = [
    ("BAD_PITCH", _PITCH),
    ("SHORT_PLANE", _SHORT),
    ("OUTLYING_REGION", OUTLYING),
    ("EMPTY_REGION", EMPTY),
    ("SINGULAR_MATRIX", SINGULAR),
    ("BAD_SIZE", _SIZE),
]
_NUMBER = array_type(NO_AXES, np.dtype(np.int64))
_MATRIX = array_type(Layout("C", (1, 6)), np.dtype(np.float64))


def interface_of(
    step: Preprocessor,
    example: Any,
    layout: Any,
    dtype: DTypeLike | None,
    is_open: bool,
    any_size: bool,
) -> Interface:
    if step._is_arranged:
        raise TypeError(
            f"export: {step!r} sizes or cuts each picture by a rule of its model's, which has no "
            "exported form; export a Preprocessor that has a size instead"
        )
    options: dict[str, Any] = step.settings | {
        k: v for k, v in (("layout", layout), ("dtype", dtype)) if v is not None
    }
    settings, planes = check_settings(options), take_frame(example, options.get("pixel", "rgb"))[1]
    if planes.count != 1:
        raise ValueError(f"export: the example has {planes.count} frames; pass one")
    groups, size, itemsize = planes.colours.format.groups, planes.size, planes.dtype.itemsize
    if any_size:
        if not settings.geometry.size:
            raise ValueError("export: frames of any size need a Preprocessor with a size")
        size = (max(*size, USUAL_SIDE),) * 2
    region, box = _region_parameter(options, size, settings.geometry, is_open, any_size)
    tensor_size = settings.geometry.size or tuple(
        int(side.resized) for side in settings.geometry.sides(box)
    )
    settings = settings._replace(geometry=settings.geometry._replace(size=tensor_size))  # type: ignore[arg-type]

    pixel, matrix, span = planes.colours
    kind = f", of {pixel}"
    if planes.colours.format.is_yuv:
        kind += f" in {matrix} with {span} range"
    parameters, buffers = [], []
    for number, group in enumerate(groups):
        (rows, items), name = group.extents(size), group.items if groups[1:] else "pixels"
        rows_of = "rows" if any_size else f"{rows} rows of {items * itemsize} bytes"
        buffers.append(Strided(number, (1, rows, items, 1), (0, 0, itemsize, 0), 0, 0))
        parameters += [
            Parameter(name, flat_type(1, planes.dtype), rows_of + kind),
            Parameter(f"{name}_pitch", None, "the bytes from one row to the next"),
            Parameter(f"{name}_bytes", None, f"the bytes that may be read from {name} on"),
        ]
    grids = grids_of(pixel, buffers)
    if any(
        a.offsets != b.offsets or (a.step != b.step and planes.size[1] > 2)
        for a, b in zip(grids, planes.grids)
    ):
        raise ValueError(
            f"export: the example is a view that skips or reorders the items of {pixel}, but the "
            "function would read whole rows; pass the frame as it lies, with its own pixel="
        )
    planes = planes._replace(grids=grids, size=size)
    memories = [argument(3 * n, ANY_MEMORY) for n in range(len(groups))]
    late = Late([argument(n, _NUMBER) for n in range(len(parameters)) if n % 3])
    if any_size:
        late = late._replace(size=[argument(len(parameters) + n, _NUMBER) for n in range(2)])
        parameters += [
            Parameter("height", None, f"the frame's, from 1 to {size[0]}"),
            Parameter("width", None, f"the frame's, from {_LEAST_WIDTH} to {size[1]}"),
        ]
    assert region.type
    where = argument(len(parameters), region.type).cast(np.dtype(np.float64))
    is_placed = any_size and region.name == "region"
    if is_placed:
        where = recipe(_to_the_edge)(where, *late.size)
    faults = recipe(_faults)(*late.pitches, *late.size, groups=groups, itemsize=itemsize, size=size)
    for fault, refusal in zip(faults, (_PITCH, _SHORT, _SIZE)):
        where = unless(fault, refusal, where)

    pixels: Value = sampled_at_run_time(where, memories, late, planes, settings)
    chosen = layout_of(pixels.shape, pixels.dtype, options.get("layout"), None)
    if is_open and chosen._form.axes[0].blocked:
        raise ValueError(f"export: the batch cannot be left open, for {chosen!r} has it in blocks")
    values, types = [writable(pixels, chosen)], [tensor := array_type(chosen, pixels.dtype)]
    note = f"{describe_type(tensor)}; its channels are {settings.output.order}"
    results = [Parameter("out", tensor, note, "out0", tensor.nbytes if is_open else 0)]
    if is_placed:
        values.append(recipe(_placement)(where, geometry=settings.geometry))
        types.append(_MATRIX)
        note = "2 rows of 3, which take the frame's (x, y, 1) to the tensor's (x, y)"
        item_bytes = _MATRIX.nbytes if is_open else 0
        results.append(Parameter("placement", _MATRIX, note, "out1", item_bytes))
    program = build(values, tuple(types))
    homes = list(homes_of(program, (), range(len(parameters) + 1)))
    constants = [("FRAME_HEIGHT", size[0]), ("FRAME_WIDTH", size[1])]
    if any_size:
        constants = [("LONGEST_SIDE", size[0]), ("LEAST_WIDTH", _LEAST_WIDTH)]
    constants += [("HEIGHT", tensor_size[0]), ("WIDTH", tensor_size[1])]
    return Interface(program, [*results, *parameters, region], homes, is_open, _ERRORS, constants)


def _region_parameter(
    options: dict[str, Any], size: Size, geometry: Geometry, is_open: bool, any_size: bool
) -> tuple[Parameter, list[Any]]:
    """The parameter for the region or the matrix, and the box that is meant without it."""
    box: Any = np.array([0, 0, size[1], size[0]])
    if options.get("affine") is not None:
        checked_inverse(usual := matrices_of(options["affine"], geometry, options.get("roi")))
        name, note = "matrix", "2 rows of 3, as in cv2.warpAffine"
    else:
        check_boxes(box := boxes_of(box if options.get("roi") is None else options["roi"]), size)
        name, note, usual = "region", "x1, y1, x2, y2", box.astype(np.int32)
    if usual.ndim > 1:
        raise ValueError(f"export: pass one {name} and batch=True; the others come at run time")
    default_text = ", ".join(f"{n:g}" for n in usual.tolist())
    if any_size and name == "region" and options.get("roi") is None:
        usual[2:], default_text = _TO_THE_EDGE, "the whole frame"
    note += f"; NULL for {default_text}"
    type = array_type(Layout("C", usual.shape), usual.dtype)
    item_bytes = type.nbytes if is_open else 0
    return Parameter(name, type, note, "", item_bytes, usual.tobytes()), box.tolist()


def _to_the_edge(region: Any, height: Any, width: Any) -> Any:
    edges = np.where(np.arange(4) == 2, width, height).astype(np.float64)
    return np.where((region == _TO_THE_EDGE) & (np.arange(4) > 1), edges, region)


def _placement(region: Any, geometry: Geometry) -> Any:
    entries = geometry.matrix([region[n, None, None] for n in range(4)])
    return side_by_side(entries, 1, _MATRIX.dtype)


def _faults(*numbers: Any, groups: tuple[Group, ...], itemsize: int, size: Size) -> tuple[Any, ...]:
    """Of the pitches, of the lengths, and of the size if that follows them. At most one is set."""
    wrong = short = outside = numbers[0] != numbers[0]
    if late := numbers[2 * len(groups) :]:
        (height, width), longest = late, size[0]
        outside = (height < 1) | (width < _LEAST_WIDTH) | (np.maximum(height, width) > longest)
        size = height, width
    for pitch, nbytes, group in zip(numbers[::2], numbers[1::2], groups):
        rows, items = group.extents(size)
        wrong = wrong | (pitch < items * itemsize) | (pitch > 2**31)
        short = short | (nbytes < pitch * (rows - 1) + items * itemsize)
    if not late:
        return wrong, short & ~wrong
    return wrong & ~outside, short & ~(wrong | outside), outside
