"""A Program as a C function: what its parameters are, and what is built in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core import ArrayType
from .._program.program import Program, Refusal


class Parameter(NamedTuple):
    name: str
    type: ArrayType | None  # of one item; None for an int64
    note: str = ""  # in place of the type's description and size
    label: str = ""  # as in out0, whatever its name
    item_bytes: int = 0  # by which an open batch moves it
    default: bytes = b""  # for a null pointer


class Interface(NamedTuple):
    """`homes` has for each slot the number of its parameter, its bytes, a Size, or None for a
    temporary.
    """

    program: Program
    parameters: Sequence[Parameter]  # first the results
    homes: Sequence[Any]
    is_open: bool = False
    errors: Sequence[tuple[str, Refusal]] = ()  # with a name for each one's code
    constants: Sequence[tuple[str, int]] = ()
    extents: int = 0  # how many of the last parameters are open extents

    def all_errors(self) -> list[tuple[str, Refusal]]:
        refusals = [refusal for step in self.program.passes for _, refusal in step.refusals]
        named = {refusal: name for name, refusal in self.errors}
        unique = dict.fromkeys((*named, *refusals))
        return [(named.get(r, f"CHECK{n}"), r) for n, r in enumerate(unique, 1) if r in refusals]
