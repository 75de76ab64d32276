"""Reductions agree with NumPy in every layout, and sums are more accurate than its float32."""

import tracemalloc

import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, dirty, disguised, holding
from tests.support.generate import SEEDS, choice

NAMES = "sum sum prod mean var std min max argmin argmax any all count_nonzero".split()  # noqa: SIM905


def terms(rng, name, shape, dtype):
    if name in ("any", "all"):
        return ((rng.random(shape) < choice(rng, [0.5, 0.01, 0])) ^ (name == "all")).astype(dtype)
    if dtype not in oracle.FLOATS:
        return generate.values(rng, shape, dtype) | dtype.type(name == "prod")
    if name == "prod":
        return (rng.choice([-1, 1], shape) * (1 + rng.standard_normal(shape) / 300)).astype(dtype)
    values = rng.standard_normal(shape)
    if "min" in name or "max" in name:  # with ties, zeros of both signs, and a few NaNs
        values = np.where(rng.random(shape) < choice(rng, [0, 0.002]), np.nan, np.round(values, 1))
    return values.astype(dtype)


def reference(name, logical, axes, keepdims):
    """Floats are reduced in float64."""
    wide = logical.astype(np.float64) if logical.dtype in oracle.FLOATS else logical
    if not name.startswith("arg"):
        return np.asarray(getattr(np, name)(wide, axis=axes, keepdims=keepdims))
    last = np.moveaxis(wide, sorted(axes), range(-len(axes), 0))
    found = np.asarray(
        getattr(np, name)(last.reshape(*last.shape[: wide.ndim - len(axes)], -1), -1)
    )
    return np.expand_dims(found, axes) if keepdims else found


def check_random_reduction(rng, engine):
    name, dtype = choice(rng, NAMES), choice(rng, [*oracle.COMPILED, *[np.dtype("f4")] * 5])
    shape = generate.shape(rng, most=choice(rng, [2_000, 20_000, 600_000]))
    axes = tuple(
        rng.permutation(len(shape))[: rng.integers(len(shape)) + (rng.random() < 0.95)].tolist()
    )
    keepdims, logical = rng.random() < 0.5, terms(rng, name, shape, dtype)
    x, expected = disguised(rng, logical), reference(name, logical, axes, keepdims)
    wanted = getattr(np, name)(np.ones(1, dtype), axis=0).dtype

    out, _ = holding(rng, np.zeros(expected.shape, wanted), generate.tag(rng, expected.ndim))
    nl.set_num_threads(1)
    report = nl.explain(getattr(nl, name), x, axes, keepdims=keepdims, out=out)
    context = f"{name} over {axes} of {x.layout}\n{report}"
    assert set(report.engines) == {engine} or "too irregular" in report, context
    assert_holds(out, np.asarray(out), context)
    results = [out]
    if rng.random() < 0.3:
        results.append(getattr(nl, name)(x, axes, keepdims=keepdims))
    for result in results:
        assert (result.shape, result.dtype) == (expected.shape, wanted), context
        if wanted not in oracle.FLOATS or name in ("min", "max"):
            assert np.array_equal(np.asarray(result).astype(expected.dtype), expected, True), (
                context
            )
            continue
        with np.errstate(over="ignore"):
            rounded = expected.astype(wanted).astype(np.float64)
        scale = reference(name, abs(logical.astype(np.float64)), axes, keepdims)
        scale = np.maximum(scale, abs(expected))
        info, actual = nl.finfo(wanted), np.asarray(result).astype(np.float64)
        has_runs = name in ("sum", "mean") and wanted.itemsize <= 4  # of 16 terms in float32
        allowed = info.eps * np.maximum(abs(expected), info.smallest_normal)
        allowed += (4 * 2.0**-24 if has_runs else 1e-11) * scale
        assert np.all((abs(actual - expected) <= allowed) | (actual == rounded)), context

    first = np.array(out)
    nl.set_num_threads(choice(rng, [2, 3, 8]))
    getattr(nl, name)(x, axes, keepdims=keepdims, out=out)
    oracle.assert_same_bits(out, first, context)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_reductions(engine, seed):
    rng = np.random.default_rng(seed)
    for _ in range(14):
        check_random_reduction(rng, engine)


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_random_reductions_on_each_cpu(cpu, seed):
    rng = np.random.default_rng([seed, len(cpu)])
    for _ in range(7):
        check_random_reduction(rng, "jit")


