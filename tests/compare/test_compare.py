"""`nl.compare` against NumPy on the logical arrays."""

import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._layout import slabs
from ndlayout.weights._decoding import Decoder
from tests.support import generate, oracle

NAN, INF = float("nan"), float("inf")


def packed(values, tag):
    """With NaNs, or else ones, in the padding."""
    fill = NAN if values.dtype.kind in "fc" else 1
    return nl.from_physical(oracle.pack(values, tag, fill), tag, values.shape)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(3 * generate.SEEDS))
def test_every_figure_is_numpys_whatever_the_layouts_and_slabs(seed, monkeypatch, set_variable):
    set_variable("NDLAYOUT_ENGINE", "numpy")
    monkeypatch.setattr(slabs, "SLAB", 128)
    rng = np.random.default_rng(seed)
    shape = generate.shape(rng, most=2000)
    b = rng.standard_normal(shape)
    a = b + rng.standard_normal(shape) * np.where(rng.random(shape) < 0.01, 1, 1e-4)
    a.flat[rng.integers(a.size)] += 9
    x, y = (packed(values, generate.tag(rng, len(shape))) for values in (a, b))

    report = nl.compare(x, y, rtol=1e-3, atol=1e-3)
    wrong, error = np.argwhere(~np.isclose(a, b, rtol=1e-3, atol=1e-3)), abs(a - b)
    assert not report
    assert (report.mismatches, report.max_error) == (len(wrong), error.max())
    assert report.largest.index == np.unravel_index(error.argmax(), shape)
    assert report.cosine == pytest.approx(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))
    assert report.rmse == pytest.approx(np.sqrt(np.mean(error**2)))
    assert report.sqnr == pytest.approx(10 * np.log10(np.sum(b**2) / np.sum(error**2)))
    assert list(report.first) == [(i, a[i], b[i], error[i]) for i in map(tuple, wrong[:5])]
    for runs, positions in zip(report.axes, wrong.T, strict=True):
        assert [i for run in runs for i in run] == sorted(set(positions))


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (np.s_[:, 80:], ["axis 1: only channels 80-84 of 85"]),
        (np.s_[:, [3, 7, 8]], ["axis 1: only channels 3, 7-8 of 85"]),
        (np.s_[:, 15::16], ["axis 1: only channels i with i % 16 = 15"]),
        (np.s_[:, np.arange(85) % 16 >= 8], ["axis 1: only channels i with i % 16 in 8-15"]),
        (np.s_[:, np.arange(9) ** 2], ["axis 1: 8 stretches between channels 0 and 64 of 85"]),
        (np.s_[1, ..., 3], ["axis 0: only position 1 of 2", "axis 3: only position 3 of 4"]),
        (np.s_[...], []),
    ],
)
def test_it_says_where(key, expected):
    b = normal(2, 85, 3, 4)
    a = b.copy()
    a[key] += 0.01
    report = nl.compare(packed(a, "aBcd16b"), b)
    assert list(report.where) == expected
    assert all(phrase in repr(report) for phrase in expected)


def test_a_long_axis_keeps_its_outermost_mismatches():
    a = np.zeros(300_007, np.int8)
    a[1001:200_003] = a[-1] = 1
    report = nl.compare(a, np.zeros_like(a), atol=0.5)
    assert report.axes == ((range(1001, 200_003), range(300_006, 300_007)),)


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.int64(2**63 - 1), np.int64(2**63 - 2), 1),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2**64),
        (np.uint64(2**64 - 1), np.int64(-1), 2**64),
        (np.uint64(2**63), np.int64(2**63 - 1), 1),
        (np.int64(2**53 + 1), np.float64(2**53), 1),
        (np.int64(-1), np.nextafter(-1.0, -2), 2**-52),
        (np.int8(-128), np.uint8(128), 256),
        (np.True_, np.False_, 1),
        (np.complex64(3 + 4j), np.int64(0), 5),
        (np.float64(1e308), np.float64(-1e308), INF),
    ],
)
def test_errors_are_exact(a, b, error):
    report = nl.compare(a, b, rtol=0, atol=0)
    assert not report
    assert report.first == (((), a.item(), b.item(), error),)
    assert nl.compare(a, a, rtol=0, atol=0)
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize("dtype", ["f2", "f8", "c8", oracle.BFLOAT16])
def test_nan_and_infinity_match_only_themselves(dtype):
    a, b = (grid.astype(dtype) for grid in np.meshgrid(*[[NAN, INF, -INF, 2]] * 2))
    report = nl.compare(a, b, rtol=10, atol=1e300)
    assert (report.mismatches, report.nonfinite, report.max_error) == (12, 12, 0)
    assert report.cosine == 1
    assert nl.compare(a, a.astype("c16"))
    json.dumps(report.to_dict(), allow_nan=False)


