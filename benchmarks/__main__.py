"""python -m benchmarks [SUITE ...] [--match TEXT] [--threads N] [--write]"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys

from tests.support import dnnl

SUITES = [
    "conversions",
    "avx2",
    "layers",
    "sweep",
    "computing",
    "computing_avx2",
    "norms",
    "norms_avx2",
    "detection",
    "images",
    "antialiasing",
    "antialiasing_avx2",
    "crops",
    "new_sizes",
    "quantization",
    "idioms",
    "interfaces",
    "new_shapes",
    "first_calls",
    "exchange",
    "native",
    "fixed_costs",
]
# Their peers are in the environment that `make test-runtimes` sets up.
RUNTIME_SUITES = [
    f"{name}{ending}" for name in ("weights", "products", "processors") for ending in ("", "_avx2")
]
# Otherwise a peer's fresh outputs pay for page faults that our pool avoids.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def measure(suite_name, match):
    """Prints one line of JSON for each case."""
    dnnl.library()  # before NumPy brings in an older libstdc++
    from .timing import medians

    suite = importlib.import_module(f".{suite_name}", __package__)
    for case in suite.CASES:
        if re.search(match, case.name):
            if hasattr(suite, "measure"):
                times = suite.measure(case)
            else:
                times = medians(suite.contenders(case), **getattr(suite, "TIMING", {}))
            print(json.dumps([case.name, times]), flush=True)


def in_own_process(suite, match, threads, environment):
    """Peers fix their thread counts when they load, so each count gets a process."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    counts = dict.fromkeys(
        ["OMP_NUM_THREADS", "RAYON_NUM_THREADS", "NDLAYOUT_NUM_THREADS"], str(threads)
    )
    command = [sys.executable, "-m", __package__, suite, "--match", match, "--measure"]
    output = subprocess.check_output(
        command,
        env=os.environ | WARM_ALLOCATOR | counts | environment,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    return dict(map(json.loads, output.splitlines()))


def main():
    parser = argparse.ArgumentParser(description="Times ndlayout beside its peers.")
    usual, apart = ", ".join(SUITES), ", ".join(RUNTIME_SUITES)
    parser.add_argument("suites", nargs="*", help=f"by default all of {usual}; or {apart}")
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--threads", type=int, help="only this count, for the products")
    parser.add_argument("--write", action="store_true", help="update the tables in docs/")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.suites[0], options.match)

    dnnl.library()
    from . import report

    for suite in options.suites or SUITES:
        # A suite with a table of its own runs on one thread, unless it says otherwise.
        module = importlib.import_module(f".{suite}", __package__)
        own_table = getattr(module, "markdown", None)
        threaded = getattr(module, "THREADED", not own_table)
        counts = sorted({1, len(os.sched_getaffinity(0))}) if threaded else [1]
        if options.threads and suite.startswith("products"):
            counts = [options.threads]
        environment = getattr(module, "ENVIRONMENT", {})
        results = {n: in_own_process(suite, options.match, n, environment) for n in counts}
        print(text := (own_table or report.markdown)(results))
        if options.write:
            report.write(suite, text)
        if options.write and not own_table:
            report.chart(suite, results[1])
    return None


if __name__ == "__main__":
    main()
