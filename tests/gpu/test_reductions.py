"""Reductions, softmax and norms on a GPU. The oracle is NumPy in float64."""

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._lower import reduction
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, disguised
from tests.support.generate import SEEDS, choice
from tests.support.gpu import REAL, fetched, layer_norm, mirrored

pytestmark = pytest.mark.usefixtures("gpu", "quiet_oracle", "scheduled_as_if_large")

BOUND = 2.0**-20  # of the sum of magnitudes
LARGE = 16 if REAL else 1


def on_gpu(values, layout=None):
    return nl.asarray(values).to(layout).to_device("cuda")


def back(x):
    return np.asarray(x.to_device("cpu"))


def _axes(rng, ndim):
    return tuple(np.flatnonzero(rng.integers(2, size=ndim)).tolist())


def _shape(rng):
    shape = generate.shape(rng, most=choice(rng, [300, 20_000, 20_000, 150_000]))
    return tuple(max(extent, 1) for extent in shape)


def _launches(call, *args):
    return sum("blocks: " in line for line in str(nl.explain(call, *args)).splitlines())


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_exact_reductions_of_any_layout(gpu, either_order, seed):
    rng = np.random.default_rng([seed, either_order])
    for _ in range(5):
        shape, name = _shape(rng), choice(rng, ["sum", "prod", "max", "min", "any", "argmax"])
        dtypes = oracle.INTEGERS if name in ("sum", "prod") else [*oracle.INTEGERS, *oracle.FLOATS]
        values = generate.values(rng, shape, choice(rng, dtypes))
        axes = _axes(rng, len(shape))
        options = {"axis": axes, "keepdims": bool(rng.integers(2))}
        if name == "argmax":
            options["axis"] = axes[0] if axes else None
        x = mirrored(gpu, rng, disguised(rng, values))
        result, expected = getattr(x, name)(**options), getattr(values, name)(**options)
        report = nl.explain(getattr(x, name), **options)
        assert result.dtype == expected.dtype and set(report.engines) == {"cuda"}
        assert np.array_equal(back(result), expected, equal_nan=True), report


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_sums_and_variances_of_any_layout_are_within_the_bound(gpu, either_order, seed):
    rng = np.random.default_rng([seed, either_order, 1])
    for _ in range(3):
        shape, centre = _shape(rng), choice(rng, [0, 0, 1e5])
        values = (centre + rng.standard_normal(shape)).astype("f4")
        axes, wide = _axes(rng, len(shape)), values.astype("f8")
        x = mirrored(gpu, rng, disguised(rng, values))
        tag = generate.tag(rng, len(shape))
        total = nl.sum(x, axes, keepdims=True, layout=tag)
        error = abs(back(total) - wide.sum(axes, keepdims=True))
        assert (error <= BOUND / 2 * abs(wide).sum(axes, keepdims=True)).all(), nl.explain(
            x.sum, axes
        )
        assert_holds(fetched(total), back(total))  # its padding
        np.testing.assert_allclose(back(x.var(axes)), wide.var(axes), BOUND, 0)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("axes", [0, 1, None])
def test_each_dtype_keeps_its_precision(dtype, axes):
    values = np.random.default_rng(0).uniform(0.9, 1.1, (96, 200)).astype(dtype)
    x, wide, step = on_gpu(values), values.astype("f8"), float(nl.finfo(dtype).eps)
    for name in "sum", "mean", "std", *["prod"] * (axes is not None):
        result = getattr(x, name)(axes)
        assert result.dtype == dtype
        expected = getattr(wide, name)(axes)
        np.testing.assert_allclose(back(result).astype("f8"), expected, max(2 * step, 1e-13))
    for result, name in (x.sum(axes, "f8"), "sum"), (x.var(axes, "f8"), "var"):
        np.testing.assert_allclose(back(result), getattr(wide, name)(axes), 1e-13)


@pytest.mark.parametrize("scale", [3e38, 1e25, 1e-25, 1e-42, 0])
@pytest.mark.parametrize("axis", [0, 1])
def test_float32_neither_overflows_nor_underflows_on_the_way(scale, axis):
    values = (np.random.default_rng(0).uniform(0.1, 1, (70, 300)) * scale).astype("f4")
    for name in "mean", "std":
        expected = getattr(values.astype("f8"), name)(axis).astype("f4")
        np.testing.assert_allclose(
            back(getattr(on_gpu(values), name)(axis)), expected, BOUND, 2e-45
        )


