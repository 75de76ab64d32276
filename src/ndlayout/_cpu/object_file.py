"""Executables as one object file: their kernels, their constants, and the functions that run them.

NAME takes the parameters, then a count of items if the batch is open, then a workspace if it needs
any. NAME_part has `part` and `parts` before the workspace. Both return 0, or the code of an error.
With open extents, there is an Executable for each class of sizes, and NAME_sizes tells theirs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .._llvm.compiler import emit_object
from .._llvm.ir import Builder
from .._llvm.target import CACHE_LINE, Target
from .codegen import kernel
from .object_body import WORKSPACE_POINTER, Body, Module
from .size_program import OUTSIDE, SizeProgram

BAD_ARGUMENT = 1
MOST_PARTS, MOST_ITEMS = 1 << 16, 2**31 - 1  # so that no product overflows
_SHARE = "i64 %low, i64 %high, i64 %parts"


class Parameter(NamedTuple):
    is_number: bool = False  # an int64, where others are pointers
    item_bytes: int = 0  # by which an open batch moves it
    default: bytes = b""  # for a null pointer


class ObjectFile:
    """The last `extents` parameters are open extents."""

    def __init__(
        self, module: Module, parameters: Sequence[Parameter], is_open: bool, extents: int = 0
    ) -> None:
        self.module, self.is_open = module, is_open
        self.parameters = {f"%parameter{n}": p for n, p in enumerate(parameters)}
        self.extents = list(self.parameters)[len(parameters) - extents :]
        self._pointers = ", ".join(f"ptr {name}" for name in (*self.parameters, WORKSPACE_POINTER))

    def compile(self, name: str, body: Body) -> bytes:
        functions = {f"internal i32 @ndlayout.item({self._pointers}, {_SHARE})": body.b}
        return self._compile(name, functions, bool(body.workspace_bytes))

    def compile_classes(
        self, name: str, classes: Sequence[tuple[Body, bytes, list[object]]]
    ) -> bytes:
        """Each body with its path."""
        functions, choice = {}, Builder()
        arguments = f"{self._pointers}, {_SHARE}"
        for pointer in self.extents:
            less_one = choice.scalar("sub", choice.read(pointer), 1)
            with choice.unless(choice.scalar("icmp ult", less_one, MOST_ITEMS)):
                choice.leave(BAD_ARGUMENT)
        for number, (body, code, objects) in enumerate(classes):
            b, function = Builder(), f"i32 @ndlayout.body{number}"
            extents = list(map(b.read, self.extents))
            sizes = body.emit_sizes(SizeProgram(b, code, objects, extents, self.module.constant))
            b.leave(b.fresh(f"call {function}({', '.join([arguments, *sizes.values()])})"))
            functions[f"internal {function}({', '.join([arguments, *sizes])})"] = body.b
            function = f"i32 @ndlayout.class{number}({arguments}, ptr %sizes)"
            functions[f"internal {function} noinline optnone"] = b  # long, and run once
            status = choice.fresh(f"call {function}")
            with choice.when(choice.pure(f"icmp ne i32 {status}, {OUTSIDE}")):
                choice.leave(status)
        choice.leave(BAD_ARGUMENT)
        functions[f"internal i32 @ndlayout.choice({arguments}, ptr %sizes)"] = choice
        functions[f"internal i32 @ndlayout.item({arguments})"] = item = Builder()
        item.leave(item.fresh(f"call i32 @ndlayout.choice({arguments}, ptr null)"))

        declared = ", ".join(f"i64 {extent}" for extent in self.extents)
        functions[f"i32 @{name}_sizes({declared}, ptr %sizes)"] = b = Builder()
        with b.when(b.pure("icmp eq ptr %sizes, null")):
            b.leave(BAD_ARGUMENT)
        pointers = [b.counter(p) if p in self.extents else "null" for p in (*self.parameters, "")]
        arguments = ", ".join(f"ptr {pointer}" for pointer in pointers)
        b.leave(b.fresh(f"call i32 @ndlayout.choice({arguments}, i64 0, i64 0, i64 1, ptr %sizes)"))
        return self._compile(name, functions, True)

    def _compile(self, name: str, functions: dict[str, Builder], has_workspace: bool) -> bytes:
        target: Target = self.module.target
        functions |= (self._entry(name, in_parts, has_workspace) for in_parts in (False, True))
        for symbol, body, _ in self.module.kernels.values():
            functions[f"internal {kernel.signature(symbol)}"] = body
        text = kernel.module(functions, target, self.module.constants)
        if name in ("memcpy", "memset", "memmove") or text.count(f"@{name}(") > 1:
            raise ValueError(f"the kernels call the C library's {name}; choose another name")
        return emit_object(text, target)

    def _entry(self, name: str, in_parts: bool, has_workspace: bool) -> tuple[str, Builder]:
        """A part is a range of the batch, in units of one item over `parts`."""
        b, numbers = Builder(), ["%batch"] if self.is_open else []
        if in_parts:
            name, numbers = f"{name}_part", [*numbers, "%part", "%parts"]
        scratch = [WORKSPACE_POINTER] if has_workspace else []
        declared = [
            f"{'i64' if info.is_number else 'ptr'} {p}" for p, info in self.parameters.items()
        ]
        declared += [f"i64 {n}" for n in numbers] + [f"ptr {p}" for p in scratch]
        batch, part, parts = (
            n if n in numbers else usual
            for n, usual in (("%batch", "1"), ("%part", "0"), ("%parts", "1"))
        )
        sound = [b.scalar("icmp ule", *pair) for pair in ((batch, MOST_ITEMS), (parts, MOST_PARTS))]
        with b.unless(b.every([*sound, b.scalar("icmp ult", part, parts)])):
            b.leave(BAD_ARGUMENT)
        with b.when(b.scalar("icmp eq", batch, 0)):
            b.leave(0)
        needed = [p for p, info in self.parameters.items() if not (info.is_number or info.default)]
        with b.unless(b.every([b.pure(f"icmp ne ptr {p}, null") for p in needed + scratch])):
            b.leave(BAD_ARGUMENT)
        workspace = "null"
        if has_workspace:
            below = b.scalar("sub", 0, b.pure(f"ptrtoint ptr {WORKSPACE_POINTER} to i64"))
            workspace = b.advance(WORKSPACE_POINTER, b.scalar("and", below, CACHE_LINE - 1))

        low = b.scalar("mul", part, batch)
        high = b.scalar("add", low, batch)
        end = b.scalar("add", b.scalar("udiv", b.scalar("sub", high, 1), parts), 1)
        with b.loop(b.scalar("udiv", low, parts), end) as item:
            arguments = [f"ptr {self._of_item(b, pointer, item)}" for pointer in self.parameters]
            first, last = (
                b.scalar("sub", bound, b.scalar("mul", item, parts)) for bound in (low, high)
            )
            share = b.scalar("smax", first, 0), b.scalar("smin", last, parts), parts
            arguments += [f"ptr {workspace}", *(f"i64 {n}" for n in share)]
            status = b.fresh(f"call i32 @ndlayout.item({', '.join(arguments)})")
            with b.when(b.pure(f"icmp ne i32 {status}, 0")):
                b.leave(status)
        return f"i32 @{name}({', '.join(declared)})", b

    def _of_item(self, b: Builder, pointer: str, item: str) -> str:
        info = self.parameters[pointer]
        if info.is_number:
            return b.counter(pointer)
        moved = b.advance(pointer, b.scalar("mul", item, info.item_bytes))
        if not info.default:
            return moved
        return b.choose(
            b.pure(f"icmp eq ptr {pointer}, null"), self.module.constant(info.default), moved, "ptr"
        )
