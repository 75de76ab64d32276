"""python -m benchmarks.files [--gib 4] [--rounds 3] [--match TEXT] [--folder DIR] [--write]

Times `ndlayout convert` on a file of several GiB beside `cp`, and watches its memory. Each is a
process of its own, start-up included. The folder needs room for two such files.

Also times saving and loading many small tensors beside the safetensors library (--match small),
and converts a sharded Llama with its config (--match model). The probe's process is not counted.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

import ndlayout as nl

from . import report

MIB = 1 << 20
WIDTH = 32768


class Case(NamedTuple):
    name: str
    options: str
    shape: tuple[int, ...]  # -1 takes up the file's size
    dtype: str = "<f4"
    source: str = "in.npy"  # in a .safetensors file, the first axis counts tensors


CHECKPOINT = {"shape": (-1, 4096, 4096), "source": "in.safetensors"}
CASES = [
    Case("checkpoint, unchanged", "", **CHECKPOINT),
    Case("checkpoint to bfloat16", "--dtype bf16", **CHECKPOINT),
    Case("checkpoint to `AB16b16a`", "--to AB16b16a", **CHECKPOINT),
    Case("checkpoint to `gguf:Q8_0`", "--encode gguf:Q8_0", **CHECKPOINT),
    Case("one matrix to `gptq`", "--encode gptq", (1, -1, WIDTH), source="in.safetensors"),
    Case("one image to `nhwc`", "--to nhwc", (1, 64, -1, 4096)),
    Case("one image to `nChw16c`", "--to nChw16c", (1, 64, -1, 4096)),
    Case("one big-endian matrix", "", (-1, WIDTH), ">f4"),
    Case("one matrix, transposed", "--to F", (-1, WIDTH)),
    Case("one int8 matrix, transposed", "--to F", (-1, 2 * WIDTH), "i1"),
]
MODEL_STEPS = "--encode compressed-tensors", "--encode gptq", "--decode --dtype f16"


def make_input(path, case, nbytes):
    items = nbytes // np.dtype(case.dtype).itemsize
    shape = [items // -int(np.prod(case.shape)) if n < 0 else n for n in case.shape]
    with open(path, "wb") as file:
        if path.suffix == ".npy":
            header = {"descr": case.dtype, "fortran_order": False, "shape": tuple(shape)}
            np.lib.format.write_array_header_1_0(file, header)
        else:
            each, entry = nbytes // shape[0], {"dtype": "F32", "shape": shape[1:]}
            ranges = ([n * each, (n + 1) * each] for n in range(shape[0]))
            text = json.dumps({f"w{r[0]}": entry | {"data_offsets": r} for r in ranges}).encode()
            text += b" " * (-len(text) % 8)
            file.write(len(text).to_bytes(8, "little") + text)
        chunk = np.random.default_rng(0).standard_normal(4 * MIB, np.float32)
        for _ in range(nbytes // chunk.nbytes):
            file.write(chunk.data)
    subprocess.run(["sync", path], check=True)


def watched(command, status=0, folder=None):
    """Seconds, and the most heap and resident memory seen, in MB."""
    start, peaks = time.perf_counter(), {"RssAnon": 0, "VmHWM": 0}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder) as process:
        while process.poll() is None:
            fields = Path(f"/proc/{process.pid}/status").read_text()
            for field, kib in re.findall(r"(RssAnon|VmHWM):\s*(\d+)", fields):
                peaks[field] = max(peaks[field], int(kib) * 1024 / 1e6)
            time.sleep(0.01)
    seconds = time.perf_counter() - start
    assert process.returncode == status, command
    return seconds, *peaks.values()


def measure(case, folder, nbytes, rounds):
    """The two take turns. The median drops a first round that had to compile."""
    source = folder / case.source
    output = source.with_stem("out")
    make_input(source, case, nbytes)
    ours = [sys.executable, "-m", "ndlayout", "convert", source, output, *case.options.split()]
    copy = ["cp", "--reflink=never", source, output]

    def writing(command):
        figures = watched(command)
        output.unlink()
        return figures

    runs = [(writing(copy)[0], *writing(ours)) for _ in range(rounds)]
    source.unlink()
    theirs, seconds, heap, resident = zip(*runs)
    return statistics.median(theirs), statistics.median(seconds), max(heap), max(resident)


def markdown(results, gib):
    rows = [
        [f"{gib:g} GiB", "`cp`: s", "`convert`: s", "Speed over `cp`'s", "Heap: MB", "RSS: MB"],
        ["---", *["--:"] * 5],
    ]
    for name, (copy, seconds, heap, resident) in results.items():
        times = f"{copy:.1f}", f"{seconds:.1f}", f"{copy / seconds:.2f}"
        rows.append([name, *times, f"{heap:.0f}", f"{resident:.0f}"])
    return report.table(rows, ["NumPy"])


def make_model(folder, nbytes):
    """A Llama of about that size, in shards of 1 GB."""
    width, inner, vocabulary = 2048, 8192, 32000
    pool = np.random.default_rng(0).standard_normal(width * vocabulary, np.float32).astype("f2")
    shapes = {f"self_attn.{part}_proj": (width, width) for part in "qkvo"}
    shapes |= {f"mlp.{part}_proj": (inner, width) for part in ("gate", "up")}
    shapes |= {"mlp.down_proj": (width, inner)}
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))
    blocks = max(round(nbytes / (2 * sum(map(math.prod, shapes.values())))), 1)
    shapes = {f"model.layers.{n}.{name}": s for n in range(blocks) for name, s in shapes.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, width))
    shapes |= {"model.norm": (width,)}
    tensors = {f"{name}.weight": pool[: math.prod(s)].reshape(s) for name, s in shapes.items()}
    folder.mkdir()
    nl.save(folder / "model.safetensors.index.json", tensors, shard_size=10**9)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float16"}
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks}
    (folder / "config.json").write_text(json.dumps(config))


def whole_model(folder, nbytes, gib):
    """Each step converts what the one before it wrote."""
    rows = [[f"A model of {gib:g} GiB", "Heap: MB", "RSS: MB"], ["---", "--:", "--:"]]
    make_model(source := folder / "float", nbytes)
    for step, options in enumerate(MODEL_STEPS):
        output = folder / f"step{step}"
        command = [sys.executable, "-m", "ndlayout", "convert", source, output, *options.split()]
        _, heap, resident = watched(command)
        rows.append([f"`{options}`", f"{heap:.0f}", f"{resident:.0f}"])
        shutil.rmtree(source)
        source = output
    shutil.rmtree(source)
    return report.table(rows, ["NumPy"])


def small_tensors(folder, rounds, count=100_000):
    """The two take turns, and each keeps its best time. Both load the library's file."""
    rng, ours, theirs = np.random.default_rng(0), folder / "a.safetensors", folder / "b.safetensors"
    arrays = {f"layer.{n}.weight": rng.random((4, 1 + n % 8), np.float32) for n in range(count)}
    calls = {
        "save": (
            partial(safetensors.numpy.save_file, arrays, theirs),
            partial(nl.save, ours, arrays),
        ),
        "load": (partial(safetensors.numpy.load_file, theirs), partial(nl.load, theirs)),
    }
    rows = [
        [f"{count:,} small tensors", "safetensors: s", "ndlayout: s", "Ratio"],
        ["---", *["--:"] * 3],
    ]
    for name, pair in calls.items():
        peer, own = map(min, zip(*([timed(call) for call in pair] for _ in range(rounds))))
        rows.append([name, f"{peer:.2f}", f"{own:.2f}", f"{own / peer:.2f}"])
    return report.table(rows, ["safetensors"])


def timed(call):
    """With the garbage collector on, as users have it. `timeit` would turn it off."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description="Times ndlayout convert beside cp.")
    parser.add_argument("--gib", type=float, default=4, help="the size; a multiple of 1/16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--folder", help="where the files go; by default the temporary folder")
    parser.add_argument("--write", action="store_true", help="update the tables in docs/")
    options = parser.parse_args()
    nbytes = round(options.gib * 16) * 64 * MIB
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        results = {
            case.name: measure(case, Path(folder), nbytes, options.rounds)
            for case in CASES
            if re.search(options.match, case.name)
        }
        tables = {"files": markdown(results, options.gib)} if results else {}
        if re.search(options.match, "whole model"):
            tables["whole_model"] = whole_model(Path(folder), nbytes, options.gib)
        if re.search(options.match, "small tensors"):
            tables["small_tensors"] = small_tensors(Path(folder), options.rounds)
    for name, text in tables.items():
        print(text)
        if options.write:
            report.write(name, text)


if __name__ == "__main__":
    main()
