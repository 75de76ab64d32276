"""From a pixel's components to a tensor's channels. Those of 8 bits are rounded as OpenCV's are."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from .._dtypes import DType, DTypeLike, NDArray, is_floating
from .._expr import Op
from .._graph.elementwise import add_all, call, constant
from .._graph.values import Value, apply, table
from ._formats import BYTE, MATRICES, Colours, Format

_BACKGROUNDS = {"white": 1, "black": 0}

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_BITS = 20
# OpenCV's, in units of 2**-20 and of 2**-15. The first come from factors of three decimals.
_OPENCV = 1220542, {"r": (0, 1673527), "g": (-409993, -852492), "b": (2116026, 0)}
_LUMA = {"r": 9798, "g": 19235, "b": 3735}


class Backdrop(NamedTuple):
    """What transparent pixels are laid over."""

    colour: str
    truncates: bool  # as transformers' torchvision back end does, where Pillow rounds


def check_order(colours: Colours, order: str) -> None:
    if order[-1] == "a" and "a" not in colours.format.components:
        raise ValueError(
            f"order={order!r} needs an alpha channel, which pixel={colours.pixel!r} lacks"
        )


def check_background(background: object, order: str) -> None:
    if not isinstance(background, str) or background not in _BACKGROUNDS:
        raise ValueError(f"background must be 'white', 'black' or None, not {background!r}")
    if order in ("rgba", "bgra"):
        raise ValueError(f"background= leaves no alpha for order={order!r}; pass background=None")


def per_channel(values: NDArray | Sequence[float], dtype: DTypeLike) -> Value:
    array = np.array(values, dtype)
    return table(array.reshape(-1, 1, 1) if np.ptp(array) else array[0, ...])


def channels(
    components: Sequence[Value],
    colours: Colours,
    order: str,
    background: Backdrop | None,
    real: DType,
) -> list[Value]:
    """Each on its own. A gray frame has one, whatever the order."""
    format = colours.format
    named = dict(zip(format.components, components))
    backdrop = background if "a" in named else None
    if format.components == "y":
        return [named["y"]]
    if format.is_yuv and order == "gray" and not backdrop:
        return [_in_bytes(named["y"], format, colours.range, real)]
    if format.is_yuv:
        named |= {name: from_yuv(components, colours, name, real) for name in "rgb"}
        named |= {"a": _in_bytes(named["a"], format, "full", real)} if "a" in named else {}
    if backdrop:
        if not (depth := format.depth(components[0].dtype)):
            raise TypeError(
                f"background={backdrop.colour!r} needs to know how large white is, which a frame "
                f"of {components[0].dtype} does not say; pass uint8 or uint16, or background=None"
            )
        named = {
            name: _over(named[name], named["a"], backdrop, depth.white, real) for name in "rgb"
        }
    return [_gray(named, real)] if order == "gray" else [named[name] for name in order]


def _over(colour: Value, alpha: Value, backdrop: Backdrop, white: int, real: DType) -> Value:
    """Bytes are rounded as by Pillow's `alpha_composite`, unless they are truncated."""
    if alpha.dtype == BYTE and backdrop.truncates:
        colour, alpha = (_with(np.multiply, v.cast(_FLOAT32), 1 / 255) for v in (colour, alpha))
        rest = _with(
            np.multiply, call(np.subtract, constant(alpha, 1), alpha), _BACKGROUNDS[backdrop.colour]
        )
        mixed = call(np.add, call(np.multiply, colour, alpha), rest)
        return _with(np.multiply, mixed, 255.999).cast(_INT32)
    background = _BACKGROUNDS[backdrop.colour] * white
    working = _INT32 if alpha.dtype == BYTE else real
    contrast = _with(np.subtract, colour.cast(working), background)
    product = call(np.multiply, contrast, alpha.cast(working))
    if alpha.dtype != BYTE:
        return _with(np.add, _with(np.divide, product, white), background)
    total = _with(np.add, product, 255 * background + 128)
    return _with(np.right_shift, call(np.add, _with(np.right_shift, total, 8), total), 8)


