"""The array namespace and Array's methods, on 16x16 and 1000x1000 float32.

A name that NumPy has is called in the first of `CALLS` that both take, unless `ARGUMENTS` names
its own. Any other has a line in `PEERS`.
"""

from functools import cache, partial
from operator import attrgetter

import numpy as np
import torch

import ndlayout as nl

from .. import idioms
from . import names
from .case import MODULES, Case, outcome

SHAPES = {"small": (16, 16), "large": (1000, 1000)}
FACTORED = {"small": (16, 16), "large": (200, 200)}  # for linalg
CALLS = "y", "x, y", "k", "k, k", "[x, y]", "shape", "x, 1", "x, k"
ARGUMENTS = {
    "acos arccos arcsin arctanh asin atanh": "unit",
    "Array.partition": "z := x.copy(), 3",
    "Array.sort": "z := x.copy()",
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
# What to compare, where that is not the result itself.
CHECKS = {
    "copyto fill put Array.sort": "z",
    "empty empty_like": "_.shape, _.dtype",
    "finfo iinfo": "_.bits, _.max",
    "argpartition": "np.take_along_axis(x, _, 1)[:, 3]",
    "argsort": "np.take_along_axis(y, _, 1)",  # ties may fall either way
    "partition": "_[:, 3]",
    "Array.partition": "z[:, 3]",
    "tofile": "np.fromfile('out.bin', 'f4')",
}
# Ours, and then the peers'. `t` is x as a tensor.
PEERS = {
    "Array.flat": ("x.flat[3]", "x.flat[3]"),
    "Array.to": ("x.to('ba')", "np.asfortranarray(x)", "t.T.contiguous() => _.T"),
    "Array.broadcast_to": ("row.broadcast_to(shape)", "np.broadcast_to(row, shape)"),
    "Array.expand_dims": ("x.expand_dims(0)", "np.expand_dims(x, 0)"),
    "Array.flip": ("x.flip(0)", "np.flip(x, 0)"),
    "Array.moveaxis": ("x.moveaxis(0, 1)", "np.moveaxis(x, 0, 1)"),
    "Array.physical": ("x.physical", "x.reshape(shape)"),
    "Array.storage": ("x.storage => _.view('u1')", "x.reshape(-1).view('u1')"),
    "Array.subarrays": ("[*x.subarrays(1)]", "[*x]"),
    "add_n": ("nl.add_n([x, y, x])", "x + y + x"),
    "axpby": ("nl.axpby(2, x, 3, y)", "2 * x + 3 * y"),
    "choose_scale": ("nl.choose_scale(x, 'int8') => _[0]", "max(x.max(), -x.min()) / 127"),
    "dequantize": ("nl.dequantize(k, 0.5)", "np.multiply(k, 0.5, dtype='f4')"),
    "erf": ("nl.erf(x)", "torch.erf(t)"),
    "explain": ("nl.explain(nl.add, x, y)",),
    "from_physical": (
        "nl.from_physical(raw, 'ba', shape, 'f4')",
        "np.ndarray(shape, 'f4', raw, order='F')",
    ),
    "fuse": ("fused(x, y)", "np.maximum(x * y + 1, 0)"),
    "log_softmax": ("nl.log_softmax(x, 1)", "torch.log_softmax(t, 1)"),
    "quantize": (
        "nl.quantize(x, 0.125, dtype='int8')",
        "torch.quantize_per_tensor(t, 0.125, 0, torch.qint8) => _.int_repr()",
        "np.rint(x * 8).clip(-128, 127).astype('i1')",
    ),
    "sigmoid": ("nl.sigmoid(x)", "torch.sigmoid(t)", "1 / (1 + np.exp(-x))"),
    "softmax": ("nl.softmax(x, 1)", "torch.softmax(t, 1)"),
    "top_k": ("nl.top_k(x, 4) => _[0]", "torch.topk(t, 4) => _[0]"),
}


@cache
def _variables(xp, shape):
    scope = idioms.variables(xp, shape)
    x = np.asarray(scope["x"])
    more = {"definite": x @ x.T + len(x) * np.eye(len(x), dtype="f4"), "ordered": np.sort(x, None)}
    more["unit"] = np.tanh(x / 2)
    scope |= {name: xp.asarray(nl.asarray(values).copy("C")) for name, values in more.items()}
    scope |= {"t": torch.tensor(x), "raw": x.tobytes(), "Kind": type(scope["x"])}
    return scope | MODULES | {"fused": nl.fuse(lambda x, y: np.maximum(x * y + 1, 0))}


def _sides(name, size):
    shapes = FACTORED if name.startswith("linalg") else SHAPES
    return [_variables(xp, shapes[size]) for xp in (nl, np)]


def _look_up(table, name):
    """By the whole name, or else by its last part."""
    keys = name, name.rpartition(".")[2]
    return next((text for key in keys for row, text in table.items() if key in row.split()), None)


def _namesake(name, size):
    sides, attribute = _sides(name, size), name.removeprefix("Array.")
    call = f"xp.{name}({{}})"
    if attribute != name:
        call = (
            f"Kind.{attribute}({{}})"
            if callable(getattr(nl.Array, attribute))
            else f"x.{attribute}"
        )
    for arguments in [text] if (text := _look_up(ARGUMENTS, name)) else CALLS:
        statement = call.format(arguments)
        try:
            for scope in sides:
                outcome(statement, scope)
        except (TypeError, ValueError):
            continue
        return [(f"{statement} => {_look_up(CHECKS, name) or '_'}", scope) for scope in sides]
    raise ValueError(f"{name} needs a line in ARGUMENTS")


def _listed(name, size):
    (ours, *peers), (our_scope, their_scope) = PEERS[name], _sides(name, size)
    return [(ours, our_scope), *((text, their_scope) for text in peers)]


def _is_in_numpy(name):
    try:
        attrgetter(name.replace("Array.", "ndarray."))(np)
    except AttributeError:
        return False
    return True


_WRITTEN_ELSEWHERE = {*PEERS, *names.EXCUSED, "load", "save"}
CASES = [
    *(
        Case(name, partial(_namesake, name))
        for name in names.in_python()
        if _is_in_numpy(name) and name not in _WRITTEN_ELSEWHERE
    ),
    *(Case(name, partial(_listed, name)) for name in PEERS),
]
