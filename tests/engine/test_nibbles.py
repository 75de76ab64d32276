"""4-bit arrays: two to a byte in any layout, and no neighbour's half is ever changed."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.arrays import placed
from tests.support.generate import SEEDS, choice
from tests.support.oracle import two_to_a_byte

INT4 = np.dtype(ml_dtypes.int4)


def holding(rng, logical, tag):
    """With junk in its padding, between guard pages."""
    data = two_to_a_byte(oracle.pack(logical.astype(INT4), tag, -3))
    buffer = placed(rng, data.size)
    buffer[:] = data
    return nl.from_physical(buffer, tag, logical.shape, INT4), buffer


def test_known_bytes(engine):
    x = nl.asarray([1, -2, 7], dtype="int4")
    assert (x.storage.tobytes(), x.shape, x.nbytes, x.tolist()) == (
        b"\xe1\x07",
        (3,),
        2,
        [1, -2, 7],
    )
    assert nl.arange(8).to(dtype="uint4").storage.view("<u4") == 0x76543210
    assert nl.from_physical(b"\xe1\x07", "C", 3, "int4")[1:].to(dtype="f4").tolist() == [-2, 7]
    assert nl.Layout("ab,align=a:4", (3, 5), "int4").strides == (8, 1)
    assert nl.ones((2, 3), dtype="int4", layout="ab,align=a:2").storage.tolist() == [17, 1, 17, 1]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_layouts(engine, seed):
    rng = np.random.default_rng([seed, 4])
    for _ in range(3 if engine == "jit" else 30):
        shape = generate.shape(rng, rng.integers(1, 4))
        logical = rng.integers(-8, 8, shape, np.int8)
        first, second = (generate.tag(rng, len(shape), rng.integers(2)) for _ in range(2))
        source, _ = holding(rng, logical, first)
        wide = source.to(second, dtype := choice(rng, ["i1", "f4"]))
        oracle.assert_same_bits(wide.physical, oracle.pack(logical.astype(dtype), second))
        for origin in wide.to(first), source:
            result, buffer = holding(rng, logical * 0 + 5, second)
            assert nl.explain(nl.copyto, result, origin).engines == (engine,)
            assert np.array_equal(buffer, two_to_a_byte(oracle.pack(logical, second)))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_slices_at_any_offset(engine, seed):
    rng = np.random.default_rng([seed, 5])
    for _ in range(3 if engine == "jit" else 30):
        shape = generate.shape(rng, rng.integers(1, 4))
        logical, key = rng.integers(-8, 8, shape, np.int8), generate.key(rng, shape)
        x, _ = holding(rng, logical, generate.tag(rng, len(shape), rng.integers(2)))
        assert np.array_equal(x[key].to("C", "i1"), logical[key])
        x[key] = logical[key] = rng.integers(-8, 8, logical[key].shape, np.int8)
        halves = x.storage[:, None] >> [0, 4] & 15
        assert np.array_equal(halves.reshape(-1)[x.layout.offsets()], logical & 15)


def test_threads_never_share_a_byte():
    logical = np.random.default_rng(0).integers(-8, 8, (1001, 1003), np.int8)
    nl.set_num_threads(7)
    source, result = nl.asarray(logical.T.copy().T), nl.empty(logical.shape, dtype=INT4)
    report = nl.explain(nl.copyto, result, source)
    assert "pairs of 4-bit elements, threads: 5" in report
    assert "element by element" not in report.partition("lone")[0]
    for _ in range(20):
        result.storage[:-1] = 0xA5
        nl.copyto(result, source)
        assert np.array_equal(result.storage, two_to_a_byte(logical))


def test_numpy_gets_and_gives_a_byte_for_each_item():
    unpacked = np.arange(-7, 8).reshape(3, 5).astype(INT4)
    x = nl.asarray(unpacked).to("Ab2a")
    oracle.assert_same_bits(x, unpacked)
    for again in pickle.loads(pickle.dumps(x)), copy.copy(x), nl.concat([x[:1], x[1:]]):
        assert (again.layout, again.storage.tobytes()) == (x.layout, x.storage.tobytes())
    assert pickle.loads(pickle.dumps(nl.asarray(unpacked)[1, :4])).tolist() == [-2, -1, 0, 1]
    assert (x[2, 4].item(), x[[0, 2], 0].tolist(), str(x[0, 0])) == (7, [-7, 3], "-7")
    x[[0, 0], [0, 1]] = 2
    nl.copyto(unpacked, x)
    assert unpacked[0].tolist() == [2, 2, -5, -4, -3]
    assert "dtype=int4" in repr(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + x, TypeError, "only for storage"),
        (lambda x: x.max(), TypeError, "only for storage"),
        (lambda x: x.physical, TypeError, "use .storage"),
        (lambda x: x.view("uint8"), nl.LayoutError, "differ in size"),
        (np.from_dlpack, BufferError, "export .storage"),
        (memoryview, BufferError, "no format for int4"),
        (lambda x: nl.asarray(np.asarray(x), copy=False), ValueError, "needs a copy"),
        (lambda x: nl.from_physical(np.asarray(x), "C"), TypeError, "a byte for each item"),
        (lambda x: nl.from_physical(x.storage, "C", dtype="int4"), nl.LayoutError, "shape="),
        (lambda x: nl.from_physical(x.storage, "C", 3, "int4"), nl.LayoutError, "needs 2 bytes"),
        (lambda x: nl.export("never", x, dtype="f4"), TypeError, "only from Python"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(nl.ones(5, dtype="int4"))
