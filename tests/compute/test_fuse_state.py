"""Whatever a fused function reads or changes, it equals the unfused one, call after call."""

import copy
import enum
import functools
import gc
import itertools
import logging
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.arrays import dirty
from tests.support.kernels import python_calls

X = np.arange(1.0, 5.0)
GAIN = 2


def agree(function, *changes):
    fused = nl.fuse(function)
    seen = []
    for change in [lambda: None, *changes]:
        change()
        for _ in range(3):
            oracle.assert_same_bits(fused(X), function(X))
        seen.append(function(X).tolist())
    assert all(before != after for before, after in itertools.pairwise(seen))


@pytest.mark.parametrize("xp", [np, nl])
def test_an_array_that_it_changes_between_uses(xp):
    def function(x):
        w, total = xp.ones(4), 0
        for _ in range(3):
            total = total + x * w
            w *= 0.5
        return total

    for _ in range(3):
        assert nl.fuse(function)(np.ones(4)).tolist() == [1.75] * 4


@pytest.mark.parametrize("xp", [np, nl])
def test_a_captured_array_that_it_changes(xp):
    w = xp.ones(4)

    @nl.fuse
    def function(x):
        before = x * w
        w[:2] += 1
        return before + w

    assert [function(np.ones(4)).tolist()[1:3] for _ in range(3)] == [[3, 2], [5, 2], [7, 2]]


def test_effects_happen_in_every_call(caplog):
    class Clock:
        t = 0

        def tick(self):
            self.t += 1
            return self.t

    clock, rng, twin = Clock(), np.random.default_rng(0), np.random.default_rng(0)

    @nl.fuse
    def function(x):
        logging.getLogger("model").warning("ran")
        return x * clock.tick() + rng.normal(size=4)

    for t in 1, 2, 3:
        oracle.assert_same_bits(function(X), X * t + twin.normal(size=4))
    assert len(caplog.records) == 3


def test_what_it_reads_in_roundabout_ways(monkeypatch):
    config = types.ModuleType("some_config")
    config.gain = 2
    monkeypatch.setitem(sys.modules, "some_config", config)

    def imports(x):
        from some_config import gain

        return x * gain

    class Base:
        gain = 2

    class Derived(Base):
        pass

    class Mode(enum.Enum):
        FAST = 1

        def gain(self):
            return GAIN

    def helper():
        pass

    model, order, helper.gain = Derived(), {"a": 2, "b": 3}, 2
    agree(imports, lambda: setattr(config, "gain", 3))
    agree(lambda x: x * model.gain, lambda: setattr(Derived, "gain", 3))
    agree(lambda x: x * getattr(model, "la" + "te", 1), lambda: setattr(model, "late", 3))
    agree(lambda x: x * helper.gain, lambda: setattr(helper, "gain", 3))
    agree(lambda x: x * Mode.FAST.gain(), lambda: monkeypatch.setitem(globals(), "GAIN", 5))
    agree(lambda x: x * next(iter(order.values())), lambda: order.update(a=order.pop("a")))


def test_a_pure_function_follows_every_name(monkeypatch):
    scale = 2

    def helper(x, shift=1, *, more=0):
        return x * scale + shift + more

    def rebind():
        nonlocal scale
        scale = 3

    def function(x):
        return abs(helper(x)) * GAIN + np.pi

    fused = nl.fuse(function)
    fused(X)
    assert python_calls(lambda: fused(X)) == []
    agree(
        function,
        rebind,
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.5),
        lambda: setattr(helper, "__defaults__", (5,)),
        lambda: helper.__kwdefaults__.update(more=7),
        lambda: setattr(helper, "__code__", (lambda x, shift, *, more: x - scale).__code__),
        lambda: monkeypatch.setitem(globals(), "abs", np.negative),
        lambda: monkeypatch.setattr(np, "pi", 3.0),
    )


@pytest.mark.parametrize("make", [np.ones, nl.ones, lambda n: nl.ones(n, layout="A3a")])
def test_a_captured_array_is_a_live_operand(make):
    w = make(4)

    def function(x):
        return x * w[::-1] + w

    def rebind():
        nonlocal w
        w = make(4) * 7

    fused = nl.fuse(function)
    fused(X)
    assert python_calls(lambda: fused(X)) == []
    agree(function, lambda: w.fill(3), lambda: w.__setitem__(0, 9), rebind)