def test_an_outlier_in_first_place_and_a_constant_row():
    values = np.random.default_rng(0).standard_normal((4, 5001)).astype("f4")
    values[0, 0], values[1], values[2, 1:] = 1e7, 0.1, 1e6
    np.testing.assert_allclose(back(on_gpu(values).var(1)), values.astype("f8").var(1), BOUND, 0)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_reach_the_result(special):
    values = np.ones((3, 1500), "f4")
    values[1, 1234] = special
    for name in "sum", "max", "min", "var", "argmax", "argmin", "prod":
        for axis in 0, 1:
            result = back(getattr(on_gpu(values), name)(axis))
            assert np.array_equal(result, getattr(values, name)(axis), equal_nan=True), name


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), ()])
def test_few_elements_or_none(shape):
    values = np.full(shape, -0.0, "f4")
    for axes in None, (), *range(len(shape)):
        for name in "sum", "prod", "any", "all":
            expected = np.asarray(getattr(values, name)(axes))
            assert np.array_equal(back(getattr(on_gpu(values), name)(axes)), expected)
    assert np.isnan(back(on_gpu(np.ones((0, 2), "f4")).mean(0))).all()


@pytest.mark.parametrize(
    ("shape", "layout", "axes"),
    [
        ((300_007 * LARGE,), "C", None),
        ((3000 * LARGE, 68), "C", 0),
        ((3, 70_001 * LARGE), "C", 1),
        ((8 * LARGE, 20, 31, 33), "nChw16c", (0, 2, 3)),
        ((8 * LARGE, 20, 31, 33), "nChw16c", 1),
    ],
)
def test_long_reductions_are_shared_out_and_repeat_their_bits(gpu, shape, layout, axes):
    values = np.random.default_rng(0).random(shape, "f4")
    x, results = on_gpu(values, layout), []
    for backwards in False, True, False:
        if gpu:
            gpu.backwards = backwards
        results.append(back(x.sum(axes)).tobytes())
    assert len(set(results)) == 1 and _launches(x.sum, axes) > 1
    np.testing.assert_allclose(back(x.mean(axes)), values.astype("f8").mean(axes), BOUND / 4)
    np.testing.assert_allclose(back(x.var(axes)), values.astype("f8").var(axes), BOUND)
    assert np.array_equal(back(x.max(axes)), values.max(axes))


@pytest.mark.parametrize(("length", "threads"), [(3, 1), (21, 2), (49, 4)])
def test_a_short_row_takes_few_threads(either_order, length, threads):
    values = np.random.default_rng(length).integers(-9, 9, (301, length)).astype("f2")
    x = on_gpu(values)
    assert np.array_equal(back(x.sum(1)), values.sum(1))
    np.testing.assert_allclose(back(nl.softmax(x)), _softmax(values.astype("f8"), 1), 2**-10, 1e-7)
    assert either_order or f"threads to a row: {threads}," in str(nl.explain(x.sum, 1))


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("length", [129, 577, 4098, 20_001, 70_003])
def test_odd_rows_are_read_in_vectors_whose_ends_do_not_count(gpu, either_order, dtype, length):
    values = np.random.default_rng(length).standard_normal((5, length + 3)).astype(dtype)
    values[:, :2], values[:, -1] = np.nan, np.inf
    if gpu:
        gpu.aligned = True
    whole, inner = on_gpu(values), np.s_[:, 2:-1]
    view, wide, step = whole[inner], values[inner].astype("f8"), 4 * float(np.finfo(dtype).eps)
    for x in view, view.copy():
        assert np.array_equal(back(x.argmax(1)), wide.argmax(1))
        assert np.array_equal(back(x.min(1)), wide.min(1))
        np.testing.assert_allclose(back(x.var(1)), wide.var(1), step)
        np.testing.assert_allclose(back(nl.softmax(x, out=x)), _softmax(wide, 1), 4 * step, 1e-7)
        x[...] = on_gpu(values[inner])
    assert either_order or "ends masked" in str(nl.explain(x.max, 1))
    assert np.array_equal(back(whole), values, equal_nan=True)


