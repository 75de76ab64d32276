"""`ndlayout export`."""

import re
import runpy
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from .. import _export
from .._dtypes import DType
from .._files.scaling import Scale, is_quantised
from .._functions.creation import empty
from .._functions.quantization import dequantize, quantize
from .._text import printable
from .inputs import scale_options, take_scale
from .terminal import dtype_option, shape_option

_SETTINGS = (
    "size",
    "fit",
    "shortest_edge",
    "resample",
    "antialias",
    "rotate",
    "mirror",
    "order",
    "fill",
    "pixel_scale",
    "mean",
    "std",
    "config",
)


def _sides(_: object, __: object, text: str | None) -> Any:
    sides = shape_option(None, None, text)
    return sides[0] if sides and len(sides) == 1 else sides


def _frame_size(_: object, __: object, text: str | None) -> Any:
    if text and "x" in text.lower():  # which for video usually has the width first
        raise click.BadParameter(f"write {text!r} as HEIGHT,WIDTH, as in 1080,1920")
    return shape_option(None, None, text)


def _numbers(_: object, __: object, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(Fraction(word)) for word in text.split(","))
    except (ValueError, ZeroDivisionError):
        raise click.BadParameter(f"write {text!r} as 0.5, 1/255 or 0.485,0.456,0.406") from None


def _extents(_context: Any, _option: Any, texts: tuple[str, ...]) -> list[dict[int, str]] | None:
    extents: list[dict[int, str]] = []
    for text in texts:
        if not (match := re.fullmatch(r"(?:(\d\d?):)?(-?\d+)=(.+)", text)):
            raise click.BadParameter(f"write {text!r} as AXIS=NAME, or as INPUT:AXIS=NAME")
        position = int(match[1] or 0)
        extents += [{} for _ in range(len(extents), position + 1)]
        if extents[position].setdefault(int(match[2]), match[3]) != match[3]:
            raise click.BadParameter(f"axis {match[2]} has two names")
    return extents or None