def test_a_captured_ndarray_that_is_reshaped_in_place():
    w = np.arange(4.0)
    agree(lambda x: x * w, lambda: w.resize((4, 1), refcheck=False))


def test_what_is_computed_from_captured_arrays_alone_has_numpys_bits(jit):
    w = np.random.default_rng(0).standard_normal(4000, np.float32)
    agree(lambda x: x[:, None] * np.tanh(w) + w.sum(), lambda: w.fill(1))
    agree(lambda x: x if w[0] > 0 else -x, lambda: w.fill(-1))


def test_a_global_that_another_thread_changes_during_tracing(monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2)
    fused = nl.fuse(lambda x: x * GAIN)

    def interrupt(frame, event, _):
        if event == "return" and frame.f_code is fused.__wrapped__.__code__:
            (thread := threading.Thread(target=globals().update, args=[{"GAIN": 3}])).start()
            thread.join()

    sys.setprofile(interrupt)
    try:
        assert fused(X).tolist() == (X * 2).tolist()
    finally:
        sys.setprofile(None)
    assert fused(X).tolist() == (X * 3).tolist()


def test_long_chains_of_arithmetic_on_a_scalar():
    def root(x, a):
        s = a
        for _ in range(60):
            s = 0.5 * (s + a / s)
        for _ in range(1000):
            s = s * (a / a)
        return x * s

    fused = nl.fuse(root)
    for a in 2.0, 3.0, 9.0:
        oracle.assert_same_bits(fused(X, a), root(X, a))


def test_a_long_expression_over_two_layouts(jit):
    def function(x, y):
        for _ in range(150):
            x = np.sqrt(abs(x)) * 0.5 + y
        return x

    a, b = np.random.default_rng(0).standard_normal((2, 1, 20, 9, 9), np.float32)
    x, y = dirty(a, "aBcd16b"), dirty(b, "abcd")
    assert nl.explain(nl.fuse(function), x, y).engines == ("jit",)
    oracle.assert_same_bits(nl.fuse(function)(x, y), function(a, b))


def test_a_captured_array_that_is_also_an_argument_at_first():
    w = nl.ones(4)
    fused = nl.fuse(lambda x: x + x * w)
    assert [fused(x).tolist()[0] for x in (w, w + 1, w + 2)] == [2, 4, 6]
    assert fused(w + 1, out=w).tolist()[0] == 4 and fused(w, out=w.copy()).tolist()[0] == 20


def test_a_function_that_is_dropped_lets_go_of_what_it_captured():
    def use(w):
        nl.fuse(lambda x: x * w)(X)
        return weakref.ref(w)

    reference = use(np.ones(4))
    gc.collect()
    assert reference() is None


def test_changes_to_lists_and_dicts_among_its_arguments():
    def step(x, state):
        state["t"] += 1
        state["past"].append((x * state["t"], "kept"))
        state["queue"].pop(0)
        return x + state["past"][0][0]

    fused = nl.fuse(step)
    ours, theirs = ({"t": 0, "past": [], "queue": [X, X, X, X]} for _ in "12")
    for _ in range(3):
        oracle.assert_same_bits(fused(X, state=ours), step(X, theirs))
    assert ours["t"] == 3 and type(ours["t"]) is int and ours["queue"][0] is X
    assert [x.tolist() for x, _ in ours["past"]] == [x.tolist() for x, _ in theirs["past"]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * {"k1": 2, "k3": 5}.get(f"k{n}", 0),
        lambda x, n: x * 2 if np.isscalar(n) and isinstance(n, int) else x,
        lambda x, n: x * max(n, 2) if n in (1, 3) else -x,
        lambda x, n: (x / 7).round(n),
        lambda x, n: x * 0.9**n + n**-1 + 2 ** (n - 2),
        lambda x, n: x * _table(n),
        lambda x, n: copy.copy(x) + copy.deepcopy(x) * n,
    ],
)
def test_a_number_behaves_as_itself(function):
    x, fused = np.arange(4.0), nl.fuse(function)
    for n in 1, 2, 3, 1, 3, 2:
        assert np.array_equal(fused(x, n), function(x, n))


