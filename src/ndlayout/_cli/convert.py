"""`ndlayout convert`."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from .. import _dtypes, _files
from .._dtypes import DType
from .._files import folder, gguf, npy, npz, raw, sharded
from .._files.encoding import Encoder
from .._files.errors import naming_file, quoted
from .._files.scaling import Scale, is_quantised
from .._files.streaming import Streamer
from .._files.tensors import Contents, Tensor
from .._files.transaction import Transaction, finish
from .._layout import Layout, LayoutError
from .._layout.derived import copy_layout
from .._layout.errors import RankError
from ..weights._schemes import parse
from . import weights
from .config import new_config
from .inputs import FILE, Input, input_options, scale_options, take_scale
from .request import this_request
from .terminal import (
    counted,
    dtype_option,
    layout_name,
    print_table,
    printable,
    progress_bar,
    size_option,
)


@click.command(short_help="Change the layout or dtype of the tensors in a file.")
@click.argument("path", metavar="IN", type=FILE)
@click.argument("destination", metavar="OUT", type=FILE)
@input_options
@click.option("--extract", is_flag=True, help="Leave out the tensors that are not chosen.")
@click.option("--to", "layout", metavar="FORMAT", help="The format to convert to.")
@click.option("--dtype", callback=dtype_option, metavar="DTYPE", help="The dtype to cast to.")
@click.option("--encode", metavar="SCHEME", help="Quantise the weights, as in gguf:Q4_K.")
@click.option("--decode", is_flag=True, help="Turn quantised weights into floats.")
@scale_options
@click.option("--lossy", is_flag=True, help="Go on even if values are destroyed.")
@click.option(
    "--shard-size", callback=size_option, metavar="5GB", help="Split a sharded OUT at this size."
)
def convert(
    destination: Path,
    extract: bool,
    layout: str | None,
    dtype: DType | None,
    encode: str | None,
    decode: bool,
    lossy: bool,
    shard_size: int | None,
    **given: Any,
) -> None:
    """Converts the tensors in IN and writes them to OUT, which may be IN.

    Each is a .npy, .npz, .gguf, .safetensors or .safetensors.index.json file, or a raw dump (.bin
    or .raw; IN may have any name), and may be larger than memory. OUT changes only when whole.

    Among many chosen tensors, --to applies to those whose rank fits and --dtype to the floating
    ones. The rest pass through. NumPy's files cannot record a layout: with --to they hold the
    physical array, and without, the logical values.

    With --scale, a quantised tensor is dequantised, by default to float32, and a floating one is
    quantised to --dtype. Overflow, saturation, wrapping and wholesale flushing to 0 need --lossy.

    --encode rounds each matrix to nearest, with no calibration. It leaves norms and what does not
    fit alone. Both it and --decode also write the config.json that loaders then need.

    \b
    Examples:
      ndlayout convert model.safetensors packed.safetensors --to OIhw16i16o --dtype bf16
      ndlayout convert model.safetensors model.safetensors --skip '*norm*' --dtype f16
      ndlayout convert dump.bin logical.npy --from nChw16c --shape 1,85,80,80 --from-dtype i8
      ndlayout convert weights.npy weights.bin --dtype int4 --scale scales.npy --axis 0
      ndlayout convert model-f16.gguf model-q4.gguf --encode gguf:Q4_K
    """
    kind, scale = _files.output_format(destination), take_scale(given)
    scheme, source = encode and _scheme(encode, kind, decode or scale or layout), Input(**given)
    with ExitStack() as stack:
        request = this_request(destination.parent)
        transaction = stack.enter_context(Transaction(destination.parent, request))
        if transaction.resumed:
            stack.close()
            click.echo(printable(f"Finished the interrupted writing of {destination}."))
            return
        finish(destination)
        _check_not_a_shard(destination)
        contents, names = stack.enter_context(source.opened(bool(scheme or decode)))
        transaction.depends_on(sharded.files_of(source.path))
        if kind is gguf and not extract:
            folder.check_fit_for_gguf(source.path, contents.metadata)
        before = contents.tensors
        if extract or kind in (npy, raw):
            before = {name: before[name] for name in names}
        if not lossy and folder.overlap(source.path, destination):
            _check_nothing_dropped(source, contents, len(before))
        chosen, reasons = {name: before[name] for name in names}, dict[str, str]()
        if scheme:
            with naming_file(destination):
                scratch = stack.enter_context(Streamer(destination.parent).scratch())
            chosen, reasons = weights.encoded(chosen, scheme, Encoder(scratch), bool(source.only))
        elif decode:
            if not any(tensor.encoded for tensor in chosen.values()):
                raise ValueError(
                    f"--decode: {str(source.path)!r} has no weights in a known scheme; drop it"
                )
            chosen = {name: replace(tensor, encoded=False) for name, tensor in chosen.items()}
        elif dtype is not None and not scale:
            weights.warn_of_scales(contents.tensors, chosen)
        if scale:
            chosen, dtype = _scaled(chosen, scale, dtype)
        converted, notes = _converted(chosen, layout, dtype, kind is gguf)
        notes |= {
            name: reason for name, reason in reasons.items() if reason or chosen[name].encoded
        }
        stored = _for_numpy if kind in (npy, npz) else Tensor.storable
        after = {name: stored(tensor) for name, tensor in (before | converted).items()}
        written = replace(contents, tensors=after)
        if kind is gguf and (scheme or decode or dtype is not None):
            written = weights.with_file_type(written)
        config = new_config(source.path, destination, before, after) if scheme or decode else None
        total = sum(p.layout.size for t in after.values() for p in t.parts().values() or [t])
        with progress_bar("Converting", total) as advance:
            _files.write(
                destination,
                written,
                shard_size=shard_size,
                progress=advance,
                lossy=lossy,
                transaction=transaction,
            )
        if config:
            with transaction.draft(config[0]) as file:
                file.write(config[1])

    rows = Counter((_label(before[n]), _label(after[n]), notes.get(n, "not chosen")) for n in after)
    print_table(
        ["tensors", "from", "to", "note"], ((str(n), *row) for row, n in rows.most_common())
    )
    changed = sum(n for (old, new, _), n in rows.items() if old != new)
    summary = f"{changed} converted, {len(after) - changed} passed through unchanged"
    if left_out := len(contents.tensors) - len(after):
        summary += f", {left_out} left out"
    if kind in (npy, raw):
        (tensor,) = after.values()
        summary = f"shape {tensor.layout.shape}, stored as {tensor.stored_shape}"
    size = counted(sum(tensor.nbytes for tensor in after.values()), "byte")
    click.echo(printable(f"Wrote {size} of tensors to {destination}: {summary}."))
    if config:
        note = f": {folder.CONFIG} there is another's, so use this as OUT's"
        click.echo(
            printable(f"Wrote {config[0]}{'' if config[0].name == folder.CONFIG else note}.")
        )


def _scheme(name: str, kind: object, other_options: object) -> str:
    scheme, _ = parse(name)
    if other_options:
        raise ValueError(
            "--encode chooses the layout and the scales; drop --decode, --to and --scale"
        )
    if kind in (npy, npz, raw) or (kind is gguf and not scheme.startswith("gguf:")):
        holders = ".gguf or .safetensors" if scheme.startswith("gguf:") else ".safetensors"
        raise ValueError(f"OUT cannot hold {scheme}; write {holders}")
    return scheme


def _scaled(
    tensors: dict[str, Tensor], scale: Scale, dtype: DType | None
) -> tuple[dict[str, Tensor], DType]:
    """The one tensor with its scaling, and the dtype that this gives."""
    if len(tensors) != 1:
        raise ValueError(
            f"a scale belongs to one tensor, but {len(tensors)} are chosen; use --only NAME"
        )
    ((name, tensor),) = tensors.items()
    if tensor.opaque:
        raise tensor.opaque.unreadable()
    if is_quantised(tensor.dtype):
        dtype = _dtypes.resolve("float32") if dtype is None else dtype
        if is_quantised(dtype) or not _dtypes.is_floating(dtype):
            raise TypeError(
                f"--scale dequantises {tensor.dtype}, so --dtype must be a float of 16 bits or "
                f"more, not {dtype}; to requantise, convert twice"
            )
    elif not _dtypes.is_floating(tensor.dtype):
        raise TypeError(
            f"--scale needs a floating or quantised input, not {tensor.dtype}; cast it first"
        )
    elif dtype is None or not is_quantised(dtype):
        raise TypeError(
            f"--scale quantises {tensor.dtype}, so it needs a quantised --dtype, such as int8, "
            f"int4 or e4m3{'' if dtype is None else f', not {dtype}'}"
        )
    scaling = scale.between(tensor.layout.shape, tensor.dtype, dtype)
    return {name: replace(tensor, scaling=scaling)}, dtype


def _converted(
    tensors: dict[str, Tensor], layout: str | None, dtype: DType | None, for_ggml: bool
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The new tensors, and why an option passed each one by."""
    many = len(tensors) != 1
    results, reasons = {}, {}
    for name, tensor in tensors.items():
        if tensor.opaque:
            if not many and (layout is not None or dtype is not None):
                raise tensor.opaque.unreadable()
            results[name], reasons[name] = tensor, "copied: unsupported dtype"
            continue
        if tensor.encoded:
            results[name], reasons[name] = tensor, "copied: encoded"
            continue
        skipped, fitted = [], False
        new_dtype = tensor.dtype if dtype is None else dtype
        if dtype is not None and many and not _dtypes.is_floating(tensor.dtype):
            new_dtype = tensor.dtype
            skipped.append("dtype kept: not floating")
        elif dtype is not None and many and for_ggml and tensor.layout.ndim < 2:
            new_dtype = tensor.dtype
            skipped.append("dtype kept: llama.cpp needs vectors as they are")
        target = copy_layout(tensor.layout, _dtypes.size_of(new_dtype))
        if layout is not None:
            try:
                target, fitted = Layout(layout, target.shape, new_dtype), True
            except LayoutError as error:
                if not many:
                    raise
                if not isinstance(error, RankError):
                    raise LayoutError(f"tensor {quoted(name)}: {error}") from None
                skipped.insert(0, f"layout kept: rank {target.ndim} does not fit")
        results[name] = replace(tensor, layout=target, dtype=new_dtype, physical=fitted)
        reasons[name] = "; ".join(skipped)
    if layout is not None and tensors and not any(t.physical for t in results.values()):
        ranks = sorted({tensor.layout.ndim for tensor in tensors.values() if not tensor.opaque})
        raise LayoutError(f"--to {layout!r} fits none of the tensors, whose ranks are {ranks}")
    return results, reasons


