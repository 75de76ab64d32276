"""The peers that `make test-runtimes` installs, each behind the few calls that are used."""

import ctypes
import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch

LLAMA = Path(sys.prefix, "llama")
# Otherwise bitsandbytes and transformers may download compiled code.
sys.modules["kernels"], os.environ["USE_HUB_KERNELS"] = None, "0"
sys.path.append(str(Path(sys.prefix, "tools")))  # gptqmodel, mlx, peft and the like
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # on two cores its default is less than it needs


def llama(program, *arguments):
    folder = Path(os.environ.get("LLAMA_PROGRAMS") or LLAMA / "bin")
    done = subprocess.run([folder / program, *map(str, arguments)], capture_output=True)
    output = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, output[-2000:]
    return output


@functools.cache
def _ggml():
    return ctypes.CDLL(os.environ.get("GGML_LIBRARY") or LLAMA / "lib" / "libggml-base.so")


def _pointers(*arrays):
    assert all(own.flags.c_contiguous for own in arrays)
    return (ctypes.c_void_p(own.ctypes.data) for own in arrays)


def ggml_encode(type, x, out=None, importance=None):
    kind = gguf.GGMLQuantizationType[type]
    out = np.zeros(gguf.quant_shape_to_byte_shape(x.shape, kind), "u1") if out is None else out
    weights = None if importance is None else next(_pointers(importance))
    extents = map(ctypes.c_int64, (0, *x.shape))
    _ggml().ggml_quantize_chunk(int(kind), *_pointers(x, out), *extents, weights)
    return out


def ggml_decode(type, data, out=None):
    shape = gguf.quant_shape_from_byte_shape(data.shape, gguf.GGMLQuantizationType[type])
    out = np.empty(shape, "f4") if out is None else out
    decode = getattr(_ggml(), f"dequantize_row_{type.lower().replace('_k', '_K')}")
    decode(*_pointers(data, out), ctypes.c_int64(out.size))
    return out


@functools.cache
def autoawq():
    """Its packing functions by name. Importing the package would need an older transformers."""
    return runpy.run_path(Path(sys.prefix, "awq", "awq", "utils", "packing_utils.py"))


def compressed_tensors(format, **weights):
    """A function that encodes a matrix, and one that decodes what that gives."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    args = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    codec = BaseCompressor.get_value_from_registry(format)

    def encode(x):
        whole = x.shape if args.strategy == "tensor" else (1, args.group_size or x.shape[1])
        height, width = args.block_structure or whole
        blocks = x.view(-1, height, x.shape[1] // width, width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        parts = {"weight": x, "weight_scale": scale, "weight_zero_point": zero}
        return codec.compress(parts, scheme)

    return encode, lambda parts: codec.decompress(parts, scheme)["weight"]


def as_torch(tensors):
    """By name. PyTorch takes no ndarray of bfloat16 or float8, so they go as bytes."""
    return {
        name: torch.tensor(own.view("u1")).view(getattr(torch, own.dtype.name))
        for name, own in tensors.items()
    }
