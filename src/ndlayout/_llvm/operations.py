"""Each elementwise operation, named and defined as NumPy's ufunc, for each kind of dtype.

A bool is a mask (i1) here, and a byte only in memory. Narrow floats are computed as float32 and
rounded after every step, as NumPy does; a bfloat16 may stay in its float32 until it is stored.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from .._dtypes import DType, NDArray, is_floating, is_from_ml_dtypes
from .._expr import Expr, Op
from . import elementary, neon, power, ptx
from .casts import as_stored, cast, element_of, rounded, rounded_like_bfloat
from .division import Division, divide_floats, divide_integers
from .ir import Builder, Vector, constant, like
from .target import Target

Emitter: TypeAlias = Callable[..., Vector]  # takes the Builder, then the arguments

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_STRUCTURAL = (
    Op.LOAD,
    Op.CONST,
    Op.CAST,
    Op.VIEW,
    Op.JOIN,
    Op.ROUND,
    Op.WHERE,
    Op.SAMPLE,
    Op.DOT,
    Op.INDEX,
    Op.SHARED,
    Op.LOOKUP,
    Op.UNLESS,
)
_EXACT = ("absolute", "negative", "maximum", "minimum", "floor", "ceil", "trunc", "rint")
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "square", "reciprocal", "sqrt")


def has_kernel(node: Expr) -> bool:
    if node.op in _STRUCTURAL or node.combiner:
        return True
    dtype = node.args[0].dtype
    return node.op in _table(dtype) and not (is_from_ml_dtypes(dtype) and dtype.itemsize == 1)


def compute(b: Builder, node: Expr, args: Sequence[Vector], lanes: int, target: Target) -> Vector:
    if node.op == Op.CONST:
        return bits_as(b, node.value, node.dtype, lanes)
    dtypes = [arg.dtype for arg in node.args]
    args = [b.truth(x) if dtype.kind == "b" else x for x, dtype in zip(args, dtypes)]
    if node.op == Op.CAST:
        return cast(b, args[0], dtypes[0], node.dtype, target)
    if node.op == Op.VIEW:
        return b.convert("bitcast", as_stored(b, args[0], dtypes[0]), element_of(node.dtype))
    if node.op == Op.JOIN:
        pairs = b.shuffle(args[1], args[0], [n // 2 + n % 2 * lanes for n in range(2 * lanes)])
        return b.reinterpret(pairs, "i64")
    if node.op == Op.ROUND:
        return rounded(b, node, args[0], args[1] if args[1:] else None, target)
    if node.op == Op.LOOKUP:
        return _lookup(b, args[0], np.frombuffer(node.value, node.dtype), target)
    if node.op == Op.WHERE:
        if args[1].element != args[2].element:
            args[1:] = (cast(b, x, node.dtype, _FLOAT32, target) for x in args[1:])
        return b.select(*args)

    if is_floating(dtypes[0]) and dtypes[0].itemsize == 2:
        wide = [cast(b, x, dtypes[0], _FLOAT32, target) for x in args]
        y = _FLOAT[node.op](b, *wide)
        if is_from_ml_dtypes(node.dtype):
            if node.op == "sign":  # theirs keeps -0.0
                return b.intrinsic("copysign", y, wide[0])
            if node.op in _EXACT:
                return y
            # A GPU's NaN has all bits set, which that rounding would carry into the sign.
            if node.op in _ARITHMETIC and not target.is_gpu:
                return rounded_like_bfloat(b, y)
        return cast(b, y, _FLOAT32, node.dtype, target) if y.is_float else y
    if node.op == "exp" and target.is_gpu and args[0].bits == 32:
        return ptx.exp(b, args[0])
    if node.op == "exp":
        return elementary.exp(b, args[0], avx512=target.is_x86 and target.vector_bytes == 64)
    if dtypes[0] != dtypes[-1]:
        # int64 against uint64: a negative number compares with anything as 0 does with 1.
        negative = b.compare("slt", args[dtypes.index(_INT64)], 0)
        args = [b.select(negative, dtype != _INT64, x) for x, dtype in zip(args, dtypes)]
        return _UNSIGNED[node.op](b, *args)
    return apply(b, node.op, dtypes[0], *args)


def apply(b: Builder, op: str, dtype: DType, *args: Vector) -> Vector:
    return _table(dtype)[op](b, *args)


def bits_as(b: Builder, bits: int, dtype: DType, lanes: int) -> Vector:
    words = constant(f"i{8 * dtype.itemsize}", [bits] * lanes)
    return b.convert("bitcast", words, element_of(dtype))


def _lookup(b: Builder, index: Vector, entries: NDArray, target: Target) -> Vector:
    """AVX2 and NEON permute registers. Elsewhere, each bit of the index picks between halves."""
    element, width = element_of(entries.dtype), target.vector_bytes // 4
    if index.lanes > width and not index.lanes % 2:
        halves = range(index.lanes // 2), range(index.lanes // 2, index.lanes)
        low, high = (_lookup(b, b.shuffle(index, None, h), entries, target) for h in halves)
        return b.shuffle(low, high, range(index.lanes))
    if len(entries) == 1:
        return constant(element, entries.tolist() * index.lanes)
    if target.is_arm and index.lanes <= width:
        return b.convert("bitcast", neon.looked_up(b, index, entries.tobytes()), element)
    if target.is_x86 and index.lanes <= len(entries) == width > 4:
        name = "llvm.x86.avx512.permvar.si.512" if width == 16 else "llvm.x86.avx2.permd"
        wide = b.shuffle(index, None, [*range(index.lanes), *[0] * (width - index.lanes)])
        args = (
            (wide.type, constant("i32", entries.view("i4").tolist()).name),
            (wide.type, wide.name),
        )
        words = wide._replace(name=b.pure(b.call_text(wide.type, name, *args)))
        return b.convert("bitcast", b.shuffle(words, None, range(index.lanes)), element)
    low, high = (_lookup(b, index, half, target) for half in np.split(entries, 2))
    return b.select(b.truth(b.op("and", index, len(entries) // 2)), high, low)


def _table(dtype: DType) -> dict[str, Emitter]:
    return {"b": _BOOL, "i": _SIGNED, "u": _UNSIGNED}.get(dtype.kind, _FLOAT)


def _instruction(op: str) -> Emitter:
    return lambda b, x, y: b.op(op, x, y)


def _intrinsic(name: str) -> Emitter:
    return lambda b, *args: b.intrinsic(name, *args)


def _comparison(predicate: str) -> Emitter:
    return lambda b, x, y: b.compare(predicate, x, y)


def _comparisons(*predicates: str) -> dict[str, Emitter]:
    names = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
    return dict(zip(names, map(_comparison, predicates)))


def _divisions(divide: Callable[[Builder, Vector, Vector], Division]) -> dict[str, Emitter]:
    """Each emits all three results; LLVM drops the unused ones."""

    def result(name: str) -> Emitter:
        return lambda b, x, y: getattr(divide(b, x, y), name)

    return {name: result(name) for name in Division._fields}


def _shift(op: str) -> Emitter:
    """Shifting by the width or more, or by a negative count, shifts everything out."""

    def shift(b: Builder, x: Vector, count: Vector) -> Vector:
        shifted = b.op(op, x, b.intrinsic("umin", count, like(count, x.bits - 1)))
        return shifted if op == "ashr" else b.select(b.compare("ult", count, x.bits), shifted, 0)

    return shift


def _extreme(predicate: str, keeps_nan: bool) -> Emitter:
    def extreme(b: Builder, x: Vector, y: Vector) -> Vector:
        chosen = b.select(b.compare(predicate, x, y), x, y)  # one instruction; NaN picks y
        tested = x if keeps_nan else y
        return b.select(b.compare("uno", tested, tested), x, chosen)

    return extreme


def _float_sign(b: Builder, x: Vector) -> Vector:
    unit = b.intrinsic("copysign", like(x, 1.0), x)
    return b.select(b.compare("one", x, 0.0), unit, b.select(b.compare("oeq", x, 0.0), 0.0, x))


def _always(answer: bool) -> Emitter:
    return lambda b, x: constant("i1", [answer] * x.lanes)


def _unchanged(b: Builder, x: Vector) -> Vector:
    return x


_WHOLE: dict[str, Emitter] = {
    **dict.fromkeys(["floor", "ceil", "trunc", "positive", "conjugate"], _unchanged),
    **{f"bitwise_{op}": _instruction(op) for op in ("and", "or", "xor")},
    "invert": lambda b, x: b.op("xor", x, -1),
    "isnan": _always(False),
    "isinf": _always(False),
    "isfinite": _always(True),
}
_BOOL: dict[str, Emitter] = {
    **_WHOLE,
    **_comparisons("eq", "ne", "ult", "ule", "ugt", "uge"),
    **dict.fromkeys(["add", "maximum", "fmax", "logical_or"], _instruction("or")),
    **dict.fromkeys(["multiply", "minimum", "fmin", "logical_and"], _instruction("and")),
    "logical_xor": _instruction("xor"),
    "logical_not": _WHOLE["invert"],
    "absolute": _unchanged,
}
_INTEGER: dict[str, Emitter] = {
    **_WHOLE,
    "add": _instruction("add"),
    "subtract": _instruction("sub"),
    "multiply": _instruction("mul"),
    "square": lambda b, x: b.op("mul", x, x),
    "negative": lambda b, x: b.op("sub", like(x, 0), x),
    "power": power.integer_power,
    "left_shift": _shift("shl"),
}
_SIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_comparisons("eq", "ne", "slt", "sle", "sgt", "sge"),
    **_divisions(lambda b, x, y: divide_integers(b, x, y, signed=True)),
    **dict.fromkeys(["maximum", "fmax"], _intrinsic("smax")),
    **dict.fromkeys(["minimum", "fmin"], _intrinsic("smin")),
    "absolute": lambda b, x: b.intrinsic("smax", x, b.op("sub", like(x, 0), x)),
    "sign": lambda b, x: b.intrinsic("smax", b.intrinsic("smin", x, like(x, 1)), like(x, -1)),
    "right_shift": _shift("ashr"),
}
_UNSIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_comparisons("eq", "ne", "ult", "ule", "ugt", "uge"),
    **_divisions(lambda b, x, y: divide_integers(b, x, y, signed=False)),
    **dict.fromkeys(["maximum", "fmax"], _intrinsic("umax")),
    **dict.fromkeys(["minimum", "fmin"], _intrinsic("umin")),
    "absolute": _unchanged,
    "sign": lambda b, x: b.intrinsic("umin", x, like(x, 1)),
    "right_shift": _shift("lshr"),
}
_FLOAT: dict[str, Emitter] = {
    **_comparisons("oeq", "une", "olt", "ole", "ogt", "oge"),
    **_divisions(divide_floats),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **dict.fromkeys(["absolute", "fabs"], _intrinsic("fabs")),
    **dict.fromkeys(["positive", "conjugate"], _unchanged),
    "add": _instruction("fadd"),
    "subtract": _instruction("fsub"),
    "multiply": _instruction("fmul"),
    "divide": _instruction("fdiv"),
    "square": lambda b, x: b.op("fmul", x, x),
    "reciprocal": lambda b, x: b.op("fdiv", like(x, 1.0), x),
    "negative": elementary.negated,
    "sign": _float_sign,
    "maximum": _extreme("ogt", keeps_nan=True),
    "minimum": _extreme("olt", keeps_nan=True),
    "fmax": _extreme("ogt", keeps_nan=False),
    "fmin": _extreme("olt", keeps_nan=False),
    "isnan": lambda b, x: b.compare("uno", x, x),
    "isinf": lambda b, x: b.compare("oeq", b.intrinsic("fabs", x), math.inf),
    "isfinite": lambda b, x: b.compare("olt", b.intrinsic("fabs", x), math.inf),
    "signbit": lambda b, x: b.compare("slt", b.bits_of(x), 0),
    Op.MULTIPLY_ADD: elementary.multiply_add,
    "power": power.float_power,
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "tanh": elementary.tanh,
    "sin": elementary.sin,
    "cos": elementary.cos,
}
