"""`Encoded.to` keeps every value, or says why it cannot."""

import numpy as np
import pytest

from ndlayout.weights import _encoded, encode, wrap
from ndlayout.weights._encoded import is_symmetric, resolved
from tests.support.weights import assert_same_tensors, rms, weight

X = weight((32, 256)).astype("f2")


def shuffled():
    tensors = encode(X, "gptq").tensors
    np.random.default_rng(0).shuffle(tensors["g_idx"])
    return wrap("gptq", tensors, X.shape)


@pytest.mark.parametrize(
    "chain",
    [
        "awq:group=64 gptq:version=2 compressed-tensors:group=32 awq:bits=5 int8 onnx:MatMulNBits",
        "gguf:Q4_0 gptq modelopt:int4 mlx compressed-tensors gguf:Q4_0 gguf:Q8_0",
        "gptq:bits=3 gptq:version=2 compressed-tensors gptq:version=1 awq gptq:borrow=1",
        "int8:tensor int8:channel gptq gguf:Q8_0 int8",
        "mlx:bits=3 mlx:bits=6,group=32",
        "gguf:MXFP4 mxfp4:tiled=1,high_first=1 mlx:mxfp4 mxfp4 gguf:MXFP4",
        "nvfp4:factor=1 nvfp4:tiled=1,high_first=1 nvfp4",
        "mlx:nvfp4 nvfp4 mlx:nvfp4",
        "fp8 fp8:block=16x128 fp8:block=1x32",
        "mxfp8:tiled=1 mlx:mxfp8 fp8 mxfp8",
    ],
    ids=lambda chain: chain.split()[0],
)
def test_repacking_loses_nothing(monkeypatch, chain):
    first, *others = chain.split()
    values = (w := encode(X, first)).decode()
    monkeypatch.delattr(_encoded, "fill")
    for scheme in others:
        w = w.to(scheme, lossy=True)
        assert w.scheme.startswith(scheme.split(":")[0]) and np.array_equal(w.decode(), values)


def test_shuffled_groups_are_kept():
    assert_same_tensors(shuffled().to("compressed-tensors").to("gptq"), shuffled())


@pytest.mark.parametrize(
    ("source", "scheme", "expected"),
    [
        ("gptq:group=32", "awq", "awq:group=32"),
        ("gptq:group=32", "compressed-tensors", "compressed-tensors:bits=4,group=32,sym=0"),
        ("compressed-tensors:bits=8,group=-1", "gptq", "gptq:bits=8,group=-1,sym=1"),
        ("gptq:bits=3,version=2", "gptq:group=64", "gptq:bits=3,group=64,version=2"),
        ("gptq:bits=3,group=-1", "onnx:MatMulNBits", "onnx:MatMulNBits,bits=4,group=128"),
        ("gguf:Q8_0", "int8", "int8:block=1x32"),
        ("gguf:Q4_0", "gptq:sym=0", "gptq:bits=4,group=32"),
        ("gptq:group=32", "fp8", "fp8"),
        ("nvfp4", "awq", "awq:group=128"),
    ],
)
def test_options_that_are_left_out_follow_the_weight(source, scheme, expected):
    assert resolved(scheme, encode(X, source)) == expected


def test_symmetry_is_that_of_the_data():
    for claimed, real in (0, 1), (1, 0):
        w = wrap(f"gptq:sym={claimed}", encode(X, f"gptq:sym={real}").tensors, X.shape)
        assert is_symmetric(w) == real and ("sym=1" in w.to("gptq").scheme) == real
    with pytest.raises(ValueError, match="not all in the middle"):
        w.to("gptq:sym=1")


@pytest.mark.parametrize(
    ("source", "scheme", "reason"),
    [
        (None, "awq", "shuffled groups"),
        (None, "gptq:group=64", "shuffled groups"),
        ("awq", "gptq", "zero point of 0.*version=2"),
        ("awq", "gptq:sym=1", "not all in the middle"),
        ("awq", "gguf:Q4_0", "not all in the middle"),
        ("awq", "mlx", "cannot hold its biases"),
        ("awq:group=32", "awq:group=64", "groups of 64 columns do not divide its groups of 32"),
        ("gptq:bits=8", "awq", "8 bits do not fit in 4"),
        ("modelopt:int4", "gptq", "float16 cannot hold its scales"),
        ("fp8:channel", "fp8:tensor", "scales differ within 32 rows"),
        ("nvfp4:factor=1", "nvfp4:factor=0", "global scale multiplies"),
        ("nvfp4", "mlx:nvfp4", "has a global scale"),
        ("mlx", "awq", "adds a float to each group"),
        ("mxfp4", "awq", "different values"),
        ("bnb:nf4", "fp8", "never repacked"),
    ],
)
def test_a_loss_needs_consent(source, scheme, reason):
    w = encode(X, source) if source else shuffled()
    with pytest.raises(ValueError, match=f"without loss: .*{reason}.*lossy=True"):
        w.to(scheme)
    again = w.to(scheme, lossy=True)
    if source == "fp8:channel":  # within a family, scales keep their dtype
        assert again.tensors["weight_scale"].dtype == "f2"
        assert rms(again.decode() - w.decode()) < 0.03 * rms(X)
    else:
        assert_same_tensors(again, encode(w.decode(), again.scheme))
