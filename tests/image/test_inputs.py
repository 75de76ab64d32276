"""A model's inputs, against Pillow and NumPy. tests/processors holds them against transformers."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import ndlayout as nl
from ndlayout.image import Frame, Preprocessor, to_tensor
from tests.support.frames import noise, pillow

RAW = {"do_rescale": False, "do_normalize": False}


def model(name, **config):
    return Preprocessor.from_config({"image_processor_type": f"{name}ImageProcessor", **config})


def patches(frames, patch, merge, depth):
    """Qwen's order, of frames with their channels last."""
    frames = np.stack([*frames, *[frames[-1]] * (-len(frames) % depth)])
    height, width = frames.shape[1:3]
    unit = patch * merge
    cut = frames.reshape(-1, depth, height // unit, merge, patch, width // unit, merge, patch, 3)
    return cut.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * depth * patch * patch)


def ragged(rng, count, most=150):
    return [noise(rng, (*rng.integers(5, most, 2), 3), spare=rng.integers(2)) for _ in range(count)]


def check_qwen(seed, patch, merge, depth, dtype):
    rng = np.random.default_rng(seed)
    step = model("Qwen2VL", patch_size=patch, merge_size=merge, temporal_patch_size=depth, **RAW)
    for _ in range(4):
        frames, most = ragged(rng, rng.integers(1, 5)), int(rng.integers(4000, 20000))
        made = step.inputs(frames, max_pixels=most, dtype=dtype, return_tensors="np")
        sizes = (made["image_grid_thw"][:, 1:] * patch).tolist()
        resized = (pillow(frame, size, "bicubic") for frame, size in zip(frames, sizes))
        expected = np.concatenate([patches([one], patch, merge, depth) for one in resized])
        assert made["pixel_values"].dtype == dtype
        assert np.array_equal(made["pixel_values"].astype("f4"), expected)
        assert (
            sum(step.tokens(f.shape, max_pixels=most) for f in frames) == len(expected) // merge**2
        )


@pytest.mark.parametrize(
    "case", [(14, 2, 2, "float32"), (16, 2, 2, "bfloat16"), (5, 3, 1, "uint8")]
)
def test_a_ragged_batch_in_patch_order(cpu, case):
    check_qwen(len(cpu), *case)


@pytest.mark.parametrize("threads", [1, 5])
def test_numpy_and_any_number_of_threads_agree(engine, threads):
    nl.set_num_threads(threads)
    check_qwen(threads, 14, 2, 2, "float32")


