"""Decoding a quantised weight on the device, to the same bits as on the host."""

import math
from functools import lru_cache, partial

import numpy as np
import torch

import ndlayout as nl

from .cases import Case, Trial
from .dequantisers import by_hand

SHAPE = 8192, 14336
CHOSEN_ROWS = 2048
SCHEMES = [
    *(f"gguf:{type}" for type in ("Q4_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ2_XS")),
    *("gptq", "awq", "compressed-tensors", "bnb:nf4", "mxfp4", "nvfp4", "fp8", "mlx"),
    "gguf:Q4_K",  # last, since the cases that follow use it again
]


@lru_cache(maxsize=1)
def encoded(scheme, shape=SHAPE):
    """A random weight on the host."""
    if scheme == "gguf:IQ2_XS":
        return _random_iq2_xs(shape)
    values = torch.empty(shape, dtype=torch.float16, device="cuda").normal_(0, 0.02)
    return nl.weights.encode(values.cpu(), scheme)


def _random_iq2_xs(shape):
    """There is no encoder. A block of 256 values is a float16 scale and 72 bytes of any value."""
    rng, count = np.random.default_rng(0), math.prod(shape) // 256
    blocks = rng.integers(0, 256, (count, 74), np.uint8)
    blocks.view(np.float16)[:, 0] = rng.uniform(0.001, 0.01, count)
    return nl.weights.wrap("gguf:IQ2_XS", {"data": blocks.reshape(shape[0], -1)}, shape)


def uploaded(array):
    return torch.from_dlpack(array).cuda()


def _decode(scheme, dtype, has_peers=True):
    on_host = encoded(scheme)
    weight, expected = on_host.to_device("cuda"), uploaded(on_host.decode(dtype))
    result = torch.empty_like(expected)
    out = nl.asarray(result)
    peer = by_hand(scheme, on_host, expected.dtype) if has_peers else None
    return Trial(
        lambda: weight.decode(out=out),
        expected,
        exact=True,
        out=result,
        peers={"PyTorch": peer} if peer else {},
        to_compile=peer,
        nbytes=weight.nbytes + expected.nbytes,
    )


def _decode_rows(scheme):
    on_host, rows = encoded(scheme), torch.randperm(SHAPE[0])[:CHOSEN_ROWS]
    weight, expected = on_host.to_device("cuda"), uploaded(on_host[rows.numpy()])
    ids = nl.asarray(rows.cuda())
    nbytes = weight.nbytes * CHOSEN_ROWS // SHAPE[0] + expected.nbytes
    return Trial(lambda: weight[ids], expected, exact=True, nbytes=nbytes)


CASES = [
    *(Case(f"{scheme} to float16", partial(_decode, scheme, "float16")) for scheme in SCHEMES),
    Case("gguf:Q4_K to float32", partial(_decode, "gguf:Q4_K", "float32", has_peers=False)),
    Case(f"gguf:Q4_K to float32, w[ids] of {CHOSEN_ROWS} rows", partial(_decode_rows, "gguf:Q4_K")),
]