def test_default_tolerances_forgive_one_rounding_and_no_more():
    b = normal(500) * np.logspace(-8, 2, 500, dtype=np.float32)
    for dtype in "f2", oracle.BFLOAT16, nl.float8_e4m3fn:
        assert nl.compare(b.astype(dtype), b)
        assert not nl.compare(b.astype(dtype).astype("f4"), b)
        assert not nl.compare((b * 1.25).astype(dtype), b)
    assert not nl.compare([10**9], [10**9 + 1])
    assert nl.compare([10**9], [10**9 + 1], atol=1)
    assert nl.compare(0.0, -0.0, rtol=0, atol=0)


@pytest.mark.parametrize("unit", [1e-300, 1, 1e300])
def test_the_cosine_neither_overflows_nor_underflows(unit):
    assert nl.compare([3 * unit, 4 * unit], [4 * unit, 3 * unit]).cosine == pytest.approx(24 / 25)
    assert nl.compare([0, 0], [unit, unit]).cosine is None
    report = nl.compare([3 * unit, 4.5 * unit, NAN], [3 * unit, 4 * unit, 1])
    assert (report.sqnr, report.rmse / unit) == pytest.approx((20, 0.125**0.5))
    assert (nl.compare(unit, unit).sqnr, nl.compare(unit, 0).sqnr) == (INF, -INF)


def test_only_clipped_elements_are_saturated():
    codes, real = np.int8([-128, -128, -127, 127, 127, 5]), np.float32([0, -3, -3, 255, 300, 300])
    assert nl.compare(codes, real, scale=1, zero_point=-128).saturated == 2
    assert (
        nl.compare(-real, codes, scale=-np.ones(6), zero_point=np.full(6, -128), axis=0).saturated
        == 2
    )
    assert nl.compare(np.int8([-127, 127]), np.float32([-200, 100]), scale=1).saturated == 1
    assert nl.compare(np.float16([INF, -65504, 1, INF]), [1e6, -1e6, 1e6, INF]).saturated == 2


def test_empty_arrays_and_other_shapes():
    assert nl.compare(np.zeros((0, 3)), nl.zeros((0, 3), layout="aB16b"))
    for a, b in [((0, 3), (3, 0)), ((1, 3), (3,)), ((), (1,))]:
        report = nl.compare(np.zeros(a), np.zeros(b))
        assert not report
        assert f"{a} and {b}" in repr(report)


def test_dicts_are_compared_by_name():
    a, b = {"w": [1, 2], "x": [3], "old": 0}, {"x": [4], "w": [1, 2], "new": 0}
    report = nl.compare(a, b)
    assert (bool(report), bool(report["w"]), bool(report["x"])) == (False, True, False)
    assert (report.only_in_a, report.only_in_b) == (("old",), ("new",))
    assert "3 of 4 tensors" in repr(report)
    assert nl.compare(a, dict(reversed(a.items())))
    assert not nl.compare({}, {"w": 1})


def test_one_tensor_is_counted_as_one():
    assert repr(nl.compare({"w": [1]}, {"w": [1]})).startswith("Equal: the one tensor is the same")
    assert repr(nl.compare({"w": [1]}, {"w": [2]})).startswith("Different: 1 of 1 tensor\n")


