"""Fixtures for the tests and the docstring examples."""

import os
import platform
import zlib

import numpy as np
import pytest

import ndlayout as nl
from ndlayout import _core

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.gpu_fixtures", "tests.support.sample"]

# They import transformers, which has an environment of its own.
collect_ignore_glob = [f"*/ndlayout/torch/_{n}.py" for n in ("filling", "gguf_config", "naming")]


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    """Every run compiles its kernels afresh, and leaves the user's cache alone."""
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NDLAYOUT_CACHE_DIR", str(run_folder / "kernels"))
        patch.delenv("NDLAYOUT_ENGINE", raising=False)
        yield


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quiet_oracle():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(autouse=True)
def _default_settings():
    nl.configure()
    nl.set_num_threads(None)


@pytest.fixture(scope="session", autouse=True)
def _every_program_is_verified():
    from ndlayout._program import engines
    from tests.support.programs import verify

    def verified(program, *args, compile_program=engines.compile_program):
        if not _core.is_tracing():  # its comparisons would narrow the class
            verify(program)
        return compile_program(program, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "compile_program", verified)
        yield


@pytest.fixture(autouse=True)
def _traced_at_once(request):
    """A call is traced from its second shape on. Half the tests, or with NDLAYOUT_TEST_TRACING=all
    every one, have that done from the first, so that all code meets symbols.
    """
    chosen = os.environ.get("NDLAYOUT_TEST_TRACING", "half")
    is_odd = zlib.crc32(request.node.nodeid.encode()) % 2 == 1
    _core.watch_traces({"all": True, "none": False, "half": is_odd}[chosen], None)


@pytest.fixture
def set_variable(monkeypatch):
    """Sets an environment variable, for this process's calls and for its children."""

    def set_variable(name, value):
        monkeypatch.setenv(name, value)
        nl.configure()

    return set_variable


@pytest.fixture
def jit(set_variable):
    """Small arrays too go through compiled kernels."""
    set_variable("NDLAYOUT_ENGINE", "jit")


@pytest.fixture(params=["jit", "numpy"])
def engine(request, set_variable):
    set_variable("NDLAYOUT_ENGINE", request.param)
    return request.param


# The Cortex-A53 has no dot products, and the A55 runs in order.
OLDER_CPUS = (
    ["cortex-a53", "cortex-a55"]
    if platform.machine() in ("aarch64", "arm64")
    else ["haswell", "x86-64-v2"]
)


@pytest.fixture(
    params=["native", OLDER_CPUS[0], pytest.param(OLDER_CPUS[1], marks=pytest.mark.slow)]
)
def cpu(request, set_variable, jit):
    """Compiled kernels for this CPU, and for the narrower ones that it can stand in for."""
    from ndlayout._llvm import host

    if request.param != "native":
        set_variable("NDLAYOUT_CPU", request.param)
        try:
            host.target()
        except ValueError as refusal:
            pytest.skip(str(refusal))
    return request.param
