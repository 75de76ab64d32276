"""Configs become settings. tests/runtimes holds those against the libraries themselves."""

import json
import pickle

import numpy as np
import pytest

import ndlayout as nl
from ndlayout.image import Preprocessor, placement, to_tensor
from tests.support.frames import noise

CLIP = {"image_processor_type": "CLIPImageProcessor"}
TIMM = {"input_size": [3, 224, 224], "crop_pct": 0.95}


def test_calling_it_is_to_tensor():
    frame, step = noise(np.random.default_rng(0), (30, 41, 3)), Preprocessor(size=16, mean=0.5)
    assert np.array_equal(
        step(frame, pixel="bgr", size=9), to_tensor(frame, pixel="bgr", size=9, mean=0.5)
    )
    assert step.placement(frame) == placement(frame, 16, "stretch")
    assert pickle.loads(pickle.dumps(step)).settings == {"size": 16, "mean": 0.5}
    with pytest.raises(TypeError, match="no keyword 'sise'"):
        Preprocessor(sise=3)
    with pytest.raises(ValueError, match="Preprocessor: std is 0"):
        Preprocessor(std=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_whose_model_names_the_processor(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}', encoding)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 224}), encoding)
    settings = Preprocessor.from_config(tmp_path, dtype="f2").settings
    assert (settings["shortest_edge"], settings["size"], settings["dtype"]) == (
        256,
        (224, 224),
        "f2",
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"image_processor_type": "NougatImageProcessor"}, "'NougatImageProcessor' cannot be"),
        (CLIP | {"size": {"longest_edge": 1333}}, "'size': .*longest_edge"),
        (CLIP | {"resample": 0}, "'resample': 0"),
        (CLIP | {"do_pad": True, "pad_size": 0}, "'pad_size': 0"),
        ({"do_resize": False, "do_normalize": False, "do_flip": True}, "'do_flip': True"),
        (TIMM | {"crop_mode": "border"}, "'crop_mode': 'border'"),
        (TIMM | {"interpolation": "random"}, "'interpolation': 'random'"),
        (TIMM | {"crop_pct": "most"}, "'crop_pct': 'most'"),
        ({"model_type": "vit", "hidden_size": 768}, "describes no preprocessing"),
        ({"size": 224}, "no image_processor_type, so its image_mean is not known"),
        (CLIP | {"size": 224.5}, "'size': 224.5"),
        ({"size": 256, "do_center_crop": True}, "names no image_processor_type"),
    ],
)
def test_what_cannot_be_honoured_is_named(config, words):
    with pytest.raises(ValueError, match=f"from_config: .*{words}"):
        Preprocessor.from_config(config)


def test_a_file_that_is_no_config(tmp_path):
    for text, words in ("{", "Expecting"), ("[1]", "holds a list"):
        (path := tmp_path / "a.json").write_text(text)
        with pytest.raises(ValueError, match=f"a.json.*{words}"):
            Preprocessor.from_config(path)
    with pytest.raises(FileNotFoundError, match=r"preprocessor_config\.json"):
        Preprocessor.from_config(tmp_path)


def test_overrides_keep_a_config_consistent(tmp_path):
    timm = {"input_size": 224, "crop_pct": 0.95, "mean": [0.1, 0.2, 0.3]}
    with pytest.raises(ValueError, match=r"size=448 .* borders; pass shortest_edge="):
        Preprocessor.from_config(timm, size=448)
    assert Preprocessor.from_config(timm, size=448, shortest_edge=471).settings["size"] == 448
    assert "shortest_edge" not in Preprocessor.from_config(timm, fit="letterbox").settings
    frame = np.full((8, 8, 3), (10, 100, 200), "u1")
    usual, swapped = (Preprocessor.from_config(timm, order=o)(frame) for o in ("rgb", "bgr"))
    assert np.array_equal(usual[:, ::-1], swapped)
    with pytest.raises(ValueError, match="use a float dtype or quantize="):
        Preprocessor.from_config(CLIP, dtype="u1")(frame)
    with pytest.raises(ValueError, match="'do_normalize': 'false'"):
        Preprocessor.from_config(CLIP | {"do_normalize": "false"})
    for place in tmp_path, "timm/resnet18.a1_in1k":
        with pytest.raises(FileNotFoundError, match="nothing is downloaded"):
            Preprocessor.from_config(place)


def test_an_export_says_what_it_reads(tmp_path):
    frame, step = np.zeros((8, 8, 3), "u1"), Preprocessor(size=4, order="bgr")
    video = nl.image.Frame.from_buffer(bytes(96), "nv12", 8, matrix="bt709")
    header = nl.export(tmp_path / "a", video, function=step).header.read_text()
    assert "of nv12 in bt709 with limited range" in header
    assert "its channels are bgr" in header
    with pytest.raises(ValueError, match="skips or reorders"):
        nl.export(tmp_path / "b", frame[..., ::-1], function=step)
    with pytest.raises(ValueError, match="int8 cannot hold pixels"):
        nl.export(tmp_path / "c", frame, function=step, dtype="i1")


def test_a_call_overrides_as_from_config_does():
    step, frame = Preprocessor.from_config(TIMM), noise(np.random.default_rng(0), (30, 41, 3))
    for overrides in {"order": "bgr"}, {"fit": "letterbox"}, {"order": "bgr", "mean": (0, 1, 2)}:
        kept = Preprocessor.from_config(TIMM, **overrides)
        assert np.array_equal(step(frame, **overrides), kept(frame))
        assert step.placement(frame, **overrides) == kept.placement(frame)
    assert np.array_equal(
        Preprocessor.from_config(TIMM, order="bgr")(frame, order="rgb"), step(frame)
    )
    with pytest.raises(ValueError, match="would get borders"):
        step(frame, size=448)


@pytest.mark.parametrize("kind", [tuple, list, np.array])
def test_values_for_each_channel_follow_their_colours(kind):
    frame = noise(np.random.default_rng(0), (5, 9, 4))
    levels = {"mean": (0.1, 0.2, 0.3, 0.4), "std": (2, 1, 0.5, 1), "fill": (9, 99, 199, 0)}
    levels |= {"scale": (0.004, 0.003, 0.002, 0.001)}
    step = Preprocessor(
        pixel="rgba",
        order="bgra",
        size=9,
        fit="letterbox",
        quantize=(kind((0.01, 0.02, 0.03, 0.04)), np.uint8([50, 60, 70, 80])),
        **{name: kind(values) for name, values in levels.items()},
    )
    for order, channels in ("rgba", [2, 1, 0, 3]), ("rgb", [2, 1, 0]), ("bgr", [0, 1, 2]):
        assert (tensor := step(frame, order=order)).dtype == np.uint8
        assert np.array_equal(tensor, np.asarray(step(frame))[:, channels])
    with pytest.raises(ValueError, match="has 4 values"):
        step(frame, order="gray")
    gray = Preprocessor(mean=kind([0.5] * 3))(frame, pixel="rgba", order="gray")
    assert np.array_equal(gray, to_tensor(frame, pixel="rgba", order="gray", mean=0.5))


@pytest.mark.parametrize(
    "config",
    [
        TIMM,
        {"input_size": 224},
        CLIP | {"size": 240, "crop_size": 200, "resample": 3},
        CLIP | {"size": {"shortest_edge": 240}, "crop_size": {"height": 200, "width": 210}},
        {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 224}},
    ],
)
def test_sizes_written_as_floats(config):
    floats = json.loads(json.dumps(config), parse_int=float)
    assert repr(Preprocessor.from_config(floats)) == repr(Preprocessor.from_config(config))
