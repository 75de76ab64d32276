"""Every GGUF block type against the `gguf` package, or its definition where that lacks it."""

import struct
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout.weights import encode, wrap
from tests.support import oracle
from tests.support.command import run
from tests.support.ggml import GRIDS, READ_ONLY, ROUNDED, TYPES, structured
from tests.support.weights import EXACT, SEARCHED, rms, weight

pytestmark = pytest.mark.usefixtures("quiet_oracle")

# For each of SEARCHED, the RMS error of ggml's own search, in percent of the weight's RMS.
GGML_ERRORS = {
    "ternary": [23.08, 11.95, 0.02709, 0.6094, 0.5484, 5.68, 5.924],
    "int4": [23.57, 12.59, 0.8702, 1.619, 0.7575, 6.357, 6.419],
    "int4 in groups": [30.16, 15.44, 5.894, 3.28, 1.58, 7.039, 7.123],
    "near 1": [0.8752, 0.3303, 0.4942, 0.3176, 0.3197, 0.2957, 1.111],
    "near -30": [1.434, 3.383, 0.2839, 0.1598, 0.8238, 3.257, 3.403],
    "an offset for each row": [4.45, 4.409, 1.389, 0.6949, 0.8348, 3.565, 3.675],
    "positive": [18.89, 14.69, 4.265, 2.097, 1.776, 7.485, 7.545],
    "negative": [18.87, 14.53, 4.1, 2.111, 1.776, 7.485, 7.545],
    "rectified": [20.53, 12.38, 3.719, 1.878, 1.465, 6.783, 6.861],
    "sparse": [46.6, 7.284, 5.008, 3.736, 0.8161, 5.516, 5.662],
    "pruned": [42.18, 7.569, 4.392, 2.874, 0.7415, 5.402, 5.513],
}
# A type's number, the values and the bytes of a block.
DEFINED = {"Q8_1": (9, 32, 36), "Q8_K": (15, 256, 292), "Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18)}
OTHER_TYPES = [type for type in TYPES if type not in EXACT + SEARCHED]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sizes(type):
    if type in DEFINED:
        return DEFINED[type]
    kind = gguf.GGMLQuantizationType[type]
    return int(kind), *gguf.GGML_QUANT_SIZES[kind]


def dequantized(type, data):
    if type not in DEFINED:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[type])
    _, values, nbytes = DEFINED[type]
    blocks = data.reshape(-1, nbytes)
    d = blocks[:, :4].view("f4") if type == "Q8_K" else blocks[:, :2].view("f2").astype("f4")
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype("i1")
    codes = {"Q1_0": 2 * bits - 1, "Q2_0": bits[:, ::2] + 2 * bits[:, 1::2] - 1}
    return (d * codes.get(type, blocks[:, 4 : 4 + values].view("i1"))).reshape(*data.shape[:-1], -1)


