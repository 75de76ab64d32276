"""Threads, caches and memory. What concerns a whole process runs in one of its own."""

import sys

import numpy as np
import pytest
import threadpoolctl

import ndlayout as nl
from ndlayout import _core as _native
from ndlayout._cpu import threads
from tests.support.process import run_python
from tests.support.sanitizer import measures_memory
from tests.support.systems import ARM, needs_proc, needs_real_cpu, open_to_all

FRAME = """
        import os, time
        from tests.support.process import lasting_threads
        frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
        expected = frame.transpose(2, 0, 1).astype("f4")
        def convert():
            return np.array_equal(nl.from_physical(frame, "hwc").to("chw", "f4"), expected)
"""


@needs_proc
@needs_real_cpu
def test_a_forked_child_has_workers_and_can_compile():
    code = """
        nl.set_num_threads(3)
        assert convert()
        if (child := os.fork()) == 0:
            fresh = np.array_equal(nl.asarray(frame).to("cab", "i2"), frame)
            os._exit(0 if convert() and fresh and len(lasting_threads()) >= 3 else 1)
        print(os.waitpid(child, 0)[1], convert())
    """
    assert run_python(FRAME + code) == "0 True"


@needs_proc
def test_workers_start_only_when_allowed_and_then_sleep():
    code = """
        before = lasting_threads()
        assert convert() and lasting_threads() == before
        nl.set_num_threads(4)
        assert convert()
        time.sleep(0.25)
        workers = lasting_threads() - before
        stats = [open(f"/proc/self/task/{n}/stat").read() for n in workers]
        print(*(stat.rpartition(")")[2].split()[0] for stat in stats))
    """
    assert run_python(FRAME + code, NDLAYOUT_NUM_THREADS=1) == "S S S"


@pytest.mark.skipif(sys.platform != "linux", reason="it uses sched_setaffinity")
def test_affinity_limits_the_default():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(nl.get_num_threads())
    """
    assert run_python(code, NDLAYOUT_NUM_THREADS="", OMP_NUM_THREADS="") == "1"


def test_our_own_thread_setting_comes_before_openmps(monkeypatch, set_variable):
    for name in "NDLAYOUT_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    nl.configure()
    cores, x = nl.get_num_threads(), nl.ones((1000, 1000))
    for text, count in {"1": 1, " 5,2": 5, "0": cores, "many": cores, "": cores, "7": 7}.items():
        set_variable("OMP_NUM_THREADS", text)
        assert nl.get_num_threads() == count
    assert "threads: 7" in nl.explain(x.to, "F")
    set_variable("NDLAYOUT_NUM_THREADS", "3")
    assert nl.get_num_threads() == 3
    nl.set_num_threads(4)
    assert nl.get_num_threads() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker can run a lambda")
@needs_real_cpu
def test_a_data_loaders_workers_keep_to_pytorchs_count():
    code = """
        import functools, ndlayout as nl, torch
        x = nl.ones((1000, 1000))
        told = lambda _: (nl.get_num_threads(), "threads: 1" in nl.explain(x.to, "F"))
        loader = functools.partial(torch.utils.data.DataLoader, [0], num_workers=1, collate_fn=told)
        print(told(0), *loader(), *loader(worker_init_fn=lambda _: torch.set_num_threads(3)))
    """
    printed = run_python(code, NDLAYOUT_NUM_THREADS="", OMP_NUM_THREADS="5")
    assert printed == "(5, False) (1, True) (3, False)"


def test_threadpoolctl_sees_and_limits_the_pool(set_variable):
    set_variable("NDLAYOUT_NUM_THREADS", "3")
    (ours,) = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "ndlayout")
    assert (ours["num_threads"], ours["version"]) == (3, nl.__version__)
    with threadpoolctl.threadpool_limits(1):
        assert "threads: 1" in nl.explain(nl.ones((1000, 1000)).to, "F")
    assert nl.get_num_threads() == 3
    set_variable("NDLAYOUT_NUM_THREADS", "5")
    assert nl.get_num_threads() == 5


def test_workers_follow_the_callers_floating_point_mode():
    torch = pytest.importorskip("torch")
    nl.set_num_threads(4)
    x = nl.asarray(np.full(1 << 22, 1e-40, np.float32))
    for flush in False, True, False:
        supported = torch.set_flush_denormal(flush)
        try:
            results = [np.asarray(x * 1.0).view("u4") for _ in range(5)]
        finally:
            torch.set_flush_denormal(False)
        expected = 0 if flush and supported else np.float32(1e-40).view("u4")
        assert all((result == expected).all() for result in results)


@pytest.mark.parametrize("kilobytes", [128] if ARM else [32, 128])  # Arm allows no less
def test_a_thread_with_a_small_stack(tmp_path, kilobytes):
    code = f"""
        import ml_dtypes, threading
        def work():
            x = nl.ones((3, 31, 51, 8), dtype="bfloat16", layout="aBcD16d4b")
            print(x.std(axis=0, keepdims=True, layout="aCdB16c5b").any().item())
            a = np.arange(2001 * 2003, dtype="f4").reshape(2001, 2003)
            print(np.array_equal(nl.asarray(a).to("F").physical, a.T))
        nl.set_num_threads(1)
        threading.stack_size({kilobytes} << 10)
        threading.Thread(target=work).start()
    """
    assert run_python(code, NDLAYOUT_CACHE_DIR=tmp_path).split() == ["False", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks a threaded process")
@needs_real_cpu
def test_a_fork_while_another_thread_is_inside_llvmlite(tmp_path):
    code = """
        import os, signal, threading, time, llvmlite.binding as llvm
        inside = threading.Event()
        def compile_slowly():
            with llvm.ffi.lib._lock:
                inside.set()
                time.sleep(0.5)
        threading.Thread(target=compile_slowly).start()
        inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if nl.ones((300, 300)).to("F").all() else 1)
        print(os.waitpid(child, 0)[1], nl.ones((300, 300)).to("F", "i2").all())
    """
    assert run_python(code, NDLAYOUT_CACHE_DIR=tmp_path) == "0 True"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/a", {"a/cpu.max": "max 100000"}, _native.MAX_THREADS),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "20000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        (
            "4:cpuacct,cpu:/a",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        (
            "4:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            _native.MAX_THREADS,
        ),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, cores):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("NDLAYOUT_NUM_THREADS", "many", "at least 1, not 'many'"),
        ("NDLAYOUT_NUM_THREADS", "0", "at least 1, not 0"),
        ("NDLAYOUT_ENGINE", "fast", "auto, jit or numpy, not 'fast'"),
        ("NDLAYOUT_CPU", "pentium9", "'pentium9' is not a CPU"),
    ],
)
def test_bad_settings(set_variable, name, value, message):
    x = nl.asarray(np.ones((1000, 1000)))
    set_variable(name, value)
    with pytest.raises(ValueError, match=message):
        x.to("F")


COUNT_COMPILATIONS = """
        from ndlayout._llvm import compiler
        compiled, emit_object = [], compiler.emit_object
        compiler.emit_object = lambda *args: compiled.append(args) or emit_object(*args)
