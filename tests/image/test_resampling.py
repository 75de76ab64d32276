"""Each filter gives Pillow's or OpenCV's pixels, at any size, and reads only its frame."""

import re

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

import ndlayout as nl
from ndlayout._cpu import kernels
from ndlayout.image import resize, to_tensor
from tests.support.arrays import assert_holds, dirty
from tests.support.frames import noise, pillow, pixels_of, sides, yuv_frame
from tests.support.generate import SEEDS, choice

ANTIALIASED = ["bilinear", "bicubic", "lanczos"]
OPENCV = {
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
    "area": cv2.INTER_AREA,
    "nearest": cv2.INTER_NEAREST,
}


def antialiased(frame, size, resample="bicubic", **options):
    return to_tensor(frame, size=size, resample=resample, antialias=True, scale=1, **options)


@pytest.mark.parametrize("resample", ANTIALIASED)
def test_antialiasing_gives_pillows_pixels(cpu, resample):
    for seed in range(SEEDS):
        rng = np.random.default_rng([seed, len(cpu), len(resample)])
        for _ in range(25):
            frame, size = noise(rng, (*sides(rng), 3), spare=rng.integers(3)), sides(rng)
            actual = pixels_of(antialiased(frame, size, resample))
            assert np.array_equal(actual, pillow(frame, size, resample)), (frame.shape, size)


@pytest.mark.parametrize(
    ("own", "size"),
    [
        ((4000, 4000), (224, 3000)),
        ((3999, 1000), (3000, 1)),
        ((1, 4000), (4000, 37)),
        ((9, 9), (1100, 4000)),
    ],
)
def test_the_largest_sizes(own, size):
    frame = noise(np.random.default_rng(0), own)
    tensor = antialiased(frame, size, "lanczos", pixel="gray", order="gray", dtype="u1")
    assert np.array_equal(pixels_of(tensor), pillow(frame, size, "lanczos"))


@pytest.mark.parametrize("resample", ANTIALIASED)
def test_numpy_gives_them_too(set_variable, resample):
    set_variable("NDLAYOUT_ENGINE", "numpy")
    rng = np.random.default_rng(0)
    for own, size in ((61, 90), (17, 31)), ((90, 20), (11, 45)), ((5, 3), (140, 170)):
        frame = noise(rng, (*own, 3))
        assert nl.explain(antialiased, frame, size, resample).engines == ("numpy",)
        assert np.array_equal(
            pixels_of(antialiased(frame, size, resample)), pillow(frame, size, resample)
        )


def test_alpha_weighs_colours_as_in_pillow(engine):
    frame = noise(np.random.default_rng(0), (40, 50, 4))
    frame[:9, :, 3], frame[-9:, :, 3] = 0, 255
    for size in (17, 33), (40, 90):
        tensor = antialiased(frame, size, pixel="rgba", order="rgba")
        assert np.array_equal(pixels_of(tensor), pillow(frame, size, "bicubic"))
    unchanged = antialiased(frame, (30, 30), pixel="rgba", order="rgba", roi=(0, 0, 30, 30))
    assert np.array_equal(pixels_of(unchanged), frame[:30, :30])
    assert np.array_equal(
        pixels_of(antialiased(frame, (9, 9), pixel="rgba")),
        pillow(frame[..., :3], (9, 9), "bicubic"),
    )


@pytest.mark.parametrize("pixel", ["nv12", "i420", "uyvy"])
def test_colours_are_converted_before_antialiasing(pixel):
    rng = np.random.default_rng(0)
    for _ in range(15):
        (frame, _), size = yuv_frame(rng, pixel, sides(rng, 600)), sides(rng, 300)
        whole = pixels_of(to_tensor(frame, scale=1, roi=(0, 0, *frame.size[::-1]))).astype("u1")
        assert np.array_equal(pixels_of(antialiased(frame, size)), pillow(whole, size, "bicubic"))


@pytest.mark.parametrize("resample", OPENCV)
def test_without_antialiasing_it_is_opencv(engine, resample):
    for seed in range(SEEDS):
        rng = np.random.default_rng([seed, len(resample)])
        for _ in range(20 if engine == "jit" else 4):
            area = 200_000 if engine == "jit" else 10_000
            frame, size = noise(rng, (*sides(rng, area=area), 3)), sides(rng, area=area)
            actual = pixels_of(to_tensor(frame, size=size, resample=resample, scale=1))
            expected = cv2.resize(frame, size[::-1], interpolation=OPENCV[resample])
            assert np.abs(actual - expected).max() <= (resample != "nearest"), (frame.shape, size)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_area_by_a_whole_factor_is_exact(factor):
    frame = noise(np.random.default_rng(0), (30 * factor, 40 * factor, 3))
    actual = pixels_of(to_tensor(frame, size=(30, 40), resample="area", scale=1))
    assert np.array_equal(actual, cv2.resize(frame, (40, 30), interpolation=cv2.INTER_AREA))