def random_weight(type, rows, columns):
    _, values, nbytes = sizes(type)
    data = np.random.default_rng(0).integers(0, 256, (rows, columns // values * nbytes), np.uint8)
    return wrap(f"gguf:{type}", {"data": data}, (rows, columns)), dequantized(type, data)


@pytest.mark.parametrize("type", OTHER_TYPES)
def test_random_blocks_on_every_cpu(cpu, type):
    w, values = random_weight(type, 150, 768)  # enough to meet every row of a grid
    assert set(nl.explain(w.decode).engines) == {"jit"}
    oracle.assert_same_bits(w.decode(), values)


@pytest.mark.parametrize("type", OTHER_TYPES)
def test_rows_and_fusing(monkeypatch, type):
    monkeypatch.setenv("NDLAYOUT_ENGINE", "numpy")
    (w, values), picks = random_weight(type, 9, 512), np.array([[8, 0], [3, -2]])
    for key in 3, picks, np.s_[1::3, 5:], []:
        oracle.assert_same_bits(w[key], values[key])
    oracle.assert_same_bits(nl.fuse(lambda w, ids: w[ids] * 2)(w, picks), values[picks] * 2)


@pytest.mark.parametrize("type", ["IQ3_S", "TQ1_0"])
def test_a_large_weight_decodes_in_slabs(type):
    w, values = random_weight(type, 1100, 4096)
    assert "slabs" in nl.explain(w.decode)
    oracle.assert_same_bits(w.decode(), values)


def with_ties(shape):
    x = weight(shape)
    x[3] = np.resize([-1, -0.5, 0.5, np.nextafter(np.float32(0.5), 0), -0.0, 0.25], shape[1])
    return x


@pytest.mark.parametrize("type", ["TQ1_0", "TQ2_0"])
def test_ternary_types_have_the_packages_bytes(engine, type):
    x = with_ties((9, 512))
    expected = gguf.quantize(x, gguf.GGMLQuantizationType[type])
    assert np.array_equal(encode(x, f"gguf:{type}").tensors["data"], expected)


def test_q1_0_and_q2_0_are_encoded_as_defined(engine):
    x = with_ties((9, 256)) * np.float32(1.01)
    blocks = x.reshape(-1, 128)
    mean = (abs(blocks).cumsum(1)[:, -1:] / 128).astype("f2")
    decoded = dequantized("Q1_0", encode(x, "gguf:Q1_0").tensors["data"])
    assert np.array_equal(decoded.ravel(), np.where(blocks >= 0, mean, -mean).ravel())

    blocks = x.reshape(-1, 64)
    peak = abs(blocks).max(1, keepdims=True)
    codes = np.sign(blocks) * (abs(blocks * (1 / peak)) >= 0.5)
    decoded = dequantized("Q2_0", encode(x, "gguf:Q2_0").tensors["data"])
    assert np.array_equal(decoded.ravel(), (codes * peak.astype("f2")).ravel())


def test_nvfp4_is_encoded_as_defined(engine):
    rng = np.random.default_rng(0)
    blocks = (rng.standard_normal((256, 16)) * np.geomspace(1e-4, 300, 256)[:, None]).astype("f4")
    wanted = abs(blocks).max(1, keepdims=True) / 6
    scales = wanted.astype(ml_dtypes.float8_e4m3fn).astype("f4")
    scales = np.where(wanted < 2**-6, np.minimum(scales, 7 * 2**-9), scales)
    codes = np.nan_to_num(blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    decoded = dequantized("NVFP4", encode(blocks.reshape(-1, 128), "gguf:NVFP4").tensors["data"])
    assert np.array_equal(decoded.ravel(), (codes.astype("f4") * scales).ravel())
    with pytest.raises(ValueError, match=r"has 3000 at \[0, 0\], too large"):
        encode(np.full((1, 64), 3000.0), "gguf:NVFP4")


@pytest.mark.parametrize("type", READ_ONLY)
def test_types_without_an_encoder_are_refused_by_name(type):
    fix = "llama-quantize" if type in GRIDS else "gguf:Q8_0"
    with pytest.raises(ValueError, match=f"gguf:{type} can be read but not encoded.*{fix}"):
        encode(weight((4, 256)), f"gguf:{type}")


@pytest.mark.parametrize("type", SEARCHED)
def test_structured_weights_are_as_close_as_ggmls(type):
    """0.2% allows for the table's digits, and for the rounding of a scale to float16."""
    for name, x in structured().items():
        error = rms(dequantized(type, encode(x, f"gguf:{type}").tensors["data"]) - x) / rms(x)
        assert 100 * error <= 1.002 * GGML_ERRORS[name][SEARCHED.index(type)], name


@pytest.mark.parametrize("type", ROUNDED + SEARCHED)
def test_tiny_rows_become_zeros_and_spare_the_others(type):
    x = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
    usual = dequantized(type, encode(x, f"gguf:{type}").tensors["data"])
    tiny = np.float32([1e-45, 1e-40, 3e-39, 2e-38, 1e-36, 1e-30, 1e-22, 1e-19, 1e-12])[:, None]
    x[:9], x[9:18], x[18:27] = tiny, -tiny, x[18:27] * tiny
    x[27, :32] = 1e-40
    decoded = dequantized(type, encode(x, f"gguf:{type}").tensors["data"])
    if type == "MXFP4":  # its scales reach that far
        assert (abs(decoded[:27] - x[:27]) <= abs(x[:27])).all() and not decoded[:2].any()
    else:
        assert not decoded[:27].any()
    assert np.array_equal(decoded[28:], usual[28:])
    assert np.array_equal(decoded[27, 256:], usual[27, 256:])
    assert rms(decoded[27, 32:256] - x[27, 32:256]) < 1.2 * rms(usual[27, 32:256] - x[27, 32:256])


@pytest.mark.parametrize(
    ("type", "innocent", "guilty"),
    [("Q4_1", 5e5, -7e4), ("Q4_K", 1e7, -5e6), ("Q4_K", -1e6, 1e8), ("Q6_K", 1e-40, 1e30)],
)
def test_the_value_that_does_not_fit_is_named(type, innocent, guilty):
    x = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
    x[2, 3] = innocent
    assert encode(x, f"gguf:{type}")[2, 3] == pytest.approx(innocent, 0.01, 0.1)
    x[20, 700] = guilty
    with pytest.raises(ValueError, match=r"at \[20, 700\], too large"):
        encode(x, f"gguf:{type}")


def write_tensor(number, shape, data):
    """The package knows neither all types nor Q8_1's size."""
    header = b"GGUF" + struct.pack("<IQQQ1sI2QIQ", 3, 1, 0, 1, b"w", 2, *shape[::-1], number, 0)
    Path("m.gguf").write_bytes(header.ljust(96, b"\0") + data.tobytes() + bytes(-data.size % 32))


@pytest.mark.parametrize("type", OTHER_TYPES)
def test_files(type):
    w, values = random_weight(type, 3, 256)
    write_tensor(sizes(type)[0], w.shape, w.tensors["data"])
    loaded = nl.load("m.gguf")
    assert loaded["w"].scheme == f"gguf:{type}"
    oracle.assert_same_bits(loaded["w"].decode(), values)
    nl.save("saved.gguf", loaded)
    assert Path("saved.gguf").read_bytes() == Path("m.gguf").read_bytes()


def test_f8_e4m3_is_a_dtype():
    data = np.arange(256, dtype="u1")
    write_tensor(43, (2, 128), data)
    expected = data.view(ml_dtypes.float8_e4m3fn).reshape(2, 128)
    oracle.assert_same_bits(nl.load("m.gguf")["w"], expected)


def test_a_future_type_is_copied():
    write_tensor(99, (2, 128), np.arange(64, dtype="u1"))
    assert nl.load("m.gguf")["w"].dtype == "type 99"
    run("convert m.gguf copy.gguf")
    assert Path("copy.gguf").read_bytes() == Path("m.gguf").read_bytes()
