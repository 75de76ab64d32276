"""The IR of a product with a packed weight, which `product_schedule.py` describes."""

from functools import partial, reduce

import numpy as np

from .._llvm.casts import as_stored, cast, element_of
from .._llvm.ir import Vector, constant
from .._lower.dot import BIAS, EXPERTS, GROUPS
from .kernel import SHARED, Kernel, part
from .spec import ProductSpec
from .unpacking import Unpacker

_F32 = np.dtype(np.float32)
_RESULT, _TOKENS, _FIRST_FIELD = range(3)


class ProductKernel(Kernel[ProductSpec]):
    def emit(self) -> None:
        b, spec = self.b, self.spec
        thread, block = (self.widened(self.register(name)) for name in ("tid", "ctaid"))
        tiles = self.parameter("tiles", kind="i32")
        strip = self.widened(b.pure(f"udiv i32 {self.register('ctaid')}, {tiles}"))
        # Tiles count fastest, so that all but one find their rows in the cache.
        tile = b.scalar("sub", block, b.scalar("mul", strip, self.parameter("tiles")))
        self.first_row = b.scalar("mul", strip, spec.strip)
        self.first_token = b.scalar("mul", tile, spec.tile)
        self.matrix = self._entry(EXPERTS, tile) if EXPERTS in spec.extras else "0"

        lane, share = (b.scalar(op, thread, spec.strip) for op in ("urem", "udiv"))
        self.row = self._within("rows", self.first_row, lane)
        self.tokens = [self._within("tokens", self.first_token, n) for n in range(spec.tile)]
        self.sums = [b.variable(constant("float", [0])) for _ in self.tokens]
        with b.loop(share, periods := self.parameter("periods"), spec.shares) as period:
            self._multiply(period, len(spec.period.values))
        if spec.tail:
            with b.when(b.scalar("icmp eq", share, b.scalar("urem", periods, spec.shares))):
                self._multiply(periods, spec.tail)

        for token, total in enumerate(self.sums):
            slot = b.scalar("add", lane, token * spec.strip)
            b.do(f"store {b.get(total)}, {self._shared(share, slot)}")
        self.barrier()
        with b.loop(thread, spec.tile * spec.strip, spec.threads) as slot:
            self._write(slot)

    def _within(self, count: str, first: str, more: str | int) -> str:
        """Past the end, the last one is repeated."""
        b = self.b
        return b.scalar(
            "smin", b.scalar("add", first, more), b.scalar("sub", self.parameter(count), 1)
        )

    def _operand(self, extra: str) -> int:
        return _FIRST_FIELD + len(self.spec.fields) + self.spec.extras.index(extra)

    def _entry(self, extra: str, index: str) -> str:
        return self.widened(self.b.lane(self.words(self._operand(extra), [index])))

    def _multiply(self, period: str, columns: int) -> None:
        b, spec = self.b, self.spec
        group_of = partial(self._entry, GROUPS)
        unpacker = Unpacker(self, _FIRST_FIELD, self.matrix, self.row, period, columns, group_of)
        first, sums = b.scalar("mul", period, len(spec.period.values)), list(map(b.get, self.sums))
        for column, node in enumerate(spec.period.values[:columns]):
            weight = unpacker.value(node)
            xs = [self._activation(token, first, column) for token in self.tokens]
            sums = [b.intrinsic("fma", x, weight, total) for x, total in zip(xs, sums)]
        for variable, total in zip(self.sums, sums):
            b.put(variable, total)

    def _activation(self, token: str, first: str, column: int) -> Vector:
        b, width = self.b, self.spec.accesses[_TOKENS].width
        row = b.scalar("mul", token, self.stride(_TOKENS, 0))
        return self._float(_TOKENS, [row, first, str(column // width * width)], column % width)

    def _float(self, operand: int, offsets: list[str], lane: int = 0) -> Vector:
        b, dtype = self.b, self.spec.dtypes[operand]
        bits = part(b, self.words(operand, offsets), lane, dtype.itemsize)
        return cast(b, b.convert("bitcast", bits, element_of(dtype)), dtype, _F32, self.target)

    def _shared(self, share: str | int, slot: str) -> str:
        """The pitch keeps a warp's stores in different banks."""
        b, spec, variable = self.b, self.spec, f"@{self.name}_sums"
        pitch = (spec.tile | 1) * spec.strip
        self.shared_bytes[variable] = 4 * pitch * spec.shares
        index = b.scalar("add", b.scalar("mul", share, pitch), slot)
        return (
            f"{SHARED} {b.pure(f'getelementptr float, {SHARED} {variable}, i64 {index}')}, align 4"
        )

    def _write(self, slot: str) -> None:
        b, spec, dtype = self.b, self.spec, self.spec.dtypes[0]
        row, token = (b.scalar(op, slot, spec.strip) for op in ("urem", "udiv"))
        row, token = b.scalar("add", self.first_row, row), b.scalar("add", self.first_token, token)
        rows, tokens = self.parameter("rows"), self.parameter("tokens")
        with b.when(
            b.every([b.scalar("icmp slt", row, rows), b.scalar("icmp slt", token, tokens)])
        ):
            loads = (f"load <1 x float>, {self._shared(n, slot)}" for n in range(spec.shares))
            total = reduce(partial(b.op, "fadd"), [Vector(b.fresh(n), "float", 1) for n in loads])
            if BIAS in spec.extras:
                first = b.scalar("mul", self.matrix, self.stride(bias := self._operand(BIAS), 0))
                total = b.op("fadd", total, self._float(bias, [first, row]))
            words = b.bits_of(as_stored(b, cast(b, total, _F32, dtype, self.target), dtype))
            self.store(_RESULT, [b.scalar("mul", token, rows), row], words, "true")
