"""Packed PyTorch layers beside dense ones of the same values."""

import numpy as np
import torch

import ndlayout as nl
from ndlayout.torch._experts import Stack
from ndlayout.torch._layers import Layer
from ndlayout.torch._packed import Packed

IDS = torch.tensor([[3, 63, 0], [1, 3, 7]])
EXPERTS = torch.tensor([[2, 0], [1, 2], [2, 1]])


def encoded(shape=(64, 256), scheme="gguf:Q8_0", seed=0):
    return nl.weights.encode(np.random.default_rng(seed).standard_normal(shape, "f4"), scheme)


def decoded(weight):
    return torch.from_dlpack(weight.decode())


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_near(ours, dense):
    """A product is within 2^-12 of the result's norm, and is then rounded."""
    assert (ours.shape, ours.dtype, ours.device) == (dense.shape, dense.dtype, dense.device)
    if ours.dtype == torch.float64:  # this is PyTorch's own product
        torch.testing.assert_close(ours, dense)
    else:
        bound = 2**-12 + torch.finfo(ours.dtype).eps
        assert (ours.double() - dense.double()).norm() <= bound * dense.double().norm()


def tied(seed=0):
    weight = encoded(seed=seed)
    model = torch.nn.Sequential(nl.torch.Embedding(weight), nl.torch.Linear(weight))
    model[1].weight = model[0].weight
    return model


def stack_of(*parts):
    return Stack(torch.nn.ModuleList(Layer(Packed(w)) for w in part) for part in parts)
