"""`convert --encode` and `--decode`: which tensors change, and why the others do not."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from .. import _dtypes
from .._files import checkpoints, gguf
from .._files.encoding import Encoder
from .._files.errors import naming_tensor, quoted
from .._files.tensors import Contents, Tensor
from .._layout.errors import Shape
from ..weights._roles import check_shape
from ..weights._schemes import parse
from .terminal import progress_bar, warn

_NORMS = re.compile(r"norm|(^|[._])ln(_|\d|\.)")
# Loaders want these as floats. llama.cpp does take quantised token embeddings.
_NOT_LINEAR = re.compile(r"embed|lm_head|(^|\.)(wte|wpe|shared|gate|router)\.")
_NOT_FOR_GGML = re.compile(
    r"ffn_gate_inp|position_embd|token_types|conv1d|rel_b|time_mix_(first|lerp|w\d|decay)"
)


def encoded(
    tensors: dict[str, Tensor], scheme: str, encoder: Encoder, named_by_user: bool
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The new tensors, and why each that stays does so."""
    alone = len(tensors) == 1
    wanted = named_by_user or alone
    notes = {name: _why_not(name, tensor, scheme, wanted) for name, tensor in tensors.items()}
    misfits = {
        n: _misfit(t.layout.shape, scheme, wanted) for n, t in tensors.items() if not notes[n]
    }
    notes |= misfits
    if all(notes.values()) and not any(
        t.weight and t.weight.scheme == scheme for t in tensors.values()
    ):
        name = max(tensors, key=lambda name: tensors[name].layout.size, default="")
        raise ValueError(
            f"{scheme} fits no tensor; the largest, {quoted(name)}, is {notes.get(name)}"
        )
    total = sum(t.layout.size for n, t in tensors.items() if not notes[n])
    unfit = sum(
        t.layout.size for n, t in tensors.items() if misfits.get(n) and _has_unfit_rows(t, scheme)
    )
    if unfit > total:
        smaller = "gguf:Q4_0 or gguf:Q8_0" if scheme.startswith("gguf:") else "a smaller group="
        share = unfit / (unfit + total)
        warn(
            f"{share:.0%} of the weights stay, since their rows do not fit {scheme}. Try {smaller}"
        )
    results = dict(tensors)
    with progress_bar("Encoding", total) as advance:
        for name, tensor in tensors.items():
            if not notes[name]:
                with naming_tensor(name):
                    results[name] = encoder.encoded(tensor, scheme, lossy=True)
                advance(tensor.layout.size)
    return results, notes


def with_file_type(contents: Contents) -> Contents:
    """GGUF's metadata names the type of most weights."""
    kinds = Counter[str]()
    for tensor in contents.tensors.values():
        kinds[tensor.weight.scheme if tensor.weight else tensor.dtype.name] += tensor.layout.size
    main = max(kinds, key=lambda kind: (kind.startswith("gguf:"), kinds[kind]), default="")
    added = (
        {"general.file_type": np.uint32(gguf.FILE_TYPES[main])} if main in gguf.FILE_TYPES else {}
    )
    added |= {"general.quantization_version": np.uint32(2)} if main.startswith("gguf:") else {}
    return replace(contents, metadata=contents.metadata | added)


def warn_of_scales(tensors: dict[str, Tensor], cast: Collection[str]) -> None:
    """`cast` are those of `tensors` that --dtype is for."""
    found = checkpoints.siblings(tensors).items()
    scaled = [weight for weight, (_, names) in found if any(n in cast for n in names.values())]
    if scaled := scaled + [name for name in cast if tensors[name].weight]:
        others = f", and so do {len(scaled) - 1} more" if len(scaled) > 1 else ""
        warn(
            f"{quoted(scaled[0])} has a scale{others}, which --dtype does not apply. Add --decode "
            "to get the weights' values"
        )


def _why_not(name: str, tensor: Tensor, scheme: str, wanted: bool) -> str:
    """Why it is no weight to encode, whatever its extents."""
    shape, for_ggml = tensor.layout.shape, scheme.startswith("gguf:")
    if tensor.weight and tensor.weight.scheme == scheme:
        return "kept: already in that scheme"
    if tensor.opaque:
        return "kept: unsupported dtype"
    if not _dtypes.is_floating(tensor.dtype):
        return "kept: not floating"
    if len(shape) < 2 or (len(shape) > 2 and not for_ggml and not wanted):
        return "kept: not a matrix"
    if not wanted and _NORMS.search(name):
        return "kept: a norm"
    if not wanted and (
        (_NOT_FOR_GGML if for_ggml else _NOT_LINEAR).search(name) or name.endswith("bias")
    ):
        return "kept: loaders need it as floats"
    return ""


def _misfit(shape: Shape, scheme: str, wanted: bool) -> str:
    try:
        check_shape(scheme, shape)
    except ValueError as error:
        return f"kept: {error}"
    if not wanted and shape[-1] % (group := _loaders_group(scheme)):
        return f"kept: loaders need whole groups of {group}, but it has {shape[-1]} columns"
    return ""


def _has_unfit_rows(tensor: Tensor, scheme: str) -> bool:
    """Whether smaller blocks or groups might fit it."""
    codec, shape = parse(scheme)[1], tensor.layout.shape
    return bool(codec.matrix(shape)[1] % codec.units()[1] or shape[-1] % _loaders_group(scheme))


def _loaders_group(scheme: str) -> int:
    needs_whole = scheme.startswith(("awq", "compressed-tensors"))
    return getattr(parse(scheme)[1], "group", 1) if needs_whole else 1