@click.command(
    short_help="Compile a conversion, a function or preprocessing to an object file for C."
)
@click.argument("path", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--shape", callback=shape_option, metavar="1,3,8,8", help="The logical shape.")
@click.option("--from", "from_format", metavar="FORMAT", help="The source's format; by default C.")
@click.option("--from-dtype", callback=dtype_option, metavar="DTYPE", help="By default float32.")
@click.option("--function", metavar="FILE.py:NAME", help="Export this function. The file is run.")
@click.option(
    "--input",
    "inputs",
    nargs=3,
    multiple=True,
    metavar="FORMAT SHAPE DTYPE",
    help="One for each of the function's arguments.",
)
@click.option(
    "--frame", callback=_frame_size, metavar="H,W", help="Preprocess frames of this size."
)
@click.option(
    "--pixel", default="rgb", metavar="FORMAT", help="Theirs, as in nv12; by default rgb."
)
@click.option(
    "--matrix",
    default="bt601",
    metavar="NAME",
    help="bt601, the default, bt709, bt2020, smpte240m or fcc.",
)
@click.option(
    "--range", "span", metavar="NAME", help="limited or full; by default limited, but for yuvj."
)
@click.option(
    "--config", type=click.Path(exists=True), help="A model's config of timm or transformers."
)
@click.option("--size", callback=_sides, metavar="H,W", help="The tensor's.")
@click.option("--fit", metavar="NAME", help="stretch, the default, letterbox, corner or crop.")
@click.option("--shortest-edge", type=int, metavar="N", help="Resize to it, then crop to --size.")
@click.option(
    "--resample", metavar="NAME", help="bilinear, the default, bicubic, lanczos, area, nearest."
)
@click.option("--antialias/--no-antialias", default=None, help="Resample as Pillow does.")
@click.option("--rotate", type=int, metavar="DEGREES", help="Clockwise, in right angles.")
@click.option("--mirror", is_flag=True, default=None, help="Swap left and right.")
@click.option("--order", metavar="NAME", help="The tensor's channels; by default rgb.")
@click.option("--fill", callback=_numbers, metavar="N[,N...]", help="The pixel value of borders.")
@click.option(
    "--pixel-scale",
    callback=_numbers,
    metavar="N",
    help="Multiplies pixels; by default, white is 1.",
)
@click.option("--mean", callback=_numbers, metavar="N[,N...]", help="Is then subtracted.")
@click.option("--std", callback=_numbers, metavar="N[,N...]", help="Then divides.")
@scale_options
@click.option("--batch", is_flag=True, help="Take any number of items, or of a frame's regions.")
@click.option("--any-size", is_flag=True, help="Take the size of the frames at run time too.")
@click.option(
    "--extent",
    "extents",
    multiple=True,
    callback=_extents,
    metavar="[INPUT:]AXIS=NAME",
    help="Take that extent at run time, as in 2=height. Inputs count from 0.",
)
@click.option("--to", "layout", metavar="FORMAT", help="The result's format.")
@click.option("--dtype", callback=dtype_option, metavar="DTYPE", help="The result's dtype.")
@click.option("--name", help="The C function's name; by default OUT's.")
@click.option(
    "--target",
    metavar="TRIPLE",
    help="As in aarch64-linux-gnu or nvptx64-nvidia-cuda; by default this machine.",
)
@click.option("--cpu", help="An LLVM CPU name, as in cortex-a76, haswell or sm_87.")
def export(
    path: Path,
    shape: tuple[int, ...] | None,
    from_format: str | None,
    from_dtype: DType | None,
    function: str | None,
    inputs: tuple[tuple[str, str, str], ...],
    frame: tuple[int, ...] | None,
    pixel: str,
    matrix: str,
    span: str | None,
    **options: Any,
) -> None:
    """Writes OUT.o and OUT.h, which run without Python, LLVM or ndlayout. For a GPU, OUT.ptx.

    \b
    Examples:
      ndlayout export pack --shape 1,3,224,224 --from nhwc --from-dtype uint8 --to nchw --dtype f32
      ndlayout export act --function ops.py:swish --input nChw8c 1,64,56,56 float32 \\
          --target aarch64-linux-gnu --cpu cortex-a76
      ndlayout export pre --frame 1080,1920 --pixel nv12 --size 224 --antialias \\
          --scale 0.0187 --zero-point -14 --to rknn:NC1HWC2,c2=16 --dtype int8

    With --scale, a quantised source is dequantised, and any other result is quantised.
    """
    scale = take_scale(options)
    settings = {name: value for name in _SETTINGS if (value := options.pop(name)) is not None}
    if frame is None and (settings or (pixel, matrix, span) != ("rgb", "bt601", None)):
        raise click.UsageError("preprocessing needs the size of its frames; add --frame H,W")
    exported: Callable[..., Any] | None
    if frame is not None:
        if shape is not None or inputs or from_format or function:
            raise click.UsageError(
                "--frame describes the source; drop --shape, --from, --input and --function"
            )
        if options["extents"]:
            raise click.UsageError("--frame takes --any-size, and not --extent")
        examples: list[Any] = [_frame(frame, pixel, from_dtype, matrix, span)]
        exported = _preprocessor(settings, scale, options["dtype"])
    else:
        examples = _arrays(shape, from_format, from_dtype, function, inputs)
        exported = None if function is None else _function(function)
        exported = _scaled(exported, scale, options.pop("dtype")) if scale else exported
    files = _export.export(path, *examples, function=exported, **options)
    click.echo(printable(f"Wrote {files.object_file} and {files.header}."))


def _arrays(
    shape: tuple[int, ...] | None,
    from_format: str | None,
    from_dtype: DType | None,
    function: str | None,
    inputs: tuple[tuple[str, str, str], ...],
) -> list[Any]:
    if (shape is None) != bool(inputs) or (inputs and (from_format or from_dtype is not None)):
        raise click.UsageError(
            "describe the source with --shape or --frame, or else each one with --input"
        )
    if len(inputs) > 1 and function is None:
        raise click.UsageError("a conversion has one source; several --input need a --function")
    examples = [
        empty(
            shape_option(None, None, extents) or (),
            dtype=dtype_option(None, None, kind),
            layout=layout,
        )
        for layout, extents, kind in inputs
    ]
    if shape is not None:
        examples = [
            empty(shape, dtype="float32" if from_dtype is None else from_dtype, layout=from_format)
        ]
    return examples


def _frame(
    size: tuple[int, ...], pixel: str, dtype: DType | None, matrix: str, span: str | None
) -> Any:
    from ..image._fits import as_size
    from ..image._formats import colours_of
    from ..image._frames import Frame

    size, format = as_size(size, "--frame"), colours_of(pixel).format
    dtype = format.dtype if dtype is None else dtype
    planes = [empty(group.extents(size), dtype=dtype) for group in format.groups]
    return Frame(pixel, planes, size=size, matrix=matrix, range=span)


def _preprocessor(settings: dict[str, Any], scale: Scale | None, dtype: DType | None) -> Any:
    from ..image import Preprocessor

    if "pixel_scale" in settings:
        settings["scale"] = settings.pop("pixel_scale")
    if scale:
        if scale.block_size is not None or scale.axis not in (None, 1):
            raise click.UsageError("a frame's tensor has one scale, or with --axis 1 one a channel")
        settings |= {"quantize": (scale.scale, scale.zero_point), "dtype": dtype}
    if "config" in settings:
        return Preprocessor.from_config(settings.pop("config"), **settings)
    return Preprocessor(**settings)


def _scaled(function: Callable[..., Any] | None, scale: Scale, dtype: DType | None) -> Any:
    def scaled(*args: Any) -> Any:
        x = function(*args) if function else args[0]
        convert = dequantize if is_quantised(x.dtype) else quantize
        return convert(x, **scale._asdict(), dtype=dtype)

    return scaled


def _function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    if not file:
        raise click.BadParameter(f"write {reference!r} as FILE.py:NAME", param_hint="--function")
    sys.path.insert(0, str(Path(file).absolute().parent))  # as when Python runs the file
    function: Callable[..., Any] | None = runpy.run_path(file).get(name)
    if not callable(function):
        raise click.BadParameter(f"{file!r} defines no function {name!r}", param_hint="--function")
    return function
