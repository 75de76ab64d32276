"""What no tape may take in, and what no cache may keep."""

import gc
import pickle
import sys
import types
import weakref

import numpy as np
import pytest

import ndlayout as nl
from ndlayout import _caches, _core
from ndlayout._program.replay import replayed_with_numbers
from tests.support.kernels import forget_calls, python_calls
from tests.support.process import run_python
from tests.support.sanitizer import measures_memory


def test_an_argument_is_not_mistaken_for_an_equal_number_of_the_body():
    leaky = replayed_with_numbers()(lambda x, slope: nl.where(x > 0, x, x * slope))
    x = nl.asarray([-1.0, 1.0, 3.0])
    assert leaky(x, 0).tolist() == [0, 1, 3]
    assert python_calls(lambda: leaky(x, 2)) == [] and leaky(x, 2).tolist() == [-2, 1, 3]


@pytest.mark.parametrize(
    "read",
    [int, float, abs, lambda n: n + 0, lambda n: n.real, lambda n: {1: 1, 2: 2}[n], np.array],
)
def test_a_number_that_is_read_and_passed_on(read):
    both = replayed_with_numbers()(lambda x, n: x * n + np.float64(read(n)))
    assert [both(nl.ones(1), n).item() for n in (1, 2, 1, 2)] == [2, 4, 2, 4]


def test_an_ndarray_that_is_read_and_passed_on():
    v = np.zeros(2)
    for first in 1, 2, 3:
        v[:] = first, 9
        assert nl.pad(v, 1, constant_values=v).tolist() == [first, first, 9, 9]
    assert [nl.take(0, index).item() for index in (0, -1, 0)] == [0, 0, 0]


def test_a_call_that_starts_again_writes_once():
    def add_then_read(x, n):
        x += n
        return x * float(n)

    function, x = replayed_with_numbers()(add_then_read), nl.zeros(1)
    assert [function(x, n).item() for n in (1, 2, 3)] == [1, 6, 18]


