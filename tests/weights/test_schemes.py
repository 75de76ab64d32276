"""Each scheme against the `gguf` package, ONNX Runtime, or its definition written out in NumPy."""

import pickle
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout.weights import _filling, encode, wrap
from tests.support import oracle
from tests.support.arrays import disguised
from tests.support.weights import EXACT, OTHERS, SEARCHED, rms, weight

pytestmark = pytest.mark.usefixtures("quiet_oracle")

KINDS = gguf.GGMLQuantizationType


@pytest.mark.parametrize("type", EXACT + SEARCHED)
def test_random_gguf_blocks_decode_to_the_packages_values(engine, type):
    values, nbytes = gguf.GGML_QUANT_SIZES[KINDS[type]]
    data = np.random.default_rng(0).integers(0, 256, (2, 9, 3 * nbytes), np.uint8)
    w = wrap(f"gguf:{type}", {"data": data}, (2, 9, 3 * values))
    assert set(nl.explain(w.decode).engines) == {engine} and w.tensors["data"].base is not None
    oracle.assert_same_bits(w.decode(), gguf.dequantize(data, KINDS[type]))


@pytest.mark.parametrize("type", ["IQ4_NL", "MXFP4"])
def test_codebooks_on_every_cpu(cpu, type):
    test_random_gguf_blocks_decode_to_the_packages_values("jit", type)


@pytest.mark.parametrize("type", EXACT)
def test_simple_gguf_types_have_the_packages_bytes(engine, type):
    x = weight((37, 160))
    x[5, :32] = np.float32([-1, 1] * 16) * np.nextafter(np.float32(16), 0)
    assert np.array_equal(encode(x, f"gguf:{type}").tensors["data"], gguf.quantize(x, KINDS[type]))


# Over a unit normal distribution, what ggml's own search leaves.
@pytest.mark.parametrize(
    ("type", "error"), list(zip(SEARCHED, [0.296, 0.151, 0.0713, 0.0361, 0.0177, 0.0761, 0.0767]))
)
def test_searched_gguf_types_are_as_close_as_ggmls(type, error):
    x = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
    x[0, :256], x[1, :256] = 0, 1
    w = encode(x, f"gguf:{type}")
    decoded = gguf.dequantize(w.tensors["data"], KINDS[type])
    assert rms(decoded - x) < 1.01 * error and not decoded[0, :256].any()
    np.testing.assert_allclose(decoded[1, :256], 1, 0.01)


def fields(words, bits, axis):
    """The fields of each word, from the lowest, side by side along that axis."""
    words = np.moveaxis(words.view(f"u{words.itemsize}"), axis, -1)
    each = words[..., None] >> np.arange(0, 8 * words.itemsize, bits, dtype=words.dtype)
    return np.moveaxis((each & 2**bits - 1).reshape(len(words), -1), -1, axis).astype("f4")


