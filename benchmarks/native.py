"""What passing arrays to native code costs, and exported kernels beside a call from Python."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tvm_ffi

import ndlayout as nl

from . import report

REPEATS = 200  # no-op calls in one timing


class Case(NamedTuple):
    name: str
    beside: str
    calls: Callable  # gives our call and the one beside it
    repeats: int = 1


def no_op(get, layout):
    nl.ffi.names()  # the built-ins are registered
    nop = get("ndlayout.nop")

    def calls(a, b, c):
        return lambda: [nop(a, b, c) for _ in range(REPEATS)]

    arrays = [nl.zeros((1, 16, 4, 4), layout=layout) for _ in range(3)]
    return calls(*arrays), calls(*map(np.array, arrays))


def exported(function, source, layout, shape):
    x = nl.asarray(np.random.default_rng(0).random(shape, np.float32)).to(source, copy=True)
    fused = nl.fuse(function)
    expected = fused(x, layout=layout)
    out, workspace = nl.zeros_like(expected), nl.empty(8 << 20, dtype="uint8")
    with tempfile.TemporaryDirectory() as folder:
        files = nl.export(Path(folder, "kernel"), x, function=function, layout=layout)
        library = Path(folder, "kernel.so")
        subprocess.run(["cc", "-shared", files.object_file, "-lm", "-o", library], check=True)
        kernel = ctypes.CDLL(str(library)).kernel
        arrays = [out, x, workspace][: 2 + ("WORKSPACE" in files.header.read_text())]
    pointers = [ctypes.c_void_p(array.storage.ctypes.data) for array in arrays]
    kernel(*pointers)
    assert out.tobytes() == expected.tobytes()
    return lambda _keep_alive=arrays: kernel(*pointers), lambda: fused(x, out=out)


def _no_op_case(how, get, layout):
    name = f"No-op on three {layout} Arrays, {how}"
    return Case(name, "three ndarrays", lambda: no_op(get, layout), REPEATS)


def _export_case(title, function, source, layout, shape):
    name = f"Exported {title}, {'x'.join(map(str, shape))}"
    return Case(name, "from Python", lambda: exported(function, source, layout, shape))


CASES = [
    *(
        _no_op_case(how, get, layout)
        for how, get in [("by `nl.ffi`", nl.ffi.get), ("by `tvm_ffi`", tvm_ffi.get_global_func)]
        for layout in ("nchw", "nChw16c")
    ),
    _export_case("nchw to nChw16c", nl.asarray, "nchw", "nChw16c", (1, 85, 80, 80)),
    _export_case("nchw to nhwc", nl.asarray, "nchw", "nhwc", (32, 64, 56, 56)),
    _export_case(
        "x / (1 + exp(-x))", lambda x: x / (1 + nl.exp(-x)), "nhwc", None, (8, 64, 56, 56)
    ),
    _export_case("var over (0, 2, 3)", lambda x: x.var((0, 2, 3)), "nhwc", None, (8, 64, 56, 56)),
]


def contenders(case):
    return dict(zip(("ndlayout", "beside"), case.calls()))


def markdown(results):
    rows = [["Case", "µs", "Beside", "µs", "Ratio"], ["---", "--:", "---", "--:", "--:"]]
    for case in CASES:
        if times := results[1].get(case.name):
            ours, theirs = (times[name] / case.repeats * 1e6 for name in ("ndlayout", "beside"))
            rows.append(
                [case.name, f"{ours:.1f}", case.beside, f"{theirs:.1f}", f"{ours / theirs:.2f}"]
            )
    return report.table(rows, ["NumPy", "TVM FFI"])
