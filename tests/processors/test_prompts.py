"""Whole processors, which write prompts, and a model that reads one."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from ndlayout.image import Preprocessor

pytestmark = pytest.mark.filterwarnings("ignore")
NAMED = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "context_image_token": "<image>",
    "start_image_token": "<boi>",
    "end_image_token": "<eoi>",
    "image_break_token": "[IMG_BREAK]",
    "image_end_token": "[IMG_END]",
    "vision_start_token": "<boi>",
    "vision_end_token": "<eoi>",
}
LLAVA = {
    "patch_size": 14,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}
LARGE = {"size": 336, "crop_size": 336}
# The processor, its settings, its image processor, and that one's.
CASES = [
    ("Qwen2_5_VL", {"video_processor": "Qwen2VL"}, "Qwen2VL", {"max_pixels": 200_000}),
    ("Qwen3VL", {"video_processor": "Qwen3VL"}, "Qwen2VL", {"patch_size": 16}),
    ("Gemma3", {"image_seq_length": 64}, "Gemma3", {"do_convert_rgb": None}),
    ("LightOnOcr", {}, "Pixtral", {"patch_size": 14}),
    ("AyaVision", {"img_patch_token": "<image>", "image_token": "<video>"}, "GotOcr2", {}),
    (
        "Pixtral",
        {"patch_size": 14, "spatial_merge_size": 2, "image_token": "<image>"},
        "Pixtral",
        {"patch_size": 14},
    ),
    ("Llava", LLAVA, "CLIP", LARGE),
    ("LlavaNext", LLAVA, "LlavaNext", LARGE),
    ("Idefics3", {"image_seq_len": 81}, "Idefics3", {"size": {"longest_edge": 728}}),
    ("InternVL", {"video_processor": "InternVL"}, "GotOcr2", {"size": 112}),
]


def processor_of(name, settings, images, config):
    words = ["?", "describe", *dict.fromkeys(NAMED.values())]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
    (
        words_apart := tokenizers.Tokenizer(model)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words_apart.add_special_tokens(words[2:])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words_apart, unk_token="?", pad_token="?", extra_special_tokens=NAMED
    )
    if video := settings.get("video_processor"):
        settings = settings | {"video_processor": getattr(transformers, f"{video}VideoProcessor")()}
    image_processor = getattr(transformers, f"{images}ImageProcessor")(**config)
    kind = getattr(transformers, f"{name}Processor")
    return kind(image_processor=image_processor, tokenizer=tokenizer, **settings)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_saved_processors_inputs_and_tokens(case, photographs, oddities, tmp_path):
    (processor := processor_of(*case)).save_pretrained(tmp_path)
    step = Preprocessor.from_config(tmp_path, backend="torchvision")
    text = "describe " + {"Gemma3": "<boi>", "AyaVision": "<video>"}.get(case[0], "<image>")
    photographs = [*photographs, oddities[0]]
    token = processor.tokenizer.convert_tokens_to_ids("<image>")
    wanted = [processor(images=[p], text=[text], return_tensors="pt") for p in photographs]
    processor.image_processor = step.for_transformers()
    for picture, expected in zip(photographs, wanted):
        assert step.tokens(picture.size[::-1]) == (expected["input_ids"] == token).sum()
        pixels = step.inputs(picture, return_tensors="pt")["pixel_values"]
        torch.testing.assert_close(pixels, expected["pixel_values"], atol=1e-5, rtol=0)
        made = processor(images=[picture], text=[text], return_tensors="pt")
        torch.testing.assert_close(dict(made), dict(expected), atol=1e-5, rtol=0)
    processor.save_pretrained(tmp_path / "again")
    saved = (folder / "processor_config.json" for folder in (tmp_path, tmp_path / "again"))
    assert len({path.read_text() for path in saved}) == 1


def test_a_tiny_qwen_gives_the_same_logits(photographs, tmp_path):
    (processor := processor_of(*CASES[0])).save_pretrained(tmp_path)
    ids = {name: processor.tokenizer.convert_tokens_to_ids(token) for name, token in NAMED.items()}
    text = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    text |= {
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    }
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "fullatt_block_indexes": [1]}
    names = "image_token", "video_token", "vision_start_token", "vision_end_token"
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, **{f"{name}_id": ids[name] for name in names}
    )
    torch.manual_seed(0)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()

    @torch.no_grad()
    def logits(pictures):
        prompt = "describe <boi><image><eoi> <boi><image><eoi> describe"
        return model(**processor(images=pictures, text=[prompt], return_tensors="pt")).logits

    expected = logits(photographs[:2])
    step = Preprocessor.from_config(tmp_path, backend="torchvision")
    processor.image_processor = step.for_transformers()
    torch.testing.assert_close(logits(photographs[:2]), expected, atol=1e-5, rtol=0)
    mirrored = [np.array(picture)[:, ::-1] for picture in photographs[:2]]
    assert (logits(mirrored) - expected).abs().max() > 1e-3
