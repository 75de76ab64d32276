"""Quantising, decoding and preprocessing are replayed whole, and still read each call's values."""

import logging
import types

import numpy as np
import pytest
import torch

import ndlayout as nl
from ndlayout import _core
from tests.support.kernels import forget_calls, python_calls, replay_off

FUSED = {
    "linear": nl.fuse(lambda w, x: (w.decode() * x).sum(-1)),
    "embed": nl.fuse(lambda w, rows: w[rows] * 2),
    "dynamic": nl.fuse(lambda x: nl.quantize(x, *nl.choose_scale(x, axis=0), axis=0)),
    "doubled": nl.fuse(lambda image: nl.image.to_tensor(image, size=8) * 2),
    "shrunk": nl.fuse(lambda tensor: nl.image.resize(tensor, 4) + 1),
    "best": nl.fuse(lambda x: nl.top_k(x * 2, 2).values),
}
CALLS = """
    nl.quantize(x, 0.1); nl.quantize(plain, scale=0.1, zero_point=3); nl.dequantize(codes, 0.5, -3)
    nl.quantize(x, scales, zeros, axis=0); nl.quantize(x, nl_scales, axis=0, out=codes)
    nl.dequantize(codes, scales[:, None], axis=1, block_size=64); nl.choose_scale(x, axis=0)
    w.decode(); w.decode('float16', layout='F'); w.decode(out=plain); nl.top_k(x, 3)
    to_tensor(image); to_tensor(image, size=8, mean=mean, std=[0.2, 0.3, 0.4]); to_tensor(frame)
    to_tensor([frame, frame], size=8); to_tensor(yuv, pixel='nv12'); from_tensor(tensor)
    resize(tensor, 4); linear(w, x); embed(w, rows); dynamic(x); doubled(image); doubled(frame)
    shrunk(tensor); best(x); w.linear(plain, scales); wide.linear(x, activations='int8')
    wide.matmul(gradient); stack.linear(plain[0], experts=rows)
"""


def variables(seed):
    """Scales and levels stay the same, and all else differs."""
    rng = np.random.default_rng(seed)
    x, yuv = rng.standard_normal((4, 64), np.float32), rng.integers(256, size=(24, 16), dtype="u1")
    scales = np.array([0.1, 0.2, 0.3, 0.4], np.float32)
    return {
        "nl": nl,
        "x": nl.asarray(x),
        "plain": x * 2,
        "codes": nl.quantize(x, 0.05),
        "scales": scales,
        "nl_scales": nl.asarray(scales.copy()),
        "zeros": np.arange(4, dtype=np.int8),
        "w": nl.weights.encode(x, "gguf:Q4_0"),
        "wide": nl.weights.encode(np.tile(x, (4, 1)), "gptq:group=32"),
        "stack": nl.weights.encode(np.tile(x, (4, 4, 1)), "gguf:Q4_0"),
        "gradient": x[0, :16],
        "rows": rng.integers(4, size=3),
        "image": rng.integers(256, size=(12, 10, 3), dtype="u1"),
        "mean": np.array([0.4, 0.5, 0.6]),
        "yuv": yuv,
        "frame": nl.image.Frame("nv12", (yuv[:16], yuv[16:])),
        "tensor": rng.random((1, 3, 8, 8), np.float32),
        **{name: getattr(nl.image, name) for name in ("to_tensor", "from_tensor", "resize")},
        **FUSED,
    }


@pytest.mark.parametrize("text", CALLS.strip().replace("\n    ", "; ").split("; "))
def test_a_repeated_call_does_not_enter_python(jit, text):
    first, later, again, twin = (eval(f"lambda: {text}", variables(n)) for n in (1, 2, 3, 3))
    forget_calls()
    assert python_calls(first)
    assert python_calls(later) == []
    with replay_off():
        expected = twin()
    np.testing.assert_array_equal(again(), expected, strict=True)


