"""PIL images and files as frames."""

import io
import struct
import tracemalloc
import weakref
import zlib

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pytest

from ndlayout.image import Preprocessor, placement, to_tensor
from tests.support.frames import noise, pillow, pixels_of

RAW = {"antialias": True, "resample": "bicubic", "scale": 1}


@pytest.fixture
def small_blocks(monkeypatch):
    """So that Pillow splits small pictures too."""
    before = PIL.Image.core.get_block_size()
    PIL.Image.core.set_block_size(8192)
    monkeypatch.setattr("ndlayout.image._pillow.STRIP_BYTES", 4096)
    yield
    PIL.Image.core.set_block_size(before)


def peak_bytes(call, *args, **options):
    call(*args, **options)
    tracemalloc.start()
    call(*args, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("size", [(1000, 900), (3000, 2000)])
def test_an_image_is_not_copied_whole(size):
    assert peak_bytes(to_tensor, PIL.Image.new("RGB", size), size=50, **RAW) < 200_000


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P", "1", "CMYK", "LA", "RGBX"])
def test_every_mode_in_one_block_or_several(mode, small_blocks, engine):
    rng = np.random.default_rng(len(mode))
    for shape, size in ((20, 30), (9, 11)), ((801, 70), (50, 33)), ((90, 700), (80, 100)):
        image = PIL.Image.fromarray(noise(rng, (*shape, 3))).convert(mode)
        frame = np.asarray(image.convert("RGB"))
        assert np.array_equal(pixels_of(to_tensor(image, scale=1)), frame)
        actual = pixels_of(to_tensor(image, size=size, **RAW))
        assert np.array_equal(actual, pillow(frame, size, "bicubic"))
        options = {"size": 9, "shortest_edge": 12, "backend": "torchvision", **RAW}
        assert np.array_equal(
            to_tensor([image, frame], **options), to_tensor([frame] * 2, **options)
        )


def test_images_in_the_memory_of_others():
    frame = noise(np.random.default_rng(0), (9, 11, 4)).copy()
    for image in PIL.Image.fromarray(frame), PIL.Image.fromarray(frame[..., 0].copy()):
        for image.readonly in 1, 0:
            assert np.array_equal(pixels_of(to_tensor(image, scale=1))[..., 0], frame[..., 0])


def test_a_change_to_an_image_or_a_file_is_seen(tmp_path):
    image, path = PIL.Image.new("RGB", (9, 9)), tmp_path / "a.png"
    for level in 1, 2, 3, 4:
        image.paste((level,) * 3, (0, 0, 9, 9))
        image.save(path)
        for given in image, str(path), path, path.read_bytes(), [str(path)]:
            assert np.unique(to_tensor(given, size=4, scale=1)).tolist() == [level]


def test_files_are_turned_by_their_exif_tag():
    frame, file = noise(np.random.default_rng(0), (5, 8, 3)), io.BytesIO()
    (exif := PIL.Image.Exif())[0x0112] = 6
    PIL.Image.fromarray(frame).save(file, "PNG", exif=exif)
    for given, exif, turns in (
        (file.getvalue(), None, -1),
        (file.getvalue(), False, 0),
        (PIL.Image.open(file), None, 0),
        (PIL.Image.open(file), True, -1),
    ):
        assert np.array_equal(
            pixels_of(to_tensor(given, exif=exif, scale=1)), np.rot90(frame, turns)
        )


def test_a_files_alpha_counts_if_a_background_is_asked_for():
    PIL.Image.new("RGBA", (40, 40)).save(file := io.BytesIO(), "PNG")
    for name in "CLIP", "Qwen2VL":
        config = {"image_processor_type": f"{name}ImageProcessor", "do_normalize": False}
        step = Preprocessor.from_config(config)
        assert step(file.getvalue()).max() == 0
        assert step(file.getvalue(), background="white").min() == 1


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_file_past_pillows_limit_is_refused_undecoded(side):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0))
    with pytest.raises(ValueError, match=r"more pixels than Pillow's limit.*MAX_IMAGE_PIXELS"):
        to_tensor(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))


def test_files_that_cannot_be_read(tmp_path):
    PIL.Image.fromarray(noise(np.random.default_rng(0), (50, 50, 3))).save(
        path := tmp_path / "a.png"
    )
    with pytest.raises(ValueError, match="is damaged"):
        to_tensor(path.read_bytes()[:2000])
    with pytest.raises(FileNotFoundError, match="nothing is downloaded"):
        to_tensor(tmp_path / "b.png")


def test_a_files_size_is_that_of_its_turned_picture(tmp_path):
    (exif := PIL.Image.Exif())[0x0112] = 6
    PIL.Image.new("RGB", (90, 60)).save(path := tmp_path / "a.jpg", exif=exif)
    step = Preprocessor.from_config({"image_processor_type": "DetrImageProcessor"})
    assert step.placement(path).size == step(path).shape[2:] == (1200, 800)
    assert step.placement(path, exif=False).size == (800, 1200)
    with PIL.Image.open(path) as image:
        assert step.placement(image, exif=True).size == (1200, 800)
    assert placement(path, 9).to_frame([9, 9]).tolist() == [60, 90]


def test_a_list_of_files_is_not_decoded_all_at_once(tmp_path, monkeypatch):
    rng, files = np.random.default_rng(0), [io.BytesIO() for _ in range(7)]
    for number, file in enumerate(files):
        PIL.Image.fromarray(noise(rng, (60 + 9 * number, 80, 3))).save(file, "PNG")
    monkeypatch.setattr("ndlayout.image._rendering._WAITING_BYTES", 30_000)
    decoded, alive, load = [], [], PIL.PngImagePlugin.PngImageFile.load_end

    def counted(image):
        decoded.append(weakref.ref(image))
        alive.append(sum(ref() is not None for ref in decoded))
        load(image)

    monkeypatch.setattr(PIL.PngImagePlugin.PngImageFile, "load_end", counted)
    for name in "Qwen2VL", "Siglip2", "LlavaNext", "SmolVLM":
        step = Preprocessor.from_config({"image_processor_type": f"{name}ImageProcessor"})
        alone = np.concatenate([np.ravel(step(file)) for file in files])
        decoded.clear()
        together = np.ravel(step(files))
        assert len(decoded) == len(files)
        assert np.array_equal(together[together != 0], alone[alone != 0])
    assert max(alive) <= 2


def test_a_list_of_files_gives_what_each_does():
    rng, files = np.random.default_rng(0), [io.BytesIO() for _ in range(3)]
    for file, shape in zip(files, [(90, 200), (300, 41), (20, 20)]):
        PIL.Image.fromarray(noise(rng, (*shape, 3))).save(file, "PNG")
    for fit in "stretch", "letterbox", "crop":
        options = {"size": (21, 30), "fit": fit, **RAW}
        alone = np.concatenate([to_tensor(file, **options) for file in files])
        assert np.array_equal(to_tensor(files, **options), alone)


def test_an_animation_is_no_frame_of_a_video():
    frames = [PIL.Image.new("L", (30, 30), level) for level in (0, 99)]
    frames[0].save(file := io.BytesIO(), "GIF", append_images=frames[1:])
    step = Preprocessor.from_config({"image_processor_type": "Qwen2VLImageProcessor"})
    for videos in file, [file], PIL.Image.open(file):
        with pytest.raises(TypeError, match="decode it first"):
            step.inputs(videos=videos)
