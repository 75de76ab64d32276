"""A case is our statement and its peers'. This runs them, checks that they agree, and times them.

What is checked is a statement's value. In `statement => expression`, it is the expression, which
is not timed, and in which `_` is that value. Of several peers, the fastest counts.
"""

import ast
import atexit
import shutil
import statistics
import tempfile
import timeit
import warnings
from collections.abc import Callable, Mapping
from contextlib import chdir, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

import ndlayout as nl

SIZES = "small", "large"
ROUNDS, BURST_SECONDS = 5, 0.003
SLOW_ROUNDS, SLOW_SECONDS = 3, 0.03  # for a call that takes this long
MODULES = {"nl": nl, "np": np, "torch": torch}


class Case(NamedTuple):
    name: str  # a public name, and after a comma, any variant
    statements: Callable  # of a size: ours and then the peers', each with its variables
    tolerance: float = 1e-4  # as a share of the largest value


def cases(table, variables, tolerances=None):
    """For a table of name to statements, which all see `variables(size)`."""

    def case(name, texts):
        def statements(size):
            return [(text, MODULES | variables(size)) for text in texts]

        return Case(name, statements, (tolerances or {}).get(name, 1e-4))

    return [case(name, texts) for name, texts in table.items()]


def outcome(text, variables):
    statement, _, expression = text.partition(" => ")
    *steps, last = ast.parse(statement).body
    if not isinstance(last, ast.Expr):
        steps, last = [*steps, last], ast.Constant(None)
    scope = dict(variables)
    exec(ast.unparse(ast.Module(steps, [])), scope)
    scope["_"] = eval(ast.unparse(last), scope)
    return eval(expression or "_", scope)


def assert_agree(ours, theirs, tolerance):
    if isinstance(theirs, Mapping):
        assert_agree(sorted(ours.items()), sorted(theirs.items()), tolerance)
    elif isinstance(theirs, tuple | list) and not all(map(np.isscalar, theirs)):
        for pair in zip(ours, theirs, strict=True):
            assert_agree(*pair, tolerance)
    elif (expected := np.asarray(theirs)).dtype.kind in "fciu":
        assert np.shape(ours) == expected.shape, f"shapes {np.shape(ours)} and {expected.shape}"
        is_exact = expected.dtype.kind in "iu" and expected.dtype != np.uint8  # all but pixels
        largest = 0 if is_exact else abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(np.asarray(ours), expected, 0, tolerance * largest)
    else:
        np.testing.assert_array_equal(np.asarray(ours), expected)


@cache
def _folder(size):
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(suffix=size))
    return folder


@contextmanager
def checked(case, size):
    """The case's statements, once they agree, in the folder that holds the files of this size."""
    with chdir(_folder(size)), warnings.catch_warnings(action="ignore"):
        try:
            statements = case.statements(size)
            ours, *peers = [outcome(*statement) for statement in statements]
            for theirs in peers:
                assert_agree(ours, theirs, case.tolerance)
        except Exception as error:
            error.add_note(f"in the case {case.name!r}, on the {size} input")
            raise
        yield statements


def _seconds(statements):
    timers = [timeit.Timer(text.split(" => ")[0], globals=scope) for text, scope in statements]
    rounds, counts = SLOW_ROUNDS, [1] * len(timers)
    if max(timer.timeit(1) for timer in timers) < SLOW_SECONDS:
        rounds, counts = ROUNDS, [int(BURST_SECONDS / min(t.repeat(2, 1))) or 1 for t in timers]
    samples = [[timer.timeit(n) / n for timer, n in zip(timers, counts)] for _ in range(rounds)]
    repeats = statements[0][1].get("repeats", 1)  # calls that one statement makes
    return [statistics.median(seconds) / repeats for seconds in zip(*samples)]


def measure(case):
    """Seconds for each call at each size: ours, and the fastest peer's or None."""
    times = {}
    for size in SIZES:
        with checked(case, size) as statements:
            ours, *peers = _seconds(statements)
        times[size] = ours, min(peers, default=None)
    return times
