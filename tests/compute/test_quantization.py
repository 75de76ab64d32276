"""`quantize` and `dequantize` give the bits that ONNX Runtime's operators give."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ndlayout as nl
from tests.support import oracle
from tests.support.arrays import dirty
from tests.support.oracle import FLOAT8, NIBBLES

SHAPE = 2, 21, 5, 19
GRANULARITIES = {
    "tensor": ({}, ()),
    "channel": ({"axis": 1}, (21,)),
    "last axis": ({"axis": -1}, (19,)),
    "blocks": ({"axis": 1, "block_size": 8}, (2, 3, 5, 19)),
    "inner blocks": ({"axis": 3, "block_size": 4}, (2, 21, 5, 5)),
}


def onnx_runtime(x, scale, zero_point, options):
    """The quantised values, widened to float32, and the dequantised ones."""
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **options),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["back"], **options),
        helper.make_node("DequantizeLinear", ["q", "one"], ["wide"]),
    ]
    constants = {"scale": scale, "zero": zero_point, "one": np.float32(1)}
    real = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        "round trip",
        [helper.make_tensor_value_info("x", real, x.shape)],
        [
            helper.make_tensor_value_info("wide", onnx.TensorProto.FLOAT, x.shape),
            helper.make_tensor_value_info("back", real, x.shape),
        ],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return run_model(model, x)


def run_model(model, x):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {"x": x})


def operator(name, x, scale, zero_point, options):
    """A model of one node, in the first opset that defines the division's precision."""
    result = (zero_point if name == "QuantizeLinear" else scale).dtype
    x_info, y_info = (
        helper.make_tensor_value_info(label, helper.np_dtype_to_tensor_dtype(dtype), x.shape)
        for label, dtype in [("x", x.dtype), ("y", result)]
    )
    constants = [numpy_helper.from_array(scale, "scale"), numpy_helper.from_array(zero_point, "z")]
    node = helper.make_node(name, ["x", "scale", "z"], ["y"], **options)
    graph = helper.make_graph([node], name, [x_info], [y_info], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)


def check(dtype, granularity, real="f4"):
    rng, (options, shape) = np.random.default_rng(0), GRANULARITIES[granularity]
    scale = np.asarray(rng.choice([0.25, 0.1, 3.0, 0.0123], shape), real)
    zero_point = (rng.integers(0, 7, shape) * (dtype not in FLOAT8)).astype(dtype)
    # Ties, values that saturate, and ordinary ones.
    x = np.where(rng.random(SHAPE) < 0.5, rng.integers(-99, 99, SHAPE) / 8, rng.normal(0, 3, SHAPE))
    x = (x * rng.choice([1, 1, 1, 30, 2000], SHAPE)).astype(real)
    wide, back = onnx_runtime(x, scale, zero_point, options)

    arguments = {"scale": scale, "zero_point": zero_point, **options}
    q = nl.quantize(dirty(x, "acdb"), dtype=dtype, precision="f4", layout="nChw8c", **arguments)
    assert np.array_equal(np.asarray(q).astype("f4"), wide)
    result = nl.empty(SHAPE, dtype=real)
    report = nl.explain(nl.dequantize, q, out=result, **arguments)
    assert np.array_equal(result, back)
    return report


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", [*map(np.dtype, ["i1", "u1", "i2", "u2"]), *NIBBLES], ids=str)
def test_integers_on_numpy(dtype, granularity):
    assert check(dtype, granularity).engines == ("numpy",)


@pytest.mark.parametrize(
    ("dtype", "granularity", "real"),
    [
        *((np.dtype("i1"), granularity, "f4") for granularity in GRANULARITIES),
        (np.dtype("u1"), "tensor", "f2"),
        (np.dtype("i2"), "channel", "f4"),
        (NIBBLES[0], "blocks", "f4"),
        (NIBBLES[1], "channel", "f4"),
        (FLOAT8[0], "channel", "f4"),
        (FLOAT8[1], "tensor", "f4"),
    ],
    ids=str,
)
def test_one_pass_on_either_engine(engine, dtype, granularity, real):
    assert check(dtype, granularity, real).engines == (engine,)


def test_int32_is_exact_where_float32_is_not(engine):
    x = np.array([2.0**24, 2.5, -1e30, np.inf, np.nan], "f4")
    assert nl.quantize(x, 1, 1, dtype="int32").tolist() == [
        2**24 + 1,
        3,
        -(2**31),
        2**31 - 1,
        -(2**31),
    ]
    assert nl.dequantize(np.array([2**30 + 3], "i4"), 0.5, 2**30).tolist() == [1.5]


