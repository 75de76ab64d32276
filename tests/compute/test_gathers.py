"""Indexing with arrays and masks, `take` and their kin, against NumPy."""

import tracemalloc

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._array import masks, selection
from tests.support import generate, oracle
from tests.support.arrays import JUNK, assert_holds, dirty, disguised, holding
from tests.support.generate import SEEDS, choice
from tests.support.kernels import python_calls

DTYPES = ["i1", "u2", "f4", "f4", "f8", "?", oracle.BFLOAT16]


def indices(rng, extent, shape=None):
    shape = generate.shape(rng, rng.integers(3), most=60) if shape is None else shape
    dtype = choice(rng, ["i8", "i8", "i4", "i2", "u1", "u4", "u8"])
    return np.asarray(rng.integers(0 if "u" in dtype else -extent, extent, shape), dtype)


def sample(rng, most=3000):
    values = generate.values(rng, generate.shape(rng, most=most), choice(rng, DTYPES))
    return values, disguised(rng, values)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_take(cpu, seed):
    rng = np.random.default_rng([seed, len(cpu)])
    for _ in range(3):
        values, x = sample(rng)
        axis = choice(rng, [None, *range(-values.ndim, values.ndim)])
        mode = choice(rng, ["raise", "raise", "wrap", "clip"])
        extent = min(values.size if axis is None else values.shape[axis], 250)
        chosen = indices(rng, extent if mode == "raise" else 250).astype("i8")
        expected = np.asarray(np.take(values, chosen, axis, mode=mode))
        out, _ = holding(rng, np.ones_like(expected), generate.tag(rng, expected.ndim))
        report = nl.explain(nl.take, x, disguised(rng, chosen), axis, out, mode)
        assert set(report.engines) == {"jit"}
        assert_holds(out, expected, report)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_take_along_axis(engine, seed):
    rng = np.random.default_rng(seed)
    for _ in range(3):
        values, x = sample(rng)
        axis = int(rng.integers(values.ndim))
        shape = [choice(rng, [1, n, n, n]) for n in values.shape]
        shape[axis] = choice(rng, [1, 3, 20])
        chosen = indices(rng, values.shape[axis], shape)
        result = np.take_along_axis(x, disguised(rng, chosen), axis)
        assert_holds(result, np.take_along_axis(values, chosen.astype("i8"), axis))


def random_key(rng, shape):
    common, entries, axis = generate.shape(rng, rng.integers(1, 3), most=12), [], 0
    masked = rng.random() < 0.25
    while axis < len(shape):
        kind, extent = rng.integers(6), shape[axis]
        if kind < 2 and masked and not any(isinstance(e, np.ndarray) for e in entries):
            entries.append(rng.random(shape[axis : axis + rng.integers(1, 4)]) < 0.3)
            axis += entries[-1].ndim - 1
        elif kind < 2 and not masked:
            own = indices(rng, extent, [choice(rng, [1, n, n]) for n in common])
            entries.append(own.tolist() if rng.random() < 0.2 else own)
        else:
            entries.append(
                int(rng.integers(extent)) if kind == 2 else generate.one_slice(rng, extent)
            )
        axis += 1
        if rng.random() < 0.1:
            entries.append(None)
    slices = [n for n, entry in enumerate(entries) if isinstance(entry, slice)]
    if slices and rng.random() < 0.4:
        entries[choice(rng, slices)] = ...
    return tuple(entries)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("engine", ["jit", "numpy", "auto"])
def test_keys(set_variable, engine, seed):
    set_variable("NDLAYOUT_ENGINE", engine)
    rng = np.random.default_rng(seed)
    for _ in range(4 if engine == "jit" else 12):
        values, x = sample(rng, 40_000 if engine == "auto" else 3000)
        key = random_key(rng, values.shape)
        ours = tuple(disguised(rng, e) if isinstance(e, np.ndarray) else e for e in key)
        oracle.assert_same_bits(x[ours], values[key], f"{x.layout} {key}")
        x[ours] = values[key] = values.flat[0]
        oracle.assert_same_bits(x, values, f"{x.layout} {key}")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_in_a_fused_function(engine, seed):
    rng = np.random.default_rng(seed)
    shape = generate.shape(rng, 3, most=3000)
    a, b = rng.integers(-99, 99, shape, "i4"), rng.integers(-99, 99, shape[1:], "i4")
    i, j = indices(rng, shape[1], (7,)), indices(rng, shape[2], (5, 1))

    def function(a, b, i, j):
        rows = (a * 2 + b)[:, i]
        best = np.take_along_axis(a, a.argmax(2, keepdims=True), 2)
        return rows[::-1] - 1, rows[..., j].sum(1), best, a[0, b[:, 0].argmin()], b[i, j][[0, 0]]

    results = nl.fuse(function)(*(disguised(rng, own) for own in (a, b, i, j)))
    for result, expected in zip(results, function(a, b, i, j), strict=True):
        assert_holds(result, expected)


