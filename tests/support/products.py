"""Random packed weights, and products in float64."""

import zlib

import numpy as np

from ndlayout.weights import encode, wrap
from ndlayout.weights._ggml import BLOCKS
from ndlayout.weights._schemes import _FAMILIES, parse

from .guard import guarded

SCHEMES = [
    *_FAMILIES,
    *("gptq:bits=3,group=32", "gptq:bits=2,group=16,borrow=1", "gptq:bits=8,group=-1,sym=1"),
    *("gptq:group=64 shuffled", "gptq:bits=3,group=32 shuffled", "awq:bits=5,group=96"),
    *("compressed-tensors:sym=0,group=48", "compressed-tensors:bits=3,group=100,sym=0"),
    *("compressed-tensors:bits=2,sym=0,group=256", "compressed-tensors:group=32 shuffled"),
    *("compressed-tensors:bits=8,group=7,sym=0,byte_zeros=1", "onnx:MatMulNBits,bits=2,group=16"),
    *("onnx:MatMulNBits,group=256", "mlx:bits=6", "mlx:bits=1,group=32", "nvfp4:tiled=1"),
    *("mxfp4:high_first=1", "fp8:block=128x128", "int8:block=1x2,sym=0", "bnb:nf4,block=6"),
]


def seeded(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def ragged_shape(scheme, rng):
    """As far as it can be, with no whole number of vectors or of periods."""
    down, across = parse(scheme.split()[0])[1].units()
    rows, columns = rng.integers(17, 200), rng.integers(130, 600)
    columns += -columns % 6 if "block=6" in scheme else 0
    return int(rows + -rows % down), int(columns + -columns % across)


def random_weight(scheme, shape, rng):
    """A scheme that ends in " shuffled" has a shuffled g_idx."""
    scheme, _, shuffled = scheme.partition(" ")
    block = BLOCKS.get(scheme.removeprefix("gguf:"))
    if block and isinstance(block.encode, str):
        blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // block.size, block.record.itemsize))
        records = blocks.astype("u1").view(block.record)
        if "d" in block.record.names:
            records["d"] = rng.uniform(-0.01, 0.01, records["d"].shape)
        else:  # IQ1_M has it in the top bits of these
            records["scales"] &= 0x2FFF
        return wrap(scheme, {"data": records.view("u1").reshape(*shape[:-1], -1)}, shape)
    values = rng.standard_normal(shape) * rng.uniform(0.5, 2, (*shape[:-1], 1)) + 0.2
    tensors = encode(values.astype(rng.choice(["f2", "f4"])), scheme).tensors
    if shuffled:
        name = "g_idx" if "g_idx" in tensors else "weight_g_idx"
        size = int(scheme.partition("group=")[2].partition(",")[0])
        tensors[name] = rng.permutation(np.arange(shape[-1], dtype="i4") // size)
    return wrap(scheme, tensors, shape)


def at_guard(array, at_end):
    copy = guarded(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guarded_weight(weight, at_end):
    tensors = {name: at_guard(tensor, at_end) for name, tensor in weight.tensors.items()}
    return wrap(weight.scheme, tensors, weight.shape)


def expected(weight, x, bias=None, experts=None, along_rows=False):
    values, x = np.asarray(weight.decode()).astype("f8"), np.asarray(x).astype("f8")
    values = values if along_rows else values.swapaxes(-1, -2)
    result = x @ values if experts is None else (x[..., None, :] @ values[experts])[..., 0, :]
    if bias is None:
        return result
    bias = np.asarray(bias).astype("f8")
    return result + (
        bias if bias.ndim == 1 else bias[:, None] if experts is None else bias[experts]
    )


def error(actual, wanted):
    """Of the worst token, over its result's norm."""
    assert actual.shape == wanted.shape
    difference = np.asarray(actual).astype("f8") - wanted
    return np.max(np.linalg.norm(difference, axis=-1) / np.linalg.norm(wanted, axis=-1))


def rounded_as_ggml(x, size=32):
    """To Q8_0, or with 256 to Q8_K."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]).astype("f4")
    blocks = padded.reshape(-1, size)
    scales = abs(blocks).max(1, keepdims=True) / 127
    stored = scales.astype("f2") if size == 32 else scales
    return (np.rint(blocks / scales) * stored).reshape(padded.shape)[..., : x.shape[-1]]
