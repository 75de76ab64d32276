"""Softmax and norms of about 45 MB, beside PyTorch, `jax.jit` and `torch.compile`.

Everyone makes a fresh output. For a blocked layout, peers get the physical array and two axes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import ndlayout as nl

from .timing import as_tensor, plain_copies

EPSILON = 1e-5


class Case(NamedTuple):
    function: str
    shape: tuple
    layout: str
    axis: int

    @property
    def name(self):
        shape = "x".join(map(str, self.shape))
        return f"{self.function.replace('_', ' ')} along {self.axis} of {shape}, {self.layout}"


def softmax(xp, axes, x, weight, bias):
    if xp is nl or xp is jnp:
        return (nl if xp is nl else jax.nn).softmax(x, axes)
    if xp is torch and len(axes) == 1:
        return torch.softmax(x, axes[0])
    grown = xp.exp(x - xp.amax(x, axes, keepdims=True))
    return grown / grown.sum(axes, keepdims=True)


def layer_norm(xp, axes, x, weight, bias):
    if xp is torch and axes == (x.ndim - 1,):
        return torch.layer_norm(x, x.shape[-1:], weight.ravel(), bias.ravel(), EPSILON)
    spread = xp.var(x, axes, correction=0, keepdims=True)
    return (x - x.mean(axes, keepdims=True)) * (1 / xp.sqrt(spread + EPSILON)) * weight + bias


def rms_norm(xp, axes, x, weight, bias):
    return x * (1 / xp.sqrt((x * x).mean(axes, keepdims=True) + EPSILON)) * weight


PLACES = [
    ((11000, 1024), "C", 1),
    ((57000, 197), "C", 1),
    ((14, 256, 56, 56), "nchw", 1),
    ((14, 256, 56, 56), "nChw16c", 1),
]
CASES = [Case(name, *place) for name in ("softmax", "layer_norm", "rms_norm") for place in PLACES]
CASES.append(Case("softmax", (1000, 11000), "C", 0))


def contenders(case):
    """Each contender's call, once its result has been checked."""
    rng, function = np.random.default_rng(0), globals()[case.function]
    line = [extent if axis == case.axis else 1 for axis, extent in enumerate(case.shape)]
    values = [rng.standard_normal(shape, np.float32) for shape in (case.shape, line, line)]
    ours = [nl.asarray(own).to(case.layout, copy=True) for own in values]
    exact = function(np, (case.axis,), *(own.astype(np.float64) for own in values))
    exact = nl.asarray(exact).to(case.layout).physical
    fused = nl.fuse(lambda *arrays: function(nl, (case.axis,), *arrays))

    dims = ours[0].layout._form.physical_axes()
    axes = tuple(number for number, dim in enumerate(dims) if dim.axis == case.axis)
    plain = [x.physical for x in ours]
    tensors, on_jax = list(map(as_tensor, plain)), list(map(jnp.asarray, plain))
    torch.compiler.reset()
    compiled = torch.compile(lambda *arrays: function(torch, axes, *arrays), dynamic=False)
    jitted = jax.jit(lambda *arrays: function(jnp, axes, *arrays))
    calls = {
        "ndlayout": lambda: fused(*ours),
        "PyTorch": lambda: function(torch, axes, *tensors),
        "jax.jit": lambda: jitted(*on_jax).block_until_ready(),
        "torch.compile": lambda: compiled(*tensors),
    }
    for name, call in calls.items():
        result = call().physical if name == "ndlayout" else call()
        floor = 0 if function is softmax else 1e-4
        np.testing.assert_allclose(result, exact, 1e-4, floor, err_msg=f"{name}, {case.name}")
    return calls | plain_copies(2 * ours[0].nbytes)