@pytest.mark.parametrize("tag", ["abcd", "acdb", "aBcd16b"])
@pytest.mark.parametrize("axes", [None, (0, 2, 3), (1,), (0,)], ids=str)
def test_the_bits_of_a_sum_do_not_depend_on_the_threads(tag, axes):
    a = np.random.default_rng(0).standard_normal((6, 37, 45, 45))
    x, results = dirty(a, tag), []
    for threads in 1, 2, 7:
        nl.set_num_threads(threads)
        results.append(x.sum(axes).tobytes())
    assert len(set(results)) == 1
    np.testing.assert_allclose(x.sum(axes), a.sum(axes), atol=1e-9)


def test_padding_is_no_term(engine):
    assert float(nl.exp(dirty(np.zeros((1, 10), np.float32), "aB32b")).sum()) == 10
    x = dirty(-np.ones((1, 3, 1, 1), np.float32), "aBcd4b")
    assert [float(f(x)) for f in (nl.max, nl.mean, nl.prod, nl.argmax)] == [-1, -1, -1, 0]
    gapped = nl.from_physical(np.full(24, np.nan, np.float32), "ncnn", (2, 3, 3))
    gapped[...] = np.arange(18).reshape(2, 3, 3)
    assert float(gapped.sum()) == 153


@pytest.mark.parametrize("tag", ["ab", "ba", "Ab8a"])
def test_long_float32_reductions_lose_nothing(tag):
    assert nl.ones((20_000_000, 2), dtype="float32", layout=tag).mean(0).tolist() == [1, 1]
    columns = nl.full((10**6, 2), [100, -100], dtype="float32", layout=tag)
    assert columns.std(0).tolist() == [0, 0]


@pytest.mark.parametrize("count", [1000, 2**20, 2**20 + 1])
def test_a_variance_survives_a_large_mean_and_a_first_term_far_from_it(engine, count):
    a = np.random.default_rng(0).normal(1e4, 0.01, (count, 2)).astype(np.float32)
    a[0, 1] = -3e7
    np.testing.assert_allclose(nl.var(a, axis=0), a.var(0, np.float64), 2**-22)


def test_narrow_terms_have_wide_totals(engine):
    assert float(nl.ones(1000, dtype="bfloat16").sum()) == 1000
    assert float(nl.full(1000, 60000, dtype="float16").mean()) == 60000
    assert int(nl.full(1000, 127, dtype="int8").sum()) == 127000
    assert nl.arange(12).reshape(2, 2, 3).mean((0, 1)).tolist() == [4.5, 5.5, 6.5]


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float32", "float64"])
def test_positions_along_a_long_axis(engine, dtype):
    a = np.ones((2, 70_001), dtype)
    a[0, [4097, 69_000]], a[1, -1], a[1, 1024] = 5, 5, 0
    x = nl.asarray(a)
    assert x.argmax(1).tolist() == [4097, 70_000]
    assert int(x.argmin()) == 70_001 + 1024
    assert int(x.T.argmax()) == 2 * 4097


def test_many_results_of_a_ragged_axis_need_little_scratch_memory():
    from ndlayout._cpu.plan import SCRATCH_BYTES, Plan
    from ndlayout._expr import Expr, Op, load
    from ndlayout._llvm import host

    a = np.random.default_rng(0).integers(0, 100, (3, 9, 500, 333)).astype(np.int8)
    x = dirty(a, "aBcd4b")
    assert_holds(x.sum(1, keepdims=True), a.sum(1, keepdims=True))
    total = Expr(Op.SUM, np.dtype("i8"), load(0, np.dtype("i8")))
    plan = Plan((total,), [nl.Layout("C", (3, 1, 500, 333)), x.layout], host.target())
    assert 0 < plan.scratch_bytes <= SCRATCH_BYTES


def test_the_numpy_engine_works_in_slabs(set_variable):
    set_variable("NDLAYOUT_ENGINE", "numpy")
    x = nl.ones((4, 20, 200, 200), dtype="float32", layout="nChw16c")
    tracemalloc.start()
    variance = x.var((0, 2, 3))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert variance.tolist() == [0] * 20 and peak < 8 << 20


def test_dtype_out_and_correction(engine):
    a = np.array([[100, 100, 3], [1, 0, 2]], np.int8)
    x = dirty(a, "aB2b")
    for dtype in "int8", "float32", bool, complex:
        assert_holds(x.sum(1, dtype), a.sum(1, dtype))
    assert_holds(x.mean(0, "float16"), a.mean(0, "float16"))
    assert_holds(x.var(1, ddof=1), np.asarray(nl.var(x, axis=1, correction=1)))
    np.testing.assert_allclose(x.std(1, ddof=1), a.std(1, ddof=1))
    out = np.zeros((), np.float64)
    assert nl.sum(np.array([2**24, 1], np.float32), out=out) is out and out == 2**24 + 1
    assert nl.sum(np.array([2**62] * 2), out=out) == 2.0**63
    assert (x > 1).sum(0, out=np.zeros(3, np.uint8)).tolist() == [1, 1, 2]
    assert nl.sum(x, 0, out=x[1], dtype="int8").tolist() == [101, 100, 5]


