"""How each family lays pictures out, and what it says of them besides. No pixel is touched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .._formats import Size
from .._pictures import BLACK, Picture, Tiles
from . import sizes
from .config import Config, Refused

Samples: TypeAlias = Sequence[Sequence[Picture]]  # each prompt's pictures, or each video's frames
Inputs: TypeAlias = dict[str, Any]  # Tiles, Masks, and lists of whole numbers
Arrangement: TypeAlias = Callable[[Config, Samples], Inputs]


class Mask(NamedTuple):
    """Planes with ones in their top left corners, and zeros elsewhere."""

    shape: tuple[int, ...]
    plane: Size
    corners: Sequence[Size]
    dtype: str = "int64"


def _flat(samples: Samples) -> list[Picture]:
    return [picture for sample in samples for picture in sample]


def resized(config: Config, picture: Picture, rule: sizes.Rule = sizes.usual) -> Picture:
    return picture.resize(rule(config, picture.size)) if config.do_resize else picture


def cropped(config: Config, picture: Picture) -> Picture:
    if not config.do_center_crop:
        return picture
    return _centre(config, picture, config.sides("crop_size"))


def _centre(config: Config, picture: Picture, size: Size) -> Picture:
    return picture.centred(size, BLACK, rounds_up=config.backend == "pillow")


def _stacked(config: Config, pictures: Sequence[Picture]) -> Tiles:
    """With `do_pad`, zeros fill each up to `pad_size`, or to the largest."""
    largest = max(p.size[0] for p in pictures), max(p.size[1] for p in pictures)
    size = config.sides("pad_size") if config.do_pad and config.pad_size else largest
    if largest[0] > size[0] or largest[1] > size[1]:
        raise ValueError(f"a picture of the size {largest} does not fit the pad_size {size}")
    if not config.do_pad and any(picture.size != size for picture in pictures):
        raise _ragged("sizes", [picture.size for picture in pictures], "do_pad" in config)
    tiles = Tiles(size)
    for picture in pictures:
        tiles.add(picture.on_canvas(size))
    return tiles.shaped()


def _ragged(quantity: str, values: Sequence[Any], may_pad: bool = True) -> ValueError:
    return ValueError(
        f"the pictures get the {quantity} {sorted(set(values))}, and make no one tensor; pass them "
        f"one at a time{', or pass do_pad=True' if may_pad else ''}"
    )


@dataclass(frozen=True)
class Stack:
    """One image for each picture, which is resized, cropped and padded."""

    rule: sizes.Rule = sizes.usual
    # The keys for the sizes as given and as resized, and for the mask of what is no padding.
    original: str = ""
    resized: str = ""
    mask: str = ""

    def __call__(self, config: Config, samples: Samples) -> Inputs:
        originals = _flat(samples)
        scaled = [resized(config, picture, self.rule) for picture in originals]
        shown = [cropped(config, picture) for picture in scaled]
        inputs: Inputs = {"pixel_values": (tiles := _stacked(config, shown))}
        for key, pictures in (self.original, originals), (self.resized, scaled):
            inputs |= {key: [picture.size for picture in pictures]} if key else {}
        if self.mask and config.do_pad:
            corners = [picture.size for picture in shown]
            inputs[self.mask] = Mask((len(shown), *tiles.tile), tiles.tile, corners)
        return inputs


def each(step: Callable[[Config, Picture], Picture]) -> Arrangement:
    """One image for each picture, for families whose `do_pad` means something else."""

    def arrange(config: Config, samples: Samples) -> Inputs:
        return {"pixel_values": _stacked(Config(), [step(config, p) for p in _flat(samples)])}

    return arrange


def _squared(config: Config, picture: Picture) -> Picture:
    if not config.do_pad:
        return picture
    mean = config.image_mean if isinstance(config.image_mean, list) else [config.image_mean]
    if not all(0 <= level <= 1 for level in mean):
        raise Refused("image_mean", config.image_mean, "do_pad needs it to be from 0 to 1")
    return picture.centred((max(picture.size),) * 2, tuple([int(level * 255) for level in mean]))


def llava(config: Config, picture: Picture) -> Picture:
    return cropped(config, resized(config, _squared(config, picture)))


def janus(config: Config, picture: Picture) -> Picture:
    return _squared(config, resized(config, picture, sizes.janus))


def dpt(config: Config, picture: Picture) -> Picture:
    picture, unit = resized(config, picture, sizes.dpt), config.size_divisor
    picture = picture if config.backend == "pillow" else cropped(config, picture)
    if not (config.do_pad and unit):
        return picture
    height, width = (math.ceil(side / unit) * unit for side in picture.size)
    return picture.centred((height, width), None)


def perceiver(config: Config, picture: Picture) -> Picture:
    if config.do_center_crop:
        pairs = zip(config.sides("size"), config.sides("crop_size"))
        height, width = (int(side / whole * min(picture.size)) for side, whole in pairs)
        picture = _centre(config, picture, (height, width))
    return resized(config, picture)


# Patches


def qwen(config: Config, samples: Samples) -> Inputs:
    stills = [[resized(config, picture, sizes.qwen)] for picture in _flat(samples)]
    return dict(zip(("pixel_values", "image_grid_thw"), _in_patches(config, stills)))


def qwen_videos(rule: Callable[[Config, Size, int], Size]) -> Arrangement:
    def arrange(config: Config, videos: Samples) -> Inputs:
        if config.do_resize:
            new_sizes = [rule(config, frames[0].size, len(frames)) for frames in videos]
            videos = [[f.resize(size) for f in frames] for frames, size in zip(videos, new_sizes)]
        return dict(zip(("pixel_values_videos", "video_grid_thw"), _in_patches(config, videos)))

    return arrange


def _in_patches(config: Config, videos: Samples) -> tuple[Tiles, list[tuple[int, int, int]]]:
    patch, depth, grids = config.patch_size, config.temporal_patch_size, []
    tiles = Tiles((patch, patch), config.merge_size, depth)
    for frames in videos:
        layers = [tiles.add(*frames[n : n + depth]) for n in range(0, len(frames), depth)]
        grids.append((len(layers), *layers[0]))
    return tiles.shaped(tiles.count, 3 * depth * patch * patch), grids


def siglip2(config: Config, samples: Samples) -> Inputs:
    patch, most, grids = config.patch_size, config.max_num_patches, []
    tiles = Tiles((patch, patch), square=1, interleaved=True)
    for picture in _flat(samples):
        grids.append(grid := tiles.add(resized(config, picture, sizes.siglip2)))
        if math.prod(grid) > most:
            raise ValueError(
                f"a picture has {math.prod(grid)} patches, but max_num_patches is {most}"
            )
        tiles.pad_to(len(grids) * most)
    corners = [(1, math.prod(grid)) for grid in grids]
    return {
        "pixel_values": tiles.shaped(len(grids), most, 3 * patch * patch),
        "pixel_attention_mask": Mask((len(grids), most), (1, most), corners, "int32"),
        "spatial_shapes": grids,
    }


# Tiles


def gemma3(config: Config, samples: Samples) -> Inputs:
    views, counts = [], []
    for picture in _flat(samples):
        crops = _panned(config, picture) if config.do_pan_and_scan else []
        counts.append(len(crops))
        views += [picture, *crops]
    if config.do_resize or config.do_pan_and_scan:
        views = [view.resize(sizes.usual(config, view.size)) for view in views]
    return {"pixel_values": _stacked(Config(), views), "num_crops": counts}


def _panned(config: Config, picture: Picture) -> list[Picture]:
    """Nearly square parts of a long picture."""
    (short, long), least = sorted(picture.size), config.pan_and_scan_min_crop_size
    count = min(long // least, math.floor(long / short + 0.5))
    length = math.ceil(long / min(max(count, 2), config.pan_and_scan_max_num_crops))
    if long / short < config.pan_and_scan_min_ratio_to_activate or min(short, length) < least:
        return []
    return picture.cut((short, length) if picture.size[0] == short else (length, short))


def internvl(config: Config, samples: Samples) -> Inputs:
    if not config.crop_to_patches:
        views = [resized(config, picture) for picture in _flat(samples)]
        return {"pixel_values": _stacked(Config(), views), "num_patches": [1] * len(views)}
    tiles, counts = Tiles(tile := config.sides("size")), []
    for picture in _flat(samples):
        (rows, columns), first = sizes.best_grid(config, picture.size), tiles.count
        tiles.add(picture.resize((rows * tile[0], columns * tile[1])))
        if rows * columns > 1:
            tiles.add(picture.resize(tile))
        counts.append(tiles.count - first)
    return {"pixel_values": tiles.shaped(), "num_patches": counts}


def llava_next(config: Config, samples: Samples) -> Inputs:
    pictures = _flat(samples)
    views = [_any_resolution(config, picture) for picture in pictures]
    tiles = Tiles(views[0][0].size)
    counts = [
        sum(math.prod(view.size) for view in picture_views) // math.prod(tiles.tile)
        for picture_views in views
    ]
    if not config.do_pad and len(set(counts)) > 1:
        raise _ragged("numbers of tiles", counts)
    for number, picture_views in enumerate(views, 1):
        for view in picture_views:
            tiles.add(view)
        tiles.pad_to(number * max(counts))
    return {
        "pixel_values": tiles.shaped(len(views), max(counts), 3, *tiles.tile),
        "image_sizes": [picture.size for picture in pictures],
    }


def _any_resolution(config: Config, picture: Picture) -> list[Picture]:
    """The whole picture in small, and then its tiles: as one Picture, if they need no more work."""
    is_square = "height" not in (config.size or {})
    height, width = config.edges("size", "shortest_edge") * 2 if is_square else config.sides("size")
    side = config.crop_size.get("height", height) if config.crop_size else height
    canvas = sizes.best_canvas(config, picture.size)
    large = picture.resize(sizes.within(canvas, picture.size)).centred(canvas, BLACK)
    small, tile = picture.resize((height, width)), Picture.of(None, (side, side))
    views = [cropped(config, resized(config, view)) for view in (small, tile)]
    has_whole_tiles = not (canvas[0] % side or canvas[1] % side)
    if views[1] is tile and views[0].size == tile.size and has_whole_tiles:
        return [views[0], large]
    views[1:] = [cropped(config, resized(config, part)) for part in large.cut(tile.size)]
    if len({view.size for view in views}) > 1:
        raise Refused("crop_size", config.crop_size, "the tiles would differ in size")
    return views


def idefics3(config: Config, samples: Samples) -> Inputs:
    (side,) = config.edges("max_image_size", "longest_edge")
    views = [[_split(config, picture, side) for picture in sample] for sample in samples]
    grids = [[_grid(picture_views, side) for picture_views in sample] for sample in views]
    counts = [sum(rows * columns + 1 for rows, columns in sample) for sample in grids]
    if not config.do_pad and len(set(counts)) > 1:
        raise _ragged("numbers of tiles", counts)
    tiles, most = Tiles((side, side)), max(counts)
    for number, sample in enumerate(views, 1):
        for view in _flat(sample):
            tiles.add(view)
        tiles.pad_to(number * most)
    inputs: Inputs = {"pixel_values": tiles.shaped(len(views), most, 3, side, side)}
    if config.do_pad:
        corners = [tiles.tile if n < count else (0, 0) for count in counts for n in range(most)]
        inputs["pixel_attention_mask"] = Mask((len(views), most, side, side), tiles.tile, corners)
    if config.return_row_col_info:
        for axis, key in enumerate(("rows", "cols")):
            inputs[key] = [[grid[axis] for grid in sample] for sample in grids]
    return inputs


def _split(config: Config, picture: Picture, side: int) -> list[Picture]:
    """Its tiles, if it has several, and then all of it in one."""
    picture = resized(config, picture, sizes.idefics)
    if config.do_image_splitting:
        picture = picture.resize(sizes.idefics_tiles(picture.size, side))
        if max(picture.size) > side:
            picture = picture if picture.is_box else picture.stored()  # so that it is made once
            return [picture, picture.resize((side, side))]
    return [picture.resize((side, side))]


def _grid(views: Sequence[Picture], side: int) -> Size:
    return (views[0].size[0] // side, views[0].size[1] // side) if views[1:] else (0, 0)
