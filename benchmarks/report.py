"""A suite's results as a table and a chart. `results` is {threads: {case: {name: seconds}}}."""

import re
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from ndlayout._llvm import host
from tests.support import dnnl

DOCS = Path(__file__).parents[1] / "docs"
PACKAGES = {
    "NumPy": "numpy",
    "PyTorch": "torch",
    "ncnn": "ncnn",
    "jax.jit": "jax",
    "OpenCV": "opencv-python-headless",
    "kornia-rs": "kornia-rs",
    "Pillow": "pillow",
    "ONNX Runtime": "onnxruntime",
    "safetensors": "safetensors",
    **{name: name for name in ("compressed-tensors", "bitsandbytes", "torchao")},
    "MLX": "mlx",
    "GPTQModel": "gptqmodel",
    "TVM FFI": "apache-tvm-ffi",
    **{name: name for name in ("transformers", "hf-processors-rs")},
}
# The suites that share the table of means in performance.md, and the name of each one's row.
TITLES = {
    "conversions": "Conversions, AVX-512",
    "avx2": "Conversions, AVX2",
    "layers": "One layer at batch 1",
    "computing": "Computing, AVX-512",
    "computing_avx2": "Computing, AVX2",
    "norms": "Softmax and norms, AVX-512",
    "norms_avx2": "Softmax and norms, AVX2",
    "images": "Frames to tensors",
    "antialiasing": "Antialiased resizing, AVX-512",
    "antialiasing_avx2": "Antialiased resizing, AVX2",
    "crops": "Batches of crops",
    "quantization": "Quantising",
}


def fastest_peer(times):
    return min((name for name in times if name not in ("ndlayout", "copy")), key=times.get)


def limit(times):
    return times["ndlayout"] / times["copy"]


def lead(times):
    return times[fastest_peer(times)] / times["ndlayout"]


def markdown(results):
    heading, means = ["Case"], ["**Geometric mean**"]
    for threads, cases in results.items():
        heading += [f"{threads} thread{'s' * (threads > 1)}: µs", "limit", "lead", "over"]
        ratios = (geometric_mean(map(ratio, cases.values())) for ratio in (limit, lead))
        means += ["", *(f"**{ratio:.2f}**" for ratio in ratios), ""]
    rows = [heading, ["---"] + ["--:", "--:", "--:", "---"] * len(results)]
    for case in results[1]:
        rows.append([case])
        for times in (cases[case] for cases in results.values()):
            rows[-1] += [f"{times['ndlayout'] * 1e6:.0f}", f"{limit(times):.2f}"]
            rows[-1] += [f"{lead(times):.2f}", fastest_peer(times)]

    return table([*rows, means], {name for times in results[1].values() for name in times})


def table(rows, names):
    peers = [f"{name} {version(package)}" for name, package in PACKAGES.items() if name in names]
    if "oneDNN" in names:
        peers.append(f"oneDNN {dnnl.version()}")
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    versions = f" Peers: {', '.join(peers)}." if peers else ""
    return f"{text}\n\nHardware: {_hardware()}.{versions}"


def _hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    target = host.target()
    vectors = f"{8 * target.vector_bytes}-bit vectors"
    return f"{model[1] if model else target.triple} ({target.cpu}, {vectors})"


def write(suite, text):
    """Puts the means, which are in bold, in performance.md, and the rest in measurements.md."""
    lines = text.splitlines()
    means = [line for line in lines if line.startswith("| **")]
    _fill("measurements.md", suite, [line for line in lines if line not in means])
    if not means:
        return
    cpu = re.search(r"(?m)^Hardware: .*\((\S+), \d+-bit vectors\)", text)[1]
    if suite in TITLES:
        threads = re.findall(r"(\d+) threads?:", lines[0])
        figures = re.findall(r"\*\*([\d.]+)\*\*", means[0])
        cells = [", ".join(cell) for cell in (threads, figures[::2], figures[1::2])]
        start = f"| [{TITLES[suite]}]"
        pattern = rf"(?m)^({re.escape(start)}\S+) .*"
        _replace("performance.md", pattern, lambda row: " | ".join([row[1], *cells, cpu]) + " |")
    else:
        rows = [line.replace("**", "").strip("|").split("|") for line in [*lines[:2], *means]]
        columns = [column for column in zip(*rows) if column[-1].strip()]
        columns.append([" CPU ", " --- ", *[f" {cpu} "] * len(means)])
        _fill("performance.md", suite, [f"|{'|'.join(row)}|" for row in zip(*columns)])


def _fill(page, suite, lines):
    marker = f"<!-- {suite} -->"
    # Without the blank lines, MkDocs takes a marker for a row of the table.
    section = "\n".join([marker, "", *lines, "", marker])
    _replace(page, f"(?s){marker}.*{marker}", lambda _: section)


def _replace(page, pattern, replacement):
    text, count = re.subn(pattern, replacement, (DOCS / page).read_text(encoding="utf-8"))
    if count != 1:
        raise LookupError(f"docs/{page} has {count} places that match {pattern}, and needs one")
    (DOCS / page).write_text(text, encoding="utf-8")


def chart(suite, cases):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure, axes = plt.subplots(figsize=(9, 0.21 * len(cases) + 0.9), layout="constrained")
    ours = [limit(times) for times in cases.values()]
    theirs = [limit(times) * lead(times) for times in cases.values()]
    axes.hlines(list(cases), ours, theirs, color="0.8", zorder=1)
    axes.scatter(theirs, list(cases), color="0.45", s=16, label="fastest peer")
    axes.scatter(ours, list(cases), color="tab:blue", s=22, label="ndlayout")
    axes.axvline(1, color="0.2", linewidth=0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="time over a plain copy's, one thread (less is better)", ylim=(len(cases), -1))
    axes.legend(loc="lower right")
    figure.savefig(DOCS / f"{suite}.svg", metadata={"Date": None, "Creator": None})