def test_a_ragged_batch_is_one_launch(jit):
    frames = ragged(np.random.default_rng(0), 70)
    for call in model("Qwen2VL").inputs, model("Siglip2").inputs, model("Pixtral"), model("CLIP"):
        assert nl.explain(call, frames[:9]).engines == ("jit",)
    many = np.asarray(model("Qwen2VL")(frames))
    assert np.array_equal(many, np.concatenate([model("Qwen2VL")(frame) for frame in frames]))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_an_odd_video_repeats_its_last_frame(engine, count):
    video = noise(np.random.default_rng(count), (count, 56, 84, 3))
    step = model("Qwen2VL", min_pixels=1, **RAW)
    mixed = [PIL.Image.fromarray(f) if n % 2 else f for n, f in enumerate(video)]
    for videos in video, list(video), iter(video), [video], mixed, np.moveaxis(video, -1, 1):
        made = step.inputs(videos=videos)
        assert made["video_grid_thw"].tolist() == [[-(-count // 2), 4, 6]]
        assert np.array_equal(made["pixel_values_videos"], patches(video, 14, 2, 2))


def check_siglip2(patch):
    frames = ragged(np.random.default_rng(patch), 3)
    step = model("Siglip2", patch_size=patch, max_num_patches=50)
    made = step.inputs(frames, return_tensors="np")
    for frame, values, mask, (rows, columns) in zip(frames, *made.values()):
        pixels = pillow(frame, (rows * patch, columns * patch), "bilinear")
        cut = (
            pixels.reshape(rows, patch, columns, patch, 3)
            .swapaxes(1, 2)
            .reshape(rows * columns, -1)
        )
        assert np.abs(values[: len(cut)] - (cut / 127.5 - 1)).max() < 1e-6
        assert not values[len(cut) :].any()
        assert mask.tolist() == [1] * len(cut) + [0] * (50 - len(cut))


@pytest.mark.parametrize("patch", [16, 7])
def test_interleaved_patches_are_padded_with_zeros(cpu, patch):
    check_siglip2(patch)


def test_interleaved_patches_on_either_engine(engine):
    check_siglip2(16)


def test_tiles_with_borders(engine):
    grids = [[24, 48], [48, 24], [48, 48]]
    step = model("LlavaNext", size=24, crop_size=24, image_grid_pinpoints=grids, **RAW)
    rng = np.random.default_rng(0)
    wide, square = noise(rng, (9, 100, 3)), noise(rng, (70, 70, 3))
    values = np.moveaxis(np.asarray(step([wide, square])), 2, -1)
    canvas = np.pad(pillow(wide, (5, 48), "bicubic"), ((9, 10), (0, 0), (0, 0)))
    tiles = [pillow(wide, (24, 24), "bicubic"), canvas[:, :24], canvas[:, 24:]]
    assert np.array_equal(values[0], [*tiles, *np.zeros((2, 24, 24, 3))])
    assert np.array_equal(values[1, 3], pillow(square, (48, 48), "bicubic")[24:, :24])


def test_formats_may_differ_within_a_batch(engine):
    rng, step = np.random.default_rng(0), model("Detr", size=20, max_size=30)
    rgb = noise(rng, (30, 40, 3))
    nv12 = Frame.from_buffer(noise(rng, (60 * 3 // 2 * 32,)), "nv12", (60, 32))
    batch = [
        rgb,
        rgb[..., 0],
        PIL.Image.fromarray(rgb),
        nv12,
        torch.from_numpy(rgb.copy()).permute(2, 0, 1),
    ]
    made = step.inputs(batch, return_tensors="np")
    for frame, values, mask in zip(batch, made["pixel_values"], made["pixel_mask"]):
        alone = np.asarray(step(frame))[0]
        height, width = alone.shape[1:]
        assert np.array_equal(values[:, :height, :width], alone)
        assert mask.sum() == mask[:height, :width].sum() == height * width
        assert not values[:, mask == 0].any()
    bgr = step(rgb[..., ::-1], pixel="bgr", order="bgr")
    assert np.array_equal(bgr[:, ::-1], step(rgb))


@pytest.mark.parametrize(
    ("name", "images", "words"),
    [
        ("Qwen2VL", [], "the list is empty"),
        ("Idefics3", [[], []], "the list is empty"),
        ("Qwen2VL", np.zeros((5, 1005, 3), "u1"), "aspect ratio of 201"),
        ("Pixtral", np.zeros((2, 9000, 3), "u1"), "would become 0 by 1024"),
        ("Qwen2VL", np.zeros((3, 50, 3), "u1"), "does not say where its 1, 3 or 4 channels are"),
        ("Qwen2VL", np.zeros((9, 9, 3), "f4"), "float32 has no one meaning"),
        ("Qwen2VL", np.zeros((9, 9, 3), "u2"), "uint16 has no one meaning"),
        ("Qwen2VL", PIL.Image.new("I;16", (9, 9)), "scale it to 8 bits"),
        ("Qwen2VL", PIL.Image.new("RGB", (0, 9)), "is empty"),
        ("Qwen2VL", 3, "not int"),
        ("Qwen2VL", b"GIF", "3 bytes, is none of JPEG"),
        (
            "GLPN",
            [np.zeros((n, 40, 3), "u1") for n in (40, 80)],
            r"sizes \[\(32, 32\), \(64, 32\)\]",
        ),
    ],
)
def test_what_is_no_batch_is_named(name, images, words):
    with pytest.raises((ValueError, TypeError), match=f"inputs: .*{words}"):
        model(name).inputs(images)


def test_other_refusals(tmp_path, monkeypatch):
    frame = np.zeros((60, 60, 3), "u1")
    with pytest.raises(ValueError, match="too large"):
        model("CLIP", do_center_crop=False).inputs(PIL.Image.new("RGB", (1, 100_000)))
    with pytest.raises(ValueError, match="no whole number of patches"):
        model("Qwen2VL", do_resize=False).inputs(frame)
    with pytest.raises(TypeError, match="takes no fit="):
        model("Qwen2VL")(frame, fit="crop")
    with pytest.raises(TypeError, match=r"no keyword 'max_pixel'.*max_pixels"):
        model("Qwen2VL").inputs(frame, max_pixel=3)
    with pytest.raises(ValueError, match="size=99 has two meanings"):
        model("CLIP").inputs(frame, size=99)
    with pytest.raises(TypeError, match="videos are not known"):
        model("CLIP").inputs(videos=[frame])
    with pytest.raises(ValueError, match="they need one"):
        model("Qwen2VL").inputs(videos=[frame, frame[1:]])
    with pytest.raises(ValueError, match="number of tokens is not known"):
        model("CLIP").tokens((9, 9))
    with pytest.raises(TypeError, match="no exported form"):
        nl.export(tmp_path / "a", frame, function=model("Detr"))
    with pytest.raises(TypeError, match="several times"):
        model("LlavaNext").placement(frame)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="return_tensors='pt' needs torch: pip install torch"):
        model("CLIP").inputs(frame, return_tensors="pt")


def test_a_folder_is_read_as_transformers_reads_it(tmp_path):
    def write(name, **config):
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
        return Preprocessor.from_config(tmp_path)

    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl"}')
    step = write("preprocessor_config", do_resize=True, patch_size=16, a_new_key=[1])
    assert (step.tokens((320, 320)), step.tokens((640, 640), frames=4)) == (100, 2 * 13 * 13)
    size = {"shortest_edge": 1, "longest_edge": 10**7}
    assert write("video_preprocessor_config", size=size).tokens((640, 640), frames=4) == 800
    assert write("processor_config", image_seq_length=9).tokens((320, 320)) == 100
    nested = {"do_resize": True, "patch_size": 8}
    assert write("processor_config", image_processor=nested).tokens((320, 320)) == 400


def test_the_latest_budget_counts():
    step = Preprocessor.from_config(
        {"image_processor_type": "Qwen2VLImageProcessor"}, max_pixels=7840
    )
    assert step.tokens((280, 280)) == 9
    assert step.tokens((280, 280), size={"shortest_edge": 1, "longest_edge": 10**6}) == 100
    assert step.tokens((280, 280), frames=2, do_sample_frames=False) == 9
    with pytest.raises(ValueError, match="choose them first"):
        step.tokens((280, 280), frames=2, do_sample_frames=True)


def test_overrides_can_mend_a_config():
    config, frame = (
        {"image_processor_type": "ViTImageProcessor", "resample": 0},
        np.ones((9, 9, 3), "u1"),
    )
    for resample in 3, "bicubic":
        step = Preprocessor.from_config(config, resample=resample, backend="pil")
        assert step.settings["resample"] == "bicubic"
        assert step.inputs(frame, size=12)["pixel_values"].shape == (1, 3, 12, 12)
    assert model("Detr")(frame[:5], max_size=900).shape == (1, 3, 500, 900)


def test_a_detectors_placement():
    where = model("Sam").placement((300, 400))
    assert (where.size, where.offset) == ((768, 1024), (0, 0))
    assert np.allclose(where.to_frame([512, 384, 1024, 1024], clip=True), [200, 150, 400, 300])
    padded = model("Llava", do_pad=True).placement((100, 200))
    assert np.allclose(padded.to_tensor([0, 0, 200, 100]), [0, 56, 224, 168])


def test_a_model_without_a_processor_has_only_pixel_values():
    frame, step = noise(np.random.default_rng(0), (9, 9, 3)), Preprocessor(size=4)
    assert np.array_equal(step.inputs([frame])["pixel_values"], to_tensor(frame, size=4))
    assert model("CLIP").inputs(frame, layout="nhwc")["pixel_values"].physical.shape[-1] == 3


def test_pickles_of_version_3_open():
    stored = pickle.loads((Path(__file__).parents[1] / "data" / "image-v3.pickle").read_bytes())
    assert np.array_equal(stored["plain"](stored["frame"]), stored["tensor"])
    made = stored["qwen"].inputs(stored["frame"], videos=[stored["frame"]])
    assert made.keys() == stored["inputs"].keys()
    assert all(np.array_equal(made[key], values) for key, values in stored["inputs"].items())
    assert stored["placement"].to_frame([99, -9], clip=True).tolist() == [12, 0]
