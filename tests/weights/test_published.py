"""Checkpoints as earlier releases of their tools wrote them, and configs as vLLM reads them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout._convert.folders import weights_in
from ndlayout.weights import encode, wrap
from tests.support.checkpoints import DOWN, GATE, MLP, UP, layers, settings, write
from tests.support.command import run
from tests.support.weights import weight
from tests.weights.test_conventions import compressed, decoded, refusal

pytestmark = pytest.mark.usefixtures("in_own_folder")

X = weight((32, 256), outlier=0.2)
WEIGHT = f"{DOWN}.weight"
E4M3 = ml_dtypes.float8_e4m3fn
RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(0, 16, (32, 256))
ZEROS = RANDOM.integers(0, 16, (32, 2))
SCALES = RANDOM.integers(1, 9, (32, 2)).astype("f2") / 64


def words(nibbles):
    shifted = nibbles.reshape(len(nibbles), -1, 8) << np.arange(0, 32, 4)
    return shifted.sum(-1).astype("u4").view("i4")


def values(zeros):
    return (CODES - zeros.repeat(128, 1)) * SCALES.astype("f4").repeat(128, 1)


def packed(**more):
    parts = {"weight_packed": words(CODES), "weight_scale": SCALES}
    return layers(parts | {"weight_shape": np.array(CODES.shape)} | more)


def gptq(qzeros):
    return layers({"qweight": words(CODES).T.copy(), "qzeros": qzeros, "scales": SCALES.T.copy()})


@pytest.mark.parametrize("method", ["compressed-tensors", "sparseml"])
def test_zero_points_of_zero_and_groups_that_were_never_filled_in(method):
    tensors = packed(weight_zero_point=np.zeros((32, 2), "i1"), weight_g_idx=np.full(256, -1, "i4"))
    config = compressed(num_bits=4, group_size=128) | {"quant_method": method}
    write(tensors, compression_config={"quantization_config": config})
    assert list(result := decoded()) == [WEIGHT]
    assert np.array_equal(result[WEIGHT], values(np.full((32, 2), 8)))
    assert "lossless" in run("convert in awq --encode awq").stdout


def test_zero_points_that_were_not_yet_packed():
    config = compressed(num_bits=4, group_size=128, symmetric=False)
    write(packed(weight_zero_point=(ZEROS - 8).astype("i1")), config)
    assert np.array_equal(decoded()[WEIGHT], values(ZEROS))
    assert "lossless" in run("convert in new --encode compressed-tensors").stdout
    stored = nl.load("new/model.safetensors")[WEIGHT].tensors["weight_zero_point"]
    assert np.array_equal(stored, words(ZEROS.T).T)


def test_zero_points_as_bytes_are_encoded_and_repacked():
    usual = encode(X, "compressed-tensors:sym=0")
    old = encode(X, "compressed-tensors:sym=0,byte_zeros=1")
    assert np.array_equal(old.decode(), usual.decode())
    zeros = usual.to(old.scheme).tensors["weight_zero_point"]
    assert zeros.dtype == "i1" and np.array_equal(zeros, old.tensors["weight_zero_point"])


def test_float8_with_a_zero_point():
    parts = {"weight": X.astype(E4M3), "weight_scale": np.float32([2])}
    write(layers(parts | {"weight_zero_point": np.ones(1, E4M3)}), compressed(type="float"))
    assert "weight_zero_point" in refusal()
    write(layers(parts | {"weight_zero_point": np.zeros(1, E4M3)}), compressed(type="float"))
    assert np.array_equal(decoded()[WEIGHT], X.astype(E4M3).astype("f4") * 2)


def test_seven_bits_in_the_room_of_eight():
    write(layers(encode(X, "compressed-tensors:bits=8").tensors), compressed(num_bits=7))
    assert "do not fit one num_bits" in refusal()


@pytest.mark.parametrize(
    ("config", "qzeros"),
    [
        ({}, words(ZEROS.T) - np.int32(0x11111111)),
        ({"version": "gptq_v2", "format": None}, words(ZEROS.T)),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"}, words(ZEROS.T)),
        ({"quant_method": "auto-round", "backend": "gptq:tritonv2"}, words(ZEROS.T - 1 & 15)),
    ],
)
def test_each_tools_zero_points(config, qzeros):
    assert not ZEROS.all()
    write(gptq(qzeros), {"quant_method": "gptq", "bits": 4} | config)
    assert np.array_equal(decoded()[WEIGHT], values(ZEROS))


def test_a_method_that_only_the_tools_own_file_implies():
    write(gptq(words(ZEROS.T)), {"bits": 4, "group_size": 128, "format": "gptq_v2"})
    Path("in/quantize_config.json").write_text('{"bits": 4}')
    assert np.array_equal(decoded()[WEIGHT], values(ZEROS))


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_the_language_models_config_is_read_and_cleared(key):
    nested = {"quantization_config": {"quant_method": "gptq", "format": "gptq_v2"}}
    write(gptq(words(ZEROS.T)), **{key: nested})
    assert np.array_equal(decoded()[WEIGHT], values(ZEROS))
    assert json.loads(Path("out/config.json").read_text())[key] == {}


@pytest.mark.parametrize("config", [{"quant_method": "modelopt"}, {"quant_algo": "NVFP4"}])
def test_deepseeks_fp4_beside_modelopts_layers(config):
    ours, theirs = encode(X, "nvfp4:factor=1"), encode(X, "mxfp4")
    codes, scales = theirs.tensors.values()
    expert = {"weight": codes.view("i1"), "scale": scales.view(ml_dtypes.float8_e8m0fnu)}
    parts = {key.removesuffix("_packed"): part for key, part in ours.tensors.items()}
    write(layers(parts) | layers(expert, UP), config | {"config_groups": {}})
    result = decoded("--dtype f32")
    assert np.array_equal(result[WEIGHT], ours.decode())
    assert np.array_equal(result[f"{UP}.weight"], theirs.decode())


def test_modelopts_stacked_experts():
    name, codes = f"{MLP}.experts.down_proj", X.reshape(2, 16, 256).astype(E4M3)
    scales = {f"{name}_{key}_scale": np.array(2, "f4") for key in ("weight", "input")}
    write({name: codes} | scales, config=None)
    assert repr(name) in refusal("--dtype bf16")
    write({name: codes} | scales, {"quant_method": "modelopt", "quant_algo": "FP8"})
    assert list(result := decoded()) == [name]
    assert np.array_equal(result[name], codes.astype("f4") * 2)


def test_modelopts_stacked_experts_in_nvfp4():
    """It quantises them as (out, in), and then transposes the codes and the scales."""
    name, x = f"{MLP}.experts.down_proj", X.reshape(2, 16, 256)
    w = encode(x, "nvfp4:factor=1")
    codes, scales, factor = w.tensors.values()
    tensors = {name: codes.swapaxes(1, 2), f"{name}_weight_scale": scales.swapaxes(1, 2)}
    write(tensors | {f"{name}_weight_scale_2": factor}, {"quant_method": "modelopt"})
    assert np.array_equal(decoded("--dtype f32")[name], w.decode().mT)
    assert np.array_equal(encode(x, "modelopt:nvfp4").tensors["weight_packed"], tensors[name])
    with pytest.raises(ValueError, match="without loss"):
        w.to("modelopt:nvfp4")


def test_bitsandbytes_stacked_experts():
    name, w = f"{MLP}.experts.down_proj", encode(X.reshape(2, 16, 256), "bnb:nf4")
    tensors = {f"{name}.{key}".removesuffix(".weight"): part for key, part in w.tensors.items()}
    write(tensors, {"quant_method": "bitsandbytes"})
    assert np.array_equal(decoded("--dtype f32")[name], w.decode())


@pytest.mark.parametrize(
    ("codes", "scale"),
    [("weight", "weight_scale"), ("weight._data", "weight._scale"), ("q_weight", "q_scale")],
)
def test_codes_of_a_tool_that_does_not_announce_itself(codes, scale):
    write(layers({codes: CODES.astype("i1"), scale: SCALES[:, 0].copy()}), quantization_bit=4)
    assert "no convention that ndlayout knows" in refusal("--dtype bf16")


def test_comfyuis_first_format():
    scaled = {"weight": X.astype(E4M3), "scale_weight": np.array(2, "f4")}
    plain = {"weight": X, "scale_weight": np.array(1, "f4")}
    learnt = {"attn.q_scale": X[0], "attn.k_scale": X[1]}
    marker = {"scaled_fp8": np.zeros(2, E4M3)}
    write(layers(scaled) | layers(plain, UP) | learnt | marker, config=None)
    assert decoded().keys() == {WEIGHT, f"{UP}.weight", *learnt}


@pytest.mark.parametrize("offset", [None, "1", [1], 1e300, True])
def test_a_damaged_offset_of_nested_scales(offset):
    state = json.dumps({"nested_offset": offset}).encode()
    tensors = encode(X, "bnb:nf4").tensors | {
        "absmax": np.zeros(128, "u1"),
        "nested_absmax": np.ones(1, "f4"),
        "nested_quant_map": np.ones(256, "f4"),
        "quant_state.bitsandbytes__nf4": np.frombuffer(state, "u1"),
    }
    with pytest.raises(ValueError, match="nested_offset"):
        wrap("bnb:nf4", tensors, X.shape)


@pytest.mark.parametrize("shape", [(9, 37), (5, 3, 50)])
def test_slices_of_rows_that_are_not_whole_blocks(shape):
    w = encode(np.random.default_rng(1).normal(size=shape), "bnb:nf4")
    whole = np.asarray(w.decode())
    for key in *np.s_[:1, 2:4, 3:, 4:4, ::2, ::-1], np.s_[1:4, 1:3], np.s_[1:, ..., [0, 2]]:
        assert np.array_equal(w[key], whole[key])


def test_layers_that_vllm_joins_have_one_scheme():
    write(layers(encode(X, "compressed-tensors").tensors, GATE, UP), compressed(num_bits=4))
    assert "as one layer" in refusal("--encode compressed-tensors:bits=8 --only *up_proj*")


def test_vllm_finds_no_gptq_in_a_float_vision_tower():
    """It takes a layer to be quantised if any entry is a part of its name."""
    tower = "visual.blocks.0.mlp.down_proj"
    write(layers({"weight": X}, DOWN, tower))
    run("convert in out --encode gptq --skip visual*")
    (entries,) = settings()["modules_in_block_to_quantize"]
    assert [any(entry in name for entry in entries) for name in (DOWN, tower)] == [True, False]


def test_llama_cpp_needs_a_single_row_as_it_is():
    row, matrix = "blk.0.channel_mix_lerp_k.weight", "blk.0.channel_mix_key.weight"
    nl.save("in.gguf", {row: X[None, :1], matrix: X}, metadata={"general.architecture": "rwkv6"})
    run("convert in.gguf out.gguf --dtype f16")
    assert {name: x.dtype for name, x in nl.load("out.gguf").items()} == {row: "f4", matrix: "f2"}


@pytest.mark.parametrize("options", ["--dtype f32", "--dtype f32 --shard-size 100000"])
def test_llama_4s_experts_are_stacked_again(options):
    experts, kinds = f"{MLP}.experts", ("gate", "up", "down")
    names = [f"{experts}.{number}.{kind}_proj" for number in range(3) for kind in kinds]
    weights = [encode(X * (n + 1), "fp8:channel") for n in range(9)]
    tensors = {k: v for n, w in zip(names, weights) for k, v in layers(w.tensors, n).items()}
    write(tensors, compressed(type="float"), model_type="llama4_text")
    run(f"convert in out --decode {options}")
    result = nl.load(weights_in(Path("out")))
    exact = np.reshape([w.decode() for w in weights], (3, 96, 256)).swapaxes(1, 2)
    assert len(result) == 2
    assert np.array_equal(result[f"{experts}.gate_up_proj"], exact[..., :64])
    assert np.array_equal(result[f"{experts}.down_proj"], exact[..., 64:])
    write({k: v for k, v in tensors.items() if names[4] not in k}, model_type="llama4_text")
    assert f"{names[4]}.weight' is missing" in run("convert in other --decode", 2).stderr
