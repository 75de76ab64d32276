"""Single weights that MLX, GPTQModel, AutoRound, ComfyUI, ModelOpt and others write and read."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ndlayout.weights import encode, wrap
from tests.support import oracle, runtimes
from tests.support.runtimes import as_torch
from tests.support.weights import assert_same_tensors, rms

pytestmark = [pytest.mark.usefixtures("jit"), pytest.mark.filterwarnings("ignore")]


def assert_read_and_kept(w, decode):
    """`decode` is the tool's, and takes a dtype."""
    oracle.assert_same_bits(w.decode(), decode(torch.float32).numpy())
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        assert_same_tensors(encode(decode(dtype), like=w), w)


MLX = {
    **{
        f"mlx:bits={bits},group={group}": {"bits": bits, "group_size": group}
        for bits, group in [(1, 64), (2, 32), (3, 64), (4, 64), (5, 128), (6, 32), (8, 64)]
    },
    **{f"mlx:{mode}": {"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scheme", MLX)
def test_mlx(whole, scheme, dtype):
    import mlx.core as mx

    def from_mlx(a):
        is_brain = a.dtype == mx.bfloat16
        return np.array(a.view(mx.uint16)).view(ml_dtypes.bfloat16) if is_brain else np.array(a)

    def to_mlx(a):
        is_brain = a.dtype == ml_dtypes.bfloat16
        return mx.array(a.view("u2")).view(mx.bfloat16) if is_brain else mx.array(a)

    def decoded(parts, dtype):
        codes, *scaling = parts
        scaling = [s if s.dtype == mx.uint8 else s.astype(dtype) for s in scaling]
        return from_mlx(mx.dequantize(codes, *scaling, **MLX[scheme], dtype=dtype))

    x = whole[:96].reshape(3, 32, -1).astype(dtype)
    parts = mx.quantize(to_mlx(x), **MLX[scheme])
    theirs = wrap(scheme, dict(zip(("weight", "scales", "biases"), map(from_mlx, parts))), x.shape)
    oracle.assert_same_bits(theirs.decode(), decoded(parts, mx.float32))
    assert_same_tensors(encode(decoded(parts, getattr(mx, dtype)), like=theirs), theirs)

    ours = encode(x, scheme)
    for matrix in range(3):  # the first has an outlier
        assert rms(ours[matrix] - x[matrix]) <= rms(theirs[matrix] - x[matrix])
    assert [t.dtype for t in ours.tensors.values()] == [t.dtype for t in theirs.tensors.values()]
    parts = [to_mlx(tensor) for tensor in ours.tensors.values()]
    oracle.assert_same_bits(ours.decode(), decoded(parts, mx.float32))
    if dtype == "float32":
        inputs = np.random.default_rng(0).standard_normal((2, x.shape[-1]), np.float32)
        product = mx.quantized_matmul(mx.array(inputs), *(p[1] for p in parts), **MLX[scheme])
        np.testing.assert_allclose(product, inputs @ np.asarray(ours[1]).T, atol=1e-3)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel_writes_and_reads_the_first_version(whole, bits):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils import model

    x = whole[:64, :256]
    second = encode(x, f"gptq:bits={bits},group=32,version=2")  # with zero points of 0
    layer = TorchLinear(bits, 32, False, False, 256, 64, False, register_buffers=True)

    def read():
        layer.scales = layer.scales.float()
        return layer.dequantize_weight().T.numpy()

    for name, tensor in as_torch(second.tensors).items():
        setattr(layer, name, tensor.clone())
    oracle.assert_same_bits(second.decode(), read())
    model.convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits, group_size=32))
    scheme = f"gptq:bits={bits},group=32" + ("" if bits == 3 else ",borrow=1")
    first = wrap(scheme, second.tensors | {"qzeros": layer.qzeros.clone()}, x.shape)
    oracle.assert_same_bits(first.decode(), second.decode())
    assert_same_tensors(first.to("gptq:version=2"), second)

    ours = encode(x, f"gptq:bits={bits},group=32")
    for name, tensor in as_torch(ours.tensors).items():
        setattr(layer, name, tensor.clone())
    model.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    oracle.assert_same_bits(ours.decode(), read())


@pytest.mark.parametrize("bits", [4, 5, 6, 7])
def test_autorounds_widths(whole, bits):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    w = encode(whole[:64, :256], f"awq:bits={bits},group=32")
    words, zeros, scales = as_torch(w.tensors).values()
    assert_read_and_kept(
        w, lambda t: dequantize_gemm(words, zeros, scales.float(), bits, 32).T.to(t)
    )

    w, layer = (
        encode(whole[:64, :256], f"gptq:bits={bits},group=32"),
        QuantLinear(bits, 32, 256, 64, False),
    )
    parts = as_torch(w.tensors)
    layer.qweight, layer.qzeros, layer.scales = (
        parts["qweight"],
        parts["qzeros"],
        parts["scales"].float(),
    )
    assert np.array_equal(w.decode(), layer(torch.eye(256)).T)


