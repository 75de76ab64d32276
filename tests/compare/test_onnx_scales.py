"""The scales of models that ONNX Runtime quantised with its integer operators."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.parser import parse_model
from onnxruntime import quantization

import ndlayout as nl
from tests.compare.test_noise import Feeds, outputs

GRAPH = """
    <ir_version: 8, opset_import: ["": 17]>
    network (float[1, 8, 12, 12] image) => (float[4, 144] y) {
        [conv] conv = Conv(image, kernels, conv_bias)
        [clip] clipped = Clip(conv, low, high)
        [reshape] rows = Reshape(clipped, shape)
        [gather] embedded = Gather(table, ids)
        [add] sum = Add(rows, embedded)
        [gemm] dense = Gemm(sum, weights, dense_bias)
        [split] top, bottom = Split(dense)
        [mul] y = Mul(top, bottom)
    }
"""
SHAPES = {"kernels": (8, 8, 1, 1), "conv_bias": 8, "table": (10, 144)}
SHAPES |= {"weights": (144, 144), "dense_bias": 144}
rng = np.random.default_rng(0)
WEIGHTS = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def network(low, high):
    model = parse_model(GRAPH)
    constants = {"low": np.float32(low), "high": np.float32(high), "ids": np.arange(8)}
    for name, values in (WEIGHTS | constants | {"shape": np.array([8, 144])}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def quantised(model, path, per_channel=False):
    """With 7 bits in the weights, no processor's products saturate."""
    options = {"quant_format": quantization.QuantFormat.QOperator, "reduce_range": True}
    options |= {"activation_type": quantization.QuantType.QUInt8, "per_channel": per_channel}
    quantization.quantize_static(model, path, Feeds(), **options)
    return onnx.load(path)


@pytest.mark.parametrize("bounds", [(0, 6), (0, 1), (-1, 1)], ids=str)
def test_a_clean_model_passes_whatever_clip_was_dropped(bounds, tmp_path):
    model = quantised(network(*bounds), path := tmp_path / "int8.onnx")
    assert "Clip" not in [node.op_type for node in model.graph.node]
    codes = outputs(model, lambda name: name.endswith("quantized"))
    reference = outputs(network(*bounds), lambda name: name != "clipped")
    codes.pop("image_quantized")
    report = nl.compare(codes, reference, scales=path, allow_noise=True)
    assert report, str(report)


@pytest.mark.parametrize("per_channel", [False, True])
def test_every_weight_bias_and_table_has_its_scale(per_channel, tmp_path):
    quantised(network(0, 6), path := tmp_path / "int8.onnx", per_channel)
    stored = nl.load(path)
    codes = {f"{name}_quantized": stored[f"{name}_quantized"] for name in WEIGHTS}
    report = nl.compare(codes, WEIGHTS, scales=path, min_sqnr=30)
    assert report, str(report)
