"""Preprocessors against the models' own pipelines through Pillow, on real photographs."""

import json
import pickle
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import transformers
from huggingface_hub import hf_hub_download, snapshot_download

from ndlayout.image import Preprocessor

# Only torchvision's Python is needed. Its compiled operators suit one build of PyTorch.
TIMM = """
import pickle, sys, types
sys.path.append(sys.prefix + "/timm")
sys.modules["torchvision._meta_registrations"] = types.ModuleType("absent")
import timm.data
configs, images = pickle.load(sys.stdin.buffer)
steps = [timm.data.create_transform(**timm.data.resolve_data_config(own)) for own in configs]
pickle.dump([[step(image).numpy() for image in images] for step in steps], sys.stdout.buffer)
"""
CLASSES = (
    "ViT DeiT Beit ConvNext Bit CLIP ChineseCLIP Siglip Blip MobileNetV1 MobileNetV2 Segformer"
)


@pytest.fixture(scope="module")
def photographs():
    """scikit-image's, which are in the public domain or under CC0."""
    folder, images = files("skimage") / "data", []
    for name in "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "retina.jpg":
        image = PIL.Image.open(folder / name).convert("RGB")
        width, height = image.size
        images += [image, image.crop((3, 0, width, height - 5)).transpose(PIL.Image.ROTATE_90)]
        images += [image.crop((40, 50, 40 + width // 3 | 1, 50 + height // 2 | 1))]
    return images


def assert_same(step, images, expected):
    for image, wanted in zip(images, expected, strict=True):
        assert (actual := np.asarray(step(image))[0]).shape == wanted.shape
        assert np.abs(actual - wanted).max() < 1e-5, (step, image.size)


def pixel_values(processor, images):
    return [processor(image, return_tensors="np")["pixel_values"][0] for image in images]


@pytest.mark.parametrize(
    "model", ["microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"]
)
def test_models_of_transformers(model, photographs):
    folder = snapshot_download(model, allow_patterns=["*config.json"])
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    expected, path = pixel_values(processor, photographs), Path(folder, "preprocessor_config.json")
    for config in (
        folder,
        path,
        json.loads(path.read_text()),
        json.loads(processor.to_json_string()),
    ):
        assert_same(Preprocessor.from_config(config), photographs, expected)


@pytest.mark.parametrize("name", CLASSES.split())
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"size": 97, "resample": 1},
        {"do_rescale": False, "image_std": 99, "size": {"shortest_edge": 201}},
    ],
)
def test_each_processors_defaults(name, config, photographs):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**config)
    step = Preprocessor.from_config(config | {"image_processor_type": f"{name}ImageProcessor"})
    assert_same(step, photographs[:6], pixel_values(processor, photographs[:6]))


@pytest.mark.parametrize("name", CLASSES.split())
def test_transparent_pictures(name, photographs):
    picture = photographs[2].copy()
    picture.putalpha(PIL.Image.radial_gradient("L").resize(picture.size))
    keyed = picture.convert("L")
    keyed.info["transparency"] = 100
    pictures = [picture, picture.convert("LA"), picture.quantize().convert("PA"), keyed]
    pictures.append(np.asarray(picture))
    kind, named = getattr(transformers, f"{name}ImageProcessorPil"), f"{name}ImageProcessor"
    config = {} if kind().do_convert_rgb else {"do_convert_rgb": True}
    step = Preprocessor.from_config(config | {"image_processor_type": named}, pixel="rgba")
    assert_same(step, pictures, pixel_values(kind(**config), pictures))


def test_timm(photographs):
    path = hf_hub_download("timm/resnet18.a1_in1k", "config.json")
    own = json.loads(Path(path).read_text())["pretrained_cfg"]
    changes = (
        {"crop_mode": "squash", "input_size": [3, 101, 150]},
        {"crop_pct": 1.15},
        {"interpolation": "bilinear"},
    )
    configs = [own, *(own | change for change in changes)]
    given = pickle.dumps((configs, photographs))
    done = subprocess.run(
        [sys.executable, "-c", TIMM], input=given, stdout=subprocess.PIPE, check=True
    )
    for config, expected in zip([path, *configs[1:]], pickle.loads(done.stdout), strict=True):
        assert_same(Preprocessor.from_config(config), photographs, expected)
