"""A repeated call stays out of Python, and is the same in all else as a first one."""

import gc
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, dirty, disguised
from tests.support.generate import SEEDS, choice
from tests.support.kernels import forget_calls, python_calls
from tests.support.process import ROOT

SHAPE = 6, 10
leaky = nl.fuse(lambda x, slope: nl.where(x > 0, x, slope * x))

# `n` and `i` are numbers that differ in every call.
REPLAYED = """
    x + y; x * n; n - x; k // i; k > i; x + row; x + plain; -x; x ** 2; divmod(k, 3); nl.exp(x)
    x.__iadd__(y); x.__imul__(n); nl.add(x, y, out=z); nl.where(mask, x, n); x.clip(0, n)
    nl.sum(x); nl.max(x, axis=0); nl.std(x, axis=1, keepdims=True)
    x.to('Ba4b'); x.to(dtype='float64'); x.copy(); x.astype('int32'); nl.copyto(z, x); z.fill(n)
    x[i]; x[i : i + 2]; x[..., None]; x[i, 3]; z.__setitem__(i, row); z.__setitem__((i, 2), n)
    x.T; x.transpose(1, 0); x.reshape(-1); x.reshape(2, 3, 10); nl.flip(x); nl.split(x, 2)
    nl.zeros((3, 4)); nl.full((3, 4), n, layout='Ab2a'); nl.ones_like(x); nl.asarray(plain)
    nl.concat([x, y], axis=1); nl.stack([x, y]); x.__dlpack__(copy=True)
    leaky(x, n); leaky(x, slope=n, out=z); x.sum(0); x.mean()
"""


@pytest.mark.parametrize("layout", ["C", "aB4b"])
@pytest.mark.parametrize("text", REPLAYED.strip().replace("\n    ", "; ").split("; "))
def test_a_repeated_call_does_not_enter_python(jit, text, layout):
    def variables(i):
        names = {name: nl.ones(SHAPE, dtype="f4", layout=layout) for name in "xyz"}
        names |= {"k": names["x"].astype("i4"), "mask": names["x"] > 0, "row": names["y"][0]}
        return names | {"plain": np.ones(SHAPE, "f4"), "n": i / 8, "i": i, "nl": nl, "leaky": leaky}

    first, later = (eval(f"lambda: {text}", variables(i)) for i in (1, 2))
    forget_calls()
    assert python_calls(first)
    assert python_calls(later) == []


def test_small_calls_on_numpy_are_replayed_too():
    x, y = nl.ones(SHAPE), nl.ones(SHAPE, layout="F")
    for call in lambda: x + x, lambda: x + y, lambda: nl.exp(x), lambda: x.sum(0):
        forget_calls()
        call()
        assert python_calls(call) == [] and nl.explain(call).engines == ("numpy",)


# Each has the same bits on every engine, and makes sense for two arrays of one shape.
STATEMENTS = """
    r = a + b; r = a * n - b; r = n / a; r = a > b; r = xp.where(a < n, a, b); r = a.astype('f8')
    a += b; a -= n; xp.subtract(a, b, out=b); xp.copyto(a, b); a[...] = b[::-1]; a[i] = b[0]
    a[i, 1] = n; a[:, i] = n; a[1:] += b[:-1]; a[i : i + 2] = b[1:3]; a[a > n] = 1
    r = a[i] * b[i - 1]; r = a[i, i]; r = a.T.copy(); r = a.reshape(-1)[i::3] + 1
    r = xp.concatenate([a, b], axis=1); r = xp.stack([a, b]); r = xp.full_like(a, n)
    r = (a > n).sum(0); r = a.argmax(); r = fused(a, b, n); r = a + np.float32(n); r = a[[i, 0]]
"""


