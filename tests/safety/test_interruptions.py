"""Ctrl-C at any moment reaches the caller, and leaves the process sound."""

import pytest

from tests.support.process import run_python


@pytest.mark.parametrize(
    "work",
    [
        "assert (nl.ones(9, dtype='i4') * 3).tolist() == [3] * 9",
        "nl.export(os.environ['NDLAYOUT_CACHE_DIR'] + '/k', nl.ones(9), dtype='f4')",
    ],
    ids=["compiling", "exporting"],
)
def test_after_each_call_of_llvm(tmp_path, work):
    code = f"""
        import gc, itertools, os, signal, sys
        from llvmlite.binding import ffi
        from ndlayout._llvm import disk_cache, kernel_cache
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = lambda lost: (print(lost, file=sys.stderr, flush=True), os._exit(1))
        disk_cache.read = kernel_cache.loaded = lambda *_: None
        def count():
            if next(calls) == fatal:
                signal.raise_signal(signal.SIGINT)
        ffi.register_lock_callback(lambda: None, count)
        for fatal in itertools.count():
            calls = itertools.count()
            nl.configure()
            try:
                {work}
                break
            except KeyboardInterrupt:
                kernel_cache._recent.clear()
            gc.collect()
        assert next(calls) <= fatal, "it was lost"
        print(fatal)
    """
    assert int(run_python(code, NDLAYOUT_CACHE_DIR=tmp_path, NDLAYOUT_ENGINE="jit")) > 5


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "RuntimeError"])
def test_at_each_step_of_handing_a_write_to_a_thread(tmp_path, error):
    code = f"""
        import faulthandler, itertools, os, sys, time
        from ndlayout import _platform
        from ndlayout._files import slabs, streaming
        faulthandler.dump_traceback_later(120, exit=True)
        slabs.CHUNK = streaming.CHUNK = 512
        nl.set_num_threads(2)
        os.chdir({str(tmp_path)!r})
        values = np.arange(400, dtype="f4").reshape(20, 20)
        write, writing = _platform.write_at, []
        def slow_write(*args):
            writing.append(args)
            try:
                return time.sleep(0.002) or write(*args)
            finally:
                writing.pop()
        _platform.write_at = slow_write
        def count(frame, event, _):  # a handler can run wherever a call has begun or returned
            is_writer = frame.f_code.co_filename.endswith(("streaming.py", "_background.py"))
            if is_writer and event in ("call", "c_return") and next(steps) == fatal:
                time.sleep(0.0005)
                raise {error}
        for fatal in itertools.count():
            steps = itertools.count()
            try:
                sys.setprofile(count)
                nl.save("a.npy", nl.asarray(values)[::-1])
                break
            except {error}:
                assert not writing and not os.listdir()
        sys.setprofile(None)
        assert next(steps) <= fatal, "it was lost"
        assert np.array_equal(np.load("a.npy"), values[::-1])
        print(fatal)
    """
    assert int(run_python(code)) > 30


def test_finalisers_run_on_the_thread_that_asked_for_a_kernel(tmp_path):
    code = """
        import gc, threading
        from ndlayout._llvm import guard
        class Cycle:
            def __init__(self):
                self.itself = self
            def __del__(self):
                threads.add("under the lock" if guard._lock._is_owned() else threading.get_ident())
                if is_working:
                    Cycle()
        def work(dtype):
            assert (nl.ones(9, dtype=dtype) * 3).tolist() == [3] * 9 and gc.isenabled()
            askers.add(threading.get_ident())
        threads, askers, is_working = set(), set(), True
        gc.set_threshold(10)
        Cycle()
        work("i4")
        (other := threading.Thread(target=work, args=["i2"])).start(), other.join()
        is_working = False
        assert threads == askers and len(askers) == 2, threads
    """
    run_python(code, NDLAYOUT_CACHE_DIR=tmp_path, NDLAYOUT_ENGINE="jit")


def test_compiling_works_while_python_ends(tmp_path):
    code = """
        import atexit, gc
        gc.set_threshold(1 << 30)  # so that the last collection finds the cycle
        def double(dtype):
            print((nl.ones(3, dtype=dtype) * 2).tolist(), flush=True)
        class Cycle:
            def __del__(self):
                double("i2")
        cycle = Cycle()
        cycle.itself, cycle = cycle, None
        atexit.register(double, "f4")
    """
    printed = run_python(code, NDLAYOUT_CACHE_DIR=tmp_path, NDLAYOUT_ENGINE="jit")
    assert printed.splitlines() == ["[2.0, 2.0, 2.0]", "[2, 2, 2]"]
