"""Whole models through `convert`. `make test-runtimes` loads such outputs in the real runtimes."""

import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import ndlayout as nl
from ndlayout._files.streaming import Streamer
from ndlayout.weights import convert, encode
from tests.support.checkpoints import DOWN, GATE, MLP, UP, contents, layers, settings, write
from tests.support.command import run
from tests.support.systems import needs_links
from tests.support.weights import weight

pytestmark = pytest.mark.usefixtures("in_own_folder")

X = weight((32, 256), outlier=0.2)
FLOATS = {
    "model.embed_tokens.weight": X,
    f"{UP}.weight": X,
    f"{GATE}.weight": 3 * X,
    f"{DOWN}.weight": X[::-1],
    f"{MLP}.relative_bias.weight": X,
    "model.norm.weight": X[0],
}
OUT = "out/model.safetensors"


def test_a_folder_goes_in_and_a_folder_comes_out():
    write(FLOATS, dtype="float32")
    side = {"tokenizer.json": b"{}", "1_Pooling/config.json": b"{}", ".gitattributes": b"*"}
    for name, data in (
        side | dict.fromkeys(["pytorch_model.bin", "onnx/m.onnx", ".git/x"], b"")
    ).items():
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_bytes(data)
    told = []
    report = convert(
        "in", "new/out", encode="awq", dtype="f16", progress=lambda *step: told.append(step)
    )
    written = contents("new/out")
    assert written.keys() == {*side, "config.json", "model.safetensors"}
    assert json.loads(written["config.json"])["dtype"] == "float16"
    assert report.tensors[f"{UP}.weight"][:2] == ("float32 C", "awq:group=128")
    assert "only the model says" in report.tensors[f"{MLP}.relative_bias.weight"].note
    assert "pytorch_model.bin" in str(report) and "60% of the values" in str(report)
    assert [step for step, done, total in told if done == total] == ["Encoding", "Converting"]
    assert settings("new/out/config.json")["modules_to_not_convert"] == [
        "lm_head",
        "model.embed_tokens",
        f"{MLP}.relative_bias",
    ]
    run("convert in same --encode awq --dtype f16")
    assert contents("same") == written


def test_shards_stay_shards_and_an_earlier_model_leaves_nothing():
    write(FLOATS)
    run("convert in out --encode gptq")
    Path("out/quantize_config.json").write_text("{}")
    run("convert in out --encode awq --shard-size 40KB")
    index = json.loads(Path(f"{OUT}.index.json").read_text())["weight_map"]
    assert contents("out").keys() == {
        *index.values(),
        "config.json",
        "model.safetensors.index.json",
    }
    assert index[f"{UP}.qweight"] == index[f"{UP}.scales"] and len({*index.values()}) > 1
    run("convert out out --decode")
    assert len(nl.load(f"{OUT}.index.json")) == len(FLOATS) and settings() is None
    run("convert out out --shard-size 1GB")
    assert contents("out").keys() == {"config.json", "model.safetensors"}


def test_a_missing_shard_or_index_stops_the_run():
    write(FLOATS)
    run("convert in in --shard-size 40KB")
    shard = min(Path("in").glob("model-*"))
    shard.unlink()
    assert shard.name in run("convert in out --encode awq", 2).stderr
    Path("in/model.safetensors.index.json").unlink()
    assert "add their model.safetensors.index.json" in run("convert in out", 2).stderr
    assert not Path("out").exists()


@needs_links
def test_a_cache_of_links_is_read_and_never_written():
    write(FLOATS, folder="blobs")
    Path("blobs/tokenizer.json").write_text("{}")
    before = contents("blobs")
    Path("in").mkdir()
    for name in before:
        os.symlink(f"../blobs/{name}", f"in/{name}")
    run("convert in out --encode fp8")
    run("convert in in --encode fp8")
    assert contents("blobs") == before and contents("in") == contents("out")
    assert not Path("out/tokenizer.json").is_symlink()


def test_a_failure_leaves_the_model_as_it_was():
    write(FLOATS | {"model.norm.weight": X[1] * 1e9})
    before = contents("in")
    assert "--lossy" in run("convert in in --encode awq --dtype f16", 2).stderr
    assert contents("in") == before


def test_gptq_is_by_default_what_loaders_take():
    write(FLOATS)
    for scheme, sym, format in ("gptq", True, "gptq"), ("gptq:sym=0", False, "gptq_v2"):
        run(f"convert in out --encode {scheme}")
        assert (settings()["sym"], settings()["checkpoint_format"]) == (sym, format)
    assert "refuse version 1" in run("convert in out --encode gptq:version=1,sym=0", 2).stderr