LUT = np.linspace(-1, 1, 256, dtype="f4") ** 3


def test_a_lookup_table_needs_no_check_and_keeps_the_layout(cpu):
    codes = np.random.default_rng(0).integers(0, 256, (2, 20, 9, 9), "u1")
    x, function = dirty(codes, "aBcd16b"), nl.fuse(lambda x, table: table[x] * 2)
    assert nl.explain(function, x, LUT).engines == ("jit",)
    assert function(x, LUT).layout == x.layout
    for call in lambda x: LUT[x] * 2, lambda x: print(end="") or nl.take(LUT, x) * 2:
        for _ in range(2):
            assert_holds(nl.fuse(call)(x), LUT[codes] * 2)
    assert_holds(nl.asarray(LUT)[x], LUT[codes])
    with pytest.raises(TypeError, match=r"nl\.take"):
        nl.fuse(lambda x: print(end="") or LUT[x])(x)


@pytest.mark.parametrize("bad", [20, -21, 2**40, -(2**63), 2**63 - 1])
def test_an_index_out_of_range_is_named_and_nothing_is_written(engine, bad):
    rng = np.random.default_rng(0)
    x = dirty(np.ones((3, 20, 5), "f4"), "aBc16b")
    out, buffer = holding(rng, np.zeros((3, 4, 5), "f4"), "abc")
    function = nl.fuse(lambda x, i: x[:, i] + 1)
    for call in (
        lambda i: nl.take(x, i, 1, out),
        lambda i: function(x, i, out=out),
        lambda i: x[:, i],
        lambda i: nl.take_along_axis(x, i[None, :, None], 1, out=out),
    ):
        for _ in range(3):
            call(np.array([0, -20, 19, 3]))
            buffer[:] = JUNK
            with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 1 .* 20"):
                call(np.array([0, 1, bad, 3]))
            assert (buffer == JUNK).all()


@pytest.mark.parametrize(
    "key",
    [
        ([0, 1], [0, 1, 2]),
        np.ones(4, bool),
        np.ones(2),
        ([0],) * 4,
        (..., [0], ...),
        ([0], 20),
        ([0], "a"),
        np.ones((3, 20, 5, 1), bool),
    ],
)
def test_keys_that_numpy_refuses(engine, key):
    with pytest.raises(IndexError):
        dirty(np.ones((3, 20, 5), "f4"), "aBc16b")[key]


def test_empty_and_odd_cases(engine):
    values = np.arange(24.0).reshape(2, 3, 4)
    for call in (
        lambda x: x[[]],
        lambda x: x[:, :0][[1]],
        lambda x: x[True, [1]],
        lambda x: np.take(x, [], 1),
        lambda x: np.take(x, 5),
        lambda x: np.take(x, [True, False], 0),
        lambda x: np.take(x[0, 0, 0, ...], [0, -1]),
        lambda x: np.take(np.broadcast_to(x[:1], (5, 3, 4)), [4, 0], 0),
        lambda x: np.take_along_axis(x, np.array([23, 1]), None),
        lambda x: x.astype("c16")[[1, 0], 1:],
        lambda x: np.take(x.astype("i1").astype(nl.int4), [2, 0], 1),
    ):
        oracle.assert_same_bits(call(dirty(values, "aBc2b")), call(values))
    with pytest.raises(IndexError):
        nl.take(nl.ones((0, 3)), [0], 0)
    assert np.take(np.array(["a", "b"]), nl.asarray([1])).tolist() == ["b"]


def test_a_gather_into_its_own_source(engine):
    values = np.arange(600, dtype="f4").reshape(30, 20)
    x, order = dirty(values, "aB8b"), np.random.default_rng(0).permutation(30)
    nl.take(x[:, 3:], order, 0, out=x[:, 3:])
    values[:, 3:] = values[order, 3:]
    oracle.assert_same_bits(x, values)


def test_a_few_cells_of_a_large_array_in_any_number():
    values = np.random.default_rng(0).integers(-99, 99, (1, 85, 20, 20), "i1")
    x = dirty(values, "aBcd16b")
    for least in 90, 90, 97, 98, -50, 90:
        mask = x[0, 4] > least
        for cells in x[0, :, mask], x[0, :, *nl.nonzero(mask)]:
            assert_holds(cells, values[0, :, values[0, 4] > least])
    with pytest.raises(IndexError, match="index 20 is out of bounds for axis 3 with size 20"):
        x[0, :, [1], [20]]
    with pytest.raises(IndexError, match="shape mismatch"):
        x[0, :, [1, 2], [1, 2, 3]]


