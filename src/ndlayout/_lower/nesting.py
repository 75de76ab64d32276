"""Lowers passes over the same rows as one stage, in which reductions are nested.

    t = max(x); u = sum(exp(x - t)); exp(x - t) / u     exp(x - max(x)) / sum(exp(x - max(x)))

`_program/rows/nesting.py` says which passes may be.
"""

from collections.abc import Sequence

from .._expr import Expr, load, loads, reductions, renumbered, rewrite
from .._layout import Layout
from . import NoKernel
from .launches import LOCAL, Place, Step
from .reduction import Call
from .stage import Stage, padding_stages


def nested(steps: Sequence[Step]) -> tuple[Step, list[Stage]]:
    """The steps as one, and its stages. What they keep in LOCAL is not stored."""
    values: dict[int | None, Expr] = {}  # by slot
    written: list[tuple[Expr, Place, Layout]] = []
    read: list[tuple[Place, Layout]] = []
    for step in steps:
        count = len(step.outputs)
        sources = list(zip(step.places[count:], step.layouts[count:]))
        read += sources  # of equal ones, only the first is used
        new = {
            node: values.get(sources[node.value][0].slot)
            or load(read.index(sources[node.value]), node.dtype)
            for node in loads(step.outputs)
        }
        outputs = list(zip(rewrite(step.outputs, new.get), step.places, step.layouts))
        values |= {place.slot: output for output, place, _ in outputs}
        written += [entry for entry in outputs if entry[1].home != LOCAL]

    roots, used = renumbered([output for output, _, _ in written])
    places, layouts = zip(*[entry[1:] for entry in written], *[read[number] for number in used])
    totals = next(step.layouts[0] for step in steps if reductions(step.outputs))
    call = Call(roots, list(enumerate(layouts)), totals=totals)
    kept, reduced = call.cut()
    if len(reduced) > 1:
        raise NoKernel("a row's terms are not one box")
    stages = [call.stage("rows", kept, reduced)]
    for number, (output, layout) in enumerate(zip(roots, layouts)):
        padding = padding_stages([output], [layout._form], layout.shape)
        stages += [stage._replace(operands=(number,)) for stage in padding]
    return Step(steps[-1].number, roots, layouts, places, steps[-1].scratch), stages
