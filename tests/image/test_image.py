"""Frames become the tensors that OpenCV's conversions and resize give."""

import re
import runpy
import tracemalloc

import cv2
import numpy as np
import PIL.Image
import pytest

import ndlayout as nl
from ndlayout.image import from_tensor, placement, to_tensor
from tests.support import oracle
from tests.support.arrays import assert_holds, dirty
from tests.support.generate import SEEDS, choice
from tests.support.guard import guarded
from tests.support.process import ROOT
from tests.support.systems import ARM

CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
PIXELS = [*CHANNELS, "gray", "nv12", "nv21", "i420"]
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def frame_of(pixel, height, width, seed=0):
    """Noise, which is the hardest to resize alike, ending at a guard page."""
    shape = (height, width, CHANNELS[pixel]) if pixel in CHANNELS else (height, width)
    shape = (height * 3 // 2, width) if pixel[-1].isdigit() else shape
    frame = guarded(int(np.prod(shape)), at_end=True).reshape(shape)
    frame[...] = np.random.default_rng(seed).integers(0, 256, shape)
    return frame


def opencv(frame, pixel, order="rgb", size=None):
    """Pixel values of shape (1, C, H, W)."""
    frame = np.ascontiguousarray(frame)
    if pixel != order:
        name = f"YUV2{order}_{pixel}" if pixel[-1].isdigit() else f"{pixel}2{order}"
        frame = cv2.cvtColor(frame, getattr(cv2, f"COLOR_{name.upper()}"))
    if size:
        # On Arm, OpenCV leaves bytes to a library that is itself more than a level off.
        frame = frame.astype("f4") if ARM else frame
        frame = cv2.resize(frame, size[::-1], interpolation=cv2.INTER_LINEAR)
    return np.atleast_3d(frame).transpose(2, 0, 1)[None]


def assert_within_a_level(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(np.asarray(actual).astype("f4") - expected).max() <= 1


@pytest.mark.parametrize("pixel", PIXELS)
def test_every_format_is_converted_exactly(engine, pixel):
    frame = frame_of(pixel, 18, 70)
    orders = ["rgb", "gray"] + ["bgr"] * (engine == "numpy") + ["rgba", "bgra"] * (pixel[-1] == "a")
    for order in orders:
        out = nl.empty(opencv(frame, pixel, order).shape, dtype="u1")
        report = nl.explain(to_tensor, frame, pixel=pixel, order=order, scale=1, out=out)
        assert report.engines == (engine,)
        oracle.assert_same_bits(out, opencv(frame, pixel, order), order)


@pytest.mark.parametrize("pixel", PIXELS)
def test_every_format_is_resized_within_a_level(engine, pixel):
    frame = frame_of(pixel, 46, 70)
    for size in (19, 45), (101, 83):
        report = nl.explain(to_tensor, frame, pixel=pixel, size=size, scale=1)
        assert report.engines == (engine,)
        tensor = to_tensor(frame, pixel=pixel, size=size, scale=1)
        assert_within_a_level(tensor, opencv(frame, pixel, size=size))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_sizes_and_orders(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        pixel, order = choice(rng, PIXELS), choice(rng, ["rgb", "bgr", "gray"])
        own = rng.choice([1, 2, 3, 9, 15, 30], 2) * (1 + pixel[-1].isdigit())
        frame, size = frame_of(pixel, *own, seed), tuple(rng.choice([1, 3, 5, 18, 60], 2).tolist())
        tensor = to_tensor(frame, pixel=pixel, order=order, size=size, scale=1, dtype="u1")
        assert_within_a_level(tensor, opencv(frame, pixel, order, size))


@pytest.mark.parametrize(
    ("pixel", "tag", "dtype"),
    [("bgr", "acdb", "f2"), ("nv12", "aBcd4b", "f4"), ("gray", "abcd", "i1")],
)
def test_kernels_give_the_bits_of_numpy_on_every_cpu(cpu, set_variable, pixel, tag, dtype):
    frame = frame_of(pixel, 30, 50)
    options = {"pixel": pixel, "size": (23, 37), "mean": MEAN, "std": STD / 40, "dtype": dtype}
    tensor = to_tensor(frame, layout=tag, **options)
    set_variable("NDLAYOUT_ENGINE", "numpy")
    assert_holds(tensor, to_tensor(frame, **options))


@pytest.mark.parametrize(
    ("tag", "dtype"), [("abcd", "f4"), ("acdb", oracle.BFLOAT16), ("aBcd16b", "f2")], ids=str
)
def test_values_are_the_formula_in_float32(engine, tag, dtype):
    frame = frame_of("bgr", 11, 37)
    pixels = opencv(frame, "bgr").astype("f4")
    mean, std = (values.astype("f8")[:, None, None] for values in (MEAN, STD))
    expected = (pixels - (mean / (1 / 255)).astype("f4")) * (1 / 255 / std).astype("f4")
    assert np.abs(expected - (pixels.astype("f8") / 255 - mean) / std).max() < 4e-7
    out = dirty(np.zeros(expected.shape, dtype), tag)
    assert to_tensor(frame, pixel="bgr", mean=MEAN, std=STD, out=out) is out
    assert_holds(out, expected.astype(dtype))


@pytest.mark.parametrize(
    "view",
    [
        lambda frame: frame[3:30, 5:41],
        lambda frame: frame[::-1, ::-1, ::-1],
        lambda frame: frame[::2, ::3],
        lambda frame: frame.transpose(1, 0, 2),
        lambda frame: np.moveaxis(np.moveaxis(frame, -1, 0).copy(), 0, -1),
    ],
    ids=["crop", "flipped", "stepped", "rotated", "planar in memory"],
)
def test_views_are_read_where_they_lie(engine, view):
    frame = view(frame_of("rgb", 40, 60))
    report = nl.explain(to_tensor, frame, size=(17, 33))
    assert report.engines == (engine,)
    assert "copy" not in report
    assert_within_a_level(
        to_tensor(frame, size=(17, 33), scale=1), opencv(frame, "rgb", size=(17, 33))
    )


@pytest.mark.parametrize("pixel", ["nv12", "nv21"])
@pytest.mark.parametrize("height", [8, 10])
def test_a_row_pitch_in_yuv(pixel, height):
    frame = frame_of(pixel, height, 32)[:, :22]
    assert np.array_equal(to_tensor(frame, pixel=pixel, scale=1), opencv(frame, pixel))


@pytest.mark.parametrize("own", [(30, 90), (90, 30), (25, 40), (17, 40)])
def test_letterbox_and_crop_go_where_placement_says(own):
    frame, size = frame_of("rgb", *own), (25, 40)
    where = placement(frame.shape, size, "letterbox")
    (top, left), (height, width) = where.offset, where.size
    assert height == 25 or width == 40
    assert abs(height / own[0] - width / own[1]) < 1 / min(own)
    expected = np.zeros((1, 3, *size)) + np.reshape([114, 0, 9], (3, 1, 1))
    expected[..., top : top + height, left : left + width] = opencv(frame, "rgb", size=where.size)
    out = dirty(np.zeros(expected.shape, "f4"), "aBCd4b4c")
    to_tensor(frame, size=size, fit="letterbox", fill=(114, 0, 9), scale=1, out=out)
    assert_within_a_level(out, expected)
    assert_holds(out, np.asarray(out))
    corners = [[left, top, left + width, top + height]]
    assert np.allclose(where.to_frame(corners), [[0, 0, own[1], own[0]]])
    assert np.allclose(where.to_tensor(where.to_frame(corners)), corners)

    where = placement(own, size, "crop")
    whole, (top, left) = opencv(frame, "rgb", size=where.size), np.negative(where.offset)
    assert (whole.shape[2] - 25) // 2 == top and (whole.shape[3] - 40) // 2 == left
    tensor = to_tensor(frame, size=size, fit="crop", scale=1)
    assert_within_a_level(tensor, whole[..., top : top + 25, left : left + 40])


@pytest.mark.parametrize("pixel", ["bgr", "gray", "nv12"])
def test_batches(pixel):
    frames = [frame_of(pixel, 12, 20, seed) for seed in range(3)]
    for size in None, (7, 9):
        singly = np.concatenate([to_tensor(frame, pixel=pixel, size=size) for frame in frames])
        assert np.array_equal(to_tensor(np.stack(frames), pixel=pixel, size=size), singly)
    frames.append(frame_of(pixel, 30, 10))
    options = {"pixel": pixel, "size": (8, 8), "fit": "letterbox", "fill": 3}
    singly = np.concatenate([to_tensor(frame, **options) for frame in frames])
    assert_holds(to_tensor(frames, layout="Abcd8a", **options), singly)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "CMYK", "LA", "1"])
def test_pil_images(mode):
    image = PIL.Image.fromarray(frame_of("rgb", 6, 9)).convert(mode)
    assert np.array_equal(
        to_tensor(image, scale=1), opencv(np.asarray(image.convert("RGB")), "rgb")
    )


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
def test_a_list_of_frames_of_any_sizes(fit):
    frame, rng = frame_of("bgr", 90, 90), np.random.default_rng(0)
    crops = [frame[3:, 5:][:height, :width] for height, width in rng.integers(25, 80, (30, 2))]
    options = {"pixel": "bgr", "size": (16, 20), "fit": fit, "fill": (1, 2, 3), "mean": MEAN}
    batch = to_tensor(crops, layout="nhwc", **options)
    for number in 0, 17, 29:
        assert np.array_equal(batch[number], to_tensor(crops[number], **options)[0])


@pytest.mark.parametrize("pack", [1, 4])
def test_ncnn_means_an_image_mat(pack):
    tensor = to_tensor(
        frame_of("rgba", 5, 5), pixel="rgba", order="rgba", layout=f"ncnn:pack{pack}"
    )
    assert tensor[0].layout.same_mapping(nl.Layout(f"ncnn:pack{pack}", (4, 5, 5), "f4"))
    assert to_tensor(frame_of("rgb", 5, 5), layout="ncnn").layout.strides[1] == 28


def test_a_frame_that_shares_memory_with_out():
    buffer = frame_of("rgb", 20, 30)
    expected = np.asarray(to_tensor(buffer[:10].copy(), size=(20, 30), scale=1, dtype="u1"))
    out = buffer.reshape(1, 3, 20, 30)
    assert np.array_equal(to_tensor(buffer[:10], size=(20, 30), scale=1, out=out), expected)


@pytest.mark.parametrize("pixel", [*CHANNELS, "gray"])
@pytest.mark.parametrize("order", ["rgb", "bgra", "gray"])
def test_from_tensor_gives_the_pixels_back(pixel, order):
    frame = frame_of(order, 5, 9)
    levels = {"mean": 0.45, "std": [0.2, 0.3, 0.4, 0.5][: CHANNELS.get(order, 1)]}
    tensor = to_tensor(frame, pixel=order, order=order, layout="nChw8c", **levels)
    if pixel == "gray" != order:
        with pytest.raises(ValueError, match="order='gray'"):
            from_tensor(tensor, pixel=pixel, order=order)
        return
    if order == "gray" and pixel == "rgba":
        pixel = "bgra"
    expected = opencv(frame, order, pixel)[0].transpose(1, 2, 0).squeeze()
    oracle.assert_same_bits(from_tensor(tensor, pixel=pixel, order=order, **levels), expected[None])
    out = np.zeros_like(expected, order="C")
    assert from_tensor(tensor[0], pixel=pixel, order=order, out=out, **levels) is out
    assert np.array_equal(out, expected)


def test_from_tensor_rounds_and_saturates(engine):
    tensor = np.array([-3, 300, 0.5, 1.5, 2.4, np.nan], "f4").reshape(3, 1, 2)
    assert from_tensor(tensor, scale=1).tolist() == [[[0, 0, 2], [255, 2, 0]]]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 8, 4), {}, "it has 4 channels, as pixel='rgba' or 'bgra' has"),
        ((8, 8, 3), {"pixel": "gray"}, "it has 3 channels"),
        ((8, 8), {}, "no channels"),
        ((8, 8, 5), {}, "number of channels"),
        ((3, 8, 8), {}, "looks planar"),
        ((2, 3, 8, 8), {}, "looks planar"),
        ((9, 7), {"pixel": "nv12"}, "the odd width 7"),
        ((8, 8), {"pixel": "i420"}, "8 rows, no multiple of 3"),
        ((9, 8, 3), {"pixel": "nv12"}, "no axis for channels"),
        ((9, 8, 2), {"pixel": "nv12"}, "no axis for channels"),
        ((9, 8, 2), {"pixel": "gray"}, "number of channels"),
        ((0, 8, 3), {}, "empty"),
        ((8, 8, 3), {"pixel": "bayer"}, "pixel must be one of"),
        ((8, 8, 3), {"order": "nchw"}, "order must be one of"),
        ((8, 8, 3), {"order": "rgba"}, "needs an alpha channel"),
        ((8, 8, 3), {"std": (1, 0, 1)}, r"std is \(1.0, 0.0, 1.0\), but it must not be zero"),
        ((8, 8, 3), {"scale": 0}, "scale is 0"),
        ((8, 8, 3), {"mean": (1, 2)}, "mean has 2 values"),
        ((8, 8, 3), {"fill": np.nan}, "must be finite"),
        ((8, 8, 3), {"size": (0, 4)}, r"positive \(height, width\)"),
        ((8, 8, 3), {"size": (4,)}, r"positive \(height, width\)"),
        ((8, 8, 3), {"fit": "pad"}, "fit must be one of"),
        ((8, 8, 3), {"layout": "chw"}, "for 3 axes"),
        ((8, 8, 3), {"out": np.empty((1, 8, 8, 3), "f4")}, "nl.from_physical"),
    ],
)
def test_bad_input_names_its_cause(shape, options, message):
    with pytest.raises(ValueError, match=f"to_tensor: .*{message}"):
        to_tensor(np.zeros(shape, np.uint8), **options)


