"""Camera buffers: planes, pitches, odd sizes and colour spaces."""

import pickle

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import ndlayout as nl
from ndlayout.image import Frame, placement, to_tensor
from tests.support.frames import LUMA_SHARES, STORED, noise, pixels_of, rgb_of, sides, yuv_frame
from tests.support.guard import guarded
from tests.support.process import ROOT

RNG = np.random.default_rng
FFMPEG = {"i420": "yuv420p", "yuyv": "yuyv422", "uyvy": "uyvy422", "p010": "p010le"}


def whole(frame, **options):
    """By the sampling kernel, which serves any size."""
    return pixels_of(
        to_tensor(frame, scale=1, roi=(0, 0, *frame.size[::-1]), size=frame.size, **options)
    )


@pytest.mark.parametrize("pixel", STORED)
def test_any_size_and_pitch(pixel):
    rng = RNG(len(pixel))
    for size in (1, 1), (241, 321), *(sides(rng, 500) for _ in range(10)):
        frame, yuv = yuv_frame(rng, pixel, size, matrix="bt709")
        assert np.abs(whole(frame) - rgb_of(*yuv, "bt709")).max() < (
            1e-3 if pixel == "p010" else 0.501
        )
    frame, yuv = yuv_frame(rng, pixel, (41, 67), matrix="bt709")
    assert np.array_equal(pixels_of(to_tensor(frame, scale=1)), expected := whole(frame))
    small = pixels_of(to_tensor(frame, size=(17, 29), scale=1))
    assert np.abs(small - cv2.resize(expected, (29, 17))).max() < 0.01


@pytest.mark.parametrize("matrix", LUMA_SHARES)
@pytest.mark.parametrize("span", ["limited", "full"])
@pytest.mark.parametrize("pixel", ["nv12", "p010"])
def test_colour_spaces(pixel, matrix, span):
    frame, (y, u, v) = yuv_frame(RNG(0), pixel, (50, 60), matrix=matrix, range=span)
    is_opencv = (pixel, matrix, span) == ("nv12", "bt601", "limited")  # which takes Y from 16 on
    expected = rgb_of(np.maximum(y, 16) if is_opencv else y, u, v, matrix, span)
    assert np.abs(pixels_of(to_tensor(frame, scale=1)) - expected).max() < (
        0.75 if is_opencv else 0.501
    )


@pytest.mark.parametrize("pixel", ["nv12", "nv21", "nv16", "i420", "yuyv", "uyvy", "p010"])
@pytest.mark.parametrize(
    ("matrix", "span"), [("bt601", "full"), ("bt709", "limited"), ("bt2020", "limited")]
)
def test_what_ffmpeg_encodes_comes_back(pixel, matrix, span):
    """Patches of 16 x 16, whose middles no chroma filter changes."""
    colours = RNG(0).integers(0, 256, (4, 5, 3), "u1")
    picture = av.VideoFrame.from_ndarray(colours.repeat(16, 0).repeat(16, 1)[:63, :78], "rgb24")
    spaces = {"bt601": 5, "bt709": 1, "bt2020": 9}
    coded = picture.reformat(
        format="yuv422p" if pixel == "yuyv" else FFMPEG.get(pixel, pixel),  # its own way is rough
        dst_colorspace=spaces[matrix],
        dst_color_range="JPEG" if span == "full" else "MPEG",
    ).reformat(format=FFMPEG.get(pixel, pixel))
    dtype = "u2" if pixel == "p010" else "u1"
    planes = [np.frombuffer(own, dtype).reshape(own.height, -1) for own in coded.planes]
    frame = Frame(pixel, planes, size=(63, 78), matrix=matrix, range=span)
    assert np.abs(pixels_of(to_tensor(frame, scale=1))[8::16, 8::16] - colours).max() <= 2


@pytest.mark.parametrize("pixel", ["yuyv", "uyvy", "yv12"])
def test_arrays_as_opencv_has_them(pixel):
    frame = noise(RNG(0), (15, 22) if pixel == "yv12" else (10, 22, 2))
    expected = cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2RGB_{pixel.upper()}"))
    assert np.array_equal(pixels_of(to_tensor(frame, pixel=pixel.upper(), scale=1)), expected)
    assert np.array_equal(whole(Frame.from_buffer(frame.tobytes(), pixel, (10, 22))), expected)