@pytest.mark.parametrize("axes", [(0, 2), (1, 2), None])
def test_positions_over_several_axes_and_in_views(axes):
    values = np.random.default_rng(0).integers(500, size=(3, 4, 5000)).astype("f4")[:, ::-1]
    x = on_gpu(values[:, ::-1], "Abc2a")[:, ::-1]
    for name in "argmax", "argmin":
        expected = getattr(nl.asarray(values), name)(axes)
        assert np.array_equal(back(getattr(x, name)(axes)), expected)


def test_a_gather_checks_its_indices_in_its_one_kernel():
    values = np.arange(6000, dtype="f4").reshape(50, 120)
    x, weight = on_gpu(values), nl.weights.encode(values[:, :64], "gguf:Q4_0").to_device("cuda")
    for gather, shape in [
        (x.__getitem__, (3, 4)),
        (weight.__getitem__, (12,)),
        (lambda ids: nl.take_along_axis(x, ids, 0), (2, 120)),
        (lambda ids: x[ids, ids + 9], (7,)),
    ]:
        ids = np.ones(shape, "i8")
        ids.flat[-2] = 50
        with pytest.raises(IndexError, match="index 50 is out of bounds for axis 0 with size 50"):
            gather(on_gpu(ids)).tolist()
        assert _launches(gather, on_gpu(ids % 50)) == 1 + (shape == (7,))
    partly = nl.fuse(lambda x, ids: x[ids][::2])
    with pytest.raises(IndexError, match="index 99"):
        partly(x, on_gpu(np.array([0, 99, 1]))).tolist()


def test_a_huge_row_is_cut_before_it_is_shared_out(monkeypatch):
    monkeypatch.setattr(reduction, "MOST_IN_TURN", 100_000)
    values = np.random.default_rng(0).integers(1 << 30, size=345_679, dtype="i4")
    assert (on_gpu(values).sum(), on_gpu(values).argmax()) == (values.sum(), values.argmax())


@pytest.mark.skipif(not REAL, reason="the simulator is too slow")
@pytest.mark.parametrize(("shape", "layout"), [((2**32 + 3,), "C"), ((32_785, 65_536), "AB16a16b")])
def test_more_elements_than_32_bits_count(shape, layout):
    x, last = nl.ones(shape, dtype="u1", layout=layout, device="cuda"), (-1,) * len(shape)
    x[last] = 9
    assert (x.argmax(), x.sum(), (x + 1).max()) == (x.size - 1, x.size + 8, 10)
    assert x[tuple(on_gpu([-1, 0]) for _ in shape)].tolist() == [9, 1]


def test_packed_terms():
    values = np.random.default_rng(0).integers(-8, 8, (33, 70))
    x = nl.asarray(values).astype("int4").to_device("cuda")
    for axis in 0, 1, None:
        assert np.array_equal(back(x.sum(axis)), values.sum(axis))


def _softmax(x, axes):
    grown = np.exp(x - x.max(axes, keepdims=True))
    return grown / grown.sum(axes, keepdims=True)


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_softmax_of_any_layout(gpu, either_order, seed):
    rng = np.random.default_rng([seed, either_order, 2])
    for _ in range(2):
        shape = _shape(rng)
        values, axes = rng.standard_normal(shape).astype("f4"), _axes(rng, len(shape))
        x, expected = (
            mirrored(gpu, rng, disguised(rng, values)),
            _softmax(values.astype("f8"), axes),
        )
        result = nl.softmax(x, axes, layout=choice(rng, [None, generate.tag(rng, len(shape))]))
        np.testing.assert_allclose(back(result), expected, 2e-6, err_msg=str(x.layout))
        assert_holds(fetched(result), back(result))


def with_statistics(x, gain, bias):
    mean, deviation = x.mean(-1, keepdims=True), x.std(-1, keepdims=True)
    return (x - mean) / deviation * gain + bias, mean, deviation


def rms_norm(x, gain, bias):
    return (x + bias) / np.sqrt(((x + bias) ** 2).mean(-1, keepdims=True)) * gain


