"""Every cast, on both engines, at the values where casts go wrong."""

import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.oracle import BFLOAT16, FLOAT8, NIBBLES


def hard_values(dtype):
    if dtype.kind == "b":
        return np.arange(67) % 3 == 0
    if dtype in NIBBLES:
        return (np.arange(261, dtype="u2") % 16).astype("u1").view(dtype)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize + 5).astype(f"u{dtype.itemsize}").view(dtype)
    random = generate.values(np.random.default_rng(0), (4001,), dtype)
    if dtype.kind in "iu":
        ties = [
            2**a + 2**b + c
            for a in range(64)
            for b in (0, a - 8, a - 11, a - 24, a - 53)
            if b >= 0
            for c in (-2, -1, 0, 1)
        ]
        wrapped = np.array([sign * t % 2**64 for t in ties for sign in (1, -1)], np.uint64)
        return np.concatenate([wrapped.astype(dtype), random])
    with np.errstate(all="ignore"):
        pairs = (np.arange(0, 0x7FFF, 7)[:, None] + [0, 1]).astype("u2")
        ties = [pairs.view(narrow).astype("f8").mean(axis=1) for narrow in ("f2", BFLOAT16)]
        powers = 2.0 ** np.arange(-30, 66)
        ties += [pairs.astype("u1").view(narrow).astype("f8").mean(axis=1) for narrow in FLOAT8]
        marks = np.concatenate(
            [*ties, powers, powers - 1, powers - 0.5, [0, 464, 61440, 65520, np.inf, np.nan]]
        )
        marks = np.concatenate([marks, -marks]).astype(dtype)
        near = [np.nextafter(marks, dtype.type(towards)) for towards in (-np.inf, np.inf)]
    return np.concatenate([marks, *near, random])


def check_casts(source, dtypes, engine):
    values = hard_values(source)
    array = nl.asarray(values)
    for dtype in dtypes:
        result = nl.empty(values.shape, dtype=dtype)
        assert nl.explain(nl.copyto, result, array).engines[0] == engine
        oracle.assert_same_bits(result, oracle.cast(values, dtype), f"{source} to {dtype}")


@pytest.mark.parametrize("source", oracle.COMPILED, ids=str)
def test_kernels(cpu, source):
    check_casts(source, oracle.COMPILED, "jit")


@pytest.mark.parametrize("narrow", FLOAT8 + NIBBLES, ids=str)
def test_kernels_for_float8_and_4_bits(cpu, narrow):
    others = [*oracle.FLOATS, *map(np.dtype, ["?", "i1", "u2", "i4", "u8"]), *FLOAT8, *NIBBLES]
    others = others if cpu == "native" else [np.dtype("f4")]
    check_casts(narrow, others, "jit")
    for source in others:
        check_casts(source, [narrow], "jit")


@pytest.mark.parametrize("source", oracle.COMPILED + FLOAT8 + NIBBLES, ids=str)
def test_reference(set_variable, source):
    set_variable("NDLAYOUT_ENGINE", "numpy")
    check_casts(source, oracle.COMPILED + FLOAT8 + NIBBLES, "numpy")


def test_known_roundings_in_the_body_and_the_tail(engine):
    given = np.array(
        [0x3F808000, 0x3F818000, 0x3E89CCD5, 0x7F7FFFFF, 0x7F800001, 0x00018000] * 11, "u4"
    )
    bits = nl.asarray(given.view("f4")).to(dtype="bfloat16").storage.view("u2")
    assert bits.tolist() == [0x3F80, 0x3F82, 0x3E8A, 0x7F80, 0x7FC0, 0x0002] * 11
    given = np.array([65519, 65520, 2**-25, 1 + 2**-11 + 2**-30] * 11)
    bits = nl.asarray(given).to(dtype="float16").storage.view("u2")
    assert bits.tolist() == [0x7BFF, 0x7C00, 0, 0x3C01] * 11


def test_any_nonzero_byte_is_true(engine):
    flags = nl.from_physical(bytes([0, 1, 2, 255]), "C", 4, bool)
    assert flags.to(dtype="float32").tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers_are_moved_by_kernels_and_cast_by_numpy(jit, dtype):
    dtype = nl.empty((), dtype=dtype).dtype
    values = generate.values(np.random.default_rng(0), (3, 21, 19), dtype)
    x = nl.asarray(values)
    assert nl.explain(x.to, "aBc8b").engines == ("jit",)
    assert x.to("aBc8b").storage.tobytes() == oracle.pack(values, "aBc8b").tobytes()
    real = nl.asarray(np.arange(6.0))
    assert nl.explain(real.to, None, dtype).engines == ("numpy",)
    assert real.to(None, dtype).tolist() == list(range(6))
