"""A model's inputs from PIL images that all differ in size, each timed when it is first seen."""

import gc
import time
from importlib.resources import files
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import PIL.Image

from ndlayout.image import Preprocessor
from tests.support import torchvision

from . import report

PICTURES, WARM_UPS = 60, 4
OURS = "pillow", "torchvision"


class Case(NamedTuple):
    name: str
    family: str
    config: dict


CASES = [
    Case("Qwen2-VL", "Qwen2VL", {}),
    Case("SigLIP 2", "Siglip2", {}),
    Case("Pixtral", "Pixtral", {}),
    Case("LLaVA-NeXT", "LlavaNext", {"size": 336, "crop_size": 336}),
    Case("DETR", "Detr", {}),
    Case("CLIP", "CLIP", {}),
]


def pictures():
    """With sides from 300 to 2,000 pixels, and at most twice as long as wide."""
    photograph = PIL.Image.open(files("skimage") / "data" / "rocket.jpg")
    rng = np.random.default_rng(0)
    for _ in range(WARM_UPS + PICTURES):
        side, aspect = np.exp(rng.uniform(np.log(430), np.log(1400))), 2 ** rng.uniform(-0.5, 0.5)
        yield photograph.resize((round(side * aspect), round(side / aspect)))


def measure(case):
    torchvision.enable()
    import hf_processors_rs
    import transformers

    processor = getattr(transformers, f"{case.family}ImageProcessor")(**case.config)
    config = processor.to_dict()
    steps = {name: Preprocessor.from_config(config, backend=name) for name in OURS}
    calls = {
        name: lambda image, step=step: step.inputs(image, return_tensors="pt")
        for name, step in steps.items()
    }
    calls["transformers"] = lambda image: processor(image, return_tensors="pt")
    if case.family in ("Qwen2VL", "CLIP"):  # it has no others of these
        rust = hf_processors_rs.AutoImageProcessor.from_dict(config)
        calls["hf-processors-rs"] = lambda image: rust(image, return_tensors="pt")
    gc.freeze()  # one full collection of transformers' modules takes as long as 40 pictures
    totals, order = dict.fromkeys(calls, 0.0), list(calls)
    for number, image in enumerate(pictures()):
        results, order = {}, [*order[1:], order[0]]
        for name in order:
            start = time.perf_counter()
            results[name] = calls[name](image)
            totals[name] += (time.perf_counter() - start) / PICTURES * (number >= WARM_UPS)
        made, wanted = (results[name]["pixel_values"] for name in ("torchvision", "transformers"))
        assert (made - wanted).abs().max() < 1e-5, (case.name, image.size)
    return totals


def markdown(results):
    heading = ["Model"]
    for name in OURS:
        heading += [f"`{name}`: µs", "lead over transformers", "over `hf-processors-rs`"]
    rows, leads = [heading, ["---"] + ["--:"] * 6], {name: [] for name in OURS}
    for case, times in results[1].items():
        rows.append([case])
        for name in OURS:
            leads[name].append(times["transformers"] / times[name])
            rust = f"{times['hf-processors-rs'] / times[name]:.2f}" if len(times) > 3 else ""
            rows[-1] += [f"{times[name] * 1e6:.0f}", f"{leads[name][-1]:.2f}", rust]
    means = [cell for name in OURS for cell in ("", f"{geometric_mean(leads[name]):.2f}", "")]
    return report.table([*rows, ["Geometric mean", *means]], ["transformers", "hf-processors-rs"])