@pytest.mark.parametrize("function", [layer_norm, with_statistics, rms_norm])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((37, 3), "C"), ((9, 768), "C"), ((3, 1001), "C"), ((2, 40_000), "C"), ((72, 96), "F")],
)
def test_a_norm_is_one_kernel(either_order, function, shape, layout):
    rng = np.random.default_rng(0)
    plain = [rng.standard_normal(own).astype("f4") for own in (shape, shape[-1], shape[-1])]
    args = on_gpu(plain[0], layout), *map(on_gpu, plain[1:])
    results, expected = nl.fuse(function)(*args), function(*(a.astype("f8") for a in plain))
    for result, wanted in zip(*(r if type(r) is tuple else [r] for r in (results, expected))):
        np.testing.assert_allclose(back(result), wanted, 1e-5, 1e-5)
    assert _launches(nl.fuse(function), *args) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize(
    ("shape", "layout", "axis"),
    [((5, 50_257), "C", 1), ((2, 21, 8, 12), "C", 1), ((2, 64, 5, 5), "nChw16c", 1)],
)
def test_softmax_is_one_kernel_also_in_place(either_order, dtype, shape, layout, axis):
    values = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    values[0, 1:] = -np.inf
    x, expected = on_gpu(values, layout), _softmax(values.astype("f8"), axis)
    tolerance = 16 * float(nl.finfo(dtype).eps) if dtype != "bfloat16" else 2.0**-8
    logarithms = back(nl.log_softmax(x, axis)).astype("f8")
    np.testing.assert_allclose(logarithms, np.log(expected), tolerance, tolerance)
    assert _launches(lambda: nl.softmax(x, axis, out=x)) == 1
    np.testing.assert_allclose(back(x).astype("f8"), expected, tolerance)


def test_a_nested_kernel_may_round_to_a_packed_dtype(either_order):
    def function(x, scale):
        rounded = (x * scale).astype("int4").astype("f4")
        return rounded - rounded.max(1, keepdims=True)

    values = np.random.default_rng(0).uniform(-2, 2, (70, 90)).astype("f4")
    args = on_gpu(values), on_gpu(values[:, :1].copy())
    assert _launches(lambda: nl.fuse(function)(*args)) == 1
    assert np.array_equal(back(nl.fuse(function)(*args)), function(values, values[:, :1]))


def test_rows_that_read_what_other_rows_write_are_not_joined(either_order):
    values = np.random.default_rng(0).standard_normal((70, 70)).astype("f4")
    function = nl.fuse(lambda x: x - x.T.max(1, keepdims=True))
    x = on_gpu(values)
    assert np.array_equal(back(function(x, out=x)), values - values.T.max(1, keepdims=True))
    crossed = nl.fuse(lambda x: x - x.max(1, keepdims=True).T)
    assert np.array_equal(back(crossed(on_gpu(values))), values - values.max(1))


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_gathers_of_any_layout(gpu, either_order, seed):
    rng = np.random.default_rng([seed, either_order, 3])
    for _ in range(3):
        shape = (*_shape(rng), 4 * int(rng.integers(1, 9)))[-4:]
        values = generate.values(rng, shape, choice(rng, oracle.COMPILED))
        x, axis = mirrored(gpu, rng, disguised(rng, values)), int(rng.integers(len(shape)))
        extent, kind = shape[axis], choice(rng, ["i4", "i8"])
        ids = rng.integers(-extent, extent, rng.integers(1, 6, rng.integers(3))).astype(kind)
        lines = rng.integers(extent, size=(*shape[:axis], 3, *shape[axis + 1 :])).astype(kind)
        key = *[slice(None)] * axis, ids[..., None]
        for result, expected in [
            (nl.take(x, on_gpu(ids), axis), values.take(ids, axis)),
            (
                nl.take(x, on_gpu(ids + 9), axis, mode="wrap"),
                values.take(ids + 9, axis, mode="wrap"),
            ),
            (nl.take_along_axis(x, on_gpu(lines), axis), np.take_along_axis(values, lines, axis)),
            (x[key], values[key]),
        ]:
            assert_holds(fetched(result), np.asarray(expected))


def test_a_gather_inside_a_reduction_and_top_k():
    rng = np.random.default_rng(0)
    values, ids = rng.integers(1000, size=(50, 64)).astype("f4"), rng.integers(50, size=(7, 9))
    bag = nl.fuse(lambda x, ids: x[ids].sum(1))
    assert np.array_equal(back(bag(on_gpu(values), on_gpu(ids))), values[ids].sum(1))
    largest, places = nl.top_k(on_gpu(values), 3)
    assert np.array_equal(back(places), np.argsort(-values, stable=True)[:, :3])
    assert np.array_equal(back(largest), np.sort(values)[:, :-4:-1])
