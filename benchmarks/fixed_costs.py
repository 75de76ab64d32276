"""What a call costs apart from its data, and how time and memory grow with that.

Each case gives our figure, and the one that it is held against.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import ndlayout as nl

from . import report
from .timing import medians

REPEATS = 200  # calls in one timing, because one takes about as long as reading the clock
_BYTECODE = tempfile.TemporaryDirectory()
FIRST_CALLS = {
    "x + y": ("x + y", "x + y"),
    "nchw to nhwc": ("x.to('nhwc')", "x.transpose(0, 2, 3, 1)"),
    "nchw to bfloat16 nChw16c": (
        "x.to('nChw16c', 'bfloat16')",
        "x.reshape(1, 4, 16, 56, 56).transpose(0, 1, 3, 4, 2).astype('bfloat16')",
    ),
    "x / (1 + exp(-y))": (
        "nl.fuse(lambda x, y: x / (1 + nl.exp(-y)))(x, y)",
        "x / (1 + jnp.exp(-y))",
    ),
    "sum over (0, 2, 3)": ("x.sum((0, 2, 3))", "x.sum((0, 2, 3))"),
}
GROWING = {
    "nchw to nChw16c": lambda x: x.to("nChw16c"),
    "nchw to nhwc": lambda x: x.to("nhwc"),
    "a fused layer norm": nl.fuse(
        lambda x: (x - x.mean((1, 2, 3), keepdims=True)) / x.std((1, 2, 3), keepdims=True)
    ),
}


class Case(NamedTuple):
    name: str
    unit: str
    against: str
    goal: float  # the most that the ratio should be
    figures: Callable


def _python(code, kernels=""):
    """The number that the code prints, in a fresh process."""
    environment = os.environ | {"NDLAYOUT_CACHE_DIR": kernels, "PYTHONDONTWRITEBYTECODE": ""}
    environment["PYTHONPYCACHEPREFIX"] = _BYTECODE.name  # an installed package comes compiled
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return float(subprocess.check_output(command, env=environment))


def _small(ours, theirs):
    names = {"nl": nl, "a": nl.ones(8, dtype="f4"), "b": nl.ones(8, dtype="f4")}
    names |= {"s": torch.ones(8), "t": torch.ones(8)}
    loops = {
        text: eval(f"lambda: [{text} for _ in range({REPEATS})]", names) for text in (ours, theirs)
    }
    return [seconds / REPEATS * 1e6 for seconds in medians(loops).values()]


def _first_call(ours, theirs, from_disk):
    *own, peer = _first_calls(ours, theirs)
    return own[from_disk], peer


@cache
def _first_calls(ours, theirs):
    """Each side has compiled something else before, so that its own start-up is not counted."""
    timed = "import time; t = time.perf_counter(); {}; print((time.perf_counter() - t) * 1e3)"
    our_code = f"""
        import ml_dtypes, ndlayout as nl
        x, y = (nl.ones((1, 64, 56, 56), dtype="f4") for _ in "xy")
        x.to(dtype="f8")
        {timed.format(ours)}
    """
    their_code = f"""
        import jax, jax.numpy as jnp
        x, y = (jnp.ones((1, 64, 56, 56)).block_until_ready() for _ in "xy")
        {timed.format(f"jax.jit(lambda x, y: {theirs})(x, y).block_until_ready()")}
    """
    samples = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            samples.append([_python(code, folder) for code in (our_code, our_code, their_code)])
    return list(map(statistics.median, zip(*samples)))


def _kernels_for_new_shapes():
    code = """
        import os, numpy as np, ndlayout as nl
        for shape in np.random.default_rng(0).integers([1, 1, 20, 20], [5, 200, 80, 80], (200, 4)):
            nl.empty(shape, dtype="f4").to("nhwc", copy=True)
        print(len(os.listdir(os.environ["NDLAYOUT_CACHE_DIR"])))
    """
    with tempfile.TemporaryDirectory() as folder:
        return _python(code, folder), 20


def _imports():
    code = "import time; t = time.perf_counter(); import {}; print((time.perf_counter() - t) * 1e3)"
    samples = [[_python(code.format(name)) for name in ("ndlayout", "numpy")] for _ in range(15)]
    return list(map(statistics.median, zip(*samples)))


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _extra_memory(function):
    """At ten times the usual batch, whose result is too large to come from the pool of buffers."""
    x = nl.ones((340, 64, 56, 56), dtype="f4")
    function(x)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _megabytes("VmRSS")
    result = function(x)
    return max(_megabytes("VmHWM") - before - result.nbytes / 2**20, 0), 8


def _growth(function):
    arrays = [nl.asarray(np.ones((batch, 64, 56, 56), np.float32)) for batch in (320, 32)]
    large, usual = medians({str(len(x)): partial(function, x) for x in arrays}).values()
    return large * 1e3, 10 * usual * 1e3


CASES = [
    Case("`a + b` on 8 elements", "µs", "PyTorch", 2, partial(_small, "a + b", "s + t")),
    Case(
        "`copyto` on 8 elements",
        "µs",
        "PyTorch",
        2,
        partial(_small, "nl.copyto(a, b)", "s.copy_(t)"),
    ),
    *(
        Case(f"{when}: {name}", "ms", "`jax.jit`", goal, partial(_first_call, *texts, goal < 1))
        for when, goal in (("First call", 2), ("First call from the disk cache", 0.2))
        for name, texts in FIRST_CALLS.items()
    ),
    Case("200 new shapes of nchw to nhwc", "kernels", "the goal", 1, _kernels_for_new_shapes),
    Case("`import ndlayout`", "ms", "`import numpy`", 1.5, _imports),
    *(
        Case(
            f"Memory beyond a 260 MiB output: {name}",
            "MiB",
            "the goal",
            1,
            partial(_extra_memory, f),
        )
        for name, f in GROWING.items()
    ),
    *(
        Case(f"Batch 320: {name}", "ms", "ten of batch 32", 1.2, partial(_growth, f))
        for name, f in GROWING.items()
    ),
]


def measure(case):
    return case.figures()


def markdown(results):
    rows = [
        ["Cost", "Ours", "Beside", "", "Ratio", "Goal"],
        ["---", "--:", "--:", "---", "--:", "--:"],
    ]
    for case in CASES:
        if case.name in results[1]:
            ours, theirs = results[1][case.name]
            rows.append([case.name, f"{ours:.3g} {case.unit}", f"{theirs:.3g}", case.against])
            rows[-1] += [f"{ours / theirs:.2f}", f"{case.goal:g}"]
    return report.table(rows, ["NumPy", "PyTorch", "jax.jit"])
