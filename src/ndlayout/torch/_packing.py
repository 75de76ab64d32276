"""`pack`: the linear layers of a dense model, encoded."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from ..weights import encode
from ..weights._roles import check_shape
from ..weights._schemes import parse
from ._layers import Layer, adopt, can_adopt, check_activations, check_model, is_conv1d, is_linear
from ._packed import Packed

_M = TypeVar("_M", bound=torch.nn.Module)


def pack(
    model: _M,
    scheme: str,
    *,
    skip: str | Collection[str] = (),
    importance: Mapping[str, Any] | None = None,
    activations: str | None = None,
) -> _M:
    """Encodes the model's linear layers in place, by rounding to nearest, and returns it.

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
            reason = "its weight asks for a gradient, while others are frozen"
        if reason:
            left[reason].append(name or "the model")
            continue
        try:
            encoded = encode(values.cpu(), scheme, importance=_entry(importance, name))
            packed[weight] = Packed(encoded.to_device(weight.device))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(f"pack: {name or 'the model'}: {error}") from None

    report = "; ".join(f"{listed(names)}: {reason}" for reason, names in left.items())
    if not packed:
        raise ValueError(f"pack: no layer can be packed; {report or 'no dense Linear is left'}")
    if left:
        warnings.warn(f"pack: some layers stay dense; {report}", stacklevel=2)
    for weight, held in packed.items():
        for module in holders[weight]:
            adopt(module, held, weight.dtype, activations)
    return model


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def parameter_name(module: str, parameter: str = "weight") -> str:
    return f"{module}.{parameter}" if module else parameter


def _entry(importance: Mapping[str, Any] | None, module: str) -> Any:
    if importance is None:
        return None
    if (name := parameter_name(module)) not in importance:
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
