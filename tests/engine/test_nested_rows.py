"""Reductions and what follows along their rows, in one kernel."""

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout._cpu import plan
from ndlayout._llvm.target import Memory
from tests.support import oracle
from tests.support.arrays import assert_holds, holding
from tests.support.generate import SEEDS, choice
from tests.support.kernels import forget_calls, python_calls


@pytest.fixture
def streaming(monkeypatch):
    """Arrays count as large from 20,000 bytes."""
    monkeypatch.setattr(plan, "STREAM_BYTES", 1)
    monkeypatch.setattr(Memory, "cached_bytes", 20_000)
    monkeypatch.setattr(Memory, "near_bytes", 20_000)
    monkeypatch.setattr(Memory, "streams_well", True)
    monkeypatch.setattr(Memory, "buffers_well", True)
    monkeypatch.setattr(Memory, "interleaves_pages", True)
    forget_calls()
    yield
    forget_calls()


def centred(x, y, axis=-1):
    """The remainder is kept for the last phase."""
    shifted = x - x.max(axis, keepdims=True)
    return shifted * y + (shifted % 7).sum(axis, keepdims=True, dtype=x.dtype) - shifted % 7


def with_its_totals(x, y, axis=-1):
    low, high = (x + y).min(axis, keepdims=True), x.max(axis, keepdims=True)
    return x + y, x > high - low, (high - low).squeeze(axis)


def marked(x, y, axis=-1):
    return np.where((x > y).any(axis, keepdims=True), x, y) + x.argmax(axis, keepdims=True)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("function", [centred, with_its_totals, marked])
def test_integers_are_numpys(cpu, streaming, function, seed):
    rng, fused = np.random.default_rng([seed, len(function.__name__)]), nl.fuse(function)
    dtype = choice(rng, ["i1", "i2", "i4", "i8"])
    for turn in range(12):
        rows, length = int(rng.integers(1, 70)), int(rng.integers(32, choice(rng, [130, 700])))
        a = rng.integers(-99, 99, (2, rows + turn % 2, length + turn % 3), dtype)
        x = holding(rng, a, "abc")[0][:, :rows, :length]
        a, b = a[:, :rows, :length], rng.integers(-99, 99, length, dtype)
        nl.set_num_threads(choice(rng, [1, 2, 5]))
        assert "phases" in nl.explain(fused, x, b)
        results, expected = fused(x, b), function(a, b)
        for pair in zip(results, expected) if type(expected) is tuple else [(results, expected)]:
            oracle.assert_same_bits(*pair)
        if function is centred:
            out = holding(rng, a, "abc")[0]
            assert_holds(fused(x, b, out=out), expected)
            assert "phases" in nl.explain(fused, x, b, out=x)
            oracle.assert_same_bits(x, expected)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("function", [centred, with_its_totals, marked])
def test_integers_across_rows_are_numpys(cpu, streaming, function, seed):
    rng = np.random.default_rng([seed, len(function.__name__), 1])
    fused = nl.fuse(lambda x, y: function(x, y, 1))
    dtype, block = choice(rng, ["i1", "i2", "i4", "i8"]), choice(rng, [1, 1, 2, 8, 16, 32])
    layout = f"aBc{block}b" if block > 1 else "abc"
    for turn in range(12):
        length = block * int(rng.integers(2, 12))
        rows = int(rng.integers(64, 3000 // block + 99))
        a = rng.integers(-99, 99, (1 + turn % 3, length, rows & -choice(rng, [1, 64])), dtype)
        b = rng.integers(-99, 99, (length, 1), dtype)
        x = holding(rng, a, layout)[0]
        nl.set_num_threads(choice(rng, [1, 2, 5]))
        assert "across rows" in nl.explain(fused, x, b)
        results, expected = fused(x, b), function(a, b, 1)
        for pair in zip(results, expected) if type(expected) is tuple else [(results, expected)]:
            oracle.assert_same_bits(*pair)
        if function is centred:
            out = holding(rng, a, layout)[0]
            assert_holds(fused(x, b, out=out), expected)
            assert "across rows" in nl.explain(fused, x, b, out=x)
            oracle.assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16])
