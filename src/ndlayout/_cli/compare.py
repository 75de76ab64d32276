"""`ndlayout compare`."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import click

from .. import _files
from .._compare import table
from .._compare.criteria import Criteria
from .._compare.inputs import decoded
from .._compare.layers import Comparer, model_of
from .._compare.measuring import Hinter, compared
from .._compare.names import paired
from .._compare.order import Listed
from .._compare.reports import Comparisons, Row
from .._files import raw, safetensors, sharded
from .._files.scaling import Scale
from .._files.selection import matches
from .._files.tensors import UNNAMED, Tensor
from .._layout import LayoutError
from .._platform import command_line
from .._text import printable
from .adjustments import Adjustments, adjustment_options
from .folders import Entry, entries_of, offering_stored, unwrapped
from .inputs import FILE, FILE_OR_FOLDER, Input, convention_option, input_options
from .layers import DumpReader
from .pairs import Pair, as_codes, opened_pair
from .plot import check_plot, write_plot
from .terminal import as_argument, explained, print_by_heading


@click.command(short_help="Say whether files or folders hold the same values, and where not.")
@click.argument("path", metavar="IN", type=FILE_OR_FOLDER)
@click.argument("reference", type=FILE_OR_FOLDER)
@input_options
@click.option("--guess", is_flag=True, help="Find each dump's layout, dtype and scale.")
@click.option("--rtol", type=float, metavar="1e-3", help="Tolerance relative to REFERENCE.")
@click.option("--atol", type=float, metavar="1e-5", help="Absolute tolerance.")
@click.option("--min-cosine", type=float, metavar="0.99", help="The least cosine that passes.")
@click.option("--min-sqnr", type=float, metavar="DB", help="The least SQNR that passes.")
@click.option("--allow-noise", is_flag=True, help="Fail only what quantisation cannot explain.")
@click.option("--ignore-unpaired", is_flag=True, help="A tensor without a partner does not fail.")
@adjustment_options
@click.option("--scales", type=FILE, help="A quantised .onnx model, or a .json of scales by name.")
@click.option("--channel-axis", type=int, metavar="N", help="Where the tensors have channels.")
@convention_option
@click.option("--stored", is_flag=True, help="Do not decode a checkpoint's quantised weights.")
@click.option("--sort", is_flag=True, help="List the tensors by their error, the worst first.")
@click.option("--plot", type=FILE, metavar="FILE.svg", help="Draw each tensor's error.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def compare(
    reference: Path,
    guess: bool,
    scales: Path | None,
    channel_axis: int | None,
    convention: str | None,
    stored: bool,
    sort: bool,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compares the logical values in IN with those in REFERENCE, whatever their layouts and dtypes.

    The exit status is 0 if they are equal, 1 if they are not, and 2 on an error. A raw IN has the
    shape and dtype of REFERENCE unless it is given others, and a raw REFERENCE is read just as IN
    is. Folders and files of many tensors are compared by name, with a row for each tensor. The last
    line names the first that fails, if their order is known.

    An element matches if |IN - REFERENCE| <= atol + rtol * |REFERENCE|, or if both are NaN. By
    default integers must be identical, and floats may differ by one rounding of the narrower dtype.
    With a scale, each quantised side is dequantised, and may differ from a float by one step.
    --allow-noise, --min-cosine and --min-sqnr replace these defaults. Weights are decoded.

    \b
    Examples:
      ndlayout compare dump.bin golden.npy --from nChw16c --shape 1,85,80,80 --from-dtype fp16
      ndlayout compare packed.safetensors model.safetensors --atol 1e-3 --json
      ndlayout compare npu.bin golden.npy --from nhwc --from-dtype i8 --scale 0.04 --zero-point -3
      ndlayout compare device/ golden/ --guess --scales int8.onnx --allow-noise --plot a.svg
    """
    criteria = Criteria(*map(options.pop, Criteria._fields))
    adjustments, source = Adjustments.take(options), Input(**options)
    criteria.check()
    _check(source, guess, bool(scales and adjustments.scale))
    model = model_of(scales)
    if plot:
        check_plot(plot)
    decodes = not (stored or adjustments.scale) and _decodes(source, reference, convention)
    weights = (convention or True) if decodes else False
    is_single = False
    with ExitStack() as stack:
        if source.path.is_dir() or reference.is_dir():
            a, b = _in_folders(source, reference, stack, weights)
        else:
            pair = _in_files(source, reference, stack, weights, guess)
            is_single = not pair.by_name or bool(adjustments.scale)
            if is_single:
                pair.single()
                if not (guess or criteria.is_statistical or scales or plot):
                    _compare_one(source, reference, pair, adjustments, criteria, as_json)
            a, b = _entries(pair.a, source.path), _entries(pair.b, reference)
            if is_single:  # they pair whatever they are called
                a = [a[0]._replace(aliases=(*a[0].aliases, b[0].name))]
        listed_a, listed_b = ([*map(_listed, side)] for side in (a, b))
        comparer = Comparer(listed_a, listed_b, criteria, model, channel_axis)
        report = DumpReader(comparer, source, adjustments, guess).compare(a, b)
    report = _with_unreadable(report, a, b)
    if is_single or source.only or source.skip:  # the other scales are for the other tensors
        report = replace(report, unused_scales=())

    rows = sorted(report.rows, key=_rank) if sort else report.rows
    if as_json:
        facts = report.to_dict()
        facts["tensors"] = {r.name: facts["tensors"][r.name] for r in rows if r.report is not None}
        click.echo(json.dumps(rows[0].to_dict() if is_single else facts, indent=2))
    else:
        click.echo(table.verdict(report))
        print_by_heading(list(map(table.cells, rows)))
        click.echo("\n".join(map(printable, table.details(report, lambda r: _guesser(r, a, b)))))
    if plot:
        write_plot(plot, rows, table.conclusion(report))
    is_incomplete = any(row.error for row in rows)
    status = 0 if report else 1
    click.get_current_context().exit(2 if is_incomplete else status)


