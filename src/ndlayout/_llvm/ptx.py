"""The few instructions of NVIDIA's GPUs that LLVM does not choose by itself."""

import math
import struct

from .ir import Builder, Vector, like
from .target import Target

_LOG2_E = 1 / math.log(2)
(_LOG2_E_HEAD,) = struct.unpack("f", struct.pack("f", _LOG2_E))
_PAIRS = {"float16": "f16x2", "bfloat16": "bf16x2"}


def rounds_pairs(dtype_name: str, target: Target) -> bool:
    return target.is_gpu and dtype_name in _PAIRS and int(target.cpu.removeprefix("sm_")) >= 80


def rounded_pair(b: Builder, dtype_name: str, low: Vector, high: Vector) -> Vector:
    """Two float32 as the halves of a word. A single conversion runs at a quarter of this rate."""
    return _instruction(b, f"cvt.rn.{_PAIRS[dtype_name]}.f32", "i32", high, low)


def exp(b: Builder, x: Vector) -> Vector:
    """Of float32, as `2^(x log2(e) - n) * 2^n`. The hardware's power of two is within 2 ULP."""
    scaled = b.op("fmul", x, _LOG2_E_HEAD)
    scaled = b.intrinsic("minnum", b.intrinsic("maxnum", scaled, like(x, -126)), like(x, 127))
    biased = b.op("fadd", scaled, 1.5 * 2**23 + 127)  # leaves 2^n's exponent in the low bits
    rest = b.op("fsub", like(x, 1.5 * 2**23 + 127), biased)
    for part in _LOG2_E_HEAD, _LOG2_E - _LOG2_E_HEAD:
        rest = b.intrinsic("fma", x, like(x, part), rest)
    power = b.convert("bitcast", b.op("shl", b.bits_of(biased), 23), "float")
    # It flushes only what is below 2^-126, and then `power` is that small too.
    return b.op("fmul", _instruction(b, "ex2.approx.ftz.f32", "float", rest), power)


def _instruction(b: Builder, name: str, result: str, *args: Vector) -> Vector:
    operands = ", ".join(f"${number}" for number in range(1 + len(args)))
    constraints = ",".join(["=f" if result == "float" else "=r", *["f"] * len(args)])
    values = ", ".join(f"float {b.lane(arg)}" for arg in args)
    value = b.pure(
        f'call {result} asm "{name} {operands};", "{constraints}"({values}) memory(none)'
    )
    return Vector(
        b.pure(f"insertelement <1 x {result}> poison, {result} {value}, i32 0"), result, 1
    )
