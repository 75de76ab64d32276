"""No bindings, no driver, no device, an old one or a full one. And what a process loads."""

import ctypes.util
import threading

import numpy as np
import pytest

import ndlayout as nl
from tests.support import simulator as simulation
from tests.support.process import run_python
from tests.support.systems import needs_proc

ATTEMPT = """
try:
    print((nl.ones(5, device="cuda") + 1).tolist())
except nl.DeviceError as error:
    print(error, nl.__array_namespace_info__().devices(), nl.ones(2).sum())
"""


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """The start of a program with a simulated `driver`."""
    return (
        "from ndlayout._llvm import compiler\n"
        "from tests.support import simulator\n"
        "compiler.emit_assembly = simulator.with_ir(compiler.emit_assembly)\n"
        f"driver = simulator.Driver({str(simulation.build(tmp_path_factory.mktemp('driver')))!r})\n"
    )


@needs_proc
def test_a_process_without_device_arrays_loads_nothing_of_cuda():
    code = """
        import sys
        x = nl.asarray(np.ones((300, 300)), device="cpu").to("Ab8a", "f4").to_device("cpu")
        nl.from_dlpack(np.from_dlpack(nl.asarray(range(4)))), nl.zeros_like(x) + x, repr(x)
        print([name for name in sys.modules if name.startswith("cuda") or "_cuda.d" in name])
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert run_python(code).split() == ["[]", "False"]


def test_no_bindings():
    output = run_python("import sys; sys.modules['cuda'] = None" + ATTEMPT)
    assert output.endswith("pip install 'ndlayout[cuda]' ('cpu',) 2.0")


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_no_driver():
    output = run_python(ATTEMPT)
    assert output.startswith("NVIDIA's driver is not installed") and output.endswith("2.0")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("start_status = 100", "finds no GPU"),
        ("start_status = 803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ("devices = 0", "there is no cuda:0"),
        ("capability = 3, 7", "compute capability 3.7, and kernels need 5.0"),
        ("capability = 5, 3; driver.pools = False", "[2.0, 2.0, 2.0, 2.0, 2.0]"),
        ("pool_status = 801", "[2.0, 2.0, 2.0, 2.0, 2.0]"),
        ("pool_room = 8", "[2.0, 2.0, 2.0, 2.0, 2.0]"),
        ("missing = ['cuInit']", "not installed, or is too old"),
        ("missing = ['cuMemFreeAsync']", "too old: it lacks cuMemFreeAsync"),
        ("missing = ['cuStreamCreate']", "too old: it lacks cuStreamCreate"),
        ("capability = 14, 2", "[2.0, 2.0, 2.0, 2.0, 2.0]"),
    ],
)
def test_other_machines(simulated, tmp_path, change, words):
    assert words in run_python(f"{simulated}driver.{change}{ATTEMPT}", NDLAYOUT_CACHE_DIR=tmp_path)


def test_a_later_process_finds_its_ptx_without_llvm(simulated, tmp_path):
    run_python(simulated + ATTEMPT, NDLAYOUT_CACHE_DIR=tmp_path)
    code = f"{simulated}compiler.emit_assembly = None{ATTEMPT}"
    assert run_python(code, NDLAYOUT_CACHE_DIR=tmp_path) == str([2.0] * 5)


def test_at_exit_arrays_are_let_go_and_a_failed_check_is_told(simulated, tmp_path):
    code = """
import contextvars, warnings
warnings.showwarning = lambda message, *where: print(message)
with nl.cuda.stream(0x7000):
    x = nl.ones(3, device="cuda")
    (kept := contextvars.ContextVar("kept")).set(x)
    x[nl.asarray([7], device="cuda")]
driver.cuCtxSynchronize()
"""
    assert "index 7 is out of bounds" in run_python(simulated + code, NDLAYOUT_CACHE_DIR=tmp_path)


def test_a_device_that_is_not_there(gpu):
    with pytest.raises(nl.DeviceError, match="there is no cuda:99"):
        nl.zeros(3, device="cuda:99")


def test_a_full_device(gpu):
    with pytest.raises(MemoryError, match=f"{1 << 44} bytes on cuda:0"):
        nl.empty(1 << 44, dtype="u1", device="cuda")
    assert nl.ones(2, device="cuda").tolist() == [1, 1]


def test_freed_memory_serves_again_though_the_queue_has_not_got_there(simulator, monkeypatch):
    used = sum(buffer.size for buffer, _ in simulator.memory.values())
    monkeypatch.setattr(simulator, "room", used + 1_500_000)
    for _ in range(4):
        assert nl.zeros(1_000_000, dtype="u1", device="cuda").device == "cuda:0"


def test_a_fault_on_the_device_is_reported(simulator):
    x = nl.ones(4, device="cuda")
    simulator.cuCtxSynchronize()
    simulator.failed = True
    with pytest.raises(nl.DeviceError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        x.to_device("cpu")
    simulator.failed = False


def test_another_thread_has_no_context_of_its_own(gpu):
    x, results = nl.asarray(np.arange(5), device="cuda"), []
    thread = threading.Thread(target=lambda: results.extend((x * 2).tolist()))
    thread.start()
    thread.join()
    assert results == [0, 2, 4, 6, 8]
