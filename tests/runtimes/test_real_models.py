"""Models from the hub, quantised as whole folders and run as their users run them."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download

import ndlayout as nl
from tests.runtimes import architectures
from tests.support.process import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = (
    "The library opened at nine in the morning. By noon every table was taken, and the students "
    "who came later sat on the stairs with their books on their knees. Outside it had begun to "
    "rain, so nobody wanted to leave, and the librarian, who had seen many such days, went round "
    "quietly and turned on the lamps."
)
FUSED_BY_VLLM = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}


@pytest.fixture
def output(tmp_path):
    yield tmp_path / "output"
    shutil.rmtree(tmp_path)  # pytest would keep gigabytes


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def load(auto_class, folder):
    model, report = getattr(transformers, auto_class).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def tokens_of(folder, text=TEXT):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return torch.tensor([tokenizer.encode(text)])


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def perplexity(model, tokens):
    return model(tokens, labels=tokens).loss.exp().item()


def decoded(folder):
    nl.weights.convert(folder, path := folder.with_name("decoded"), decode=True)
    return architectures.load(path).model


def test_smollm2_as_nf4(model, output):
    nl.weights.convert(model, output, encode="bnb:nf4")
    tokens = tokens_of(model)
    theirs = perplexity(load("AutoModelForCausalLM", output), tokens)
    assert theirs == pytest.approx(perplexity(decoded(output), tokens), rel=0.03)
    assert theirs < 1.5 * perplexity(architectures.load(model).model, tokens)


def test_t5_translates_as_nf4(output):
    nl.weights.convert(download("google-t5/t5-small"), output, encode="bnb:nf4")
    prompt = tokens_of(output, "translate English to German: The house is wonderful.")
    (tokens,) = load("AutoModelForSeq2SeqLM", output).generate(prompt, max_new_tokens=8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "Das Haus ist wunderbar."


def test_distilbert_fills_a_gap_as_nf4_asked_from_a_child_process(output):
    """The command has not imported transformers, so its probe is a process of its own."""
    source = download("distilbert/distilbert-base-uncased")
    command = [sys.executable, "-m", "ndlayout", "convert", source, output, "--encode", "bnb:nf4"]
    subprocess.run(command, check=True)
    nl.weights.convert(source, here := output.with_name("here"), encode="bnb:nf4")
    for name in "config.json", "model.safetensors":
        assert (output / name).read_bytes() == (here / name).read_bytes()
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    inputs = tokenizer("[MASK] is the capital of France.", return_tensors="pt")
    logits = load("AutoModelForMaskedLM", output)(**inputs).logits
    assert "paris" in tokenizer.convert_ids_to_tokens(logits[0, 1].topk(3).indices.tolist())


@torch.no_grad()
def test_whisper_as_nf4(output):
    nl.weights.convert(source := download("openai/whisper-tiny"), output, encode="bnb:nf4")
    tone = np.sin(np.arange(16000) / 5).astype("f4")
    features = transformers.AutoFeatureExtractor.from_pretrained(output)
    inputs = features(tone, sampling_rate=16000, return_tensors="pt")
    theirs, ours, exact = (
        model(**inputs, decoder_input_ids=tokens_of(output)[:, :16]).logits.softmax(-1)
        for model in (
            load("AutoModelForSpeechSeq2Seq", output),
            decoded(output),
            architectures.load(source).model,
        )
    )
    assert (theirs - ours).norm() < 0.05 * ours.norm()
    assert (theirs - exact).norm() < 0.6 * exact.norm()


def test_gptqmodel_runs_our_gptq(model, output):
    nl.weights.convert(model, output, encode="gptq")
    loaded, tokens = architectures.load(output), tokens_of(model)
    assert not (loaded.missing or loaded.unexpected)
    assert type(loaded.model.model.layers[0].mlp.up_proj).__module__.startswith("gptqmodel")
    expected = perplexity(decoded(output), tokens)
    assert perplexity(loaded.model, tokens) == pytest.approx(expected, rel=0.03)


def test_nvfp4_has_our_perplexity_under_vllms_rule(model, output):
    """vLLM joins sibling layers, and divides all of them by the largest of their global scales."""
    nl.weights.convert(model, output, encode="nvfp4")
    stored, fused = safetensors.torch.load_file(output / "model.safetensors"), decoded(output)
    expected = perplexity(fused, tokens := tokens_of(model))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for block in range(fused.config.num_hidden_layers):
        for parent, members in FUSED_BY_VLLM.items():
            layers = [f"model.layers.{block}.{parent}.{member}" for member in members]
            divisor = max(stored[f"{layer}.weight_global_scale"].item() for layer in layers)
            for layer in layers:
                packed, scales = stored[f"{layer}.weight_packed"], stored[f"{layer}.weight_scale"]
                codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
                weight = values[codes] * scales.float().repeat_interleave(16, 1) / divisor
                fused.get_submodule(layer).weight.data = weight
    assert perplexity(fused, tokens) == pytest.approx(expected, rel=1e-3)
    assert expected < 1.5 * perplexity(architectures.load(model).model, tokens)


def test_the_example(output, capfd):
    runpy.run_path(ROOT / "examples" / "quantise_model.py")["main"](output)
    printed = capfd.readouterr().out
    assert "Passed: all 272 tensors" in printed
    assert "Quantised: The capital of France is Paris" in printed