@pytest.mark.parametrize("bits", range(1, 9))
def test_compressed_tensors_packs_every_width_and_stacks(ragged, bits):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    generator, middle = torch.Generator().manual_seed(bits), 1 << bits - 1
    for shape in (21, 75), (3, 21, 75), (2, 32, 75):
        codes, zeros = (
            torch.randint(-middle, middle, (*shape[:-1], n), generator=generator, dtype=torch.int8)
            for n in (75, 3)
        )
        scales = torch.rand(zeros.shape, generator=generator)
        parts = {
            "weight_packed": pack_to_int32(codes, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(shape),
            "weight_zero_point": pack_to_int32(zeros, bits, packed_dim=0),
        }
        w = wrap(f"compressed-tensors:bits={bits},group=25,sym=0", parts, shape)
        steps = codes.float() - zeros.repeat_interleave(25, -1)
        assert np.array_equal(w.decode(), steps * scales.repeat_interleave(25, -1))

    options = {"num_bits": bits, "symmetric": False, "group_size": 64}
    _, their_decode = runtimes.compressed_tensors("pack-quantized", **options)
    w = encode(ragged[:50], f"compressed-tensors:bits={bits},group=64,sym=0")
    assert np.array_equal(w.decode(), their_decode(as_torch(w.tensors)))


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("int8:tensor", {"strategy": "tensor"}),
        ("int8", {"strategy": "channel"}),
        ("int8:sym=0", {"strategy": "channel", "symmetric": False}),
        ("int8:block=1x128,bits=4,sym=0", {"group_size": 128, "num_bits": 4, "symmetric": False}),
        ("int8:block=128x128", {"strategy": "block", "block_structure": [128, 128]}),
    ],
)
def test_compressed_tensors_int8(whole, scheme, options):
    their_encode, their_decode = runtimes.compressed_tensors("int-quantized", **options)
    for dtype in torch.bfloat16, torch.float32:
        parts = their_encode(torch.from_numpy(whole).to(dtype))
        theirs = wrap(scheme, parts, whole.shape)
        assert_same_tensors(encode(their_decode(parts), like=theirs), theirs)
    assert np.array_equal(theirs.decode(), their_decode(parts))
    ours = encode(whole, scheme)
    assert np.array_equal(ours.decode(), their_decode(as_torch(ours.tensors)))
    assert rms(ours.decode() - whole) <= 1.01 * rms(theirs.decode() - whole)


def test_bitsandbytes_int8(ragged):
    from bitsandbytes import functional as bnb

    codes, peaks, _ = bnb.int8_vectorwise_quant(torch.from_numpy(ragged).half())
    theirs, ours = (
        wrap("bnb:int8", {"weight": codes, "SCB": peaks}, ragged.shape),
        encode(ragged, "bnb:int8"),
    )
    assert_read_and_kept(theirs, lambda dtype: bnb.int8_vectorwise_dequant(codes, peaks).to(dtype))
    codes, peaks, _ = as_torch(ours.tensors).values()
    assert np.array_equal(ours.decode(), bnb.int8_vectorwise_dequant(codes, peaks))
    assert rms(ours.decode() - ragged) <= 1.01 * rms(theirs.decode() - ragged)


def test_comfy_kitchen(ragged):
    from comfy_kitchen.backends.eager import quantization as comfy

    x = torch.from_numpy(ragged)
    factor = x.abs().max() / (448 * 6)
    codes, scales = comfy.quantize_nvfp4(x, factor)
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}
    w = wrap("nvfp4:tiled=1,high_first=1,factor=1", parts, x.shape)
    assert_read_and_kept(w, lambda dtype: comfy.dequantize_nvfp4(codes, factor, scales, dtype))
    ours = encode(ragged, w.scheme)
    codes, scales, factor = as_torch(ours.tensors).values()
    assert np.array_equal(
        ours.decode(), comfy.dequantize_nvfp4(codes, factor, scales, torch.float32)
    )

    codes, scales = comfy.quantize_mxfp8(x)
    w = wrap("mxfp8:tiled=1", {"weight": codes, "weight_scale": scales}, x.shape)
    assert_read_and_kept(w, lambda dtype: comfy.dequantize_mxfp8(codes, scales, dtype))
    assert rms(encode(x, w.scheme).decode() - ragged) <= rms(w.decode() - ragged)

    scale = x.abs().max() / 448
    codes = comfy.quantize_per_tensor_fp8(x, scale)
    w = wrap("fp8", {"weight": codes, "weight_scale": scale}, x.shape)
    assert_read_and_kept(w, lambda dtype: comfy.dequantize_per_tensor_fp8(codes, scale, dtype))

    codes, scale = comfy.quantize_int8_tensorwise(x)
    w = wrap("int8:tensor", {"weight": codes, "weight_scale": scale}, x.shape)
    assert_read_and_kept(w, lambda dtype: comfy.dequantize_int8_simple(codes, scale).to(dtype))


def test_modelopt(whole):
    from modelopt.torch.export.quant_utils import pack_int4_in_uint8
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    x = torch.from_numpy(whole[:24]).reshape(2, 12, -1)
    scales = x.reshape(2, 12, -1, 128).abs().amax(-1).clamp(min=1e-6) / 7
    steps = scales.repeat_interleave(128, -1)
    for part in 0, ...:
        codes = pack_int4_in_uint8(x[part], scales[part], 128)
        w = wrap("modelopt:int4", {"weight": codes, "weight_scale": scales[part]}, x[part].shape)
        assert np.array_equal(w.decode(), ((x / steps).round() * steps)[part])

    experts = [NVFP4QTensor.quantize(matrix, 16) for matrix in x]
    codes, scales, factors = zip(*experts)
    parts = [q._quantized_data for q in codes], scales, factors
    names = "weight", "weight_scale", "weight_scale_2"
    w = wrap("nvfp4", dict(zip(names, map(torch.stack, parts))), x.shape)
    for ours, (q, scale, factor) in zip(w.decode(), experts):
        theirs = q.dequantize(torch.float32, scale=scale, double_scale=factor, block_sizes={-1: 16})
        assert np.array_equal(ours, theirs)
