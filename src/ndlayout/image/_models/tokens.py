"""How many tokens stand for one picture in a prompt, without those that only frame them."""

import math
from collections.abc import Callable
from typing import TypeAlias

from . import sizes
from .arrangements import Inputs
from .config import Config
from .prompts import merged_patch

# Of the config, the config of the processor that writes the prompt, and one picture's inputs.
Count: TypeAlias = Callable[[Config, Config, Inputs], int]


def merged_patches(config: Config, prompt: Config, inputs: Inputs) -> int:
    return int(next(iter(inputs.values())).count // config.merge_size**2)


def patches(config: Config, prompt: Config, inputs: Inputs) -> int:
    return int(math.prod(inputs["spatial_shapes"][0]))


def pixtral(config: Config, prompt: Config, inputs: Inputs) -> int:
    (height, width), (rows, columns) = inputs["image_sizes"][0], config.sides("patch_size")
    if prompt.stem == "lightonocr":
        rows = columns = merged_patch(Config({"patch_size": 14, "spatial_merge_size": 2} | prompt))
    return int(height // rows * (width // columns))


def per_tile(key: str, default: int) -> Count:
    def count(config: Config, prompt: Config, inputs: Inputs) -> int:
        each = prompt.get(key, default)
        if prompt.stem == "ayavision":
            patch = prompt.get("patch_size", 28) * prompt.get("downsample_factor", 1)
            each = (prompt.get("img_size", 364) // patch) ** 2
        return int(inputs["pixel_values"].count * each)

    return count


def of_encoder(config: Config, prompt: Config, inputs: Inputs) -> int:
    """For an encoder whose processor knows nothing of its patches."""
    if prompt.downsample_rate:
        raise ValueError(
            f"the tokens of a downsample_rate of {prompt.downsample_rate} are not known"
        )
    if length := prompt.image_seq_length or prompt.num_image_tokens:
        return int(length)
    if not isinstance(patch := prompt.patch_size, int):
        raise ValueError(
            "the number of tokens is not known; a vision-language model's folder has it in "
            "processor_config.json, as a patch_size or an image_seq_length"
        )
    (height, width), extra = inputs["pixel_values"].tile, prompt.num_additional_image_tokens or 0
    dropped = 1 if prompt.vision_feature_select_strategy == "default" else 0  # the class token
    return int(height // patch * (width // patch) + extra - dropped)


def llava_next(config: Config, prompt: Config, inputs: Inputs) -> int:
    """The model drops the patches that are only padding, and ends each row with a token."""
    small, (height, width) = of_encoder(config, prompt, inputs), inputs["image_sizes"][0]
    pairs = zip(sizes.best_canvas(config, (height, width)), inputs["pixel_values"].tile)
    rows, columns = (side // tile * (tile // prompt.patch_size) for side, tile in pairs)
    if width / height > columns / rows:
        rows -= (rows - int(round(height * (columns / width), 7))) // 2 * 2
    else:
        columns -= (columns - int(round(width * (rows / height), 7))) // 2 * 2
    return int(small + rows * (columns + 1))
