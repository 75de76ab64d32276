"""A long expression as a series of short functions, each a loop over the tile's registers.

LLVM's time grows with the square of a function's length. Equal parts also share one function.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._expr import EXPENSIVE, Expr, Op
from ..._llvm.ir import Builder, Vector
from ..._llvm.operations import compute
from ..._llvm.target import Target

INPUTS = Op.LOAD, Op.INDEX  # the tile reads them, perhaps together with a cast

# In instructions, roughly.
MOST_UNROLLED, PART, FUNCTION = 1500, 200, 25


class _Home(NamedTuple):
    """Where a node's registers lie on the stack. The model's name is the address."""

    model: Vector
    pitch: int  # 0 if they are all the same

    def at(self, b: Builder, pointer: str, number: int | str) -> Vector:
        return self.model._replace(name=b.advance(pointer, b.scalar("mul", number, self.pitch)))


def is_long(nodes: Sequence[Expr], registers: int) -> bool:
    return registers * sum(map(_cost, nodes)) > MOST_UNROLLED


def outlined(
    b: Builder,
    roots: Sequence[Expr],
    nodes: Sequence[Expr],
    known: Mapping[Expr, Sequence[Vector]],
    shape: tuple[int, int],
    target: Target,
) -> list[list[Vector]]:
    """For each root, its values in `shape`: so many registers of so many lanes."""
    (count, lanes), homes, free = shape, dict[Expr, _Home](), list[str]()
    pitch = 8 * lanes  # room for the widest elements
    for node, vectors in known.items():
        distinct = vectors if len(set(vectors)) > 1 else vectors[:1]
        model = vectors[0]._replace(name=b.stack_slot(len(distinct) * pitch))
        home = homes[node] = _Home(model, pitch if len(distinct) > 1 else 0)
        for number, vector in enumerate(distinct):
            b.put(home.at(b, model.name, number), vector)

    parts = list(_parts([node for node in nodes if node not in known and node.op not in INPUTS]))
    last_use = {arg: number for number, part in enumerate(parts) for n in part for arg in n.args}
    last_use |= dict.fromkeys(roots, len(parts))
    for number, part in enumerate(parts):
        inputs = list(dict.fromkeys(arg for node in part for arg in node.args if arg in homes))
        outputs = [node for node in part if last_use.get(node, 0) > number]
        pointers = {node: f"%p{n}" for n, node in enumerate([*inputs, *outputs])}
        inner = Builder()
        with inner.loop(0, count) as step:
            values = {n: inner.get(homes[n].at(inner, pointers[n], step)) for n in inputs}
            for node in part:
                values[node] = compute(inner, node, [values[a] for a in node.args], lanes, target)
            for node in outputs:
                slot = free.pop() if free else b.stack_slot(count * pitch)
                homes[node] = _Home(values[node]._replace(name=slot), pitch)
                inner.put(homes[node].at(inner, pointers[node], step), values[node])
        b.call_helper(
            inner, {pointer: homes[node].model.name for node, pointer in pointers.items()}
        )
        free += [homes[n].model.name for n in inputs if last_use[n] == number and homes[n].pitch]
    return [[b.get(homes[r].at(b, homes[r].model.name, n)) for n in range(count)] for r in roots]


def _cost(node: Expr) -> int:
    return FUNCTION if node.op in EXPENSIVE else 1


def _parts(nodes: Sequence[Expr]) -> Iterator[list[Expr]]:
    part, cost = list[Expr](), 0
    for node in nodes:
        if cost >= PART:
            yield part
            part, cost = [], 0
        part.append(node)
        cost += _cost(node)
    yield part