def _check_not_a_shard(destination: Path) -> None:
    if destination.exists() and (index := folder.index_of(destination)):
        raise ValueError(
            f"{str(destination)!r} is a shard of {str(index)!r}, which would no longer describe "
            "it; convert the index, with --only for some tensors, or name another OUT"
        )


def _check_nothing_dropped(source: Input, contents: Contents, kept: int) -> None:
    """For a conversion in place."""
    dropped = ""
    if kept < len(contents.tensors):
        dropped = counted(len(contents.tensors) - kept, "tensor")
    elif source.offset is not None:
        (tensor,) = contents.tensors.values()
        if (rest := source.path.stat().st_size - tensor.nbytes) > 0:
            dropped = counted(rest, "byte")
    if dropped:
        raise ValueError(
            f"OUT is IN, which would lose {dropped}; name a new OUT, or accept that with --lossy"
        )


def _for_numpy(tensor: Tensor) -> Tensor:
    layout = tensor.layout if tensor.physical else Layout("C", tensor.layout.shape)
    return replace(tensor, layout=layout, bytewise=True)


def _label(tensor: Tensor) -> str:
    if tensor.opaque:
        return tensor.opaque.dtype
    if tensor.weight:
        return tensor.weight.scheme
    return f"{tensor.dtype} {layout_name(tensor.layout)}"
