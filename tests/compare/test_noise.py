"""Faults among the noise of a small network that ONNX Runtime quantised."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import ndlayout as nl
from tests.support.command import run

IMAGE = np.random.default_rng(0).standard_normal((1, 8, 12, 12), np.float32)
# Neither their names nor the order in which they are compared is that of the graph.
LAYERS = ["image", "stem", "wide", "skip", "sum", "pool", "head"]


def network():
    rng, constants = np.random.default_rng(1), []

    def conv(x, name, channels):
        kernels = rng.standard_normal((16, channels, 3, 3), np.float32) / np.float32(
            3 * channels**0.5
        )
        constants.append(numpy_helper.from_array(kernels, f"{name}.w"))
        return helper.make_node("Conv", [x, f"{name}.w"], [name], pads=[1] * 4)

    nodes = [
        conv("image", "stem", 8),
        helper.make_node("Relu", ["stem"], ["stem.relu"]),
        conv("stem.relu", "wide", 16),
        conv("image", "skip", 8),
        helper.make_node("Add", ["wide", "skip"], ["sum"]),
        helper.make_node("MaxPool", ["sum"], ["pool"], kernel_shape=[2, 2], strides=[2, 2]),
        conv("pool", "head", 16),
    ]
    for node in nodes:
        node.name = node.output[0]
    shapes = {"image": IMAGE.shape, "head": (1, 16, 6, 6)}
    ends = (
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)] for n, s in shapes.items()
    )
    graph = helper.make_graph(nodes, "network", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def outputs(model, wanted=lambda name: True):
    names = sorted(filter(wanted, (node.output[0] for node in model.graph.node)))
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip(names, session.run(names, {"image": IMAGE})))


def codes(model):
    return outputs(model, lambda name: name.endswith(("_quantized", "_QuantizeLinear_Output")))


class Feeds(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"image": IMAGE}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module", params=[("QDQ", "QInt8"), ("QOperator", "QUInt8")], ids=str)
def path(request, tmp_path_factory):
    """With 7 bits in the weights, no processor's products saturate."""
    path, (kind, dtype) = tmp_path_factory.mktemp("model") / "int8.onnx", request.param
    options = {"quant_format": quantization.QuantFormat[kind], "reduce_range": True}
    options |= {"activation_type": quantization.QuantType[dtype], "per_channel": True}
    quantization.quantize_static(network(), path, Feeds(), **options)
    return path


@pytest.fixture(params=["float", "int8"])
def reference(request, path):
    if request.param == "int8":
        return codes(onnx.load(path))
    return dict(sorted((outputs(network()) | {"image": IMAGE}).items()))


def changed(path, name, how):
    model = onnx.load(path)
    (constant,) = (constant for constant in model.graph.initializer if constant.name == name)
    constant.CopyFrom(numpy_helper.from_array(how(numpy_helper.to_array(constant)), name))
    return codes(model)


def compare(device, reference, path):
    return nl.compare(device, reference, scales=path, allow_noise=True, ignore_unpaired=True)


def layer_of(name):
    return name.split("_")[0].removesuffix(".relu")


def test_the_model_gives_scales_order_and_inputs(path):
    device, golden = codes(onnx.load(path)), outputs(network()) | {"image": IMAGE}
    report = compare(device, dict(sorted(golden.items())), path)
    rows = {layer_of(row.name): row for row in report.rows}
    assert report and sorted(rows) == sorted(LAYERS)
    assert [name for name in rows if name != "skip"] == [name for name in LAYERS if name != "skip"]
    assert [layer_of(rows[name].drop_from) for name in ("skip", "wide")] == ["image", "stem"]
    constants = {c.name: numpy_helper.to_array(c) for c in onnx.load(path).graph.initializer}
    # MaxPool has no scale of its own, and a QOperator model has no ReLU.
    for name, source, expected in ("pool", "sum", "pool"), ("stem", "stem", "stem.relu"):
        source = source if f"{source}_scale" in constants else f"{source}.relu"
        scale, zero_point = constants[f"{source}_scale"], constants[f"{source}_zero_point"]
        error = (device[rows[name].name] - np.float32(zero_point)) * scale - golden[expected]
        assert rows[name].report.rmse == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-4)


def test_the_model_gives_each_weights_scales(path):
    stored = {name: x for name, x in nl.load(path).items() if name.endswith(".w_quantized")}
    floats = {c.name: numpy_helper.to_array(c) for c in network().graph.initializer}
    report = nl.compare(stored, floats, scales=path)
    assert report and len(report.rows) == 4


def test_every_form_of_a_tensor_pairs_with_the_float_model(path):
    golden, device = outputs(network()), outputs(onnx.load(path))
    report = compare(device, golden, path)
    assert report and len(report.rows) == 6
    relu = {"stem.relu": golden["stem.relu"], "stem": golden["stem.relu"]}
    assert not any(
        nl.compare(dict.fromkeys(relu, golden["stem"]), relu, scales=path).tensors.values()
    )


