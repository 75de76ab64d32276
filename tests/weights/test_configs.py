"""What config.json decides when a checkpoint is read, and what becomes of it in a conversion."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout._files.streaming import Streamer
from ndlayout.weights import encode
from tests.support.command import run
from tests.support.weights import weight

X, IN, OUT = weight((16, 256), outlier=0.2), "in/model.safetensors", "out/model.safetensors"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("out").mkdir()


def checkpoint(parts, quantization=None, model="llama", modules=("up", "down")):
    nl.save(IN, {f"{module}.{key}": own for module in modules for key, own in parts.items()})
    config = {"model_type": model} | ({"quantization_config": quantization} if quantization else {})
    Path("in/config.json").write_text(json.dumps(config))


def compressed(weights=None, **more):
    group = {"weights": weights or {}, "input_activations": {"num_bits": 8}}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}, **more}


def written(path="out/config.json"):
    return json.loads(Path(path).read_text()).get("quantization_config")


@pytest.mark.parametrize(
    ("scheme", "part", "config"),
    [
        ("nvfp4", "weight_global_scale", None),
        ("compressed-tensors:sym=0", "weight_zero_point", compressed({"symmetric": False})),
        ("compressed-tensors", "weight_g_idx", compressed({"actorder": "group"})),
        ("gptq", "g_idx", {"quant_method": "gptq", "bits": 4.0, "desc_act": True}),
        ("fp8", "weight_scale", compressed()),
    ],
)
def test_a_part_that_would_change_the_values_is_missed(scheme, part, config):
    checkpoint({key: own for key, own in encode(X, scheme).tensors.items() if key != part}, config)
    error = run(f"convert {IN} {OUT} --decode", 2).stderr
    assert "'up.weight'" in error and repr(part) in error and not Path(OUT).exists()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"weight": X.astype("i1"), "weight_scale": X[:, :1]}, "int8 weights of 'compressed"),
        ({"weight": X.view("u1"), "weight.quant_state.bitsandbytes__fp4": X[0]}, "FP4 is not"),
    ],
)
def test_what_is_not_supported_is_named_and_still_compared(parts, message):
    checkpoint(parts, compressed())
    assert message in run(f"convert {IN} {OUT} --decode", 2).stderr
    assert "--stored" in run(f"compare {IN} {IN}", 2).stderr
    run(f"compare {IN} {IN} --stored")


def test_bytes_that_are_declared_as_another_dtype():
    w = encode(X, "bnb:nf4")
    parts = {f"weight.{key}": own for key, own in w.tensors.items() if key != "weight"}
    checkpoint(parts | {"weight": w.tensors["weight"].reshape(-1, 2).view(ml_dtypes.bfloat16)})
    assert np.array_equal(nl.load(IN, weights=True)["up.weight"].decode(), w.decode())
    assert "has a scale" in run(f"convert {IN} {OUT} --dtype f16 --lossy").stderr

    codes = X.astype(ml_dtypes.float8_e4m3fn)
    checkpoint({"weight": codes, "weight_scale": np.full((16, 8), 129, "u1")})
    assert np.array_equal(nl.load(IN, weights=True)["up.weight"].decode(), codes.astype("f4") * 4)


def test_settings_beyond_the_weights_are_kept_or_named():
    config = compressed(ignore=["head"], kv_cache_scheme={"num_bits": 8})
    checkpoint(encode(X, "fp8").tensors, config)
    assert not run(f"convert {IN} {OUT} --encode fp8").stderr and written() == config
    assert not run(f"convert {IN} {OUT} --decode --only up.weight").stderr
    assert written() == config | {"ignore": ["head", "up"]}
    assert "IN's input_activations." in run(f"convert {IN} {OUT} --encode mxfp4").stderr
    assert written()["kv_cache_scheme"] and written()["format"] == "mxfp4-pack-quantized"
    assert "input_activations, kv_cache_scheme" in run(f"convert {IN} {OUT} --decode").stderr
    assert written() is None


def test_a_shuffled_order_of_columns_is_declared():
    parts = encode(X, "gptq").tensors
    for order, shuffled in (parts["g_idx"], False), (parts["g_idx"][::-1], True):
        checkpoint(parts | {"g_idx": order})
        run(f"convert {IN} {OUT} --encode gptq:version=2")
        assert written()["desc_act"] is shuffled


def test_no_config_is_left_wrong_or_lost():
    checkpoint(encode(X, "fp8").tensors, compressed())
    earlier = Path(IN).read_bytes()
    assert "another folder" in run(f"convert {IN} {IN} --encode awq --only up.weight", 2).stderr
    assert Path(IN).read_bytes() == earlier
    Path("out/config.json").write_text(other := '{"model_type": "bert"}')
    assert "model.config.json" in run(f"convert {IN} {OUT} --encode awq").stdout
    assert written("out/model.config.json")["quant_method"] == "awq"
    assert Path("out/config.json").read_text() == other


@pytest.mark.parametrize(
    ("model", "module", "options", "warning"),
    [
        ("gpt2", "c_fc", "fp8", "(in, out)"),
        ("llama", "embed_tokens", "fp8 --only *.weight", "'embed_tokens.weight' as floats"),
        ("mixtral", "moe.experts.0.w1", "bnb:nf4", "merges experts"),
    ],
)
def test_what_loaders_will_not_follow_is_warned_of(model, module, options, warning):
    checkpoint({"weight": X}, None, model, ("up", module))
    assert warning in run(f"convert {IN} {OUT} --encode {options}").stderr


def test_other_surprises_are_warned_of():
    nl.save(IN, {"a.weight": X, "b.weight": np.ones((128, 96), "f4")})
    warnings = run(f"convert {IN} m.gguf --encode gguf:Q4_K").stderr
    assert "75% of the weights stay" in warnings
    assert "no such folder" in run(f"convert {IN} new/m.gguf --encode gguf:Q4_K", 2).stderr


@pytest.mark.parametrize("place", ["text_config", "quantize_config.json"])
def test_settings_are_found_wherever_loading_finds_them(place):
    checkpoint(encode(X, "gptq:version=2").tensors)
    old = {"bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2", "damp_percent": 0.1}
    if place == "text_config":
        nested = {"hidden_size": 8, "quantization_config": old | {"quant_method": "gptq"}}
        Path("in/config.json").write_text(json.dumps({place: nested}))
    else:
        Path("in", place).write_text(json.dumps(old))
    run(f"convert {IN} {OUT} --encode gptq:version=2")
    assert written() == old | {"quant_method": "gptq"}
    run(f"convert {IN} {OUT} --decode")
    assert "quantization_config" not in Path("out/config.json").read_text()


def test_only_unfit_rows_call_for_a_smaller_group():
    nl.save(IN, {"a.weight": X, "b.weight": np.ones((99, 256), "f4")})
    assert "smaller group" not in run(f"convert {IN} {OUT} --encode awq").stderr
    nl.save(IN, {"a.weight": X, "b.weight": np.ones((96, 192), "f4")})
    assert "smaller group" in run(f"convert {IN} {OUT} --encode awq").stderr


def test_a_scratch_file_names_its_missing_folder():
    with pytest.raises(FileNotFoundError) as raised:
        Streamer(Path("absent")).scratch()
    assert raised.value.filename == "absent"
