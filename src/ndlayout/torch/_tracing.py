"""Finds out what transformers' conversions do to packed weights, without decoding them.

A conversion gets *probes*, whose values are their own positions. If it only moves whole rows, its
result says where each went. A few columns are enough for that, unless it looks at the columns.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from .._files.derived import Derived
from .._files.tensors import Tensor
from ..weights import Encoded
from ._packed import Packed

# From a checkpoint's tensors to the model's parameters, each by name.
Conversion: TypeAlias = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]

_FEW_COLUMNS = 8


class Placed(NamedTuple):
    """A parameter that stays packed. A matrix has one part of one weight; for more, see `Stack`."""

    parts: list[list[Packed]]
    shape: tuple[int, ...]  # the parameter's
    is_transposed: bool  # whether that is (..., in, out)


def traced(convert: Conversion, tensors: Mapping[str, Tensor]) -> dict[str, Placed] | None:
    """None if the conversion needs the values."""
    if not all(tensor.weight and tensor.layout.ndim > 1 for tensor in tensors.values()):
        return None
    sources = _Sources(tensors)
    columns = sources.weights[0].shape[-1]
    if any(weight.shape[-1] != columns for weight in sources.weights):
        return None
    is_one_matrix = len(tensors) == 1 and sources.weights[0].ndim == 2
    for width in min(_FEW_COLUMNS, columns), *([columns] if is_one_matrix else []):
        # A conversion may fail in any of these ways on a shape that it does not expect.
        with suppress(_UntracedError, IndexError, RuntimeError, ValueError):
            results = convert(sources.probes(width))
            return {name: sources.placed(probe, width) for name, probe in results.items()}
    return None


class _UntracedError(Exception):
    pass


class _Sources:
    """Their rows are numbered through all of them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.weights: list[Encoded] = [tensor.fetch() for tensor in tensors.values()]
        self.scales = list(map(_input_scales, tensors.values()))
        self.firsts = [0, *accumulate(math.prod(weight.shape[:-1]) for weight in self.weights)]

    def probes(self, width: int) -> dict[str, torch.Tensor]:
        probes = {}
        for number, (name, tensor) in enumerate(self.tensors.items()):
            first, end = self.firsts[number : number + 2]
            probe = torch.arange(first * width, end * width, dtype=torch.float64)
            probe = probe.view(*self.weights[number].shape[:-1], width)
            probes[name] = probe.mT if tensor.is_transposed else probe
        return probes

    def placed(self, result: torch.Tensor, width: int) -> Placed:
        columns = self.weights[0].shape[-1]
        for is_transposed, probe in (False, result), (True, result.mT):
            if probe.shape[-1] != width:
                continue
            rows, order = (probe[..., 0] // width).long(), (probe[(0,) * (probe.ndim - 1)] % width)
            if not torch.equal(probe, rows[..., None] * width + order):
                continue
            inputs = order.argsort()
            if not _counts_up(order[inputs], width) or rows.min() < 0:
                continue
            if rows.ndim == 1 and (width == columns or _counts_up(inputs, width)):
                parts = [[self._matrix(rows, inputs)]]
            elif rows.ndim == 2 and _counts_up(inputs, width):
                parts = self._stack(rows)
            else:
                continue
            *stack, height = rows.shape
            matrix = (columns, height) if is_transposed else (height, columns)
            return Placed(parts, (*stack, *matrix), is_transposed)
        raise _UntracedError

    def _matrix(self, rows: torch.Tensor, inputs: torch.Tensor) -> Packed:
        weight, *others = self.weights
        if others or weight.ndim != 2 or rows.max() >= len(weight):
            raise _UntracedError
        adjustments = {
            "input_order": None if _counts_up(inputs, len(inputs)) else inputs,
            "input_scales": self.scales[0],
            "output_order": None if _counts_up(rows, len(weight)) else rows,
        }
        return Packed(weight, **{k: v for k, v in adjustments.items() if v is not None})

    def _stack(self, rows: torch.Tensor) -> list[list[Packed]]:
        """`rows` is (experts, rows). Each run of its columns must be whole weights."""
        numbers = {first: number for number, first in enumerate(self.firsts[:-1])}
        parts = []
        while rows.shape[1]:
            # One stack starts at its first expert, and a matrix at each.
            owners = [numbers[first] for first in rows[:, 0].tolist() if first in numbers]
            if not owners or any(self.scales[owner] is not None for owner in owners):
                raise _UntracedError
            height = self.weights[owners[0]].shape[-2]
            whole = torch.cat([torch.arange(*self.firsts[owner : owner + 2]) for owner in owners])
            is_stack = self.weights[owners[0]].ndim == 3
            if (is_stack and owners[1:]) or not torch.equal(rows[:, :height].flatten(), whole):
                raise _UntracedError
            parts.append([Packed(self.weights[owner]) for owner in owners])
            rows = rows[:, height:]
        return parts


def _counts_up(numbers: torch.Tensor, count: int) -> bool:
    return bool(torch.equal(numbers, torch.arange(count, dtype=numbers.dtype)))


def _input_scales(tensor: Tensor) -> torch.Tensor | None:
    """The factors that a convention folds into the columns, such as AWQ's."""
    if not (isinstance(source := tensor.source, Derived) and source.change):
        return None
    ones = np.ones(source.source.layout.shape[-1], np.float32)
    return torch.from_numpy(source.change((slice(None),), ones))