def test_a_sound_run_passes(path, reference):
    assert compare(codes(onnx.load(path)), reference, path)


@pytest.mark.parametrize("layer", ["stem", "wide", "head"])
def test_each_fault_is_found_at_its_layer(path, reference, layer):
    shifted = codes(onnx.load(path))
    (name,) = (name for name in shifted if layer_of(name) == layer)
    shifted[name] = np.roll(shifted[name], 1, 3)
    transposed = changed(path, f"{layer}.w_quantized", lambda kernels: kernels.swapaxes(2, 3))
    doubled = changed(path, f"{layer}.w_scale", lambda s: np.where(np.arange(16) == 5, 2 * s, s))
    for device in shifted, transposed, doubled:
        report = compare(device, reference, path)
        assert not report and report.first_failure.name == report.largest_drop.name == name
    assert report.first_failure.worst_channel[:2] == (1, 5)


def test_the_command_takes_the_order_of_raw_dumps_from_the_model(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in changed(path, "wide.w_quantized", lambda w: w.swapaxes(2, 3)).items():
        (tmp_path / "device").mkdir(exist_ok=True)
        values.transpose(0, 2, 3, 1).tofile(f"device/{name}.bin")
    np.savez("golden.npz", **dict(sorted((outputs(network()) | {"image": IMAGE}).items())))
    line = ["compare", "device", "golden.npz", "--guess", "--scales", str(path), "--allow-noise"]
    report = json.loads(run([*line, "--json"], 1).stdout)
    assert layer_of(report["first_failure"]) == layer_of(report["largest_drop"]) == "wide"


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x * 0.5, lambda x: -x, lambda x: 0 * x, lambda x: x + 3, lambda x: x[::-1, ::-1]],
)
@pytest.mark.parametrize("shape", [(2, 24, 9, 10), (2, 9, 9, 24), (2, 50, 24), (90, 24)], ids=str)
def test_a_wrong_channel_or_layer_is_found_whatever_the_shape(shape, spoil):
    x, noise = np.random.default_rng(0).standard_normal((2, *shape))
    axis, device = shape.index(24), x + noise / 30
    assert nl.compare({"x": device}, {"x": x}, allow_noise=True)
    assert not nl.compare({"x": spoil(device)}, {"x": x}, allow_noise=True)
    channel = np.moveaxis(device, axis, 0)[7:8]
    channel[...] = spoil(channel)
    row = nl.compare({"x": device}, {"x": x}, allow_noise=True).first_failure
    assert row.worst_channel[:2] == (axis, 7)
    error = np.take(device - x, 7, axis)
    power = np.sum(np.take(x, 7, axis) ** 2) / np.sum(error**2)
    assert row.worst_channel.sqnr == pytest.approx(10 * np.log10(power))


@pytest.mark.parametrize("spoil", [lambda x: 0 * x[:, 7], lambda x: x[:, 8]])
def test_a_channel_that_is_dead_or_anothers_is_found_in_a_noisy_layer(spoil):
    x, noise = np.random.default_rng(0).standard_normal((2, 1, 256, 14, 12))
    device = x + noise / 7
    assert nl.compare({"x": device}, {"x": x}, allow_noise=True)
    device[:, 7] = spoil(device)
    row = nl.compare({"x": device}, {"x": x}, allow_noise=True).first_failure
    assert row.worst_channel.position == 7


def test_noise_that_grows_slowly_may_not_drown_the_signal():
    x, noise = np.random.default_rng(0).standard_normal((2, 999))
    device = {f"l{n}": x + noise * 0.1 * 1.5**n for n in range(12)}
    report = nl.compare(device, dict.fromkeys(device, x), allow_noise=True)
    assert report.largest_drop.drop < 4 and report.first_failure.name == "l9"


def test_channels_may_lie_along_any_axis():
    x = np.random.default_rng(0).standard_normal((1, 200, 40))
    device = {"x": x * np.where(np.arange(200) == 7, 2, 1)[:, None]}
    report = nl.compare(device, {"x": x}, allow_noise=True, channel_axis=1)
    assert report.first_failure.failure == "channel 7 is 2 times the reference's"


def test_a_constant_or_empty_layer_is_judged_too():
    golden = {"ones": np.ones((1, 4, 5, 5)), "empty": np.ones((0, 3)), "zeros": np.zeros(7)}
    assert nl.compare(golden, golden, allow_noise=True)
    for name in "ones", "zeros":
        report = nl.compare(golden | {name: golden[name] + 1}, golden, allow_noise=True)
        assert report.first_failure.name == name
        json.dumps(report.to_dict(), allow_nan=False)
