"""`Preprocessor.inputs` against transformers' own processors, on both of its back ends."""

import copy
import io
import json
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from ndlayout.image import Preprocessor

pytestmark = pytest.mark.filterwarnings("ignore")
both_back_ends = pytest.mark.parametrize("backend", ["pillow", "torchvision"])
MODELS = {}
for model_type, classes in IMAGE_PROCESSOR_MAPPING_NAMES.items():
    class_name = (classes.get("torchvision") or classes["pil"]).removesuffix("Pil")
    MODELS.setdefault(class_name.removesuffix("ImageProcessor"), []).append(model_type)

PINPOINTS = [[64, 128], [128, 64], [128, 128], [192, 64]]
CHANGES = {
    "Qwen2VL": [
        {"min_pixels": 100_000, "max_pixels": 200_000},
        {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
        {"patch_size": 5, "merge_size": 3, "temporal_patch_size": 3, "max_pixels": 90_000},
        {"patch_size": 70, "merge_size": 1, "temporal_patch_size": 1, "resample": 1},
    ],
    "Gemma3": [
        {"size": 896},
        {
            "do_pan_and_scan": True,
            "pan_and_scan_min_crop_size": 100,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        },
    ],
    "Siglip2": [{"max_num_patches": 1024}, {"patch_size": 14, "max_num_patches": 77}],
    "Pixtral": [
        {"size": {"longest_edge": 1540}, "patch_size": 28},
        {"size": {"height": 200, "width": 300}, "patch_size": {"height": 8, "width": 12}},
    ],
    "Llava": [{"do_pad": True}, {"do_pad": True, "size": 336, "crop_size": 300}],
    "LlavaNext": [
        {"size": 336, "crop_size": 336},
        {"size": 64, "crop_size": 64, "image_grid_pinpoints": PINPOINTS},
        {"size": 80, "crop_size": 64, "image_grid_pinpoints": PINPOINTS},
    ],
    "Idefics3": [
        {"do_image_splitting": False},
        {"do_resize": False},
        {"size": {"longest_edge": 333}, "max_image_size": {"longest_edge": 100}, "resample": 2},
    ],
    "SmolVLM": [{"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}}],
    "GotOcr2": [
        {"crop_to_patches": True, "size": 448},
        {"crop_to_patches": True, "min_patches": 2, "max_patches": 6, "size": [60, 90]},
    ],
    "Sam": [
        {"pad_size": None},
        {"size": {"longest_edge": 333}, "pad_size": {"height": 340, "width": 350}},
    ],
    "Sam2": [{"size": 301}],
    "Detr": [
        {"size": 300, "max_size": 401},
        {"size": {"max_height": 300, "max_width": 200}, "pad_size": {"height": 320, "width": 320}},
        {"size": 300, "pad_and_return_pixel_mask": False},
    ],
    "RTDetr": [
        {"size": {"max_height": 320, "max_width": 320}, "do_pad": True, "do_normalize": True}
    ],
    "DINOv3ViT": [{"size": 518, "resample": 3}, {"do_center_crop": True, "crop_size": 231}],
    "CLIP": [{"size": 201, "crop_size": 224}, {"do_resize": False}],
    "ConvNext": [{"size": 224}],
    "DPT": [
        {"keep_aspect_ratio": True, "ensure_multiple_of": 14, "size": 518},
        {"do_resize": False, "do_pad": True, "size_divisor": 14},
    ],
    "PoolFormer": [{"crop_pct": None}, {"size": [200, 300], "crop_pct": 0.95}],
    "EfficientNet": [{"include_top": False}, {"do_normalize": False}],
    "Mask2Former": [{"size": 384, "max_size": 2560}, {"max_size": 900, "size_divisor": 0}],
    "Yolos": [{"size": 512, "max_size": 864, "default_to_square": True}],
}
# For every processor, whether or not it reads them.
COMMON = [
    {
        "resample": 1,
        "image_mean": [0.1, 0.2, 0.9],
        "image_std": [0.5, 0.25, 2],
        "do_normalize": True,
    },
    {"do_center_crop": True, "crop_size": {"height": 97, "width": 403}, "do_normalize": False},
    {"do_pad": True, "rescale_factor": 0.01},
]


def theirs(name, backend, config):
    kinds = [f"{name}ImageProcessor{'Pil' if backend == 'pillow' else ''}", f"{name}ImageProcessor"]
    return next(getattr(transformers, k) for k in kinds if hasattr(transformers, k))(
        **copy.deepcopy(config)
    )


def ours(name, backend, config):
    config = config | {"image_processor_type": f"{name}ImageProcessor"}
    return Preprocessor.from_config(config, backend=backend)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, wanted in expected.items():
        if isinstance(wanted, list):
            assert actual[key] == wanted, key
            continue
        made, wanted = np.asarray(actual[key]), np.asarray(wanted)
        assert made.shape == wanted.shape, key
        assert made.dtype == wanted.dtype or wanted.dtype == np.uint8, key
        assert np.abs(made - wanted).max() < 1e-5, key


def compare(step, processor, batches):
    """How many of them transformers takes."""
    count = 0
    for batch in batches:
        try:
            expected = processor(batch, return_tensors="pt")
        except (ValueError, RuntimeError, TypeError, ZeroDivisionError):
            continue
        assert_same(step.inputs(batch), expected)
        count += 1
    return count


@both_back_ends
@pytest.mark.parametrize("name", MODELS)
def test_every_processor_matches_or_is_refused_by_name(name, backend, photographs, oddities):
    try:
        step = ours(name, backend, {})
    except ValueError as refusal:
        assert f"'{name}ImageProcessor' cannot be honoured" in str(refusal)
        return
    singles = [[picture] for picture in photographs]
    assert compare(step, theirs(name, backend, {}), [*singles, photographs]) >= 4
    config = {"do_convert_rgb": True}
    batches = [[picture] for picture in oddities] + [oddities[:4]]
    assert compare(ours(name, backend, config), theirs(name, backend, config), batches) >= 4
    for config in COMMON:
        try:
            step = ours(name, backend, config)
        except ValueError as refusal:
            assert any(key in str(refusal) for key in ("crop_size", "crop_pct", "do_center_crop"))
        else:
            compare(step, theirs(name, backend, config), [photographs[:1], photographs[3:]])


@pytest.mark.parametrize("name", MODELS)
def test_a_models_type_finds_its_own_processor_or_none(name, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"do_resize": true}')
    for model in MODELS[name]:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model}))
        try:
            step = Preprocessor.from_config(tmp_path)
        except ValueError as refusal:
            assert f"{model!r} cannot be honoured" in str(refusal)
        else:
            assert type(step.for_transformers()).__name__.startswith(f"{name}ImageProcessor")


