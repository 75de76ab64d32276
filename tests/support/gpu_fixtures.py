"""A simulated GPU, or with NDLAYOUT_TEST_GPU=1 a real one."""

import ctypes
import gc
import os

import pytest

import ndlayout as nl
from tests.support.gpu import REAL
from tests.support.kernels import forget_calls


@pytest.fixture(scope="session")
def _driver(tmp_path_factory):
    if REAL:
        yield None
        return
    from ndlayout._llvm import compiler
    from tests.support import simulator

    library = simulator.build(tmp_path_factory.mktemp("driver"))
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        pytest.skip("NVIDIA's driver is loaded already; use make test-gpu")
    except OSError:
        driver = simulator.Driver(library)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "emit_assembly", simulator.with_ir(compiler.emit_assembly))
        yield driver


@pytest.fixture
def gpu(_driver):
    """The simulator, or None on a real GPU."""
    if _driver:
        _driver.backwards, _driver.aligned, _driver.traces = False, False, None
        _driver.launched.clear()
        _driver.copied.clear()
        _driver.waits.clear()
    yield _driver
    if _driver:
        status, _driver.failed = _driver.cuCtxSynchronize(), False
        assert not status and not _driver.contexts


@pytest.fixture
def simulator(gpu):
    if gpu is None:
        pytest.skip("it looks inside the simulated driver")
    gc.collect()
    nl.cuda.synchronize()
    gpu.waits.clear()
    return gpu


@pytest.fixture(params=["forwards", "backwards"])
def either_order(request, gpu):
    """Threads and blocks take their turns in this order, so that a race shows in one of them."""
    if gpu:
        gpu.backwards = request.param == "backwards"
    return request.param == "backwards"


@pytest.fixture
def scheduled_as_if_large(monkeypatch, request):
    """Small reductions get the kernels of large ones, but for those that run backwards."""
    from ndlayout._cuda import reduction_schedule

    if "backwards" not in request.node.name:
        monkeypatch.setattr(reduction_schedule, "BRIEF", 0)
    forget_calls()
    yield
    forget_calls()
