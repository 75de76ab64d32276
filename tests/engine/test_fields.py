"""Packed arrays: bit fields in any layout and any expression, and no neighbour is ever changed."""

import copy
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch as library
import torch

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.arrays import placed
from tests.support.generate import SEEDS, choice
from tests.support.oracle import two_to_a_byte

INT4 = np.dtype(ml_dtypes.int4)
DTYPES = [INT4, np.dtype("uint2"), np.dtype("float6_e3m2fn")]  # one for each packing


def sample(rng, shape, dtype):
    return rng.integers(0, 1 << oracle.bits_of(dtype), shape, np.uint8).view(dtype)


def holding(rng, logical, tag):
    """With junk in its padding, between guard pages."""
    data = oracle.bit_stream(oracle.pack(logical.view("u1"), tag, 1).view(logical.dtype))
    buffer = placed(rng, data.size)
    buffer[:] = data
    return nl.from_physical(buffer, tag, logical.shape, logical.dtype), buffer


def anywhere(rng, logical):
    """In any layout, and starting at any phase."""
    skips = rng.integers(0, 4, logical.ndim) * rng.integers(2)
    larger = np.pad(logical.view("u1"), [(n, 0) for n in skips], "wrap").view(logical.dtype)
    whole, _ = holding(rng, larger, generate.tag(rng, logical.ndim, rng.integers(2)))
    return whole[tuple(slice(n, None) for n in skips)]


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
    for own in DTYPES if engine == "jit" else oracle.PACKED * 4:
        shape = generate.shape(rng, rng.integers(1, 4))
        logical = sample(rng, shape, own)
        first, second = (generate.tag(rng, len(shape), rng.integers(2)) for _ in range(2))
        source, _ = holding(rng, logical, first)
        wide = source.to(second, dtype := choice(rng, ["i1", "f4"]) if own == INT4 else "f4")
        oracle.assert_same_bits(wide.physical, oracle.pack(logical.astype(dtype), second))
        for origin in wide.to(first), source:
            result, buffer = holding(rng, sample(rng, shape, own), second)
            assert nl.explain(nl.copyto, result, origin).engines == (engine,)
            assert np.array_equal(buffer, oracle.bit_stream(oracle.pack(logical, second)))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_slices_at_any_offset(engine, seed):
    rng = np.random.default_rng([seed, 5])
    for own in DTYPES if engine == "jit" else oracle.PACKED * 4:
        shape = generate.shape(rng, rng.integers(1, 4))
        logical, key = sample(rng, shape, own), generate.key(rng, shape)
        x, _ = holding(rng, logical, generate.tag(rng, len(shape), rng.integers(2)))
        oracle.assert_same_bits(x[key].to("C"), logical[key])
        x[key] = logical[key] = sample(rng, logical[key].shape, own)
        bits = np.unpackbits(x.storage, bitorder="little")
        places = x.layout.offsets()[..., None] * oracle.bits_of(own) + range(oracle.bits_of(own))
        codes = np.packbits(bits[places], -1, bitorder="little")[..., 0]
        assert np.array_equal(codes, logical.view("u1"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_reductions_and_expressions(engine, seed):
    rng = np.random.default_rng([seed, 6])
    for own in DTYPES:
        shape = generate.shape(
            rng, rng.integers(1, 4), most=choice(rng, [3000, 600_000]) if engine == "jit" else 3000
        )
        a, b = sample(rng, shape, own), sample(rng, shape, choice(rng, [own, INT4]))
        axes = tuple(np.flatnonzero(rng.integers(2, size=len(shape))).tolist()) or None

        def function(x, y, axes=axes):
            product = x.astype("f8") * y.astype("f8")
            return product.sum(axes), product, x * x, (x > 0).sum(axes), product.max().astype(INT4)

        given, results = (anywhere(rng, a), anywhere(rng, b)), []
        report = nl.explain(lambda g=given, r=results: r.extend(nl.fuse(function)(*g)))
        assert set(report.engines) == {engine} or "end within a byte" in report
        with np.errstate(all="ignore"):
            *expected, _ = function(a, b)
        for result, values in zip(results, [*expected, oracle.cast(expected[1].max(), INT4)]):
            assert result.dtype == values.dtype and np.array_equal(result, values), report


def test_totals_are_wide_and_a_row_of_odd_length_has_vector_code(jit):
    logical = np.random.default_rng(0).integers(-8, 8, (301, 1003), np.int8)
    x = nl.asarray(logical, dtype="int4")
    for name in "sum", "max", "argmin", "mean":
        for axis in 0, 1:
            assert set(nl.explain(getattr(x, name), axis).engines) == {"jit"}
            oracle.assert_same_bits(getattr(x, name)(axis), getattr(logical, name)(axis))
    assert (x > 100).sum() == 0 and (x + x).dtype == INT4
    assert nl.ones(99, dtype="float4_e2m1fn").sum().item() == 99


@pytest.mark.parametrize("dtype", oracle.RARE_FLOAT8 + oracle.PACKED_FLOATS, ids=str)
def test_narrow_floats_have_the_bits_of_ml_dtypes(cpu, dtype):
    every = np.arange(1 << oracle.bits_of(dtype), dtype="u1").view(dtype)
    halves = np.arange(1 << 16, dtype="u4") << 16
    with np.errstate(all="ignore"):
        values = (halves[:, None] + np.uint32([0, 1, 0xFFFF])).view("f4").ravel()
        for given, to in (
            (every, "f4"),
            (every, "i2"),
            (values, dtype),
            (values.astype("f8"), dtype),
        ):
            oracle.assert_same_bits(nl.asarray(given).astype(to), oracle.cast(given, to))


@pytest.mark.parametrize("dtype", oracle.RARE_FLOAT8 + oracle.PACKED, ids=str)
def test_exchange_and_files(tmp_path, dtype):
    rng = np.random.default_rng(0)
    for shape in (3, 8), (3, 5):
        x = nl.asarray(logical := sample(rng, shape, dtype))
        shared = nl.from_dlpack(x.T)
        assert np.shares_memory(shared.storage, x.storage) and shared.dtype == dtype
        oracle.assert_same_bits(shared, logical.T)
        oracle.assert_same_bits(pickle.loads(pickle.dumps(x[1:])), logical[1:])
        for name, saved in ("a.safetensors", x), ("b.safetensors", x.to("Ab2a")), ("a.npy", x):
            nl.save(tmp_path / name, saved)
            assert nl.load(tmp_path / name).storage.tobytes() == saved.storage.tobytes()


def test_pytorch_and_its_safetensors_files(tmp_path):
    data = torch.arange(0, 240, 10, dtype=torch.uint8).reshape(4, 6)
    names = "float4_e2m1fn_x2", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"
    theirs = {name: data.clone().view(getattr(torch, name)) for name in names}
    library.save_file(theirs, tmp_path / "a.safetensors")
    nl.save(tmp_path / "b.safetensors", ours := nl.load(tmp_path / "a.safetensors"))
    for name, again in library.load_file(tmp_path / "b.safetensors").items():
        assert again.dtype == theirs[name].dtype and again.view(torch.uint8).equal(data)
        oracle.assert_same_bits(nl.asarray(again), ours[name])
        if name != names[0]:
            oracle.assert_same_bits(ours[name].astype("f4"), again.float().numpy())
            assert torch.from_dlpack(ours[name]).dtype == again.dtype
    assert ours[names[0]].shape == (4, 12) and ours[names[0]][0, :4].tolist() == [0, 0, -1, 0]


def test_threads_never_share_a_byte():
    logical = np.random.default_rng(0).integers(-8, 8, (1001, 1003), np.int8)
    nl.set_num_threads(7)
    source, result = nl.asarray(logical.T.copy().T), nl.empty(logical.shape, dtype=INT4)
    report = nl.explain(nl.copyto, result, source)
    assert re.search("groups of 2 elements, threads: [2-7]", report)  # by the size of the caches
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
        (lambda x: x.physical, TypeError, "use .storage"),
        (lambda x: x.view("uint8"), nl.LayoutError, "differ in size"),
        (lambda x: x.__dlpack__(), BufferError, "export .storage"),
        (lambda x: x[1:].__dlpack__(max_version=(1, 1)), BufferError, "starts within a byte"),
        (memoryview, BufferError, "no format for int4"),
        (lambda x: nl.asarray(np.asarray(x), copy=False), ValueError, "needs a copy"),
        (lambda x: nl.from_physical(np.asarray(x), "C"), TypeError, "a byte for each item"),
        (lambda x: nl.from_physical(x.storage, "C", dtype="int4"), nl.LayoutError, "shape="),
        (lambda x: nl.from_physical(x.storage, "C", 3, "int4"), nl.LayoutError, "needs 2 bytes"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(nl.ones(5, dtype="int4"))
