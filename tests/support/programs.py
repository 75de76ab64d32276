"""What every Program must hold to, whoever has built it."""

import numpy as np

from ndlayout._expr import Op, anchors, gathered, loads, reductions, walk
from ndlayout._program.arrays import ANY_MEMORY
from ndlayout._program.program import Refusal

ARITIES = {
    Op.LOAD: [0],
    Op.CONST: [0],
    Op.ROUND: [1, 2],
    Op.JOIN: [2],
    Op.UNLESS: [2],
    Op.SAMPLE: range(6, 1 << 16),
    Op.DOT: range(2, 16),
}
ARITIES |= dict.fromkeys([Op.WHERE, Op.INDEX, Op.MULTIPLY_ADD], (3,))


def verify(program):
    written = set()
    for step in program.passes:
        count = len(step.outputs)
        destinations, sources = step.views[:count], step.views[count:]
        assert [view.type.dtype for view in destinations] == [node.dtype for node in step.outputs]
        assert len({view.type.shape for view in destinations}) == 1
        assert sorted(node.value for node in loads(step.outputs)) == list(range(len(sources)))
        for node in walk(step.outputs):
            _verify_node(node, sources, gathered(step.outputs))
        terms = [node.args[0] for node in reductions(step.outputs)]
        assert not reductions(terms), "a reduction's terms need a pass of their own"
        for number, view in enumerate(step.views, -count):
            slot = program.slots[view.slot]
            if (
                slot.type is not ANY_MEMORY
                and view.type.size
                and number not in anchors(step.outputs)
            ):
                assert 0 <= view.start <= slot.type.nbytes - view.type.nbytes
        for view in sources:
            is_made = program.slots[view.slot].role in ("temporary", "local", "result")
            assert not is_made or view.slot in written or not view.type.size
        for view in destinations:
            assert program.slots[view.slot].role in ("temporary", "local", "result", "out")
            written.add(view.slot)


def _verify_node(node, sources, memories):
    assert not isinstance(node.value, Refusal)  # only a GPU's passes check as they go
    if isinstance(node.op, Op):
        assert len(node.args) in ARITIES.get(node.op, [1])
    elif node.op != "real":
        assert len(node.args) == getattr(np, node.op).nin
    if node.op == Op.LOAD and node.value not in memories:
        assert node.dtype == sources[node.value].type.dtype
    if node.combiner:
        assert node.args[0].dtype == node.dtype
