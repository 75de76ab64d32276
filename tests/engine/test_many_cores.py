"""Large work is cut finely enough for 64 threads. Only the plans are read."""

import re

import numpy as np
import pytest

import ndlayout as nl
from ndlayout.weights._codec import blank
from ndlayout.weights._schemes import parse

IMAGES, MATRIX = (32, 64, 112, 112), (8192, 4096)


def empty(shape, layout="C", dtype="f4"):
    return nl.empty(shape, dtype=dtype, layout=layout)


def weight(scheme):
    return nl.weights.wrap(scheme, blank(parse(scheme)[1], MATRIX, np.dtype("f2")), MATRIX)


WORK = {
    "to blocks": lambda: empty(IMAGES).to("nChw16c"),
    "from blocks": lambda: empty((1, 3, 2160, 3840), "nChw16c").to("nhwc"),
    "a tall transpose": lambda: empty((1 << 23, 4)).T.to("C"),
    "a sum of everything": lambda: empty(MATRIX).sum(),
    "a sum of rows": lambda: empty(MATRIX).sum(0),
    "a mean for each channel": lambda: empty(IMAGES).mean((0, 2, 3)),
    "argmax of few rows": lambda: empty((4, 1 << 23)).argmax(1),
    "softmax": lambda: nl.softmax(empty(MATRIX), 1),
    "a gather": lambda: empty(MATRIX)[np.arange(4096)],
    "a frame": lambda: nl.image.to_tensor(empty((2160, 3840, 3), dtype="u1")),
    "a resized frame": lambda: nl.image.to_tensor(
        empty((2160, 3840, 3), dtype="u1"), size=(1080, 1920)
    ),
    "decoding Q4_K": lambda: weight("gguf:Q4_K").decode(),
    "decoding NVFP4": lambda: weight("nvfp4").decode(),
    "encoding Q4_K": lambda: nl.weights.encode(np.zeros((2048, 4096), "f2"), "gguf:Q4_K"),
    "encoding Q8_0": lambda: nl.weights.encode(np.zeros((2048, 4096), "f2"), "gguf:Q8_0"),
}


@pytest.mark.parametrize("name", WORK)
def test_it_can_use_them(jit, name):
    nl.set_num_threads(64)
    counts = re.findall(r"threads: (\d+)", str(nl.explain(WORK[name])))
    assert max(map(int, counts)) >= 60
