"""Which scheme each tensor gets, and why the others get none."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import _dtypes
from .._files import conventions
from .._files.conventions.convention import Architecture, Role
from .._files.decoded import Decoded
from .._files.errors import naming_tensor
from .._files.tensors import Contents, Tensor
from .._layout.errors import Shape
from ..weights._encoded import is_symmetric, resolved
from ..weights._ggml import check_can_encode
from ..weights._roles import check_shape
from ..weights._schemes import parse, split, storage_options
from . import llama_cpp, mixtures
from .fusing import fused_with

_GROUPED = "gptq", "awq", "compressed-tensors", "mlx"


class Choice(NamedTuple):
    scheme: str | None  # None for floats
    note: str = ""
    transposed: bool = False  # whether the scheme stores the transpose of the float tensor


def for_ggml(
    mixture: mixtures.Mixture,
    contents: Contents,
    names: Collection[str],
    by_name: bool,
    has_importance: bool,
) -> dict[str, Choice]:
    """With `by_name`, the user has chosen these, and a type's name gives them just that type."""
    is_model, is_type = llama_cpp.is_model(contents), mixture.name == mixture.type
    if not (is_model or is_type):
        raise ValueError(
            f"gguf:{mixture.name} is a mixture for a model that llama.cpp runs, and these tensors "
            f"have no general.architecture; encode them as gguf:{mixture.type}"
        )
    in_model, choices = is_model and not (by_name and is_type), {}
    types = mixtures.types_of(mixture, contents, has_importance) if in_model else {}
    for name in names:
        tensor = contents.tensors[name]
        scheme, note = types.get(name, (f"gguf:{mixture.type}", ""))
        reason = _not_a_weight(tensor) or llama_cpp.needs_as_it_is(
            name, tensor, in_model and not tensor.encoded
        )
        if in_model and not tensor.encoded and llama_cpp.is_sensitive(name, contents):
            reason = "llama-quantize leaves it as it is"
        reason = reason or _misfit(scheme, tensor.layout.shape)
        choices[name] = Choice(None, reason) if reason else Choice(scheme, note)
    return choices


def alike(
    model: Contents, path: Path, contents: Contents, names: Collection[str]
) -> dict[str, Choice]:
    """Each gets the type that it has in the `model`, which is from that file."""
    choices = {}
    for name in names:
        with naming_tensor(name):
            other, shape = model.tensors.get(name), contents.tensors[name].layout.shape
            fix = "name a file of the same model, or skip it"
            if not other or other.opaque:
                raise ValueError(f"{str(path)!r} lacks it, or has it in an unknown type; {fix}")
            if other.layout.shape != shape:
                raise ValueError(
                    f"{str(path)!r} has it as {other.layout.shape}, not {shape}; {fix}"
                )
            scheme = other.weight.scheme if other.weight else None
            weight = contents.tensors[name].weight
            choices[name] = Choice(scheme, "" if scheme else f"floats, as in {path.name}")
            if scheme and not (weight and is_already(weight, scheme)):
                check_can_encode(scheme)
    return choices


def for_layers(
    scheme: str,
    tensors: Mapping[str, Tensor],
    names: Collection[str],
    architecture: Architecture,
    by_name: bool,
    is_model: bool,
) -> dict[str, Choice]:
    """A group that is left out is the largest that fits the most values."""
    trials = [scheme]
    family, options = split(scheme)
    if family in _GROUPED and "group" not in options and is_model:
        usual = parse(scheme)[1].group  # type: ignore[attr-defined]
        trials += [f"{scheme},group={group}" for group in (64, 32) if group < usual]

    def attempt(trial: str) -> dict[str, Choice]:
        choices = {}
        for name in names:
            with naming_tensor(name):
                role, tensor = architecture.roles[name], tensors[name]
                choices[name] = _for_layer(trial, tensor, role, by_name, is_model)
        for name in [name for name, choice in choices.items() if is_model and choice.scheme]:
            for sibling in fused_with(name, tensors):
                if sibling in choices and not choices[sibling].scheme:
                    choices[name] = Choice(None, "vLLM joins it with a layer that stays float")
        return _in_one_version(trial, choices)

    def size(choices: dict[str, Choice]) -> int:
        return sum(tensors[name].layout.size for name, choice in choices.items() if choice.scheme)

    is_repacking = any(tensors[name].encoded for name in names)
    return max(map(attempt, trials[:1] if is_repacking else trials), key=size)


