"""Tiny random models, packed, against transformers' own dense load of the same files."""

import copy
import json
import pickle
import re
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import ndlayout as nl
from tests.runtimes import architectures, writers
from tests.runtimes.architectures import DECODER, QWEN_EXPERTS, VOCABULARY, seeded
from tests.runtimes.writers.folders import editing

pytestmark = pytest.mark.filterwarnings("ignore", "error:from_pretrained")

TOKENS = torch.arange(3, 27)[None]
NOT_FOR_TRANSFORMERS = {"gpt-oss-original": "no config", "mlx-experts": "switch_mlp"}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# By llama.cpp's name: transformers' name, and the config.
GGUFS = {
    "llama": ("llama", DECODER),
    "qwen2": ("qwen2", DECODER | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", DECODER | {"head_dim": 128}),
    "gemma2": ("gemma2", DECODER | {"head_dim": 256}),
    "gemma3": ("gemma3_text", DECODER | {"head_dim": 256}),
    "phi3": ("phi3", DECODER),
    "gpt2": ("gpt2", architectures.ARCHITECTURES["gpt2"].config | {"n_positions": 1024}),
    "bloom": ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 128, "n_layer": 2, "n_head": 4}),
    "qwen3moe": ("qwen3_moe", QWEN_EXPERTS | {"moe_intermediate_size": 768}),
    "qwen35": ("qwen3_5_text", DECODER | LINEAR_ATTENTION),
}
OTHER_GGUFS = {
    "starcoder2": ("starcoder2", DECODER),
    "stablelm": ("stablelm", DECODER),
    "mamba": ("mamba", architectures.ARCHITECTURES["mamba"].config),
    "falcon": ("falcon", architectures.TEXT),
    "qwen2moe": ("qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "granite": ("granite", DECODER),
}
OWN_KEYS = {
    "gemma3": {"attention.sliding_window": 16},
    "qwen2moe": {
        "expert_count": 4,
        "expert_used_count": 2,
        "expert_feed_forward_length": 128,
        "expert_shared_feed_forward_length": 64,
    },
    "qwen3moe": {"expert_count": 4, "expert_used_count": 2},
    "qwen35": {
        "attention.recurrent_layers": [True, False],
        "rope.dimension_sections": [3, 3, 2, 0],
        "full_attention_interval": 2,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 32,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 4,
        "ssm.inner_size": 128,
    },
}


@seeded()
def write_gguf(path, architecture, metadata=(), more=(), **settings):
    """Names and shapes are llama.cpp's. The values are random, so need none of its changes."""
    kind, config = (GGUFS | OTHER_GGUFS)[architecture]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(config) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    head = getattr(config, "head_dim", 0)
    sizes = {
        "block_count": config.num_hidden_layers,
        "vocab_size": VOCABULARY,
        "context_length": 1024,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 512),
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if head and hasattr(config, "rope_parameters"):
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        sizes["attention.key_length"] = head
        sizes["rope.dimension_count"] = int(head * rope.get("partial_rotary_factor", 1))
        sizes["rope.freq_base"] = 1e4
    sizes |= OWN_KEYS.get(architecture, {}) | dict(metadata)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        x = (parameter.detach() + 0.02 * torch.randn_like(parameter)).numpy()
        name = name.replace("dt_bias", "dt_proj.bias")
        if name.endswith("experts.gate_up_proj"):
            parts = zip(("gate", "up"), np.split(x, 2, axis=1))
            tensors |= {f"blk.{name.split('.')[2]}.ffn_{n}_exps.weight": x for n, x in parts}
            continue
        name += ".weight" * name.endswith("experts.down_proj")
        spellings = name, name.partition(".")[2]
        name = next(filter(None, (names.get_name(n, (".weight", ".bias")) for n in spellings)))
        x = x.T if architecture == "gpt2" and name.startswith("blk") else x
        tensors[name] = -np.exp(x) if name.endswith("ssm_a") else x.squeeze()
    for name, x in tensors.items():
        if x.ndim > 1 and x.shape[-1] % 32 == 0 and "gate_inp" not in name:
            tensors[name] = nl.weights.encode(x, "gguf:Q4_0" if "ffn_up" in name else "gguf:Q8_0")
    metadata = {f"{architecture}.{key}": value for key, value in sizes.items()} | {
        "general.architecture": architecture,
        "tokenizer.ggml.tokens": [f"w{n}" for n in range(VOCABULARY)],
        "tokenizer.ggml.padding_token_id": 0,
    }
    tensors = {name: x for name, x in (tensors | dict(more)).items() if x is not None}
    nl.save(path, tensors, metadata=metadata)
    return path


def dense_of(path, **options):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(path.parent, gguf_file=path.name, **options)


def assert_near(ours, dense):
    """Each product is within 2^-12, and a path through these models has up to 16."""
    ours, dense = torch.as_tensor(ours), torch.as_tensor(dense)
    assert (ours - dense).norm() <= 2**-12 * 16 * dense.norm()


def packed_bytes(model):
    weights = {id(m.encoded): m.encoded for m in model.modules() if hasattr(m, "encoded")}
    assert not any(t.flags.writeable for w in weights.values() for t in w.tensors.values())
    return sum(weight.nbytes for weight in weights.values())


def stored_bytes(path):
    tensors = nl.load(path, mmap=True, weights=True).values()
    return sum(w.nbytes for w in tensors if isinstance(w, nl.weights.Encoded))


def input_gradient(model):
    x = model.get_input_embeddings()(TOKENS).detach().requires_grad_()
    return torch.autograd.grad(model(inputs_embeds=x, labels=TOKENS).loss, x)[0]


@pytest.mark.parametrize("architecture", GGUFS)
def test_a_gguf_stays_packed_and_mapped(architecture, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", architecture)
    model, dense = nl.torch.from_pretrained(path), dense_of(path)
    assert isinstance(model, type(dense)) and packed_bytes(model) == stored_bytes(path)
    for each in model, pickle.loads(pickle.dumps(model)):
        assert_near(each(TOKENS).logits, dense(TOKENS).logits)
    assert_near(input_gradient(model), input_gradient(dense))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "stablelm"])
