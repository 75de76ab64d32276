"""A fused function gives what it gives unfused, in the fewest kernels."""

import collections
import math
import sys

import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, broadcastable, dirty, disguised
from tests.support.generate import SEEDS, choice
from tests.support.process import run_python
from tests.support.sanitizer import measures_memory

A, B = np.random.default_rng(0).standard_normal((2, 2, 20, 5, 7), np.float32)
CHANNELS = np.linspace(1, 2, 20, dtype=np.float32)


def passes(function, *args, **kwargs):
    return nl.explain(function, *args, **kwargs).engines


def softmax(x, axis):
    grown = np.exp(x - x.max(axis, keepdims=True))
    return grown / grown.sum(axis, keepdims=True)


def layer_norm(x, scale, eps=1e-5):
    mean, spread = x.mean(1, keepdims=True), 1 / np.sqrt(x.var(1, keepdims=True) + eps)
    return (x - mean) * spread * scale[:, None, None], mean, spread


def random_function(rng):
    """Steps that each combine two earlier values. It returns the last one or two."""
    steps = [
        lambda x, y: x + y,
        lambda x, y: x * y - x,
        lambda x, y: x / y,
        lambda x, y: np.where(x < y, x * 0.5, y),
        lambda x, y: np.sqrt(abs(x)) - y,
        lambda x, y: (x > 1) * y,
    ]
    plan = [(choice(rng, steps), *rng.integers(100, size=2)) for _ in range(rng.integers(2, 6))]
    returned = rng.integers(1, 3)

    def function(*values):
        values = list(values)
        for step, first, second in plan:
            values.append(step(values[-1 - first % 2], values[second % len(values)]))
        return values[-returned:]

    return function


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_functions_have_numpys_bits(engine, seed):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        function, shape = random_function(rng), generate.shape(rng, most=100_000)
        dtypes = [choice(rng, ["f4", "f4", "f8", "f2", "i2"]) for _ in range(3)]
        values = [generate.values(rng, broadcastable(rng, shape), dtype) for dtype in dtypes]
        with np.errstate(all="ignore"):
            expected = function(*values)
        results = nl.fuse(function)(*(disguised(rng, logical) for logical in values))
        for result, wanted in zip(results, expected, strict=True):
            assert_holds(result, np.asarray(wanted))


def test_one_kernel():
    @nl.fuse
    def block(x, scale, bias, skip):
        return nl.maximum(x * scale + bias + skip, 0)

    x, skip = (nl.ones((8, 64, 56, 56), dtype="f4", layout=tag) for tag in ("nChw16c", "nhwc"))
    args = x, np.full((64, 1, 1), 2, "f4"), -1.5, skip
    assert passes(block, *args) == ("jit",)
    assert block(*args).layout == x.layout and (block(*args) == 1.5).all()


@measures_memory
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_grows_by_no_more_than_the_result():
    code = """
        import re
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        def block(x, y):
            return nl.maximum(x * 2 + y, 0)
        x, y = (nl.ones((64, 64, 56, 56), dtype="f4", layout=tag) for tag in ("nChw16c", "nhwc"))
        kept = [nl.fuse(block)(x, y)]  # compiles
        for function in nl.fuse(block), block:
            before = peak()
            kept.append(function(x, y))
            print((peak() - before) / x.nbytes)
    """
    fused, unfused = map(float, run_python(code).split())
    assert fused < 1.2 < 1.8 < unfused


def test_a_final_reduction_and_what_follows_it_share_the_kernel(engine):
    @nl.fuse
    def distance(x, y, offset):
        return nl.sqrt(((x - y) ** 2).sum((0, 2, 3))) + offset, abs(x - y).max((0, 2, 3))

    args = dirty(A, "aBcd8b"), dirty(B, "acdb"), CHANNELS
    assert passes(distance, *args) == (engine,)
    for result, expected in zip(distance(*args), distance.__wrapped__(A, B, CHANNELS)):
        np.testing.assert_allclose(result, expected, 1e-6)


