"""ONNX's QuantizeLinear and DequantizeLinear on symbolic values.

The scale and the zero point already broadcast to `x`, and have the dtype to compute in.
"""

import numpy as np

from .._dtypes import DType, is_floating
from .elementwise import as_value, call, constant
from .graph import Term, Value

_LARGEST_FLOAT8 = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


def quantize(x: Term, scale: Value, zero_point: Value | None = None, *, dtype: DType) -> Value:
    value = call(np.divide, x.cast(scale.dtype), scale)
    if not is_floating(dtype):
        value = call(np.rint, value)
    if zero_point is not None:
        value = call(np.add, value, zero_point)
    if is_floating(dtype):  # a cast to an integer saturates by itself
        largest = _LARGEST_FLOAT8[dtype.name]
        value = call(np.maximum, value, constant(value, -largest))
        value = call(np.minimum, value, constant(value, largest))
    return value.cast(dtype)


def dequantize(x: Term, scale: Value, zero_point: Value | None = None, *, dtype: DType) -> Value:
    value = as_value(x)
    if zero_point is not None:
        value = call(np.subtract, value.cast(zero_point.dtype), zero_point)
    return call(np.multiply, value.cast(scale.dtype), scale).cast(dtype)
