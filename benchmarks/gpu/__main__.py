"""Runs the chosen cases, and prints a Markdown table for each section."""

import argparse
import gc
import os
import re
import sys

import torch

from . import conversions, decoding, elementwise, gathers, linear, norms, reductions, small_calls
from .running import run
from .tables import LimitTable, RatioTable
from .timing import device_seconds, host_seconds

SECTIONS = [
    (LimitTable("Conversions"), conversions.CASES, device_seconds),
    (LimitTable("Elementwise"), elementwise.CASES, device_seconds),
    (LimitTable("Reductions"), reductions.CASES, device_seconds),
    (LimitTable("Softmax and norms"), norms.CASES, device_seconds),
    (LimitTable("Gathers"), gathers.CASES, device_seconds),
    (LimitTable("Decoding"), decoding.CASES, device_seconds),
    (RatioTable("Linear", "dense"), linear.CASES, device_seconds),
    (RatioTable("Host time", "PyTorch"), small_calls.CASES, host_seconds),
]


def _options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("regex", nargs="?", default="", help='searched in "section: case name"')
    parser.add_argument("--eager", action="store_true", help="leave torch.compile out")
    parser.add_argument("--explain", action="store_true", help="print nl.explain under each row")
    parser.add_argument("--resume", type=int, default=0, help=argparse.SUPPRESS)
    return parser.parse_args()


def _restart_if_device_is_lost(cases_done):
    """A kernel's fault spoils the CUDA context for good, so a new process runs the other cases."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        print("\nThe CUDA context is lost. A new process goes on, with new means.", flush=True)
        arguments = ["-m", __package__, *sys.argv[1:], f"--resume={cases_done}"]
        os.execv(sys.executable, [sys.executable, *arguments])


def _free_memory():
    gc.collect()
    gc.freeze()  # or each collection would walk all of PyTorch's objects again
    torch.cuda.empty_cache()


def main():
    options = _options()
    chosen = [
        (table, case, seconds)
        for table, cases, seconds in SECTIONS
        for case in cases
        if re.search(options.regex, f"{table.title}: {case.name}")
    ]
    if not chosen:
        return f"no case matches {options.regex!r}"
    failed, open_table = options.resume > 0, None
    for number, (table, case, seconds) in enumerate(chosen[options.resume :], options.resume):
        if table is not open_table:
            if open_table:
                open_table.close()
            table.open()
            open_table = table
        outcome = run(case, seconds, compiles=not options.eager, explains=options.explain)
        table.add(case.name, outcome)
        failed |= bool(outcome.error)
        _restart_if_device_is_lost(number + 1)
        _free_memory()
    if open_table:
        open_table.close()
    print(f"\nHardware: {torch.cuda.get_device_name()}. Peers: PyTorch {torch.__version__}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