def test_repacking_is_lossless_or_refused_and_follows_the_input():
    write(layers(encode(X, "awq:group=32").tensors), {"quant_method": "awq", "group_size": 32})
    for scheme in "gptq", "compressed-tensors":
        assert "lossless" in run(f"convert in out --encode {scheme}").stdout
        run("compare in out --atol 0 --rtol 0")
    weights = settings()["config_groups"]["group_0"]["weights"]
    assert (weights["group_size"], weights["symmetric"]) == (32, False)
    assert "--lossy" in run("convert in out --encode gptq:sym=1", 2).stderr
    assert "quantised again" in run("convert in out --encode gptq:sym=1 --lossy").stdout

    write(layers(encode(X, "awq:sym=1").tensors), {"quant_method": "awq"})
    run("convert in out --encode gptq")
    assert (settings()["sym"], settings()["checkpoint_format"]) == (True, "gptq")


def test_shuffled_groups_are_declared_or_cannot_be_kept():
    parts = encode(X, "gptq:sym=1").tensors
    write(layers(parts | {"g_idx": parts["g_idx"][::-1]}), {"quant_method": "auto-round"})
    run("convert in out --encode gptq:version=2")
    assert settings()["desc_act"] is True
    for scheme in "awq", "compressed-tensors":
        assert "act-order" in run(f"convert in out --encode {scheme}", 2).stderr


@pytest.mark.parametrize(
    ("scheme", "key"), [("nvfp4", "weight_global_scale"), ("fp8", "weight_scale")]
)
def test_layers_that_vllm_fuses_share_their_one_scale(scheme, key):
    write(FLOATS)
    run(f"convert in out --encode {scheme}")
    up, gate, down = (nl.load(OUT)[f"{name}.weight"].tensors[key] for name in (UP, GATE, DOWN))
    assert up == gate == encode(3 * X, scheme).tensors[key] != down
    assert "choose both" in run(f"convert in out --encode {scheme} --only *up_proj*", 2).stderr


def test_a_mix_is_described_where_a_config_can():
    write(FLOATS)
    run("convert in in --encode compressed-tensors:bits=8 --only *down_proj*")
    run("convert in out --encode nvfp4 --skip *down_proj*")
    groups = {g["format"]: g["targets"] for g in settings()["config_groups"].values()}
    assert groups == {"pack-quantized": [DOWN], "nvfp4-pack-quantized": [UP, GATE]}
    assert "alike" in run("convert in in --encode awq --skip *down_proj*", 2).stderr
    run("convert out out --decode --only *down_proj*")
    assert DOWN in settings()["ignore"] and settings()["format"] == "nvfp4-pack-quantized"


def test_settings_stay_until_a_weight_changes():
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    write(layers(encode(X, "fp8").tensors | {"input_scale": np.float32(2)}), config)
    run("convert in out --encode fp8")
    assert settings() == config and f"{DOWN}.input_scale" in nl.load(OUT)
    assert "calibrated scales" in run("convert in in --encode fp8:block=channel", 2).stderr
    run("convert in out --encode fp8:block=channel")
    assert settings()["format"] == "float-quantized" and list(nl.load(OUT)) == [f"{DOWN}.weight"]


def test_a_group_that_is_left_out_fits_the_model():
    write({f"{UP}.weight": X[:, :192], f"{GATE}.weight": X[:, :192], f"{DOWN}.weight": X})
    assert "100% of the values" in run("convert in out --encode awq").stdout
    assert settings()["group_size"] == 64
    assert "whole groups of 128" in run("convert in out --encode awq:group=128").stdout


def test_what_no_loader_reads_is_only_for_tensors_alone():
    write(FLOATS)
    for scheme in "onnx:MatMulNBits", "mxfp4:tiled=1", "gguf:Q8_0":
        assert "no loader" in run(f"convert in out --encode {scheme}", 2).stderr
        run(f"convert in q.safetensors --encode {scheme} --extract")
        assert nl.load("q.safetensors")[f"{UP}.weight"].scheme.startswith(scheme)
    assert not Path("config.json").exists()


def test_a_model_that_cannot_be_asked():
    write(FLOATS, architectures=["UnheardOfForMaskedLM"])
    assert "`transformers` extra" in run("convert in out --encode bnb:nf4", 2).stderr
    run("convert in out --encode bnb:nf4 --only *.weight")
    assert isinstance(nl.load(OUT)["model.embed_tokens.weight"], nl.Array)


def test_anothers_config_stays():
    write(FLOATS)
    write({"a": X}, folder="out", model_type="bert")
    other = Path("out/config.json").read_text()
    assert "model.config.json" in run(f"convert in/model.safetensors {OUT} --encode awq").stdout
    assert settings("out/model.config.json")["quant_method"] == "awq"
    assert Path("out/config.json").read_text() == other


