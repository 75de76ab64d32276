"""The size that each family resizes a picture to.

A pixel more or less changes every value, so each rule keeps the order of its model's arithmetic.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from .._formats import Size
from .config import Config, Refused

Rule: TypeAlias = Callable[[Config, Size], Size]

_MOST_ASPECT = 200  # that Qwen takes
_IDEFICS_EDGE = 4096


def usual(config: Config, size: Size) -> Size:
    edges, (height, width) = config.size or {}, size
    if "shortest_edge" in edges and "longest_edge" in edges:
        return _between(size, edges["shortest_edge"], edges["longest_edge"])
    if "shortest_edge" in edges:
        return _by_shortest(size, edges["shortest_edge"])
    if "max_height" in edges and "max_width" in edges:
        scale = min(edges["max_height"] / height, edges["max_width"] / width)
        return int(height * scale), int(width * scale)
    if "height" in edges and "width" in edges:
        return edges["height"], edges["width"]
    raise Refused("size", edges, "it needs a shortest_edge, or a height and a width, or their max_")


def _by_shortest(size: Size, edge: float) -> Size:
    short, long = sorted(size)
    return _oriented(size, round(edge), int(edge * long / short))


def _oriented(size: Size, short: int, long: int) -> Size:
    return (long, short) if size[1] < size[0] else (short, long)


def _between(size: Size, shortest: int, longest: int, keeps_tall: bool = True) -> Size:
    """A picture whose shorter side is right already is left alone."""
    short, long = sorted(size)
    edge = longest * short / long if long / short * shortest > longest else shortest
    if short == round(edge) and (keeps_tall or size[0] <= size[1]):
        return size
    return _by_shortest(size, edge)


def _multiples(size: Size, unit: int, rounding: Callable[[float], int]) -> Size:
    return rounding(size[0] / unit) * unit, rounding(size[1] / unit) * unit


def detr(config: Config, size: Size) -> Size:
    if "shortest_edge" in (config.size or {}):
        config.edges("size", "shortest_edge", "longest_edge")
    return usual(config, size)


def yolos(config: Config, size: Size) -> Size:
    if "shortest_edge" not in (config.size or {}):
        return usual(config, size)
    shortest, longest = config.edges("size", "shortest_edge", "longest_edge")
    return _multiples(_between(size, shortest, longest, keeps_tall=False), 16, math.floor)


def maskformer(config: Config, size: Size) -> Size:
    return _multiples(detr(config, size), config.size_divisor, math.ceil)


def textnet(config: Config, size: Size) -> Size:
    resized = _by_shortest(size, *config.edges("size", "shortest_edge"))
    return _multiples(resized, config.size_divisor, math.ceil)


def glpn(config: Config, size: Size) -> Size:
    return _multiples(size, config.size_divisor, math.floor)


def vilt(config: Config, size: Size) -> Size:
    (edge,), (short, long) = config.edges("size", "shortest_edge"), sorted(size)
    sides: tuple[float, float] = edge, edge / short * long
    if max(sides) > (limit := int(1333 / 800 * edge)):
        sides = limit / max(sides) * sides[0], limit / max(sides) * sides[1]
    rounded = _oriented(size, int(sides[0] + 0.5), int(sides[1] + 0.5))
    return _multiples(rounded, config.size_divisor, math.floor)


def dpt(config: Config, size: Size) -> Size:
    tall, wide = (target / side for target, side in zip(config.sides("size"), size))
    if config.keep_aspect_ratio:  # whichever changes it less
        tall = wide = wide if abs(1 - wide) < abs(1 - tall) else tall
    unit = config.ensure_multiple_of
    return round(tall * size[0] / unit) * unit, round(wide * size[1] / unit) * unit


def janus(config: Config, size: Size) -> Size:
    if len(set(sides := config.sides("size"))) > 1:
        raise Refused("size", config.size, "it must be square")
    height, width = (max(round(side * (sides[0] / max(size))), config.min_size) for side in size)
    return height, width


def sam(config: Config, size: Size) -> Size:
    scale = config.edges("size", "longest_edge")[0] / max(size)
    return int(size[0] * scale + 0.5), int(size[1] * scale + 0.5)


def pixtral(config: Config, size: Size) -> Size:
    has_edge = "longest_edge" in (config.size or {})
    room = config.edges("size", "longest_edge") * 2 if has_edge else config.sides("size")
    excess = max(size[0] / room[0], size[1] / room[1], 1)
    height, width = (
        math.ceil(math.floor(side / excess) / patch) * patch
        for side, patch in zip(size, config.sides("patch_size"))
    )
    return height, width


def siglip2(config: Config, size: Size) -> Size:
    """The largest scale whose patches fit, as far as its model's bisection finds that."""
    (height, width), patch, most, ceil = size, config.patch_size, config.max_num_patches, math.ceil
    low, high = 1e-5 / 10, 100.0
    while high - low >= 1e-5:
        scale = (low + high) / 2
        if ceil(height * scale / patch) * ceil(width * scale / patch) <= most:
            low = scale
        else:
            high = scale
    return ceil(height * low / patch) * patch, ceil(width * low / patch) * patch