@pytest.mark.parametrize(
    ("gain", "passes"), [(1e3, False), (1e-3, False), (1.2, False), (1.1, True)]
)
def test_a_least_cosine_also_bounds_the_size(gain, passes):
    report = nl.compare({"x": gain * normal(99)}, {"x": normal(99)}, min_cosine=0.99)
    assert (bool(report), report.equal) == (passes, False)
    assert report["x"].gain == pytest.approx(gain)


def test_a_scale_is_for_both_quantised_sides():
    a, b = np.int8([-128, -100, -128]), np.int8([-100, -128, -127])
    report = nl.compare(a, b, scale=0.5, zero_point=-128)
    assert (report.cosine, report.max_error, report.mismatches) == (0, 14, 3)
    x, y = a - b.mean(), b - b.mean()
    assert nl.compare(a, b).cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y))


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        ("gguf:Q4_0", (96, 256)),
        ("gguf:Q8_0", (3, 8, 64)),
        ("gguf:Q8_0", (64,)),
        ("bnb:nf4", (9, 40)),
    ],
)
def test_a_weight_compares_as_its_decoded_values(scheme, shape, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB", 256)
    weight = nl.weights.encode(x := np.asfortranarray(normal(*shape)), scheme)
    error = np.asarray(weight.decode(), np.float64) - x
    for report in nl.compare(weight, x), nl.compare({"w": x}, {"w": weight})["w"]:
        assert report.max_error == abs(error).max()
        assert report.rmse == pytest.approx(np.sqrt(np.mean(error**2)))


def test_a_weight_is_decoded_a_slab_at_a_time(monkeypatch):
    weight, shapes = nl.weights.encode(x := normal(1024, 512), "gguf:Q4_0"), []
    decode = Decoder.decoded
    monkeypatch.setattr(
        Decoder, "decoded", lambda it, **options: shapes.append(it.shape) or decode(it, **options)
    )
    assert nl.compare(weight, x, atol=1)
    assert {*shapes} == {(128, 512)} and len(shapes) == 8


def test_refusals():
    with pytest.raises(TypeError, match="are for dicts"):
        nl.compare([1], [1], min_cosine=0.9)
    with pytest.raises(TypeError, match="a dict with a list"):
        nl.compare({}, [1])
    for value in -1, NAN, INF:
        with pytest.raises(ValueError, match=f"atol={value}"):
            nl.compare(1, 1, atol=value)


def test_it_holds_only_a_slab_at_a_time():
    a = np.broadcast_to(np.float32(1), (1500, 2000))
    b = np.ones(a.shape, np.int8, order="F")
    tracemalloc.start()
    try:
        assert nl.compare(a, b)
        assert tracemalloc.get_traced_memory()[1] < a.size * 8 / 3
    finally:
        tracemalloc.stop()


def test_a_wrong_layout_or_dtype_is_pointed_out():
    b = normal(1, 32, 5, 6)
    misread = nl.compare(oracle.pack(b, "aBcd16b").reshape(b.shape), b)
    assert misread.guess.format == "nChw16c"
    assert "nl.guess_layout" in repr(misread)
    assert nl.compare(oracle.pack(b, "acdb"), b).guess.format == "nhwc"
    assert nl.compare(b.astype(oracle.BFLOAT16).view("f2"), b).guess.dtype == oracle.BFLOAT16
    shuffled = nl.compare(np.random.default_rng(0).permutation(b.ravel()).reshape(b.shape), b)
    assert (shuffled.suspect_layout, shuffled.guess) == (True, None)


def test_other_faults_are_not_blamed_on_the_layout():
    b, noise = normal(2, 1, 32, 5, 6)
    broken = b.copy()
    broken[:, 28:] = NAN
    for a in b + noise / 10, noise, -b, broken, np.zeros_like(b):
        report = nl.compare(a, b)
        assert not report
        assert "guess" not in repr(report)


@pytest.mark.parametrize(
    ("options", "shape", "spread"),
    [
        ({"axis": 0}, (6,), lambda s: s[:, None, None]),
        ({"axis": 1}, (1, 11, 1), lambda s: s),
        ({"axis": 2, "block_size": 4}, (6, 11, 3), lambda s: s.repeat(4, 2)[..., :9]),
    ],
    ids=["rows", "kept axes", "blocks"],
)
def test_each_scale_has_its_own_step(monkeypatch, options, shape, spread):
    monkeypatch.setattr(slabs, "SLAB", 32)
    rng = np.random.default_rng(0)
    scale = np.resize(np.float32([100, 0, 1e-3, -0.5]), shape)
    q, step = rng.integers(-99, 99, (6, 11, 9), np.int8), spread(scale)
    wrong = rng.random(q.shape) < 0.1
    real = (q - 3) * step + np.where(wrong, 1.5, 0.9) * step + wrong * (step == 0) * 1e-6
    for pair in (packed(q, "aBc4b"), real), (real, q):
        report = nl.compare(*pair, scale=scale, zero_point=3, **options)
        assert report.mismatches == wrong.sum()
        assert [m.index for m in report.first] == list(map(tuple, np.argwhere(wrong)[:5]))
        assert (report.min_atol, report.atol) == (1e-8, 100)
    assert nl.compare(q, real, scale=scale, zero_point=3, atol=151, **options)


def test_float8_steps_follow_each_scale():
    q, scale = np.zeros((2, 1), oracle.FLOAT8[0]), np.float32([512, 1])
    assert nl.compare(q, np.float32([[0.9], [0.9 / 512]]), scale=scale, axis=0)
    assert not nl.compare(q, np.float32([[0.9], [1.5 / 512]]), scale=scale, axis=0)


def test_results_pickled_by_version_0_1_0_open():
    stored = Path(__file__).parents[1] / "data" / "reports-v1.pickle"
    reports, guesses = pickle.loads(stored.read_bytes())
    assert (reports.only_in_a, reports.incomparable) == (("extra",), ())
    assert reports["w"].largest.index == (3, 12)
    assert reports["w"].guess.layout == guesses[0].layout == nl.Layout("ba", (6, 20))
    assert "118 of 120 elements" in repr(reports)
    assert pickle.loads(pickle.dumps(reports)) == reports
    assert not reports and reports.first_failure is None


def test_a_report_of_version_0_1_0_may_have_numbers_for_keys():
    stored = Path(__file__).parents[1] / "data" / "reports-v1-numbered.pickle"
    report = pickle.loads(stored.read_bytes())
    assert (report["0"].mismatches, report.only_in_a) == (1, ("1",))
    assert "1 of 2 elements" in repr(report)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_offset_hides_nothing_where_one_side_holds_codes_in_another_dtype(dtype):
    codes = np.random.default_rng(0).integers(-128, -110, (2, 500), np.int8)
    for a, b in (codes[0], codes[1].astype(dtype)), (codes[0].astype(dtype), codes[1]):
        x, y = a - b.mean(), b - b.mean()
        cosine = x @ y / np.linalg.norm(x) / np.linalg.norm(y)
        assert nl.compare(a, b).cosine == pytest.approx(cosine, abs=1e-5)
        assert not nl.compare({"x": a}, {"x": b}, min_cosine=0.9)


def test_a_scale_of_zero_is_refused():
    with pytest.raises(ValueError, match="scale of 0"):
        nl.compare(np.int8([1, 2]), np.int8([9, 7]), scale=0)


def test_a_table_of_scales_names_each_tensor_once(tmp_path):
    (path := tmp_path / "scales.json").write_text('{"x": 1, "x": 2}')
    with pytest.raises(ValueError, match="'x' appears twice"):
        nl.compare({"x": np.int8([1])}, {"x": np.float32([2])}, scales=path)


def test_a_pickled_report_of_rows_opens():
    report = pickle.loads((Path(__file__).parents[1] / "data" / "reports-v2.pickle").read_bytes())
    assert [row.passed for row in report.rows] == [True, False]
    assert report.first_failure is report.largest_drop is report.rows[1]
    assert (report.rows[1].worst_channel.position, report.rows[0].weights[0].bits) == (3, 8.5)
    assert "channel 3 is 2 times" in repr(report)
    assert pickle.loads(pickle.dumps(report)) == report


def test_a_path_is_refused_with_the_way_to_read_it():
    with pytest.raises(TypeError, match=r"nl.load\('b.npy'\)"):
        nl.compare(np.ones(3), "b.npy")
