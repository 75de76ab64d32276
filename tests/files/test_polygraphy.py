"""JSON files that Polygraphy itself wrote."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.parser import parse_model
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, IterationResult, RunResults
from polygraphy.json import save_json

import ndlayout as nl
from tests.support import oracle
from tests.support.command import run

X = np.random.default_rng(0).standard_normal((1, 3, 4, 5), np.float32)
OUTPUTS = {"stem": X, "ids": np.arange(3), "head": X.T.astype("f2")}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(**runners):
    results = RunResults()
    for name, iterations in runners.items():
        results.append((name, [IterationResult(each, runner_name=name) for each in iterations]))
    results.save("out.json")


def test_outputs_keep_their_names_order_and_values():
    save(trt=[OUTPUTS])
    loaded = nl.load("out.json")
    assert list(loaded) == list(OUTPUTS)
    for name, values in OUTPUTS.items():
        oracle.assert_same_bits(loaded[name], values)
    np.savez("golden.npz", **OUTPUTS)
    run("compare out.json golden.npz --guess")
    np.savez("golden.npz", **OUTPUTS | {"stem": -X, "head": -X.T})
    assert "The first to fail is 'stem'" in run("compare out.json golden.npz", 1).stdout


def test_runners_iterations_and_inputs():
    save(trt=[{"y": X}, {"y": -X}], ort=[{"y": X}])
    loaded = nl.load("out.json")
    assert list(loaded) == ["trt/0/y", "trt/1/y", "ort/y"]
    oracle.assert_same_bits(loaded["trt/1/y"], -X)
    save_json([{"image": X}], "in.json")
    oracle.assert_same_bits(nl.load("in.json")["image"], X)


def test_the_files_of_a_folder_of_iterations():
    runner = OnnxrtRunner(SessionFromOnnx(negation()))
    feeds = [{"x": X}, {"x": 2 * X}]
    Comparator.run([runner], feeds, save_inputs_path="inputs", save_outputs_path="outputs")
    for folder, name, sign in ("inputs", "x", 1), ("outputs", "y", -1):
        for path, feed in zip(sorted(Path(folder).iterdir()), feeds, strict=True):
            oracle.assert_same_bits(nl.load(path)[name], sign * feed["x"])


def negation():
    text = "negation (float[1, 3, 4, 5] x) => (float[1, 3, 4, 5] y) { y = Neg(x) }"
    return parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}').SerializeToString()


def test_nothing_is_unpickled():
    save(torch=[{"y": torch.ones(2)}])
    with pytest.raises(ValueError, match=r"'y': .* pickled"):
        nl.load("out.json")
    save(trt=[{"y": X}])
    document = json.loads(Path("out.json").read_text())
    np.save(npy := io.BytesIO(), np.array([{}]), allow_pickle=True)
    stored = document["lst"][0][1][0]["outputs"]["y"]["values"]
    stored["array"] = base64.b64encode(npy.getvalue()).decode()
    Path("out.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="Object arrays"):
        nl.load("out.json")


@pytest.mark.parametrize(
    "content", ['{"conv1": 0.04}', "[[1.5, 2]]", "[]", "{", '{"polygraphy_class": "RunResults"}']
)
def test_other_json_is_refused_by_name(content):
    Path("other.json").write_text(content)
    np.save("golden.npy", X)
    for line in "compare other.json golden.npy --guess", "guess other.json golden.npy":
        error = run(line, 2).stderr
        assert "'other.json'" in error and "JSON" in error