def test_a_whole_gguf_model_gets_what_llama_cpp_needs():
    tensors = {"token_embd.weight": X, "blk.0.ssm_a": X, "blk.0.ssm_conv1d.weight": X}
    tensors |= {f"blk.{n}.ffn_up.weight": np.tile(X[:, :96], (9, 1)) for n in range(2)}
    nl.save("m.gguf", tensors, metadata={"general.architecture": "mamba"})

    names = map("{}.gguf".format, range(3))  # on Windows, a reader's file cannot be replaced

    def types(options):
        run(f"convert m.gguf {(name := next(names))} {options}")
        reader = gguf.GGUFReader(name)
        label = reader.fields["general.file_type"].contents()
        return [t.tensor_type.name for t in reader.tensors], label

    assert types("--encode gguf:Q4_K") == (["Q6_K", "F32", "F32", "Q5_0", "Q5_0"], 8)
    assert types("--dtype f16") == (["F16", "F32", "F32", "F16", "F16"], 1)
    assert types("--encode gguf:Q4_K --only token*") == (["Q4_K", *["F32"] * 4], 0)


def adapter(size, **config):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((4, 256), "f4"), size * rng.standard_normal((32, 4), "f4")
    Path("lora").mkdir(exist_ok=True)
    factors = layers({"lora_A.weight": a, "lora_B.weight": b}, f"base_model.model.{UP}")
    nl.save("lora/adapter_model.safetensors", factors)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    return b @ a


def test_an_adapter_is_added_to_floats():
    write(FLOATS)
    for config, scale in (
        ({}, 2),
        ({"use_rslora": True}, 4),
        ({"alpha_pattern": {"up_proj": 2}}, 0.5),
    ):
        product = adapter(0.01, **config)
        run("convert in out --merge-lora lora")
        np.testing.assert_allclose(nl.load(OUT)[f"{UP}.weight"], X + scale * product, atol=1e-7)
    adapter(0.01, init_lora_weights="pissa")
    assert "merge it with PEFT" in run("convert in out --merge-lora lora", 2).stderr


def test_an_adapter_keeps_a_quantised_weights_scheme_unless_rounding_would_lose_it():
    write(FLOATS, folder="float")
    run("convert float in --encode compressed-tensors")
    adapter(0)
    run("convert in out --merge-lora lora")
    assert contents("out") == contents("in")
    product, base = adapter(0.002), nl.load("in/model.safetensors")[f"{UP}.weight"]
    assert "Rounding kept" in run("convert in out --merge-lora lora").stdout
    merged = nl.load(OUT)[f"{UP}.weight"]
    expected = encode(base.decode() + 2 * product, like=base).decode()
    assert merged.scheme == base.scheme and np.mean(merged.decode() != expected) < 0.001
    adapter(1e-5)
    assert "--decode" in run("convert in out --merge-lora lora", 2).stderr


def test_a_scratch_file_names_its_missing_folder():
    with pytest.raises(FileNotFoundError) as raised:
        Streamer(Path("absent")).scratch()
    assert raised.value.filename == "absent"


def test_a_missing_folder_is_not_blamed_on_the_output():
    with pytest.raises(FileNotFoundError, match="publisher"):
        convert("publisher/model", "out", encode="awq")


def test_inspect_ends_with_the_totals_for_each_scheme():
    write(FLOATS)
    convert("in", "out", encode="mxfp4")
    totals = [line.split() for line in run("inspect out").stdout.splitlines()[-2:]]
    assert ["mxfp4", "3", f"{3 * X.size:,}", f"{3 * X.size * 17 // 32:,}", "4.25"] in totals


@pytest.mark.parametrize("change", [{"decode": True}, {"encode": "fp8", "lossy": True}])
def test_one_of_two_fused_layers_cannot_change_alone(change):
    write(FLOATS)
    convert("in", "in", encode="compressed-tensors")
    with pytest.raises(ValueError, match="as one layer"):
        convert("in", "out", only=f"{UP}.*", **change)


def test_a_model_is_written_in_c_order():
    write(FLOATS, architectures=["OursForCausalLM"])
    with pytest.raises(ValueError, match="only C order"):
        convert("in", "out", layout="AB16b16a")
    convert("in/model.safetensors", "in/model.safetensors", layout="AB16b16a")
    convert("in", "out", encode="awq")
    stored = safetensors.numpy.load_file(OUT)
    np.testing.assert_array_equal(stored["model.embed_tokens.weight"], X)
