"""The KL divergence of our GGUF files beside llama-quantize's, and the time to write them.

    python -m benchmarks.budgets MODEL-f16.gguf [--times]

It needs the environment of `make test-runtimes`. LLAMA_PROGRAMS names another build's folder.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.divergence import Reference

MIXTURES = ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K"]
OTHER_PRESETS = ["IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_L", "IQ4_NL", "Q5_K_S"]
BUDGETS = ["IQ3_S", "IQ4_XS", "Q4_K_S", "Q4_K_M"]  # the presets whose sizes are given


def convert(reference, path, *options):
    command = sys.executable, "-m", "ndlayout", "convert", reference.model, path, *options
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return path


def row(*cells):
    print(f"| {' | '.join(f'{c:.3g}' if isinstance(c, float) else str(c) for c in cells)} |")


def divergences(reference, path):
    def theirs(preset, weighted=True):
        return reference.quantize(path, preset, weighted).stat().st_size, reference.divergence(path)

    def ours(*options):
        return reference.divergence(convert(reference, path, *options))

    weighted = "--imatrix", reference.imatrix
    presets = {preset: theirs(preset) for preset in MIXTURES + OTHER_PRESETS}
    row("MB", "Best preset no larger", "Its divergence", "`--size`", "Ratio")
    for size, _ in map(presets.get, BUDGETS):
        least, best = min((found, name) for name, (own, found) in presets.items() if own <= size)
        row(
            f"{size / 1e6:.1f}",
            best,
            least,
            found := ours("--size", size, *weighted),
            found / least,
        )
    row("Mixture", "Plain: ours", "ratio", "With importance: ours", "ratio")
    for name in MIXTURES:
        plain, guided = (ours("--encode", f"gguf:{name}", *more) for more in ((), weighted))
        row(name, plain, plain / theirs(name, False)[1], guided, guided / presets[name][1])


def times(reference, path):
    """The least of three runs of each command, so kernels are cached."""
    weighted = "--imatrix", reference.imatrix
    size = reference.quantize(path, "Q4_K_M", True).stat().st_size
    calls = {
        "llama-quantize Q4_K_M": lambda: reference.quantize(path, "Q4_K_M", True),
        "--encode gguf:Q4_K_M": lambda: convert(reference, path, "--encode=gguf:Q4_K_M", *weighted),
        "--size": lambda: convert(reference, path, "--size", size, *weighted),
    }
    seconds = {name: [] for name in calls}
    for name, call in [*calls.items()] * 3:
        start = time.perf_counter()
        call()
        seconds[name].append(time.perf_counter() - start)
    for name, taken in seconds.items():
        row(name, min(taken), min(taken) / min(seconds["llama-quantize Q4_K_M"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--times", action="store_true", help="measure only the times")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        reference = Reference(options.model, Path(folder), chunks=1 if options.times else 8)
        (times if options.times else divergences)(reference, Path(folder, "quantised.gguf"))
