"""A call that a class of shapes serves gives just what Python would have given."""

import contextlib
import hashlib
import math
import operator
import pickle

import numpy as np
import pytest

import ndlayout as nl
from ndlayout import _core
from ndlayout._layout.skeleton import joined, split
from ndlayout._symbols import Family, gcd, maximum, minimum
from tests.support import generate
from tests.support.generate import SEEDS, choice
from tests.support.guard import guarded
from tests.support.kernels import forget_calls, python_calls, replay_off
from tests.support.process import run_python
from tests.support.sanitizer import measures_memory
from tests.support.systems import needs_real_cpu

EDGES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]
# Where kernels take over from NumPy, and threads, rows and streaming begin, for float32.
THRESHOLDS = [1 << 14, 1 << 16, 1 << 17, 1 << 18]


@nl.fuse
def norm(x, y):
    return (x - x.mean(1, keepdims=True)) * y / nl.sqrt(x.var(1, keepdims=True) + x.shape[2])


def in_place(x, y):
    x += y
    return x


CALLS = {
    "to": lambda x, y: x.to("cab", "f2"),
    "to blocks": lambda x, y: x.to("aBc8b"),
    "to int4": lambda x, y: x.astype("int4"),
    "add": lambda x, y: x + y,
    "in place": in_place,
    "exp": lambda x, y: nl.exp(x[:, 1:, ::2]),
    "sum": lambda x, y: x.astype("f8").sum((0, 2)),
    "argmax": lambda x, y: x.argmax(1),
    "softmax": lambda x, y: nl.softmax(x, 1),
    "fused": norm,
    "concat": lambda x, y: nl.concat([x, x[:, :1]], 1),
    "pad": lambda x, y: nl.pad(x, ((0, 0), (1, 2), (0, 20))),
    "pad to a size": lambda x, y: nl.pad(x, [(0, -n % 40) for n in x.shape]),
    "reflect": lambda x, y: nl.pad(
        x, ((0, 0), (x.shape[2] % 30, 9), (0, x.shape[1] % 50)), "reflect"
    ),
    "roll": lambda x, y: nl.roll(x, (x.shape[2] // 2, -x.shape[1]), (1, 2)),
    "take": lambda x, y: nl.take(x, np.arange(x.shape[2]) // 2, 2),
    "quantize": lambda x, y: nl.quantize(x, *nl.choose_scale(x, axis=1), axis=1),
    "resize": lambda x, y: nl.image.resize(x, (x.shape[2] + 9, 12)),
    "frame": lambda x, y: nl.image.to_tensor(
        x.astype("u1"), pixel="gray", size=(x.shape[1] + 9, 40), fit="letterbox", antialias=True
    ),
    "reshape": lambda x, y: x.reshape(x.shape[0], -1).T @ nl.ones((x.shape[0], 2), dtype="f4"),
}


def random_shape(rng):
    if rng.random() < 0.5:
        return tuple(
            choice(rng, EDGES) if rng.random() < 0.6 else int(rng.integers(1, 90)) for _ in range(3)
        )
    first, second = (int(extent) for extent in rng.integers(1, 40, 2))
    return first, second, choice(rng, THRESHOLDS) // (first * second) + int(rng.integers(2))


def outcome(name, tag, shape):
    """Its arrays touch guard pages."""
    rng = np.random.default_rng(shape)

    def array(tag, shape):
        nbytes = 4 * nl.Layout(tag, shape).span
        x = nl.from_physical(guarded(nbytes, sum(shape) % 2), tag, shape, "f4")
        x[...] = rng.random(shape, np.float32) * 7
        return x

    try:
        result = CALLS[name](array(tag, shape), array("a", shape[2:]))
    except (ValueError, IndexError) as error:
        return repr(error)
    return repr(result.layout), str(result.dtype), hashlib.sha1(result.storage).hexdigest()


def cases(name, seed, count):
    rng = np.random.default_rng([seed, len(name)])
    tag = choice(rng, ["abc", "acb", "aBc4b"])
    return [(name, tag, random_shape(rng)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(max(SEEDS // 4, 1)))
@pytest.mark.parametrize("name", CALLS)
def test_history_changes_nothing(name, seed):
    chosen = cases(name, seed, 12)
    # Each shape is followed by a neighbour, which its class is likely to serve.
    chosen += [(*case[:2], (*case[2][:2], case[2][2] + 16)) for case in chosen]
    served = [outcome(*case) for case in chosen]
    with replay_off():
        assert served == [outcome(*case) for case in chosen]


def test_a_fresh_process_gives_the_same():
    chosen = [cases(name, 0, 12) for name in ("sum", "softmax", "fused", "to")]
    served = [[outcome(*case) for case in some][-1] for some in chosen]
    code = f"""
        from tests.engine.test_shape_classes import outcome
        print([outcome(*case) for case in {[some[-1] for some in chosen]}])
    """
    assert run_python(code) == str(served)


def test_around_the_threshold_of_streaming():
    for rows in 1000, 1001, 2047, 2048, 2049, 3071, 3072, 3073, 4100:
        x = guarded(rows * 4096, True).view("f4").reshape(rows, 1024)
        x[:] = np.arange(x.size, dtype="f4").reshape(x.shape)
        assert np.array_equal(nl.asarray(x).to("F").physical, x.T)


@measures_memory
@needs_real_cpu
def test_past_two_to_the_31_elements():
    row = nl.asarray(np.arange(1 << 16).astype("u1"))
    for rows in 100, 101, 102, 2**15 - 1, 2**15, 2**15 + 1:
        x = row.broadcast_to((rows, 1 << 16))
        assert x.sum() == rows * 256 * sum(range(256))
    x = nl.zeros((2**15 + 9, 1 << 16), dtype="u1")  # its pages stay untouched
    x[-1, -1] = 7
    for rows in 100, 101, 102, 2**15 - 1, 2**15 + 9:
        assert nl.take(x[-rows:], np.full(3, rows - 1), 0)[:, -1].tolist() == [7] * 3


def weight(rows):
    return nl.weights.encode(np.ones((rows, 512), "f4"), "gguf:Q8_0")


def frame(rows):
    return nl.image.Frame("nv12", (np.zeros((2 * rows, 90), "u1"), np.zeros((rows, 90), "u1")))


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda n: nl.ones((1, 20, n, 32), dtype="f4"), lambda x: x.to("nChw16c")),
        (lambda n: np.ones((n, 300), "f4"), lambda x: nl.sum(x, 1)),
        (lambda n: nl.ones((n, 300), dtype="f4"), nl.softmax),
        (lambda n: nl.ones((2, n, 100), dtype="f4"), lambda x: norm(x, 2.0)),
        (lambda n: nl.ones((n, 3)), lambda x: nl.concat([x, x]) * 2),
        (lambda n: (n, 5), nl.zeros),
        (lambda n: nl.ones((n, 300)), lambda x: nl.pad(x, ((0, 200 - len(x)), (0, 0)))),
        (lambda n: nl.ones((n, 300)), lambda x: nl.roll(x, (len(x) - 40, 3), (0, 1))),
        (frame, lambda it: nl.image.to_tensor(it, size=[it.size[0] // 2, 30])),
        (weight, lambda w: w.decode()),
        (frame, lambda it: nl.image.to_tensor(it, size=(it.size[0] // 2, 30), fit="crop")),
    ],
)
def test_most_new_shapes_enter_no_python(make, call):
    forget_calls()
    for rows in range(100, 140):
        call(make(rows))
    arguments = [make(rows) for rows in range(140, 150)]
    entered = [python_calls(lambda: call(argument)) for argument in arguments]  # noqa: B023
    assert sum(set(names) <= {"Frame.size"} for names in entered) >= 8


def test_errors_stay_the_same():
    for rows in range(50, 60):
        x = nl.ones((rows, 400))
        x + x[0], x.reshape(rows, 20, 20), x[:, np.array([399])]
        with pytest.raises(ValueError, match=rf"shapes \({rows}, 400\) and \({rows},\)"):
            x + x[:, 0]
        with pytest.raises(nl.LayoutError, match=rf"cannot reshape \({rows}, 400\) into"):
            x.reshape(rows, 20, 21)
        with pytest.raises(
            IndexError, match=f"index 70 is out of bounds for axis 0 with size {rows}$"
        ):
            nl.take(x, np.full(rows, 70), 0)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.mean() * nl.ones(x.shape),
        lambda x: x / nl.ones(len(x)).sum(),
        lambda x: x + nl.softmax(nl.ones(len(x)))[0],
        lambda x: x + nl.tile(nl.asarray([1.0, 2.0]), len(x)).sum(),
        lambda x: x * sum([len(x) * 0.1, 1e16, 1.0, -1e16]),
        lambda x: x * np.float32(1.1) ** len(x),
        lambda x: x * (np.ones(1, bool) ** (len(x) // len(x) + 1)).itemsize,
        lambda x: x + (len(x) in range(12, 10**12)),
        lambda x: x + (x.shape[0] is x.shape[0] + 1 - 1),
        lambda x: x * math.copysign(1, (len(x) - 13) * 0.0),
    ],
)
def test_a_fused_body_sees_sizes_as_plain_numbers(body):
    fused = nl.fuse(body)
    for x in (nl.ones(n) for n in (11, 12, 13, 50, 300, 12, 301, 9, 77)):
        with replay_off():
            expected = fused(x)
        result = fused(x)
        assert (result.shape, result.tolist()) == (expected.shape, expected.tolist())
    assert not python_calls(lambda: fused(x))


def test_a_result_of_numpy_is_checked_against_the_layout_for_every_shape():
    layout = nl.Layout("C", (14,))
    for call in (
        lambda n: nl.pad(nl.ones(n), 1, "mean", layout=layout),
        lambda n: nl.round(nl.ones(n + 2, dtype="c8"), 1, layout=layout),
    ):
        for n in 30, 12, 20, 12, 21:
            with contextlib.nullcontext() if n == 12 else pytest.raises(nl.LayoutError):
                call(n)


def test_no_symbol_is_left_in_a_result():
    swapped = nl.fuse(lambda x: {"y": x.reshape(x.shape[::-1]) * x.shape[0]})
    for rows in range(10, 16):
        for result in swapped(nl.ones((rows, 11)))["y"], nl.zeros((rows, 12))[1:].T:
            assert {*map(type, (*result.shape, result.size, *result.layout.strides))} == {int}
            assert pickle.loads(pickle.dumps(result.layout)) == result.layout
        assert swapped(nl.ones((rows, 11)))["y"][0, 0] == rows


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_form_is_its_skeleton_and_sizes(seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        shape = generate.shape(rng, rng.integers(1, 5))
        layout = nl.Layout(generate.tag(rng, len(shape)), shape, "f4")
        for view in layout, layout[1:], layout[..., ::-2].T, layout[None].broadcast_to((3, *shape)):
            skeleton, sizes = split(view._form)
            assert joined(skeleton, view.shape, sizes) == view._form


@pytest.mark.parametrize("seed", range(SEEDS))
def test_symbols_do_arithmetic_as_python_does(seed):
    rng = np.random.default_rng(seed)
    names = "add sub mul floordiv mod truediv lt le eq ne gt ge and_"
    operations = [getattr(operator, name) for name in names.split()] + [minimum, maximum]
    operations += [lambda a, b: round(a / 4), lambda a, b: math.floor(a / 3), lambda a, b: abs(a)]
    operations += [lambda a, b: gcd(math.floor(a), math.floor(b)), lambda a, b: a if b else -a]
    _core.watch_traces(True, None)
    for _ in range(100):
        steps = [(choice(rng, operations), *rng.integers(100, size=2)) for _ in range(5)]

        def calculated(*values, steps=steps):
            for operation, first, second in steps:
                values += (operation(values[first % len(values)], values[second % len(values)]),)
            return values

        def attempt(function, values):
            try:
                return function(*values)
            except (ZeroDivisionError, TypeError) as error:
                return type(error)

        family = Family(calculated)
        for _ in range(30):
            values = [int(rng.integers(-6, 7)) << choice(rng, [0, 0, 0, 30, 60]) for _ in range(3)]
            assert attempt(family, values) == attempt(calculated, values)


def test_an_executable_prints():
    from ndlayout._cpu.back_end import Cpu
    from ndlayout._graph import activations, build, values
    from ndlayout._llvm import host
    from ndlayout._program.executable import compile_program

    x = values.argument(0, nl.ones((200, 100), dtype="f4")._type)
    program = build.build([activations.softmax(x, (1,), False)], None)
    lines = str(compile_program(program, Cpu(host.target()), {})).splitlines()
    assert (
        "workspace: 1664 bytes" in lines and sum(line.startswith("launch") for line in lines) == 3
    )