@functools.cache
def _table(n):
    return np.arange(4) * n


def test_a_branch_on_a_number_and_a_new_exponent_are_replayed(jit):
    fused = nl.fuse(lambda x, t: x / (1 - 0.9**t) if t > 0 else x)
    x = nl.ones(8)
    fused(x, 1)
    assert python_calls(lambda: fused(x, 7)) == []
    assert (fused(x, 7)[0], fused(x, -1)[0]) == (1 / (1 - 0.9**7), 1)


def test_a_stored_number_is_a_number_and_a_stored_array_is_refused_when_used():
    class Layer:
        steps = 0

        @nl.fuse
        def forward(self, x, n):
            self.steps += n
            self.hidden = x * 2
            return self.hidden + 1

    layer = Layer()
    assert [layer.forward(nl.ones(2), 4).tolist() for _ in "ab"] == [[3, 3]] * 2
    assert type(layer.steps) is int and layer.steps == 8
    for use in (lambda: layer.hidden * 2), (lambda: np.asarray(layer.hidden)):
        with pytest.raises(TypeError, match="return it from the function"):
            use()


def test_identities_among_the_arguments_hold():
    x, fused = nl.ones(2), nl.fuse(lambda a, b: a * 2 if a is b else a + 0)
    assert [fused(x, other)[0] for other in (x, x.copy(), x)] == [2, 1, 2]

    def append(x, a, b):
        a.append(1)
        b.insert(0, 2)
        return x * len(a)

    assert nl.fuse(append)(x, both := [], both)[0] == 2 and both == [2, 1]


def test_a_change_before_an_error_is_kept():
    def fail(x, state):
        state["n"] += 1
        raise KeyError

    for state in {"n": 0}, {"n": 0, "array": nl.ones(2)}:
        with pytest.raises(KeyError):
            nl.fuse(fail)(nl.ones(2), state)
        assert state["n"] == 1


def test_a_masked_array_keeps_its_mask():
    assert nl.fuse(lambda m: (m * 2).sum())(np.ma.array([1.0, 2, 3], mask=[0, 1, 0])) == 8


def test_a_writable_view_of_a_read_only_base_can_still_change():
    base = np.ones(4)
    w = base[:]
    base.flags.writeable = False

    def function(x):
        y = x * w
        w[:] += 1
        return y

    assert nl.fuse(function)(nl.ones(4)).tolist() == [1] * 4


def test_a_keyword_that_the_body_also_has_is_refused():
    a, b = nl.ones(2), nl.full(2, 5.0)
    with pytest.raises(TypeError, match="rename the parameter"):
        nl.fuse(lambda x, layout="C": x + 1)(a, layout="F")
    for function in lambda x, out=0: x + out, functools.partial(lambda k, x, *, out=0: x + out, 1):
        with pytest.raises(TypeError, match="out= could be"):
            nl.fuse(function)(a, out=b)
    assert b.tolist() == [5, 5] and nl.fuse(lambda x, out=0: x + out)(a, b).tolist() == [6, 6]
    assert nl.fuse(np.negative)(a, out=b) is b and b.tolist() == [-1, -1]


@pytest.mark.parametrize("number", [2, 2.0, 2j, np.float64(2)])
def test_a_number_argument_promotes_as_it_does_unfused(number):
    def function(x, n):
        return x.astype(np.result_type(x, n)), x.astype(nl.result_type(n * n, "int8"))

    x, fused = nl.ones(2, dtype="f4"), nl.fuse(function)
    for _ in range(2):
        assert [y.dtype for y in fused(x, number)] == [y.dtype for y in function(x, number)]


def test_a_complex_number_is_not_cut_to_its_real_part():
    with pytest.raises(TypeError, match="complex number"):
        nl.fuse(lambda x, k: x + nl.full_like(x, k))(nl.ones(3), 1j)
