"""Passes that run slab by slab. Here small arrays count as large, and slabs are tiny."""

import itertools

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._cpu import plan
from ndlayout._llvm.target import Memory
from ndlayout._program.rows import sizing
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, dirty, disguised, holding
from tests.support.generate import SEEDS, choice
from tests.support.kernels import forget_calls, python_calls


@pytest.fixture
def tiny(monkeypatch, jit):
    monkeypatch.setattr(sizing, "LEAST_BYTES", 1024)
    monkeypatch.setattr(sizing, "LEAST_RUN", 16)
    monkeypatch.setattr(plan, "STREAM_BYTES", 1)
    monkeypatch.setattr("ndlayout._program.run.LEAST_STREAM_BYTES", 1)
    monkeypatch.setattr(Memory, "second_cache", 16384)
    monkeypatch.setattr(Memory, "cached_bytes", 20000)
    forget_calls()
    yield
    forget_calls()


def centred(x, y, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted * y + (shifted % 7).sum(axis, keepdims=True, dtype="i4") - shifted % 7


def with_a_neighbour(x, y, axis):
    """Each row needs another row's total, so it must not be cut there."""
    totals = x.sum(axis, keepdims=True, dtype="i4")
    return x - np.flip(totals) + np.roll(totals, 1, axis - 1) + totals


def in_two_ways(x, y, axis):
    z = x - x.min(axis, keepdims=True)
    return z + y - z.max(axis - 1, keepdims=True)


def joined(x, y, axis):
    both = np.concatenate([x, y + 1], axis)
    return np.split(both - both.max(axis, keepdims=True), 2, axis)[1]


def flattened(x, y, axis):
    flat = (x + y).reshape(x.shape[0], -1)
    return (flat - flat.min(1, keepdims=True)).reshape(x.shape)


FUNCTIONS = [centred, with_a_neighbour, in_two_ways, joined, flattened]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_programs(tiny, seed):
    rng, cut = np.random.default_rng(seed), 0
    for turn in range(40):
        shape = generate.shape(rng, rng.integers(2, 5), most=30_000)
        if np.prod(shape) < 4000:
            continue
        a, b = rng.integers(-999, 999, (2, *shape), "i4")
        axis, function = int(rng.integers(len(shape))), FUNCTIONS[(turn + seed) % len(FUNCTIONS)]
        x, y = disguised(rng, a), disguised(rng, b)
        out = choice(rng, [x, None, None]) if rng.random() < 0.4 else None
        in_place = out is not None
        out = out if in_place else holding(rng, a, generate.tag(rng, len(shape)))[0]
        nl.set_num_threads(choice(rng, [1, 2, 5]))
        report = nl.explain(nl.fuse(function), x, y, axis, out=out)
        (oracle.assert_same_bits if in_place else assert_holds)(out, function(a, b, axis), report)
        if (cut := cut + ("slabs" in report)) == 2:
            break
    assert cut


@pytest.mark.parametrize(
    ("tag", "axis"),
    [("abcd", (0, 2)), ("abcd", 3), ("acdb", (1, 2)), ("aBcd16b", 1), ("aBcd16b", (2, 3))],
)
def test_softmax_makes_one_trip_with_the_same_bits_on_any_threads(tiny, tag, axis):
    values = np.random.default_rng(0).standard_normal((5, 37, 11, 9), "f4")
    x, grown = dirty(values, tag), np.exp(values.astype("f8"))
    lines = nl.explain(nl.softmax, x, axis).splitlines()
    passes = [after for line, after in itertools.pairwise(lines) if line.startswith("jit")]
    assert all("slabs" in line for line in passes[:4])
    results = set()
    for threads in 1, 2, 7:
        nl.set_num_threads(threads)
        results.add((result := nl.softmax(x, axis)).storage.tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(result, grown / grown.sum(axis, keepdims=True), 2e-6)
    assert_holds(result, np.asarray(result))
    assert "slabs" in nl.explain(nl.softmax, x, axis, out=x)
    assert x.storage.tobytes() in results


def test_a_group_norm_is_cut_through_its_reshapes(tiny):
    def centre(x):
        groups = x.reshape(1, 8, 32, -1)
        return (groups - groups.max((2, 3), keepdims=True)).reshape(x.shape)

    values = np.random.default_rng(0).random((1, 256, 6, 5), "f4")
    x = dirty(values, "aBcd16b")
    assert nl.explain(nl.fuse(centre), x).count("slabs") == 2
    assert_holds(nl.fuse(centre)(x), centre(values))


@pytest.mark.parametrize(("dtype", "block"), [("int8", None), ("int8", 32), ("int4", 32)])
def test_quantize_with_its_own_scale(tiny, dtype, block):
    def function(x):
        groups = abs(x).reshape(len(x), -1, block) if block else abs(x)
        scale = groups.max(-1) / 7
        return nl.quantize(x, scale, dtype=dtype, axis=int(bool(block)), block_size=block), scale

    values = np.random.default_rng(0).standard_normal((70, 128), "f4")
    fused = nl.fuse(function)
    for result, expected in zip(fused(values), function(values)):
        oracle.assert_same_bits(result, expected)
    assert "slabs" in nl.explain(fused, values)

    values[69] = 0
    outs = nl.ones(values.shape, dtype=dtype), nl.ones(expected.shape, dtype="f4")
    for out in None, outs:
        with pytest.raises(ValueError, match="not zero"):
            fused(values, out=out)
    assert all((np.asarray(out).astype("f4") == 1).all() for out in outs)


def test_a_computed_zero_point_is_checked(engine):
    def function(x, by):
        return nl.quantize(x, 0.5, x.min() * by, dtype="uint8")

    values = np.array([2, 5, 9], "f4")
    assert nl.fuse(function)(values, 3.0).tolist() == [10, 16, 24]
    for by in 0.25, 200.0:
        with pytest.raises(ValueError, match="whole number from 0 to 255"):
            nl.fuse(function)(values, by)


def test_at_full_size_it_is_replayed_and_keeps_no_temporary():
    x = nl.asarray(np.random.default_rng(0).random((1, 7, 400, 500), "f4")).to("aBcd8b")
    assert nl.explain(nl.softmax, x, 1).count("slabs") >= 4
    np.testing.assert_allclose(nl.softmax(x, 1).sum(1), 1, 1e-6)
    assert not python_calls(lambda: nl.softmax(x, 1))


def test_a_pass_without_a_kernel_leaves_the_program_as_it_is(tiny):
    values = np.random.default_rng(0).random((90, 80))
    function = nl.fuse(lambda x: np.arctan(x - x.max(1, keepdims=True)))
    assert nl.explain(function, values).engines == ("jit", "numpy")
    assert np.array_equal(function(values), function.__wrapped__(values))


def test_outs_that_interleave_are_written_after_the_rows(tiny):
    values = np.random.default_rng(0).integers(0, 99, (90, 80)).astype("f4")
    records = np.zeros((90, 80, 2), "f4")

    def both(x):
        lowered = x - x.max(1, keepdims=True)
        return lowered - lowered.sum(1, keepdims=True), lowered

    outs = tuple(nl.asarray(records[..., n]) for n in range(2))
    assert "slabs" in nl.explain(nl.fuse(both), values, out=outs)
    assert np.array_equal(records, np.stack(both(values), -1))