def _for_layer(scheme: str, tensor: Tensor, role: Role, by_name: bool, is_model: bool) -> Choice:
    if reason := _not_a_weight(tensor):
        return Choice(None, reason)
    transposed = tensor.is_transposed if tensor.encoded else role.kind == "conv1d"
    *stack, rows, columns = tensor.layout.shape
    shape = (*stack, columns, rows) if transposed else (*stack, rows, columns)
    full_scheme, writer = _in_full(scheme, tensor), conventions.writer_of(scheme)
    if tensor.weight and is_already(tensor.weight, full_scheme):
        return Choice(full_scheme, "", transposed)
    is_chosen = by_name or tensor.encoded
    if stack and (is_model or not is_chosen):
        reason = "not a matrix"
    elif role.kind == "head" and not is_chosen and not scheme.startswith("mlx"):
        reason = role.stays or "the output layer"
    else:
        is_loaded = is_model or not is_chosen
        objection = writer.objection(role, shape, full_scheme) if writer and is_loaded else ""
        if not writer and role.kind in ("other", "embedding") and not is_chosen:
            objection = "no linear layer's weight"
        reason = role.stays or _misfit(full_scheme, shape) or objection
    if reason and tensor.encoded and (stack or role.kind == "expert"):
        raise ValueError(
            f"these experts cannot become {full_scheme} ({reason}); choose another scheme, or "
            "decode them"
        )
    return Choice(None, reason) if reason else Choice(full_scheme, "", transposed)


def _not_a_weight(tensor: Tensor) -> str:
    if tensor.opaque:
        return "unsupported dtype"
    if not _dtypes.is_floating(tensor.dtype):
        return "not floating"
    return "not a matrix" if tensor.layout.ndim < 2 else ""


def _misfit(scheme: str, shape: Shape) -> str:
    try:
        check_shape(scheme, shape)
    except ValueError as error:
        return str(error).partition(";")[0]
    return ""


def _in_full(scheme: str, tensor: Tensor) -> str:
    """Options that are left out follow an encoded input. GPTQ is by default what loaders take."""
    family, options = split(scheme)
    if tensor.weight and parse(tensor.weight.scheme)[1].kind == parse(scheme)[1].kind:
        return resolved(scheme, tensor.weight.borrowed())
    is_open = family == "gptq" and not {"sym", "version"} & options.keys()
    return parse(f"{scheme},sym=1" if is_open else scheme)[0]


def _in_one_version(scheme: str, choices: dict[str, Choice]) -> dict[str, Choice]:
    """GPTQ's first version, which all loaders read, serves only if every weight is symmetric."""
    family, options = split(scheme)
    if family != "gptq" or "version" in options:
        return choices
    codecs: list[Any] = [parse(choice.scheme)[1] for choice in choices.values() if choice.scheme]
    version = 1 if all(codec.sym for codec in codecs) else 2
    return {
        name: choice._replace(scheme=parse(f"{choice.scheme},version={version},borrow=0")[0])
        if choice.scheme
        else choice
        for name, choice in choices.items()
    }


def is_already(weight: Decoded, scheme: str) -> bool:
    """The data, and not the name, decides whether a weight is symmetric."""
    family, options = split(scheme)
    return (
        family == split(weight.scheme)[0]
        and storage_options(scheme) == storage_options(weight.scheme)
        and (not options.get("sym") or is_symmetric(weight.borrowed()))
    )
