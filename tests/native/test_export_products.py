"""Exported products on packed weights. Here they also meet Arm's two ways to multiply bytes."""

import numpy as np
import pytest

import ndlayout as nl
from tests.support.products import error, expected, random_weight

from .test_export import MACHINES, machine, run_in_c  # noqa: F401
from .test_export_calls import Library
from .test_export_extents import Exported

RNG = np.random.default_rng


def floats(data, shape):
    return np.frombuffer(data, "f4").reshape(shape)


@pytest.mark.parametrize(
    ("scheme", "tokens", "activations"),
    [
        ("gguf:Q4_K", 1, None),
        ("gguf:IQ4_NL", 7, "int8"),
        ("gguf:Q8_0", 1, "int8"),
        ("awq:group=32", 60, None),
        ("gguf:Q5_0", 2, None),
        ("bnb:nf4", 1, None),
    ],
)
def test_a_weights_tensors_are_parameters(machine, tmp_path, scheme, tokens, activations):  # noqa: F811
    options, *tools = machine
    w, x = random_weight(scheme, (40, 256), RNG(0)), RNG(1).standard_normal((tokens, 256), "f4")
    files = nl.export(
        tmp_path / "f", w, x, function=lambda w, x: w.linear(x, activations=activations), **options
    )
    read = [tensor for name, tensor in w.tensors.items() if "quant_" not in name]
    result = floats(run_in_c(files, [*read, x], 1, *tools), (tokens, 40))
    assert error(result, expected(w, x)) < (0.01 if activations else 2**-18)


def test_a_weight_that_is_built_in_with_parts_and_a_batch(tmp_path):
    w, x = (
        random_weight("gptq:bits=3", (96, 128), RNG(0)),
        RNG(1).standard_normal((5, 3, 128), "f4"),
    )
    f = Library(tmp_path, x, function=lambda x: (x @ w.T) @ w, batch=True)
    wanted = expected(w, expected(w, x), along_rows=True)
    assert error(floats(f.shares(7, x, 5, count=5)[0], x.shape), wanted) < 2**-18
    with pytest.raises(TypeError, match="is unpacked when it is wrapped"):
        nl.export(tmp_path / "g", w, x, function=lambda w, x: w.linear(x))
    with pytest.raises(ValueError, match="the batch cannot be left open"):
        nl.export(tmp_path / "g", x, function=lambda x: w.linear(x[::-1, 0]), batch=True)


@pytest.mark.parametrize("shuffled", [False, True])
def test_g_idx_is_a_parameter_only_if_it_is_read(tmp_path, shuffled):
    w = random_weight("gptq:group=32" + " shuffled" * shuffled, (32, 128), RNG(0))
    x, tensors = RNG(1).standard_normal((2, 128), "f4"), dict(w.tensors)
    f = Library(tmp_path, w, x, function=lambda w, x: w.linear(x))
    order = tensors.pop("g_idx")
    assert f(out := f.dirty("OUT0_BYTES"), *tensors.values(), *[order][:shuffled], x) == 0
    assert error(floats(out, (2, 32)), expected(w, x)) < 2**-18
    if shuffled:
        assert f(out, *tensors.values(), order + 1, x) != 0


def test_experts_are_checked(tmp_path):
    w, x = random_weight("gguf:Q4_0", (3, 16, 64), RNG(0)), RNG(1).standard_normal((2, 64), "f4")
    experts = np.int32([2, 0])
    f = Library(tmp_path, x, experts, function=lambda x, ids: w.linear(x, experts=ids))
    assert f(out := f.dirty("OUT0_BYTES"), x, experts) == 0
    assert error(floats(out, (2, 16)), expected(w, x, None, experts)) < 2**-18
    assert f(out := f.dirty("OUT0_BYTES"), x, experts + 1) != 0 and (out == 0xA5).all()


def test_an_open_number_of_tokens(tmp_path):
    w = random_weight("gguf:Q4_0", (70, 64), RNG(0))
    example = np.zeros((8, 64), "f4")
    files = nl.export(tmp_path / "f", example, function=w.linear, extents={0: "tokens"})
    f = Exported(files, [2, 2])
    for tokens in 1, 2, 16, 17, 300:
        x = RNG(tokens).standard_normal((tokens, 64), "f4")
        status, (result,) = f([x], tokens)
        assert not status and error(floats(result, (tokens, 70)), expected(w, x)) < 2**-18
