"""Products on packed weights, beside ggml, each scheme's own package, and decoding then BLAS.

`make bench-products` runs it. A case is named like "ggml Q4_K 4096x4096 8 tokens", so

    python -m benchmarks products --threads 1 --match '^ggml Q4_[0K] .* (1|8) token'

takes seconds. The first word is a key of TABLES; "peaks", "generating" and "first calls" are one
case each. GGML_LIBRARIES names the folder with libggml-cpu.so, and SMOLLM2_GGUF a file of
SmolLM2-135M as Q4_K_M. Up to 8 tokens the weights are not in the cache, except in "schemes".
"""

import contextlib
import json
import math
import os
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import gguf
import numpy as np
import torch

import ndlayout as nl
from tests.support.ggml import GRIDS
from tests.support.process import run_python
from tests.support.weights import rms

from . import product_peers as peers
from . import report
from .timing import BURST_SECONDS, aligned, plain_copies

THREADED = True
TOKENS, SQUARE, SMALL = (1, 8, 256), (4096, 4096), (1024, 4096)
EXPERTS_CHOSEN, NEW_TOKENS = 4, 16
COMMON = "Q4_0 Q5_0 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
RARE = ["Q4_1", "Q5_1", "NVFP4", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0", *GRIDS]
# Llama 3's ffn_down, Qwen3's attn_k and ffn_up, and SmolLM2's ffn_up.
SHAPES = [("Q4_K", (4096, 14336)), ("Q6_K", (1024, 2560)), ("Q4_0", (3072, 1024))]
SHAPES += [("Q5_0", (1536, 576))]
SHUFFLED = "gptq:group=128,version=2 shuffled"
PACKAGES = {
    "onnx:MatMulNBits,group=32": ("ONNX Runtime", peers.onnx_runtime),
    "onnx:MatMulNBits,group=128,sym=1": ("ONNX Runtime", peers.onnx_runtime),
    "compressed-tensors:group=32": ("PyTorch", peers.torch_int4),
    "int8:block=channel": ("PyTorch", peers.torch_int8),
    "bnb:nf4": ("bitsandbytes", peers.bitsandbytes),
    "mlx:bits=4,group=64": ("MLX", peers.mlx),
    "gptq:group=128,version=2": ("GPTQModel", peers.gptqmodel),
    SHUFFLED: ("GPTQModel", peers.gptqmodel),
    "awq:group=128": ("GPTQModel", peers.gptqmodel),
    "compressed-tensors:group=128": ("compressed-tensors", peers.compressed_tensors),
    **dict.fromkeys(["fp8:block=channel", "mxfp4", "nvfp4"], ("torchao", peers.torchao)),
}
BACKWARD = ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "gptq:group=128", "bnb:nf4"]
# Each table's heading, weights and token counts.
TABLES = {
    "ggml": ("Type", [(type, SQUARE) for type in COMMON.split()], TOKENS),
    "rare": ("Rarer type", [(type, SMALL) for type in RARE], TOKENS),
    "shapes": ("Other shape", SHAPES, TOKENS),
    "experts": (f"{EXPERTS_CHOSEN} experts of", [("Q4_K", (16, 768, 2048))], TOKENS),
    "schemes": ("Scheme, in the cache", [(scheme, SMALL) for scheme in PACKAGES], TOKENS),
    "backward": ("`x @ w`", [(scheme, (2048, 4096)) for scheme in BACKWARD], (1, 256)),
}


class Case(NamedTuple):
    table: str
    scheme: str = ""
    shape: tuple[int, ...] = ()
    tokens: int = 0

    @property
    def weight(self):
        return f"{self.scheme} {'x'.join(map(str, self.shape))}"

    @property
    def name(self):
        return (
            f"{self.table} {self.weight} {_some(self.tokens, 'token')}"
            if self.tokens
            else self.table
        )


CASES = [
    Case(table, *weight, tokens)
    for table, (_, weights, counts) in TABLES.items()
    for weight in weights
    for tokens in counts
] + [Case("peaks"), Case("generating"), Case("first calls")]


def _some(count, noun):
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _normal(shape):
    return np.random.default_rng(0).standard_normal(dtype="f4", out=aligned(shape, "f4"))