def test_complex_numbers():
    a = np.array([[1 + 2j, 3 - 1j, 3 + 1j], [0, 1j, -2]], np.complex64)
    for name in "sum", "prod", "mean", "var", "max", "argmin", "all":
        result, expected = getattr(dirty(a, "aB2b"), name)(1), getattr(a, name)(1)
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, 1e-6)


def test_result_layouts():
    x = nl.ones((2, 20, 3, 3), layout="nChw8c")
    assert x.sum((2, 3), keepdims=True).layout == nl.Layout("nChw8c", (2, 20, 1, 1))
    assert x.sum(0).layout == nl.Layout("C", (20, 3, 3))
    assert x.max(0, layout="hwc").layout == nl.Layout("hwc", (20, 3, 3))
    assert isinstance(x.sum(), nl.Array) and x.sum().shape == ()


def test_empty_arrays(engine):
    x = nl.zeros((0, 3), dtype="float32", layout="aB2b")
    assert (x.sum(0).tolist(), x.prod(0).tolist()) == ([0] * 3, [1] * 3)
    assert np.isnan(x.mean(0)).all() and x.all() and not x.any()
    assert x.max(1).shape == x.argmax(1).shape == (0,)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda x: x.sum((0, -2)), ValueError, "repeated"),
        (lambda x: x.sum(0.5), TypeError, "0.5"),
        (lambda x: x[:0].max(0), ValueError, r"no maximum.*\(0, 3\)"),
        (lambda x: x[:0].argmin(), ValueError, "no minimum"),
        (lambda x: x.sum(0, out=x), ValueError, r"\(3,\).*\(2, 3\)"),
        (lambda x: x.mean(0, out=x[0]), TypeError, "float64.*int64"),
        (lambda x: x.var(ddof=1, correction=1), ValueError, "not both"),
    ],
)
def test_bad_calls_write_nothing(call, error, words):
    x = nl.asarray(np.arange(6).reshape(2, 3))
    with pytest.raises(error, match=words):
        call(x)
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("name", ["sum", "max", "var", "argmax", "any"])
@pytest.mark.parametrize("axis", [None, 0, -2])
def test_the_highest_rank(engine, name, axis):
    a = (np.arange(2**16) % 251).astype("f4").reshape((2, 1) * 16)
    np.testing.assert_allclose(getattr(nl.asarray(a), name)(axis), getattr(a, name)(axis), 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_runs_in_float32_neither_overflow_nor_round_equal_terms(cpu, axis):
    huge = np.full((300, 2100), 3e38, "f4")
    assert (np.asarray(nl.mean(huge, axis)) == huge[0, 0]).all()
    assert (np.asarray(nl.mean(huge / 7e37, axis)) == (huge / 7e37)[0, 0]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("length", [37, 1100, 2243])
def test_a_ragged_sum_of_16_bit_floats_is_exact_where_float32_is(cpu, dtype, length):
    whole = np.random.default_rng(length).integers(-100, 100, (40, length + 5))
    x = nl.asarray(whole).astype(dtype)
    x[:, length:] = float("nan")  # just past each row
    assert nl.sum(x[:, :length], 1, dtype="f4").tolist() == whole[:, :length].sum(1).tolist()
    largest = nl.full((40, length), float(nl.finfo(x.dtype).max), dtype=dtype)
    assert nl.mean(largest, 1).tolist() == largest[:, 0].tolist()


@pytest.mark.parametrize("shape", [(37, 18), (999, 16)])
def test_a_nan_changes_no_bit_of_another_sum(cpu, shape):
    clean = np.random.default_rng(0).random(shape, "f4")
    spoilt = np.where(np.arange(shape[1]) % 4 == 0, np.float32("nan"), clean)
    sums, others = (np.asarray(nl.sum(values, 0)) for values in (clean, spoilt))
    assert np.array_equal(np.isnan(others), np.isnan(spoilt[0]))
    assert np.array_equal(sums[~np.isnan(others)], others[~np.isnan(others)])


def test_a_long_variance_of_close_terms_is_from_their_exact_mean(jit):
    x = np.float32(1) + np.resize(np.float32([0, 1, 0, 0, 1]) * 2**-23, 1_500_000)
    assert nl.var(x).item() == pytest.approx(x.var(dtype="f8"), 1e-6, 0)
