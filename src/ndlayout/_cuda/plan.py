"""Plans passes for a GPU: lowers them as the CPU does, and schedules each of their nests."""

from collections.abc import Mapping, Sequence

from .._expr import Expr, Op, constant, dots, gathered, identity, reductions, rewrite, samples, walk
from .._layout.errors import Shape, broadcast_shapes
from .._llvm.support import why_no_kernel
from .._llvm.target import Target
from .._lower import NoKernel
from .._lower.elementwise import lower_elementwise
from .._lower.launches import Dispatch, Launch, Place, Step
from .._lower.nesting import nested
from .._lower.reduction import Parallelism, Reduction
from .._lower.stage import Stage
from .._symbols import fixed, gcd
from .calls import blocks_of, calls_for
from .counters import Ramp, counted, only_used
from .product_schedule import product_call
from .spec import VECTOR_BYTES

TRIPLE = "nvptx64-nvidia-cuda"
ARCHITECTURES = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)

# The same for every GPU, so that a sum's bits are too.
_PARALLELISM = Parallelism(
    blocks_of,
    tasks=1024,
    task_bytes=64 << 10,
    scratch_bytes=16 << 20,
    interleaves=True,
)


def target_of(architecture: int) -> Target:
    features = "+ptx63" if architecture < 75 else ""  # by default they would lack shuffles
    return Target(TRIPLE, f"sm_{architecture}", features, 16, (), converts_half=True)


def named_target(cpu: str | None) -> Target:
    """PTX also runs on newer GPUs than it names."""
    names = [f"sm_{number}" for number in ARCHITECTURES]
    if cpu not in (None, *names):
        raise ValueError(f"cpu={cpu!r} is not a GPU that LLVM knows; use one of {', '.join(names)}")
    return target_of(int((cpu or "sm_75")[3:]))


def launches_of(steps: Sequence[Step], ramps: Mapping[int, Ramp]) -> list[Launch]:
    """Several steps become one kernel. Raises NoKernel if a GPU cannot do that."""
    for step in steps:
        if reason := why_no_kernel(step.outputs):
            raise NoKernel(reason)
        if samples(step.outputs):
            raise NoKernel("resampling an image has no GPU kernel")
    if len(steps) > 1:
        return _launches(*nested([_counted(step, ramps) for step in steps]))
    (step,) = steps
    if not step.layouts[0].size:
        return []
    if dots(step.outputs):
        return [_product(step)]
    if not reductions(step.outputs):
        return _elementwise(step)
    if 0 in _shape_of(step):
        return _elementwise(_without_terms(step))
    step = _counted(step, ramps)
    reduction = Reduction(step.outputs, step.layouts, _PARALLELISM)
    return _launches(step, reduction.stages, reduction.scratch_bytes)


def _shape_of(step: Step) -> Shape:
    return broadcast_shapes([layout.shape for layout in step.layouts]) or ()


def _counted(step: Step, ramps: Mapping[int, Ramp]) -> Step:
    is_plain = reductions(step.outputs) and not gathered(step.outputs)
    return counted(step, _shape_of(step), ramps) if is_plain else step


def _without_terms(step: Step) -> Step:
    def of_nothing(node: Expr) -> Expr | None:
        return constant(identity(node).item(), node.dtype) if node.combiner else None

    return only_used(step, rewrite(step.outputs, of_nothing), [*step.layouts], [*step.places])


def _elementwise(step: Step) -> list[Launch]:
    """A kernel knows its checks only by number."""
    checks = [node for node in walk(step.outputs) if node.op == Op.UNLESS]
    numbers = {node.value: number for number, node in enumerate(checks)}
    new: dict[Expr, Expr] = {}
    for node in walk(step.outputs):
        value = numbers[node.value] if node.op == Op.UNLESS else node.value
        new[node] = Expr(node.op, node.dtype, *map(new.__getitem__, node.args), value=value)
    stages = lower_elementwise(tuple(map(new.__getitem__, step.outputs)), step.layouts)
    inner = tuple(node.value for node in checks)
    return [launch._replace(inner_checks=inner) for launch in _launches(step, stages)]


def _product(step: Step) -> Launch:
    (node,) = step.outputs
    operands = 0, *[1 + arg.value for arg in node.args]
    places = tuple([step.places[number] for number in operands])
    layouts = [step.layouts[number] for number in operands]
    call = product_call(node, layouts, list(map(_alignment, places)))
    return Launch([Dispatch(step.number, "products", places, [call])])


def _launches(step: Step, stages: Sequence[Stage], scratch_bytes: int = 0) -> list[Launch]:
    launches = []
    for stage in stages:
        places = step.places_of(stage, scratch_bytes)
        places = places[1:] if reductions(stage.outputs) else places
        alignments = list(map(_alignment, places))
        calls = [call for nest in stage.nests for call in calls_for(nest, stage, alignments)]
        launches.append(Launch([Dispatch(step.number, stage.title, places, calls)]))
    return launches


def _alignment(place: Place) -> int | None:
    """None for an operand that is passed by value."""
    if place.alignment is None:
        return None
    return fixed(gcd(VECTOR_BYTES, place.alignment + place.start))