def _in_folders(
    source: Input, reference: Path, stack: ExitStack, weights: bool | str
) -> tuple[list[Entry], list[Entry]]:
    a, b = (entries_of(path, stack, weights) for path in (source.path, reference))
    partners = paired(*({e.name: e.aliases for e in side} for side in (a, b)))
    chosen = set(source.chosen({entry.name: 0 for entry in (*a, *b)}, partners))
    return [e for e in a if e.name in chosen], [e for e in b if e.name in chosen]


def _in_files(
    source: Input, reference: Path, stack: ExitStack, weights: bool | str, guess: bool
) -> Pair:
    try:
        with offering_stored():
            return stack.enter_context(opened_pair(source, reference, weights, guess))
    except (ValueError, TypeError) as error:
        is_dump = source.format is raw and not (guess or source.held)
        if is_dump and isinstance(error, LayoutError):
            raise LayoutError(f"{error}. --from and --from-dtype describe it, or --guess") from None
        raise


def _listed(entry: Entry) -> Listed:
    is_safetensors = entry.path.name.lower().endswith(safetensors.EXTENSION)
    is_by_dtype = entry.key is not None and is_safetensors
    return Listed(entry.name, entry.aliases, entry.path, entry.dtype if is_by_dtype else "")


def _with_unreadable(report: Comparisons, a: Sequence[Entry], b: Sequence[Entry]) -> Comparisons:
    """A file that cannot be listed is an error, even if it has no partner."""
    rows, unpaired = list(report.rows), []
    for names, side in (report.only_in_a, a), (report.only_in_b, b):
        errors = {entry.name: entry.error for entry in side if entry.error}
        rows += [Row(n, None, error=explained(errors[n])) for n in names if n in errors]
        unpaired.append(tuple(name for name in names if name not in errors))
    return replace(report, rows=tuple(rows), only_in_a=unpaired[0], only_in_b=unpaired[1])


def _rank(row: Row) -> float:
    """The worst first: by the error beside the signal, so that large weights do not always lead."""
    if (report := row.report) is None or report.nonfinite or report.shapes[0] != report.shapes[1]:
        return -math.inf
    return math.inf if report.sqnr is None else report.sqnr


def _guesser(row: Row, a: Sequence[Entry], b: Sequence[Entry]) -> str:
    pair = [e for e in a if e.name == row.name] + [e for e in b if e.name == row.partner]
    choice = sorted({f"--only={entry.key}" for entry in pair if entry.key is not None})
    words = ["ndlayout", "guess", *(as_argument(entry.path) for entry in pair), *choice]
    return f"`{command_line(words)}`"


def _check(source: Input, guess: bool, has_two_scales: bool) -> None:
    if guess and (source.held or source.shape is not None):
        raise ValueError("--guess finds what --from and --shape would say; drop it or them")
    if has_two_scales:
        raise ValueError("--scales and --scale both give a scale; drop one")


def _compare_one(
    source: Input,
    reference: Path,
    pair: Pair,
    adjustments: Adjustments,
    criteria: Criteria,
    as_json: bool,
) -> NoReturn:
    a, b = (tensor.values() for tensor in pair.single())
    if isinstance(adjustments.scale, Scale):
        a = a if source.from_dtype else as_codes(source.format, a, adjustments.scale)
        b = as_codes(_files.format_of(reference), b, adjustments.scale)
    arranged = adjustments.arranged(decoded(a)) if adjustments.moves else a
    report = compared(arranged, b, criteria.rtol, criteria.atol, adjustments.scale)
    if not adjustments.moves:
        report = Hinter().hinted(report, a, b, scaled=bool(adjustments.scale))
    if as_json:
        click.echo(json.dumps(report.to_dict(), indent=2))
    else:
        words = ["ndlayout", "guess", *map(as_argument, (source.path, reference))]
        words += ["--offset", str(source.offset)] if source.offset else []
        words += [f"--only={name}" for name in {*pair.a, *pair.b} if name != UNNAMED]
        click.echo("\n".join(map(printable, report.lines(f"`{command_line(words)}`"))))
    click.get_current_context().exit(0 if report else 1)


def _entries(tensors: dict[str, Tensor], path: Path) -> list[Entry]:
    if list(tensors) == [UNNAMED] and not _files.may_hold_many(path):
        name = _files.without_extension(path.name) or path.name
        return [Entry(name, path, tensors[UNNAMED], ready=True)]
    return [
        Entry(name, path, tensor, unwrapped(name, path), name, ready=True, dtype=tensor.dtype.name)
        for name, tensor in tensors.items()
    ]


def _decodes(source: Input, reference: Path, convention: str | None) -> bool:
    """Unless the command is about a part of a weight, or about bytes."""
    if source.held or source.from_dtype or any(map(_is_dump, (source.path, reference))):
        return False
    if not source.only and not source.skip:
        return True
    parts, weights = set[str](), set[str]()
    for path in source.path, reference:
        if _files.format_of(path) in (safetensors, sharded):
            with (
                offering_stored(),
                _files.opened(path, True, weights=convention or True) as contents,
            ):
                weights |= {name for name, tensor in contents.tensors.items() if tensor.weight}
                with _files.opened(path, True) as stored:
                    parts |= stored.tensors.keys() - contents.tensors.keys()
    return not any(
        matches(parts, pattern) and not matches(weights, pattern)
        for pattern in (*source.only, *source.skip)
    )


def _is_dump(path: Path) -> bool:
    return _files.format_of(path) is raw and not path.is_dir()
