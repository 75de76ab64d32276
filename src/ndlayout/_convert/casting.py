"""Layouts, dtypes and scales: what a conversion does to tensors that are not encoded."""

from collections.abc import Callable
from dataclasses import replace

from .. import _dtypes
from .._dtypes import DType
from .._files.errors import quoted
from .._files.scaling import Scale, is_quantised
from .._files.tensors import Tensor
from .._layout import Layout, LayoutError
from .._layout.derived import copy_layout
from .._layout.errors import RankError


def scaled(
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
    if tensor.weight:
        raise ValueError(
            f"{quoted(name)} is {tensor.weight.scheme}, and has its own scales; pass decode=True "
            "instead, or stored=True for its bare codes"
        )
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


def converted(
    tensors: dict[str, Tensor],
    layout: str | None,
    dtype: DType | None,
    keeps_dtype: Callable[[str, Tensor], str],
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The new tensors, and why an option passed each one by. `keeps_dtype` gives such reasons."""
    many = len(tensors) != 1
    results, reasons = {}, {}
    for name, tensor in tensors.items():
        if tensor.opaque:
            if not many and (layout is not None or dtype is not None):
                raise tensor.opaque.unreadable()
            results[name], reasons[name] = tensor, "copied: unsupported dtype"
            continue
        if tensor.encoded:
            if not many and layout is not None:
                raise ValueError(
                    f"{quoted(name)} is quantised, so it has no layout; add decode=True"
                )
            results[name], reasons[name] = tensor, "copied: encoded"
            continue
        skipped, fitted = [], False
        new_dtype = tensor.dtype if dtype is None else dtype
        if dtype is not None and many and not _dtypes.is_floating(tensor.dtype):
            new_dtype = tensor.dtype
            skipped.append("dtype kept: not floating")
        elif dtype is not None and many and (reason := keeps_dtype(name, tensor)):
            new_dtype = tensor.dtype
            skipped.append(f"dtype kept: {reason}")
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
        ranks = sorted({t.layout.ndim for t in tensors.values() if not (t.opaque or t.encoded)})
        has_weights = any(tensor.encoded for tensor in tensors.values())
        fix = "; quantised weights get a layout only with --decode" if has_weights else ""
        raise LayoutError(f"--to {layout!r} fits none of the tensors, whose ranks are {ranks}{fix}")
    return results, reasons
