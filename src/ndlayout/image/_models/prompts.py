"""What the processor that writes a prompt adds to the config of its image or video processor.

Such a processor is known here by the stem of its class's name, or else of its model's type.
"""

from typing import Any

from .config import Config

_TILES, _RGB = {"crop_to_patches": True}, {"do_convert_rgb": True}
# What each passes in every call. Left out is what would only undo a config's own choice.
_OF_IMAGES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["internvl", "ayavision", "qianfanocr"], _TILES),
    **dict.fromkeys(["gemma3", "shieldgemma2", "t5gemma2", "colpali"], _RGB),
}
_OF_VIDEOS = {
    "qwen25omni": (28 * 28 * 128, 28 * 28 * 768),
    "qwen3omnimoe": (32 * 32 * 128, 32 * 32 * 768),
}


def passed(family: str, is_video: bool, prompt: Config) -> dict[str, Any]:
    if is_video:
        return dict(zip(("min_pixels", "max_pixels"), _OF_VIDEOS.get(prompt.stem, ())))
    if family == "Pixtral" and prompt.patch_size and prompt.stem != "lightonocr":
        return {"patch_size": merged_patch(prompt)}
    return _OF_IMAGES.get(prompt.stem, {})


def merged_patch(prompt: Config) -> int:
    return int(prompt.patch_size * (prompt.spatial_merge_size or 1))