def test_an_npu_output_becomes_float32_nchw_in_one_call():
    dump = np.zeros(32, np.int8)
    dump[24] = -118
    x = nl.from_physical(dump, "rknn:NC1HWC2,c2=8", (1, 9, 1, 2))
    y = nl.dequantize(x, 0.5, -128, layout="nchw")
    assert (y.dtype, y.layout.format, y[0, 8, 0, 1].item()) == ("f4", "abcd", 5.0)


def test_padding_is_zero_and_not_the_zero_point(engine):
    logical = np.ones((1, 3, 2, 2), "f4")
    q = nl.quantize(dirty(logical, "aBcd4b"), 0.5, 7, dtype="uint8")
    oracle.assert_same_bits(q.physical, oracle.pack(np.full(logical.shape, 9, "u1"), "aBcd4b"))


def test_within_a_fused_function():
    requantize = nl.fuse(lambda q: nl.quantize(nl.maximum(nl.dequantize(q, 0.5), 0), 0.25, -128))
    q = np.array([-4, 0, 3], np.int8)
    assert requantize(q).tolist() == [-128, -128, -122]
    assert len(nl.explain(requantize, q).engines) == 1


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_a_pruned_channel_has_a_scale_of_zero(engine, granularity):
    rng, (options, shape) = np.random.default_rng(0), GRANULARITIES[granularity]
    q = rng.integers(-128, 128, SHAPE, np.int8)
    scale = np.asarray(rng.choice([0, 0, 0.5], shape) if shape else 0, "f4")
    zero_point = np.asarray(rng.integers(-5, 5, shape), "i1")
    (expected,) = run_model(operator("DequantizeLinear", q, scale, zero_point, options), q)
    oracle.assert_same_bits(nl.dequantize(q, scale, zero_point, **options), expected)
    with pytest.raises(ValueError, match=r"is 0; for values that are all 0, use a scale of 1"):
        nl.quantize(expected, scale, **options)


def test_a_scale_of_zero_keeps_its_sign():
    for scale in 0.0, -0.0:
        oracle.assert_same_bits(nl.dequantize(np.int8([1]), scale), np.float32([scale]))


@pytest.mark.parametrize(
    ("axis", "shape"),
    [(0, (2, 1)), (0, (2, 1, 1, 1)), (1, (1, 21, 1, 1)), (1, (21, 1, 1)), (-1, (1, 19))],
)
def test_scales_may_keep_axes_of_one(engine, axis, shape):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 3, SHAPE).astype("f4")
    scale, zero_point = rng.uniform(0.1, 1, shape).astype("f4"), rng.integers(-5, 5, shape, "i1")
    wide, back = onnx_runtime(x, scale.ravel(), zero_point.ravel(), {"axis": axis})
    q = nl.quantize(x, scale, zero_point, axis=axis)
    assert np.array_equal(q, wide)
    assert np.array_equal(nl.dequantize(q, scale, zero_point.ravel(), axis=axis), back)


@pytest.mark.parametrize(
    ("zero_point", "name"),
    [
        (np.uint8(10), "uint8"),
        (np.array([10, 10, 10], "i2"), "int16"),
        (nl.asarray(10, dtype="uint4"), "uint4"),
        (torch.tensor(10, dtype=torch.uint8), "uint8"),
    ],
    ids=["scalar", "ndarray", "Array", "tensor"],
)
def test_the_dtype_is_that_of_the_zero_point(zero_point, name):
    x = np.float32([0, 100, 200])
    for options in {"axis": 0}, {"axis": 0}, *[{}, {}] * (not zero_point.shape):
        q = nl.quantize(x, 1, zero_point, **options)
        assert q.dtype.name == name
        assert q.tolist() == ([10, 15, 15] if name == "uint4" else [10, 110, 210])


@pytest.mark.parametrize("wrap", [lambda function: function, nl.fuse])
def test_chosen_scales_give_the_dtype_that_they_were_chosen_for(wrap):
    quantize = wrap(lambda x: nl.quantize(x, *nl.choose_scale(x, "uint8", symmetric=False)))
    oracle.assert_same_bits(quantize(np.float32([-10, 0, 245])), np.uint8([0, 10, 255]))


def test_pytorchs_int32_zero_point_names_no_dtype():
    x, zero_point = np.float32([0, 100, 200]), torch.tensor([168], dtype=torch.int32)
    with pytest.raises(TypeError, match=r"int32.* pass dtype="):
        nl.quantize(x, 1, zero_point)
    assert nl.quantize(x, 1, zero_point, dtype="uint8").tolist() == [168, 255, 255]
    assert nl.quantize(x, 1, zero_point, out=np.empty(3, "i4")).tolist() == [168, 268, 368]