# Qwen


def qwen(config: Config, size: Size) -> Size:
    return _in_budget(config, size, *config.edges("size", "shortest_edge", "longest_edge"))


def qwen2_video(config: Config, size: Size, frames: int) -> Size:
    least, most = config.edges("size", "shortest_edge", "longest_edge")
    if config.cap_pixels_per_frame:
        total = int(config.max_video_tokens * _unit(config) ** 2 * 0.9)
        most = max(min(most, total * config.temporal_patch_size // frames), int(least * 1.05))
    return _in_budget(config, size, least, most)


def qwen3_video(config: Config, size: Size, frames: int) -> Size:
    """The budget is for all frames together."""
    least, most = config.edges("size", "shortest_edge", "longest_edge")
    unit, depth = _unit(config), config.temporal_patch_size
    if frames < depth:
        raise ValueError(
            f"this model needs a video of {depth} frames or more, not {frames}; pass it as a "
            "picture"
        )
    if config.cap_pixels_per_frame:
        each = min(config.max_video_tokens * unit**2, most // frames)
        most = max(each, int(least * 1.05)) * frames
    if min(size) < unit:
        size = int(size[0] * (unit / min(size))), int(size[1] * (unit / min(size)))
    return _in_budget(config, size, least, most, math.ceil(frames / depth) * depth)


def _unit(config: Config) -> int:
    return int(config.patch_size * config.merge_size)


def _in_budget(config: Config, size: Size, least: int, most: int, frames: int = 1) -> Size:
    """Whole merged patches, whose pixels number from `least` to `most`."""
    if max(size) / min(size) > _MOST_ASPECT:
        raise ValueError(
            f"a picture {size[0]} high and {size[1]} wide has an aspect ratio of "
            f"{max(size) / min(size):.4g}, and this model takes at most {_MOST_ASPECT}; crop or "
            "pad it"
        )
    unit, pixels = _unit(config), frames * size[0] * size[1]
    height, width = _multiples(size, unit, round)
    if frames * height * width > most:
        excess = math.sqrt(pixels / most)
        height, width = (max(math.floor(side / excess / unit), 1) * unit for side in size)
    elif frames * height * width < least:
        lack = math.sqrt(least / pixels)
        height, width = (math.ceil(side * lack / unit) * unit for side in size)
    return height, width


# Those that cut tiles


def idefics(config: Config, size: Size) -> Size:
    if "longest_edge" not in (config.size or {}):
        return config.sides("size")
    short = _shorter(size, edge := config.size["longest_edge"])
    size = _oriented(size, max(short + short % 2, 1), edge)
    if max(size) > _IDEFICS_EDGE:
        size = _oriented(size, max(_shorter(size, _IDEFICS_EDGE), 1), _IDEFICS_EDGE)
    return size


def idefics_tiles(size: Size, tile: int) -> Size:
    long = math.ceil(max(size) / tile) * tile
    return _oriented(size, math.ceil(_shorter(size, long) / tile) * tile, long)


def _shorter(size: Size, long: int) -> int:
    """The side that goes with this longer one."""
    aspect = size[1] / size[0]
    return int(long / aspect if aspect >= 1 else long * aspect)


def best_canvas(config: Config, size: Size) -> Size:
    """LLaVA-NeXT's: the one that keeps most of the picture's pixels, and then the smallest."""

    def merit(canvas: list[int]) -> tuple[int, int]:
        scale = min(canvas[0] / size[0], canvas[1] / size[1])
        pixels = min(int(size[0] * scale) * int(size[1] * scale), size[0] * size[1])
        return pixels, -canvas[0] * canvas[1]

    height, width = max(config.image_grid_pinpoints, key=merit)
    return height, width


def within(canvas: Size, size: Size) -> Size:
    tall, wide = canvas[0] / size[0], canvas[1] / size[1]
    if wide < tall:
        return min(math.ceil(size[0] * wide), canvas[0]), canvas[1]
    return canvas[0], min(math.ceil(size[1] * tall), canvas[1])


def best_grid(config: Config, size: Size) -> Size:
    """InternVL's rows and columns: nearest in aspect, and more if the picture half fills them."""
    area, best, least = math.prod(config.sides("size")), (1, 1), math.inf
    for count in range(config.min_patches, config.max_patches + 1):
        for columns in range(1, count + 1):
            if not count % columns:
                gap = abs(size[1] / size[0] - columns / (count // columns))
                if gap < least or (gap == least and 2 * size[0] * size[1] > area * count):
                    best, least = (count // columns, columns), gap
    return best
