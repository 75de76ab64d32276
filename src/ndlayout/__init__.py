"""A NumPy-compatible array whose memory layout is a value.

A layout never changes an array's logical shape, only where its elements lie:

>>> import numpy as np
>>> import ndlayout as nl
>>> x = nl.asarray(np.ones((1, 20, 7, 7), np.float32)).to("nChw16c", "bfloat16")
>>> x.shape, x.physical.shape
((1, 20, 7, 7), (1, 2, 7, 7, 16))

Where to start:

- `asarray` and `from_physical` wrap memory, and `Array.to` converts it.
- `Layout` describes a format. The command `ndlayout formats` lists the vendors' names.
- NumPy's operators and functions work on Arrays, and `fuse` makes one kernel of many.
- `load` and `save` handle files. `compare` and `guess_layout` debug a device's dumps.
- `image.to_tensor` prepares camera frames. `quantize` and `weights` quantise.
"""

import importlib as _importlib
import typing as _typing

from numpy import (
    bool,
    complex64,
    complex128,
    e,
    float16,
    float32,
    float64,
    inf,
    int8,
    int16,
    int32,
    int64,
    nan,
    newaxis,
    pi,
    uint8,
    uint16,
    uint32,
    uint64,
)

from . import _dynamo
from ._array.array import API_VERSIONS as _API_VERSIONS
from ._array.array import Array
from ._array.assignment import asarray, copyto
from ._cpu.threads import get_num_threads, set_num_threads
from ._cuda import DeviceError
from ._dtypes import ML_NAMES as _ML_NAMES
from ._functions import protocols as _protocols  # noqa: F401  # serves the array's methods
from ._functions.activations import erf, log_softmax, sigmoid, softmax
from ._functions.arranging import pad, repeat, roll, tile
from ._functions.creation import (
    empty,
    empty_like,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from ._functions.data_types import NamespaceInfo as _NamespaceInfo
from ._functions.data_types import astype, can_cast, finfo, iinfo, isdtype, result_type
from ._functions.elementwise import (
    abs,
    acos,
    acosh,
    add,
    add_n,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    axpby,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    conj,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    imag,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    real,
    reciprocal,
    remainder,
    rint,
    round,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from ._functions.exchange import from_dlpack
from ._functions.gathers import nonzero, take, take_along_axis
from ._functions.joining import array_split, concat, split, stack, unstack
from ._functions.long_tail import (
    arange,
    argsort,
    cumulative_prod,
    cumulative_sum,
    diff,
    eye,
    isin,
    linspace,
    matmul,
    meshgrid,
    searchsorted,
    sort,
    tensordot,
    tril,
    triu,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
    vecdot,
)
from ._functions.physical import from_physical
from ._functions.quantization import choose_scale, dequantize, quantize
from ._functions.reductions import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from ._functions.top_k import top_k
from ._functions.views import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    transpose,
)
from ._graph.fuse import fuse
from ._interop.pickling import _unpickle_array as _unpickle_array
from ._layout import Layout, LayoutError
from ._layout.layout import _unpickle_layout as _unpickle_layout
from ._program.explain import explain
from ._settings import configure

if _typing.TYPE_CHECKING:
    from ml_dtypes import bfloat16 as bfloat16
    from ml_dtypes import float4_e2m1fn as float4_e2m1fn
    from ml_dtypes import float6_e2m3fn as float6_e2m3fn
    from ml_dtypes import float6_e3m2fn as float6_e3m2fn
    from ml_dtypes import float8_e4m3b11fnuz as float8_e4m3b11fnuz
    from ml_dtypes import float8_e4m3fn as float8_e4m3fn
    from ml_dtypes import float8_e4m3fnuz as float8_e4m3fnuz
    from ml_dtypes import float8_e5m2 as float8_e5m2
    from ml_dtypes import float8_e5m2fnuz as float8_e5m2fnuz
    from ml_dtypes import float8_e8m0fnu as float8_e8m0fnu
    from ml_dtypes import int2 as int2
    from ml_dtypes import int4 as int4
    from ml_dtypes import uint2 as uint2
    from ml_dtypes import uint4 as uint4

    from . import cuda as cuda
    from . import ffi as ffi
    from . import fft as fft
    from . import image as image
    from . import linalg as linalg
    from . import ncnn as ncnn
    from . import nd4j as nd4j
    from . import onednn as onednn
    from . import torch as torch
    from . import weights as weights
    from ._compare import compare
    from ._export import export
    from ._files import load, save
    from ._guess import guess_layout
else:
    # These are imported on first use, which keeps `import ndlayout` quick.
    _SUBMODULES = (
        "cuda",
        "ffi",
        "fft",
        "image",
        "linalg",
        "ncnn",
        "nd4j",
        "onednn",
        "torch",
        "weights",
    )
    _HOMES = {
        "compare": "._compare",
        "guess_layout": "._guess",
        "export": "._export",
        "load": "._files",
        "save": "._files",
        **dict.fromkeys(_ML_NAMES, "ml_dtypes"),
    }

    def __getattr__(name):
        if name in _SUBMODULES:
            return _importlib.import_module(f".{name}", __name__)
        if name in _HOMES:
            return getattr(_importlib.import_module(_HOMES[name], __name__), name)
        raise AttributeError(f"module 'ndlayout' has no attribute {name!r}")

    def __dir__():
        # `help` would import PyTorch, which may be missing.
        return sorted({*globals(), *_SUBMODULES, *_HOMES} - {"torch"})


__version__ = "0.1.0"
__array_api_version__ = _API_VERSIONS[-1]
__array_namespace_info__ = _NamespaceInfo
concatenate = concat
# All fused functions are called through the code of this one.
_dynamo.keep_out(fuse(abs)._function)  # type: ignore[attr-defined]

__all__ = [
    "Array",
    "DeviceError",
    "Layout",
    "LayoutError",
    "abs",
    "acos",
    "acosh",
    "add",
    "add_n",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "array_split",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "axpby",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "choose_scale",
    "clip",
    "compare",
    "complex64",
    "complex128",
    "concat",
    "concatenate",
    "configure",
    "conj",
    "copysign",
    "copyto",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "dequantize",
    "diff",
    "divide",
    "e",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "explain",
    "expm1",
    "export",
    "eye",
    "finfo",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "from_physical",
    "full",
    "full_like",
    "fuse",
    "get_num_threads",
    "greater",
    "greater_equal",
    "guess_layout",
    "hypot",
    "iinfo",
    "imag",
    "image",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "nd4j",
    "negative",
    "newaxis",
    "nextafter",
    "nonzero",
    "not_equal",
    "ones",
    "ones_like",
    "pad",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prod",
    "quantize",
    "real",
    "reciprocal",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "rint",
    "roll",
    "round",
    "save",
    "searchsorted",
    "set_num_threads",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "top_k",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "var",
    "vecdot",
    "where",
    "zeros",
    "zeros_like",
]