@pytest.mark.parametrize("dtype", ["u2", "f4", "f2"])
def test_deep_pixels_are_not_rounded(engine, dtype):
    rng = np.random.default_rng(0)
    for own, size in ((40, 70), (19, 33)), ((50, 1), (7, 20)):
        frame = noise(rng, (*own, 3), dtype)
        real, tolerance = frame.astype("f4"), 2e-5 * float(frame.max())
        assert np.array_equal(pixels_of(to_tensor(frame, scale=1)), real)
        expected = cv2.resize(real, size[::-1])
        assert np.abs(pixels_of(to_tensor(frame, size=size, scale=1)) - expected).max() < tolerance
        expected = np.dstack([pillow(own, size, "bicubic") for own in real.transpose(2, 0, 1)])
        assert np.abs(pixels_of(antialiased(frame, size)) - expected).max() < tolerance


def test_a_nan_spreads_only_through_its_windows():
    frame = np.ones((64, 200), "f4")
    frame[30, 100] = np.nan
    actual = pixels_of(antialiased(frame, (32, 50), "bilinear", pixel="gray", order="gray"))
    assert np.allclose(actual, pillow(frame, (32, 50), "bilinear"), equal_nan=True)


def assert_only_weighted_taps_count(resized, length, places):
    """`resized` takes rows to rows. Its weights are what it makes of finite impulses."""
    weights = resized(np.eye(length, dtype="f4"))
    for value in np.inf, -np.inf, np.nan:
        rows = np.zeros((length, length), "f4")
        np.fill_diagonal(rows, value)
        with np.errstate(invalid="ignore"):
            expected = np.where(abs(weights) > 1e-6, weights * value, 0)
        np.testing.assert_array_equal(resized(rows)[places], expected[places])


FILTERS = [*((name, False) for name in OPENCV), *((name, True) for name in ANTIALIASED)]


@pytest.mark.parametrize(("resample", "antialias"), FILTERS)
def test_a_tap_of_weight_0_does_not_count_in_a_frame(engine, resample, antialias):
    options = {"pixel": "gray", "order": "gray", "resample": resample, "antialias": antialias}
    # At an edge, these take one pixel for several taps, whose weights have both signs.
    places = slice(4, -4) if resample in ("bicubic", "lanczos") and not antialias else slice(None)
    for length, columns in (15, 9), (15, 5), (11, 33), (12, 12):

        def resized(rows, columns=columns):
            box = 0, 0, *rows.shape
            return pixels_of(
                to_tensor(rows, size=(len(rows), columns), roi=box, scale=1, **options)
            )

        assert_only_weighted_taps_count(resized, length, places)


@pytest.mark.parametrize(("resample", "antialias"), FILTERS)
def test_a_tap_of_weight_0_does_not_count_in_a_tensor(engine, resample, antialias):
    places = slice(4, -4) if resample in ("bicubic", "lanczos") and not antialias else slice(None)
    for columns in 9, 5, 35:

        def resized(rows, columns=columns):
            return np.asarray(resize(rows, (15, columns), resample=resample, antialias=antialias))

        assert_only_weighted_taps_count(resized, 15, places)


def test_an_infinity_is_averaged_as_in_pytorch():
    x = np.float32([[[[0, -np.inf, 0, 0, 0]]]])
    expected = torch.nn.functional.interpolate(torch.from_numpy(x), (1, 3), mode="area")
    assert resize(x, (1, 3), resample="area").tolist() == expected.tolist()


