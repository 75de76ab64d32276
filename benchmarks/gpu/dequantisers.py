"""Decoders as a user of PyTorch would write them. Each returns float32, in the weight's order."""

from functools import partial

import torch


def _half(pairs_of_bytes):
    return pairs_of_bytes.view(torch.float16).float()


def _q4_0(data):
    blocks = data.view(-1, 18)
    codes = torch.cat([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], 1)
    return (codes.view(torch.int8) - 8) * _half(blocks[:, :2])


def _q8_0(data):
    blocks = data.view(-1, 34)
    return blocks[:, 2:].view(torch.int8) * _half(blocks[:, :2])


def _q4_k(data):
    d, dmin, first, second, third, pairs = data.view(-1, 144).split([2, 2, 4, 4, 4, 128], 1)
    scales = torch.cat([first & 63, (third & 15) | (first >> 6 << 4)], 1) * _half(d)
    minima = torch.cat([second & 63, (third >> 4) | (second >> 6 << 4)], 1) * _half(dmin)
    pairs = pairs.view(-1, 4, 1, 32)
    codes = torch.cat([pairs & 15, pairs >> 4], 2).view(-1, 8, 32)
    return codes * scales[..., None] - minima[..., None]


def _gptq(qweight, qzeros, scales):
    """Four bits, with groups in order, so `g_idx` need not be read."""
    groups, rows = scales.shape
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=qweight.device)
    codes = ((qweight[:, None] >> shifts[:, None]) & 15).view(groups, -1, rows)
    zeros = ((qzeros[..., None] >> shifts) & 15).view(groups, 1, rows) + 1
    return ((codes - zeros) * scales[:, None].float()).view(-1, rows).T


def _nf4(weight, absmax, quant_map):
    codes = torch.cat([weight >> 4, weight & 15], 1).view(len(absmax), -1)
    return quant_map[codes.int()] * absmax[:, None]


_DECODERS = {
    "gguf:Q4_0": (_q4_0, ["data"]),
    "gguf:Q8_0": (_q8_0, ["data"]),
    "gguf:Q4_K": (_q4_k, ["data"]),
    "gptq": (_gptq, ["qweight", "qzeros", "scales"]),
    "bnb:nf4": (_nf4, ["weight", "absmax", "quant_map"]),
}


def by_hand(scheme, weight, dtype):
    """A call that decodes a device's copy of the host's `weight`; None if there is no decoder."""
    if scheme not in _DECODERS:
        return None
    (values, names), shape = _DECODERS[scheme], weight.shape

    def decode(*tensors):
        return values(*tensors).to(dtype).reshape(shape).contiguous()

    return partial(decode, *(torch.from_dlpack(weight.tensors[name]).cuda() for name in names))
