"""Streams of bits, bytes with scales and stacks of matrices, against definitions in NumPy."""

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout.weights import encode, wrap
from ndlayout.weights._schemes import parse
from tests.support import oracle
from tests.support.weights import rms, weight

pytestmark = pytest.mark.usefixtures("quiet_oracle")


def stream(codes, bits, axis=-1):
    """As uint32 along that axis, from the lowest bit."""
    codes = np.moveaxis(codes, axis, -1)
    each = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    each = np.pad(each, [(0, 0)] * (codes.ndim - 1) + [(0, -each.shape[-1] % 32)])
    return np.moveaxis(np.packbits(each, -1, "little").copy().view("u4"), -1, axis)


def integers(shape, bits, group):
    """Codes, zero points, scales, and their values."""
    rng, groups = np.random.default_rng(bits), (*shape[:-1], shape[-1] // group)
    codes, zeros = rng.integers(0, 2**bits, shape), rng.integers(0, 2**bits, groups)
    scales = rng.standard_normal(groups).astype("f2")
    steps = (codes - zeros.repeat(group, -1)).astype("f4")
    return codes, zeros, scales, steps * scales.repeat(group, -1)


@pytest.mark.parametrize("bits", [3, 5])
def test_codes_that_straddle_words(engine, bits):
    codes, zeros, scales, values = integers((64, 96), bits, 32)
    gptq = {
        "qweight": stream(codes.T, bits, 0),
        "qzeros": stream(zeros.T - 1, bits),
        "scales": scales.T,
    }
    order = np.arange(64).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    awq = {"qweight": stream(codes[order].T, bits), "qzeros": stream(zeros[order].T, bits)}
    for scheme, tensors in [("gptq", gptq), ("awq", gptq | awq)][: 2 if bits > 4 else 1]:
        w = wrap(f"{scheme}:bits={bits},group=32", tensors, codes.shape)
        oracle.assert_same_bits(w.decode(), values)
        oracle.assert_same_bits(w[[63, 2]], values[[63, 2]])
        oracle.assert_same_bits(nl.fuse(lambda w: w.decode() * 2)(w), values * 2)


@pytest.mark.parametrize(("bits", "rows"), [(1, 5), (4, 5), (4, 8), (7, 5)])
def test_stacks_of_compressed_tensors(bits, rows):
    codes, zeros, scales, values = integers((3, rows, 50), bits, 25)
    tensors = {
        "weight_packed": stream(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": stream(zeros, bits, 1).view("i4"),
    }
    w = wrap(f"compressed-tensors:bits={bits},group=25", tensors, codes.shape)
    oracle.assert_same_bits(w.decode(), values)


@pytest.mark.parametrize(("bits", "shape"), [(3, (2, 3, 64)), (4, (64,)), (6, (5, 64))])
def test_mlx(bits, shape):
    codes, biases, scales, _ = integers(shape, bits, 32)
    tensors = {"weight": stream(codes, bits), "scales": scales, "biases": biases.astype("f2")}
    values = codes.astype("f4") * scales.repeat(32, -1) + biases.repeat(32, -1).astype("f4")
    oracle.assert_same_bits(wrap(f"mlx:bits={bits},group=32", tensors, shape).decode(), values)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_zero_point_of_0_may_borrow_from_its_neighbour(bits):
    codes, zeros, scales, values = integers((32, 64), bits, 16)
    zeros[:3], ones = 0, stream(np.ones((4, 32), int), bits)
    values = (codes - zeros.repeat(16, 1)).astype("f4") * scales.repeat(16, 1)
    tensors, scheme = (
        {"qweight": stream(codes.T, bits, 0), "scales": scales.T},
        f"gptq:bits={bits},group=16",
    )
    for option, words in (
        (",borrow=1", stream(zeros.T, bits) - ones),
        ("", stream(zeros.T - 1, bits)),
    ):
        w = wrap(scheme + option, tensors | {"qzeros": words}, codes.shape)
        assert np.array_equal(w.decode(), values) and parse(scheme)[1].borrows(words)
    assert not parse(scheme)[1].borrows(encode(values, scheme).tensors["qzeros"])


@pytest.mark.parametrize("family", ["fp8", "int8"])
@pytest.mark.parametrize(
    ("block", "sides", "shape", "dtype"),
    [
        ("tensor", (10, 20), (), "f4"),
        ("tensor", (10, 20), (3,), "f4"),
        ("channel", (1, 20), (3, 10, 1), ml_dtypes.bfloat16),
        ("4x8", (4, 8), (3, 3, 3), ml_dtypes.float8_e8m0fnu),
    ],
)
def test_stacks_of_bytes(family, block, sides, shape, dtype):
    rng = np.random.default_rng(0)
    codes = rng.integers(-99, 99, (3, 10, 20)).astype("i1" if family == "int8" else "float8_e4m3fn")
    tensors = {"weight": codes, "weight_scale": np.asarray(rng.uniform(0.1, 9, shape), dtype)}
    if family == "int8":
        tensors["weight_zero_point"] = np.asarray(rng.integers(-128, 128, shape), "i1")

    def spread(name):
        grid = tensors.get(name, np.zeros(())).astype("f4")
        grid = grid if grid.ndim == 3 else grid.reshape(-1, 1, 1)
        return grid.repeat(sides[0], 1).repeat(sides[1], 2)[:, :10, :20] if name in tensors else 0

    values = (codes.astype("f4") - spread("weight_zero_point")) * spread("weight_scale")
    w = wrap(f"{family}:block={block}", tensors, codes.shape)
    oracle.assert_same_bits(w.decode(), values)
    oracle.assert_same_bits(w[1:, 3:7], values[1:, 3:7])
    ours = encode(values, w.scheme)
    assert all(rms(ours[n] - values[n]) < 0.03 * rms(values[n]) for n in range(3))


def test_the_scales_of_a_stack_may_not_be_transposed():
    tensors = encode(np.ones((2, 8, 12), "f4"), "fp8:block=4x4").tensors
    tensors["weight_scale"] = tensors["weight_scale"].swapaxes(1, 2)
    with pytest.raises(ValueError, match=r"of shape \(2, 2, 3\).*has \(2, 3, 2\)"):
        wrap("fp8:block=4x4", tensors, (2, 8, 12))


def test_fp4_as_int8_with_the_high_half_first_and_a_scale_for_each_expert():
    rng = np.random.default_rng(0)
    codes, factors = rng.integers(0, 16, (3, 5, 32), "u1"), np.float32([0.1, 2, 30])
    scales = rng.uniform(1, 400, (3, 5, 2)).astype("float8_e4m3fn")
    packed = (codes[..., ::2] << 4 | codes[..., 1::2]).view("i1")
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": factors}
    steps = (scales.astype("f4") * factors[:, None, None]).repeat(16, -1)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype("f4") * steps
    w = wrap("nvfp4:high_first=1", tensors, codes.shape)
    oracle.assert_same_bits(w.decode(), values)
    oracle.assert_same_bits(w.to("nvfp4").decode(), values)


def test_bitsandbytes_tiled_int8_is_refused():
    tensors = encode(weight((8, 64)), "bnb:int8").tensors | {"weight_format": np.uint8(2)}
    with pytest.raises(ValueError, match="weight_format is 2"):
        wrap("bnb:int8", tensors, (8, 64))


@pytest.mark.parametrize(
    ("scheme", "name", "dtype", "bits"),
    [
        ("gptq:bits=3,group=-1", "scales", "float16", 3 + 19 / 128 + 1),
        ("compressed-tensors:group=32", "weight_scale", "bfloat16", 4.5 + 1 / 32),
        ("fp8:channel", "weight_scale", "bfloat16", 8.125),
        ("int8", "weight_scale", "bfloat16", 8.125),
        ("mlx", "biases", "bfloat16", 4.5),
        ("modelopt:int4", "weight_scale", "float32", 4.25),
    ],
)
def test_scales_have_the_dtype_that_loaders_expect(scheme, name, dtype, bits):
    w = encode(weight((32, 128)).astype("bfloat16"), scheme)
    assert (w.tensors[name].dtype, w.bits_per_value) == (dtype, bits)


@pytest.mark.parametrize("scheme", ["gptq:bits=8,sym=1", "compressed-tensors:bits=8", "int8"])
def test_a_subnormal_scale_clips_nothing(scheme):
    peaks = np.geomspace(1e-6, 1e-3, 32)[:, None]
    x = (np.linspace(-1, 1, 128) * peaks).astype("f2")
    assert (abs(encode(x, scheme).decode() - x) <= (peaks / 127 + 2**-24) / 2).all()