@pytest.mark.parametrize("setting", ["auto", "jit"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_programs_agree_with_numpy_whatever_they_alias(set_variable, setting, seed):
    """Few signatures, and many ways in which their arrays can overlap."""
    set_variable("NDLAYOUT_ENGINE", setting)
    rng = np.random.default_rng(seed)
    statements = rng.permutation(STATEMENTS.strip().replace("\n    ", "; ").split("; "))[:8]
    expected = [rng.standard_normal((12, 6), np.float32) for _ in "ab"]
    arrays = [nl.asarray(expected[0].copy()), disguised(rng, expected[1])]
    sides = (arrays, nl.fuse(lambda a, b, n: a * n + b)), (expected, lambda a, b, n: a * n + b)
    for _ in range(400):
        text, n, i = choice(rng, statements), float(rng.standard_normal()), int(rng.integers(1, 5))
        picks, same = rng.integers(2, size=(2, 2)) * [1, choice(rng, [1, 6])], rng.random() < 0.2
        results = []
        for wholes, fused in sides:
            a, b = (wholes[which][start : start + 6] for which, start in picks)
            names = {"a": a, "b": a if same else b, "n": n, "i": i, "r": 0, "fused": fused}
            with np.errstate(all="ignore"):
                exec(text, {"xp": np, "np": np}, names)
            results.append([names["r"], *wholes])
        for ours, theirs in zip(*results):
            np.testing.assert_array_equal(np.asarray(ours), theirs, text, strict=True)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("k + 100", "k + 300"),
        ("k ** 2", "k ** -2"),
        ("k ** k", "k ** -k"),
        ("k.fill(5)", "k.fill(500)"),
        ("k.__setitem__((0, 0), 5)", "k.__setitem__((0, 0), 500)"),
        ("x[5]", "x[6]"),
        ("x[-6, 0]", "x[-7, 0]"),
        ("x.sum(1)", "x.sum(2)"),
        ("x.sum(1)", "x.sum(1.0)"),
        ("x.reshape(3, 20)", "x.reshape(3, 21)"),
        ("x.to('ba')", "x.to('bc')"),
        ("x + x", "x + x.T"),
        ("x.__iadd__(1)", "frozen.__iadd__(1)"),
        ("x.__setitem__((0, 0), 1.0)", "frozen.__setitem__((0, 0), 1.0)"),
        ("nl.copyto(plain, x)", "nl.copyto(np.broadcast_to(plain, plain.shape), x)"),
        ("np.divmod(x, 2, out=(x, x.copy()))", "np.divmod(x, 2, out=(x, x[...]))"),
        ("nl.quantize(x, 0.5)", "nl.quantize(x, float('nan'))"),
        ("nl.full(2, 1, dtype='u1')", "nl.full(2, -1, dtype='u1')"),
    ],
)
def test_bad_arguments_raise_the_same_first_and_later(engine, good, bad):
    names = {"x": nl.ones(SHAPE), "k": nl.ones(SHAPE, dtype="i1"), "plain": np.ones(SHAPE)}
    names |= {"frozen": names["x"].broadcast_to(SHAPE), "nl": nl, "np": np}
    good, bad = (eval(f"lambda: {text}", names) for text in (good, bad))
    forget_calls()
    errors = []
    for repeats in 0, 1, 1000:
        for _ in range(repeats):
            good()
        with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as caught:
            bad()
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1] == errors[2]


def test_equal_numbers_of_other_types_are_other_calls():
    x = nl.ones(3, dtype=bool)
    for _ in range(3):
        assert [(x + one).dtype for one in (True, 1, 1.0, 1j)] == ["?", "i8", "f8", "c16"]
        assert [bool(nl.signbit(x * zero)[0]) for zero in (0.0, -0.0)] == [False, True]
        assert [(x.astype("u1") < n).tolist()[0] for n in (2, -1, 300)] == [True, False, True]


def test_settings_and_explain_reach_a_call_that_is_replayed(set_variable):
    x = nl.ones((1024, 1024), dtype="f4")
    for _ in range(3):
        x + x
    assert nl.explain(lambda: x + x).engines == ("jit",)
    nl.set_num_threads(1)
    assert python_calls(lambda: x + x) and "threads: 1" in nl.explain(lambda: x + x)
    set_variable("NDLAYOUT_ENGINE", "fastest")
    with pytest.raises(ValueError, match="NDLAYOUT_ENGINE"):
        x + x


