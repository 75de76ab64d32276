"""Every public function and method, and every command, beside what a user would otherwise pick.

Names are found in the package. One that NumPy has is called in the first of `CALLS` that both take,
unless `ARGUMENTS` names its own. Any other needs a line in `PEERS`, or in `ELSEWHERE`.
"""

import compileall
import inspect
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import timeit
import warnings
from contextlib import chdir
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
import safetensors.numpy
import torch

import ndlayout as nl
from ndlayout._cli import main

from . import idioms, report

SHAPES = {"256": (16, 16), "1,000,000": (1000, 1000)}
FACTORED = (16, 16), (200, 200)  # for linalg
ROUNDS, BURST_SECONDS, WORST = 5, 0.003, 10
CALLS = "y", "x, y", "k", "k, k", "[x, y]", "shape", "x, 1", "x, k"
ARGUMENTS = {
    "arange eye": "shape[0]",
    "argpartition partition": "x, 3",
    "array_split split": "x, 2",
    "astype": "x, 'float64'",
    "broadcast_arrays": "x, row",
    "broadcast_shapes": "shape, (1,)",
    "broadcast_to": "row, shape",
    "can_cast result_type": "x.dtype, k.dtype",
    "choose": "k & 1, [x, y]",
    "clip": "x, 0, 1",
    "compress": "x, mask[0], 1",
    "concat concatenate stack": "[x, y]",
    "copyto": "z, x",
    "cross": "x[:, :3], y[:, :3]",
    "cumulative_prod cumulative_sum": "x, axis=1",
    "diff": "x",
    "empty ones zeros": "shape",
    "expand_dims": "x, 0",
    "fftfreq rfftfreq": "size",
    "fill": "z, 1.5",
    "finfo": "x.dtype",
    "full": "shape, 2.5",
    "full_like": "x, 2.5",
    "iinfo": "k.dtype",
    "isdtype": "x.dtype, 'real floating'",
    "isin": "k, rows",
    "item": "x, 3",
    "linspace": "0, 1, size",
    "matrix_power": "x, 3",
    "meshgrid outer": "row, row",
    "moveaxis swapaxes": "x, 0, 1",
    "pad": "x, 1",
    "permute_dims": "x, (1, 0)",
    "put": "z, rows, 1.5",
    "repeat": "x, 2, axis=0",
    "reshape": "x, (-1,)",
    "roll tile": "x, 2",
    "searchsorted": "ordered, row",
    "take": "x, rows, axis=0",
    "take_along_axis": "x, order, axis=1",
    "to_device": "x, 'cpu'",
    "tofile": "x, 'out.bin'",
    "unique_all unique_counts unique_inverse unique_values": "k",
    "view": "x, 'int32'",
    "where": "mask, x, y",
    "cholesky eigh eigvalsh": "definite",
    "solve": "definite, x",
}
# Ours, and then the peer's. `t` is x as a tensor.
PEERS = {
    "Array.flat": ("x.flat[3]", "x.flat[3]"),
    "Array.to": ("x.to('ba')", "np.asfortranarray(x)"),
    "Array.broadcast_to": ("row.broadcast_to(shape)", "np.broadcast_to(row, shape)"),
    "Array.expand_dims": ("x.expand_dims(0)", "np.expand_dims(x, 0)"),
    "Array.flip": ("x.flip(0)", "np.flip(x, 0)"),
    "Array.moveaxis": ("x.moveaxis(0, 1)", "np.moveaxis(x, 0, 1)"),
    "Array.physical": ("x.physical", "x.reshape(shape)"),
    "Array.storage": ("x.storage", "x.reshape(-1).view('u1')"),
    "Array.subarrays": ("[*x.subarrays(1)]", "[*x]"),
    "add_n": ("nl.add_n([x, y, x])", "x + y + x"),
    "axpby": ("nl.axpby(2, x, 3, y)", "2 * x + 3 * y"),
    "choose_scale": ("nl.choose_scale(x, 'int8')", "abs(x).max() / 127"),
    "compare": ("nl.compare(x, x)", "np.testing.assert_allclose(x, x)"),
    "dequantize": ("nl.dequantize(k, 0.5)", "k.astype('f4') * 0.5"),
    "erf": ("nl.erf(x)", "torch.erf(t)"),
    "from_physical": (
        "nl.from_physical(raw, 'ba', shape, 'f4')",
        "np.ndarray(shape, 'f4', raw, order='F')",
    ),
    "fuse": ("fused(x, y)", "np.maximum(x * y + 1, 0)"),
    "load": ("nl.load('x.safetensors')", "safetensors.numpy.load_file('x.safetensors')"),
    "log_softmax": ("nl.log_softmax(x, 1)", "torch.log_softmax(t, 1)"),
    "quantize": (
        "nl.quantize(x, 0.1, dtype='int8')",
        "torch.quantize_per_tensor(t, 0.1, 0, torch.qint8)",
    ),
    "save": (
        "nl.save('out.npy', x)",
        "with open('out.npy', 'wb') as f: np.save(f, x); f.flush(); os.fsync(f)",
    ),
    "sigmoid": ("nl.sigmoid(x)", "torch.sigmoid(t)"),
    "softmax": ("nl.softmax(x, 1)", "torch.softmax(t, 1)"),
    "top_k": ("nl.top_k(x, 4)", "torch.topk(t, 4)"),
    "weights.encode": ("nl.weights.encode(blocks, 'gguf:Q8_0')", "gguf.quantize(blocks, Q8_0)"),
    "weights.wrap": (
        "nl.weights.wrap('gguf:Q8_0', {'data': data}, blocks.shape).decode()",
        "gguf.dequantize(data, Q8_0)",
    ),
}
# The arguments of a command, and a Python program that does the same.
COMMANDS = {
    "convert": (
        "x.npy out.npy --to ba --dtype f16",
        "np.save('out.npy', np.load('x.npy').T.astype('f2', 'C'))",
    ),
    "inspect": ("x.npy", "x = np.load('x.npy'); print(x.shape, x.min(), x.max(), x.mean())"),
    "compare": ("x.npy x.npy", "np.testing.assert_allclose(np.load('x.npy'), np.load('x.npy'))"),
}
# These have a suite of their own, no peer, or no work to time.
ELSEWHERE = [
    "configure",
    "explain",
    "export",
    "get_num_threads",
    "set_num_threads",
    "guess_layout",
    "weights.convert",
    "Array.base",
    "Array.layout",
]


