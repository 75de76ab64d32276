"""`importance`: how large each column's activations are, over some batches."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from .._dtypes import NDArray
from .._files import PathLike, imatrix
from ._experts import input_of_down, projections
from ._imatrix_names import renamed
from ._layers import check_model, is_linear
from ._packing import parameter_name


class Importance(Mapping[str, NDArray]):
    """By a parameter's name, the mean square of each input column: (in,), or (experts, in)."""

    def __init__(
        self, sums: Mapping[str, tuple[NDArray, NDArray]], batches: int, config: Any
    ) -> None:
        self._sums, self._batches, self._config = sums, batches, config

    def __getitem__(self, name: str) -> NDArray:
        squares, counts = self._sums[name]
        means: NDArray = squares / np.maximum(counts, 1)[..., None]
        means.flags.writeable = False
        return means

    def __iter__(self) -> Iterator[str]:
        return iter(self._sums)

    def __len__(self) -> int:
        return len(self._sums)

    def __repr__(self) -> str:
        return f"<Importance of {len(self)} weights>"

    def save(self, path: PathLike) -> None:
        """Writes a .gguf file for `llama-quantize --imatrix` and `ndlayout convert --imatrix`."""
        sums = {name: (np.atleast_2d(s), counts) for name, (s, counts) in self._sums.items()}
        tokens = max(int(counts.max()) for _, counts in sums.values())
        size = max(tokens // self._batches, 1)
        imatrix.write(path, renamed(sums, self._config), self._batches, size)


def importance(model: torch.nn.Module, batches: Iterable[Any]) -> Importance:
    """Runs the model on each batch, and measures the inputs of its linear layers and experts.

    A batch is a tensor, a tuple of arguments, or a dict of them, whose `attention_mask` says what
    is padding. A layer that no token reaches has no entry, and such an expert has zeros.
    """
    check_model("importance", model)
    if isinstance(batches, torch.Tensor | Mapping | str):
        raise TypeError(
            f"importance: batches is one {type(batches).__name__}; pass several, or [batch]"
        )
    meter, count = _Meter(), 0
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for name, module in model.named_modules():
            if is_linear(module) or projections(module):
                hook = partial(meter.linear if is_linear(module) else meter.experts, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in batches:
            args, kwargs = _arguments(batch)
            meter.masks = _masks(model, args, kwargs)
            model(*args, **kwargs)
            count += 1
    if not count:
        raise ValueError("importance: batches is empty; pass at least one")
    sums = {
        name: (tally.squares.cpu().numpy(), tally.counts)
        for name, tally in meter.tallies.items()
        if tally.counts.any()
    }
    if not sums:
        raise ValueError(
            "importance: no token reached a Linear, a Conv1D or experts; pass a model that has "
            "them, and batches that are not all padding"
        )
    return Importance(sums, count, getattr(model, "config", None))


@dataclass
class _Tally:
    squares: torch.Tensor  # (in,), or (experts, in)
    counts: NDArray  # (), or (experts,)


class _Meter:
    """Its public methods are hooks."""

    def __init__(self) -> None:
        self.tallies: dict[str, _Tally] = {}
        self.masks: list[torch.Tensor] = []  # of the batch that is running
        self._first_names: dict[Any, str] = {}  # tied layers have one weight, so one tally

    def linear(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        x, *_ = _positional(module, args, kwargs)
        weight = getattr(module, "_packed", module._parameters.get("weight", module))
        name = parameter_name(name)
        first = self._first_names.setdefault(weight, name)
        self._add(first, self._tokens(x), (), ())
        self.tallies[name] = self.tallies[first]

    def experts(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        x, chosen = map(self._tokens, _positional(module, args, kwargs)[:2])
        up, down = (parameter_name(name, projection) for projection in projections(module))
        stack = (module.num_experts,)
        for expert in chosen.unique().tolist():
            routed = x[(chosen == expert).any(-1)]
            self._add(up, routed, stack, (expert,))
            self._add(down, input_of_down(module, routed, expert), stack, (expert,))

    def _tokens(self, x: torch.Tensor) -> torch.Tensor:
        """A row for each, without padding. Where two masks fit, either may be the layer's."""
        rows = x.reshape(-1, x.shape[-1])
        masks = [m.flatten() for m in self.masks if x.shape[:-1] in (m.shape, (m.numel(),))]
        return rows[torch.stack(masks).all(0).to(x.device)] if masks else rows

    def _add(
        self, name: str, x: torch.Tensor, stack: tuple[int, ...], index: tuple[int, ...]
    ) -> None:
        squares = x.double().square().sum(0)
        if not squares.isfinite().all():
            raise ValueError(
                f"importance: the input of {name} has NaN or infinity; check the batch and the "
                "layers before it, or run the model in float32"
            )
        if name not in self.tallies:
            zeros = squares.new_zeros((*stack, len(squares)))
            self.tallies[name] = _Tally(zeros, np.zeros(stack, np.int64))
        self.tallies[name].squares[index] += squares
        self.tallies[name].counts[index] += len(x)


def _arguments(batch: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if isinstance(batch, Mapping):
        return (), batch
    if isinstance(batch, torch.Tensor):
        return (batch,), {}
    if isinstance(batch, tuple | list):  # a DataLoader makes lists of tuples
        return tuple(batch), {}
    raise TypeError(
        f"importance: a batch is a {type(batch).__name__}; pass tensors, or tuples or dicts of "
        "the model's arguments"
    )


def _positional(module: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    return inspect.signature(module.forward).bind(*args, **kwargs).args if kwargs else tuple(args)


def _masks(model: Any, args: Any, kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """A decoder may have one of its own. One with more axes says who attends to whom."""
    named = dict(zip(inspect.signature(model.forward).parameters, args)) | dict(kwargs)
    return [
        mask != 0
        for name, mask in named.items()
        if name.endswith("attention_mask") and isinstance(mask, torch.Tensor) and mask.ndim == 2
    ]
