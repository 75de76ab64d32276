"""Softmax, and norms that compute in float32 and cast back. Everyone makes a fresh output."""

import torch
from torch.nn import functional

import ndlayout as nl

from .cases import case, normal, side_by_side

EPSILON = 1e-5


@nl.fuse
def _fused_layer_norm(x, weight, bias):
    wide = x.astype("float32")
    scale = 1 / nl.sqrt(wide.var(-1, keepdims=True) + EPSILON)
    normalised = (wide - wide.mean(-1, keepdims=True)) * scale
    return (normalised * weight.astype("float32") + bias.astype("float32")).astype(x.dtype)


@nl.fuse
def _fused_rms_norm(x, weight):
    wide = x.astype("float32")
    scale = 1 / nl.sqrt((wide * wide).mean(-1, keepdims=True) + EPSILON)
    return (wide * scale * weight.astype("float32")).astype(x.dtype)


def softmax(x, axis=-1):
    return side_by_side(lambda x: nl.softmax(x, axis), lambda x: torch.softmax(x, axis), x)


def log_softmax(x):
    return side_by_side(nl.log_softmax, lambda x: torch.log_softmax(x, -1), x)


def layer_norm(x):
    weight, bias = (normal(x.shape[-1:], x.dtype) for _ in range(2))
    return side_by_side(
        _fused_layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, EPSILON),
        x,
        weight,
        bias,
    )


def rms_norm(x):
    return side_by_side(
        _fused_rms_norm,
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPSILON),
        x,
        normal(x.shape[-1:], x.dtype),
    )


CASES = [
    case("softmax", softmax, (1 << 18, 128)),
    case("softmax", softmax, (1 << 20, 49), "float16"),
    case("softmax", softmax, (65536, 1024), "bfloat16"),
    case("softmax", softmax, (8192, 4096)),
    case("softmax", softmax, (1024, 50257)),
    case("softmax along 1 of nchw", softmax, (64, 256, 56, 56), axis=1),
    case("log_softmax", log_softmax, (2048, 32000), "bfloat16"),
    case("fused layer norm", layer_norm, (32768, 1024)),
    case("fused RMS norm", rms_norm, (16384, 4096), "bfloat16"),
]
