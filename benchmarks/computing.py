"""The computing suite, beside NumPy, PyTorch, `jax.jit` and `torch.compile`.

Everyone makes a fresh output. Peers get the same bytes as we do: for a blocked layout, its physical
array, with the axes and per-channel operands arranged to match.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import ndlayout as nl

from .timing import as_tensor, plain_copies

ACTIVATIONS = 32, 64, 56, 56


class Case(NamedTuple):
    title: str
    function: Callable  # of a namespace, the reduced axes and the arrays
    layouts: tuple  # one for each full-size array
    axes: tuple = ()
    per_channel: int = 0
    shape: tuple = ACTIVATIONS
    dtype: str = "float32"

    @property
    def name(self):
        dtype = f"{self.dtype} " * (self.dtype != "float32")
        shape = f" of {'x'.join(map(str, self.shape))}" * (self.shape != ACTIVATIONS)
        return f"{dtype}{self.title}{shape}, {' and '.join(dict.fromkeys(self.layouts))}"


def add(xp, axes, x, y):
    return x + y


def block(xp, axes, x, y, scale, bias):
    summed = x * scale + bias + y
    return torch.relu(summed) if xp is torch else xp.maximum(summed, 0)


def swish(xp, axes, x):
    return x / (1 + xp.exp(-x))


def axpby(xp, axes, x, y):
    return 0.3 * x + 1.7 * y


def total(xp, axes, x):
    return x.sum(axes)


def mean(xp, axes, x):
    return x.mean(axes)


def variance(xp, axes, x):
    return xp.var(x, axes, correction=0)


def argmax(xp, axes, x):
    if len(axes) > 1:  # a peer has to gather the blocks first
        x = xp.moveaxis(x, axes[0], -2)
        return x.reshape(*x.shape[:-2], -1).argmax(-1)
    return x.argmax(axes[0])


LAYOUTS = "nchw", "nhwc", "nChw16c"
PAIRS = [*((tag, tag) for tag in LAYOUTS), ("nchw", "nhwc"), ("nChw16c", "nchw")]
CASES = [
    *(Case("x + y", add, pair) for pair in PAIRS),
    *(Case("maximum(x*s + b + y, 0)", block, pair, per_channel=2) for pair in PAIRS),
    *(Case("x / (1 + exp(-x))", swish, (tag,)) for tag in LAYOUTS),
    *(Case("axpby", axpby, (tag, tag)) for tag in LAYOUTS),
    *(Case("sum over (0, 2, 3)", total, (tag,), (0, 2, 3)) for tag in LAYOUTS),
    *(Case("var over (0, 2, 3)", variance, (tag,), (0, 2, 3)) for tag in LAYOUTS),
    *(Case("argmax over 1", argmax, (tag,), (1,)) for tag in LAYOUTS),
    *(Case("x + y", add, (tag, tag), dtype="bfloat16") for tag in LAYOUTS[::2]),
    Case("maximum(x*s + b + y, 0)", block, ("nchw",) * 2, per_channel=2, dtype="bfloat16"),
    Case("sum over (0, 2, 3)", total, ("nchw",), (0, 2, 3), dtype="bfloat16"),
    Case("mean over (0, 1)", mean, ("C",), (0, 1), shape=(1000, 1000, 3)),
    Case("mean over 2", mean, ("C",), (2,), shape=(1000, 1000, 3)),
    Case("sum over 1", total, ("C",), (1,), shape=(10**6, 2)),
]


def contenders(case):
    """Each contender's call, once its result has been checked."""
    rng = np.random.default_rng(0)
    shapes = [case.shape] * len(case.layouts) + [(1, case.shape[1], 1, 1)] * case.per_channel
    layouts = [*case.layouts, *[case.layouts[0]] * case.per_channel]
    ours = [
        nl.asarray(rng.uniform(0.5, 2, shape)).to(layout, case.dtype)
        for shape, layout in zip(shapes, layouts)
    ]
    exact = case.function(np, case.axes, *(np.asarray(x).astype(np.float64) for x in ours))
    fused = nl.fuse(lambda *arrays: case.function(nl, case.axes, *arrays))
    result = fused(*ours)
    _check(case, "ndlayout", result, exact)

    # The first array's physical axes, as the peers see them.
    dims = ours[0].layout._form.physical_axes()
    axes = tuple(number for number, dim in enumerate(dims) if dim.axis in case.axes)
    if not axes:
        exact = nl.asarray(exact).to(case.layouts[0]).physical

    def theirs(xp):
        def run(*arrays):
            arranged = (_arranged(xp, a, tag, layouts[0]) for a, tag in zip(arrays, layouts))
            return case.function(xp, axes, *arranged)

        return run

    plain = [x.physical for x in ours]
    tensors, on_jax = list(map(as_tensor, plain)), list(map(jnp.asarray, plain))
    torch.compiler.reset()
    eager, numpy = theirs(torch), theirs(np)
    compiled, jitted = torch.compile(eager, dynamic=False), jax.jit(theirs(jnp))
    calls = {
        "NumPy": lambda: numpy(*plain),
        "PyTorch": lambda: eager(*tensors),
        "jax.jit": lambda: jitted(*on_jax).block_until_ready(),
        "torch.compile": lambda: compiled(*tensors),
    }
    if case.axes and case.dtype == "bfloat16":
        del calls["NumPy"]  # it adds in bfloat16, and the sum stalls
    for name, call in calls.items():
        values = call()
        _check(case, name, values.double() if torch.is_tensor(values) else values, exact)
    moved = sum(x.nbytes for x in (*ours, result))
    return {"ndlayout": lambda: fused(*ours)} | calls | plain_copies(moved)


def _arranged(xp, physical, tag, like):
    """A view of a physical array with the axes of another layout's."""
    if tag == like:
        return physical
    if (tag, like) == ("nhwc", "nchw"):
        return xp.moveaxis(physical, 3, 1)
    assert (tag, like) == ("nchw", "nChw16c")
    n, c, h, w = physical.shape
    return xp.moveaxis(physical.reshape(n, c // 16, 16, h, w), 2, 4)


def _check(case, name, values, exact):
    values = np.asarray(values).astype(np.float64).reshape(exact.shape)
    # NumPy's float32 sums down a column lose this much.
    tolerance = 2e-2 if case.dtype == "bfloat16" else 2e-3 if name == "NumPy" else 1e-4
    np.testing.assert_allclose(values, exact, tolerance, err_msg=f"{name}, {case.name}")
