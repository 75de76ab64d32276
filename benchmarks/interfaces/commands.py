"""Each command as a process, beside the NumPy script that a user would write."""

import compileall
import re
import subprocess
import sys
from functools import cache

import ndlayout as nl

from . import files
from .case import cases

# The arguments, the script, and what to compare, where `_` is what either prints.
TABLE = {
    "convert": (
        "x.npy out.npy --to nhwc --dtype f16",
        "np.save(f := open('out.npy', 'wb'), np.load('x.npy').transpose(0, 2, 3, 1)"
        ".astype('f2', 'C')); f.flush(); import os; os.fsync(f)",
        "np.load('out.npy')",
    ),
    "inspect": (
        "x.npy",
        "x = np.load('x.npy'); print(x.shape, x.min(), x.max(), x.mean(), x.std())",
        r"round(min(map(float, re.findall(r'-\d+\.\d+', _))), 1)",  # the minimum
    ),
    "compare": (
        "x.npy near.npy --atol 1e-3",
        "np.testing.assert_allclose(np.load('x.npy'), np.load('near.npy'), 0, 1e-3)",
        "True",  # either fails by its exit status
    ),
    "guess": (
        "dump.bin x.npy",
        "from itertools import permutations; "
        "x, dump = np.load('x.npy'), np.fromfile('dump.bin', 'f4'); "
        f"print(''.join('nchw'[axis] for axis in {files.SEARCH}))",
        "re.search('nhwc', _)[0]",
    ),
    "show": (
        "nhwc --shape {n},{c},{h},{w}",
        "print(np.arange({n} * {c} * {h} * {w}).reshape({n}, {h}, {w}, {c}).transpose(0, 3, 1, 2))",
        "re.search(str(x.size - 1), _)[0]",
    ),
    "formats": ("",),
    "export": ("kernel --shape {n},{c},{h},{w} --to nhwc",),
}


def _statements(name, arguments, script=None, check=None):
    ours = f"python('-m', 'ndlayout', *f'{name} {arguments}'.split())"
    theirs = f"python('-c', f{f'import numpy as np; {script}'!r})"
    return [f"{text} => {check}" for text in (ours, theirs)] if script else [ours]


def python(*words):
    return subprocess.check_output([sys.executable, *words], text=True)


@cache
def _variables(size):
    compileall.compile_dir(nl.__path__[0], quiet=1)  # as installing does
    return files.variables(size) | {"python": python, "re": re}


CASES = cases({f"ndlayout {n}": _statements(n, *row) for n, row in TABLE.items()}, _variables)