def _gray(named: Mapping[str, Value], real: DType) -> Value:
    names = [name for name in named if name in "rgb"]
    if is_floating(named["r"].dtype):
        red, blue = MATRICES["bt601"]
        shares = {"r": red, "g": 1 - red - blue, "b": blue}
        return add_all(*(_with(np.multiply, named[n].cast(real), shares[n]) for n in names))
    terms = (_with(np.multiply, named[name].cast(_INT32), _LUMA[name]) for name in names)
    return _with(np.right_shift, _with(np.add, add_all(*terms), 1 << 14), 15)


def _in_bytes(component: Value, format: Format, span: str, real: DType) -> Value:
    """Luma or alpha of YUV, on the scale of 8 bits. A limited range stays limited."""
    if component.dtype == BYTE:
        return component
    unit = _unit(format)
    factor = 1 / unit if span == "limited" else 255 / (256 * unit - 1)
    return _with(np.multiply, _deep(component, format, real), factor)


def from_yuv(components: Sequence[Value], colours: Colours, order: str, real: DType) -> Value:
    """From 0 to 255. Several channels lie along an axis, and share what they can."""
    format, whole = colours.format, components[0].dtype == BYTE
    y, *chroma = (c.cast(_INT32) if whole else _deep(c, format, real) for c in components[:3])
    per_y, per_uv = _factors(colours)

    def shared(value: Value) -> Value:
        return apply(Op.SHARED, value.dtype, value) if order[1:] else value

    if colours.range == "limited":
        y = _with(np.subtract, y, 16 * _unit(format))
        y = _with(np.maximum, y, 0) if per_y == _OPENCV[0] and colours.matrix == "bt601" else y
    y = _with(np.multiply, y, per_y)
    terms = [shared(_with(np.add, y, 1 << _BITS - 1) if whole else y)]
    for value, factors in zip(chroma, zip(*(per_uv[name] for name in order))):
        centred = shared(_with(np.subtract, value, 128 * _unit(format)))
        factor = per_channel(factors, y.dtype) if order[1:] else constant(y, factors[0])
        terms.append(call(np.multiply, centred, factor))
    total = _with(np.right_shift, add_all(*terms), _BITS) if whole else add_all(*terms)
    return _with(np.minimum, _with(np.maximum, total, 0), 255)


@cache
def _factors(colours: Colours) -> tuple[float, dict[str, tuple[float, float]]]:
    """Of Y, and for each colour of U and V. For 8 bits they are in fixed point."""
    unit, limited = _unit(colours.format), colours.range == "limited"
    deep = unit > 1
    if not deep and limited and colours.matrix == "bt601":
        return _OPENCV[0], dict(_OPENCV[1])
    spans = (219 * unit, 224 * unit) if limited else (256 * unit - 1,) * 2
    red, blue = MATRICES[colours.matrix]
    per_u, per_v, green = 2 * (1 - blue), 2 * (1 - red), 1 - red - blue
    ratios = {"r": (0, per_v), "g": (-per_u * blue / green, -per_v * red / green), "b": (per_u, 0)}

    def factor(ratio: float, span: int) -> float:
        return ratio * 255 / span if deep else round(ratio * 255 / span * 2**_BITS)

    return factor(1, spans[0]), {
        name: (factor(u, spans[1]), factor(v, spans[1])) for name, (u, v) in ratios.items()
    }


def _unit(format: Format) -> int:
    """The levels of YUV that stand for one level of 8 bits."""
    assert format.bits
    return 1 << format.bits - 8


def _deep(component: Value, format: Format, real: DType) -> Value:
    return _with(np.right_shift, component.cast(_INT32), format.shift).cast(real)


def _with(ufunc: np.ufunc, value: Value, number: float) -> Value:
    return call(ufunc, value, constant(value, number))