def test_the_cost_is_that_of_the_result():
    x, rows = nl.zeros((64, 64, 64, 64), dtype="i1", layout="nChw16c"), np.array([1, 5])
    for call in lambda: x[rows], lambda: np.take(x, rows, 2), lambda: np.take(x, np.arange(99)):
        call()
        tracemalloc.start()
        report = nl.explain(call)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20 and f"shape {x.shape}" not in report
    assert "vector loads" in nl.explain(np.take, x, rows, 0).splitlines()[-1]
    x[rows], x[rows]
    assert len(python_calls(lambda: x[rows])) < 8


@pytest.mark.parametrize("share", [0, 0.01, 0.6])
@pytest.mark.parametrize("in_slabs", [False, True])
def test_masks_and_nonzero(monkeypatch, jit, share, in_slabs):
    if in_slabs:
        monkeypatch.setattr(masks, "SLAB_BYTES", 3000)
        monkeypatch.setattr(masks, "_MOST_INDEX_BYTES", 5000)
    rng = np.random.default_rng(0)
    values = rng.random((2, 20, 9, 31 + in_slabs), "f4")
    values[values > share] = 0
    x = dirty(values, "aBcd16b")
    assert np.array_equal(nl.nonzero(x), np.nonzero(values))
    assert np.array_equal((x > 0).nonzero(), np.nonzero(values))
    assert_holds(x[x > 0], values[values > 0])
    assert_holds(x[1, :, x[1, 4] > 0], values[1, :, values[1, 4] > 0])


def test_a_traced_mask_is_refused_but_a_known_one_is_not():
    values = np.arange(6)
    with pytest.raises(TypeError, match="mask"):
        nl.fuse(lambda x: x[x > 2])(values)
    mask = values > 2
    assert nl.fuse(lambda x: x[mask] + 1)(values).tolist() == [4, 5, 6]


@pytest.mark.parametrize("dtype", ["i1", "i8", "f4"])
@pytest.mark.parametrize("steps", [0, 60])
def test_a_gather_that_is_cast_and_transposed(jit, dtype, steps):
    def function(x):
        chosen = x.astype("i2" if dtype == "f4" else "f4")[:, :, [0, 5, 9]]
        for _ in range(steps):
            chosen = chosen * 3 % 7
        return chosen

    values = np.random.default_rng(0).integers(0, 99, (1, 32, 10, 32)).astype(dtype)
    assert_holds(nl.fuse(function)(dirty(values, "aBcd16b"), layout="C"), function(values))


def test_explaining_a_lookup_in_a_captured_table():
    table, codes = np.arange(256, dtype="f4"), nl.asarray(np.uint8([3, 200]))
    lookup = nl.fuse(lambda codes: table[codes] * 2)
    assert nl.explain(lookup, codes).engines and lookup(codes).tolist() == [6, 400]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_assigning_slab_by_slab(monkeypatch, seed):
    monkeypatch.setattr(selection, "SLAB", 50)
    monkeypatch.setattr(masks, "SLAB_BYTES", 700)
    monkeypatch.setattr(masks, "_MOST_INDEX_BYTES", 1)
    rng = np.random.default_rng(seed)
    values = rng.random((3, 20, 9, 7), "f4")
    x, picks = dirty(values, "aBcd8b"), rng.integers(-9, 9, 12)
    for key in (
        values > 0.5,
        np.s_[:, picks],
        np.s_[:, :, values[0, 0] > 0.4],
        np.s_[picks[:, None] % 3, ::-1, picks[:5]],
    ):
        for new in rng.random(values[key].shape, "f4"), rng.random(1, "f4"):
            x[key] = values[key] = new
            oracle.assert_same_bits(x, values)
    x[:, np.arange(19, -1, -1)], values[...] = x, values[:, ::-1]
    with pytest.raises(IndexError, match="index 20 is out of bounds for axis 1"):
        x[:, [*range(10), 20]] = 0
    with pytest.raises(ValueError, match="broadcast"):
        x[:, picks] = np.zeros(5)
    oracle.assert_same_bits(x, values)


def test_large_selections_take_little_memory():
    x = nl.asarray(np.random.default_rng(0).random((2, 85, 160, 161), "f4")).to("nChw16c")
    mask, plain = x > 0.5, x.to("C")
    new, cells = np.zeros(int(mask.sum()), "f4"), np.asarray(mask[0, 0])
    for call in (
        lambda: nl.top_k(plain.ravel(), 100).indices,
        lambda: plain[:, :, cells],
        lambda: x.__setitem__(mask, new),
        lambda: x.__setitem__(np.s_[:, :, cells], 0),
    ):
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < getattr(result, "nbytes", 0) + (8 << 20)
