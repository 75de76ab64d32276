"""A config or a marker picks the convention, and nothing that is left over passes.

`make test-runtimes` holds each convention to the checkpoints that its own tool writes.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ndlayout as nl
from ndlayout.weights import encode
from tests.support.checkpoints import DOWN, MLP, UP, layers, settings, write
from tests.support.command import run
from tests.support.weights import weight

pytestmark = pytest.mark.usefixtures("in_own_folder")

X = weight((32, 256), outlier=0.2)
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 128]}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


def decoded(options=""):
    run(f"convert in out --decode {options}")
    return {name: np.asarray(x) for name, x in nl.load("out/model.safetensors").items()}


def refusal(options="--decode"):
    error = run(f"convert in out {options}", 2).stderr
    assert not Path("out").exists()
    return error


@pytest.mark.parametrize(
    ("scheme", "part", "config"),
    [
        ("nvfp4", "weight_global_scale", None),
        ("compressed-tensors:sym=0", "weight_zero_point", compressed(symmetric=False)),
        ("compressed-tensors", "weight_g_idx", compressed(num_bits=4, actorder="group")),
        ("gptq", "g_idx", {"quant_method": "gptq", "bits": 4.0, "desc_act": True}),
        ("awq", "qzeros", None),
        ("fp8", "weight_scale", compressed(type="float")),
        ("mlx", "biases", {"bits": 4, "group_size": 64, "mode": "affine"}),
    ],
)
def test_a_part_that_would_change_the_values_is_missed(scheme, part, config):
    write(layers({k: v for k, v in encode(X, scheme).tensors.items() if k != part}), config)
    assert f"'{DOWN}.weight': it needs the sibling {part!r}" in refusal()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "hqq"}, "method 'hqq', which ndlayout does not know"),
        ({"quant_method": "gptq", "format": "marlin"}, "format 'marlin'"),
        (
            {"quant_method": "gptq", "format": "gptq", "checkpoint_format": "gptq_v2"},
            "--convention",
        ),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "auto-round", "packing_format": "fake"}, "packing_format 'fake'"),
        (compressed() | {"transform_config": {"a": 1}}, "rotates"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ({"quant_method": "bitsandbytes"}, "no convention that ndlayout knows claims it"),
    ],
)
def test_what_is_not_known_stops_every_change_but_not_a_copy(config, words):
    write(layers(encode(X, "gptq").tensors), config)
    assert words in refusal() and words in refusal("--dtype f16")
    assert "--stored" in refusal("--to ba") and "--stored" in run("compare in in", 2).stdout
    assert words in run("inspect in").stdout
    run("convert in out")
    run("compare in out --stored")
    assert settings() == config


@pytest.mark.parametrize(
    ("extra", "config"),
    [
        ({f"{DOWN}.smooth_factor": X[0]}, FP8),
        ({f"{UP}.weight": X.astype(ml_dtypes.float8_e4m3fn)}, FP8),
        ({f"{UP}.weight": X.astype("i1")}, FP8),
        ({f"{UP}.weight": X, f"{UP}.weight_scale": X[0]}, None),
        ({f"{UP}.weight": X.view("u4"), f"{UP}.scales": X[:, :4]}, None),
    ],
)
def test_a_scale_or_code_that_nothing_claims(extra, config):
    write(layers(encode(X, "fp8:block=16x128").tensors) | extra, config)
    assert any(f"tensor {name!r}" in refusal() for name in extra)


def test_narrow_tensors_that_are_just_that():
    tensors = {"a.weight": X.astype("i1"), "mask": X > 0, "logit_scale": X[0], "b.scale": X[1]}
    write(tensors, config=None)
    run("convert in out --dtype f64")
    assert nl.load("out/model.safetensors")["a.weight"].dtype == "i1"


@pytest.mark.parametrize(
    ("config", "file", "version"),
    [
        ({"quant_method": "gptq"}, None, 1),
        ({"quant_method": "gptq", "format": "gptq_v2"}, None, 2),
        ({"bits": 4, "checkpoint_format": "gptq_v2"}, "quantize_config.json", 2),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, None, 2),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, None, 1),
    ],
)
def test_the_config_says_which_zero_points(config, file, version):
    w = encode(X, f"gptq:version={version}")
    write(layers(w.tensors), None if file else config)
    if file:
        Path("in", file).write_text(json.dumps(config))
    assert np.array_equal(decoded()[f"{DOWN}.weight"], w.decode())
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


@pytest.mark.parametrize(
    ("scheme", "convention"),
    [
        ("gptq", "gptq"),
        ("gptq:version=2", "gptq_v2"),
        ("nvfp4:factor=1", "modelopt"),
        ("nvfp4:factor=1,tiled=1,high_first=1", "comfyui"),
    ],
)
def test_what_names_cannot_settle_takes_an_option(scheme, convention):
    w = encode(X, scheme)
    write(layers({k.removesuffix("_packed"): part for k, part in w.tensors.items()}), config=None)
    assert f"--convention {convention}" in refusal()
    assert np.array_equal(decoded(f"--convention {convention}")[f"{DOWN}.weight"], w.decode())
    run(f"compare in out --convention {convention} --atol 0 --rtol 0")
    assert nl.load("in/model.safetensors", weights=convention)[f"{DOWN}.weight"].shape == X.shape


def test_blocks_that_shapes_leave_open():
    write(layers(encode(weight((192, 256)), "fp8:block=128x128").tensors), config=None)
    assert "could be of 96 or 128" in refusal()


def test_stacked_experts_keep_their_scales():
    w, name = encode(X.reshape(2, 16, 256), "fp8:block=16x128"), f"{MLP}.experts.down_proj"
    write({name: w.tensors["weight"], f"{name}_scale_inv": w.tensors["weight_scale"]}, FP8)
    assert list(values := decoded()) == [name] and np.array_equal(values[name], w.decode())


def test_what_the_float_model_holds_transposed():
    w = encode(X.reshape(2, 16, 256), "mxfp4")
    blocks, scales = w.tensors["weight_packed"].reshape(2, 16, 8, 16), w.tensors["weight_scale"]
    write({"e.up_blocks": blocks, "e.up_scales": scales}, {"quant_method": "mxfp4"})
    assert np.array_equal(decoded()["e.up"], w.decode().mT)
    run("compare in out --atol 0 --rtol 0")

    write({"h.0.c_fc.weight": X}, folder="float", model_type="gpt2")
    run("convert float in --encode bnb:nf4")
    stored = nl.load("in/model.safetensors")["h.0.c_fc.weight"]
    assert np.array_equal(stored.decode(), encode(X.T, "bnb:nf4").decode())
    assert np.array_equal(decoded()["h.0.c_fc.weight"], stored.decode().T)


def test_a_transposed_weight_that_was_stored():
    path = Path(__file__).parents[1] / "data" / "transposed-v4.safetensors"
    run(["convert", str(path), "f.safetensors", "--decode"])
    assert np.array_equal(nl.load("f.safetensors")["c_fc.weight"], np.tile([[127], [-5]], (2, 3)))


def test_scales_of_activations_are_folded_in_or_dropped():
    w, factors = encode(X, "awq"), np.linspace(1, 2, 256, dtype="f4")
    write(layers(w.tensors) | {f"{MLP}.act.scales": factors}, {"quant_method": "awq"})
    assert "--lossy" in refusal("--encode gptq")
    assert list(values := decoded()) == [f"{DOWN}.weight"]
    assert np.array_equal(values[f"{DOWN}.weight"], w.decode() / factors)

    w, one = encode(X, "int8"), np.float32(1)
    parts = w.tensors | {"pre_quant_scale": factors, "input_scale": one}
    write(layers(parts) | {"attn.k_scale": one}, {"quant_method": "modelopt"})
    Path("in/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W8A16"}}')
    assert list(values := decoded()) == [f"{DOWN}.weight"]
    assert np.array_equal(values[f"{DOWN}.weight"], w.decode() * factors)
    assert not Path("out/hf_quant_config.json").exists()


def test_bytes_that_are_declared_as_another_dtype():
    w = encode(X, "bnb:nf4")
    parts = {f"weight.{key}": part for key, part in w.tensors.items() if key != "weight"}
    write(layers(parts | {"weight": w.tensors["weight"].reshape(-1, 2).view(ml_dtypes.bfloat16)}))
    assert np.array_equal(decoded()[f"{DOWN}.weight"], w.decode())

    codes = X.astype(ml_dtypes.float8_e4m3fn)
    write(layers({"weight": codes, "weight_scale": np.full((32, 8), 129, "u1")}))
    assert np.array_equal(decoded()[f"{DOWN}.weight"], codes.astype("f4") * 4)


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "awq", "mlx"])
@pytest.mark.parametrize(
    "options", ["--dtype bf16", "--to ba", "--shard-size 99", "--skip *scale*"]
)
def test_other_options_treat_a_weights_tensors_as_one(scheme, options):
    w, config = encode(X, scheme), {"bits": 4, "group_size": 64, "mode": "affine"}
    write(layers(w.tensors) | {"a": X, "b": X}, config if scheme == "mlx" else None)
    run(f"convert in out {options}")
    kept = nl.load(min(Path("out").glob("model.safetensors*")), weights=True)[f"{DOWN}.weight"]
    for key, part in w.tensors.items():
        assert (kept.tensors[key].dtype, kept.tensors[key].tobytes()) == (
            part.dtype,
            part.tobytes(),
        )


def test_choosing_a_part_chooses_its_weight_unless_tensors_are_taken_as_stored():
    w = encode(X, "awq")
    write(layers(w.tensors, UP, DOWN))
    run(f"convert in one.safetensors --extract --only {UP}.qzeros")
    assert list(nl.load("one.safetensors")) == [f"{UP}.weight"]
    run(f"convert in zeros.npy --stored --only {UP}.qzeros")
    assert np.array_equal(nl.load("zeros.npy"), w.tensors["qzeros"])


def test_inspect_shows_each_weights_scheme_bytes_and_bits():
    write(layers(encode(X, "awq").tensors))
    for path in "in", "in/model.safetensors":
        (row,) = (line for line in run(f"inspect {path}").stdout.splitlines() if "awq" in line)
        assert row.split() == [f"{DOWN}.weight", "(32,", "256)", "awq:group=128", "4,256", "4.16"]
