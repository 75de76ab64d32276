"""FFmpeg's pixel formats and PyAV's frames, against FFmpeg's own conversions."""

import io
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from ndlayout.image import Frame, placement, to_tensor
from ndlayout.image._formats import FORMATS
from tests.support.frames import pixels_of

FFMPEG = {"i420": "yuv420p", "p010": "p010le", "rgb": "rgb24", "bgr": "bgr24"}
FFMPEG |= {name: f"{name}422" for name in ("yuyv", "uyvy", "yvyu")}
NAMES = sorted({FFMPEG.get(name, name) for name in FORMATS} & set(av.video.format.names))
NAMES += ["yuvj420p", "yuvj422p", "yuvj440p", "yuvj444p", "rgb48be", "gray16be", "yuv420p10be"]
COMMON = "yuv420p10le", "yuvj422p", "nv42", "p216le", "bgr0", "argb", "gbrp", "rgb48le"
COLOURS = np.random.default_rng(0).integers(0, 256, (2, 3, 4), "u1")
COLOURS[0, :2] = [255] * 4, [0] * 4
MIDDLES = np.s_[8::16, 8::16]


def patches(name, **options):
    """Of 16 x 16, whose middles no chroma filter changes. The last ones are cut to odd sizes."""
    pixels = COLOURS.repeat(16, 0).repeat(16, 1)[:31, :46].copy()
    picture = av.VideoFrame.from_ndarray(pixels, "rgba")
    if name.endswith("422"):  # FFmpeg's direct way to these is rough
        picture = picture.reformat(format="yuv422p", **options)
    return picture.reformat(format=name, **options)


def assert_shows_the_colours(frame, **options):
    order = options.get("order", "rgb")
    expected = COLOURS[..., ["rgba".index(name) for name in order]]
    actual = pixels_of(to_tensor(frame, **options))[MIDDLES] * 255
    assert np.abs(actual - expected).max() <= 2


@pytest.mark.parametrize("name", NAMES)
def test_every_format(monkeypatch, name):
    monkeypatch.setenv("NDLAYOUT_ENGINE", "numpy")  # which has nothing to compile
    video = patches(name)
    if name.startswith("gray"):
        luma = COLOURS[..., :3] @ (0.299, 0.587, 0.114)
        assert np.abs(pixels_of(to_tensor(video))[MIDDLES][..., 0] * 255 - luma).max() <= 1
        return
    has_alpha = any(component.is_alpha for component in video.format.components)
    for order in ["rgb", "bgr", "rgba", "bgra"] if has_alpha else ["rgb", "bgr"]:
        assert_shows_the_colours(video, order=order)
        assert_shows_the_colours(video, order=order, roi=(0, 0, 46, 31))


@pytest.mark.parametrize("name", [*COMMON, "yuv440p", "yuva444p12le", "0rgb", "gray10le"])
def test_kernels_read_them_as_numpy_does(jit, monkeypatch, name):
    video, rng = av.VideoFrame(37, 21, name), np.random.default_rng(0)
    for plane in video.planes:
        plane.update(rng.bytes(plane.buffer_size))
    order = "rgba" if name == "argb" else "bgr"
    calls = [{}, {"size": (9, 50), "rotate": 90}, {"size": (9, 11), "antialias": True}]
    tensors = [to_tensor(video, order=order, **options) for options in calls]
    monkeypatch.setenv("NDLAYOUT_ENGINE", "numpy")
    for tensor, options in zip(tensors, calls):
        assert np.allclose(tensor, to_tensor(video, order=order, **options), atol=1e-5)


@pytest.mark.parametrize("name", [*COMMON, "yuvj420p", "yuv422p", "yuv444p", "gray16le"])
def test_raw_video_is_a_buffer(name):
    video, encoder = patches(name), av.CodecContext.create("rawvideo", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 46, 31, name
    (packet,) = encoder.encode(video)
    assert np.array_equal(
        to_tensor(Frame.from_buffer(bytes(packet), name, (31, 46))), to_tensor(video)
    )


@pytest.mark.parametrize(
    "name", ["yuvj420p", "yuv422p", "yuv420p10le", "argb", "rgb48le", "gray16le"]
)
def test_the_arrays_of_pyav(name):
    video = patches(name).reformat(height=32)
    assert np.array_equal(to_tensor(video.to_ndarray(), pixel=name), to_tensor(video))


@pytest.mark.parametrize("name", ["yuv420p", "yuv422p10le"])
@pytest.mark.parametrize("span", ["MPEG", "JPEG"])
@pytest.mark.parametrize("colorspace", av.video.reformatter.Colorspace)
def test_a_video_frame_brings_its_matrix_and_range(name, span, colorspace):
    assert_shows_the_colours(patches(name, dst_colorspace=colorspace, dst_color_range=span))


def test_a_decoded_file():
    video, file = patches("yuv444p", dst_colorspace="ITU709", dst_color_range="JPEG"), io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("ffv1", width=46, height=31, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
        container.mux([*stream.encode(video), *stream.encode()])
    with av.open(io.BytesIO(file.getvalue())) as container:
        (decoded,) = container.decode()
    assert_shows_the_colours(decoded)
    assert to_tensor([decoded, video], size=8).shape == (2, 3, 8, 8)
    assert placement(decoded, 8) == placement((31, 46), 8)


@pytest.mark.parametrize("name", ["yuv420p", "yuv444p10le", "bgr24"])
def test_a_negative_line_size(name):
    video, graph = patches(name).reformat(height=32), av.filter.Graph()
    source = graph.add_buffer(width=46, height=32, format=name, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).configure()
    graph.push(video)
    flipped = graph.pull()
    assert flipped.planes[0].line_size < 0
    for options in {}, {"roi": (0, 0, 46, 32)}, {"size": (32, 20), "antialias": True}:
        expected = np.asarray(to_tensor(video, **options))[:, :, ::-1]
        for frame in flipped, Frame(name, flipped.planes, matrix="bt601", range="limited"):
            assert np.array_equal(to_tensor(frame, **options), expected)


def test_what_is_not_known_of_a_video_frame_is_refused():
    video = patches("yuv420p")
    with pytest.raises(ValueError, match="pass the VideoFrame itself"):
        Frame("yuv420p", video.planes, matrix="bt709")
    with pytest.raises(ValueError, match="contradicts"):
        to_tensor(video, pixel="bgr")
    with pytest.raises(ValueError, match=r"rgb565le cannot be read; .*reformat"):
        to_tensor(patches("rgb565le"))
    video.colorspace = 8  # YCgCo
    with pytest.raises(ValueError, match="colorspace 8"):
        to_tensor(video)


def test_pyav_is_not_imported():
    code = "import sys, numpy, ndlayout as nl; nl.image.to_tensor(numpy.zeros((2, 2, 3), 'u1'))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'av' not in sys.modules"], check=True)
