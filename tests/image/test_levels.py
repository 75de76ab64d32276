"""What becomes of white, of transparent pixels and of a zero point, unless one says otherwise."""

import numpy as np
import pytest
from PIL import Image

import ndlayout as nl
from ndlayout.image import Frame, Preprocessor, from_tensor, to_tensor
from tests.support.frames import noise, pillow, pixels_of

GRAY = {"pixel": "gray", "order": "gray"}
BYTES = np.uint8([[0, 100, 200, 255]])
WHOLE = {"roi": (0, 0, 4, 1)}  # which takes the sampling kernel


@pytest.mark.parametrize("options", [{}, WHOLE])
def test_white_is_1_at_any_depth(options):
    words, tens = BYTES * np.uint16(257), np.uint16([[0, 401, 802, 1023]])
    frames = [BYTES, words, Frame("gray10le", tens), Image.fromarray(words), words.astype(">u2")]
    for frame in frames:
        pixel = {} if isinstance(frame, Frame) else {"pixel": "gray"}
        tensor = to_tensor(frame, order="gray", **pixel, **options)
        assert np.abs(tensor[0, 0] - BYTES / 255).max() < 4e-4 and tensor.max() == 1
        assert np.array_equal(to_tensor(frame, dtype="u1", **pixel, **options)[0, 0], BYTES)
    mixed = to_tensor([BYTES, words], **GRAY, **options)
    assert np.allclose(mixed[0], mixed[1])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32"])
def test_an_integer_tensor_holds_the_pixels(dtype):
    for options in {"dtype": dtype}, {"out": nl.empty((1, 1, 1, 4), dtype=dtype)}:
        assert np.array_equal(to_tensor(BYTES, **GRAY, **options)[0, 0], BYTES)


def test_deep_pixels_keep_their_bits_in_a_deep_tensor():
    words = np.uint16([[0, 1, 40001, 65535]])
    assert np.array_equal(to_tensor(words, **GRAY, dtype="u2")[0, 0], words)
    luma, neutral = np.uint16([[0, 1, 601, 1023]]), np.full((1, 4), 512, "u2")
    video = Frame("yuv444p10le", (luma, neutral, neutral), range="full")
    assert np.array_equal(to_tensor(video, dtype="u2")[0, 0], luma)


def test_a_scale_or_a_small_std_is_obeyed():
    assert to_tensor(BYTES, scale=1 / 255, dtype="u1", **GRAY).ravel().tolist() == [0, 0, 1, 1]
    assert np.array_equal(to_tensor(BYTES, std=1 / 255, dtype="u1", **GRAY)[0, 0], BYTES)


@pytest.mark.parametrize(
    ("dtype", "options", "words"),
    [
        ("u1", {"dtype": "int8"}, "int8 cannot hold pixels from 0 to 255"),
        ("u1", {"dtype": "uint4"}, "uint4 cannot hold pixels"),
        ("u2", {"dtype": "int16"}, "from 0 to 65535"),
        ("u1", {"dtype": "u1", "mean": 0.45, "std": 0.224}, "4.46 apart.*quantize="),
        ("u1", {"dtype": "int8", "mean": 128}, "pass scale=1"),
        ("f4", {}, "pass scale=1 if it is 1, or scale=1/255"),
        ("f4", {"scale": 1, "background": "white"}, "how large white is"),
        ("u1", {"background": 255}, "'white', 'black' or None"),
        ("u1", {"background": "white", "order": "rgba"}, "leaves no alpha"),
    ],
)
def test_levels_that_are_not_known_or_do_not_fit_are_refused(dtype, options, words):
    for size in None, 3:
        with pytest.raises((ValueError, TypeError), match=f"to_tensor: .*{words}"):
            to_tensor(np.zeros((2, 2, 4), dtype), pixel="rgba", size=size, **options)


def test_from_tensor_has_the_same_default():
    frame = noise(np.random.default_rng(0), (3, 5, 3))
    for dtype in "u1", "i4", "f4":
        assert np.array_equal(from_tensor(to_tensor(frame, dtype=dtype))[0], frame)
    for dtype in "i1", "u2":
        with pytest.raises(ValueError, match=r"from_tensor: .*scale="):
            from_tensor(np.zeros((3, 2, 2), dtype))


@pytest.mark.parametrize(
    ("zero_point", "dtype", "expected"),
    [
        (np.uint8(0), "u1", [0, 100, 200, 255]),
        (np.zeros(1, "u1"), "u1", [0, 100, 200, 255]),
        (np.int16(-5), "i2", [-5, 95, 195, 250]),
        (-128, "i1", [-128, -28, 72, 127]),
    ],
)
def test_a_quantised_tensor_has_the_dtype_of_its_zero_point(zero_point, dtype, expected):
    options = {"quantize": (1 / 255, zero_point), **GRAY}
    for tensor in to_tensor(BYTES, **options), Preprocessor(**options)(BYTES):
        assert (tensor.dtype, tensor.ravel().tolist()) == (np.dtype(dtype), expected)
    assert to_tensor(BYTES, dtype="i4", **options).dtype == np.int32


@pytest.mark.parametrize("background", ["white", "black"])
def test_every_colour_and_alpha_is_composited_as_in_pillow(engine, background):
    colour, alpha = np.indices((256, 256), "u1")
    picture = Image.fromarray(np.dstack([colour, ~colour, colour // 2, alpha]))
    flat = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert(
        "RGB"
    )
    options = {"background": background, "dtype": "u1"}
    assert np.array_equal(pixels_of(to_tensor(picture, **options)), flat)
    gray = to_tensor(picture, order="gray", **options)
    assert np.array_equal(gray, to_tensor(flat, order="gray", **options))
    small = to_tensor(picture, size=(40, 50), antialias=True, **options)
    assert np.array_equal(pixels_of(small), pillow(flat, (40, 50), "bilinear"))
    deep = np.asarray(picture) * np.uint16(257)
    assert np.array_equal(pixels_of(to_tensor(deep, pixel="rgba", **options)), flat)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB", "L"])
def test_black_text_on_a_transparent_png(tmp_path, mode):
    has_alpha = mode[-1] == "A"
    picture = Image.new(mode, (8, 8), 0 if has_alpha else 1)
    if mode == "P":
        picture.putpalette([0, 0, 0, 1, 1, 1])
    picture.paste(Image.new("L", (4, 8)).convert(mode))
    key = {} if has_alpha else {"transparency": picture.getpixel((7, 0))}
    picture.save(tmp_path / "text.png", **key)
    config = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 8, "width": 8}}
    with Image.open(tmp_path / "text.png") as opened:
        row = Preprocessor.from_config(config)(opened)[0, 0, 0]
    assert np.allclose(row, [-1] * 4 + [1] * 4)
