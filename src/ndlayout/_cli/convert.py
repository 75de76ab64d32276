"""`ndlayout convert`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import click

from .. import _dtypes, _files
from .._array.array import Array
from .._array.physical import from_physical
from .._dtypes import DType
from .._files.tensors import Tensor
from .._layout import Layout, LayoutError
from .._layout.derived import copy_layout
from .._layout.errors import RankError
from .._layout.layout import familiar_name
from .terminal import dtype_option, print_table, printable, shape_option

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(short_help="Change the layout or dtype of the tensors in a file.")
@click.argument("source", metavar="IN", type=_FILE)
@click.argument("destination", metavar="OUT", type=_FILE)
@click.option("--from", "held", metavar="FORMAT", help="IN holds a physical array in this format.")
@click.option("--shape", callback=shape_option, metavar="1,3,8,8", help="Its logical shape.")
@click.option("--from-dtype", callback=dtype_option, metavar="DTYPE", help="What its bytes hold.")
@click.option("--to", "layout", metavar="FORMAT", help="The format to convert to.")
@click.option("--dtype", callback=dtype_option, metavar="DTYPE", help="The dtype to cast to.")
def convert(
    source: Path,
    destination: Path,
    held: str | None,
    shape: tuple[int, ...] | None,
    from_dtype: DType | None,
    layout: str | None,
    dtype: DType | None,
) -> None:
    """Converts the tensors in IN and writes them to OUT. Each is a .npy or .safetensors file.

    Among many tensors, --to applies to those whose rank fits and --dtype to the floating ones. A
    .safetensors file records its layouts. A .npy file cannot: with --to it holds the physical
    array, and without, the logical values.

    \b
    Examples:
      ndlayout convert model.safetensors packed.safetensors --to OIhw16i16o --dtype bfloat16
      ndlayout convert dump.npy logical.npy --from nChw16c --shape 1,85,80,80
    """
    to_npy = _files.format_of(destination) is _files.npy
    with _files.opened(source, True, held, shape, from_dtype) as contents:
        before = contents.tensors
        after, changes = _converted(before, layout, dtype)
        written = after
        if to_npy and layout is not None:
            written = {name: _physical(tensor) for name, tensor in after.items()}
        elif to_npy:
            written = after = {
                n: t.to(Layout("C", t.layout.shape), t.dtype) for n, t in after.items()
            }
        _files.write(destination, replace(contents, tensors=written))

    rows = Counter((_label(before[name]), _label(after[name]), changes[name]) for name in before)
    print_table(
        ["tensors", "from", "to", "note"], ((str(n), *row) for row, n in rows.most_common())
    )
    changed = sum(_label(before[name]) != _label(after[name]) for name in before)
    summary = f"{changed} converted, {len(before) - changed} passed through unchanged"
    if written is not after:
        (name,) = after
        summary = f"shape {after[name].layout.shape}, stored as {after[name].stored_shape}"
    click.echo(printable(f"Wrote {destination} ({destination.stat().st_size:,} bytes): {summary}."))


def _converted(
    tensors: dict[str, Tensor], layout: str | None, dtype: DType | None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The new tensors, and why an option passed each one by."""
    many = len(tensors) != 1
    results, reasons, fitted = {}, {}, False
    for name, tensor in tensors.items():
        skipped = []
        new_dtype = tensor.dtype if dtype is None else dtype
        if dtype is not None and many and not _dtypes.is_floating(tensor.dtype):
            new_dtype = tensor.dtype
            skipped.append("dtype kept: not floating")
        target = copy_layout(tensor.layout, new_dtype.itemsize)
        if layout is not None:
            try:
                target, fitted = Layout(layout, target.shape, new_dtype), True
            except LayoutError as error:
                if not many:
                    raise
                if not isinstance(error, RankError):
                    raise LayoutError(f"tensor {name!r}: {error}") from None
                skipped.insert(0, f"layout kept: rank {target.ndim} does not fit")
        results[name], reasons[name] = tensor.to(target, new_dtype), "; ".join(skipped)
    if layout is not None and tensors and not fitted:
        ranks = sorted({tensor.layout.ndim for tensor in tensors.values()})
        raise LayoutError(f"--to {layout!r} fits none of the tensors, whose ranks are {ranks}")
    return results, reasons


def _physical(tensor: Tensor) -> Tensor:
    """The tensor's memory as an ordinary array."""
    stored = tensor.storable()
    plain = Layout("C", stored.stored_shape)

    def fetch() -> Array:
        return from_physical(stored.fetch().storage, plain, dtype=tensor.dtype)

    return Tensor(plain, tensor.dtype, fetch)


def _label(tensor: Tensor) -> str:
    plain = tensor.layout == Layout("C", tensor.layout.shape)
    return f"{tensor.dtype} {'C' if plain else familiar_name(tensor.layout)}"
