"""A packed Linear beside a dense one with the same values, on bfloat16 activations."""

from functools import partial

import torch

from .cases import Case, Trial, in_float64, normal
from .decoding import encoded, uploaded

SCHEME = "gguf:Q4_K"
OTHERS = "gguf:Q4_0", "gguf:Q6_K", "gguf:Q8_0", "gptq", "awq", "bnb:nf4", "fp8", "mxfp4"


def _layers(weight):
    """The dense weight is frozen as the packed one is, so both find only the input's gradient."""
    from ndlayout.torch import Linear

    dense = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    dense.weight = torch.nn.Parameter(uploaded(weight.decode()).bfloat16(), requires_grad=False)
    return Linear(weight).cuda(), dense


def forward(weight, tokens, peer="dense"):
    packed, dense = _layers(weight)
    x = normal((tokens, weight.shape[1]), torch.bfloat16)
    expected = in_float64(torch.matmul, x, dense.weight.T)
    return Trial(partial(packed, x), expected, peers={peer: partial(dense, x)})


def _forward_and_backward(weight, tokens):
    packed, dense = _layers(weight)
    upstream, x = (normal((tokens, width), torch.bfloat16) for width in weight.shape)
    x.requires_grad_()

    def gradient(layer):
        return torch.autograd.grad(layer(x), x, upstream)[0]

    expected = in_float64(torch.matmul, upstream, dense.weight)
    return Trial(partial(gradient, packed), expected, peers={"dense": partial(gradient, dense)})


def _case(title, set_up, tokens, scheme=SCHEME):
    return Case(f"{scheme} {title}, batch of {tokens}", lambda: set_up(encoded(scheme), tokens))


CASES = [
    *(_case("forward", forward, tokens) for tokens in (1, 4, 8, 256, 4096)),
    *(_case("forward", forward, 1, scheme) for scheme in OTHERS),
    _case("forward and backward", _forward_and_backward, 4096),
]