def test_a_dtype_that_is_given_or_that_of_a_plain_zero_point():
    x = np.float32([0, 100, 200])
    with warnings.catch_warnings(action="error"):
        assert nl.quantize(x, 1, np.uint8(10), dtype="u1").tolist() == [10, 110, 210]
        assert nl.quantize(x, 1, np.uint8(10), out=np.empty(3, "u1")).tolist() == [10, 110, 210]
        assert nl.quantize(x, 1, np.uint8(10), dtype="i1").tolist() == [10, 110, 127]
        for zero_point in 10, np.int8(10), np.int64(10), [10, 10, 10]:
            assert nl.quantize(x, 1, zero_point, axis=0).tolist() == [10, 110, 127]


@pytest.mark.parametrize("granularity", ["tensor", "channel", "blocks"])
@pytest.mark.parametrize("real", ["float16", "bfloat16"])
def test_16_bit_floats_are_divided_as_onnx_does_or_in_float32(engine, real, granularity):
    rng, (options, shape) = np.random.default_rng(0), GRANULARITIES[granularity]
    x = rng.normal(0, 3, SHAPE).astype(getattr(nl, real))
    scale = np.asarray(rng.uniform(0.04, 0.1, shape)).astype(x.dtype)
    zero_point = np.asarray(rng.integers(-5, 5, shape), "i1")
    model = operator("QuantizeLinear", x, scale, zero_point, options)
    narrow = nl.quantize(dirty(x, "acdb"), scale, zero_point, **options)
    oracle.assert_same_bits(narrow, ReferenceEvaluator(model).run(None, {"x": x})[0])
    if real == "float16":  # ONNX Runtime has no kernel for bfloat16
        oracle.assert_same_bits(narrow, run_model(model, x)[0])

    wide, _ = onnx_runtime(x.astype("f4"), scale.astype("f4"), zero_point, options)
    assert not np.array_equal(narrow, wide)
    assert np.array_equal(nl.quantize(x, scale[()], zero_point[()], **options), narrow)
    assert np.array_equal(nl.quantize(x, scale, zero_point, precision="f4", **options), wide)
    assert np.array_equal(nl.quantize(x, scale.astype("f4"), zero_point, **options), wide)


@pytest.mark.parametrize("precision", ["f2", "f4", "f8"])
@pytest.mark.parametrize("real", ["f4", "f8"])
def test_precision_rounds_both_sides_of_the_division(engine, real, precision):
    x = np.random.default_rng(0).uniform(-3e3, 3e3, 5000).astype(real)
    expected = np.rint(x.astype(precision) / np.asarray(0.1, precision)).astype("i2")
    oracle.assert_same_bits(nl.quantize(x, 0.1, dtype="i2", precision=precision), expected)


def test_a_bad_precision():
    with pytest.raises(TypeError, match="precision is int8; it must be one of float16"):
        nl.quantize([1.0], 1, precision="i1")
    with pytest.raises(ValueError, match="to zero in float16, but scale is 1e-09"):
        nl.quantize([1.0], 1e-9, precision="f2")


def test_a_fused_function_checks_a_scalar_scale():
    fused = nl.fuse(lambda x, scale: nl.quantize(x, scale))
    assert fused(np.float32([3]), np.float32(0.5)).tolist() == [6]
    with pytest.raises(ValueError, match="scale is 0"):
        fused(np.float32([3]), np.float32(0))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scale": 1e-60}, ValueError, "to zero in float32, but scale is 1e-60"),
        ({"scale": [1, np.nan], "axis": 0}, ValueError, r"scale\[1\] is nan"),
        ({"scale": [1, 2, 3], "axis": 0}, ValueError, r"shape \(3,\), but .* needs shape \(2,\)"),
        ({"scale": [[1, 2]], "axis": 0}, ValueError, r"shape \(1, 2\), but .* needs shape \(2,\)"),
        ({"scale": [[1], [2]], "axis": 1}, ValueError, r"needs shape \(5,\)"),
        ({"scale": [0, np.inf], "axis": 0}, ValueError, r"scale\[1\] is inf"),
        ({"scale": [1, 2]}, ValueError, "pass axis="),
        ({"scale": [1, 2], "axis": 1, "block_size": 2}, ValueError, r"needs shape \(2, 3\)"),
        ({"scale": 1, "block_size": 2}, ValueError, "needs an axis="),
        ({"scale": 1, "axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"scale": 1, "zero_point": 128}, ValueError, "from -128 to 127, but zero_point is 128"),
        ({"scale": 1, "zero_point": 0.5}, ValueError, "whole number"),
        ({"scale": 1, "zero_point": [0, 0, 0], "axis": 0}, ValueError, "zero_point has shape"),
        ({"scale": 1j}, TypeError, "real numbers"),
        ({"scale": 1, "dtype": "bool"}, TypeError, "bool"),
        ({"scale": 1, "dtype": "i2", "out": np.empty((2, 5), "i1")}, TypeError, "out is int8"),
    ],
)
@pytest.mark.parametrize("function", [nl.quantize, nl.dequantize])
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(np.ones((2, 5), "i1"), **arguments)