def test_opening_a_gguf_spares_transformers_its_slow_steps(architecture, tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf", architecture)
    tensors = nl.load(path, weights=True)
    del tensors.metadata[f"{architecture}.vocab_size"]  # which the tokens then say
    nl.save(path, tensors)
    expected = transformers.AutoConfig.from_pretrained(tmp_path, gguf_file=path.name)
    for name in "GGUFReader", "get_tensor_name_map":
        monkeypatch.setattr(gguf, name, Mock(wraps=getattr(gguf, name)))
    config = nl.torch.from_pretrained(path).config
    assert gguf.get_tensor_name_map.call_count < 10
    assert path.name not in str(gguf.GGUFReader.call_args_list)
    for key in "vocab_size", "pad_token_id", "tie_word_embeddings", "hidden_size":
        assert getattr(config, key) == getattr(expected, key)


def test_llama_3s_rope_factors(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    plain = dense_of(path := write_gguf(tmp_path / "m.gguf", "llama"))
    config = transformers.LlamaConfig(**DECODER, rope_parameters=rope, rms_norm_eps=1e-5)
    dense = dense_of(path, config=config)
    factors = plain.model.rotary_emb.inv_freq / dense.model.rotary_emb.inv_freq
    path = write_gguf(tmp_path / "3.gguf", "llama", more={"rope_freqs.weight": factors})
    for options in {}, {"config": config}:
        model = nl.torch.from_pretrained(path, **options)
        torch.testing.assert_close(model.model.rotary_emb.inv_freq, dense.model.rotary_emb.inv_freq)
        assert_near(model(TOKENS).logits, dense(TOKENS).logits)


def test_options(tmp_path):
    path = write_gguf(
        tmp_path / "m.gguf",
        "qwen3",
        {"attention.key_length": 128, "rope.dimension_count": 128},
        head_dim=32,
    )
    with pytest.raises(ValueError, match=r"attn_.*but the config gives it.*config="):
        nl.torch.from_pretrained(path)
    options = {"head_dim": 32, "dtype": "bfloat16", "attn_implementation": "eager"}
    model = nl.torch.from_pretrained(
        tmp_path, gguf_file=path.name, activations="int8", device_map="cpu", **options
    )
    assert model(TOKENS).logits.dtype == model.dtype == model.lm_head.weight.dtype == torch.bfloat16
    assert (model.config._attn_implementation, model.lm_head.activations) == ("eager", "int8")
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    with pytest.raises(ValueError, match="'balanced'; pass one device"):
        nl.torch.from_pretrained(path, device_map="balanced")
    with pytest.raises(TypeError, match="load_in_4bit is no option"):
        nl.torch.from_pretrained(path, load_in_4bit=True)
    with pytest.raises(ValueError, match="gguf_file="):
        nl.torch.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("'llama'.*no parameter for the tensors blk.0.odd", {"more": {"blk.0.odd": np.ones(2)}}),
        ("no tensor fills.*model.norm.weight", {"more": {"output_norm.weight": None}}),
    ],
)
def test_a_gguf_that_does_not_fit_its_model_is_refused(words, options, tmp_path):
    with pytest.raises(ValueError, match=words):
        nl.torch.from_pretrained(write_gguf(tmp_path / "m.gguf", "llama", **options))


