"""Checkpoints that other tools wrote decode to those tools' own values."""

import json

import numpy as np
import pytest
import torch
import transformers

import ndlayout as nl
import tests.support.runtimes  # noqa: F401  # the tools
from ndlayout._convert.folders import weights_in
from tests.runtimes import architectures, writers
from tests.support.command import run

pytestmark = pytest.mark.filterwarnings("ignore")

# This tool decodes NVFP4 to bfloat16.
ROUNDED = "compressed-nvfp4", "compressed-mixed-formats"


@pytest.mark.parametrize("name", writers.WRITERS)
def test_a_folder_decodes_to_the_float_model(name, tmp_path):
    folder, cast, decoded = (tmp_path / part for part in ("theirs", "cast", "decoded"))
    expected = writers.write(name, folder)
    nl.weights.convert(folder, cast, dtype="float32")
    for source in folder, cast:
        nl.weights.convert(source, decoded, decode=True)
        tensors = nl.load(weights_in(decoded))
        assert tensors.keys() == expected.keys()
        for key, values in expected.items():
            tolerance = 2**-8 if name in ROUNDED else 2**-20
            np.testing.assert_allclose(
                np.asarray(tensors[key], "f8"), values, tolerance, err_msg=key
            )
        assert not [path for path in decoded.glob("*.json") if "quant" in path.name]
        if (decoded / "config.json").exists():
            assert "quant" not in (decoded / "config.json").read_text()

    rows = json.loads(run(f"compare {folder} {decoded} --ignore-unpaired --json").stdout)
    listed = json.loads(run(f"inspect {folder} --json --no-values").stdout)["quantised"]
    assert listed and all(2 < weight["bits_per_value"] < 9.5 for weight in listed)
    assert {weight["name"] for weight in listed} <= rows["tensors"].keys()


def test_autogptqs_biases_of_zeros_go_where_the_model_has_none(tmp_path):
    folder, path = tmp_path / "theirs", tmp_path / "theirs/model.safetensors"
    writers.write("gptq", folder)
    tensors = {name: np.array(x) for name, x in nl.load(path).items()}
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = np.zeros_like(tensors[name][0])
    nl.save(path, tensors)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attention_bias": True}))
    nl.weights.convert(folder, tmp_path / "decoded", decode=True)
    _, missing, unexpected = architectures.load(tmp_path / "decoded")
    assert not missing and not unexpected


def llama4():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "intermediate_size_mlp": 64,
        "head_dim": 16,
    }
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Llama4TextConfig(vocab_size=64, num_local_experts=3, **sizes, **counts)
    config.architectures = ["Llama4ForCausalLM"]
    return transformers.Llama4ForCausalLM(config).eval()


@pytest.mark.parametrize(("preset", "error"), [("FP8", 0.04), ("NVFP4", 0.12)])
def test_modelopts_llama_4(preset, error, tmp_path):
    from modelopt.torch import export, quantization

    model, tokens = llama4(), torch.arange(64)[None]
    exact = {name: x.numpy().copy() for name, x in model.state_dict().items()}
    quantization.quantize(
        model, getattr(quantization, f"{preset}_DEFAULT_CFG"), lambda m: m(tokens)
    )
    export.export_hf_checkpoint(model, export_dir=tmp_path / "theirs")
    nl.weights.convert(tmp_path / "theirs", tmp_path / "decoded", decode=True)
    tensors = nl.load(weights_in(tmp_path / "decoded"))
    assert tensors.keys() == exact.keys()
    for name, x in exact.items():
        assert np.linalg.norm(np.asarray(tensors[name], "f4") - x) < error * np.linalg.norm(x), name


def test_llama_4_loads_or_is_refused(tmp_path):
    llama4().save_pretrained(folder := tmp_path / "float")
    for scheme in "compressed-tensors", "fp8", "bnb:nf4":
        with pytest.raises(ValueError, match="experts as layers of its own"):
            nl.weights.convert(folder, tmp_path / "out", encode=scheme)
    nl.weights.convert(folder, tmp_path / "out", encode="gptq")
    assert not any(architectures.load(tmp_path / "out")[1:])


def test_llama_4s_separate_experts_decode_to_its_float_model(tmp_path):
    """transformers' own replacement for the stacks says which part is which."""
    from transformers.quantizers.base import SequentialLlama4TextExperts

    model, x = llama4(), torch.randn(12, 64)
    separate = SequentialLlama4TextExperts(model.config)
    model.model.layers[0].feed_forward.experts = separate
    model.config.save_pretrained(tmp_path / "in")
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if ".experts." in name]:
        codes, scale = nl.weights.encode(tensors[name], "fp8:channel").tensors.values()
        tensors |= {name: codes, f"{name}_scale": scale}
    nl.save(tmp_path / "in/model.safetensors", tensors)
    nl.weights.convert(tmp_path / "in", tmp_path / "out", decode=True)
    loaded, missing, unexpected = architectures.load(tmp_path / "out")
    assert not missing and not unexpected
    ours, theirs = loaded.model.layers[0].feed_forward.experts(x), separate(x).reshape(12, 64)
    assert (ours - theirs).norm() < 0.08 * theirs.norm()
