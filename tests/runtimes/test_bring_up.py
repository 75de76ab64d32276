"""The manual's recipe, on real networks that ONNX Runtime quantised and on real photographs."""

import functools
import runpy
import types

import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import ndlayout as nl
from tests.support.command import run
from tests.support.process import ROOT

example = types.SimpleNamespace(**runpy.run_path(ROOT / "examples" / "bring_up.py"))
resnet = functools.cache(example.resnet)
LAYERS = {
    "timm/resnet18.a1_in1k": ["conv1", "layer1.1.conv2", "layer2.0.conv1", "layer4.0.conv2"],
    "timm/resnet50.a1_in1k": ["layer2.1.conv2", "layer3.0.conv2"],
}
RESNET18, RESNET50 = LAYERS


def golden_of(model, image):
    return example.run(model, image, [node.output[0] for node in model.graph.node])


def compare(device, reference, path):
    return nl.compare(device, reference, scales=path, allow_noise=True, ignore_unpaired=True)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(QuantFormat.QDQ, QuantType.QInt8), (QuantFormat.QOperator, QuantType.QUInt8)],
)
def test_a_sound_resnet18_passes(kind, dtype, per_channel, tmp_path):
    model, path = resnet(RESNET18), tmp_path / "int8.onnx"
    options = {"quant_format": kind, "activation_type": dtype, "per_channel": per_channel}
    int8 = example.quantise(model, path, **options)
    for image in map(example.photograph, ["chelsea", "retina", "astronaut"]):
        device = example.run(int8, image, example.codes_of(int8))
        report = compare(device, golden_of(model, image), path)
        assert report and len(report.rows) >= 30, report
        assert min(each.cosine for each in report.tensors.values()) < 0.995


@pytest.mark.parametrize(
    ("network", "per_channel"), [(RESNET18, False), (RESNET18, True), (RESNET50, True)]
)
def test_each_fault_is_found_at_its_layer(network, per_channel, tmp_path):
    model, image, path = resnet(network), example.photograph("chelsea"), tmp_path / "int8.onnx"
    int8, golden = example.quantise(model, path, per_channel=per_channel), golden_of(model, image)
    sound = example.run(int8, image, names := example.codes_of(int8))
    assert compare(sound, golden, path) and compare(sound, sound, path)
    for layer in LAYERS[network]:
        (name,) = (n for n in names if n.split("_")[0] in (layer, f"{layer}.relu"))
        for fault in "shift", "kernels", "channel":
            device = example.run(example.broken(int8, fault, layer, golden), image, names)
            for reference in golden, sound:
                report = compare(device, reference, path)
                assert report.first_failure is report.largest_drop, (fault, report)
                assert report.first_failure.name == name, (fault, report)


@pytest.mark.parametrize("fault", [None, *example.FAULTS])
def test_the_walk_through(fault, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.write_dumps(tmp_path, fault, "layer2.1.conv1")
    line = "compare device/ golden/ --guess --scales int8.onnx --allow-noise --plot errors.svg"
    output = run(line, 1 if fault else 0).stdout
    conclusion = (
        "The first to fail is 'layer2_1_conv1_relu'" if fault else "No compared tensor fails"
    )
    assert output.splitlines()[-1].startswith(conclusion)
