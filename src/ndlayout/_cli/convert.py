"""`ndlayout convert`."""

from pathlib import Path
from typing import Any

import click

from .._convert import pipeline
from .._convert.options import Options
from .._convert.report import HEADINGS
from .._text import printable
from .inputs import (
    FILE,
    FILE_OR_FOLDER,
    Input,
    convention_option,
    input_options,
    scale_options,
    take_scale,
)
from .plot import check_plot, write_tradeoff
from .request import this_request
from .terminal import dtype_option, print_table, progress_bar, size_option


@click.command(short_help="Change the layout, dtype or quantisation of tensors.")
@click.argument("path", metavar="IN", type=FILE_OR_FOLDER)
@click.argument("destination", metavar="OUT", type=FILE_OR_FOLDER)
@input_options
@click.option("--extract", is_flag=True, help="Leave out the tensors that are not chosen.")
@click.option("--to", "layout", metavar="FORMAT", help="The format to convert to.")
@click.option("--dtype", callback=dtype_option, metavar="DTYPE", help="The dtype to cast to.")
@click.option("--encode", metavar="SCHEME", help="Quantise the weights, as in gguf:Q4_K_M.")
@click.option("--imatrix", type=FILE, help="Guide the rounding by llama.cpp's importance matrix.")
@click.option("--like", type=FILE, help="Give each tensor the type that it has in this GGUF.")
@click.option(
    "--size", callback=size_option, metavar="4GB", help="Choose the best types within this size."
)
@click.option("--plot", type=FILE, metavar="FILE.svg", help="With --size, draw error against size.")
@click.option("--decode", is_flag=True, help="Turn quantised weights into floats.")
@click.option("--merge-lora", type=FILE_OR_FOLDER, metavar="FOLDER", help="Fold in a PEFT adapter.")
@convention_option
@click.option("--stored", is_flag=True, help="Take a quantised weight's tensors one by one.")
@scale_options
@click.option("--lossy", is_flag=True, help="Go on even if values are destroyed.")
@click.option(
    "--shard-size", callback=size_option, metavar="5GB", help="Split a sharded OUT at this size."
)
def convert(plot: Path | None, **arguments: Any) -> None:
    """Converts the tensors in IN and writes them to OUT, which may be IN.

    Each is a model's folder, a .npy, .npz, .gguf, .safetensors or .safetensors.index.json file, or
    a raw dump (.bin or .raw; IN may have any name), and may be larger than memory. A folder's
    config, tokenizer and other files go along. OUT changes only when whole.

    Among many chosen tensors, --to applies to those whose rank fits and --dtype to the floating
    ones. The rest pass through, and so do quantised weights. NumPy's files cannot record a layout:
    with --to they hold the physical array, and without, the logical values.

    With --scale, a quantised tensor is dequantised, by default to float32, and a floating one is
    quantised to --dtype. Overflow, saturation, wrapping and wholesale flushing to 0 need --lossy.

    --encode rounds each linear layer to nearest, and --imatrix says which columns matter most.
    Weights that are quantised already are repacked without loss; quantising them again needs
    --lossy.

    \b
    Examples:
      ndlayout convert model.safetensors packed.safetensors --to OIhw16i16o --dtype bf16
      ndlayout convert model.safetensors model.safetensors --skip '*norm*' --dtype f16
      ndlayout convert dump.bin logical.npy --from nChw16c --shape 1,85,80,80 --from-dtype i8
      ndlayout convert weights.npy weights.bin --dtype int4 --scale scales.npy --axis 0
      ndlayout convert model-f16.gguf model-q4.gguf --encode gguf:Q4_K_M
      ndlayout convert model-f16.gguf model-4gb.gguf --size 4GB --imatrix imatrix.gguf
    """
    scale, source = take_scale(arguments), Input(*map(arguments.pop, Input._fields))
    arguments |= {"only": source.only, "skip": source.skip}
    options = Options(source.path, scale=scale, description=source.description, **arguments)
    if plot:
        if options.size is None:
            raise ValueError("--plot draws the choices of --size; add that")
        check_plot(plot)
    conversion = pipeline.run(options, this_request, progress_bar)
    if plot and conversion.tradeoff:
        write_tradeoff(plot, *conversion.tradeoff)
    if conversion.tensors:
        print_table(HEADINGS, conversion._rows())
    click.echo("\n".join(map(printable, conversion.remarks)))
