"""A look at what a call compiles to and what it enters, and a way to start afresh."""

import contextlib
import sys

import numpy as np

import ndlayout as nl
from ndlayout import _caches, _core
from ndlayout._cpu.codegen.kernel import body, module, signature
from ndlayout._cpu.plan import Plan
from ndlayout._expr import cast, load


def forget_calls():
    _core.forget()
    _caches.clear()


def conversion_ir(target, shape, source, tag, source_dtype, dtype):
    """The LLVM IR of each kernel, that of the most elements first."""
    outputs = (cast(load(0, np.dtype(source_dtype)), np.dtype(dtype)),)
    plan = Plan(outputs, [nl.Layout(tag, shape), nl.Layout(source, shape)], target)
    pairs = sorted(zip(plan.stages[0].nests, plan.calls(0)), key=lambda pair: -pair[0].size)
    return [module({signature("kernel"): body(c.kernel.spec, target)}, target) for _, c in pairs]


def python_calls(call):
    """The functions of the package that `call` enters."""
    entered = []

    def watch(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("ndlayout"):
            entered.append(frame.f_code.co_qualname)

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return entered


@contextlib.contextmanager
def replay_off():
    _core.pause_replay(True)
    try:
        yield
    finally:
        _core.pause_replay(False)