def frequencies(model):
    return model.model.rotary_emb.inv_freq.tolist()


def rope(base, width, scale=1):
    return pytest.approx(base ** -(np.arange(0, width, 2) / width) / scale, rel=1e-5)


def attention(model):
    return model.model.layers[0].self_attn


@pytest.mark.parametrize(
    ("architecture", "metadata", "read", "expected"),
    [
        ("starcoder2", {"rope.freq_base": 1e6}, frequencies, rope(1e6, 64)),
        (
            "stablelm",
            {"rope.freq_base": 1e6, "rope.dimension_count": 32},
            frequencies,
            rope(1e6, 32),
        ),
        ("phi3", {"rope.dimension_count": 48}, frequencies, rope(1e4, 48)),
        ("llama", {"rope.scale_linear": 4.0}, frequencies, rope(1e4, 64, 4)),
        ("llama", {"rope.scaling.factor": 4.0}, frequencies, rope(1e4, 64, 4)),
        (
            "llama",
            {"rope.scaling.factor": 4.0, "rope.scaling.type": "none"},
            frequencies,
            rope(1e4, 64),
        ),
        ("phi3", {"attention.sliding_window": 8}, lambda m: m.config.sliding_window, 8),
        ("phi3", {"attention.sliding_window": 0}, lambda m: m.config.sliding_window, None),
        (
            "gemma2",
            {"attn_logit_softcapping": 9.0},
            lambda m: attention(m).attn_logit_softcapping,
            9,
        ),
        ("gemma3", {"final_logit_softcapping": 5.0}, lambda m: m.config.final_logit_softcapping, 5),
        ("gemma3", {"attention.sliding_window": 0}, lambda m: attention(m).is_sliding, False),
    ],
)
def test_a_setting_that_transformers_drops_is_set(architecture, metadata, read, expected, tmp_path):
    model = nl.torch.from_pretrained(write_gguf(tmp_path / "m.gguf", architecture, metadata))
    assert read(model) == expected and model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("shape", [(256,), (1, 256)])
def test_a_shared_experts_gate_has_either_shape(shape, tmp_path):
    more = {"blk.0.ffn_gate_inp_shexp.weight": np.ones(shape, "f4")}
    model = nl.torch.from_pretrained(write_gguf(tmp_path / "m.gguf", "qwen2moe", more=more))
    assert model.model.layers[0].mlp.shared_expert_gate.weight.tolist() == [[1] * 256]


