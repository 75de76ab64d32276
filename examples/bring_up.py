"""python examples/bring_up.py FOLDER [--fault FAULT] [--layer layer2.1.conv1]

ONNX Runtime quantises ResNet-18 on a few photographs, and then plays an NPU that runs it on another
and dumps every layer in NC1HWC2. It writes int8.onnx, device/*.bin and golden/*.npy, for `ndlayout
compare` to find the fault in. It downloads the weights (47 MB).
Needs: pip install onnx onnxruntime huggingface_hub scikit-image
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skimage.data
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnxruntime import quantization
from PIL import Image

import ndlayout as nl

BLOCK = 16  # channels
FAULTS = {
    "shift": "the output is one column late",
    "kernels": "the kernels are transposed",
    "channel": "one channel's scale is doubled",
    "scale": "every channel's scale is half as large again",
    "block": "one block of channels is written one channel late",
}


def resnet(repository="timm/resnet18.a1_in1k"):
    """As an ONNX model. Each tensor is named after the convolution that it ends."""
    weights = nl.load(hf_hub_download(repository, "model.safetensors"))
    weights, nodes, constants = {name: np.asarray(x) for name, x in weights.items()}, [], {}

    def node(operator, inputs, output, **attributes):
        nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def conv(x, name, norm, stride=1, relu=False):
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        constants[f"{name}.weight"] = kernels = (
            weights[f"{name}.weight"] * gain[:, None, None, None]
        )
        constants[f"{name}.bias"] = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        options = {"strides": [stride] * 2, "pads": [kernels.shape[-1] // 2] * 4}
        x = node("Conv", [x, f"{name}.weight", f"{name}.bias"], name, **options)
        return node("Relu", [x], f"{name}.relu") if relu else x

    x = conv("image", "conv1", "bn1", 2, relu=True)
    x = node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        depth, skip = 3 if f"{block}.conv3.weight" in weights else 2, x
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        if f"{block}.downsample.0.weight" in weights:
            skip = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        for n in range(1, depth + 1):
            step = stride if n == depth - 1 else 1
            x = conv(x, f"{block}.conv{n}", f"{block}.bn{n}", step, relu=n < depth)
        x = node("Relu", [node("Add", [x, skip], block)], f"{block}.relu")
    x = node("Flatten", [node("GlobalAveragePool", [x], "avgpool")], "features")
    constants |= {name: weights[name] for name in ("fc.weight", "fc.bias")}
    node("Gemm", [x, "fc.weight", "fc.bias"], "logits", transB=1)
    shapes = {"image": (1, 3, 224, 224), "logits": (1, 1000)}
    ends = (
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)] for n, s in shapes.items()
    )
    initialisers = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "resnet", *ends, initialisers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def photograph(name):
    pixels = np.asarray(Image.fromarray(getattr(skimage.data, name)()).resize((224, 224)))
    normalised = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return normalised.transpose(2, 0, 1)[None].astype(np.float32)


class Photographs(quantization.CalibrationDataReader):
    def __init__(self):
        names = "astronaut", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry"
        self.feeds = ({"image": photograph(name)} for name in names)

    def get_next(self):
        return next(self.feeds, None)


def quantise(model, path, **options):
    quantization.quantize_static(copy.deepcopy(model), path, Photographs(), **options)
    return onnx.load(path)


def codes_of(model):
    """The names of the quantised activations."""
    sources = {"QuantizeLinear", "QGemm"}
    nodes = [n for n in model.graph.node if n.op_type in sources or n.op_type.startswith("QLinear")]
    return [node.output[0] for node in nodes]


def run(model, image, names):
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip(names, session.run(names, {"image": image})))


def broken(model, fault, layer, golden, channel=None):
    """Of a QDQ model. By default the `channel` is one that a quarter of the others outdo."""
    model, (_, channels, _, width) = copy.deepcopy(model), golden[layer].shape
    graph, strength = model.graph, np.maximum(golden[layer], 0).std((0, 2, 3))
    constants = {constant.name: constant for constant in graph.initializer}

    def change(name, how):
        values = how(numpy_helper.to_array(constants[name]))
        constants[name].CopyFrom(numpy_helper.from_array(values, name))

    if fault == "kernels":
        change(f"{layer}.weight_quantized", lambda kernels: kernels.swapaxes(2, 3))
        return model
    # The others change the convolution's output, before it is quantised.
    number, node = next((n, node) for n, node in enumerate(graph.node) if node.name == layer)
    output, node.output[0] = node.output[0], "sound"
    if fault in ("shift", "block"):
        axis, operand = (
            (3, np.roll(range(width), 1)) if fault == "shift" else (1, np.arange(channels))
        )
        if fault == "block":
            operand[BLOCK : 2 * BLOCK] = np.roll(operand[BLOCK : 2 * BLOCK], 1)
        faulty = helper.make_node("Gather", ["sound", "fault"], [output], axis=axis)
    else:
        operand = np.full((channels, 1, 1), 1.5 if fault == "scale" else 1, np.float32)
        if fault == "channel":
            operand[strength.argsort()[channels * 3 // 4] if channel is None else channel] = 2
        faulty = helper.make_node("Mul", ["sound", "fault"], [output])
    graph.node.insert(number + 1, faulty)
    graph.initializer.append(numpy_helper.from_array(operand, "fault"))
    return model


def write_dumps(folder, fault=None, layer=None):
    for side in "device", "golden":
        (folder / side).mkdir(parents=True, exist_ok=True)
    model, image = resnet(), photograph("chelsea")
    golden = run(model, image, [node.output[0] for node in model.graph.node])
    if fault and f"{layer}.weight" not in {constant.name for constant in model.graph.initializer}:
        raise SystemExit(f"there is no convolution {layer!r}; choose one such as layer3.0.conv2")
    int8 = quantise(model, folder / "int8.onnx", per_channel=True)
    device = broken(int8, fault, layer, golden) if fault else int8
    for name, codes in run(device, image, codes_of(int8)).items():
        name = name.removesuffix("_QuantizeLinear_Output")
        np.save(folder / "golden" / f"{name}.npy", golden.get(name, image))
        stored = nl.asarray(codes).to(f"rknn:NC1HWC2,c2={BLOCK}" if codes.ndim == 4 else "C")
        stored.storage.tofile(folder / "device" / f"{name.replace('.', '_')}.bin")


def main():
    parser = argparse.ArgumentParser(description="Dumps ResNet-18's layers as an NPU would.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fault", choices=FAULTS, help="; ".join(map(": ".join, FAULTS.items())))
    parser.add_argument("--layer", default="layer2.1.conv1", help="the one that has the fault")
    options = parser.parse_args()
    write_dumps(options.folder, options.fault, options.layer)


if __name__ == "__main__":
    main()
