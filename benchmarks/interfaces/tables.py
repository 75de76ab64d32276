"""The worst ratios, the means, and the times of what has no peer."""

from statistics import geometric_mean

from .. import report
from .case import SIZES

WORST = 10
PEERS = "NumPy", "PyTorch", "OpenCV", "Pillow", "ncnn", "safetensors", "TVM FFI"
INTERFACES = {"ndlayout ": "Commands", "exported C": "Exported C", "": "Python"}  # by prefix


def _interface(name):
    return next(title for prefix, title in INTERFACES.items() if name.startswith(prefix))


def _microseconds(seconds):
    return f"{float(f'{seconds * 1e6:.2g}'):,.10g}"


def _worst(times, size):
    ratios = _ratios(times, size)
    for name in sorted(ratios, key=ratios.get, reverse=True)[:WORST]:
        yield [size, f"`{name}`", *map(_microseconds, times[name][size]), f"{ratios[name]:.1f}"]


def _means(times, size):
    for title in reversed(INTERFACES.values()):
        if ratios := [r for name, r in _ratios(times, size).items() if _interface(name) == title]:
            within = sum(ratio <= 2 for ratio in ratios)
            text = f"{title}: geometric mean of {len(ratios)}, of which {within} are within twice"
            yield [f"**{size}**", f"**{text}**", "", "", f"**{geometric_mean(ratios):.2f}**"]


def _ratios(times, size):
    pairs = {name: sizes[size] for name, sizes in times.items()}
    return {name: ours / theirs for name, (ours, theirs) in pairs.items() if theirs}


def markdown(times, forgotten):
    rows = [["Input", "Name", "µs", "The peer's µs", "Ratio"], ["---", "---", *["--:"] * 3]]
    rows += [row for part in (_worst, _means) for size in SIZES for row in part(times, size)]
    alone = [
        f"| `{name}` | {' | '.join(_microseconds(ours) for ours, _ in sizes.values())} |"
        for name, sizes in times.items()
        if not sizes["small"][1]
    ]
    table, hardware = report.table(rows, PEERS).split("\n\n")
    parts = [table]
    if alone:
        heading = ["| With no peer | Small: µs | Large: µs |", "| --- | --: | --: |"]
        parts.append("\n".join(heading + alone))
    if forgotten:
        parts.append(f"These have neither a case nor a reason: `{'`, `'.join(forgotten)}`.")
    return "\n\n".join([*parts, hardware])
