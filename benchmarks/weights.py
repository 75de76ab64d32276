"""Decoding and encoding quantised weights, beside each scheme's own package, on one thread.

`make bench-weights` installs the peers and runs it.
"""

import warnings
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import gguf
import numpy as np
import torch

import ndlayout as nl
from tests.support import runtimes
from tests.support.ggml import IN_GGML, READ_ONLY
from tests.support.weights import SEARCHED, rms

from . import report
from .timing import aligned, plain_copies

TIMING = {"rounds": 3}
SHAPE, SEARCHED_SHAPE = (4096, 4096), (512, 4096)


class Case(NamedTuple):
    scheme: str
    encodes: bool
    weighs: bool = False

    @property
    def name(self):
        ending = ", with importance" if self.weighs else ""
        return f"{'encode' if self.encodes else 'decode'} {self.scheme}{ending}"


def _ggml(type, x, w, out):
    data = w.tensors["data"].copy()
    encode = partial(runtimes.ggml_encode, type, x, data)
    return "ggml", partial(runtimes.ggml_decode, type, data, out), encode


def _awq(x, w, out):
    decode, parts = runtimes.autoawq()["dequantize_gemm"], runtimes.as_torch(w.tensors).values()
    return "autoawq", lambda: decode(*parts, 4, 128).T, None


def _compressed(x, w, out, **options):
    encode, decode = runtimes.compressed_tensors(**options)
    encode = partial(encode, torch.from_numpy(x))
    return "compressed-tensors", partial(decode, encode()), encode


def _onnx(x, w, out):
    from onnxruntime.capi._pybind_state import quantize_matmul_4bits

    data, scales, zeros = (own.copy() for own in w.tensors.values())
    given = data, x.T.copy(), scales, zeros, 32, *x.shape, False
    return "ONNX Runtime", None, partial(quantize_matmul_4bits, *given)


def _bitsandbytes(x, w, out):
    from bitsandbytes import functional

    encode = partial(functional.quantize_4bit, torch.from_numpy(x), quant_type="nf4")
    return "bitsandbytes", partial(functional.dequantize_4bit, *encode()), encode


def _torchao(x, w, out):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    tensor = torch.from_numpy(x)
    encode = partial(MXTensor.to_mx, tensor, torch.float4_e2m1fn_x2, 32)
    encode = encode if w.scheme == "mxfp4" else partial(NVFP4Tensor.to_nvfp4, tensor)
    return "torchao", partial(encode().dequantize, torch.float32), encode


_PEERS = {
    **{f"gguf:{type}": partial(_ggml, type) for type in IN_GGML},
    "awq:group=128": _awq,
    "compressed-tensors:bits=4,group=128": partial(
        _compressed, format="pack-quantized", num_bits=4, group_size=128
    ),
    "fp8:block=128x128": partial(
        _compressed,
        format="float-quantized",
        type="float",
        block_structure=[128, 128],
        strategy="block",
    ),
    "onnx:MatMulNBits,bits=4,group=32": _onnx,
    "bnb:nf4": _bitsandbytes,
    "mxfp4": _torchao,
    "nvfp4": _torchao,
}
# autoawq encodes only by calibrating, and ONNX Runtime decodes only within a product.
CASES = [
    Case(scheme, encodes)
    for encodes, lacking in ((False, "onnx"), (True, "awq"))
    for scheme in _PEERS
    if not scheme.startswith(lacking) and not (encodes and scheme[5:] in READ_ONLY)
]
# For the other types, ggml ignores importance.
WEIGHED = [f"gguf:{type}" for type in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", *SEARCHED)]
CASES += [Case(scheme, True, True) for scheme in WEIGHED]


def _with_importance(scheme, x):
    importance = np.random.default_rng(1).lognormal(0, 1, x.shape[1]).astype("f4")
    calls = {
        "ndlayout": partial(nl.weights.encode, x, scheme, importance=importance),
        "ggml": partial(runtimes.ggml_encode, scheme[5:], x, None, importance),
    }
    ours, theirs = calls["ndlayout"](), runtimes.ggml_decode(scheme[5:], calls["ggml"]())
    assert rms((ours.decode() - x) * importance**0.5) < rms((theirs - x) * importance**0.5)
    return calls | plain_copies(x.nbytes + ours.nbytes)


def _of_random_blocks(type, ours, theirs):
    """For what only ggml encodes, and slowly."""
    shape = gguf.quant_shape_to_byte_shape(SHAPE, gguf.GGMLQuantizationType[type])
    data = np.random.default_rng(0).integers(0, 256, shape, "u1")
    if type == "Q8_K":  # subnormal scales would slow both
        data.reshape(-1, 292)[:, 3] = 0x3C
    w = nl.weights.wrap(f"gguf:{type}", {"data": data}, SHAPE)
    calls = {
        "ndlayout": partial(w.decode, out=ours),
        "ggml": partial(runtimes.ggml_decode, type, data, theirs),
    }
    assert np.array_equal(*(call() for call in calls.values()), equal_nan=True)
    return calls | plain_copies(ours.nbytes + w.nbytes)


def contenders(case):
    """Each contender's call, once both have been found to give the weight back equally well."""
    searches = case.weighs or (case.encodes and case.scheme[5:] in SEARCHED)
    shape = SEARCHED_SHAPE if searches else SHAPE
    x, ours, theirs = (aligned(shape, np.float32) for _ in range(3))
    np.random.default_rng(0).standard_normal(dtype=np.float32, out=x)
    if case.weighs:
        return _with_importance(case.scheme, x)
    if (type := case.scheme[5:]) in READ_ONLY:
        return _of_random_blocks(type, ours, theirs)
    w = nl.weights.encode(x, case.scheme)
    with warnings.catch_warnings(action="ignore"):
        peer, decode, encode = _PEERS[case.scheme](x, w, theirs)
    if decode:
        assert abs(rms(w.decode(out=ours) - x) / rms(np.asarray(decode()) - x) - 1) < 0.03
    if case.encodes:
        calls = {"ndlayout": partial(nl.weights.encode, x, case.scheme), peer: encode}
    else:
        calls = {"ndlayout": partial(w.decode, out=ours), peer: decode}
    return calls | plain_copies(x.nbytes + w.nbytes)


def markdown(results):
    times, ratios = results[1], (report.limit, report.lead)
    rows = [["Scheme", "Peer", "Decoding: limit", "lead", "Encoding: limit", "lead"]]
    rows[0].append("With importance: lead")
    rows.append(["---", "---", *["--:"] * 5])

    def cells(schemes):
        for encodes in False, True:
            own = list(filter(None, (times.get(Case(s, encodes).name) for s in schemes)))
            yield from (f"{geometric_mean(map(f, own)):.2f}" if own else "" for f in ratios)
        own = list(filter(None, (times.get(Case(s, True, True).name) for s in schemes)))
        yield f"{geometric_mean(map(report.lead, own)):.2f}" if own else ""

    for scheme in _PEERS:
        if own := times.get(Case(scheme, False).name) or times.get(Case(scheme, True).name):
            rows.append([f"`{scheme}`", report.fastest_peer(own), *cells([scheme])])
    of_gguf = [scheme for scheme in _PEERS if scheme.startswith("gguf")]
    rows.append(["**Geometric mean of GGUF's**", "", *(f"**{cell}**" for cell in cells(of_gguf))])
    return report.table(rows, {name for own in times.values() for name in own})