@pytest.mark.parametrize(("blocks", "scalar"), [(2, 16), (46, 8)])
def test_gemma_27b_scales_its_queries_otherwise(blocks, scalar, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    path = write_gguf(tmp_path / "m.gguf", "gemma2", {"block_count": blocks}, **sizes)
    model = nl.torch.from_pretrained(path, num_hidden_layers=2, layer_types=["full_attention"] * 2)
    assert attention(model).scaling == scalar**-0.5


@pytest.mark.parametrize("activation", ["gated-gelu", "relu"])
def test_t5s_activation_follows_from_its_tensors(activation, tmp_path):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=64, feed_forward_proj=activation, **sizes)
    dense, names = transformers.T5EncoderModel(config).eval(), gguf.MODEL_ARCH.T5ENCODER
    table = gguf.get_tensor_name_map(names, 1)
    tensors = {table.get_name(n, [".weight"]): p.detach() for n, p in dense.named_parameters()}
    keys = "embedding_length", "attention.key_length", "feed_forward_length", "block_count"
    metadata = dict(zip([*keys, "attention.head_count", "vocab_size"], [*sizes.values(), 64]))
    metadata = {f"t5encoder.{key}": value for key, value in metadata.items()}
    metadata["general.architecture"] = "t5encoder"
    nl.save(path := tmp_path / "m.gguf", tensors, metadata=metadata)
    assert_near(nl.torch.from_pretrained(path)(TOKENS)[0], dense(TOKENS)[0])


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("llama", "rope.scaling.type", "yarn"),
        ("llama", "attention.causal", False),
        ("llama", "of_next_year", 3),
        ("qwen2", "rope.dimension_count", 32),
        ("mamba", "ssm.dt_b_c_rms", True),
        ("qwen35", "attention.recurrent_layers", [False, True]),
    ],
)
def test_any_other_setting_is_refused_by_name(architecture, key, value, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", architecture, {key: value})
    with pytest.raises(
        ValueError, match=re.escape(f"{architecture}.{key} = {value!r}") + ".*config="
    ):
        nl.torch.from_pretrained(path)


def test_a_config_settles_settings_but_not_the_order_of_rows(tmp_path):
    def opened(architecture, metadata=()):
        kind, settings = (GGUFS | OTHER_GGUFS)[architecture]
        path = write_gguf(tmp_path / f"{architecture}.gguf", architecture, metadata)
        return nl.torch.from_pretrained(
            path, config=transformers.AutoConfig.for_model(kind, **settings)
        )

    with pytest.raises(ValueError, match="config lacks its linear RoPE scaling"):
        opened("qwen2", {"rope.scale_linear": 4.0})
    with pytest.raises(ValueError, match="head_count_kv is 2, so query_key_value"):
        opened("falcon")
    with pytest.raises(ValueError, match=r"'granite'.*no GGUF table"):
        opened("granite")
    assert opened("llama", {"of_next_year": 3})(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("scheme", ["gptq:group=32", "awq:group=32"])
def test_a_rotated_folder_is_refused(scheme, tmp_path):
    source = architectures.save("llama", tmp_path / "float")
    nl.weights.convert(source, folder := tmp_path / "packed", encode=scheme)
    with editing(folder / "config.json") as config:
        config["quantization_config"]["rotation"] = "hadamard"
    with pytest.raises(ValueError, match="its rotation changes the layers"):
        nl.torch.from_pretrained(folder)
    with pytest.raises(ValueError, match="its rotation changes the layers"):
        nl.weights.convert(folder, tmp_path / "decoded", decode=True)


def test_an_architecture_that_cannot_be_mapped_is_named(tmp_path):
    path, tensors = tmp_path / "m.gguf", {"w": np.ones(2, "f4")}
    for words, metadata in [
        ("cannot map the architecture 'rwkv7'", {"general.architecture": "rwkv7"}),
        ("no general.architecture", {}),
    ]:
        nl.save(path, tensors, metadata=metadata)
        with pytest.raises(ValueError, match=words):
            nl.torch.from_pretrained(path)
    folder = architectures.save("llama", tmp_path / "folder")
    with editing(folder / "config.json") as config:
        config["architectures"] = ["HomeMadeForCausalLM"]
    with pytest.raises(ValueError, match=r"cannot map.*no HomeMadeForCausalLM"):
        nl.torch.from_pretrained(folder)


def assert_is_the_decoded_model(folder, inputs_of, decoded):
    nl.weights.convert(folder, decoded, decode=True)
    model = nl.torch.from_pretrained(folder, dtype=torch.float32)
    assert packed_bytes(model) == stored_bytes(next(folder.glob("*.safetensors"))) > 0
    dense = architectures.load(decoded).model
    assert_near(*(architectures.logits(inputs_of, each) for each in (model, dense)))


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_a_folder_of_ours(name, tmp_path):
    scheme = "bnb:nf4" if name in ("gpt2", "t5", "siglip") else "compressed-tensors:group=32"
    source = architectures.save(name, tmp_path / "float")
    nl.weights.convert(source, folder := tmp_path / "packed", encode=scheme)
    assert_is_the_decoded_model(folder, name, tmp_path / "decoded")


@pytest.mark.parametrize("name", [name for name in writers.WRITERS if "comfy" not in name])
def test_a_folder_of_another_tool(name, tmp_path):
    writers.write(name, folder := tmp_path / "theirs")
    if name in NOT_FOR_TRANSFORMERS:
        with pytest.raises(ValueError, match=f"cannot map.*{NOT_FOR_TRANSFORMERS[name]}"):
            nl.torch.from_pretrained(folder)
        return
    kind = json.loads((folder / "config.json").read_text())["architectures"][0]
    inputs_of = next(n for n, a in architectures.ARCHITECTURES.items() if a.model_class == kind)
    assert_is_the_decoded_model(folder, inputs_of, tmp_path / "decoded")


def test_a_router_is_decoded_aloud_and_a_stack_of_experts_never(tmp_path):
    def with_packed(architecture, ending):
        path = architectures.save(architecture, tmp_path / architecture) / "model.safetensors"
        tensors = nl.load(path)
        for name in [name for name in tensors if name.endswith(ending)]:
            tensors[name] = nl.weights.encode(tensors[name], "gguf:Q8_0")
        nl.save(path, tensors)
        return path.parent, tensors

    folder, tensors = with_packed("qwen3-moe", "mlp.gate.weight")
    with pytest.warns(UserWarning, match=r"layers.0.mlp.gate.weight.*decoded"):
        router = nl.torch.from_pretrained(folder, dtype="float32").model.layers[0].mlp.gate
    assert router.weight.tolist() == tensors["model.layers.0.mlp.gate.weight"].decode().tolist()
    with pytest.raises(ValueError, match=r"Llama4TextExperts cannot use.*--decode"):
        nl.torch.from_pretrained(with_packed("llama4", "experts.down_proj")[0])
    with pytest.raises(ValueError, match="only some projections"):
        nl.torch.from_pretrained(with_packed("mixtral", "w2.weight")[0])


def test_a_name_on_the_hub():
    name = "distilbert/distilgpt2"
    model, dense = (
        nl.torch.from_pretrained(name),
        transformers.GPT2LMHeadModel.from_pretrained(name),
    )
    assert model.name_or_path == name and model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model(TOKENS).logits, dense(TOKENS).logits)


def test_pack_takes_gpt2s_transposed_layers_and_its_tie():
    model = architectures.build("gpt2", torch.float32)
    dense = copy.deepcopy(model)
    for name, weight in dense.named_parameters():
        if weight.ndim == 2 and "wpe" not in name:
            values = weight.data if "wte" in name else weight.data.T
            nl.weights.encode(values, "gguf:Q4_0").decode(out=values)
    nl.torch.pack(model, "gguf:Q4_0").tie_weights()
    assert model.lm_head.encoded is model.transformer.wte.encoded
    assert_near(model(TOKENS).logits, dense(TOKENS).logits)


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [("llama", "inductor"), ("gemma3", "aot_eager"), ("qwen3moe", "aot_eager")],
)
def test_a_whole_model_is_one_graph(architecture, backend, tmp_path):
    model = nl.torch.from_pretrained(write_gguf(tmp_path / "m.gguf", architecture))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    results = []
    for each in compiled, model:
        logits = each(TOKENS, use_cache=False).logits
        first = model.model.layers[0].input_layernorm.weight
        results.append((logits, *torch.autograd.grad(logits.square().sum(), first)))
    for ours, eager in zip(*results):
        assert_near(ours, eager)