@pytest.mark.parametrize("tag", ["abcd", "aBcd16b"])
def test_softmax_takes_three_passes_and_layer_norm_two_unless_they_are_nested(engine, tag):
    x, is_nested = dirty(A, tag), (engine, tag) == ("jit", "abcd")
    for axis in 1, -1:
        assert passes(nl.fuse(softmax), x, axis) == (engine,) * (
            1 if is_nested and axis == 1 else 3
        )
        np.testing.assert_allclose(nl.fuse(softmax)(x, axis), softmax(A, axis), 2e-6)
    assert passes(nl.fuse(layer_norm), x, CHANNELS) == (engine,) * (1 if is_nested else 2)
    for result, expected in zip(nl.fuse(layer_norm)(x, CHANNELS), layer_norm(A, CHANNELS)):
        assert result.layout.format == tag
        np.testing.assert_allclose(result, expected, atol=2e-6)


def test_a_reduced_result_broadcasts_as_in_numpy(engine):
    def function(x):
        return x - x.sum(1), x.max(0).sum() + x.argmin(1)[::-1]

    a = np.arange(16).reshape(4, 4) ** 2 % 7
    for result, expected in zip(nl.fuse(function)(dirty(a, "aB3b")), function(a)):
        assert_holds(result, expected)


def test_new_scalars_plan_and_compile_nothing(jit, monkeypatch):
    from ndlayout._cpu import plan

    @nl.fuse
    def blend(x, y, weight):
        return weight * x + (1 - weight) * y

    blend(A, B, 0.5)
    monkeypatch.setattr(plan.Plan, "__init__", None)
    for weight in 0.1, -0.0, 1e30:
        oracle.assert_same_bits(blend(A, B, weight), weight * A + (1 - weight) * B)


def test_scalars_whose_values_are_needed_get_them():
    @nl.fuse
    def function(x, n, *, centre=False, how="sum"):
        x = x[:n] / math.sqrt(n) * 2**n
        return getattr(x - x.mean() if centre else x, how)()

    x = np.arange(9.0)
    assert [float(function(x, n)) for n in (1, 4)] == [0, 48]
    assert float(function(x, 4, centre=True, how="max")) == 12


def test_rebinding_a_variable_that_it_names_traces_again():
    scale, table = 2, np.array([1, 2])
    function = nl.fuse(lambda x: x * scale + table)
    assert function(np.ones(2)).tolist() == [3, 4]
    scale, table[0] = 10, 5
    assert function(np.ones(2)).tolist() == [15, 12]


def test_nothing_that_it_reads_goes_stale():
    settings, weights, plain = {"shift": 0}, nl.ones(2), np.ones(2)

    def helper(x):
        return x + settings["shift"]

    class Model:
        scale = 1

        @nl.fuse
        def forward(self, x):
            return nl.fuse(helper)(x) * self.scale

    model, derived = Model(), nl.fuse(lambda x: x * weights + weights * 2 + plain[0])
    x = np.ones(2)
    assert (model.forward(x).tolist(), derived(x).tolist()) == ([1, 1], [4, 4])
    settings["shift"] = 1
    assert model.forward(x).tolist() == [2, 2]
    model.scale = 10
    weights += 1
    plain[0] = 0
    assert (model.forward(x).tolist(), derived(x).tolist()) == ([20, 20], [6, 6])


class Scale:
    def __init__(self, value):
        self.value = value

    def __mul__(self, x):
        return x * self.value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return 0


@pytest.mark.parametrize(
    ("state", "use", "change"),
    [
        (np.ones(2), lambda x, w: x * w / float(w.sum()), lambda w: w.put(0, 3)),
        (np.ones(2, ">f8"), lambda x, w: x * w, lambda w: w.fill(3)),
        (np.ones(10**5), lambda x, w: x * w[0], lambda w: w.fill(3)),
        (collections.UserDict(k=1), lambda x, d: x * d["k"], lambda d: d.update(k=3)),
        (collections.deque([1]), lambda x, d: x * d[-1], lambda d: d.append(3)),
        ([1, 2], lambda x, own: x * own[-1], list.pop),
        (Scale(1), lambda x, scale: scale * x, lambda scale: setattr(scale, "value", 3)),
    ],
)
def test_outside_state_of_every_kind(state, use, change):
    fused, x = nl.fuse(lambda x: use(x, state)), np.ones(2)
    before = fused(x).tolist()
    change(state)
    assert before != fused(x).tolist() == use(x, state).tolist()


def test_equal_arguments_need_not_be_the_same():
    fused, x = nl.fuse(lambda x, scale: scale * x), np.ones(2, np.int8)
    assert [fused(x, Scale(value)).dtype for value in (2, 2.0)] == ["int8", "float64"]


