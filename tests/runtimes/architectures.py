"""Tiny random models of transformers' architectures, and how to load and run a folder of one."""

import contextlib
import copy
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import tests.support.runtimes  # noqa: F401  (it puts gptqmodel on the path)

VOCABULARY = 384
IMAGE_TOKEN = VOCABULARY - 1
ENCODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = ENCODER | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = ENCODER | {"image_size": 32, "patch_size": 8}
DECODER = TEXT | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "intermediate_size": 128}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 128}


def tokens():
    return {"input_ids": torch.randint(3, VOCABULARY - 8, (1, 24))}


def pixels():
    return {"pixel_values": torch.randn(1, 3, 32, 32)}


def translation():
    return tokens() | {"decoder_input_ids": tokens()["input_ids"]}


def speech():
    return {"input_features": torch.randn(1, 80, 64), "decoder_input_ids": tokens()["input_ids"]}


def captions():
    return {
        "input_ids": torch.randint(3, VOCABULARY, (8, 12)),
        "pixel_values": torch.randn(8, 3, 32, 32),
    }


def tokens_and_image():
    inputs = tokens() | pixels()
    inputs["input_ids"][0, 2:6] = IMAGE_TOKEN
    return inputs


def tokens_and_patches():
    ids = tokens_and_image()["input_ids"]
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        "pixel_values": torch.randn(16, 3 * 2 * 8 * 8),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }


class Architecture(NamedTuple):
    model_class: str
    config: dict
    inputs: object = tokens


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", DECODER),
    "llama-tied": Architecture("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "phi3": Architecture("Phi3ForCausalLM", DECODER),
    "qwen3-moe": Architecture("Qwen3MoeForCausalLM", QWEN_EXPERTS),
    "qwen2-moe": Architecture(
        "Qwen2MoeForCausalLM", QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
    ),
    "mixtral": Architecture("MixtralForCausalLM", EXPERTS | {"num_local_experts": 4}),
    # Square experts, as in the real model: their shape does not tell their orientation.
    "gpt-oss": Architecture(
        "GptOssForCausalLM", EXPERTS | {"num_local_experts": 4, "intermediate_size": 256}
    ),
    "deepseek-v4": Architecture(
        "DeepseekV4ForCausalLM",
        {
            "vocab_size": VOCABULARY,
            "hidden_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "head_dim": 128,
            "q_lora_rank": 128,
            "o_lora_rank": 128,
            "o_groups": 2,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "index_n_heads": 2,
            "index_topk": 4,
            "layer_types": ["sliding_attention", "compressed_sparse_attention"],
            "mlp_layer_types": ["moe", "moe"],
        },
    ),
    "gemma3": Architecture(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": DECODER,
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE_TOKEN,
            "boi_token_index": IMAGE_TOKEN - 1,
            "eoi_token_index": IMAGE_TOKEN - 2,
        },
        tokens_and_image,
    ),
    "qwen2.5-vl": Architecture(
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": DECODER
            | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
            "vision_config": {
                "depth": 2,
                "hidden_size": 128,
                "intermediate_size": 256,
                "num_heads": 4,
                "patch_size": 8,
                "window_size": 32,
                "out_hidden_size": 256,
                "fullatt_block_indexes": [1],
            },
            "image_token_id": IMAGE_TOKEN,
            "video_token_id": IMAGE_TOKEN - 1,
            "vision_start_token_id": IMAGE_TOKEN - 2,
            "vision_end_token_id": IMAGE_TOKEN - 3,
        },
        tokens_and_patches,
    ),
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        {
            "vocab_size": VOCABULARY,
            "n_embd": 128,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 128,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "gpt-neox": Architecture("GPTNeoXForCausalLM", TEXT),
    "mamba": Architecture(
        "MambaForCausalLM", {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2}
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        {
            "vocab_size": VOCABULARY,
            "d_model": 128,
            "d_kv": 32,
            "d_ff": 256,
            "num_layers": 2,
            "num_heads": 4,
        },
        translation,
    ),
    "bert": Architecture("BertForMaskedLM", TEXT),
    "distilbert": Architecture(
        "DistilBertForMaskedLM",
        {"vocab_size": VOCABULARY, "dim": 128, "hidden_dim": 256, "n_layers": 2, "n_heads": 4},
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        {
            "vocab_size": VOCABULARY,
            "d_model": 128,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "encoder_attention_heads": 4,
            "decoder_attention_heads": 4,
            "encoder_ffn_dim": 256,
            "decoder_ffn_dim": 256,
            "max_source_positions": 32,
            "max_target_positions": 128,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "decoder_start_token_id": 1,
            "begin_suppress_tokens": None,
        },
        speech,
    ),
    "vit": Architecture("ViTForImageClassification", VISION | {"num_labels": 10}, pixels),
    "clip": Architecture(
        "CLIPModel", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 128}, captions
    ),
    "siglip": Architecture("SiglipModel", {"text_config": TEXT, "vision_config": VISION}, captions),
}
# Each of these trips a loader in a way of its own.
ODD_ARCHITECTURES = {
    "llama4": Architecture(
        "Llama4ForCausalLM", EXPERTS | {"num_local_experts": 4, "intermediate_size_mlp": 256}
    ),
    "falcon": Architecture("FalconForCausalLM", TEXT),
    "dinov2": Architecture("Dinov2ForImageClassification", VISION | {"num_labels": 10}, pixels),
    "rwkv": Architecture("RwkvForCausalLM", ARCHITECTURES["mamba"].config),
    "mamba2": Architecture(
        "Mamba2ForCausalLM",
        ARCHITECTURES["mamba"].config
        | {"num_heads": 8, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    ),
    "switch": Architecture(
        "SwitchTransformersForConditionalGeneration",
        ARCHITECTURES["t5"].config | {"num_decoder_layers": 2, "num_experts": 2},
        translation,
    ),
    "llava": Architecture(
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model", "patch_size": 16},
            "image_token_index": IMAGE_TOKEN,
        },
        tokens_and_image,
    ),
}
EVERY_ARCHITECTURE = ARCHITECTURES | ODD_ARCHITECTURES


