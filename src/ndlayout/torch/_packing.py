"""`pack`: the linear layers and experts of a dense model, encoded."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
import torch

from ..weights import encode
from ..weights._roles import check_shape
from ..weights._schemes import parse
from ._experts import Experts, adopt_stack, projections
from ._layers import Layer, adopt, can_adopt, check_activations, check_model, is_conv1d, is_linear
from ._packed import Packed

_M = TypeVar("_M", bound=torch.nn.Module)
_TRAINED = "its weight asks for a gradient, while others are frozen"


def pack(
    model: _M,
    scheme: str,
    *,
    skip: str | Collection[str] = (),
    importance: Mapping[str, Any] | None = None,
    activations: str | None = None,
) -> _M:
    """Encodes a model's linear layers and experts in place, rounding to nearest. Returns it.

    An embedding that is tied to one of them is packed with it. `skip` has patterns for the names of
    layers that stay dense, such as "lm_head" or "*.gate". A warning names any other that does.
    `importance` is what the function of that name gave for this model.
    """
    check_activations("pack", activations)
    scheme = parse(scheme)[0]
    check_model("pack", model)
    if not isinstance(importance, Mapping | None):
        raise TypeError(
            f"pack: importance is a {type(importance).__name__}; pass what nl.torch.importance "
            "returns"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _matching([skip] if isinstance(skip, str) else skip, modules)
    holders: dict[Any, dict[Any, str]] = defaultdict(dict)  # of each parameter, with its name there
    for module in modules.values():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[parameter][module] = name
    linears = {name: module for name, module in modules.items() if _is_dense_linear(module)}
    has_frozen = any(m.weight in holders and not m.weight.requires_grad for m in linears.values())

    # Nothing changes until every weight is encoded.
    packed: dict[Any, Packed] = {}
    left: dict[str, list[str]] = defaultdict(list)
    for name, module in linears.items():
        weight = module.weight
        if weight in packed or skipped & {module, *holders[weight]}:
            continue
        values = weight.detach().T if is_conv1d(module) else weight.detach()
        reason = _why_dense(module, holders[weight]) or _misfit(scheme, values)
        if has_frozen and weight.requires_grad:
            reason = _TRAINED
        if reason:
            left[reason].append(name or "the model")
            continue
        with _naming(name):
            packed[weight] = _encoded(values, scheme, _entry(importance, parameter_name(name)))

    stacks: dict[tuple[Any, str], list[Packed]] = {}
    for name, module in model.named_modules():
        if module in skipped or not _is_dense_experts(module):
            continue
        if reason := _why_dense_experts(module, scheme, holders, has_frozen):
            left[reason].append(name or "the model")
            continue
        for projection in projections(module):
            with _naming(full_name := parameter_name(name, projection)):
                squares = _entry(importance, full_name)
                stacks[module, projection] = _stack(_matrices(module, projection), scheme, squares)

    report = "; ".join(f"{listed(names)}: {reason}" for reason, names in left.items())
    if not packed and not stacks:
        raise ValueError(f"pack: no layer can be packed; {report or 'no dense Linear is left'}")
    if left:
        warnings.warn(f"pack: some layers stay dense; {report}", stacklevel=2)
    for weight, held in packed.items():
        for module in holders[weight]:
            adopt(module, held, weight.dtype, activations)
    for (module, projection), part in stacks.items():
        adopt_stack(module, projection, [part], getattr(module, projection).dtype, activations)
    return model


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def parameter_name(module: str, parameter: str = "weight") -> str:
    return f"{module}.{parameter}" if module else parameter


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"pack: {name or 'the model'}: {error}") from None


def _encoded(values: torch.Tensor, scheme: str, squares: Any) -> Packed:
    return Packed(encode(values.cpu(), scheme, importance=squares).to_device(values.device))


def _stack(values: torch.Tensor, scheme: str, squares: Any) -> list[Packed]:
    """One weight, or one for each expert where the scheme has no stacks."""
    if not _misfit(scheme, values):
        return [_encoded(values, scheme, squares)]
    if squares is None:
        return [_encoded(matrix, scheme, None) for matrix in values]
    # For an expert that got no token, all columns count alike.
    rows = [row if row.any() else np.ones_like(row) for row in np.asarray(squares)]
    return [_encoded(matrix, scheme, row) for matrix, row in zip(values, rows, strict=True)]


def _matrices(experts: Any, projection: str) -> torch.Tensor:
    """As (experts, out, in)."""
    values = getattr(experts, projection).detach()
    return values.mT if experts.is_transposed else values


def _entry(importance: Mapping[str, Any] | None, name: str) -> Any:
    if importance is None:
        return None
    if name not in importance:
        raise ValueError(
            f"importance has no {name!r}; collect it from this model, with batches that reach "
            "that layer, or skip= the layer"
        )
    return importance[name]


def _matching(patterns: Collection[str], modules: dict[str, Any]) -> set[Any]:
    """The modules of such names, with all that they contain."""
    matched: set[Any] = set()
    for pattern in patterns:
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"pack: skip has {pattern!r}, which matches none of named_modules()")
        matched.update(inner for name in names for inner in modules[name].modules())
    return matched


def _is_dense_linear(module: Any) -> bool:
    return is_linear(module) and not isinstance(module, Layer)


def _is_dense_experts(module: Any) -> bool:
    """Only its name gives away one that lacks transformers' interface."""
    has_matrices = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    is_experts = bool(projections(module)) or "Expert" in type(module).__name__
    return is_experts and has_matrices and not isinstance(module, Experts) and not is_linear(module)


def _why_dense_experts(
    module: Any, scheme: str, holders: Mapping[Any, Collection[Any]], has_frozen: bool
) -> str:
    """Its projections are packed together, or not at all."""
    if not projections(module):
        return f"a {type(module).__name__} lacks transformers' interface for experts"
    for projection in projections(module):
        weight = getattr(module, projection)
        if len(holders.get(weight, ())) != 1:
            return f"its {projection} is computed or tied"
        if has_frozen and weight.requires_grad:
            return _TRAINED
        if reason := _misfit(scheme, _matrices(module, projection)[0]):
            return reason
    return ""


def _why_dense(linear: Any, holders: dict[Any, str]) -> str:
    if linear not in holders:
        return "its weight is computed, and no parameter"
    for module, name in holders.items():
        if isinstance(module, torch.nn.Linear) and type(module) is not torch.nn.Linear:
            return f"a {type(module).__name__} has code of its own, or its parent uses its weight"
        if not can_adopt(module, name) or is_conv1d(module) != is_conv1d(linear):
            return f"its weight is tied to that of a {type(module).__name__}"
    return ""


def _misfit(scheme: str, values: torch.Tensor) -> str:
    try:
        check_shape(scheme, tuple(values.shape))
    except ValueError as error:
        return str(error)
    return ""
