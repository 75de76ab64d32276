"""Converts typical tensors, checks each against hand-written NumPy, and times both."""

import statistics
import time

import ml_dtypes
import numpy as np

import ndlayout as nl


def to_nhwc(a):
    return np.ascontiguousarray(a.transpose(0, 2, 3, 1))


def to_channel_blocks(a):
    n, c, h, w = a.shape
    padded = np.pad(a, [(0, 0), (0, -c % 16), (0, 0), (0, 0)])
    return np.ascontiguousarray(padded.reshape(n, -1, 16, h, w).transpose(0, 1, 3, 4, 2))


def to_bfloat16_tiles(a):
    o, i, h, w = a.shape
    tiles = a.reshape(o // 16, 16, i // 16, 16, h, w).transpose(0, 2, 4, 5, 3, 1)
    return tiles.astype(ml_dtypes.bfloat16, order="C")


def to_float_planes(frame):
    return frame.transpose(2, 0, 1).astype(np.float32, order="C")


def milliseconds(call):
    samples = []
    for _ in range(15):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples)


def compare(title, ours, theirs):
    result, expected = ours().physical, theirs()
    if result.shape != expected.shape or result.tobytes() != expected.tobytes():
        raise SystemExit(f"{title}: ndlayout and NumPy disagree")
    our_time, their_time = milliseconds(ours), milliseconds(theirs)
    print(f"{title:56}{our_time:6.2f} ms{their_time:8.2f} ms{their_time / our_time:8.1f}x   same")


def main():
    rng = np.random.default_rng(0)
    activations = rng.standard_normal((8, 64, 56, 56), np.float32)
    detections = rng.standard_normal((1, 85, 80, 80), np.float32)
    weights = rng.standard_normal((512, 512, 3, 3), np.float32)
    frame = rng.integers(0, 256, (1080, 1920, 3), np.uint8)

    print(f"{f'threads: {nl.get_num_threads()}':57}ndlayout      NumPy  speed-up  bytes")
    compare(
        "activations (8, 64, 56, 56) to nhwc",
        lambda: nl.asarray(activations).to("nhwc"),
        lambda: to_nhwc(activations),
    )
    compare(
        "activations (1, 85, 80, 80) to nChw16c, padded",
        lambda: nl.asarray(detections).to("nChw16c"),
        lambda: to_channel_blocks(detections),
    )
    compare(
        "weights (512, 512, 3, 3) to bfloat16 OIhw16i16o",
        lambda: nl.asarray(weights).to("OIhw16i16o", "bfloat16"),
        lambda: to_bfloat16_tiles(weights),
    )
    compare(
        "1080p uint8 frame to float32 planes",
        lambda: nl.from_physical(frame, "hwc").to("chw", "float32"),
        lambda: to_float_planes(frame),
    )


if __name__ == "__main__":
    main()
