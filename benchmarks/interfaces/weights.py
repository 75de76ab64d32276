"""nl.weights and nl.torch on Q8_0, beside the gguf package, or the weight kept in float32.

The suites `weights` and `products` hold them against ggml, which needs its own environment.
"""

from functools import cache

import gguf
import numpy as np
import torch

import ndlayout as nl

from .case import cases

SHAPES = {"small": (8, 32), "large": (1000, 1024)}
TABLE = {
    "weights.encode": (
        "nl.weights.encode(dense, 'gguf:Q8_0') => _.decode()",
        "gguf.quantize(dense, Q8_0) => gguf.dequantize(_, Q8_0)",
    ),
    "weights.wrap": ("nl.weights.wrap('gguf:Q8_0', {'data': data}, shape)",),
    "weights.Encoded.decode": ("w.decode()", "gguf.dequantize(data, Q8_0)"),
    "weights.Encoded.decode, some rows": ("w[1:5]", "gguf.dequantize(data[1:5], Q8_0)"),
    "weights.Encoded.linear": ("w.linear(x)", "x @ dense.T"),
    "weights.Encoded.matmul": ("w.matmul(y)", "y @ dense"),
    "weights.Encoded.T": ("w.T => x @ _", "dense.T => x @ _"),
    "weights.Encoded.mT": ("w.mT => x @ _", "dense.mT => x @ _"),
    "weights.Encoded.to": (
        "w.to('gguf:Q4_0', lossy=True) => _.decode()",
        "gguf.quantize(gguf.dequantize(data, Q8_0), Q4_0) => gguf.dequantize(_, Q4_0)",
    ),
    "weights.Encoded.to_device": ("w.to_device('cpu') => _.decode()", "dense.to_device('cpu')"),
    "torch.Linear": ("nl.torch.Linear(w)",),
    "torch.Linear.forward": ("linear(token)", "dense_linear(token)"),
    "torch.Linear.weight": ("linear.weight => _.shape", "dense_linear.weight => _.shape"),
    "torch.Embedding": ("nl.torch.Embedding(w)",),
    "torch.Embedding.forward": ("embedding(ids)", "dense_embedding(ids)"),
    "torch.Embedding.weight": ("embedding.weight => _.shape", "dense_embedding.weight => _.shape"),
    "torch.pack": (
        "nl.torch.pack(as_model(dense), 'gguf:Q8_0') => _[0].encoded.decode()",
        "gguf.quantize(as_model(dense)[0].weight.numpy(), Q8_0) => gguf.dequantize(_, Q8_0)",
    ),
    "torch.importance": (
        "nl.torch.importance(model, [tokens]) => _['0.weight']",
        "importance(model, tokens)",
    ),
}


def as_model(weight):
    """`pack` changes a model in place, so each call needs a new one."""
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(torch.from_numpy(weight), requires_grad=False)
    return torch.nn.Sequential(layer)


def importance(model, batch):
    squares = []
    with model[0].register_forward_pre_hook(lambda _, x: squares.append(x[0].square().mean(0))):
        model(batch)
    return squares[0]


@cache
def _variables(size):
    rows, columns = shape = SHAPES[size]
    rng, Q8_0, Q4_0 = np.random.default_rng(0), *map(gguf.GGMLQuantizationType, (8, 2))
    data = gguf.quantize(rng.standard_normal(shape, np.float32), Q8_0)
    w, dense = nl.weights.wrap("gguf:Q8_0", {"data": data}, shape), gguf.dequantize(data, Q8_0)
    x, y = (rng.standard_normal((1, n), np.float32) for n in (columns, rows))

    linear, embedding = nl.torch.Linear(w), nl.torch.Embedding(w)
    dense_embedding = torch.nn.Embedding.from_pretrained(torch.from_numpy(dense))
    (dense_linear,) = model = as_model(dense)
    ids = torch.from_numpy(rng.integers(rows, size=rows))
    token, tokens = torch.from_numpy(x), torch.from_numpy(dense[:64])
    return locals() | {"gguf": gguf, "as_model": as_model, "importance": importance}


CASES = cases(TABLE, _variables)