class Case(NamedTuple):
    name: str
    ours: str = ""
    theirs: str = ""


def _public():
    """Each name, with how to call it on either side."""
    for prefix, ours, theirs in (
        ("", nl, np),
        ("linalg.", nl.linalg, np.linalg),
        ("fft.", nl.fft, np.fft),
        ("weights.", nl.weights, None),
    ):
        for name in ours.__all__:
            if callable(function := getattr(ours, name)) and not inspect.isclass(function):
                yield prefix + name, hasattr(theirs, name) and f"xp.{prefix}{name}({{}})"
    for name in dir(nl.Array):
        if not name.startswith("_"):
            call = f"Kind.{name}({{}})" if callable(getattr(nl.Array, name)) else f"x.{name}"
            yield f"Array.{name}", hasattr(np.ndarray, name) and call


def _cases():
    for name, call in _public():
        if name in PEERS:
            yield Case(name, *PEERS[name])
        elif name not in ELSEWHERE:
            assert call, f"{name} needs a line in PEERS or ELSEWHERE"
            yield Case(name, call, call)
    yield from (Case(f"ndlayout {name}") for name in main.list_commands(None) if name in COMMANDS)


CASES = list(_cases())


@cache
def _variables(xp, shape):
    names = idioms.variables(xp, shape)
    x = np.asarray(names["x"])
    blocks, kind = x.reshape(-1, 32).copy(), gguf.GGMLQuantizationType.Q8_0
    more = {"definite": x @ x.T + len(x) * np.eye(len(x), dtype="f4"), "ordered": np.sort(x, None)}
    names |= {name: xp.asarray(values) for name, values in more.items()}
    names |= {"t": torch.tensor(x), "raw": x.tobytes(), "blocks": blocks, "Q8_0": kind}
    names |= {"data": gguf.quantize(blocks, kind), "Kind": type(names["x"])}
    names["fused"] = nl.fuse(lambda x, y: np.maximum(x * y + 1, 0))
    return names | {"nl": nl, "torch": torch, "os": os, "gguf": gguf, "safetensors": safetensors}


def _statement(case, sides):
    """The first that both take."""
    name = case.name.rpartition(".")[2]
    for arguments in [text for names, text in ARGUMENTS.items() if name in names.split()] or CALLS:
        try:
            for names in sides:
                exec(statement := case.ours.format(arguments), names)
        except (TypeError, ValueError):
            continue
        return statement
    raise ValueError(f"{case.name} needs a line in ARGUMENTS")


def _timers(case, shape):
    sides = [_variables(xp, shape) for xp in (nl, np)]
    nl.save("x.npy", x := sides[1]["x"])
    safetensors.numpy.save_file({"x": x}, "x.safetensors")
    if not case.ours:
        compileall.compile_dir(nl.__path__[0], quiet=1)  # as installing does
        arguments, program = COMMANDS[name := case.name.split()[1]]
        commands = (
            ["-m", "ndlayout", name, *shlex.split(arguments)],
            ["-c", f"import numpy as np; {program}"],
        )
        return [
            timeit.Timer(lambda words=words: subprocess.check_output([sys.executable, *words]))
            for words in commands
        ]
    statements = [_statement(case, sides)] * 2 if "{}" in case.ours else case[1:]
    return [timeit.Timer(text, globals=names) for text, names in zip(statements, sides)]


def measure(case):
    """Seconds for each call: ours and the peer's, at each size."""
    times = []
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        warnings.catch_warnings(action="ignore"),
    ):
        for shape in FACTORED if case.name.startswith("linalg") else SHAPES.values():
            timers = _timers(case, shape)
            count = max(int(BURST_SECONDS / max(min(timer.repeat(3, 1)) for timer in timers)), 1)
            rounds = [[timer.timeit(count) / count for timer in timers] for _ in range(ROUNDS)]
            times.append(list(map(statistics.median, zip(*rounds))))
    return times


def markdown(results):
    times, rows = results[1], [["Elements", "Name", "µs", "The peer's µs", "Ratio"]]
    rows.append(["---", "---", *["--:"] * 3])
    means = []
    for number, size in enumerate(SHAPES):
        ratios = {name: pairs[number][0] / pairs[number][1] for name, pairs in times.items()}
        for name in sorted(ratios, key=ratios.get)[: -WORST - 1 : -1]:
            figures = (f"{float(f'{seconds * 1e6:.2g}'):g}" for seconds in times[name][number])
            rows.append([size, f"`{name}`", *figures, f"{ratios[name]:.1f}"])
        within = sum(ratio <= 2 for ratio in ratios.values())
        title = f"**Geometric mean of {len(ratios)}, of which {within} are within twice**"
        means.append(
            [f"**{size}**", title, "", "", f"**{statistics.geometric_mean(ratios.values()):.2f}**"]
        )
    return report.table(rows + means, ["NumPy", "PyTorch"])
