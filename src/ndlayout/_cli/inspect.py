"""`ndlayout inspect`."""

import dataclasses
import json
import math
from contextlib import ExitStack, suppress
from operator import methodcaller
from pathlib import Path
from typing import Any

import click
import numpy as np

from .. import _files
from .._files import gguf, raw, safetensors, sharded, text
from .._files.describe import Description, described
from .._files.opaque import Declared
from .._files.statistics import Statistics, statistics
from .._files.streaming import Progress
from .._files.tensors import UNNAMED, Contents, Tensor
from .._layout.errors import RankError
from .._layout.layout import layout_name
from .._text import counted, printable
from .folders import Entry, entries_of
from .inputs import FILE_OR_FOLDER, Input, convention_option, input_options
from .terminal import BAD_INPUT, explained, print_by_heading, print_table, progress_bar

_RAW = "bytes"  # the dtype that an undescribed dump is listed with
_MOST_ENTRIES, _MOST_CHARACTERS = 3, 60  # of a value in the metadata; --json has it whole


@click.command(short_help="List the tensors in files, with their layouts and values.")
@click.argument("path", metavar="IN", type=FILE_OR_FOLDER)
@click.argument("others", metavar="[IN]...", nargs=-1, type=FILE_OR_FOLDER)
@input_options
@convention_option
@click.option("--no-values", is_flag=True, help="Read only the headers.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(
    others: tuple[Path, ...], convention: str | None, no_values: bool, as_json: bool, **options: Any
) -> None:
    """Lists each tensor's name, shape, dtype and layout, and what its values are like.

    Padding is the share of the storage that holds no element; it is dirty where it is not zero.
    The minimum, maximum and mean are of the finite values. Each IN is a file or a folder.

    \b
    Examples:
      ndlayout inspect model.safetensors --only '*.weight'
      ndlayout inspect dump.bin --from nChw16c --shape 1x85x80x80 --from-dtype i8 --json
      ndlayout inspect device/ golden/
    """
    source = Input(**options)
    if others or source.path.is_dir():
        report = _of_many(source, [source.path, *others], no_values, convention)
    else:
        report = _of_one(source, no_values, convention)
    if as_json:
        click.echo(json.dumps(report, indent=2, default=methodcaller("tolist")))
    else:
        if source.format in (gguf, safetensors, sharded):
            _print_metadata(report.get("metadata", {}))
        _print(report["tensors"])
        _print_weights(report)
    if any("error" in summary for summary in report["tensors"]):
        click.get_current_context().exit(2)


def _of_one(source: Input, no_values: bool, convention: str | None) -> dict[str, Any]:
    with source.opened() as (contents, names):
        tensors = {name: contents.tensors[name] for name in names}
        summaries = [_summary(name, tensor) for name, tensor in tensors.items()]
        if not no_values:
            with progress_bar("Reading", _elements(summaries)) as advance:
                for summary, tensor in zip(summaries, tensors.values()):
                    summary |= _values(tensor, advance)
    report = {"file": str(source.path), "metadata": contents.metadata, "tensors": summaries}
    return report | _weights([source.path], set(names), convention)


def _weights(paths: list[Path], chosen: set[str], convention: str | None) -> dict[str, Any]:
    """Those that are stored as several tensors; or why the tensors make up none."""
    parts, summaries, errors = {}, [], []
    for path in filter(_files.may_hold_many, paths):
        try:
            with _files.opened(path, True, weights=convention or True) as contents:
                for name, tensor in contents.tensors.items():
                    names = list(tensor.weight.names.values()) if tensor.weight else []
                    if len(chosen.intersection(names)) > 1:
                        parts[name] = names
                        summaries.append(_summary(name, tensor))
        except BAD_INPUT as error:
            errors += [explained(error)] if getattr(error, "is_of_weights", False) else []
    report = {"weights": parts, "quantised": summaries, "undecodable": errors}
    return {key: entries for key, entries in report.items() if entries}


def _of_many(
    source: Input, paths: list[Path], no_values: bool, convention: str | None
) -> dict[str, Any]:
    with ExitStack() as stack:
        entries = [entry for path in paths for entry in _listed(path, stack)]
        chosen, summaries = set(source.chosen([entry.name for entry in entries])), []
        entries = [e for e in entries if e.name in chosen or (e.error and e.path in paths)]
        with progress_bar("Reading", len(entries)) as advance:
            for entry in entries:
                summary: dict[str, Any] = {"file": str(entry.path), "name": entry.name}
                try:
                    with ExitStack() as file_stack:
                        tensor = _tensor_of(entry, source.among_many(entry.path), file_stack)
                        summary |= _summary(entry.name, tensor)
                        summary |= {} if no_values else _values(tensor, lambda _: None)
                except BAD_INPUT as error:
                    summary = {
                        "file": str(entry.path),
                        "name": entry.name,
                        "error": explained(error),
                    }
                summaries.append(summary)
                advance(1)
    files = list(dict.fromkeys(entry.path for entry in entries if entry.key))
    return {"tensors": summaries} | _weights(
        files, {str(entry.key) for entry in entries}, convention
    )


def _listed(path: Path, stack: ExitStack) -> list[Entry]:
    try:
        return entries_of(path, stack)
    except BAD_INPUT as error:
        return [Entry(path.name, path, error=error)]