def by_definition(w):
    (rows, columns), t = w.shape, w.tensors
    options = dict(word.split("=") for word in w.scheme.replace(":", ",").split(",") if "=" in word)
    bits, size = int(options.get("bits", 4)), int(options.get("group", 1)) % (columns + 1)
    groups = t.get("g_idx", t.get("weight_g_idx", np.arange(columns) // size))
    if w.scheme.startswith("gptq"):
        zeros = (fields(t["qzeros"], bits, 1) + ("version" not in options)) % 2**bits
        return ((fields(t["qweight"], bits, 0) - zeros[groups]) * t["scales"][groups]).T
    if w.scheme.startswith("awq"):
        order = np.arange(rows) // 8 * 8 + np.tile([0, 4, 1, 5, 2, 6, 3, 7], rows // 8)
        codes, zeros = (fields(t[name], 4, 1)[:, order] for name in ("qweight", "qzeros"))
        return ((codes - zeros[groups]) * t["scales"][groups]).T
    if w.scheme.startswith(("compressed", "onnx")):
        codes, scales, *zeros = (
            own for name, own in t.items() if "shape" not in name and "idx" not in name
        )
        zeros = fields(zeros[0], bits, int("B" in t))[:rows, groups] if zeros else 2 ** (bits - 1)
        codes = fields(codes.reshape(rows, -1), bits, 1)[:, :columns]
        return (codes - zeros) * scales.astype("f4")[:, groups]
    if w.scheme.startswith("bnb"):
        codes = fields(t["weight"], 4, 1)[:, ::-1].astype(int).ravel()[: rows * columns]
        return (t["quant_map"][codes] * t["absmax"].repeat(64)[: codes.size]).reshape(w.shape)
    scales = t["weight_scale"]
    if w.scheme.startswith("fp8"):
        scales = np.atleast_2d(scales)
        sides = (128, 128) if "128" in w.scheme else (rows // len(scales), columns)
        return t["weight"].astype("f4") * np.kron(scales, np.ones(sides, "f4"))[:rows, :columns]
    block = 32 if w.scheme.startswith("mx") else 16
    if "tiled" in options:
        tiles = scales.reshape(-(-rows // 128), -1, 32, 4, 4).transpose(0, 3, 2, 1, 4)
        scales = tiles.reshape(128 * len(tiles), -1)[:rows, : columns // block]
    scales = scales.view(ml_dtypes.float8_e8m0fnu) if block == 32 else scales
    scales = scales.astype("f4") / t.get("weight_global_scale", np.float32(1))
    codes = fields(t["weight_packed"], 4, 1).astype("u1").view(ml_dtypes.float4_e2m1fn)
    return codes.astype("f4") * scales.repeat(block, 1)


@pytest.mark.parametrize(("scheme", "error"), OTHERS.items())
def test_encoding_and_random_bytes(engine, monkeypatch, scheme, error):
    monkeypatch.setattr(_filling, "SLAB", 128 * 352)
    rng, x = np.random.default_rng(0), weight((144, 352), outlier=0.2)
    w = encode(disguised(rng, x), scheme)
    assert (w.scheme, w.shape) == (scheme, x.shape) and not w[0][:256].any()
    oracle.assert_same_bits(w.decode(), by_definition(w))
    assert rms(w.decode() - x) < error * rms(x)
    for name, tensor in w.tensors.items():
        if name == "g_idx":
            rng.shuffle(tensor)
        elif name not in ("quant_map", "weight_shape"):
            tensor.view("u1")[...] = rng.integers(0, 256, tensor.view("u1").shape)
    w = wrap(scheme, w.tensors, w.shape)
    oracle.assert_same_bits(w.decode(), by_definition(w))


@pytest.mark.parametrize("shape", [(7, 9), (3, 100), (130,)])
def test_nf4_blocks_run_on_from_row_to_row(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    w = encode(x, "bnb:nf4")
    assert rms(w.decode() - x) < 0.12 and np.array_equal(w[1], w.decode()[1])
    assert len(shape) == 1 or np.array_equal(w.decode(), by_definition(w))


@pytest.mark.parametrize(
    "scheme", ["gguf:Q4_K", "awq:group=128", "nvfp4:tiled=1", "fp8:block=128x128"]
)
def test_rows_layouts_and_fusing(scheme):
    w = encode(weight((136, 256)), scheme)
    values, picks = np.asarray(w.decode()), np.array([[135, 0], [7, -2]])
    for key in (
        3,
        -1,
        picks,
        np.s_[5:99:7],
        [],
        values[:, 0] > 0,
        np.s_[picks, 4],
        np.s_[1:3, ::2],
        np.s_[..., 1],
    ):
        oracle.assert_same_bits(w[key], values[key])
    with pytest.raises(IndexError, match="136"):
        w[[136]]
    with pytest.raises(IndexError, match=r"^cannot index with .*float32.*arrays of integers"):
        w[np.ones(2, "f4")]
    result = w.decode("bfloat16", layout="BA16a4b")
    oracle.assert_same_bits(result.physical, oracle.pack(values.astype(result.dtype), "BA16a4b"))
    assert w.decode(out=result) is result

    x = np.linspace(-1, 1, 256, dtype="f4")
    product = nl.fuse(lambda w, x: (w.decode() * x).sum(1))
    np.testing.assert_allclose(product(w, x), values.astype("f8") @ x, 1e-4, 1e-5)
    assert not any(
        "-> float32 ab (C), shape (136, 256)" in line
        for line in nl.explain(product, w, x).splitlines()
    )
    oracle.assert_same_bits(nl.fuse(lambda w, ids: w[ids] * 2)(w, picks), values[picks] * 2)
    oracle.assert_same_bits(nl.fuse(lambda x: w.decode() + x)(x), values + x)
    oracle.assert_same_bits(pickle.loads(pickle.dumps(w)).decode(), values)


def test_a_few_rows_cost_only_themselves():
    w = wrap("gguf:Q4_K", {"data": np.zeros((50_000, 4 * 144), "u1")}, (50_000, 1024))
    w[[1, 2]]
    tracemalloc.start()
    assert w[[5, 49_999]].shape == (2, 1024) and tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()


@pytest.mark.parametrize(
    "scheme",
    [
        *(f"gguf:{t}" for t in ("Q4_0", "Q4_1", "Q8_0", "MXFP4", "Q4_K", "Q6_K")),
        "awq",
        "compressed-tensors",
        "bnb:nf4",
        "bnb:int8",
        "int8:sym=0",
        "mlx",
        "mlx:nvfp4",
        "mxfp4",
        "mxfp8",
        "nvfp4",
        "fp8",
    ],
)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named(scheme, bad):
    x = weight((8, 256))
    x[5, 77] = bad
    with pytest.raises(ValueError, match=rf"has {bad} at \[5, 77\].*nan_to_num"):
        encode(x, scheme)


def test_what_is_refused():
    x = weight((16, 576))
    t = encode(x, "awq").tensors
    for call, message in [
        (lambda: encode(x, "gguf:Q4_K"), "multiple of 256 columns.*has 576.*gguf:Q8_0"),
        (lambda: encode(x * 1e30, "gguf:Q8_0"), "too large for the scales"),
        (lambda: encode(x, "q4"), "unknown; use one of gguf:Q4_0"),
        (lambda: encode(x, "Q4_K_M"), r"did you mean gguf:Q4_K\?"),
        (lambda: encode(x, "gptq:bits=9"), "use 2, 3, 4, 5, 6, 7, 8"),
        (lambda: encode(x, "gptq:bits=3"), "multiple of 32 rows"),
        (lambda: encode(x, "gptq:version=3"), "must be 1 or 2"),
        (lambda: encode(x, "mlx:group=16"), "32, 64 or 128"),
        (lambda: encode(x * 1e3, "mlx:nvfp4"), "too large for the scales"),
        (lambda: encode(x, "gptq:size=3"), "no option 'size'; it takes bits, group"),
        (lambda: encode(x[0], "awq"), r"\(out, in\), not \(576,\)"),
        (lambda: encode(x.astype(int), "awq"), "pass floats"),
        (lambda: wrap("awq", t, (576, 16)), r"'qweight' of shape \(16, 72\).*\(out, in\)"),
        (lambda: wrap("awq", {"qweight": t["qweight"]}, x.shape), "needs the tensor 'qzeros'"),
        (lambda: wrap("awq", t | {"bias": x[0]}, x.shape), "no tensor 'bias'"),
        (lambda: wrap("awq", t | {"qzeros": t["qzeros"] * 1.0}, x.shape), "as int32"),
        (lambda: np.asarray(wrap("awq", t, x.shape)), r"call .decode\(\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
