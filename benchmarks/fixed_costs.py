"""What a call costs apart from its data, and how time and memory grow with that.

Each case gives our figure, and the one that it is held against.
"""

import logging
import os
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ndlayout as nl

from . import conversions, report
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
SMALL_CONVERSIONS = [
    ((1, 20, 7, 7), "nchw", "nChw16c"),
    ((1, 64, 14, 14), "nChw8c", "nhwc"),
    ((32, 24, 3, 3), "oihw", "OIhw8i8o"),
]
SMALL_CALLS = {
    "`quantize`, by channel": "nl.quantize(x, scales, axis=0)",
    "`decode` of Q4_K": "w.decode()",
    "`to_tensor`, 16x20 to 8x8": "nl.image.to_tensor(image, size=8, mean=0.5)",
    "a fused `w.decode() * x`": "product(w, x)",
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
    figures: Callable  # ours, or ours and the one beside it
    against: str = ""


def _python(code, kernels=""):
    """The number that the code prints, in a fresh process."""
    environment = os.environ | {"NDLAYOUT_CACHE_DIR": kernels, "PYTHONDONTWRITEBYTECODE": ""}
    environment["PYTHONPYCACHEPREFIX"] = _BYTECODE.name  # an installed package comes compiled
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return float(subprocess.check_output(command, env=environment))


def _repeated(*calls):
    """Microseconds for each call."""
    loops = {str(n): partial(timeit.timeit, call, number=REPEATS) for n, call in enumerate(calls)}
    return [seconds / REPEATS * 1e6 for seconds in medians(loops).values()]


def _small_conversion(shape, source, destination):
    """Our first calls run on NumPy, until they have cost as much as compiling does."""
    calls = conversions.contenders(conversions.Case(shape, source, destination))
    timeit.timeit(calls["ndlayout"], number=50_000)
    return _repeated(calls["ndlayout"], calls["oneDNN"])


def _small_call(text):
    x = nl.ones((8, 256), dtype="f4")
    names = {"nl": nl, "x": x, "scales": np.ones(8, "f4"), "w": nl.weights.encode(x, "gguf:Q4_K")}
    names |= {"image": np.ones((16, 20, 3), "u1"), "product": nl.fuse(lambda w, x: w.decode() * x)}
    timeit.timeit(call := eval(f"lambda: {text}", names), number=50_000)
    return _repeated(call)


def _token():
    printed = subprocess.check_output([sys.executable, report.DOCS.parent / "examples" / "gpt2.py"])
    return list(map(float, re.findall(rb"([\d.]+) ms a token", printed)))[::-1]


def _rerun():
    """What a body that runs in every call costs beyond one that is skipped."""

    def pure(x, y):
        for _ in range(50):
            x = x * 0.5 + y
        return x

    def impure(x, y):
        logging.getLogger("model").debug("running")
        return pure(x, y)

    arrays = nl.ones((2, 1 << 14), dtype="f4")
    rerun, replayed = _repeated(*(partial(nl.fuse(f), *arrays) for f in (impure, pure)))
    return [(rerun - replayed) / 100]


def _long_expression():
    code = """
        import time, ndlayout as nl
        x, y = (nl.ones((1, 64, 56, 56), dtype="f4", layout=tag) for tag in ("nChw16c", "nchw"))
        def function(x, y):
            for _ in range(100):
                x = nl.tanh(x) + y
            return x
        t = time.perf_counter(); nl.fuse(function)(x, y); print(time.perf_counter() - t)
    """
    with tempfile.TemporaryDirectory() as folder:
        return [_python(code, folder)]


def _first_conversion():
    code = """
        import sys, time, numpy as np, ndlayout as nl
        a = np.ones((1, 64, 56, 56), "f4")
        t = time.perf_counter(); nl.asarray(a).to("nChw16c"); print((time.perf_counter() - t) * 1e3)
    """
    with tempfile.TemporaryDirectory() as folder:
        _python(code, folder)
        cached = f"{code}    assert 'llvmlite' not in sys.modules"
        return [statistics.median(_python(cached, folder) for _ in range(9))]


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
        nl.configure(engine="jit")
        for shape in np.random.default_rng(0).integers([1, 1, 20, 20], [5, 200, 80, 80], (200, 4)):
            nl.empty(shape, dtype="f4").to("nhwc", copy=True)
        entries = os.listdir(os.environ["NDLAYOUT_CACHE_DIR"])
        print(sum(name.endswith(".kernel") for name in entries))
    """
    with tempfile.TemporaryDirectory() as folder:
        return [_python(code, folder)]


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
    return [max(_megabytes("VmHWM") - before - result.nbytes / 2**20, 0)]


def _growth(function):
    arrays = [nl.asarray(np.ones((batch, 64, 56, 56), np.float32)) for batch in (320, 32)]
    large, usual = medians({str(len(x)): partial(function, x) for x in arrays}).values()
    return large * 1e3, 10 * usual * 1e3


CASES = [
    Case("A token of distilgpt2", "ms", _token, "NumPy"),
    *(
        Case(
            f"{source} to {destination}, {'x'.join(map(str, shape))}",
            "µs",
            partial(_small_conversion, shape, source, destination),
            "oneDNN",
        )
        for shape, source, destination in SMALL_CONVERSIONS
    ),
    *(
        Case(f"Repeated, on small arrays: {name}", "µs", partial(_small_call, text))
        for name, text in SMALL_CALLS.items()
    ),
    Case("Each of 100 fused operations, if the body is run again", "µs", _rerun),
    Case("Compiling 100 steps of `tanh(x) + y`, two layouts", "s", _long_expression),
    Case("A new process's first conversion, from disk", "ms", _first_conversion),
    *(
        Case(f"{when}: {name}", "ms", partial(_first_call, *texts, from_disk), "`jax.jit`")
        for when, from_disk in (("First call", False), ("First call from the disk cache", True))
        for name, texts in FIRST_CALLS.items()
    ),
    Case("200 new shapes of nchw to nhwc", "kernels", _kernels_for_new_shapes),
    Case("`import ndlayout`", "ms", _imports, "`import numpy`"),
    *(
        Case(f"Memory beyond a 260 MiB output: {name}", "MiB", partial(_extra_memory, f))
        for name, f in GROWING.items()
    ),
    *(
        Case(f"Batch 320: {name}", "ms", partial(_growth, f), "ten of batch 32")
        for name, f in GROWING.items()
    ),
]


def measure(case):
    return case.figures()


def markdown(results):
    rows = [["Cost", "Ours", "Beside", "", "Ratio"], ["---", "--:", "--:", "---", "--:"]]
    for case in CASES:
        if case.name in results[1]:
            ours, *theirs = results[1][case.name]
            beside = (
                [f"{theirs[0]:.3g}", case.against, f"{ours / theirs[0]:.2f}"]
                if theirs
                else [""] * 3
            )
            rows.append([case.name, f"{ours:.3g} {case.unit}", *beside])
    return report.table(rows, ["NumPy", "oneDNN", "jax.jit"])
