"""Antialiased resizes to normalised planes, beside PyTorch's uint8 path and Pillow."""

from typing import NamedTuple

import numpy as np
import PIL.Image
import torch

import ndlayout as nl

from .images import HD, MEAN, STD
from .timing import plain_copies


class Case(NamedTuple):
    frame: tuple
    size: int
    resample: str

    @property
    def name(self):
        return f"{self.frame[0]}x{self.frame[1]} to {self.size}x{self.size}, {self.resample}"


SIZES = [
    ((375, 500), 224),
    ((480, 640), 224),
    ((1280, 720), 384),
    ((1200, 1600), 224),
    (HD, 224),
    (HD, 640),
]
CASES = [
    Case(*sizes, resample)
    for sizes in (*SIZES, ((3024, 4032), 224))
    for resample in ("bilinear", "bicubic")
]


def contenders(case):
    """Each contender's call, once its result has been checked."""
    frame, size = (
        np.random.default_rng(0).integers(0, 256, (*case.frame, 3), "u1"),
        (case.size,) * 2,
    )
    image, tensor = PIL.Image.fromarray(frame), torch.from_numpy(frame)[None].permute(0, 3, 1, 2)
    out, theirs = nl.zeros((1, 3, *size), dtype="f4"), torch.zeros(1, 3, *size)
    mean, std = (torch.tensor(own).view(3, 1, 1) * 255 for own in (MEAN, STD))
    options = {"size": size, "resample": case.resample, "antialias": True, "mean": MEAN, "std": STD}

    def normalised(pixels):
        return theirs.copy_(pixels).sub_(mean).div_(std)

    def pillow():
        pixels = np.array(image.resize(size, getattr(PIL.Image, case.resample.upper())))
        return normalised(torch.from_numpy(pixels).permute(2, 0, 1))

    calls = {
        "ndlayout": lambda: nl.image.to_tensor(frame, out=out, **options),
        "PyTorch": lambda: normalised(
            torch.nn.functional.interpolate(tensor, size, mode=case.resample, antialias=True)
        ),
        "Pillow": pillow,
    }
    expected = pillow().numpy().copy()
    ours, pytorch = (
        np.abs(np.asarray(calls[name]()) - expected) * min(STD) * 255
        for name in ("ndlayout", "PyTorch")
    )
    # PyTorch has shorter weights, and always resizes the width first.
    assert ours.max() < 1e-3 and pytorch.mean() < 0.5, case.name
    return calls | plain_copies(frame.nbytes + out.nbytes)
