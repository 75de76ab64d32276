"""Arm's instructions that LLVM does not choose by itself."""

from collections.abc import Sequence

import numpy as np

from .._dtypes import DType
from .ir import Builder, Vector, constant, like


def load_fields(b: Builder, pointer: str, model: Vector, count: int) -> list[Vector]:
    """ld2 to ld4: a vector for each of so many interleaved channels."""
    kind = f"{{{', '.join([model.type] * count)}}}"
    function = f"llvm.aarch64.neon.ld{count}.{model.suffix}.p0"
    fields = b.fresh(b.call_text(kind, function, ("ptr", pointer)))
    return [model._replace(name=b.pure(f"extractvalue {kind} {fields}, {n}")) for n in range(count)]


def store_fields(b: Builder, pointer: str, fields: Sequence[Vector]) -> None:
    """st2 to st4."""
    function = f"llvm.aarch64.neon.st{len(fields)}.{fields[0].suffix}.p0"
    b.do(b.call_text("void", function, *((v.type, v.name) for v in fields), ("ptr", pointer)))


def nearest(b: Builder, x: Vector) -> Vector:
    """fcvtns: float32 to int32, to even and with saturation."""
    model, parts = Vector("", "i32", 4), []
    for first in range(0, x.lanes, 4):
        quad = b.shuffle(x, None, [n if n < x.lanes else None for n in range(first, first + 4)])
        parts.append(b.native("aarch64.neon.fcvtns.v4i32.v4f32", model, quad))
    return b.joined(parts, x.lanes)


def looked_up(b: Builder, index: Vector, table: bytes) -> Vector:
    """tbl: from 16 words, by the low bits of at most four indices."""
    wide = b.op("and", b.shuffle(index, None, [n % index.lanes for n in range(4)]), 15)
    places = b.reinterpret(b.op("add", b.op("mul", wide, 0x04040404), 0x03020100), "i8")
    parts = [constant("i8", table[n : n + 16]) for n in range(0, 64, 16)]
    entries = b.native("aarch64.neon.tbl4.v16i8", places, *parts, places)
    return b.shuffle(b.reinterpret(entries, "i32"), None, range(index.lanes))


def narrowed(b: Builder, x: Vector, to: DType) -> Vector:
    """sqxtn and sqxtun: signed lanes are halved, with saturation, until they fit."""
    while x.bits > 8 * to.itemsize:
        limits = np.iinfo(to if x.bits == 16 * to.itemsize else f"i{x.bits // 16}")
        x = b.intrinsic("smin", b.intrinsic("smax", x, like(x, limits.min)), like(x, limits.max))
        x = b.convert("trunc", x, f"i{limits.bits}")
    return x
