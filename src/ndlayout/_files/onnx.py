"""ONNX's tensor files and the initialisers of its models, read by the onnx package."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from .. import _dtypes
from .describe import Description
from .errors import library_for, naming_tensor, read_by_library
from .opaque import Declared
from .reader import Reader
from .tensors import UNNAMED, Contents, Tensor

TENSOR: str = ".pb"
MODEL: str = ".onnx"
NAME = "onnx_name"  # in the metadata: what a tensor file calls its tensor


def read(reader: Reader, description: Description) -> Contents:
    onnx, path = library_for("onnx", "onnx", reader.path), reader.path
    if path.name.lower().endswith(TENSOR):
        with read_by_library("an ONNX tensor"):
            proto = onnx.load_tensor(path, format="protobuf")
            if not proto.data_type:  # protobuf parses many another message without complaint
                raise ValueError("it has no data type")
            metadata = {NAME: str(proto.name)} if proto.name else {}
            return Contents({UNNAMED: _tensor(onnx, proto, UNNAMED, reader)}, False, metadata)
    graph = graph_of(onnx, path)
    tensors = {}
    for proto in graph.initializer:
        with naming_tensor(proto.name), read_by_library("an ONNX tensor"):
            tensors[proto.name] = _tensor(onnx, proto, proto.name, reader)
    for sparse in graph.sparse_initializer:
        with naming_tensor(sparse.values.name), read_by_library("a sparse ONNX tensor"):
            values, indices = (_array(onnx, t, reader) for t in (sparse.values, sparse.indices))
            if indices.ndim == 2:
                indices = np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims))
            dense = np.zeros(math.prod(sparse.dims), values.dtype)
            dense[indices] = values
            tensors[sparse.values.name] = Tensor.of(dense.reshape(tuple(sparse.dims)))
    return Contents(tensors, named=True)


def graph_of(onnx: Any, path: Path) -> Any:
    with read_by_library("an ONNX model"):
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
    return model.graph


def _tensor(onnx: Any, proto: Any, name: str, reader: Reader) -> Tensor:
    if _dtypes.is_supported(onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)):
        return Tensor.of(_array(onnx, proto, reader))
    declared = Declared(
        name, onnx.TensorProto.DataType.Name(proto.data_type), (*proto.dims,), MODEL
    )
    return Tensor.of_opaque(declared, np.frombuffer(proto.SerializeToString(), np.uint8))


def _array(onnx: Any, proto: Any, reader: Reader) -> Any:
    """onnx keeps external data inside the model's folder."""
    values = onnx.numpy_helper.to_array(proto, str(reader.path.parent))
    return values if reader.mapped else np.require(values, requirements="W")
