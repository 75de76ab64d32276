"""Products on packed weights, against decoding on the host and a product in float64."""

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from tests.support.gpu import REAL
from tests.support.products import SCHEMES, error, expected, ragged_shape, random_weight, seeded

pytestmark = pytest.mark.usefixtures("gpu", "quiet_oracle")

BOUND = 2**-18


def there(values):
    return nl.asarray(values, device="cuda")


def back(x):
    assert x.device == "cuda:0"
    return np.asarray(x.to_device("cpu"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_on_ragged_shapes(scheme):
    rng = seeded(scheme)
    host = random_weight(scheme, ragged_shape(scheme, rng), rng)
    for tokens in (1, 2, 7) if REAL else (1,):
        x = rng.standard_normal((tokens, host.shape[1]), "f4")
        assert error(back(host.to_device("cuda").linear(there(x))), expected(host, x)) < BOUND


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16])
@pytest.mark.parametrize("tokens", [2, 11])
def test_tiles_of_tokens_with_a_bias_at_any_alignment(dtype, tokens):
    rng = seeded(tokens)
    host = random_weight("gguf:Q5_0", (45, 2080), rng)
    x, bias = (rng.standard_normal(shape).astype(dtype) for shape in [(tokens, 2083), 47])
    w, part = host.to_device("cuda"), np.s_[:, tokens % 2 : 2080 + tokens % 2]
    x_there, x = there(x)[part], x[part]
    out, wanted = nl.empty((tokens, 45), dtype="f4", device="cuda"), expected(host, x, bias[2:])
    assert error(back(w.linear(x_there, there(bias)[2:], out=out)), wanted) < BOUND
    assert np.array_equal(back(w.linear(x_there, there(bias)[2:])), back(out).astype(dtype))


def test_it_is_one_kernel_with_its_bias():
    w, x = (
        random_weight("gguf:Q4_K", (32, 512), seeded()).to_device("cuda"),
        np.ones((3, 512), "f2"),
    )
    plan = str(nl.explain(w.linear, there(x), there(x[0, :32])))
    assert plan.count("on cuda:0") == plan.count("products, on cuda:0") == 1


def test_along_rows_and_few_rows():
    rng = seeded()
    host, x = random_weight("awq", (8, 256), rng), rng.standard_normal((3, 256), "f4")
    y = (w := host.to_device("cuda")).linear(there(x))
    assert error(back(y), expected(host, x)) < BOUND
    assert error(back(y @ w), expected(host, back(y), along_rows=True)) < BOUND
    with pytest.raises(ValueError, match="on cpu and cuda:0"):
        w.linear(x)


def test_experts_and_stacks():
    rng = seeded()
    host, x = random_weight("compressed-tensors", (2, 32, 256), rng), np.ones((3, 1, 256), "f4")
    x *= rng.standard_normal(x.shape)
    w, bias, experts = host.to_device("cuda"), x[:2, 0, :32], np.array([[1, 0], [0, 0], [1, 1]])
    y = w.linear(there(x), there(bias), experts=there(experts))
    assert error(back(y), expected(host, x, bias, experts)) < BOUND
    assert error(back(w.linear(there(x[0]))), expected(host, x[0])) < BOUND
    with pytest.raises(IndexError, match="expert 2 is out of range"):
        w.linear(there(x), experts=there(experts * 2)).tolist()
