"""GGUF's types against ggml itself, and the files that llama-quantize writes."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import ndlayout as nl
from ndlayout.weights import encode, wrap
from tests.support import oracle
from tests.support.ggml import GRIDS, IN_GGML, READ_ONLY, ROUNDED, structured
from tests.support.runtimes import LLAMA, ggml_decode, ggml_encode, llama
from tests.support.weights import EXACT, SEARCHED, rms

pytestmark = pytest.mark.usefixtures("jit")


@pytest.mark.parametrize("type", [t for t in IN_GGML if t not in EXACT + SEARCHED])
def test_random_blocks_and_real_weights(whole, type):
    shape = gguf.quant_shape_to_byte_shape(whole.shape, gguf.GGMLQuantizationType[type])
    data = np.random.default_rng(0).integers(0, 256, shape, "u1")
    w = wrap(f"gguf:{type}", {"data": data}, whole.shape)
    oracle.assert_same_bits(w.decode(), ggml_decode(type, data))
    for x in [] if type in READ_ONLY else [whole, whole * 80, *structured().values()]:
        assert np.array_equal(encode(x, w.scheme).tensors["data"], ggml_encode(type, x))


@pytest.mark.parametrize("type", SEARCHED)
def test_structured_weights(type):
    """ggml reads our blocks, of which some have a negative step for their minima."""
    for name, x in structured((128, 2048)).items():
        ours = ggml_decode(type, encode(x, f"gguf:{type}").tensors["data"])
        assert rms(ours - x) <= 1.002 * rms(ggml_decode(type, ggml_encode(type, x)) - x), name


@pytest.mark.parametrize("type", [t for t in IN_GGML if t in ROUNDED + SEARCHED])
def test_subnormal_rows(type):
    x = np.random.default_rng(0).standard_normal((2, 256), np.float32) * np.float32(1e-40)
    x[0] = 1e-40
    theirs = ggml_decode(type, ggml_encode(type, x))
    assert np.array_equal(encode(x, f"gguf:{type}").decode(), theirs)


def test_every_preset_of_llama_quantize_is_read(tmp_path):
    rng, parts = np.random.default_rng(0), ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up"]
    names = ["token_embd", "output", "blk.0.ffn_down", *(f"blk.0.{part}" for part in parts)]
    floats = {f"{name}.weight": rng.standard_normal((8, 256), np.float32) for name in names}
    floats["blk.0.ffn_gate_exps.weight"] = rng.standard_normal((2, 8, 256), np.float32)
    sizes = {
        "block_count": 1,
        "context_length": 8,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention.head_count": 4,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    metadata = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in sizes.items()}
    nl.save(model := tmp_path / "model.gguf", floats, metadata=metadata)

    importance = {}
    for name, x in floats.items():
        experts = len(x) if x.ndim == 3 else 1
        importance[f"{name}.in_sum2"] = np.ones((experts, 256), "f4")
        importance[f"{name}.counts"] = np.ones((experts, 1), "f4")
    metadata = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    nl.save(imatrix := tmp_path / "imatrix.gguf", importance, metadata=metadata)

    usage = subprocess.run([LLAMA / "bin" / "llama-quantize"], capture_output=True, text=True)
    presets = dict(re.findall(r"(\d+) +or +(\w+) *:", usage.stdout))
    assert len(presets) >= 34

    def quantized(preset):
        llama("llama-quantize", "--imatrix", imatrix, model, tmp_path / f"{preset}.gguf", preset, 1)
        return tmp_path / f"{preset}.gguf"

    seen = set()
    with ThreadPoolExecutor(4) as pool:
        for path in pool.map(quantized, presets.values()):
            ours = nl.load(path)
            for tensor in gguf.GGUFReader(path).tensors:
                w, type = ours[tensor.name], tensor.tensor_type.name
                if isinstance(w, nl.weights.Encoded):
                    oracle.assert_same_bits(w.decode(), ggml_decode(type, np.array(tensor.data)))
                else:
                    oracle.assert_same_bits(w, floats[tensor.name].astype(w.dtype))
                seen.add(type)
    assert seen >= {*GRIDS, *SEARCHED, *EXACT, "TQ1_0", "TQ2_0", "Q1_0"}