def _tensor_of(entry: Entry, source: Input, stack: ExitStack) -> Tensor:
    """A raw dump that nothing describes is listed by its size."""
    if entry.error:
        raise entry.error

    def alone(description: Description) -> Tensor:
        (only,) = stack.enter_context(
            _files.opened(entry.path, False, *description)
        ).tensors.values()
        return only

    if source.format is raw and source.from_dtype is None and source.shape is None:
        dump = alone(Description(dtype=np.dtype(np.uint8)))
        return dataclasses.replace(dump, opaque=Declared(entry.name, _RAW, dump.layout.shape, ""))
    tensor = entry.opened(stack)
    if not tensor and source.format in (raw, text):
        return alone(source.description)
    tensor = tensor or alone(Description())
    with suppress(RankError):
        contents = Contents({UNNAMED: tensor}, named=False)
        return described(contents, source.description, [UNNAMED]).tensors[UNNAMED]
    return tensor


def _values(tensor: Tensor, advance: Progress) -> dict[str, Any]:
    if tensor.opaque:
        return dict.fromkeys(dataclasses.asdict(Statistics()))
    return dataclasses.asdict(statistics(tensor, advance))


def _elements(summaries: list[dict[str, Any]]) -> int:
    return sum(math.prod(summary["shape"]) for summary in summaries)


def _print_metadata(metadata: dict[str, Any]) -> None:
    if rows := [
        (key, _brief(value)) for key, value in metadata.items() if key not in safetensors.FRAMEWORK
    ]:
        print_table(["metadata", "value"], rows)
        click.echo()


def _brief(value: Any) -> str:
    if isinstance(value, list) or np.ndim(value):
        rest = f", ... {len(value):,} in all" if len(value) > _MOST_ENTRIES else ""
        return f"[{', '.join(map(_brief, value[:_MOST_ENTRIES]))}{rest}]"
    whole = str(value)
    return whole if len(whole) <= _MOST_CHARACTERS else f"{whole[:_MOST_CHARACTERS]}..."


def _print(summaries: list[dict[str, Any]]) -> None:
    print_by_heading([*map(_cells, summaries)])
    for error in (summary["error"] for summary in summaries if "error" in summary):
        click.echo(printable(error))
    read = [summary for summary in summaries if "error" not in summary]
    unread = [summary.get("file") for summary in read if summary["dtype"] == _RAW]
    if dumps := [file for file in unread if file and _files.format_of(file) is raw]:
        click.echo(
            f"For the values of {counted(len(dumps), 'raw dump')}, add --from-dtype, and --shape "
            "and --from if you know them."
        )
    counts = {
        "tensor": len(read),
        "element": _elements([summary for summary in read if summary["dtype"] != _RAW]),
        "byte": sum(r["bytes"] for r in read),
    }
    click.echo(f"{', '.join(counted(count, noun) for noun, count in counts.items())}.")
    if any("bits_per_value" in summary for summary in read):
        _print_totals(read)


def _print_totals(summaries: list[dict[str, Any]]) -> None:
    """A model has hundreds of rows, so this says where its bytes are."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for summary in summaries:
        groups.setdefault(summary["dtype"], []).append(summary)
    rows = []
    for dtype, group in groups.items():
        values, nbytes = _elements(group), sum(summary["bytes"] for summary in group)
        bits = f"{8 * nbytes / values:.3g}" if values else "-"
        rows.append([dtype, f"{len(group):,}", f"{values:,}", f"{nbytes:,}", bits])
    click.echo()
    print_table(["dtype", "tensors", "elements", "bytes", "bits"], rows)


def _print_weights(report: dict[str, Any]) -> None:
    for error in report.get("undecodable", ()):
        click.echo(printable(f"Its quantised weights cannot be read: {error}."))
    if weights := report.get("weights"):
        click.echo()
        keys = {
            "weight": "name",
            "shape": "shape",
            "scheme": "dtype",
            "bytes": "bytes",
            "bits": "bits",
        }
        rows = map(_cells, report["quantised"])
        print_by_heading([{heading: row[key] for heading, key in keys.items()} for row in rows])
        parts = counted(sum(map(len, weights.values())), "tensor")
        whole = counted(len(weights), "quantised weight")
        click.echo(f"{parts} make up {whole}, whose values `convert --decode` gives.")


def _summary(name: str, tensor: Tensor) -> dict[str, Any]:
    layout = tensor.layout
    summary = {
        "name": name,
        "shape": layout.shape,
        "dtype": tensor.dtype.name,
        "layout": layout_name(layout),
        "format": layout.format,
        "bytes": tensor.nbytes,
        "padding": (layout.span - layout.size) / (layout.span or 1),
    }
    if weight := tensor.weight:
        summary |= {"dtype": weight.scheme, "layout": "encoded", "format": None}
        summary["bits_per_value"] = 8 * tensor.nbytes / layout.size
    if opaque := tensor.opaque:
        summary |= {
            "shape": opaque.shape,
            "dtype": opaque.dtype,
            "layout": "opaque",
            "format": None,
        }
    return summary


def _cells(summary: dict[str, Any]) -> dict[str, str]:
    cells = {key: str(summary.get(key, "")) for key in ("file", "name", "shape", "dtype", "layout")}
    if "error" in summary:
        return cells | {"layout": "unreadable"}
    if "bits_per_value" in summary:
        cells |= {"bytes": f"{summary['bytes']:,}", "bits": f"{summary['bits_per_value']:.3g}"}
    padding = f"{summary['padding']:.1%}" if summary["padding"] else ""
    if dirty := summary.get("dirty_padding"):
        padding += f", {dirty:,} dirty"
    cells["padding"] = padding
    if "nans" in summary:
        cells |= {key: _number(summary[key]) for key in ("min", "max", "mean")}
        cells["NaN"] = "-" if summary["nans"] is None else f"{summary['nans']:,}"
        cells["inf"] = f"{summary['infinities']:,}" if summary["infinities"] else ""
    return cells


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