def test_peft_trains_saves_and_loads_but_cannot_write(tmp_path):
    import peft

    path = write_gguf(tmp_path / "m.gguf", "llama")

    def adapted(model, **options):
        targets = ["q_proj", "down_proj", "embed_tokens"]
        with seeded():
            return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))

    model = nl.torch.from_pretrained(path, dtype="bfloat16")
    model = adapted(peft.prepare_model_for_kbit_training(model))
    model.gradient_checkpointing_enable()
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    model.eval().save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    logits = model(TOKENS).logits
    with model.disable_adapter():
        assert (model(TOKENS).logits - logits).norm() > 0.1 * logits.norm()
    for base in nl.torch.from_pretrained(path), dense_of(path):
        assert_near(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(TOKENS)[0], logits)

    for words, call in [
        ("written to.*--merge-lora", model.merge_and_unload),
        ("written to", lambda: model.merge_and_unload(safe_merge=True)),
        ("written to", lambda: adapted(nl.torch.from_pretrained(path), init_lora_weights="olora")),
        ("be resized", lambda: nl.torch.from_pretrained(path).resize_token_embeddings(400)),
        ("gradient", lambda: adapted(nl.torch.from_pretrained(path), modules_to_save=["lm_head"])),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


def test_save_pretrained_refuses_before_it_writes(tmp_path):
    source = architectures.save("llama", tmp_path / "float")
    nl.weights.convert(source, folder := tmp_path / "packed", encode="gptq:group=32")
    files = {path: path.read_bytes() for path in folder.iterdir()}
    opened, partly = nl.torch.from_pretrained(folder), architectures.build("llama", torch.float32)
    nl.torch.pack(partly.model.layers[1], "gguf:Q8_0")
    for model in opened, partly, copy.deepcopy(opened), pickle.loads(pickle.dumps(opened)):
        for target in folder, tmp_path / "new":
            with pytest.raises(RuntimeError, match=r"ndlayout convert.*PEFT.*state_dict"):
                model.save_pretrained(target)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
    assert not (tmp_path / "new").exists()
    architectures.build("llama", torch.float32).save_pretrained(tmp_path / "dense")

    nl.save(tmp_path / "dense" / "model.safetensors", opened.state_dict())
    with pytest.raises(ValueError, match=r"state_dict of a packed model.*packed_as.*load_state"):
        nl.torch.from_pretrained(tmp_path / "dense")


def test_an_adapter_is_saved_by_trainer_and_by_transformers(tmp_path):
    import peft

    path, lora = write_gguf(tmp_path / "m.gguf", "llama"), peft.LoraConfig(task_type="CAUSAL_LM")
    model = peft.get_peft_model(nl.torch.from_pretrained(path), copy.deepcopy(lora))
    options = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], use_cpu=True)
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    transformers.Trainer(model, options, train_dataset=data).train()
    (model := nl.torch.from_pretrained(path)).add_adapter(lora)
    model.save_pretrained(tmp_path / "added")
    for folder in "checkpoint-1", "added":
        assert (tmp_path / folder / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PromptEncoderConfig"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2"])  # of which the second is tied