def test_a_tape_keeps_no_argument_or_result_alive():
    plain = np.ones(SHAPE)
    x = nl.asarray(plain)
    results = [x + plain, x[1], leaky(x, 0.5), x @ plain.T, nl.concat([x, plain])]
    references = [weakref.ref(array) for array in (plain, x, *results)]
    del plain, x, results
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_threads_that_record_replay_and_evict_at_once():
    def work(seed):
        rng = np.random.default_rng(seed)
        for step in range(300):
            a = generate.values(rng, (rng.integers(1, 6), choice(rng, [7, 9000])), "i4")
            x = dirty(a, choice(rng, ["ab", "aB4b"]))
            x += step
            oracle.assert_same_bits(
                leaky(x, 3).T[1:], np.where(a + step > 0, a + step, 3 * (a + step)).T[1:]
            )
            if step % 50 == seed:
                forget_calls()
                assert nl.explain(x.copy).engines

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_small_call_moves_to_a_kernel_and_keeps_its_bits():
    a = generate.values(np.random.default_rng(0), (1, 20, 7, 7), "f4")
    x = nl.asarray(a)
    forget_calls()
    assert nl.explain(x.to, "nChw16c").engines == ("numpy",)
    assert_holds(x.to("nChw16c"), a)
    for _ in range(30_000):
        result = x.to("nChw16c")
    assert nl.explain(x.to, "nChw16c").engines == ("jit",)
    assert_holds(result, a)


def test_a_pass_of_one_element_moves_with_its_neighbours():
    function = nl.fuse(lambda x, y: (x + 1, y * 2))
    args = nl.ones(16_000, dtype="i4"), nl.ones(1, dtype="i4")
    forget_calls()
    assert nl.explain(function, *args).engines == ("numpy", "numpy")
    for _ in range(30_000):
        results = function(*args)
    assert nl.explain(function, *args).engines == ("jit", "jit")
    assert [result.tolist() for result in results] == [[2] * 16_000, [2]]


@pytest.mark.parametrize("function", [nl.exp, nl.sum, nl.fuse(lambda x: nl.tanh(x) + x)])
def test_where_engines_could_differ_history_does_not_choose(function):
    x = dirty(np.random.default_rng(0).standard_normal((1, 20, 7, 7), np.float32), "aBcd16b")
    forget_calls()
    first = function(x)
    for _ in range(10_000):
        last = function(x)
    oracle.assert_same_bits(last, np.asarray(first))
    assert nl.explain(function, x).engines == ("numpy",)


def test_functions_pickle_by_name():
    assert all(pickle.loads(pickle.dumps(f)) is f for f in (nl.add, nl.sum, nl.concat, nl.sort))
    assert pickle.loads(pickle.dumps(nl.fuse(np.negative)))(nl.ones(2)).tolist() == [-1, -1]


@pytest.mark.network
@pytest.mark.slow
def test_the_gpt2_example():
    done = subprocess.run([sys.executable, ROOT / "examples" / "gpt2.py"], capture_output=True)
    assert done.returncode == 0 and b"tokens agree" in done.stdout, done.stderr.decode()


def test_a_memoryview_is_replayed_by_its_format_shape_and_writability():
    data = np.arange(24, dtype="i4")
    views = [
        data,
        data.view("f4"),
        data.reshape(4, 6),
        data[::-2],
        np.frombuffer(bytes(data), "i4"),
    ]
    for plain in views * 2:
        x = nl.asarray(memoryview(plain))
        assert x.dtype == plain.dtype and np.array_equal(x, plain) and np.shares_memory(x, plain)
        assert np.asarray(x).flags.writeable == plain.flags.writeable
    other = memoryview(data + 1)
    assert python_calls(lambda: nl.asarray(other)) == [] and nl.asarray(other)[0] == 1