@pytest.mark.parametrize("edge", [16, 23, 40])
def test_a_crop_keeps_the_pixels_of_the_whole_resize(edge):
    rng = np.random.default_rng(edge)
    for own in (61, 100), (150, 33), (20, 20):
        frame, resized = noise(rng, (*own, 3)), [int(edge * side / min(own)) for side in own]
        whole = PIL.Image.fromarray(pillow(frame, resized, "bicubic"))
        for rounding, half in (
            ("even", lambda n: round(n / 2) if n > 0 else -(-n // 2)),
            ("down", lambda n: n // 2),
        ):
            top, left = (half(side - 20) for side in resized)
            tensor = antialiased(frame, 20, shortest_edge=edge, crop_rounding=rounding)
            assert np.array_equal(pixels_of(tensor), whole.crop((left, top, left + 20, top + 20)))
        assert antialiased(frame, None, shortest_edge=edge).shape[2:] == tuple(resized)


@pytest.mark.parametrize(
    ("tag", "dtype"), [("acdb", "f4"), ("aBcd16b", "i1"), ("abCd8c", "f2"), ("abcd", "int4")]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_large_tensors_in_any_layout(tag, dtype, threads):
    nl.set_num_threads(threads)
    frames, size = noise(np.random.default_rng(0), (2, 300, 200, 3)), (601, 400)
    options = {"size": size, "fit": "letterbox", "resample": "bicubic", "antialias": True}
    options |= {"quantize": (0.1, -3)} if dtype[0] == "i" else {}
    real = np.asarray(to_tensor(frames, **options | {"quantize": None}))
    expected = nl.quantize(real, 0.1, -3, dtype=dtype) if dtype[0] == "i" else real.astype(dtype)
    out = nl.empty(real.shape, dtype=dtype, layout=tag)
    out.storage[:] = 0xA5
    assert "slabs" in nl.explain(to_tensor, frames, out=out, **options)
    assert out.storage.tobytes() == nl.asarray(expected).to(tag, copy=True).storage.tobytes()


@pytest.mark.parametrize(
    "options", [{}, {"antialias": True}, {"fit": "letterbox", "layout": "nhwc"}]
)
def test_new_sizes_and_boxes_are_not_planned(monkeypatch, options):
    rng = np.random.default_rng(0)
    frame = noise(rng, (900, 900, 3))
    to_tensor(frame, size=(48, 64), **options)
    monkeypatch.setattr(kernels, "load", None)
    for height, width in rng.integers(70, 900, (20, 2)).tolist():
        crop = to_tensor(frame[:height, :width], size=(48, 64), **options)
        assert np.array_equal(
            crop, to_tensor(frame, size=(48, 64), roi=(0, 0, width, height), **options)
        )


# Tensors


@pytest.mark.parametrize(
    ("resample", "options"),
    [
        *((name, {}) for name in ("bilinear", "bicubic", "area", "nearest")),
        *(
            (name, {flag: True})
            for name in ("bilinear", "bicubic")
            for flag in ("antialias", "align_corners")
        ),
    ],
)
def test_resize_is_pytorchs(resample, options):
    rng = np.random.default_rng(len(resample))
    for own, size in ((13, 17), (52, 45)), ((50, 90), (7, 31)), ((1, 9), (4, 9)), ((8, 5), (1, 1)):
        x, tag = rng.standard_normal((2, 19, *own), "f4"), choice(rng, ["abcd", "acdb", "aBcd16b"])
        expected = torch.nn.functional.interpolate(
            torch.from_numpy(x), size, mode=resample, **options
        )
        result = resize(given := dirty(x, tag), size, resample=resample, **options)
        assert result.layout.same_mapping(nl.Layout(tag, result.shape)), given.layout
        assert np.abs(np.asarray(result) - expected.numpy()).max() < 3e-5
        assert_holds(result, np.asarray(result))


@pytest.mark.parametrize("tag", ["abcd", "aBcd8b"])
def test_a_large_resize_goes_through_a_small_temporary(tag):
    x = np.random.default_rng(0).standard_normal((2, 21, 200, 200), "f4")
    out = dirty(np.zeros((2, 21, 400, 400), "f4"), tag)
    assert nl.explain(resize, dirty(x, tag), 400, out=out).engines.count("jit") >= 8
    expected = torch.nn.functional.interpolate(torch.from_numpy(x), 400, mode="bilinear")
    assert np.abs(np.asarray(out) - expected.numpy()).max() < 1e-5
    assert_holds(out, np.asarray(out))


def test_resize_within_fuse_and_in_other_dtypes():
    x = np.random.default_rng(0).standard_normal((1, 5, 9, 8), "f4")
    assert np.array_equal(nl.fuse(lambda x: resize(x, 30).argmax(1))(x), resize(x, 30).argmax(1))
    half = x.astype("f2")
    assert np.array_equal(resize(half, 30), resize(half.astype("f4"), 30).astype("f2"))
    assert resize(x[:0], 30).shape == (0, 5, 30, 30)
    with pytest.raises(TypeError, match="x is uint8"):
        resize(x.astype("u1"), 4)
    with pytest.raises(ValueError, match="align_corners"):
        resize(x, 4, resample="area", align_corners=True)


def test_antialiasing_uses_every_thread_within_its_memory(jit):
    frames, out = np.zeros((8, 2160, 4096, 3), "u1"), nl.empty((8, 3, 300, 4000), dtype="f4")
    nl.set_num_threads(16)
    told = nl.explain(to_tensor, frames, size=(300, 4000), antialias=True, out=out)
    assert re.search(r"threads: 16\n +samples windows", told)


@pytest.mark.parametrize("resample", ANTIALIASED)
def test_the_torchvision_back_end_gives_pytorchs_bytes(cpu, resample):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("PyTorch has other arithmetic on this CPU")
    rng = np.random.default_rng([len(cpu), len(resample)])
    for _ in range(40):
        frame, size = noise(rng, (*sides(rng), 3)), sides(rng)
        planes = torch.from_numpy(frame.copy())[None].permute(0, 3, 1, 2)
        expected = torch.nn.functional.interpolate(planes, size, mode=resample, antialias=True)
        actual = antialiased(frame, size, resample, backend="torchvision")
        assert np.array_equal(actual, expected.numpy()), (frame.shape, size)
