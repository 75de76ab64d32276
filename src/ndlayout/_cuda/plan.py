"""Plans a pass for a GPU: lowers it as the CPU does, and schedules each of its nests."""

import math
from collections.abc import Sequence

from .._expr import Expr, Op, gathered, reductions, with_float64_sums, zero
from .._layout import Layout
from .._layout.errors import broadcast_shapes
from .._llvm.support import why_no_kernel
from .._llvm.target import Target
from .._lower import NoKernel
from .._lower.elementwise import lower_elementwise
from .._lower.launches import Dispatch, Launch, Step
from .._lower.stage import PHASE_BYTES, Stage
from .schedule import schedules
from .spec import VECTOR_BYTES

TRIPLE = "nvptx64-nvidia-cuda"
ARCHITECTURES = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
PHASES_WORD = int.from_bytes(PHASE_BYTES, "little")

_USERS = {
    "add": "sum, mean, var, std, count_nonzero",
    "multiply": "prod",
    "maximum": "max, argmax, any",
    "minimum": "min, argmin, all",
}


def target_of(architecture: int) -> Target:
    return Target(TRIPLE, f"sm_{architecture}", "", 16, (), converts_half=True)


def named_target(cpu: str | None) -> Target:
    """PTX also runs on newer GPUs than it names."""
    names = [f"sm_{number}" for number in ARCHITECTURES]
    if cpu not in (None, *names):
        raise ValueError(f"cpu={cpu!r} is not a GPU that LLVM knows; use one of {', '.join(names)}")
    return target_of(int((cpu or "sm_75")[3:]))


def launches_of(step: Step) -> list[Launch]:
    """Raises NoKernel if a GPU cannot do the pass."""
    outputs, layouts = step.outputs, step.layouts
    if reason := why_no_kernel(with_float64_sums(outputs)):
        raise NoKernel(reason)
    if gathered(outputs):
        raise NoKernel("resampling an image and indexing with arrays have no GPU kernel")
    if not (totals := reductions(outputs)):
        return _launches(step, lower_elementwise(outputs, layouts)) if layouts[0].size else []
    if not all(map(_is_flag, outputs)) or layouts[0].size > 1:
        raise NoKernel(f"reductions ({_USERS[str(totals[0].combiner)]}) have no GPU kernel")
    # Whether a condition holds anywhere, as a check asks: any thread may store the same 1.
    flags, sources = layouts[: len(outputs)], layouts[len(outputs) :]
    cleared = lower_elementwise(tuple(zero(output.dtype) for output in outputs), flags)
    order = Layout("C", broadcast_shapes([layout.shape for layout in layouts]) or ())
    conditions = tuple(output.args[0] for output in outputs)
    raised = lower_elementwise(conditions, [*[order] * len(flags), *sources]) if order.size else []
    return _launches(step, cleared) + _launches(step, raised, flags=True)


def _launches(step: Step, stages: Sequence[Stage], flags: bool = False) -> list[Launch]:
    launches = []
    for stage in stages:
        places = step.places_of(stage)
        alignments = [
            None if alignment is None else math.gcd(VECTOR_BYTES, alignment + start)
            for _, start, _, _, alignment, _ in places
        ]
        calls = [call for nest in stage.nests for call in schedules(nest, stage, alignments, flags)]
        launches.append(Launch([Dispatch(step.number, stage.title, places, calls)]))
    return launches


def _is_flag(output: Expr) -> bool:
    if output.op != Op.LARGEST or output.dtype != "u1":
        return False
    return output.args[0].op == Op.CAST and output.args[0].args[0].dtype == bool
