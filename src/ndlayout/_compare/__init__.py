"""`compare`: whether two arrays hold the same logical values, and where they do not."""

import os
from collections.abc import Mapping
from typing import Any, overload

from .._files.errors import naming_tensor
from .._files.opaque import Opaque
from .._files.scaling import Scale
from .criteria import Criteria
from .inputs import operand
from .layers import Comparer, model_of
from .measuring import Hinter, compared
from .order import Listed
from .reports import Comparison, Comparisons


@overload
def compare(
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    scales: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    allow_noise: bool = False,
    ignore_unpaired: bool = False,
    channel_axis: int | None = None,
) -> Comparisons: ...
@overload
def compare(
    a: Any,
    b: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    scale: Any = None,
    zero_point: Any = None,
    axis: int | None = None,
    block_size: int | tuple[int, ...] | None = None,
) -> Comparison: ...
def compare(
    a: Any,
    b: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    scale: Any = None,
    zero_point: Any = None,
    axis: int | None = None,
    block_size: int | tuple[int, ...] | None = None,
    scales: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    allow_noise: bool = False,
    ignore_unpaired: bool = False,
    channel_axis: int | None = None,
) -> Comparison | Comparisons:
    """Compares logical values, across layouts and dtypes. The report is true if they are equal.

    An element matches if `|a - b| <= atol + rtol * |b|`, or if both are NaN or the same infinity.
    By default integers must be identical, and floats get `np.allclose`'s tolerances or one rounding
    of the narrower dtype, whichever is more.

    With `scale`, each side that has a quantised dtype is dequantised. Beside a float it may differ
    by one step of each element's own scale. It and the next three are arguments of `dequantize`.

    Two dicts of arrays are compared by name, just as `ndlayout compare` compares two files. They
    take `scales` and the arguments after it, which are that command's options. `scales` is the path
    of a quantised ONNX model or of a JSON table, or the table itself.

    >>> import ndlayout as nl, numpy as np
    >>> golden = np.ones((1, 85, 4, 4), np.float32)
    >>> result = nl.asarray(golden).to("nChw16c", "float16")
    >>> compare(result, golden)
    Equal: all 1,360 elements are the same
    >>> result[:, 80:] = 0
    >>> compare(result, golden).where
    ('axis 1: only channels 80-84 of 85',)
    """
    for side in a, b:
        if isinstance(side, str | os.PathLike):
            path = os.fspath(side)
            raise TypeError(f"compare: it takes arrays or dicts of them; pass nl.load({path!r})")
    if isinstance(a, Mapping) != isinstance(b, Mapping):
        raise TypeError(
            f"compare: cannot compare a {type(a).__name__} with a {type(b).__name__}; "
            "pass two arrays, or two dicts of them"
        )
    one_scale = Scale.checked(scale, zero_point, axis, block_size)
    criteria = Criteria(rtol, atol, min_cosine, min_sqnr, allow_noise, ignore_unpaired)
    if not isinstance(a, Mapping):
        if criteria != Criteria(rtol, atol) or scales is not None or channel_axis is not None:
            raise TypeError(
                'compare: scales= and the arguments after it are for dicts; pass {"name": array}'
            )
        a, b = operand(a), operand(b)
        return Hinter().hinted(compared(a, b, rtol, atol, one_scale), a, b, bool(one_scale))
    if one_scale:
        raise TypeError("compare: a scale belongs to one tensor, not to a dict; pass scales=")
    criteria.check()
    a, b = _by_name(a), _by_name(b)
    comparer = Comparer(_listed(a), _listed(b), criteria, model_of(scales), channel_axis)
    for row in comparer.rows:
        with naming_tensor(row.name):
            pair = a[row.name], b[row.partner]
            x, y = (side if isinstance(side, Opaque) else operand(side) for side in pair)
            comparer.compare(row, x, y)
    return comparer.report()


def _by_name(tensors: Mapping[Any, Any]) -> Mapping[str, Any]:
    """A mapping may load each tensor when it is asked for, so one with names is left as it is."""
    if all(isinstance(name, str) for name in tensors):
        return tensors
    if len(named := {str(name): tensor for name, tensor in tensors.items()}) < len(tensors):
        raise ValueError("compare: two keys of one dict are written alike; use strings")
    return named


def _listed(tensors: Mapping[str, Any]) -> list[Listed]:
    """A dict may have the order of the .safetensors file that it came from."""
    at_hand = tensors if isinstance(tensors, dict) else {}
    return [Listed(name, dtype=str(getattr(at_hand.get(name), "dtype", ""))) for name in tensors]