@pytest.mark.parametrize("layout", ["abc", "aBc8b"])
def test_softmax_across_any_number_of_rows(cpu, streaming, layout, dtype):
    rng = np.random.default_rng(0)
    for rows in *range(32, 66), *range(1020, 1040), 9001:
        values = (rng.standard_normal((2, 40, rows)) * 9).astype(dtype)
        values[0, -1, 1], values[0, 0, -1], values[1, 7, -2] = np.nan, np.inf, -np.inf
        x = nl.asarray(values).to(layout)
        nl.set_num_threads(1)
        assert_is_softmax(result := np.asarray(nl.softmax(x, 1)), values)
    nl.set_num_threads(5)
    assert "across rows, streaming" in nl.explain(nl.softmax, x, 1)
    assert np.asarray(nl.softmax(x, 1)).tobytes() == result.tobytes()


def assert_is_softmax(result, values):
    with np.errstate(invalid="ignore"):
        wide = values.astype("f8")
        grown = np.exp(wide - wide.max(1, keepdims=True))
    exact = grown / grown.sum(1, keepdims=True)
    # Rounding the difference to float32 costs up to 2^-18 of its exponential.
    tolerance = {2: 2**-8, 4: 2**-17, 8: 2**-45}[values.itemsize]
    np.testing.assert_allclose(result.astype("f8"), exact, tolerance, 1e-37)


@pytest.mark.parametrize("dtype", ["f4", "f8", ml_dtypes.bfloat16])
def test_softmax_of_every_ragged_length(cpu, streaming, dtype):
    rng = np.random.default_rng(0)
    for length in *range(32, 132), 197, 5000:
        values = (rng.standard_normal((45, length)) * 9).astype(dtype)
        values[1, -1], values[2, 0], values[3, length // 2], values[4] = np.nan, np.inf, -np.inf, 7
        nl.set_num_threads(1)
        assert_is_softmax(result := np.asarray(nl.softmax(values, 1)), values)
    nl.set_num_threads(5)
    assert "3 phases" in nl.explain(nl.softmax, values, 1)
    assert np.asarray(nl.softmax(values, 1)).tobytes() == result.tobytes()
    assert not python_calls(lambda: nl.softmax(values, 1))


def test_a_layer_norm_keeps_its_digits_far_from_zero(cpu):
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), x.var(-1, keepdims=True)

    values = (np.random.default_rng(0).standard_normal((30, 777)) + 1e6).astype("f4")
    assert "phases" in nl.explain(nl.fuse(norm), values)
    np.testing.assert_allclose(nl.fuse(norm)(values)[1], norm(values.astype("f8"))[1], 2**-22)


def test_runs_that_overflow_float32_are_added_in_float64(cpu):
    values = np.full((3, 200), 3e38, "f4")
    centre = nl.fuse(lambda x: x - x.mean(-1, keepdims=True))
    assert "phases" in nl.explain(centre, values)
    assert not np.asarray(centre(values)).any()


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize(("scales", "axis"), [((90, 1), 1), ((80,), 1), ((80,), 0)])
def test_values_may_pass_through_a_packed_dtype(jit, dtype, scales, axis):
    def function(x, scale):
        rounded = (x * scale).astype(dtype).astype("f4")
        return rounded - rounded.max(axis, keepdims=True)

    rng = np.random.default_rng(0)
    args = rng.uniform(-2, 2, (90, 80)).astype("f4"), rng.uniform(-2, 2, scales).astype("f4")
    assert "phases" in nl.explain(nl.fuse(function), *args)
    np.testing.assert_array_equal(nl.fuse(function)(*args), function(*args))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((4096, 1000), "ab"), ((1, 21, 512, 512), "abcd"), ((1, 256, 128, 128), "aBcd16b")],
)
def test_each_of_64_threads_finds_rows(shape, layout):
    nl.set_num_threads(64)
    x = nl.zeros(shape, dtype="f4", layout=layout)
    assert "rows, threads: 64" in nl.explain(nl.softmax, x, 1)