def test_peft_finds_a_packed_embedding(architecture, kind, tmp_path):
    import peft

    path, results = write_gguf(tmp_path / "m.gguf", architecture), []
    for base in nl.torch.from_pretrained(path), dense_of(path):
        config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
        with seeded():
            model = peft.get_peft_model(base, config).eval()
        output = model(TOKENS, labels=TOKENS)
        prompt = model.prompt_encoder.default.embedding.weight
        results.append((output.logits, *torch.autograd.grad(output.loss, prompt)))
    for ours, dense in zip(*results):
        assert_near(ours, dense)


def test_a_convention_settles_what_a_config_does_not_say(tmp_path):
    source = architectures.save("llama", tmp_path / "float")
    nl.weights.convert(source, folder := tmp_path / "packed", encode="gptq:group=32")
    expected = nl.torch.from_pretrained(folder)(TOKENS).logits
    with editing(folder / "config.json") as config:
        del config["quantization_config"]
    (folder / "quantize_config.json").unlink(missing_ok=True)
    file = folder / "model.safetensors"  # whose metadata also says it
    file.write_bytes(safetensors.torch.save(safetensors.torch.load(file.read_bytes())))
    with pytest.raises(ValueError, match="pass convention=gptq"):
        nl.torch.from_pretrained(folder)
    assert torch.equal(nl.torch.from_pretrained(folder, convention="gptq")(TOKENS).logits, expected)


