"""How much longer a call takes on a shape that it has never seen than when it is repeated.

Shapes are random. The first half of each case's calls meet its commonest classes and compile their
kernels. The figures are from the second half, without the calls that still load a kernel.
"""

import random
import statistics
import time

import numpy as np

import ndlayout as nl
from ndlayout._llvm import kernel_cache

from . import report
from .images import MEAN, STD
from .new_shapes import Case

SHAPES = 1000
between = random.Random(0).randint


def activations(layout):
    shape = between(1, 4), between(3, 130), between(7, 70), between(7, 70)
    return nl.ones(shape, dtype="f4", layout=layout)


def tokens():
    return nl.ones((between(1, 6), between(20, 900), between(100, 1100)), dtype="f4")


def with_weights(x):
    return x, nl.ones(x.shape[-1], dtype="f4")


def picture():
    return np.full((between(200, 900), between(200, 900), 3), 9, np.uint8)


def camera():
    rows, columns = between(100, 450), 2 * between(100, 450)
    planes = np.ones((2 * rows, columns), np.uint8), np.ones((rows, columns), np.uint8)
    return nl.image.Frame("nv12", planes)


def weight():
    blocks = nl.ones((between(8, 2000), 144 * between(1, 8)), dtype="u1")
    return nl.weights.wrap(
        "gguf:Q4_K", {"data": blocks}, (len(blocks), blocks.shape[1] // 144 * 256)
    )


@nl.fuse
def rms_norm(x, weight):
    return x * weight / nl.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


@nl.fuse
def layer_norm(x, weight):
    return (x - x.mean(-1, keepdims=True)) / nl.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight


def to_patches(frame):
    size = [extent // 28 * 28 for extent in frame.shape[:2]]
    return nl.image.to_tensor(
        frame, size=size, resample="bicubic", antialias=True, mean=MEAN, std=STD
    )


# What makes the arguments, and the call.
CALLS = {
    "nchw to nhwc": (lambda: [activations("nchw")], lambda x: x.to("nhwc")),
    "nchw to nChw16c": (lambda: [activations("nchw")], lambda x: x.to("nChw16c")),
    "nChw8c to float16 nhwc": (lambda: [activations("nChw8c")], lambda x: x.to("nhwc", "f2")),
    "`x * 2` in nChw16c": (lambda: [activations("nChw16c")], lambda x: x * 2),
    "Sum along rows": (lambda: [tokens()], lambda x: x.sum(-1)),
    "Sum along columns": (lambda: [tokens()], lambda x: x.sum((0, 1))),
    "Mean of each channel of nChw16c": (lambda: [activations("nChw16c")], lambda x: x.mean((2, 3))),
    "Softmax": (lambda: [tokens()], nl.softmax),
    "Softmax along the channels of nChw16c": (
        lambda: [activations("nChw16c")],
        lambda x: nl.softmax(x, 1),
    ),
    "Fused RMS norm": (lambda: with_weights(tokens()), rms_norm),
    "Fused layer norm": (lambda: with_weights(tokens()), layer_norm),
    "NV12, letterboxed": (
        lambda: [camera()],
        lambda it: nl.image.to_tensor(it, size=320, fit="letterbox"),
    ),
    "RGB, antialiased to multiples of 28": (lambda: [picture()], to_patches),
    "`concat` of one more token": (lambda: [tokens()], lambda x: nl.concat([x, x[:, :1]], 1)),
    "`pad` to 900 tokens": (
        lambda: [tokens()],
        lambda x: nl.pad(x, ((0, 0), (0, 900 - x.shape[1]), (0, 0))),
    ),
    "`take` of rows": (lambda: [tokens()[0], np.arange(between(5, 400)) % 20, 0], nl.take),
    "`quantize`": (lambda: [tokens(), 0.1], nl.quantize),
    "`decode` of Q4_K": (lambda: [weight()], lambda w: w.decode()),
    "`resize` to 32x40": (lambda: [activations("nchw"), (32, 40)], nl.image.resize),
}
CASES = list(map(Case, CALLS))


def measure(case):
    (make, call), extra = CALLS[case.name], []
    for number in range(SHAPES):
        arguments, kernels, times = make(), set(kernel_cache._loaded), []
        for _ in range(3):
            start = time.perf_counter()
            call(*arguments)
            times.append(time.perf_counter() - start)
        if number >= SHAPES // 2 and kernels >= set(kernel_cache._loaded):
            extra.append(times[0] - times[-1])
    return statistics.mean(extra), statistics.median(extra), statistics.quantiles(extra, n=20)[-1]


def markdown(results):
    rows = [["Call", "Mean: µs more", "Median", "95th percentile"], ["---", *["--:"] * 3]]
    rows += [[name, *(f"{t * 1e6:.0f}" for t in times)] for name, times in results[1].items()]
    means = map(statistics.mean, zip(*results[1].values()))
    return report.table([*rows, ["**Mean**", *(f"**{t * 1e6:.0f}**" for t in means)]], ["NumPy"])