@both_back_ends
@pytest.mark.parametrize(("name", "config"), [(n, c) for n, some in CHANGES.items() for c in some])
def test_changed_settings(name, config, backend, photographs, oddities):
    config = config | {"do_convert_rgb": True}
    step, processor = ours(name, backend, config), theirs(name, backend, config)
    batches = [*([picture] for picture in photographs), photographs, oddities]
    assert compare(step, processor, batches) >= 5
    saved = Preprocessor.from_config(json.loads(processor.to_json_string()), backend=backend)
    assert compare(pickle.loads(pickle.dumps(saved)), processor, batches[:1])
    alone = np.asarray(step(photographs[1]))
    assert np.array_equal(alone, step.inputs(photographs[1])["pixel_values"])


@both_back_ends
@pytest.mark.parametrize("name", [n for n in MODELS if n in CHANGES])
def test_the_stand_in(name, backend, photographs):
    processor = theirs(name, backend, config := CHANGES[name][0])
    stand_in = pickle.loads(pickle.dumps(ours(name, backend, config).for_transformers()))
    assert isinstance(stand_in, type(processor))
    assert stand_in.to_dict() == processor.to_dict()
    for options in {}, {"image_std": [1.0, 2.0, 3.0]}:
        made, wanted = (
            p(photographs[0], return_tensors="pt", **options) for p in (stand_in, processor)
        )
        assert isinstance(made["pixel_values"], torch.Tensor)
        assert_same(made, wanted)


def test_the_stand_in_keeps_the_steps_settings(tmp_path, oddities):
    config = {"image_processor_type": "CLIPImageProcessor"}
    options = {"mean": 0.5, "std": 0.25, "resample": "lanczos", "background": "white"}
    step = Preprocessor.from_config(config, **options)
    oddities[0].save(path := tmp_path / "clear.png")
    assert_same(step.for_transformers()(str(path)), step.inputs(path))
    step.for_transformers().save_pretrained(tmp_path)
    assert compare(step, transformers.CLIPImageProcessorPil.from_pretrained(tmp_path), oddities[:1])
    with pytest.raises(TypeError, match="cannot keep order="):
        Preprocessor.from_config(config, order="bgr").for_transformers()


