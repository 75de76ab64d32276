"""Large outputs are streamed, directly or through a buffer. Here small ones count as large."""

from collections import Counter

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._cpu import plan as compiled
from ndlayout._cpu import schedule
from ndlayout._llvm.target import Memory
from tests.support import generate, oracle
from tests.support.arrays import JUNK, disguised, holding, placed
from tests.support.generate import SEEDS, choice
from tests.support.guard import misaligned
from tests.support.kernels import forget_calls

BUFFERED = "buffered and streamed"
DTYPES = [np.dtype(name) for name in ("u1", "i2", "f4", "f4", "f8")]


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    monkeypatch.setattr(compiled, "STREAM_BYTES", 1)
    monkeypatch.setattr("ndlayout._program.run.LEAST_STREAM_BYTES", 1)
    monkeypatch.setattr(compiled, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(Memory, "cached_bytes", 1)
    monkeypatch.setattr(Memory, "near_bytes", 1)
    monkeypatch.setattr(Memory, "streams_well", True)
    monkeypatch.setattr(Memory, "buffers_well", True)
    monkeypatch.setattr(Memory, "interleaves_pages", True)
    forget_calls()
    yield
    forget_calls()


@pytest.fixture(params=["usual blocks", "small blocks"])
def blocks(request, monkeypatch):
    """With small ones, an array has many, and last ones of every kind."""
    if request.param == "small blocks":
        monkeypatch.setattr(schedule, "BUFFER_BYTES", 4096)
        monkeypatch.setattr(schedule, "LEAST_BUFFERED_RUN", 96)
    return request.param


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_conversions(cpu, blocks, seed):
    rng, seen = np.random.default_rng([seed, len(cpu), 7]), Counter()
    while seen[True] < 4:
        shape = generate.shape(rng, rng.integers(2, 6), most=200_000)
        tag, (source_dtype, dtype) = generate.tag(rng, len(shape)), rng.choice(DTYPES, 2)
        logical = rng.integers(0, 128, shape).astype(source_dtype)
        expected = oracle.pack(logical.astype(dtype), tag)
        buffer = placed(rng, expected.nbytes)
        nl.set_num_threads(choice(rng, [1, 2, 5]))
        result = nl.from_physical(buffer, tag, shape, dtype)
        report = nl.explain(nl.copyto, result, disguised(rng, logical))
        assert buffer.tobytes() == expected.tobytes(), report
        seen[BUFFERED in report] += 1
        assert seen[False] < 100


@pytest.mark.parametrize("tag", ["abc", "cba", "aCb16c"])
@pytest.mark.parametrize(
    "key", [np.s_[1:, 3:-2, 5:-7], np.s_[::-1, ::2], np.s_[:, :, ::-1], np.s_[..., 16:]]
)
def test_a_view_is_written_and_nothing_beside_it(cpu, blocks, tag, key):
    rng = np.random.default_rng(0)
    logical = rng.random((45, 37, 176), np.float32)
    whole, buffer = holding(rng, logical, tag)
    logical[key] = rng.random(logical[key].shape, np.float32)
    report = nl.explain(nl.copyto, whole[key], holding(rng, logical[key], "bca")[0])
    assert buffer.tobytes() == oracle.pack(logical, tag).tobytes(), report


def test_every_offset_into_a_line(cpu):
    logical = np.random.default_rng(0).integers(0, 256, (131, 1031), np.uint8)
    source = nl.asarray(np.asfortranarray(logical))
    for by in range(64):
        around = misaligned(logical.size + 128, by)
        around[:] = JUNK
        result = nl.from_physical(around[64:-64], "ab", logical.shape)
        assert BUFFERED in nl.explain(nl.copyto, result, source)
        assert around.tobytes() == bytes([JUNK] * 64) + logical.tobytes() + bytes([JUNK] * 64)


def test_computing(cpu, blocks):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 3, 37, 37, 41), np.float32)
    bias = rng.random((37, 1, 1), np.float32)
    ours = holding(rng, x, "abcd")[0], holding(rng, y, "acdb")[0]
    result, buffer = holding(rng, x * 0, "abcd")
    report = nl.explain(nl.add, *ours, out=result)
    assert BUFFERED in report or blocks == "small blocks"  # one wide tile can fill those
    assert buffer.tobytes() == (x + y).tobytes()

    both = nl.fuse(lambda x, y: (nl.maximum(x + bias, y), x - y))(*ours)
    assert np.array_equal(both, [np.maximum(x + bias, y), x - y])


def test_an_update_in_place_stays_in_the_cache(cpu):
    logical = np.random.default_rng(0).integers(0, 100, (301, 303), np.int32)
    x = nl.asarray(logical.copy())
    assert "stream" not in nl.explain(nl.add, x, np.asfortranarray(logical), out=x)
    assert np.array_equal(x, 2 * logical)


def test_packing_two_to_a_byte(cpu, blocks):
    rng = np.random.default_rng(0)
    logical = rng.integers(-8, 8, (70, 2054), np.int8)
    buffer = placed(rng, logical.size // 2)
    result = nl.from_physical(buffer, "ab", logical.shape, "int4")
    assert BUFFERED in nl.explain(nl.copyto, result, holding(rng, logical, "ba")[0])
    assert np.array_equal(buffer, oracle.two_to_a_byte(logical.astype(result.dtype)))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_longer_blocks_that_go_with_prefetching_into_the_second_cache(jit, monkeypatch, seed):
    monkeypatch.setattr(Memory, "prefetch_level", 2)
    monkeypatch.setattr(compiled, "STREAM_BYTES", 1 << 40)
    rng = np.random.default_rng([seed, 8])
    for _ in range(5):
        shape = generate.shape(rng, rng.integers(2, 5), most=300_000)
        logical, tag = generate.values(rng, shape, "f4"), generate.tag(rng, len(shape))
        result = disguised(rng, logical).to(tag, copy=True)
        oracle.assert_same_bits(result.physical, oracle.pack(logical, tag))


def test_only_a_long_run_is_prefetched_from_pages_in_turn(cpu):
    a, b = np.random.default_rng(0).integers(-999, 999, (2, 600, 512), "i4")
    for columns, is_one_run in (512, True), (500, False):
        x, y = a[:, :columns], b[:, :columns]
        out = np.zeros_like(a)[:, :columns]
        assert ("pages in turn" in nl.explain(nl.add, x, y, out=out)) == is_one_run
        oracle.assert_same_bits(out, x + y)