def test_options_that_change_nothing_on_a_cpu(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf", "llama")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = nl.torch.from_pretrained(path, device_map="auto", low_cpu_mem_usage=True)
    assert model.device.type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(ValueError, match="'auto'; pass one device"):
        nl.torch.from_pretrained(path, device_map="auto")


@pytest.mark.parametrize("is_gguf", [True, False])
def test_architectures_chooses_the_head(is_gguf, tmp_path):
    if is_gguf:
        path = write_gguf(tmp_path / "m.gguf", "llama")
    else:
        source = architectures.save("llama", tmp_path / "float")
        nl.weights.convert(source, path := tmp_path / "packed", encode="gptq:group=32")
    options = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 3}
    with pytest.warns(UserWarning) as caught:
        model = nl.torch.from_pretrained(path, **options)
    notes = " ".join(str(warning.message) for warning in caught)
    assert re.search(r"(lm_head|output).weight .* left out.*score.weight .* random", notes)
    assert model(TOKENS).logits.shape == (1, 3)
    assert model.score.weight.requires_grad and 0.01 < model.score.weight.std() < 0.1
    assert torch.equal(model.model(TOKENS)[0], nl.torch.from_pretrained(path).model(TOKENS)[0])
    for words, wrong in [
        ("no tensor fills.*layers.2", {"num_hidden_layers": 3}),
        (r"no parameter for the tensors \w+.(layers.)?1", {"num_hidden_layers": 1}),
        ("BertModel takes no LlamaConfig", {"architectures": ["BertModel"]}),
    ]:
        with pytest.raises(ValueError, match=words):
            nl.torch.from_pretrained(path, **options | wrong)


@pytest.mark.parametrize("scheme", ["gguf:Q4_0", "gptq:group=32"])  # with stacks, and without
@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])  # whose experts are transposed
def test_pack_takes_experts(name, scheme):
    model = architectures.build(name, torch.float32)
    dense = copy.deepcopy(model)
    for experts in (layer.mlp.experts for layer in dense.model.layers):
        for matrix in *experts.gate_up_proj.data, *experts.down_proj.data:
            values = matrix.T if experts.is_transposed else matrix
            values.copy_(torch.from_dlpack(nl.weights.encode(values, scheme).decode()))
    weighed, squares = copy.deepcopy(model), nl.torch.importance(model, [TOKENS[:, :1]])
    nl.torch.pack(model, scheme, skip=["*.self_attn", "lm_head"])
    nl.torch.pack(weighed, scheme, importance=squares, skip="*.0.mlp.experts")
    assert all(parameter.ndim < 3 for parameter in model.parameters())
    assert sum(parameter.ndim == 3 for parameter in weighed.parameters()) == 2
    assert_near(pickle.loads(pickle.dumps(model))(TOKENS).logits, dense(TOKENS).logits)
    assert_near(input_gradient(model), input_gradient(dense))


def test_pack_names_the_experts_that_stay_dense():
    with pytest.warns(UserWarning, match="experts.*: a Llama4TextExperts lacks"):
        nl.torch.pack(architectures.build("llama4", torch.float32), "gguf:Q8_0")
    config = transformers.MixtralConfig(**DECODER | {"intermediate_size": 48})
    with pytest.warns(UserWarning, match="mlp.experts: .*multiple of 32 columns"):
        model = nl.torch.pack(transformers.MixtralForCausalLM(config), "gguf:Q8_0")
    assert model(TOKENS).logits.isfinite().all()
