"""What a section provides, and the data that it is made from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

import ndlayout as nl


@dataclass
class Trial:
    """A case's contenders. Each is a call without arguments that returns its result."""

    ours: Callable
    expected: torch.Tensor
    exact: bool = False  # whether ours must match bit for bit
    out: torch.Tensor | None = None  # what ours writes into, to be cleared before a check
    peers: dict[str, Callable] = field(default_factory=dict)
    to_compile: partial | None = None  # a PyTorch function with its tensors
    nbytes: int | None = None  # read and written, for the limit
    stream: torch.cuda.Stream | None = None


class Case(NamedTuple):
    name: str
    set_up: Callable[[], Trial]


def case(title, set_up, shape, dtype="float32", **options):
    """A case that is set up on a random tensor."""
    name = f"{title}, {dtype} {'x'.join(map(str, shape))}"
    return Case(name, lambda: set_up(normal(shape, getattr(torch, dtype)), **options))


def normal(shape, dtype=torch.float32):
    """Random values. Their mean is not 0, so that a long sum has a small relative error."""
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(0.1)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def in_float64(function, *tensors):
    """Its result, rounded only at the end to the first tensor's dtype."""
    result = function(*(x.double() if x.is_floating_point() else x for x in tensors))
    return result.to(tensors[0].dtype) if result.is_floating_point() else result


def side_by_side(ours, theirs, *tensors, exact=False):
    """A function of Arrays beside one of tensors, eager and compiled, on the same memory."""
    expected = theirs(*tensors) if exact else in_float64(theirs, *tensors)
    eager = partial(theirs, *tensors)
    return Trial(
        partial(ours, *map(nl.asarray, tensors)),
        expected,
        exact,
        peers={"PyTorch": eager},
        to_compile=eager,
        nbytes=sum(x.nbytes for x in (*tensors, expected)),
    )
