"""What a product's kernels are given."""

from ..._llvm.ir import Builder
from .spec import Word


class Operands:
    """With experts, the scratch memory starts with where each one's tokens begin in a list, and
    then that list. The records follow its order.
    """

    def __init__(self, b: Builder, scratch: int) -> None:
        self.b, self.scratch = b, scratch

    def __getitem__(self, word: int) -> str:
        return self.b.word("%parameters", int(word))

    def address(self, operand: int, nbytes: str | int = 0) -> str:
        return self.b.advance(self.b.word("%operands", 2 * operand, "ptr"), nbytes)

    def start(self, matrix: str) -> str:
        """The address of an i32."""
        return self.address(self.scratch, self.b.scalar("mul", matrix, 4))

    def listed(self, position: str) -> str:
        """The address of an i32."""
        b = self.b
        return self.start(b.scalar("add", b.scalar("add", self[Word.MATRICES], 1), position))

    def number(self, address: str) -> str:
        return self.b.pure(f"sext i32 {self.b.fresh(f'load i32, ptr {address}, align 1')} to i64")

    def set_number(self, address: str, number: str) -> None:
        self.b.do(f"store i32 {self.b.pure(f'trunc i64 {number} to i32')}, ptr {address}")

    def record(self, block: str, position: str, nbytes: int) -> str:
        b = self.b
        row = b.scalar("add", self[Word.RECORDS], b.scalar("mul", block, self[Word.RECORD_PITCH]))
        return b.advance(self.address(self.scratch, row), b.scalar("mul", position, nbytes))


def copy(b: Builder, element: str, count: str, *sides: tuple[str, str | int]) -> None:
    """A few elements, one by one. The destination and the source each come with their step."""
    with b.loop(0, count) as n:
        to, source = (
            b.pure(f"getelementptr {element}, ptr {pointer}, i64 {b.scalar('mul', n, step)}")
            for pointer, step in sides
        )
        b.store(to, b.load(source, element, 1))
