"""`encode(x, like=w)` changes only what the new values call for."""

import tempfile

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._files.encoding import Encoder, largest_magnitude
from ndlayout._files.tensors import Tensor
from ndlayout.weights import _filling, encode, wrap
from tests.support.weights import assert_same_tensors, rms, weight

X = weight((32, 256), outlier=0.3)
GROUPED = [
    "gptq:bits=3,group=32",
    "gptq:bits=8,group=32,borrow=1",
    "awq:bits=5,group=32",
    "compressed-tensors:bits=4,group=32",
    "onnx:MatMulNBits,bits=4,group=32",
    "modelopt:int4,group=32",
    "mlx:bits=8,group=32",
    "mlx:nvfp4",
    "bnb:fp4,block=32",
    "bnb:int8",
    "int8:block=1x32,sym=0",
    "fp8:block=2x32",
    "mxfp4",
    "mxfp8:tiled=1",
    "nvfp4",
]


@pytest.mark.parametrize("scheme", [*GROUPED, "gguf:Q8_0", "gguf:Q4_K"])
def test_only_what_changes_is_encoded(monkeypatch, scheme):
    monkeypatch.setattr(_filling, "SLAB", 1)
    w = encode(X.astype("bfloat16"), scheme)
    values = np.asarray(w.decode())
    for dtype in "float32", "bfloat16":
        assert_same_tensors(encode(w.decode(dtype), like=w), w)

    x = values.copy()
    x[0, 3], x[20, 70], x[9, :16] = 0.01, -0.25, x[9, 15::-1]  # the first was among zeros
    new = np.asarray(encode(x, like=w).decode())
    assert abs(new[0, 3] - 0.01) < 0.002 and abs(new[20, 70] + 0.25) < 0.04
    same = np.setdiff1d(np.arange(32), [0, 1, 9, 20, 21])
    assert np.array_equal(new[same], values[same]) and np.array_equal(w.decode(), values)
    assert scheme not in GROUPED or np.array_equal(new[9], x[9])  # it only needed other codes

    x[20, 70] = np.nan
    with pytest.raises(ValueError, match=r"nan at \[20, 70\]"):
        encode(x, like=w)


@pytest.mark.parametrize("scheme", ["gptq:bits=8,sym=1", "int8", "mxfp4", "gguf:Q4_0"])
def test_codes_that_encoding_would_not_choose_are_kept(scheme):
    tensors = encode(X, scheme).tensors
    codes = next(iter(tensors.values())).view("u1").reshape(-1, 2 if "Q" not in scheme else 18)
    codes[:, -2:] = np.random.default_rng(0).integers(0, 256, (len(codes), 2))
    w = wrap(scheme, tensors, X.shape)
    x = np.asarray(w.decode("bfloat16")).copy()
    x[3, :32] = 0
    new = encode(x, like=w)
    assert not new[3][:32].any() and new[4:].tobytes() == w[4:].tobytes()


def test_a_type_that_is_only_read_can_stay_as_it_is():
    data = np.random.default_rng(0).integers(0, 64, (4, 66), "u1")
    w = wrap("gguf:IQ2_XXS", {"data": data}, (4, 256))
    assert_same_tensors(encode(w.decode("bfloat16"), like=w), w)
    with pytest.raises(ValueError, match="read but not encoded"):
        encode(w.decode() * 2, like=w)


def test_shuffled_groups_and_symmetry_are_kept():
    tensors = encode(X, "gptq:group=96,sym=1").tensors
    np.random.default_rng(0).shuffle(order := tensors["g_idx"])
    w = wrap("gptq:group=96", tensors, X.shape)
    x = np.asarray(w.decode()).copy()
    x[5, 200] = 3
    new = encode(x, like=w)
    assert abs(new[5, 200] - 3) < 0.21 and rms(new[5] - x[5]) < 0.05
    assert np.argwhere(new.tensors["scales"] != tensors["scales"]).tolist() == [[order[200], 5]]
    assert all(np.array_equal(new.tensors[name], tensors[name]) for name in ("qzeros", "g_idx"))


def test_what_is_refused():
    w = encode(X, "nvfp4")
    for call, message in [
        (lambda: encode(X * 2, like=w), r"0\.6 at \[2, 40\], beyond.*anew"),
        (lambda: encode(X[:8], like=w), r"\(8, 256\), but like= has \(32, 256\)"),
        (lambda: encode(X, "nvfp4", like=w), "either a scheme, or like="),
        (lambda: encode(X), "either a scheme, or like="),
        (lambda: encode(X, like=X), "must be an Encoded"),
        (lambda: encode(X * 1e9, like=encode(X, "awq")), "too large for the scales"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.fixture
def encoder():
    with tempfile.TemporaryFile() as file:
        yield Encoder(file)


def as_tensor(x):
    return Tensor.of(x if isinstance(x, nl.weights.Encoded) else nl.asarray(x))


@pytest.mark.parametrize("scheme", ["gptq:bits=3", "bnb:nf4", "bnb:int8", "gguf:Q8_0"])
def test_the_same_into_a_file(encoder, scheme):
    w = encoder.encoded(as_tensor(X), scheme).weight
    assert_same_tensors(w.encoded(), encode(X, scheme))
    x = X * np.linspace(0.5, 2, 32, dtype="f4")[:, None]
    new = encoder.encoded_like(as_tensor(x), w).weight
    assert_same_tensors(new.encoded(), encode(x, like=w.encoded()))


@pytest.mark.parametrize(
    ("scheme", "name", "scale"),
    [("nvfp4", "weight_global_scale", 448 * 6 / 0.3), ("fp8", "weight_scale", 0.3 / 448)],
)
def test_weights_can_share_a_scale(encoder, scheme, name, scale):
    tensors = [as_tensor(X), as_tensor(X[8:])]
    peak = max(map(largest_magnitude, tensors))
    first, second = (encoder.encoded(t, scheme, peak=peak).weight.encoded() for t in tensors)
    assert first.tensors[name] == second.tensors[name] == pytest.approx(scale)
    assert np.array_equal(first[8:], second.decode())
    with pytest.raises(ValueError, match=r"peak=0\.1 must be finite, and at least 0\.3"):
        encoder.encoded(tensors[0], scheme, peak=0.1)