def _weight(scheme, shape):
    """A GGUF type's is drawn from a few thousand blocks, since searches are slow."""
    rng = np.random.default_rng(0)
    if scheme == SHUFFLED:
        w = _weight(scheme.split()[0], shape)
        groups = rng.permutation(w.tensors["g_idx"])
        return nl.weights.wrap(w.scheme, w.tensors | {"g_idx": groups}, shape)
    if scheme.islower() or ":" in scheme:
        return nl.weights.encode(0.02 * _normal(shape), scheme)
    pool = 4096, math.gcd(shape[-1], 256)
    if scheme in GRIDS:  # any bytes are valid, if their scale is sensible
        byte_shape = gguf.quant_shape_to_byte_shape(pool, gguf.GGMLQuantizationType[scheme])
        blocks = rng.integers(0, 256, byte_shape, "u1")
        values = np.asarray(nl.weights.wrap(f"gguf:{scheme}", {"data": blocks}, pool).decode())
        largest = abs(values).max(1)
        blocks = blocks[(largest > 0.1) & (largest < 1)]
    else:
        blocks = nl.weights.encode(0.02 * _normal(pool), f"gguf:{scheme}").tensors["data"]
    data = rng.choice(blocks, math.prod(shape) // pool[1]).reshape(*shape[:-1], -1)
    return nl.weights.wrap(f"gguf:{scheme}", {"data": data}, shape)


def _in_turn(w, count):
    """A function that gives the next of `count` copies."""
    stacks = {name: peers.copies_of(tensor, count) for name, tensor in w.tensors.items()}
    copies = ({name: stack[n, ...] for name, stack in stacks.items()} for n in range(count))
    return cycle([nl.weights.wrap(w.scheme, tensors, w.shape) for tensors in copies]).__next__


@cache
def _arena():
    return peers.copies_of(np.ones(1 << 20, "u1"), peers.COLD_BYTES >> 20).ravel()


def _cold_copies(nbytes):
    half = nbytes // 128 * 64
    arena = _arena() if 2 * half <= _arena().size else np.ones(2 * half, "u1")
    pairs = arena[: arena.size - arena.size % (2 * half)].reshape(-1, 2, half)
    copies = [plain_copies(2 * half, list(pair)) for pair in pairs]
    turns = cycle(copies)
    return {name: lambda name=name: next(turns)[name]() for name in copies[0]}


def _after_decoding(next_weight, x, transposed):
    dense = aligned(next_weight().shape, "f4")
    right = dense.T if transposed else dense
    arrays = x, right, aligned((len(x), right.shape[1]), "f4")

    def product(matmul, left, right, out):
        next_weight().decode(out=dense)
        return matmul(left, right, out=out)

    return {
        "BLAS:NumPy": partial(product, np.matmul, *arrays),
        "BLAS:PyTorch": partial(product, torch.matmul, *map(torch.from_numpy, arrays)),
    }


def _contenders(case):
    """The calls, the right result, and the bytes of weights that one call reads."""
    w, backward = _weight(case.scheme, case.shape), case.table == "backward"
    dense, experts, nbytes = np.asarray(w.decode()), None, w.nbytes
    x = _normal((case.tokens, w.shape[0 if backward else -1]))
    expected = x @ (dense if backward else dense.reshape(-1, w.shape[-1]).T)
    if case.table == "experts":
        ranks = _normal((case.tokens, len(w))).argsort()
        x, experts = x[:, None], ranks[:, :EXPERTS_CHOSEN].astype("i4")
        expected = np.take_along_axis(expected.reshape(-1, *w.shape[:2]), experts[..., None], 1)
        nbytes = nbytes // len(w) * len(np.unique(experts))
    is_cold = case.tokens <= 8 and case.table != "schemes"
    count = math.ceil(peers.COLD_BYTES / nbytes) if is_cold else 1
    next_weight, out = _in_turn(w, count), aligned(expected.shape, "f4")

    if backward:
        calls = {"default": lambda: next_weight().matmul(x, out=out)}
    else:
        calls = {
            "int8": lambda: next_weight().linear(x, experts=experts, activations="int8", out=out),
            "default": lambda: next_weight().linear(x, experts=experts, out=out),
        }
    if case.table == "schemes":
        calls |= PACKAGES[case.scheme][1](w, x)
    elif not backward:
        calls |= peers.ggml_products(w, x, experts, count)
    if experts is None:
        calls |= _after_decoding(next_weight, x, not backward)
    return calls, expected, nbytes


def _check(name, result, expected, tolerance):
    result = result.float() if isinstance(result, torch.Tensor) else result
    error = rms(np.asarray(result) - expected) / rms(expected)
    assert error <= tolerance, f"{name} is off by {error:.2g} of the result's norm"


def _wait_for_idle_threads():
    """Those of OpenMP, OpenBLAS and ONNX Runtime spin after a call, for up to 100 ms or so."""
    for _ in range(50 if peers.THREADS > 1 else 0):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.002:
            return


def _medians(calls):
    """Seconds for each call, by the name of each contender's fastest variant.

    They take turns for 3 to 7 rounds. A variant that is far behind drops out, and so does a call
    that has had a second. A short call's burst outvotes its first, which wakes the threads.
    """
    samples, running, deadline = defaultdict(list), dict(calls), time.perf_counter() + 0.7
    for number in range(7):
        if number >= 3 and time.perf_counter() > deadline:
            break
        for name, call in running.items():
            _wait_for_idle_threads()
            burst = []
            while sum(burst) < BURST_SECONDS:
                start = time.perf_counter()
                call()
                burst.append(time.perf_counter() - start)
            samples[name].append(median(burst))
        times = {name: median(seconds) for name, seconds in samples.items()}
        fastest = {_contender(name): name for name in sorted(times, key=times.get, reverse=True)}
        running = {
            name: call
            for name, call in running.items()
            if times[name] < 1.5 * times[fastest[_contender(name)]]
            and (name in ("int8", "default") or sum(samples[name]) < 1)
        }
    return {name: times[name] for name in fastest.values()}


def _contender(name):
    return name.partition(":")[0]


def _product(case):
    calls, expected, nbytes = _contenders(case)
    for name, call in calls.items():
        tolerance = 2**-12 if _contender(name) in ("default", "BLAS") else 0.02
        _check(f"{case.name}: {name}", call(), expected, tolerance)
    if case.tokens == 1 and case.table != "schemes":
        calls |= _cold_copies(nbytes)
    times = _medians(calls)
    products = expected.size * case.shape[0 if case.table == "backward" else -1]
    peaks = peers.peaks()
    return {_contender(name): seconds for name, seconds in times.items()} | {
        "at peak": {
            unit: (nbytes if unit == "memory" else products) / peaks[unit] for unit in peaks
        },
    }


def _generating():
    """Tokens for each second, after a prompt of one token."""
    import transformers

    if not (path := Path(os.environ.get("SMOLLM2_GGUF", ""))).is_file():
        raise peers.Missing(
            "generating: set SMOLLM2_GGUF to a file of HuggingFaceTB/SmolLM2-135M-Instruct as "
            "Q4_K_M, such as llama-quantize makes"
        )
    packed = partial(nl.torch.from_pretrained, path.parent, gguf_file=path.name)
    dense = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    models = {"int8": packed(activations="int8"), "default": packed(), "dense:float32": dense}
    text = torch.tensor([[504, 3575, 282, 4649, 314]])
    for name, tolerance in ("int8", 0.2), ("default", 0.01):
        _check(name, models[name](text).logits, dense(text).logits.numpy(), tolerance)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    calls = {
        name: partial(model.generate, text[:, :1], **options) for name, model in models.items()
    }
    for call in calls.values():
        call()
    return {_contender(name): NEW_TOKENS / seconds for name, seconds in _medians(calls).items()}


_FIRST_CALLS = """
    import json, time

    extra = {}
    for label, type, block_bytes, tokens in [
        ("The process's first", "Q4_0", 144, 1),
        ("A new scheme", "Q6_K", 210, 1),
        *((f"Then {tokens} tokens", "Q6_K", 210, tokens) for tokens in (8, 7, 256, 200)),
    ]:
        data = np.ones((256, 4 * block_bytes), "u1")
        w = nl.weights.wrap(f"gguf:{type}", {"data": data}, (256, 1024))
        x, times = np.ones((tokens, 1024), "f4"), []
        for _ in range(3):
            start = time.perf_counter()
            w.linear(x, activations=ACTIVATIONS)
            times.append(time.perf_counter() - start)
        extra[label] = times[0] - times[-1]
    print(json.dumps(extra))
"""


def _first_calls():
    """Seconds more than a repeat takes, in a process that fills a kernel cache and in the next."""
    columns = {}
    for name, activations in ("int8", "int8"), ("default", None):
        code = _FIRST_CALLS.replace("ACTIVATIONS", repr(activations))
        with tempfile.TemporaryDirectory() as folder:
            for state in "cold", "warm":
                output = run_python(code, NDLAYOUT_CACHE_DIR=folder)
                columns[f"{name}, {state} cache"] = json.loads(output)
    return columns


@cache
def _say_once(message):
    print(f"Skipped {message}", file=sys.stderr)


@torch.no_grad()
def measure(case):
    others = {"peaks": peers.peaks, "generating": _generating, "first calls": _first_calls}
    # Standard output carries the results, and some peers print.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        try:
            return _product(case) if case.tokens else others[case.table]()
        except peers.Missing as missing:
            return _say_once(str(missing))


def _figures(case, times):
    """By column. Our int8 meets the fastest peer, and the default ggml or the package's own."""
    ours, default = times.get("int8", times["default"]), times["default"]
    others = [times[name] for name in ("ggml", "peer", "rounding peer", "BLAS") if name in times]
    figures = {f"lead, {case.tokens}": min(others) / ours}
    if "int8" in times:
        figures[f"default, {case.tokens}"] = others[0] / default
    if "int8" in times and "BLAS" in times and case.tokens == TOKENS[-1]:
        figures["over BLAS"] = times["BLAS"] / default
    return figures | ({"limit": ours / times["copy"]} if "copy" in times else {})


def _product_rows(table, results):
    """A cell has a figure for each number of threads. `report.write` picks the means in bold."""
    cells = defaultdict(lambda: defaultdict(list))
    for measured in results.values():
        for case in CASES:
            if case.table == table and (times := measured.get(case.name)):
                peer = f", {PACKAGES[case.scheme][0]}" if table == "schemes" else ""
                for column, figure in _figures(case, times).items():
                    cells[f"`{case.weight}`{peer}"][column].append(figure)
    if not cells:
        return []
    order = [
        "limit",
        *(f"{kind}, {n}" for kind in ("lead", "default") for n in TOKENS),
        "over BLAS",
    ]
    columns = [column for column in order if all(column in row for row in cells.values())]
    mark = "**" if table == "ggml" else ""
    cells[f"{mark}Geometric mean{mark}"] = {
        column: list(map(geometric_mean, zip(*[row[column] for row in cells.values()])))
        for column in columns
    }
    return [[TABLES[table][0], *columns]] + [
        [label, *(", ".join(f"{figure:.2f}" for figure in row[column]) for column in columns)]
        for label, row in cells.items()
    ]


def _peak_rows(results):
    """Each peak, and the mean share of it that the main table's cases reach."""
    rows = [["Peak", "G a second", "Reached by", "%"]]
    for unit, label, name, tokens in [
        ("memory", "Bytes read", "int8", TOKENS[0]),
        ("int8", "Multiply-adds of bytes", "int8", TOKENS[-1]),
        ("float32", "Multiply-adds of float32", "default", TOKENS[-1]),
    ]:
        rates, shares = [], []
        for measured in (measured for measured in results.values() if "peaks" in measured):
            cases = (case for case in CASES if (case.table, case.tokens) == ("ggml", tokens))
            found = [measured[case.name] for case in cases if measured.get(case.name)]
            rates.append(f"{measured['peaks'][unit] / 1e9:.0f}")
            reached = [100 * times["at peak"][unit] / times[name] for times in found]
            shares += [f"{geometric_mean(reached):.0f}"] if reached else []
        if rates:
            rows.append(
                [label, ", ".join(rates), f"{name}, {_some(tokens, 'token')}", ", ".join(shares)]
            )
    return rows


def markdown(results):
    tables, peaks = [_product_rows(table, results) for table in TABLES], _peak_rows(results)
    speeds = [
        ["SmolLM2-135M", "int8: tokens/s", "default", "dense float32", "int8: lead", "default's"]
    ]
    for threads, measured in results.items():
        label = _some(threads, "thread")
        if speed := measured.get("generating"):
            rates = [speed[name] for name in ("int8", "default", "dense")]
            leads = [f"{rate / speed['dense']:.2f}" for rate in rates[:2]]
            speeds.append([label, *(f"{rate:.1f}" for rate in rates), *leads])
    first = next(iter(results.values())).get("first calls", {})
    firsts = [["First call: ms more", *first]] + [
        [label, *(f"{column[label] * 1e3:.2f}" for column in first.values())]
        for label in next(iter(first.values()), ())
    ]
    rows = []
    for heading, *body in (rows for rows in (*tables, peaks, speeds, firsts) if len(rows) > 1):
        rows += [heading, ["---", *["--:"] * (len(heading) - 1)], *body, []]
    names = {"NumPy", "PyTorch"} | {
        PACKAGES[case.scheme][0]
        for case in CASES
        if case.table == "schemes" and any(case.name in measured for measured in results.values())
    }
    text = report.table(rows[:-1], names).replace("\n|  |\n", "\n\n")  # between the tables
    with contextlib.suppress(peers.Missing):
        text = f"{text[:-1]}, ggml {peers.ggml().ggml_version().decode()}."
    return text
