import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
from huggingface_hub import snapshot_download

BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{own}_proj": f"attn_{own}" for own in "qkv"},
    **{f"mlp.{own}_proj": f"ffn_{own}" for own in ("gate", "up", "down")},
}


@pytest.fixture(scope="session")
def model():
    """The folder of a real language model."""
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


@pytest.fixture(scope="session")
def floats(model):
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    return {name: own.float().numpy() for name, own in tensors.items()}


@pytest.fixture(scope="session")
def f16(model, floats, tmp_path_factory):
    """The model under llama.cpp's names, written by the `gguf` package."""
    config, tokenizer, chat = (
        json.loads((model / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path := tmp_path_factory.mktemp("gguf") / "f16.gguf", "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary := tokenizer["model"]["vocab"], key=vocabulary.get))
    writer.add_token_merges(tokenizer["model"]["merges"])
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(vocabulary))]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_unk_token_id(vocabulary[chat["unk_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])
    writer.add_tensor("token_embd.weight", floats["model.embed_tokens.weight"].astype("f2"))
    writer.add_tensor("output_norm.weight", floats["model.norm.weight"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for block in range(config["num_hidden_layers"]):
        for theirs, name in BLOCK_NAMES.items():
            x = floats[f"model.layers.{block}.{theirs}.weight"]
            if name in ("attn_q", "attn_k"):  # ggml rotates neighbours, not halves
                x = x.reshape(-1, 2, head // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
            writer.add_tensor(f"blk.{block}.{name}.weight", x.astype("f2") if x.ndim > 1 else x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield path
    path.unlink()


def _hardened(x):
    x = x.copy()
    x[0, :256], x[1], x[2, 40] = 0, np.abs(x[1]), 30
    return x


@pytest.fixture
def whole(floats):
    """A real (512, 1536) weight, with zero blocks, a row of one sign and an outlier."""
    return _hardened(floats["model.layers.11.mlp.down_proj.weight"][:512])


@pytest.fixture
def ragged(floats):
    """The same for (192, 576), which fills neither groups nor tiles of 128."""
    return _hardened(floats["model.layers.3.self_attn.k_proj.weight"])
