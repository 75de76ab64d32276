"""Reductions of 100 MB and more, which is twice an H100's L2 cache."""

from functools import partial

import torch

import ndlayout as nl

from .cases import case, channels_last, side_by_side

_IN_PYTORCH = {
    "sum": torch.sum,
    "mean": torch.mean,
    "var": lambda x, axis: torch.var(x, axis, correction=0),
    "max": torch.amax,
    "argmax": torch.argmax,
}


def _reduce(x, name, axis, layout):
    ours, theirs = getattr(nl, name), _IN_PYTORCH[name]
    return side_by_side(
        lambda x: ours(x, axis),
        lambda x: theirs(x, axis),
        channels_last(x) if layout == "nhwc" else x,
        exact=name in ("max", "argmax"),
    )


def _sum_blocked_channels(x):
    """Peers get the physical tensor and two axes."""
    n, c, h, w = x.shape
    physical = x.view(n, c // 16, h, w, 16)
    trial = side_by_side(nl.sum, lambda x: x.sum((1, 4)), physical)
    trial.ours = partial(nl.sum, nl.from_physical(physical, "nChw16c", (n, c, h, w)), 1)
    return trial


def _case(name, axis, shape, dtype="float32", layout=None):
    title = f"{name} of everything" if axis is None else f"{name} along {axis}"
    title += f" of {layout}" if layout else ""
    return case(title, _reduce, shape, dtype, name=name, axis=axis, layout=layout)


ACTIVATIONS = 64, 256, 56, 56
CASES = [
    _case("sum", None, (1 << 26,)),
    _case("sum", None, (7001, 9001), "bfloat16"),
    _case("sum", -1, (16384, 4096)),
    _case("sum", 0, (16384, 4096)),
    _case("sum", 1, (256, 512, 768), "float16"),
    _case("sum", -1, (1 << 20, 64)),
    _case("mean", (0, 2, 3), ACTIVATIONS, layout="nchw"),
    _case("mean", (0, 2, 3), ACTIVATIONS, "float16", "nhwc"),
    _case("mean", (2, 3), (512, 2048, 7, 7), "float16"),
    _case("var", (0, 2, 3), ACTIVATIONS, layout="nchw"),
    _case("var", (0, 2, 3), ACTIVATIONS, layout="nhwc"),
    case("sum along 1 of nChw16c", _sum_blocked_channels, ACTIVATIONS),
    _case("max", -1, (16384, 4096), "bfloat16"),
    _case("argmax", -1, (1024, 50257)),
]
