"""How the threads of a row come by each other's totals: by shuffles within a warp, and between
warps through shared memory.
"""

from collections.abc import Sequence
from functools import partial

from .._expr import Expr
from .._llvm.ir import Builder, Vector, pairwise
from .._llvm.operations import apply
from .kernel import SHARED, Kernel
from .spec import WARP, ReductionSpec

_SHARED_BYTES = 16 << 10
_WARP_BITS = WARP.bit_length() - 1


def combined(b: Builder, node: Expr, x: Vector, y: Vector) -> Vector:
    assert node.combiner
    if x.element == "float" and node.combiner in ("maximum", "minimum"):
        return b.intrinsic(node.combiner, x, y)  # one instruction from sm_80 on
    return apply(b, node.combiner, node.dtype, x, y)


class Exchange:
    """`row` is a thread's among those of its block, and `term` its number within that."""

    def __init__(self, kernel: Kernel[ReductionSpec]) -> None:
        self.kernel, self.b, self.thread = kernel, kernel.b, kernel.register("tid")
        bits = list(enumerate(kernel.spec.thread_bits))
        self.of_rows = [bit for bit, is_reduced in bits if not is_reduced]
        of_terms = [bit for bit, is_reduced in bits if is_reduced]
        self.in_warp = [bit for bit in of_terms if bit < _WARP_BITS]
        self.of_warps = of_terms[len(self.in_warp) :]
        self.row, self.term = self._number(self.of_rows), self._number(of_terms)
        self.row_threads, self.term_threads = 1 << len(self.of_rows), 1 << len(of_terms)
        # Each warp's totals take so many slots, which keeps those read together in different banks.
        in_a_warp = WARP >> len(self.in_warp)
        self.pitch = self.row_threads + (in_a_warp if self.row_threads > in_a_warp else 0)
        self.variable, self.used = f"@{kernel.name}_totals", 0

    def shared_by_all(self, nodes: Sequence[Expr], totals: Sequence[Vector]) -> list[Vector]:
        """Each reduction's total, from each thread's share."""
        pairs = [(n, self._butterfly(n, total, self.in_warp)) for n, total in zip(nodes, totals)]
        if not self.of_warps:
            return [total for _, total in pairs]
        nbytes, results = (8 * self.pitch) << len(self.of_warps), []
        while pairs:
            if self.used + nbytes > _SHARED_BYTES:
                self.kernel.barrier()
                self.used = 0
            count = (_SHARED_BYTES - self.used) // nbytes
            batch, pairs = pairs[:count], pairs[count:]
            starts = range(self.used, self.used + nbytes * len(batch), nbytes)
            self.used, sizes = starts.stop, self.kernel.shared_bytes
            sizes[self.variable] = max(sizes.get(self.variable, 0), self.used)
            with self.b.when(self.b.pure(f"icmp eq i32 {self._number(self.in_warp)}, 0")):
                for start, (_, total) in zip(starts, batch):
                    place = self._place(start, self._number(self.of_warps), 0, total)
                    self.b.do(f"store {self._word(total)}, {place}")
            self.kernel.barrier()
            results += [self._of_all_warps(*pair, start) for start, pair in zip(starts, batch)]
        return results

    def _of_all_warps(self, node: Expr, model: Vector, start: int) -> Vector:
        """The threads of a warp share the reading."""
        b, bits = self.b, self.in_warp[: len(self.of_warps)]
        word, values = self._word(model), []
        for warp in range(0, 1 << len(self.of_warps), 1 << len(bits)):
            text = f"load {word.type}, {self._place(start, self._number(bits), warp, model)}"
            values.append(self._unworded(word._replace(name=b.fresh(text)), model))
        return self._butterfly(node, pairwise(partial(combined, b, node), values), bits)

    def _place(self, start: int, warp: str, more: int, value: Vector) -> str:
        b, size = self.b, self._word(value).bits // 8
        slot = b.pure(f"add i32 {b.pure(f'mul i32 {warp}, {self.pitch}')}, {self.row}")
        pointer = b.pure(f"getelementptr i{8 * size}, {SHARED} {self.variable}, i32 {slot}")
        start += more * self.pitch * size
        pointer = b.pure(f"getelementptr i8, {SHARED} {pointer}, i32 {start}")
        return f"{SHARED} {pointer}, align {size}"

    def _butterfly(self, node: Expr, total: Vector, bits: Sequence[int]) -> Vector:
        b = self.b
        for bit in bits:
            words, others = b.reinterpret(self._word(total), "i32"), []
            for number in range(words.lanes):
                args = "-1", b.lane(words, number), str(1 << bit), str(WARP - 1)
                text = b.call_text(
                    "i32", "llvm.nvvm.shfl.sync.bfly.i32", *[("i32", a) for a in args]
                )
                other = b.pure(f"insertelement <1 x i32> poison, i32 {b.fresh(text)}, i32 0")
                others.append(Vector(other, "i32", 1))
            word = b.reinterpret(b.joined(others, words.lanes), f"i{32 * words.lanes}")
            total = combined(b, node, total, self._unworded(word, total))
        return total

    def _word(self, value: Vector) -> Vector:
        return self.b.convert("zext", self.b.bits_of(value), f"i{max(value.bits, 32)}")

    def _unworded(self, word: Vector, model: Vector) -> Vector:
        return self.b.convert(
            "bitcast", self.b.convert("trunc", word, f"i{model.bits}"), model.element
        )

    def _number(self, bits: Sequence[int]) -> str:
        """These bits of the thread's number, side by side."""
        b, fields = self.b, dict[int, int]()
        for place, bit in enumerate(bits):
            fields[bit - place] = fields.get(bit - place, 0) | 1 << place
        number = "0"
        for shift, mask in fields.items():
            field = b.pure(f"and i32 {b.pure(f'lshr i32 {self.thread}, {shift}')}, {mask}")
            number = field if number == "0" else b.pure(f"or i32 {number}, {field}")
        return number
