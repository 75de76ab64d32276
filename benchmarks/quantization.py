"""Quantising and dequantising, beside ONNX Runtime's operators on plain arrays of as many items."""

from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import ndlayout as nl

from .timing import plain_copies

ACTIVATIONS = 32, 64, 56, 56


class Case(NamedTuple):
    function: str
    dtype: str
    layouts: tuple = ("nchw", "nchw")
    options: tuple = ()
    shape: tuple = ACTIVATIONS

    @property
    def name(self):
        options = "".join(f", {name} {value}" for name, value in self.options)
        return f"{self.function} {self.dtype}{options}, {' to '.join(dict.fromkeys(self.layouts))}"


PER_CHANNEL, BLOCKS = (("axis", 1),), (("axis", 1), ("block_size", 32))
CASES = [
    case
    for function, way in (("quantize", 1), ("dequantize", -1))
    for case in [
        Case(function, "int8"),
        Case(function, "uint8", options=PER_CHANNEL),
        Case(function, "int8", ("nchw", "nChw16c")[::way]),
        Case(function, "int8", ("nchw", "nhwc")[::way], PER_CHANNEL),
        Case(function, "int8", ("ab", "ab"), BLOCKS, (4096, 4096)),
        Case(function, "float8_e4m3fn"),
        Case(function, "int4", ("ab", "ab"), BLOCKS, (4096, 4096)),
    ]
]


def contenders(case):
    """Each contender's call, once its result has been checked."""
    rng, options = np.random.default_rng(0), dict(case.options)
    shape = () if not options else case.shape[1:2]
    shape = (case.shape[0], case.shape[1] // 32) if "block_size" in options else shape
    scale = np.asarray(rng.uniform(0.02, 0.04, shape), np.float32)
    zero = np.full(shape, 0 if "float" in case.dtype or "block_size" in options else 3, case.dtype)
    source = nl.asarray(rng.standard_normal(case.shape, np.float32)).to(copy=True)
    dtype = case.dtype
    if case.function == "dequantize":
        source, dtype = nl.quantize(source, scale, zero, dtype=dtype, **options), "float32"
    x = source.to(case.layouts[0], copy=True)
    out, theirs = (nl.zeros(case.shape, dtype=dtype, layout=tag) for tag in (case.layouts[1], "C"))

    function, zero_point = getattr(nl, case.function), zero if zero.any() else 0
    calls = {
        "ndlayout": lambda: function(x, scale, zero_point, out=out, **options),
        "ONNX Runtime": _operator(case, source, theirs, {"scale": scale, "zero": zero}),
    }
    for call in calls.values():
        call()
    assert np.array_equal(out.to("C").storage, theirs.storage), case.name
    return calls | plain_copies(x.nbytes + out.nbytes + scale.nbytes)


def _operator(case, source, result, constants):
    kinds = [helper.np_dtype_to_tensor_dtype(array.dtype) for array in (source, result)]
    name = f"{case.function.capitalize()}Linear"
    graph = helper.make_graph(
        [helper.make_node(name, ["x", *constants], ["y"], **dict(case.options))],
        name,
        *([helper.make_tensor_value_info(n, kind, case.shape)] for n, kind in zip("xy", kinds)),
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = nl.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, kinds[0], case.shape, source.storage.ctypes.data)
    binding.bind_output("y", "cpu", 0, kinds[1], case.shape, result.storage.ctypes.data)
    return lambda _alive=(source, result): session.run_with_iobinding(binding)
