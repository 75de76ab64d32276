"""`ndlayout guess`."""

import json
from pathlib import Path

import click

from .._compare.inputs import decoded
from .._dtypes import DType, size_of
from .._files import raw, text
from .._files.describe import squeezed
from .._files.tensors import Tensor
from .._guess import guess_layout
from .._guess.results import Guess
from .._platform import command_line
from .._text import printable
from .adjustments import Adjustments
from .inputs import FILE_OR_FOLDER, Input
from .pairs import opened_pair, searched
from .terminal import as_argument, dtype_option, size_option


@click.command(short_help="Find the layout of a dump from a reference.")
@click.argument("dump", type=FILE_OR_FOLDER)
@click.argument("reference", type=FILE_OR_FOLDER)
@click.option(
    "--from-dtype", "--dtype", callback=dtype_option, metavar="DTYPE", help="Try only this dtype."
)
@click.option("--offset", callback=size_option, metavar="BYTES", help="Skip so much of DUMP.")
@click.option("--only", multiple=True, metavar="NAME", help="Choose one of many tensors.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def guess(
    dump: Path,
    reference: Path,
    from_dtype: DType | None,
    offset: int | None,
    only: tuple[str, ...],
    as_json: bool,
) -> None:
    """Finds the layout and dtype in which DUMP holds the values of REFERENCE.

    It tries axis orders, blocks on one or two axes, padding and pitches. DUMP may be noisy, rounded
    or quantised, also by channel or to 4 bits, with anything in its padding. It may be big-endian,
    and have flipped axes or swapped channels. A score of 1 is perfect, and 0 is chance. The exit
    status is 0 if something fits, 1 if nothing does, and 2 on an error.

    \b
    Examples:
      ndlayout guess dump.bin golden.npy
      ndlayout guess dump.bin activations.npz --only conv3 --from-dtype i8 --json
    """
    if dump.is_dir() or reference.is_dir():
        raise click.UsageError("guess takes two files; for folders, use `ndlayout compare --guess`")
    source = Input(dump, None, None, from_dtype, offset, only, ())
    with opened_pair(source, reference, unexplained=True) as pair:
        tensor, golden = pair.single()
        buffer, dtype = searched(source, tensor)
        if golden.opaque:
            raise golden.opaque.unreadable()
        guesses = guess_layout(buffer, decoded(golden.values()), dtype=dtype, offset=offset or 0)

    command = None
    if guesses:
        words = ["ndlayout", "compare", *map(as_argument, (dump, reference))]
        words += _description(source, tensor, guesses[0])
        words += Adjustments.of(guesses[0], golden.dtype).words()
        command = command_line([*words, *(f"--only={name}" for name in only)])
    if as_json:
        click.echo(json.dumps(guesses.to_dict() | {"command": command}, indent=2))
    else:
        click.echo(guesses)
        if command:
            click.echo("If the device's arithmetic differs too, add --min-sqnr 30 to this command.")
            click.echo(printable(f"To check every element: {command}"))
    click.get_current_context().exit(0 if guesses else 1)


def _description(source: Input, tensor: Tensor, best: Guess) -> list[str]:
    """The options that make `compare` read the dump so."""
    layout, dump = best.layout, tensor.layout
    words = ["--from", best.format, "--shape", ",".join(map(str, layout.shape))]
    dtype = ["--from-dtype", best.dtype.name]
    if source.format is raw:
        return words + dtype + ([] if best.offset is None else ["--offset", str(best.offset)])
    dtype = [] if best.dtype == tensor.dtype and source.from_dtype is None else dtype
    if not dtype and dump.shape == layout.shape and dump.order != "F" and dump.same_mapping(layout):
        return []
    fits = squeezed(dump.shape) in ((layout.span,), squeezed(layout.physical_shape))
    is_plain = dump.order is not None and size_of(tensor.dtype) == size_of(best.dtype)
    if best.offset is None and (source.format is text or (is_plain and fits)):
        return words + dtype
    # --from would refuse a tensor that has another shape or layout of its own.
    return ["--guess", *dtype, *(["--offset", str(source.offset)] if source.offset else [])]