@pytest.mark.parametrize("make", [np.asarray, nl.asarray, torch.from_numpy])
def test_scales_that_change_in_place_are_read_and_checked(engine, make):
    x, scales, zeros = np.array([[6.0], [12.0]], "f4"), np.ones(2, "f4"), np.zeros(2, "i1")
    given, out = (make(scales), make(zeros)), np.zeros((2, 1), "i1")
    for scale, zero in (1, 0), (1, 0), (2, 0), (3, 5), (1, 0), (3, 5):
        scales[1], zeros[0] = scale, zero
        assert nl.quantize(x, *given, axis=0, out=out) is out
        assert out.tolist() == [[6 + zero], [12 // scale]]
    scales[1] = 0
    for _ in range(2):
        with pytest.raises(ValueError, match=r"scale\[1\] is 0"):
            nl.quantize(x, *given, axis=0, out=out)
        assert out.tolist() == [[11], [4]]


def test_a_new_scale_takes_no_new_tape():
    x = nl.asarray([12.0, -24.0])
    for _ in range(2):
        nl.quantize(x, scale=1.0, zero_point=1)
    before = _core.tape_bytes()
    for n in 2, 3, 4:
        assert nl.quantize(x, scale=float(n), zero_point=n).tolist() == [12 / n + n, -24 / n + n]
    assert _core.tape_bytes() == before


def test_a_scale_of_zero_keeps_its_sign():
    codes = nl.ones(1, dtype="int8")
    for scale in 1.0, 0.0, -0.0, 0.0, -0.0:
        assert np.asarray(nl.dequantize(codes, scale)).tobytes() == np.float32(scale).tobytes()


def test_levels_that_change_in_place_are_read():
    image, mean = np.full((2, 2, 3), 10, np.uint8), np.zeros(3)
    for level in 0, 0, 4, 0, 7:
        mean[1] = level
        tensor = nl.image.to_tensor(image, scale=1, mean=mean)
        assert tensor[0, :, 0, 0].tolist() == [10, 10 - level, 10]


def test_new_boxes_take_no_new_tapes():
    image = np.arange(64, dtype=np.uint8).reshape(8, 8)
    options = {"pixel": "gray", "order": "gray", "scale": 1, "size": 2}
    for _ in range(2):
        nl.image.to_tensor(image, roi=(0, 0, 2, 2), **options)
    before = _core.tape_bytes()
    for n in range(1, 5):
        tensor = nl.image.to_tensor(image, roi=(n, 0, n + 2, 2), **options)
        assert np.asarray(tensor)[0, 0].tolist() == image[:2, n : n + 2].tolist()
    assert _core.tape_bytes() == before


def test_a_view_at_an_odd_column_is_refused_after_one_at_an_even_column():
    whole = np.zeros((6, 8), np.uint8)
    for _ in range(2):
        nl.image.to_tensor(whole[:, 2:6], pixel="nv12")
    with pytest.raises(ValueError, match="odd column"):
        nl.image.to_tensor(whole[:, 1:5], pixel="nv12")


def test_weights_and_frames_of_one_shape_are_told_apart():
    x = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    data = nl.weights.encode(x, "gguf:Q4_0").tensors
    weights = [nl.weights.wrap(scheme, data, x.shape) for scheme in ("gguf:Q4_0", "gguf:IQ4_NL")]
    planes = np.full((2, 2), 100, np.uint8), np.full((1, 2), 60, np.uint8)
    frames = [nl.image.Frame("nv12", planes, matrix=matrix) for matrix in ("bt601", "bt709")]
    for function, operands in (nl.weights.Encoded.decode, weights), (nl.image.to_tensor, frames):
        with replay_off():
            expected = [function(operand).tolist() for operand in operands]
        assert expected[0] != expected[1]
        assert [function(operand).tolist() for operand in operands * 2] == expected * 2


def test_a_weight_knows_its_bytes_in_a_fused_function():
    w = nl.weights.encode(np.ones((2, 32), np.float32), "gguf:Q4_0")
    for function, factor in (
        (nl.fuse(lambda w: w.decode() * w.nbytes), 36),
        (nl.fuse(lambda w: w.decode() * w.bits_per_value), 4.5),
    ):
        for _ in range(3):
            assert function(w).tolist() == [[factor] * 32] * 2
    with pytest.raises(TypeError, match="fused function's copy"):
        nl.fuse(lambda w: w.decode() * len(w.tensors))(w)


def test_a_fused_function_leaves_the_callers_weights_and_frames_in_what_it_changes():
    @nl.fuse
    def step(state, frame):
        state["seen"] = frame, state["weight"]
        return state["weight"].decode()

    w = nl.weights.encode(np.ones((2, 32), np.float32), "gguf:Q4_0")
    frame = nl.image.Frame("gray", np.zeros((2, 2), np.uint8))
    for _ in range(3):
        step(state := {"weight": w, "layers": (layers := [w])}, frame)
        assert state["layers"] is layers and layers[0] is w
        assert state["weight"] is w and state["seen"][0] is frame and state["seen"][1] is w


@pytest.mark.parametrize("mean", [1j, np.complex64(1j), np.full(3, 1j), [np.complex128(1j)] * 3])
def test_complex_levels_are_refused(mean):
    with pytest.raises(TypeError, match="mean must be a real number"):
        nl.image.to_tensor(np.zeros((2, 2, 3), np.uint8), mean=mean)


MODEL, TABLE, COUNTS = types.SimpleNamespace(gain=2), np.ones(3), []


def _logs(x):
    logging.getLogger("model").debug("running")
    return x + 1


def _rebinds(x):
    global COUNTS
    COUNTS = []
    return x + 1


@pytest.mark.parametrize(
    ("function", "extra", "reason"),
    [
        (lambda x: x * MODEL.gain, (), "in every call: MODEL is of the class SimpleNamespace"),
        (lambda x, m: x * m.gain, (MODEL,), "in every call: an argument is of the class Simple"),
        (lambda x, y: x + y, (torch.ones(3),), "in every call: an argument is of the class Tensor"),
        (_logs, (), "in every call: it reads the attribute .debug"),
        (_rebinds, (), "in _rebinds, may have an effect (STORE_GLOBAL)"),
        (lambda x: x + logging.INFO, (), "in every call: it uses logging,"),
        (lambda x: x + TABLE * 2, (), "in every call: it computes on outside arrays alone"),
        (lambda x, n: x[:n] * 2, (2,), "again for each new value of a number"),
        (lambda x, n: x * TABLE + n, (2,), None),
    ],
)
def test_explain_says_when_a_body_runs_again(function, extra, reason):
    fused, x = nl.fuse(function), nl.ones(3)
    for _ in range(4):
        text = nl.explain(fused, x, *extra)
        assert reason in text if reason else "body" not in text
        fused(x, *extra)
    reruns = "fuse.<locals>.fused" in python_calls(lambda: fused(x, *extra))
    assert reruns == ("in every call" in text)
