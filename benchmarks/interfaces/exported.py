"""Exported kernels, beside the loops of loops.c. Both are called from C, many times over."""

import ctypes
import subprocess
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ndlayout as nl

from .case import Case, cases

HERE = Path(__file__).parent
SHAPES = {"small": (16, 8, 8), "large": (64, 120, 132)}  # C, H and W
PICTURES = {"small": (3, 8, 8), "large": (3, 480, 704)}
REPEATS = {"small": 500, "large": 1}
# The second lets the compiler vectorise sums and expf, with the widest vectors.
FLAGS = "-O3 -march=native", "-O3 -march=native -ffast-math -mprefer-vector-width=512"
DRIVER = """#include "kernel.h"
#include "loops.h"
void run(void *out, void *in, void *work, long repeats) {{ while (repeats--) {call}; }}
"""


class Kernel(NamedTuple):
    source: str  # the kind of example
    options: dict  # of nl.export
    loop: str
    call: str = "kernel(out, in)"


FRAME_CALL = "kernel(out, in, 3 * W, 3 * H * W, 0, work)"
PLANES = {"layout": "nchw", "dtype": "float32"}
KERNELS = {
    "pixels to planes": Kernel("pixels", PLANES, "planes(out, in)"),
    "open extents": Kernel(
        "pixels",
        PLANES | {"extents": {2: "height", 3: "width"}},
        "any_planes(out, in, H, W)",
        "kernel(out, in, H, W, work)",
    ),
    "nchw to nhwc": Kernel("tensor", {"layout": "nhwc"}, "nhwc(out, in)"),
    "nchw to nChw16c": Kernel("tensor", {"layout": "nChw16c"}, "blocked(out, in)"),
    "quantise": Kernel(
        "tensor", {"function": lambda x: nl.quantize(x, 0.125, dtype="int8")}, "quantise(out, in)"
    ),
    "swish": Kernel("tensor", {"function": lambda x: x / (1 + nl.exp(-x))}, "swish(out, in)"),
    "mean": Kernel("tensor", {"function": lambda x: x.mean((2, 3))}, "pool(out, in)"),
    "softmax of an open batch": Kernel(
        "row",
        {"function": nl.softmax, "batch": True},
        "softmax(out, in, C)",
        "kernel(out, in, C, work)",
    ),
    "normalise a frame": Kernel(
        "frame", {"mean": 0.5, "std": 0.5}, "normalise(out, in)", FRAME_CALL
    ),
    "resize a frame": Kernel("frame", {"size": None}, "shrink(out, in)", FRAME_CALL),
}


def _export(kernel, shape):
    """Writes kernel.o and kernel.h, and gives the input's memory."""
    rng, (_, h, w), options = np.random.default_rng(0), shape, kernel.options
    if kernel.source in ("tensor", "row"):
        values = nl.asarray(rng.standard_normal((1, *shape), np.float32)).copy("C")
        example = values if kernel.source == "tensor" else values[0, 0].reshape(1, -1)
    else:
        values = nl.asarray(rng.integers(0, 256, (1, *shape), np.uint8)).to("nhwc", copy=True)
        example = values
    if kernel.source == "frame":
        settings = {"size": (h * 3 // 4, w * 3 // 4)} if "size" in options else options
        example = nl.image.Frame("rgb", [values.physical[0]])
        options = {"function": nl.image.Preprocessor(**settings)}
    nl.export("kernel", example, **options)
    return values.storage


def _cc(shape, *words):
    macros = [f"-D{letter}={extent}" for letter, extent in zip("CHW", shape)]
    subprocess.run(["cc", "-I", HERE, *macros, *words], check=True)


@cache
def _loops(shape, flags):
    """Linked apart, because -ffast-math there would flush the whole process's subnormals."""
    path = Path(f"loops-{shape[0]}-{FLAGS.index(flags)}.o").absolute()
    _cc(shape, *flags.split(), "-fPIC", "-c", HERE / "loops.c", "-o", path)
    return path


def _statements(name, size):
    kernel = KERNELS[name]
    shape = (SHAPES if kernel.source in ("tensor", "row") else PICTURES)[size]
    source, repeats = _export(kernel, shape), REPEATS[size]
    contenders = [(kernel.call, "kernel.o"), *((kernel.loop, _loops(shape, f)) for f in FLAGS)]
    statements, work = [], nl.empty(16 << 20, dtype="uint8").storage
    for number, (call, object_file) in enumerate(contenders):
        library = Path(f"{name} {number}.so").absolute()
        Path("driver.c").write_text(DRIVER.format(call=call))
        _cc(shape, "-O2", "-shared", "-fPIC", "driver.c", object_file, "-lm", "-o", library)
        out = np.asarray(nl.zeros(np.prod(shape), dtype="i1" if name == "quantise" else "f4"))
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (out, source, work)]
        run = partial(ctypes.CDLL(library).run, *pointers, ctypes.c_long(repeats))
        scope = {"run": run, "repeats": repeats, "out": out, "kept_alive": (source, work)}
        statements.append(("run() => out", scope))
    return statements


CASES = [
    *cases(
        {"export": ("nl.export('kernel', x, layout='nhwc')",)},
        lambda size: {"x": nl.empty((1, *SHAPES[size]), dtype="float32")},
    ),
    *(Case(f"exported C, {name}", partial(_statements, name)) for name in KERNELS),
]