"""


def test_the_disk_cache_saves_a_compilation_and_never_costs_more_than_one(tmp_path):
    def compilations(folder):
        code = """
        a = np.arange(90_000.0).reshape(300, 300)
        assert np.array_equal(nl.asarray(a).to("F").physical, a.T)
        print(len(compiled))
        """
        return int(run_python(COUNT_COMPILATIONS + code, NDLAYOUT_CACHE_DIR=folder))

    folder = tmp_path / "cache"
    assert [compilations(folder), compilations(folder)] == [1, 0]
    (entry,) = folder.glob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    assert [compilations(folder), compilations(folder)] == [1, 0]
    open_to_all(folder)
    assert compilations(folder) == 1
    assert compilations(entry / "not a folder") == 1


def test_new_shapes_seldom_compile(tmp_path):
    code = """
        rng = np.random.default_rng(0)
        for shape in rng.integers([1, 1, 5, 5], [4, 100, 40, 40], (200, 4)):
            nl.empty(shape, dtype="f4").to("nhwc", copy=True)
        print(len(compiled))
    """
    count = run_python(
        COUNT_COMPILATIONS + code, NDLAYOUT_CACHE_DIR=tmp_path, NDLAYOUT_ENGINE="jit"
    )
    assert 1 <= int(count) <= 20


def test_importing_and_small_arrays_load_nothing_heavy():
    code = """
        import sys
        nl.ones((2, 3)).to("F", "float32")
        print([name for name in ("llvmlite", "ml_dtypes", "click", "rich") if name in sys.modules])
    """
    assert run_python(code) == "[]"


def test_memory_is_aligned_reused_and_bounded():
    for size in (0, 1, 100, 70_000, 3_000_000):
        assert nl.empty(size, dtype="u1").storage.ctypes.data % 64 == 0
    address = nl.ones(3_000_000, dtype="u1").storage.ctypes.data
    again = nl.zeros(3_000_000, dtype="u1")
    assert again.storage.ctypes.data == address
    assert not again.storage.any()
    for megabytes in range(1, 200, 3):
        nl.empty(megabytes << 20, dtype="u1")
    assert 0 < _native.pooled_bytes() <= 256 << 20
    with pytest.raises(MemoryError, match=str(2**60)):
        nl.empty(2**60, dtype="u1")


@needs_proc
@measures_memory
def test_a_conversion_needs_no_memory_but_its_output():
    code = """
        import re
        def kilobytes(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        x = nl.asarray(np.ones((32, 85, 80, 80), "f4"))
        warm_up = x[:8].to("nChw16c", "f2")
        before = kilobytes("VmRSS")
        y = x.to("nChw16c", "f2")
        print((kilobytes("VmHWM") - before) * 1024 - y.storage.size)
    """
    assert int(run_python(code)) <= 8 << 20


def test_explain_says_what_ran():
    small, large = nl.ones((4, 4)), nl.ones((600, 600))
    assert nl.explain(small.to, "F").engines == ("numpy",)
    assert nl.explain(large.to, "C") == "nothing ran: no data moved"
    nl.set_num_threads(3)
    report = nl.explain(nl.copyto, large, large.T)
    assert report.engines == ("jit", "jit")
    for word in ("copy:", "loops 600:(600, 1) 600:(1, 600)", "tile", "threads: 3"):
        assert word in report
    assert "\n" in repr(report)
