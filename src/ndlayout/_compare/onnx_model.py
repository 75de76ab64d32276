"""What a quantised ONNX model says of its tensors: their scales, their order and their inputs."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._dtypes import NDArray
from .._files import onnx
from .._files.errors import library_for, naming_file, read_by_library
from .._files.scaling import Scale
from .model import Layer, Model

# What ONNX Runtime adds to a float tensor's name. A Split's outputs get no underscore.
_SUFFIX = re.compile(r"(?:_?quantized|_(?:Deq|Q)uantizeLinear_(?:Input|Output))$")
_CONVERSIONS = "QuantizeLinear", "DequantizeLinear"
# Where an operator has the scale of its output; the zero point follows. Before those, each
# quantised input is followed by its own.
_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    "QLinearWhere": 7,
    **{f"QLinear{op}": 6 for op in ("Conv", "ConvTranspose", "MatMul", "Add", "Mul")},
    **{
        f"QLinear{op}": 3
        for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
}
_FIRST_INPUT = {"QLinearConcat": 2, "QLinearWhere": 1}
# Their outputs are codes with their input's scale.
_KEEP_CODES = {
    *("MaxPool", "Relu", "Clip", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Transpose", "Resize", "Pad", "Gather", "Slice", "Split", "Expand", "Tile"),
    *("DepthToSpace", "SpaceToDepth", "ReduceMax", "ReduceMin"),
}
_BIAS = {"QLinearConv": 8, "QGemm": 6}
# The bounded activations that runtimes fuse. Any other range may be a calibration's.
_CLIPS = (0, 6), (0, 1), (-1, 1)


def read_model(path: Path) -> Model:
    """A tensor's float, quantised and dequantised forms are one layer."""
    library = library_for("onnx", "onnx", path)
    with naming_file(path):
        graph = onnx.graph_of(library, path)
        with read_by_library("an ONNX model"):
            return _Reader(library, graph, path).model()


class _Reader:
    def __init__(self, library: Any, graph: Any, path: Path) -> None:
        self._library, self._graph, self._folder = library, graph, str(path.parent)
        self._constants = {proto.name: proto for proto in graph.initializer}
        self._scales: dict[str, Scale] = {}

    def model(self) -> Model:
        sources = [value.name for value in (*self._graph.initializer, *self._graph.input)]
        layers = [Layer(None, ()) for _ in sources]
        positions = {name: position for position, name in enumerate(sources)}
        for node in self._graph.node:
            self._read_scales(node)
            inputs = tuple(positions[name] for name in node.input if name in positions)
            for output in filter(None, node.output):
                is_alias = node.op_type in _CONVERSIONS and node.input[0] in positions
                positions[output] = inputs[0] if is_alias else len(layers)
                layers += [] if is_alias else [Layer(None, inputs)]
        for node in reversed(self._graph.node):  # a table of embeddings has its rows' scale
            shared = self._scales.get(node.output[0]) if node.op_type == "Gather" else None
            if shared and shared.axis is None:
                self._scales.setdefault(node.input[0], shared)
        scales = {name: self._scales[name] for name in positions if name in self._scales}
        for name, scale in reversed(scales.items()):
            layer = layers[positions[name]]
            layers[positions[name]] = Layer(scale, layer.inputs, _activation(scale))
        for name, position in list(positions.items()):
            positions.setdefault(_SUFFIX.sub("", name), position)
        return Model(tuple(layers), positions, scales, is_graph=True)

    def _read_scales(self, node: Any) -> None:
        op, inputs = node.op_type, list(node.input)
        options = {a.name: self._library.helper.get_attribute_value(a) for a in node.attribute}
        if op == "Constant" and "value" in options:
            self._constants[node.output[0]] = options["value"]
        elif op == "Identity" and inputs[0] in self._constants:
            self._constants[node.output[0]] = self._constants[inputs[0]]
        if op in _KEEP_CODES and (shared := self._scales.get(inputs[0])) and shared.axis is None:
            self._scales |= dict.fromkeys(node.output, shared)
        for name, position in _quantised_tensors(node):
            scale, zero_point = (*inputs[position : position + 2], "", "")[:2]
            if scale in self._constants and (not zero_point or zero_point in self._constants):
                self._scales[name] = self._scale(scale, zero_point, op, options)
        bias = inputs[_BIAS[op]] if op in _BIAS and _BIAS[op] < len(inputs) else ""
        if bias and inputs[1] in self._constants and inputs[4] in self._constants:
            scales = self._values(inputs[1]) * self._values(inputs[4])
            axis = None if scales.size == 1 else -1
            self._scales[bias] = Scale(np.squeeze(scales), np.array(0), axis, None)

    def _scale(self, scale: str, zero_point: str, op: str, options: dict[str, Any]) -> Scale:
        scales = self._values(scale).astype(np.float32)
        zeros = self._values(zero_point) if zero_point else np.array(0)
        if scales.size == 1:
            return Scale(scales.reshape(()), zeros.reshape(()), None, None)
        if op in _CONVERSIONS:
            return Scale(scales, zeros, options.get("axis", 1), options.get("block_size") or None)
        is_per_row = op == "QLinearConv" or options.get("transB")
        column_axis = -1 if op == "QLinearMatMul" else 1
        return Scale(scales, zeros, 0 if is_per_row else column_axis, None)

    def _values(self, name: str) -> NDArray:
        return np.asarray(self._library.numpy_helper.to_array(self._constants[name], self._folder))


def _quantised_tensors(node: Any) -> Iterator[tuple[str, int]]:
    """Each with the position of its scale among the node's inputs."""
    if node.op_type == "DequantizeLinear":
        yield node.input[0], 1
    elif (last := _OUTPUT_SCALE.get(node.op_type)) is not None:
        yield node.output[0], last
        for position in range(_FIRST_INPUT.get(node.op_type, 0), (last or len(node.input)) - 2, 3):
            yield node.input[position], position + 1


def _activation(scale: Scale) -> tuple[float, float] | None:
    """A quantiser drops a ReLU or a Clip, since codes that end at its bounds do its work."""
    dtype = scale.zero_point.dtype
    if scale.axis is not None or dtype.kind not in "iu" or dtype.itemsize > 2:
        return None
    limits = np.iinfo(dtype)
    step, below = float(scale.scale), int(scale.zero_point) - limits.min
    span = step * (limits.max - limits.min)
    for low, high in _CLIPS:
        if math.isclose(span, high - low, rel_tol=1e-4) and abs(below + low / step) < 1:
            return low, high
    return None if below else (0, math.inf)