@pytest.mark.parametrize("text", ["x * 2", "x * plain", "x.__iadd__(0)", "nl.sort(x)"])
def test_what_interrupts_a_first_call_is_not_replayed(engine, text):
    """A profiler's hook can run wherever a signal handler or a finaliser can."""
    x, plain = nl.zeros(3), np.ones(3)
    call = eval(f"lambda: {text}", {"x": x, "plain": plain, "nl": nl})
    call()
    _core.forget()
    steps, interruptions = len(python_calls(call)), 0
    for step in range(0, steps, 1 + steps // 100):
        entered = []

        def interrupt(frame, event, _, entered=entered, step=step):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("ndlayout"):
                entered.append(frame)
                if len(entered) == step + 1:
                    nl.add(x, 1, out=x)

        _core.forget()
        sys.setprofile(interrupt)
        try:
            call()
        finally:
            sys.setprofile(None)
        call(), call()
        interruptions += len(entered) > step  # a call that is not traced is shorter
        assert x.tolist() == [interruptions] * 3
    assert interruptions > 2


def test_an_error_from_a_signal_handler_is_not_swallowed():
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "run_once":
            raise TimeoutError

    x = nl.ones(3)
    forget_calls()
    sys.setprofile(interrupt)
    with pytest.raises(TimeoutError):
        x * 2


@pytest.mark.parametrize(("where", "calls_before"), [("_rebuilt", 2), ("frozen", 0)])
def test_nor_is_one_during_a_replay_or_a_trial_of_purity(where, calls_before):
    def interrupt(frame, event, _):
        if frame.f_code.co_name == where:
            raise TimeoutError

    fused, x = nl.fuse(lambda x: {"twice": x * 2}), nl.ones(3)
    for _ in range(calls_before):
        fused(x)
    sys.setprofile(interrupt)
    with pytest.raises(TimeoutError):
        fused(x)


def test_a_finaliser_may_compute_whenever_the_collector_starts():
    class Cyclic:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            x + 1

    x, usual = nl.asarray([1.0, 3.0]), gc.get_threshold()
    for threshold in range(1, 60):
        _core.forget()
        gc.collect(0)
        Cyclic()
        gc.set_threshold(threshold)
        try:
            largest = nl.max(x)
        finally:
            gc.set_threshold(*usual)
        assert largest == 3


@pytest.mark.parametrize(
    "call", [lambda x, to: nl.add(x, 1, layout=to), lambda x, to: nl.concat([x], layout=to)]
)
def test_equal_layouts_keep_their_own_alignments(call):
    x = nl.ones((3, 4, 5), dtype="f4")
    aligned, pitched = (nl.Layout(f"hwc,{gap}=h:64", x.shape, "f4") for gap in ("align", "stride"))
    assert aligned == pitched
    for layout in aligned, pitched, aligned:
        assert call(x, layout).layout.format == layout.format


@pytest.mark.parametrize("rows", [3, 30_000])
def test_a_gather_is_in_c_order_at_any_size(rows):
    x = nl.ones((rows, 4), layout="F")
    indices = np.zeros((rows, 4), int, order="F")
    for result in (
        nl.take_along_axis(x, indices, 1),
        nl.take(x, [0, 1], 1),
        x[indices, indices],
        nl.repeat(x, 2, 1),
    ):
        assert result.layout.is_contiguous("C")


def test_a_fused_function_and_its_globals_are_collected():
    module = types.ModuleType("model")
    module.nl, module.weight = nl, np.ones(3)
    exec("fused = nl.fuse(lambda x: x * weight)", vars(module))
    x = nl.ones(3)
    module.fused(x)
    assert python_calls(lambda: module.fused(x)) == []  # noqa: F821
    weight = weakref.ref(module.weight)
    del module
    gc.collect()
    assert weight() is None


def test_tapes_with_large_constants_make_room_and_spare_the_others():
    ramp, x = nl.fuse(lambda x: x * np.arange(len(x), dtype="f4")), nl.ones(200_100, dtype="f4")
    small = x[:3]
    for length in range(200_000, 200_100):
        assert ramp(x[:length])[-1] == length - 1
        assert _core.tape_bytes() <= 32 << 20
        if length == 200_000:
            nl.exp(small)
    assert python_calls(lambda: (nl.exp(small), ramp(x[:length]))) == []


@measures_memory
def test_programs_with_large_tables_stay_within_the_budget():
    import tracemalloc

    x = nl.ones(400_000, dtype="i1")
    reflected = nl.fuse(lambda x: nl.pad(x, len(x) + 5, "reflect")[::100_000])
    tracemalloc.start()
    try:
        for length in range(200_000, 200_060):
            reflected(x[:length])
        assert tracemalloc.get_traced_memory()[0] < 2 * _caches.BUDGET
    finally:
        tracemalloc.stop()


def test_a_finaliser_that_needs_a_kernel_while_a_thread_compiles(tmp_path):
    code = """
        import faulthandler, threading
        from ndlayout._llvm import compiler
        faulthandler.dump_traceback_later(120, exit=True)
        x, seen, emit_object = nl.ones(5), [], compiler.emit_object
        class Finalised:
            def __del__(self):
                seen.append(nl.sqrt(x * 4).tolist())
        waiting = [Finalised()]
        compiler.emit_object = lambda *args: (waiting.clear(), emit_object(*args))[1]
        thread = threading.Thread(target=lambda: seen.append((-x).tolist()))
        thread.start(), thread.join()
        assert seen == [[2] * 5, [-1] * 5]
    """
    run_python(code, NDLAYOUT_CACHE_DIR=tmp_path, NDLAYOUT_ENGINE="jit")


def test_configure_chooses_the_engine_of_calls_that_are_replayed(monkeypatch):
    x = nl.ones(100_000)
    for engine in "numpy", "jit", "numpy":
        nl.configure(engine=engine)
        assert python_calls(lambda: x + x) and python_calls(lambda: x + x) == []
        assert nl.explain(nl.add, x, x).engines == (engine,)
    monkeypatch.setenv("NDLAYOUT_ENGINE", "jit")
    nl.configure()
    assert nl.explain(nl.add, x[:2], 1).engines == ("jit",)
    with pytest.raises(ValueError, match="'fast'"):
        nl.configure(engine="fast")
    assert pickle.loads(pickle.dumps(nl.configure)) is nl.configure