def test_a_function_that_counts_its_calls_sees_each():
    calls = 0

    @nl.fuse
    def function(x):
        nonlocal calls
        calls += 1
        return softmax(nl.exp(x) * CHANNELS[:, None, None], 1) * math.pi

    function(A), function(B)
    assert calls == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x / (1 << n) * ~n,
        lambda x, n: x * ((n > 0) + (n > 1)) * divmod(n, 2)[0],
        lambda x, n: x * round(n / 2) * {3: 0.5}[n],
        lambda x, n: x.sum(np.int64(n)),
    ],
)
def test_python_numbers_keep_their_meaning(function):
    np.testing.assert_allclose(nl.fuse(function)(A, 3), function(A, 3), atol=1e-6, strict=True)


def test_views_containers_and_nested_calls(engine):
    Pair = collections.namedtuple("Pair", "gate value")
    double = nl.fuse(lambda x: x + x)

    def function(inputs, offsets):
        gate, value = np.split(double(inputs["x"]), 2, axis=1)
        gate = gate.copy()
        gate += offsets[0].reshape(-1, 1, 1)[:10] - offsets[1]
        return Pair(gate.astype("float16").mT, np.zeros_like(value) + value[..., ::-1])

    result = nl.fuse(function)({"x": dirty(A, "aBcd8b")}, [CHANNELS, 1.0])
    assert isinstance(result, Pair)
    for ours, expected in zip(result, function({"x": nl.asarray(A)}, [CHANNELS, 1.0])):
        assert_holds(ours, expected)


def test_out_and_layout(engine):
    both = nl.fuse(lambda x, y: (y, x + y))
    assert [r.layout.format for r in both(A, B, layout="nhwc")] == ["acdb"] * 2
    assert [r.layout.format for r in both(A, B, layout=["nChw8c", None])] == ["aBcd8b", "abcd"]
    x, y = dirty(A, "aBcd8b"), dirty(B, "acdb")
    first, second = both(x, y, out=(x, y))
    assert first is x and second is y
    assert_holds(x, B)
    assert_holds(y, A + B)


def test_an_output_may_replace_an_input_that_a_later_kernel_reads(engine):
    x = nl.asarray([[1, 2], [3, 4]])
    total, doubled = nl.fuse(lambda x: (x.sum(0), x - x.max()))(x, out=(x[0], None))
    assert (total.tolist(), doubled.tolist()) == ([4, 6], [[-3, -2], [-1, 0]])


def changes_its_argument(x):
    x += 1
    return x


def assigns(x):
    y = x + 1
    y[0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"branch.*nl\.where"),
        (lambda x: max(x, 0), r"nl\.maximum"),
        (lambda x: nl.sort(x), "sort cannot be traced; do it outside"),
        (lambda x: x.cumsum(), "cumsum cannot be traced"),
        (lambda x: x @ x, "matmul cannot be traced"),
        (lambda x: nl.nonzero(x), "nonzero .*cannot be traced"),
        (lambda x: x[x > 0], "mask, .*cannot be traced"),
        (lambda x: x * float(x.sum()), "Python number"),
        (lambda x: np.asarray(x), "ndarray"),
        (lambda x: x.to("ba"), "layout= to the fused function"),
        (lambda x: nl.add(x, 1, out=np.ones((2, 2))), "out="),
        (changes_its_argument, r"x = x \+ y"),
        (assigns, r"nl\.where"),
        (lambda x: None, "must return"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(function, words):
    with pytest.raises(TypeError, match=words):
        nl.fuse(function)(np.ones((2, 2)))


def test_other_mistakes():
    with pytest.raises(TypeError, match="branch"):
        nl.fuse(lambda x: x if x.sum() > 0 else -x)(A)
    kept = []
    nl.fuse(lambda x: kept.append(x) or x)(A)
    with pytest.raises(TypeError, match="outside the call"):
        nl.fuse(lambda x: x + kept[0])(A)
    with pytest.raises(ValueError, match="2 results"):
        nl.fuse(lambda x: (x, x))(A, out=A.copy())
    with pytest.raises(ValueError, match="two results"):
        nl.fuse(lambda x: (x, -x))(A, out=(A.copy(),) * 2)
    first, second = np.zeros(3), np.broadcast_to(np.zeros(1), (1,))
    with pytest.raises(ValueError, match="read-only"):
        nl.fuse(lambda x: (x, x[:1]))(np.ones(3), out=(first, second))
    assert not first.any()
