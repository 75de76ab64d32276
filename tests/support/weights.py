"""Schemes and weights to try them on."""

import numpy as np

EXACT = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"]
SEARCHED = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
# With a bound on the relative error of rounding to nearest.
OTHERS = {
    "gptq:bits=4,group=128": 0.11,
    "gptq:bits=8,group=-1,sym=1,version=2": 0.01,
    "gptq:bits=2,group=32": 0.42,
    "awq:group=128": 0.11,
    "compressed-tensors:bits=4,group=128": 0.12,
    "compressed-tensors:bits=8,group=64,sym=0": 0.007,
    "onnx:MatMulNBits,bits=4,group=64": 0.1,
    "bnb:nf4": 0.1,
    "mxfp4": 0.125,
    "nvfp4": 0.1,
    "nvfp4:tiled=1": 0.1,
    "fp8": 0.03,
    "fp8:block=channel": 0.03,
    "fp8:block=128x128": 0.03,
}


def weight(shape, outlier=9.0):
    """Rounded like a checkpoint's, so with ties; and with zero blocks, one sign, and an outlier."""
    x = np.random.default_rng(1).standard_normal(shape, np.float32) * 0.02
    x = (x.view("u4") & 0xFFFF0000).view("f4")
    x[0, :256], x[1], x[2, 40] = 0, abs(x[1]), outlier
    return x


def rms(values):
    return float(np.sqrt(np.mean(np.square(np.asarray(values, "f8")))))


def assert_same_tensors(actual, expected):
    """Of two Encoded."""
    assert (actual.scheme, list(actual.tensors)) == (expected.scheme, list(expected.tensors))
    for name, tensor in expected.tensors.items():
        other = actual.tensors[name]
        assert (other.dtype, other.shape) == (tensor.dtype, tensor.shape), name
        assert other.tobytes() == tensor.tobytes(), name