@pytest.mark.parametrize("pixel", STORED)
@pytest.mark.parametrize(
    ("size", "pitch", "rows"), [((9, 13), None, None), ((9, 13), 32, 16), ((10, 16), 64, None)]
)
def test_one_allocation_is_laid_out_as_v4l2_says(pixel, size, pitch, rows):
    frame, _ = yuv_frame(RNG(0), pixel, size)
    data = b""
    for plane, (names, down, _) in zip(map(np.asarray, frame.planes), STORED[pixel]):
        own = (
            plane[0].nbytes
            if pitch is None
            else pitch // (2 if names in "uv" and len(names) == 1 else 1)
        )
        data += b"".join(row.tobytes().ljust(own, b"\1") for row in plane)
        end = len(data) - own + plane[0].nbytes
        data += b"\1" * own * (-(-(rows or size[0]) // down) - len(plane))
    buffer = guarded(end, at_end=True)
    buffer[:] = np.frombuffer(data[:end], "u1")
    found = Frame.from_buffer(buffer, pixel, size, pitch=pitch, rows=rows)
    assert np.array_equal(to_tensor(found), to_tensor(frame))
    with pytest.raises(ValueError, match=f"take {end} bytes, but the buffer has {end - 1}"):
        Frame.from_buffer(buffer[:-1], pixel, size, pitch=pitch, rows=rows)


def test_planes_may_be_larger_and_have_an_axis_for_pairs():
    y, uv = noise(RNG(0), (32, 40)), noise(RNG(1), (16, 40))
    expected = to_tensor(np.vstack([y[:20, :30], uv[:10, :30]]), pixel="nv12")
    for pairs in uv, uv.reshape(16, 20, 2):
        assert np.array_equal(to_tensor(Frame("NV12", (y, pairs), size=(20, 30))), expected)
    buffer = np.vstack([y, uv])
    assert np.array_equal(to_tensor(Frame.from_buffer(buffer, "nv12", (20, 30), rows=32)), expected)
    rgb = noise(RNG(0), (9, 11, 3), "f4")
    assert np.array_equal(whole(Frame.from_buffer(rgb, "rgb", (9, 11))), rgb)


def test_full_range_greys():
    frame = Frame(
        "nv12", (np.uint8([[10, 60, 245, 0]] * 2), np.full((1, 4), 128, "u1")), range="full"
    )
    assert to_tensor(frame, scale=1)[0, :, 0].tolist() == [[10, 60, 245, 0]] * 3


@pytest.mark.parametrize(
    ("mode", "pixel"), [("RGB", "bgr"), ("RGBA", "bgra"), ("P", "bgr"), ("L", "nv12"), ("L", "bgr")]
)
def test_a_pil_image_knows_its_format(mode, pixel):
    with pytest.raises(ValueError, match=f"pixel='{pixel}' contradicts .* '{mode}'; leave it out"):
        to_tensor(Image.new(mode, (4, 6)), pixel=pixel)


@pytest.mark.parametrize(
    ("shape", "pixel", "options", "missing"),
    [
        ((64 * 48,), "nv12", {}, "pitch= and rows="),
        ((64 * 48,), "nv12", {"pitch": 64}, "rows="),
        ((64 * 48,), "i420", {"rows": 32}, "pitch="),
        ((48, 64), "nv12", {}, "rows="),
        ((30 * 64 * 3,), "bgr", {}, "pitch="),
        ((30, 60, 4), "bgr", {}, "pitch="),
    ],
)
def test_a_buffer_with_bytes_to_spare_must_say_where(shape, pixel, options, missing):
    buffer = np.zeros(shape, "u1")
    with pytest.raises(ValueError, match=f"buffer has {buffer.size}; .* with {missing}$"):
        Frame.from_buffer(buffer, pixel, (30, 60), **options)
    layout = {"pitch": 192} if pixel == "bgr" else {"pitch": 64, "rows": 32}
    assert Frame.from_buffer(bytes(9999), pixel, (30, 60), **layout).size == (30, 60)


def test_what_would_be_misread_is_refused():
    frame = np.zeros((12, 16), "u1")
    for image, pixel, words in [
        ((frame[:8], frame[8:]), "nv12", r"planes of one frame.*Frame\('nv12'"),
        (frame[:, :8], "i420", "pitch of 16 bytes for 8 pixels.*from_buffer"),
        (frame[:, ::-1], "nv12", "mirror=True"),
        (frame[::-1], "nv12", "rotate=180 and mirror=True"),
        (frame[:, 1:9], "nv12", "odd column.*roi="),
        (np.zeros((3, 12, 16), "u1"), "yuv444p", r"Frame\('yuv444p', planes"),
        (np.zeros((4, 8, 2), "u1")[:, 1:5], "yuyv", "odd column"),
        (np.asarray(np.zeros((12, 16), "u1").view(np.recarray).copy())[:, 1:9], "nv12", "odd col"),
        (torch.from_numpy(frame).clone()[:, 1:9], "nv12", "odd column"),
    ]:
        with pytest.raises(ValueError, match=words):
            to_tensor(image, pixel=pixel, size=4)
    assert placement(frame, 16, "letterbox", pixel="nv12").offset == (4, 0)
    with pytest.raises(ValueError, match="could be the size of a i420 picture, or the shape"):
        placement((1080, 1920), 640, pixel="i420")
    with pytest.raises(ValueError, match="odd column"):
        Frame("nv12", (frame[:8, 1:-1], frame[8:, 1:-1]))
    assert Frame("i420", (frame[:8, 2:], frame[8:, 1:8], frame[8:, 9:])).size == (8, 14)
    with pytest.raises(ValueError, match="'gray', 'nv12'"):
        placement(frame, 4)
    with pytest.raises(ValueError, match="could be the size of a nv12 picture, or the shape"):
        nl.image.Preprocessor(pixel="nv12", size=4).placement((12, 16))


Y, UV = np.zeros((8, 10), "u1"), np.zeros((4, 10), "u1")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Frame("nv12", (Y,)), r"has the planes \(y, uv\), but 1 were given"),
        (
            lambda: Frame("nv12", (Y, UV[:3])),
            r"uv plane of 4 rows of 10 items, but its shape is \(3, 10\)",
        ),
        (lambda: Frame("nv12", (Y, Y)), "half as many rows"),
        (lambda: Frame("nv12", (Y, UV), size=(8, 12)), "y plane of 8 rows of 12 items"),
        (lambda: Frame("nv12", (Y, np.zeros((4, 5, 3), "u1"))), r"shape \(rows, columns, 2\)"),
        (lambda: Frame("p010", (Y, UV)), "must be uint16, not uint8"),
        (lambda: Frame("rgb", (Y,)), r"shape \(rows, columns, 3\), not \(8, 10\)"),
        (lambda: Frame("nv12", (Y, UV), matrix="srgb"), "bt601, bt709, bt2020"),
        (lambda: Frame("nv12", (Y, UV), range="tv"), "'limited' or 'full'"),
        (
            lambda: Frame.from_buffer(bytes(999), "yuyv", (4, 10), pitch=10),
            "takes 20 bytes.*not 10",
        ),
        (lambda: Frame.from_buffer(bytes(999), "nv12", (8, 10), rows=6), "at least the height, 8"),
        (lambda: Frame.from_buffer(Y[:, :4], "nv12", (2, 2)), "contiguous"),
        (lambda: to_tensor(Frame("nv12", (Y, UV)), pixel="bgr"), "contradicts"),
        (lambda: Frame("yuvj444p", (Y, Y, Y), range="limited"), "contradicts yuvj444p"),
        (lambda: to_tensor(Y, pixel="nv12", matrix="bt709"), "pass them to nl.image.Frame"),
        (lambda: to_tensor(Y, sise=3), "to_tensor: there is no keyword 'sise'"),
    ],
)
def test_planes_that_do_not_match_name_the_cause(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


@pytest.mark.parametrize("options", [{}, {"size": 16, "antialias": True}])
def test_frames_are_traced_and_pickled(options):
    frame, _ = yuv_frame(RNG(0), "nv12", (21, 30), range="full")
    expected = to_tensor(frame, **options)
    fused = nl.fuse(lambda frame: to_tensor(frame, **options)[..., ::-1] * 2)
    assert np.array_equal(fused(frame), expected[..., ::-1] * 2)
    assert np.array_equal(to_tensor(pickle.loads(pickle.dumps(frame)), **options), expected)


def test_stored_pickles_open():
    frame, step, where = pickle.loads((ROOT / "tests/data/image-v1.pickle").read_bytes())
    assert repr(frame) == "<Frame nv12 2x2, bt709, full range>"
    assert step(frame).tolist() == [[[[2, 1], [4, 3]]]]
    assert where.to_frame([0, 0]).tolist() == [2, 0]
    assert where == placement(frame, mirror=True)

    step, where = pickle.loads((ROOT / "tests/data/image-v2.pickle").read_bytes())
    assert step(np.uint16([[0, 65535]])).tolist() == [[[[0, 255]]]]
    assert where == placement((2, 4), 8, "letterbox", rotate=90)


def test_preprocessors_of_version_1_keep_their_scale_and_dtype():
    steps = pickle.loads((ROOT / "tests/data/image-v1-defaults.pickle").read_bytes())
    plain, quantised = pickle.loads(pickle.dumps(steps))
    for dtype in "u1", "u2", "f4":
        assert plain(np.array([[0, 255]], dtype)).tolist() == [[[[0, 1]]]]
    assert quantised(np.uint8([[0, 255]])).dtype == np.int8
