"""Each scheme against the package that defines it, both ways, on real weights and random bytes."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import ndlayout as nl
from ndlayout.weights import encode, wrap
from tests.support import oracle, runtimes
from tests.support.runtimes import as_torch, ggml_decode, ggml_encode
from tests.support.weights import EXACT, SEARCHED, assert_same_tensors, rms

pytestmark = pytest.mark.usefixtures("jit")


def with_random(w, *names):
    rng = np.random.default_rng(0)
    changed = {
        name: rng.integers(0, 256, own.view("u1").shape, "u1").view(own.dtype)
        for name, own in w.tensors.items()
        if name in names
    }
    assert changed
    return wrap(w.scheme, w.tensors | changed, w.shape)


def assert_as_close(ours, theirs, x):
    assert rms(ours - x) <= 1.01 * rms(np.asarray(theirs) - x)


@pytest.mark.parametrize("type", EXACT + SEARCHED)
def test_ggml(whole, type):
    ours, theirs = encode(whole, f"gguf:{type}"), ggml_encode(type, whole)
    for w in ours, wrap(ours.scheme, {"data": theirs}, whole.shape), with_random(ours, "data"):
        oracle.assert_same_bits(w.decode(), ggml_decode(type, w.tensors["data"]))
    assert type in SEARCHED or np.array_equal(ours.tensors["data"], theirs)
    assert_as_close(ours.decode(), ggml_decode(type, theirs), whole)


@pytest.mark.parametrize("case", ["whole", "ragged"])
def test_autoawq_reads_awq_and_repacks_it_as_gptq(request, case):
    x, awq = request.getfixturevalue(case), runtimes.autoawq()
    real = encode(x, "awq:group=128")
    for w in real, with_random(real, "qweight", "qzeros"):
        words, zeros, scales = as_torch(w.tensors).values()
        filled = torch.nn.functional.pad(words, (0, 0, 0, -x.shape[1] % 128))
        theirs = awq["dequantize_gemm"](filled, zeros, scales.float(), 4, 128)
        assert np.array_equal(w.decode(), theirs.T[:, : x.shape[1]])

    # It borrows across fields where a zero point is 0, which encoding as GPTQ never makes.
    gptq = encode(x, "gptq:bits=4,group=128")
    words, zeros, _ = as_torch(gptq.to("awq:group=128").tensors).values()
    for name, theirs in zip(("qweight", "qzeros"), awq["unpack_reorder_pack"](words, zeros, 4)):
        assert np.array_equal(gptq.tensors[name], theirs)


FP8 = {"format": "float-quantized", "type": "float", "num_bits": 8}
COMPRESSED = {
    **{
        f"compressed-tensors:bits={bits},group={group},sym={sym}": {
            "format": "pack-quantized",
            "num_bits": bits,
            "symmetric": bool(sym),
            **({"group_size": group} if group > 0 else {"strategy": "channel"}),
        }
        for bits, group, sym in [(4, 128, 1), (4, 32, 0), (8, -1, 1), (8, 64, 0), (2, 128, 0)]
    },
    "fp8": FP8 | {"strategy": "tensor"},
    "fp8:block=channel": FP8 | {"strategy": "channel"},
    "fp8:block=128x128": FP8 | {"strategy": "block", "block_structure": [128, 128]},
}


@pytest.mark.parametrize("scheme", COMPRESSED)
def test_compressed_tensors(whole, scheme):
    their_encode, their_decode = runtimes.compressed_tensors(**COMPRESSED[scheme])
    ours, theirs = encode(whole, scheme), their_encode(torch.from_numpy(whole))
    oracle.assert_same_bits(
        wrap(scheme, theirs, whole.shape).decode(), their_decode(theirs).numpy()
    )
    for w in ours, with_random(ours, "weight", "weight_packed", "weight_zero_point"):
        oracle.assert_same_bits(w.decode(), their_decode(as_torch(w.tensors)).numpy())
    assert_as_close(ours.decode(), their_decode(theirs), whole)


def test_compressed_tensors_with_ragged_blocks(ragged):
    _, their_decode = runtimes.compressed_tensors(**COMPRESSED["fp8:block=128x128"])
    w = encode(ragged, "fp8:block=128x128")
    oracle.assert_same_bits(w.decode(), their_decode(as_torch(w.tensors)).numpy())


def matmul_n_bits(w, x, bits, group):
    rows, columns = w.shape
    sizes = {"K": columns, "N": rows, "bits": bits, "block_size": group}
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *w.tensors], ["y"], domain="com.microsoft", **sizes
    )
    ports = ([onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None)] for n in "xy")
    constants = [onnx.numpy_helper.from_array(own, name) for name, own in w.tensors.items()]
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "product", *ports, constants)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("bits", "group", "sym"), [(4, 32, 0), (4, 128, 0), (4, 128, 1), (8, 64, 0)]
)
def test_onnx_runtime_runs_matmul_n_bits(ragged, bits, group, sym):
    real = encode(ragged, f"onnx:MatMulNBits,bits={bits},group={group},sym={sym}")
    for w in real, with_random(real, "B", "zero_points"):
        theirs = matmul_n_bits(w, np.eye(w.shape[1], dtype="f4"), bits, group).T
        np.testing.assert_allclose(w.decode(), theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("columns", [576, 99])
@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes(ragged, kind, columns, twice):
    from bitsandbytes import functional as bnb

    x = ragged[:, :columns].copy()
    codes, state = bnb.quantize_4bit(torch.tensor(x), quant_type=kind, compress_statistics=twice)
    theirs, ours = bnb.dequantize_4bit(codes, state), encode(x, f"bnb:{kind}")
    wrapped = wrap(ours.scheme, {"weight": codes, **state.as_dict(packed=True)}, x.shape)
    assert np.array_equal(wrapped.decode(), theirs)
    assert_same_tensors(encode(theirs.bfloat16(), like=wrapped), wrapped)
    x[7, 3], x[100] = 100, 3 * x[100]
    grown = encode(np.where(x == ragged[:, :columns], theirs, x), like=wrapped)
    assert abs(grown[7, 3] - 100) < 1 and rms(grown[100] - x[100]) < 0.2 * rms(x[100])
    x = ragged[:, :columns]
    assert_as_close(ours.decode(), theirs, x)
    for w in ours, grown, with_random(ours, "weight"):
        parts = as_torch(w.tensors)
        codes, state = parts.pop("weight"), bnb.QuantState.from_dict(parts, "cpu")
        assert np.array_equal(w.decode(), bnb.dequantize_4bit(codes, state))


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_torchao(ragged, kind, tiled):
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    x, scheme = torch.from_numpy(ragged), f"{kind}:tiled={tiled:d}"
    if kind == "mxfp4":
        whole = {}
        theirs = mx_tensor.MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, is_swizzled_scales=tiled)
    else:
        whole = {"per_tensor_scale": nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())}
        theirs = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, is_swizzled_scales=tiled, **whole)
    ours = encode(ragged, scheme)
    assert_as_close(ours.decode(), theirs.dequantize(torch.float32), ragged)
    scales = nl.asarray(theirs.scale.view(torch.uint8))
    assert np.array_equal(ours.tensors["weight_scale"].view("u1"), scales)
    assert kind == "nvfp4" or np.array_equal(ours.tensors["weight_packed"], theirs.qdata)

    w = wrap(scheme, {"qdata": theirs.qdata, "scale": theirs.scale, **whole}, ragged.shape)
    assert np.array_equal(w.decode(), theirs.dequantize(torch.float32))
    theirs.qdata.random_(generator=torch.Generator().manual_seed(0))  # which `w` shares
    assert np.array_equal(w.decode(), theirs.dequantize(torch.float32))
