"""Elementwise functions. Everyone makes a fresh output."""

import math

import torch

import ndlayout as nl

from .cases import case, channels_last, normal, side_by_side


def add(x, y):
    return x + y


def quantize_by_hand(x, scales):
    return (x / scales).round().clamp(-128, 127).to(torch.int8)


@nl.fuse
def _biased_gelu(x, bias):
    y = x.astype("float32") + bias.astype("float32")
    return (0.5 * y * (1 + nl.erf(y * math.sqrt(0.5)))).astype(x.dtype)


def _add(x, arrange=lambda y: y):
    return side_by_side(add, add, x, arrange(normal(x.shape)), exact=True)


def _gelu(x):
    bias = normal(x.shape[-1:], x.dtype)
    return side_by_side(_biased_gelu, lambda x, bias: torch.nn.functional.gelu(x + bias), x, bias)


def _quantize(x):
    return side_by_side(
        lambda x, scales: nl.quantize(x, scales, axis=1, dtype="int8"),
        lambda x, scales: quantize_by_hand(x, scales[:, None, None]),
        x,
        torch.empty(x.shape[1], device="cuda").uniform_(0.02, 0.05),
        exact=True,
    )


CASES = [
    case("x + y", _add, (8192, 8192)),
    case("fused bias and GELU", _gelu, (8192, 14336), "bfloat16"),
    case("nchw + nhwc", _add, (64, 64, 112, 112), arrange=channels_last),
    case("quantize to int8 by channel", _quantize, (64, 64, 112, 112)),
]