@both_back_ends
def test_arrays_and_tensors(backend, oddities):
    step, processor = ours("Qwen2VL", backend, {}), theirs("Qwen2VL", backend, {})
    rgba, gray = np.array(oddities[0]), np.array(oddities[2])
    planar = torch.from_numpy(rgba[..., :3]).permute(2, 0, 1).contiguous()
    batches = [
        rgba,
        rgba[..., :3],
        gray[..., None],
        planar,
        planar.expand(2, -1, -1, -1),
        [rgba, rgba[::2]],
    ]
    assert compare(step, processor, batches) == len(batches)


@pytest.mark.parametrize("name", ["Qwen2VL", "CLIP", "DINOv3ViT"])
def test_floats(name, photographs):
    config, floats = {"do_rescale": False}, np.float32(photographs[1]) / 255
    assert compare(ours(name, "torchvision", config), theirs(name, "torchvision", config), [floats])


@both_back_ends
@pytest.mark.parametrize("name", ["Qwen2VL", "CLIP", "LlavaNext", "DINOv3ViT", "Idefics3"])
def test_pictures_that_pillow_holds_in_blocks(name, backend, photographs, oddities):
    config = {"do_convert_rgb": True}
    step, processor = ours(name, backend, config), theirs(name, backend, config)
    large = [photographs[2].resize((3001, 1703)), oddities[0].resize((1500, 3333))]
    assert compare(step, processor, large) == 2
    for picture in large:
        wanted = processor(picture, return_tensors="np")["pixel_values"]
        assert np.abs(np.asarray(step(picture)) - wanted).max() < 1e-5


def test_prompts_with_several_pictures(photographs):
    config = {"return_row_col_info": True, "size": {"longest_edge": 728}}
    prompts = [photographs[:2], [], photographs[4:]]
    assert compare(
        ours("Idefics3", "pillow", config), theirs("Idefics3", "pillow", config), [prompts]
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_files(orientation, tmp_path, photographs, oddities):
    (keyed := photographs[0].quantize(8)).info["transparency"] = 1
    (exif := PIL.Image.Exif())[0x0112] = orientation
    for name in "Qwen2VL", "CLIP":
        step, processor = ours(name, "pillow", {}), theirs(name, "pillow", {})
        for picture, path in (
            (photographs[0], tmp_path / "a.jpg"),
            (oddities[0], tmp_path / "a.png"),
            (keyed, tmp_path / "b.png"),
            (photographs[0], tmp_path / "a.tiff"),
            (photographs[0], tmp_path / "a.webp"),
        ):
            picture.save(path, exif=exif)
            wanted = processor(str(path), return_tensors="pt")
            for given in path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()):
                assert_same(step.inputs(given), wanted)
                assert_same({"": step(given)}, {"": wanted["pixel_values"]})
            assert compare(step, processor, [PIL.Image.open(path)])


@pytest.mark.parametrize("model", ["Qwen2VL", "Qwen3VL"])
@pytest.mark.parametrize(
    "config",
    [{}, {"cap_pixels_per_frame": True, "max_video_tokens": 200}, {"temporal_patch_size": 3}],
)
def test_videos(model, config, photographs):
    processor = getattr(transformers, f"{model}VideoProcessor")(**config)
    configs = {"image_processor_type": "Qwen2VLImageProcessor"}, processor.to_dict()
    step = Preprocessor.from_config(dict(zip(("image_processor", "video_processor"), configs)))
    pans = [
        [photographs[2].crop((9 * n, n, 9 * n + width, n + height)) for n in range(frames)]
        for frames, height, width in ((4, 301, 403), (5, 480, 1101), (3, 20, 90))
    ]
    arrays = [np.stack(frames) for frames in pans]
    planar = torch.from_numpy(arrays[1]).permute(0, 3, 1, 2)
    for videos in pans[0], pans, arrays[1], arrays, planar, planar.float():
        wanted = processor(videos, do_sample_frames=False, return_tensors="pt")
        assert_same(step.inputs(videos=videos), wanted)
    grid = wanted["video_grid_thw"]
    assert step.tokens((480, 1101), frames=5) == grid.prod() // 4


@both_back_ends
def test_a_real_detectors_folder(backend, photographs):
    folder = snapshot_download("facebook/detr-resnet-50", allow_patterns=["*config.json"])
    kind = "pil" if backend == "pillow" else backend
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend=kind)
    assert compare(Preprocessor.from_config(folder, backend=backend), processor, [photographs])