def test_other_refusals():
    frame = np.zeros((4, 4, 3), np.uint8)
    with pytest.raises(TypeError, match="must be uint8, uint16 or floating, not int64"):
        to_tensor(frame.astype(np.int64))
    with pytest.raises(TypeError, match="not None; was its file read"):
        to_tensor(None)
    with pytest.raises(ValueError, match="pass one size="):
        to_tensor([frame, frame[:2]])
    with pytest.raises(ValueError, match=r"needs shape \(N, 3, H, W\)"):
        from_tensor(np.zeros((1, 8, 8, 3)))
    with pytest.raises(ValueError, match="std is 0"):
        from_tensor(np.zeros((1, 3, 8, 8)), std=0)


def test_the_example_finds_what_its_camera_shows(capsys):
    runpy.run_path(ROOT / "examples" / "camera_to_onnx.py", run_name="__main__")
    numbers = np.array(re.findall(r"\d+", capsys.readouterr().out), int).reshape(6, 2, 2)
    assert np.abs(numbers[:, 0] - numbers[:, 1]).max() <= 4  # a pixel of the tensor


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize(
    ("size", "error"),
    [((10**7, 10**7), MemoryError), ((5, 10**15), MemoryError), ((10**10, 10**10), nl.LayoutError)],
)
def test_a_size_beyond_memory_fails_before_taking_any(size, error, fit):
    tracemalloc.start()  # it sees NumPy's arrays, which the tables are
    try:
        with pytest.raises(error, match=f"to_tensor: .*{size[0]}, {size[1]}"):
            to_tensor(np.zeros((4, 6, 3), "u1"), size=size, fit=fit)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