@contextlib.contextmanager
def seeded():
    """With the same random numbers each time, and without the peers' warnings."""
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        yield


@seeded()
def build(name, dtype=torch.bfloat16):
    architecture = EVERY_ARCHITECTURE[name]
    model_class = getattr(transformers, architecture.model_class)
    model = model_class(model_class.config_class(**copy.deepcopy(architecture.config)))
    for parameter in model.parameters():
        if not parameter.any():  # zeros would hide a lost bias, or Gemma 3's whole image
            torch.nn.init.normal_(parameter, std=0.02)
    return model.to(dtype).eval()


def save(name, folder, dtype=torch.bfloat16, **options):
    """`options` are those of `save_pretrained`, such as `max_shard_size`."""
    build(name, dtype).save_pretrained(folder, **options)
    return Path(folder)


class Loaded(NamedTuple):
    model: transformers.PreTrainedModel
    missing: set
    unexpected: set


@seeded()
def load(folder, dtype=torch.float32, **options):
    """A float or quantised folder on the CPU, as the class that its config names."""
    config = json.loads(Path(folder, "config.json").read_bytes())
    method = config.get("quantization_config", {}).get("quant_method")
    # gptqmodel's other kernels are compiled at their first use, and differ between CPUs.
    if method == "gptq":
        options.setdefault("quantization_config", transformers.GPTQConfig(4, backend="torch"))
    if method == "awq":
        options.setdefault("quantization_config", transformers.AwqConfig(backend="torch_awq"))
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder, dtype=dtype, device_map="cpu", output_loading_info=True, **options
    )
    assert not report["mismatched_keys"], report
    return Loaded(model, set(report["missing_keys"]), set(report["unexpected_keys"]))


@seeded()
@torch.no_grad()
@torch.compiler.set_stance("force_eager")  # or gptqmodel compiles each layer
def logits(name, model):
    """For the architecture's sample inputs, as a float32 ndarray."""
    inputs = {
        key: value.to(model.dtype) if value.is_floating_point() else value
        for key, value in EVERY_ARCHITECTURE[name].inputs().items()
    }
    output = model(**inputs)
    return output["logits" if "logits" in output else "logits_per_image"].float().numpy()
