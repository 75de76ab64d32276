"""softmax, sigmoid and erf on symbolic values. Narrow floats are computed as float32."""

from collections.abc import Sequence

import numpy as np

from .._dtypes import DType, is_floating, unpacked
from .._expr import Op
from .elementwise import as_value, call, constant, where
from .reductions import Axes, extreme, wide_sum
from .values import Term, Value, apply, materialised

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# Minimax polynomials, from the constant term up. Below 1, erf(x) = x + x * NEAR(x * x). From there
# until it rounds to 1, it is 1 - exp(FAR(x - 1)).
# fmt: off
_NEAR = {
    _FLOAT32: (
        0.1283791659128936, -0.37612627129738935, 0.1128360010318084, -0.026854441460228376,
        0.005189529279053641, -0.0008020787263944312, 7.888939079277634e-05,
    ),
    _FLOAT64: (
        0.12837916709551256, -0.3761263890318355, 0.11283791670945248, -0.026866170643275507,
        0.005223977607418073, -0.0008548325989456318, 0.00012055295313786938,
        -1.4924744542756571e-05, 1.6447516281199439e-06, -1.6209165839700863e-07,
        1.3722935122872527e-08, -7.801116147316704e-10,
    ),
}
_FAR = {
    _FLOAT32: (
        -1.849605608302428, -2.638958537604621, -0.8432268853758276, -0.041026211908734574,
        0.00902639045912838, -0.0011505794744878335,
    ),
    _FLOAT64: (
        -1.8496055099332485, -2.6389675142347255, -0.8431072563621709, -0.041561097966987974,
        0.010033824553341078, -0.001977897236471706, 0.00023730018072921617,
        2.634133228781106e-05, -2.7286489517088278e-05, 9.793658499797e-06,
        -2.2563358500868756e-06, 2.973883102644914e-07, 7.80296641883706e-09,
        -1.3826281977643305e-08, 3.1975933143335657e-09, -3.6250474798715845e-10,
        1.7397687350909825e-11,
    ),
}
# fmt: on
_SATURATED = {_FLOAT32: 4, _FLOAT64: 6}


def softmax(x: Term, axes: Axes, logarithm: bool) -> Value:
    value, dtype = _real("log_softmax" if logarithm else "softmax", x)
    if 0 in (value := materialised(value)).shape:
        return value.cast(dtype)
    shifted = call(np.subtract, value, extreme(value, np.maximum, axes, keepdims=True))
    grown = call(np.exp, shifted)
    whole = wide_sum(grown, value.dtype, axes, keepdims=True)
    if logarithm:
        return call(np.subtract, shifted, call(np.log, whole).cast(value.dtype)).cast(dtype)
    return call(np.multiply, grown, call(np.reciprocal, whole).cast(value.dtype)).cast(dtype)


def sigmoid(x: Term) -> Value:
    """The exponential never overflows, so results stay accurate down to the subnormals."""
    value, dtype = _real("sigmoid", x)
    small, one = call(np.exp, call(np.negative, call(np.absolute, value))), constant(value, 1)
    above = where(call(np.less, value, constant(value, 0)), small, one)
    return call(np.divide, above, call(np.add, one, small)).cast(dtype)


def erf(x: Term) -> Value:
    value, dtype = _real("erf", x)
    real, one = value.dtype, constant(value, 1)
    size, most = call(np.absolute, value), constant(value, _SATURATED[real])
    size = where(call(np.greater, size, most), most, size)
    near = apply(Op.MULTIPLY_ADD, real, size, _polynomial(call(np.square, size), _NEAR[real]), size)
    far = call(
        np.subtract, one, call(np.exp, _polynomial(call(np.subtract, size, one), _FAR[real]))
    )
    return call(np.copysign, where(call(np.less, size, one), near, far), value).cast(dtype)


def _real(operation: str, x: Term) -> tuple[Value, DType]:
    """In the dtype to compute in, and that of the result, which is what `exp` would give."""
    value = as_value(x)
    if value.dtype.kind == "c":
        raise TypeError(f"{operation}: x is {value.dtype}; pass real numbers")
    value = value.cast(unpacked(value.dtype))
    dtype = value.dtype if is_floating(value.dtype) else np.result_type(value.dtype, np.float16)
    return value.cast(_FLOAT64 if dtype == _FLOAT64 else _FLOAT32), dtype


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = constant(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = apply(Op.MULTIPLY_ADD, x.dtype, result, x, constant(x, coefficient))
    return result
