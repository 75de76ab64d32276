"""The table of processors: what each does unless its config says otherwise.

A family reads only the keys that have a default here, as transformers' class reads no others.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from . import adjustments as adjust
from . import arrangements as arrange
from . import sizes, tokens
from .arrangements import Arrangement, Stack, each
from .config import Config
from .tokens import Count


class Family(NamedTuple):
    defaults: dict[str, Any]
    models: str = ""  # the model types that use it, but for the one of its name
    arrangement: Arrangement = Stack()
    tokens: Count = tokens.of_encoder
    adjustment: Callable[[Config], None] | None = None
    backend: str | None = None  # the only one that transformers has for it


_LEVELS = {"do_rescale": True, "rescale_factor": 1 / 255, "do_convert_rgb": False}
_RESIZE = {"do_resize": True, "default_to_square": True, **_LEVELS}
_LANCZOS, _BILINEAR, _BICUBIC = ({"resample": number, **_RESIZE} for number in (1, 2, 3))


def _normalised(mean: Any, std: Any) -> dict[str, Any]:
    return {"do_normalize": True, "image_mean": mean, "image_std": std}


_HALF = _normalised([0.5] * 3, [0.5] * 3)
IMAGENET = _normalised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_OPENAI = _normalised([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])
_UNNORMALISED = _normalised(None, None) | {"do_normalize": False}
_RGB = {"do_convert_rgb": True}  # over white
_MAY_CROP = {"do_center_crop": False, "crop_size": None}
_MAY_PAD = {"do_pad": False, "pad_size": None}
_USUAL = _MAY_CROP | _MAY_PAD
_PADS = _MAY_PAD | {"do_pad": True}


def _edge(size: Any) -> dict[str, Any]:
    """One number for a size is then the shortest edge."""
    return {"size": size, "default_to_square": False}


def _square(size: Any) -> dict[str, Any]:
    return {"size": size}


def _crop(size: int) -> dict[str, Any]:
    return {"do_center_crop": True, "crop_size": size}


_CLIP = _BICUBIC | _edge(224) | _crop(224) | _OPENAI | _RGB
_MOBILENET = _BILINEAR | _edge(256) | _crop(224) | _HALF
_DETR = _BILINEAR | _edge({"shortest_edge": 800, "longest_edge": 1333}) | IMAGENET | _PADS
_DETR |= {"max_size": None, "pad_and_return_pixel_mask": None}
_VILT = _BICUBIC | {"do_pad": True, "size_divisor": 32}
_JANUS = _BICUBIC | _square(384) | _OPENAI | {"do_pad": True, "min_size": 14}
_IDEFICS = _LANCZOS | _square({"longest_edge": 1456}) | _HALF | _RGB | {"do_pad": True}
_IDEFICS |= {"max_image_size": {"longest_edge": 364}, "do_image_splitting": True}
_IDEFICS |= {"return_row_col_info": False}
_TILED = {"crop_to_patches": False, "min_patches": 1, "max_patches": 12}
_PAN: dict[str, Any] = {"do_pan_and_scan": False, "pan_and_scan_min_crop_size": 256}
_PAN |= {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}
_PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]


def _qwen(patch: int, least: int, most: int) -> dict[str, Any]:
    patches = {"patch_size": patch, "temporal_patch_size": 2, "merge_size": 2}
    return _BICUBIC | _edge({"shortest_edge": least, "longest_edge": most}) | _RGB | patches


_PIXELS = {"min_pixels": None, "max_pixels": None}


def _detector(models: str = "", rule: sizes.Rule = sizes.detr) -> Family:
    return Family(_DETR, models, Stack(rule, mask="pixel_mask"), adjustment=adjust.longest_edge)


_MASKFORMER = Family(
    _DETR | {"size_divisor": 32},
    arrangement=Stack(sizes.maskformer, mask="pixel_mask"),
    adjustment=adjust.always_padded,
)
_SMOLVLM = Family(_IDEFICS, "", arrange.idefics3, tokens.per_tile("image_seq_len", 169))
_TIPS = Family(_BILINEAR | _square(448) | _UNNORMALISED | _RGB | _USUAL, backend="torchvision")

# By the name of transformers' class, without "ImageProcessor".
FAMILIES = {
    "Beit": Family(
        _BICUBIC | _square(224) | _HALF | _MAY_CROP | {"crop_size": 224}, "data2vec-vision"
    ),
    "Bit": Family(_CLIP | _MAY_PAD, "dinov2 focalnet hiera pixio"),
    "Blip": Family(_BICUBIC | _square(384) | _OPENAI | _RGB | _USUAL, "blip-2 instructblip"),
    "BridgeTower": Family(
        _VILT | _edge(288) | _OPENAI | _crop(0) | {"crop_size": {"shortest_edge": 288}},
        arrangement=Stack(sizes.vilt, mask="pixel_mask"),
        adjustment=adjust.bridgetower,
    ),
    "Chameleon": Family(
        _LANCZOS
        | _edge(512)
        | _MAY_PAD
        | _crop(512)
        | _normalised([1.0] * 3, [1.0] * 3)
        | _RGB
        | {"rescale_factor": 0.0078}
    ),
    "ChineseCLIP": Family(_CLIP | _MAY_PAD),
    "CLIP": Family(
        _CLIP | _MAY_PAD,
        "aimv2 altclip florence2 git groupvit kosmos-2 metaclip_2 mlcd vipllava xclip",
    ),
    "ConditionalDetr": _detector(),
    "ConvNext": Family(
        _BICUBIC | _edge(384) | _HALF | _MAY_CROP | {"crop_pct": 0.875},
        "convnextv2 cvt regnet resnet",
        adjustment=adjust.convnext,
    ),
    "DeepseekVL": Family(_JANUS, arrangement=each(arrange.janus)),
    "DeformableDetr": _detector("lw_detr"),
    "DeiT": Family(_BICUBIC | _square(256) | _MAY_PAD | _crop(224) | _HALF),
    "Detr": _detector("omdet-turbo table-transformer"),
    "DINOv3ViT": Family(
        _BILINEAR | _square(224) | IMAGENET | _MAY_CROP, backend="torchvision-float"
    ),
    "DPT": Family(
        _BICUBIC
        | _square(384)
        | _HALF
        | _MAY_CROP
        | {
            "do_pad": False,
            "size_divisor": None,
            "ensure_multiple_of": 1,
            "keep_aspect_ratio": False,
        },
        "depth_anything",
        each(arrange.dpt),
    ),
    "EfficientNet": Family(
        _BICUBIC
        | _square(346)
        | _HALF
        | _MAY_CROP
        | {"crop_size": 289, "include_top": True, "rescale_offset": False},
        "align",
        adjustment=adjust.efficientnet,
    ),
    "Gemma3": Family(
        _BILINEAR | _square(224) | _HALF | _RGB | _PAN,
        "shieldgemma2 t5gemma2",
        arrange.gemma3,
        tokens.per_tile("image_seq_length", 256),
    ),
    "GLPN": Family(_BILINEAR | _UNNORMALISED | {"size_divisor": 32}, arrangement=Stack(sizes.glpn)),
    "GotOcr2": Family(
        _BICUBIC | _square(384) | _OPENAI | _RGB | _TILED,
        "aya_vision internvl qianfan_ocr",
        arrange.internvl,
        tokens.per_tile("image_seq_length", 256),
    ),
    "GroundingDino": _detector("mm-grounding-dino"),
    "Idefics3": _SMOLVLM,
    "Janus": Family(_JANUS, arrangement=each(arrange.janus)),
    "Levit": Family(
        _BICUBIC | _edge(224) | _MAY_PAD | _crop(224) | IMAGENET, adjustment=adjust.levit
    ),
    "Llava": Family(_CLIP | {"do_pad": False}, arrangement=each(arrange.llava)),
    "LlavaNext": Family(
        _CLIP | {"do_pad": True, "image_grid_pinpoints": _PINPOINTS},
        "granite4_vision llava_next_video",
        arrange.llava_next,
        tokens.llava_next,
        adjust.pinpoints,
    ),
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MobileNetV1": Family(_MOBILENET | _MAY_PAD),
    "MobileNetV2": Family(_MOBILENET),
    "MobileViT": Family(
        _BICUBIC | _edge(224) | _crop(256) | {"do_flip_channel_order": True}, "mobilevitv2"
    ),
    "OwlViT": Family(_BICUBIC | _square(768) | _OPENAI | _RGB | _USUAL | {"crop_size": 768}),
    "Perceiver": Family(
        _BICUBIC | _square(224) | _crop(256) | IMAGENET, arrangement=each(arrange.perceiver)
    ),
    "PI0": Family(
        _BICUBIC
        | _edge({"max_height": 224, "max_width": 224})
        | _HALF
        | _RGB
        | _MAY_CROP
        | {"do_pad": True, "pad_size": 224},
        "pi05",
        backend="torchvision",
    ),
    "Pixtral": Family(
        _BICUBIC
        | _square({"longest_edge": 1024})
        | _OPENAI
        | _RGB
        | _MAY_CROP
        | {"do_pad": True, "patch_size": {"height": 16, "width": 16}},
        "lighton_ocr mistral3",
        Stack(sizes.pixtral, resized="image_sizes"),
        tokens.pixtral,
        adjust.pixtral,
    ),
    "PoolFormer": Family(
        _BICUBIC | _edge(224) | _MAY_PAD | _crop(224) | IMAGENET | {"crop_pct": 0.9},
        adjustment=adjust.poolformer,
    ),
    "PPChart2Table": Family(_BICUBIC | _square(1024) | _OPENAI | _USUAL),
    "Pvt": Family(_BICUBIC | _square(224) | IMAGENET | _USUAL, "pvt_v2"),
    "Qwen2VL": Family(
        _qwen(14, 56 * 56, 28 * 28 * 1280) | _OPENAI | _PIXELS,
        "colqwen2 qwen2_5_omni qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_omni_moe qwen3_vl qwen3_vl_moe",
        arrange.qwen,
        tokens.merged_patches,
        adjust.pixel_budget,
    ),
    "RTDetr": Family(
        _BILINEAR | _edge([640, 640]) | IMAGENET | _MAY_PAD | {"do_normalize": False},
        "deimv2",
        Stack(sizes.detr, mask="pixel_mask"),
    ),
    "Sam": Family(
        _BILINEAR
        | _square({"longest_edge": 1024})
        | IMAGENET
        | _RGB
        | _MAY_CROP
        | {"do_pad": True, "pad_size": 1024},
        "sam_hq",
        Stack(sizes.sam, "original_sizes", "reshaped_input_sizes"),
    ),
    "Sam2": Family(
        _BILINEAR | _square(1024) | IMAGENET | _RGB | _USUAL,
        "edgetam sam2_video",
        Stack(original="original_sizes"),
        backend="torchvision",
    ),
    "Sam3": Family(
        _BILINEAR | _square(1008) | _HALF | _RGB | _USUAL,
        "sam3_tracker sam3_tracker_video sam3_video",
        Stack(original="original_sizes"),
        backend="torchvision",
    ),
    "Segformer": Family(_BILINEAR | _square(512) | IMAGENET, "upernet"),
    "Siglip": Family(
        _BICUBIC | _edge([224, 224]) | _HALF | _RGB | _USUAL, "colpali gemma3n paligemma"
    ),
    "Siglip2": Family(
        _BILINEAR | _HALF | {"patch_size": 16, "max_num_patches": 256},
        "",
        arrange.siglip2,
        tokens.patches,
    ),
    "SmolVLM": _SMOLVLM,
    "TextNet": Family(
        _BILINEAR
        | _edge(640)
        | IMAGENET
        | _RGB
        | _MAY_CROP
        | {"crop_size": 224, "size_divisor": 32},
        arrangement=Stack(sizes.textnet),
    ),
    "Tipsv2": _TIPS,
    "Tipsv2Dpt": _TIPS,
    "Vilt": Family(
        _VILT | _edge(384) | _HALF,
        arrangement=Stack(sizes.vilt, mask="pixel_mask"),
        adjustment=adjust.vilt,
    ),
    "ViT": Family(
        _BILINEAR | _square(224) | _HALF | _USUAL,
        "clipseg dinat ijepa mgp-str swiftformer swin swinv2 trocr vit_mae vit_msn",
    ),
    "Yolos": _detector(rule=sizes.yolos),
}
VIDEO_KEYS = "cap_pixels_per_frame", "max_video_tokens"
_VIDEO = {"cap_pixels_per_frame": False}
# Without "VideoProcessor".
VIDEO_FAMILIES = {
    "Qwen2VL": Family(
        _qwen(14, 28 * 28 * 128, 28 * 28 * 768)
        | _OPENAI
        | _PIXELS
        | _VIDEO
        | {"max_video_tokens": 128000},
        "qwen2_5_omni qwen2_5_vl qwen3_omni_moe",
        arrange.qwen_videos(sizes.qwen2_video),
        tokens.merged_patches,
        adjust.pixel_budget,
        "torchvision",
    ),
    "Qwen3VL": Family(
        _qwen(16, 32 * 32 * 128, 32 * 32 * 768) | _HALF | _VIDEO | {"max_video_tokens": 768},
        "qwen3_5 qwen3_5_moe qwen3_vl_moe",
        arrange.qwen_videos(sizes.qwen3_video),
        tokens.merged_patches,
        backend="torchvision",
    ),
}


def stem_of(name: object) -> str:
    """What a model's type has in common with the names of its classes."""
    return re.sub(
        r"((image|video)?processor|featureextractor)(fast|pil)?$|[-_]", "", str(name).lower()
    )


def find(name: object, families: dict[str, Family]) -> str | None:
    """By the name of a class, or by a model's type."""
    stem = stem_of(name)
    names = (
        n for n, family in families.items() if stem in map(stem_of, [n, *family.models.split()])
    )
    return next(names, None)
