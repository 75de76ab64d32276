"""Memory stays bounded, and running out of it is an exception."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ndlayout import _core as _native
from tests.support.process import run_python
from tests.support.sanitizer import measures_memory
from tests.support.systems import needs_real_cpu


@measures_memory
@pytest.mark.parametrize("engine", ["jit", "numpy"])
def test_new_shapes_leave_nothing_behind_once_the_caches_are_full(engine):
    shapes = 168  # between reports, at which the caches hold the entries of the same calls
    command = [
        sys.executable,
        Path(__file__).with_name("many_shapes.py"),
        str(4 * shapes),
        "4",
        "4",
    ]
    output = subprocess.check_output(command, env={**os.environ, "NDLAYOUT_ENGINE": engine})
    # By the third report, the calls have met their classes of shapes.
    *_, earlier, end = (int(line.split()[1]) for line in output.splitlines())
    assert end - earlier < shapes // 2  # a layout alone is over twenty blocks


@measures_memory
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@needs_real_cpu
def test_running_out_of_address_space(tmp_path):
    code = """
        import resource, threading, pytest
        from tests.support.process import lasting_threads
        def leave(megabytes):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), hard))
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        logical = np.arange(1 << 22, dtype="f4").reshape(4, 64, 128, 128)
        x, out = nl.asarray(logical), nl.empty(logical.shape, dtype="f4", layout="nhwc")
        nl.set_num_threads(1)
        leave(50)
        with pytest.raises(MemoryError, match="load LLVM"):
            nl.copyto(out, x)
        leave(1000)
        nl.copyto(out, x)
        held = x + x
        lasting_threads()  # waits for the one that compiled
        threading.stack_size(8 << 20)
        for _ in range(4):  # these take the stacks that compiling has left for reuse
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        out.storage[:], before = 0, lasting_threads()

        leave(1)  # too little for a thread's stack: the caller does all the work
        nl.set_num_threads(4)
        nl.copyto(out, x)
        assert lasting_threads() == before
        for call in (lambda: x.to("nhwc"), lambda: x + x, lambda: nl.zeros(1 << 20)):
            with pytest.raises(MemoryError):
                call()
        leave(8)  # enough for Python to plan, and too little for LLVM
        with pytest.raises(MemoryError, match="compile"):
            nl.tanh(x, out=out)
        leave(1)
        del held  # the pool gives this back to make room for another size
        nl.zeros(1 << 20)

        leave(1000)
        assert np.array_equal(out, logical) and np.array_equal(x.to("nhwc"), logical)
        assert len(lasting_threads() - before) == 3
    """
    run_python(code, NDLAYOUT_CACHE_DIR=tmp_path)


def test_strides_that_overflow_are_refused():
    for strides in [(2**62, 1), (-(2**63), 1), (2**61, -(2**61))]:
        with pytest.raises(BufferError, match="strides"):
            _native.borrow(np.lib.stride_tricks.as_strided(np.zeros(1, "u1"), (3, 3), strides))
