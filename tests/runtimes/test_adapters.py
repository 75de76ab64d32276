"""`merge_lora` beside PEFT's own merge."""

import numpy as np
import pytest
import torch

import ndlayout as nl
from tests.runtimes import architectures

peft = pytest.importorskip("peft")  # `architectures` has put it on the path
pytestmark = pytest.mark.filterwarnings("ignore")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EVERYWHERE = {"target_modules": "all-linear"}
ADAPTERS = {
    "plain": ("llama", EVERYWHERE),
    "rslora": ("llama", ATTENTION | {"use_rslora": True}),
    "dora": ("llama", EVERYWHERE | {"use_dora": True}),
    "patterns": (
        "llama",
        ATTENTION | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.self_attn.v_proj": 3}},
    ),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora-embeddings": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "saved-modules": ("llama", ATTENTION | {"modules_to_save": ["lm_head", "norm"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "dora-conv1d": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "trained-biases": ("bert", {"target_modules": ["query"], "bias": "lora_only"}),
    "all-biases": ("vit", EVERYWHERE | {"bias": "all"}),
    "lora-bias": ("bert", {"target_modules": ["query"], "lora_bias": True}),
    "convolution": ("vit", {"target_modules": ["projection"]}),
    "renamed": ("qwen2.5-vl", EVERYWHERE),
    "renamed-saved": ("vit", EVERYWHERE | {"modules_to_save": ["classifier", "layernorm_after"]}),
    "beside-tied": ("t5", {"target_modules": ["q", "v"]}),
}
TIED = {
    "llama-tied": ["embed_tokens", "lm_head"],
    "bert": ["word_embeddings", "decoder"],
    "whisper": ["embed_tokens", "proj_out"],
}


@architectures.seeded()
def train(base, folder, settings, strength=0.05):
    """Saves an adapter with random values, and gives PEFT's merged model."""
    config = peft.LoraConfig(r=4, lora_alpha=8, **settings)
    model = peft.get_peft_model(architectures.load(base).model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += strength * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.merge_and_unload()


def assert_same_model(folder, expected):
    loaded = architectures.load(folder)
    assert not (loaded.missing or loaded.unexpected)
    torch.testing.assert_close(loaded.model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_float_base(case, tmp_path):
    name, settings = ADAPTERS[case]
    base = architectures.save(name, tmp_path / "base", torch.float32)
    expected = train(base, tmp_path / "adapter", settings)
    nl.weights.convert(base, tmp_path / "merged", merge_lora=tmp_path / "adapter")
    assert_same_model(tmp_path / "merged", expected)


@pytest.mark.parametrize(("name", "module"), [(n, m) for n in TIED for m in TIED[n]])
def test_a_change_to_one_of_two_tied_weights_is_refused(name, module, tmp_path):
    base = architectures.save(name, tmp_path / "base")
    train(base, tmp_path / "adapter", {"target_modules": [module]})
    with pytest.raises(ValueError, match="tied"):
        nl.weights.convert(base, tmp_path / "merged", merge_lora=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("llama", "compressed-tensors"), ("llama", "awq"), ("gpt2", "gptq"), ("gpt2", "bnb:nf4")],
)
def test_a_quantised_base(name, scheme, tmp_path):
    base, decoded, adapter, merged = (tmp_path / n for n in ("base", "decoded", "lora", "merged"))
    architectures.save(name, base, torch.float32)
    nl.weights.convert(base, base, encode=scheme)
    nl.weights.convert(base, decoded, decode=True)
    expected = train(decoded, adapter, EVERYWHERE, strength=0.02)
    nl.weights.convert(base, merged, merge_lora=adapter, decode=True)
    assert_same_model(merged, expected)

    nl.weights.convert(base, merged, merge_lora=adapter)
    loaded = architectures.load(merged)
    assert not (loaded.missing or loaded.unexpected)
    ours, theirs, before = (
        architectures.logits(name, model)
        for model in (loaded.model, expected, architectures.load(decoded).model)
    )
    assert np.linalg.norm(ours - theirs) < np.linalg.norm(before - theirs)
