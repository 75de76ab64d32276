"""`encode(importance=)`: the error that it is meant to lower, and what it refuses."""

import numpy as np
import pytest

from ndlayout.weights import encode

WEIGHED = [
    *(f"gguf:{type}" for type in ("Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ4_NL")),
    *(f"gguf:{type}" for type in ("Q4_0", "Q5_1", "Q8_0", "TQ2_0", "MXFP4")),
    *("gptq:group=32", "awq:group=64", "compressed-tensors", "mlx"),
]


def weight_and_importance(shape=(32, 512)):
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, "f4"), rng.lognormal(0, 2, (*shape[:-2], shape[-1]))


def weighted_error(w, x, importance):
    return np.sum(np.square(np.asarray(w.decode()) - x) * importance[..., None, :])


@pytest.mark.parametrize("scheme", WEIGHED)
def test_it_lowers_the_weighted_error(jit, scheme):
    x, importance = weight_and_importance()
    plain, guided = encode(x, scheme), encode(x, scheme, importance=importance)
    assert (guided.scheme, guided.nbytes) == (plain.scheme, plain.nbytes)
    share = 0.95 if "MXFP4" in scheme else 0.9  # whose scales are powers of two
    assert weighted_error(guided, x, importance) < share * weighted_error(plain, x, importance)


def test_only_its_ratios_count(jit):
    x, importance = weight_and_importance()
    results = (encode(x, "gguf:Q4_0", importance=importance * 2.0**n) for n in (-200, 0, 200))
    assert len({w.tensors["data"].tobytes() for w in results}) == 1


def test_each_matrix_of_a_stack_has_its_own(jit):
    x, importance = weight_and_importance((3, 32, 512))
    importance[1] = 0  # an expert that no token reached
    stack = encode(x, "gguf:Q4_0", importance=importance).tensors["data"]
    for number, own in enumerate([importance[0], np.ones(512), importance[2]]):
        alone = encode(x[number], "gguf:Q4_0", importance=own)
        assert np.array_equal(stack[number], alone.tensors["data"])


def test_numpy_searches_a_table_of_levels(set_variable):
    set_variable("NDLAYOUT_ENGINE", "numpy")
    x, importance = weight_and_importance((33, 32))
    w = encode(x, "gguf:IQ4_NL", importance=importance)
    assert weighted_error(w, x, importance) < 0.01 * np.sum(x * x * importance)


@pytest.mark.parametrize(
    ("scheme", "importance", "words"),
    [
        ("gguf:Q4_K", np.ones(256), r"shape \(256,\).*\(512,\)"),
        ("gguf:Q4_K", np.zeros(512), "0 for every column"),
        ("gguf:Q4_K", np.where(np.arange(512) == 7, np.nan, 1), r"nan at \[7\]"),
        ("gguf:Q4_K", -np.ones(512), r"-1 at \[0\]"),
        ("bnb:nf4", np.ones(512), "no search"),
        ("gguf:IQ2_XS", np.ones(512), "IQ2_XS.*llama-quantize"),
    ],
)
def test_refusals(scheme, importance, words):
    with pytest.raises(ValueError, match=words):
        encode(weight_and_importance()[0], scheme, importance=importance)
