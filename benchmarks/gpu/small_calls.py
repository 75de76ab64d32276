"""The host's time for a call on so little data that the device keeps up, beside eager PyTorch's."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import ndlayout as nl

from . import gathers, linear, norms
from .cases import Case, Trial, normal, side_by_side
from .decoding import encoded, uploaded
from .dequantisers import by_hand
from .elementwise import quantize_by_hand

SHAPE, WEIGHT_SHAPE = (64, 64), (64, 256)


def _add(x):
    return side_by_side(lambda a: a + a, lambda x: x + x, x, exact=True)


def _add_into(x):
    ours, theirs = torch.empty_like(x), torch.empty_like(x)
    a, out = nl.asarray(x), nl.asarray(ours)
    peers = {"PyTorch": lambda: torch.add(x, x, out=theirs)}
    return Trial(lambda: nl.add(a, a, out=out), x + x, exact=True, out=ours, peers=peers)


def _add_tensors(x):
    peers = {"PyTorch": lambda: torch.add(x, x)}
    return Trial(lambda: nl.add(x, x), x + x, exact=True, peers=peers)


def _add_on_side_stream(x):
    return replace(_add(x), stream=torch.cuda.Stream())


def _convert(x):
    return side_by_side(
        lambda a: a.to("nhwc", "float16"),
        lambda x: x.to(torch.float16, memory_format=torch.channels_last),
        x.view(1, 64, 8, 8),
        exact=True,
    )


def _sum(x):
    return side_by_side(lambda a: a.sum(1), lambda x: x.sum(1), x)


def _quantize_by_number(x):
    a, scale = nl.asarray(x), 1 / 32
    return Trial(
        lambda: nl.quantize(a, scale, dtype="int8"),
        quantize_by_hand(x, scale),
        exact=True,
        peers={"PyTorch": lambda: torch.quantize_per_tensor(x, scale, 0, torch.qint8)},
    )


def _quantize_by_host_scales(x):
    scales = np.linspace(0.02, 0.05, SHAPE[1], dtype=np.float32)
    return side_by_side(
        lambda a: nl.quantize(a, scales, axis=1, dtype="int8"),
        lambda x: quantize_by_hand(x, torch.from_numpy(scales).cuda()),
        x,
        exact=True,
    )


def _import(x):
    peers = {"PyTorch": lambda: torch.from_dlpack(x)}
    return Trial(lambda: nl.asarray(x), x, exact=True, peers=peers)


def _export(x):
    return side_by_side(torch.from_dlpack, torch.from_dlpack, x, exact=True)


def _softmax_of_new_lengths():
    x = normal((4096, SHAPE[1]))
    a, ours, theirs = nl.asarray(x), itertools.count(100), itertools.count(100)
    return Trial(
        lambda: nl.softmax(a[: next(ours)], -1)[0],
        x[0].softmax(-1),
        peers={"PyTorch": lambda: x[: next(theirs)].softmax(-1)[0]},
    )


def _decode():
    on_host = encoded("gguf:Q4_0", WEIGHT_SHAPE)
    return Trial(
        partial(on_host.to_device("cuda").decode, "float16"),
        uploaded(on_host.decode("float16")),
        exact=True,
        peers={"PyTorch": by_hand("gguf:Q4_0", on_host, torch.float16)},
    )


def _linear():
    return linear.forward(encoded(linear.SCHEME, WEIGHT_SHAPE), tokens=1, peer="PyTorch")


def _case(name, set_up):
    return Case(name, lambda: replace(set_up(normal(SHAPE)), to_compile=None, nbytes=None))


CASES = [
    _case("a + a", _add),
    _case("add with out=", _add_into),
    _case("nchw to float16 nhwc", _convert),
    _case("sum(1)", _sum),
    _case("softmax", norms.softmax),
    _case("fused layer norm", norms.layer_norm),
    _case("a[ids]", partial(gathers.embedding, count=16)),
    _case("quantize by a Python number", _quantize_by_number),
    _case("quantize by scales on the host", _quantize_by_host_scales),
    Case("decode gguf:Q4_0", _decode),
    _case("nl.add(tensor, tensor)", _add_tensors),
    _case("nl.asarray(tensor), beside torch.from_dlpack(tensor)", _import),
    _case("torch.from_dlpack(a), beside that of a tensor", _export),
    _case("a + a on a side stream", _add_on_side_stream),
    Case("softmax(a[:n])[0], with a new n in each call", _softmax_of_new_lengths),
    Case("Linear, beside a dense one", _linear),
]
