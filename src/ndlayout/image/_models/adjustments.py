"""What a family's own keys mean, said in the usual ones. Each changes a config in place."""

import math

from .config import Config, Refused, as_edges

_DISAGREE = "transformers' two back ends disagree on it"


def pixel_budget(config: Config) -> None:
    for key, edge in ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"):
        if config[key] is not None:
            config["size"] = config.size | as_edges(key, {edge: config[key]}, False)


def longest_edge(config: Config) -> None:
    """Old configs have one number for the shortest edge, and `max_size` for the longest."""
    if isinstance(config.stated.get("size"), int):
        longest = config.stated.get("max_size", 1333)
        edges = {"shortest_edge": config.stated["size"], "longest_edge": longest}
        config["size"] = as_edges("size", edges, False)
    elif config.overrides.get("max_size") is not None:
        config["size"] |= as_edges("max_size", {"longest_edge": config.max_size}, False)
    if "do_pad" not in config.stated:
        config["do_pad"] = config.stated.get("pad_and_return_pixel_mask", True)


def always_padded(config: Config) -> None:
    if config.max_size is not None and not isinstance(config.stated.get("size"), dict):
        config["size"] |= as_edges("max_size", {"longest_edge": config.max_size}, False)
    config["do_pad"] = True


def convnext(config: Config) -> None:
    if config.do_center_crop:
        raise Refused("crop_pct", config.crop_pct, "it needs a shortest_edge and no crop")
    if config.do_resize:
        (edge,) = config.edges("size", "shortest_edge")
        config["size"] = config["crop_size"] = {"height": edge, "width": edge}
        if edge < 384:  # from there on it stretches
            config.update(size={"shortest_edge": int(edge / config.crop_pct)}, do_center_crop=True)


def poolformer(config: Config) -> None:
    if config.stated.get("crop_pct", 1) is None:
        return
    sides = config.size.keys() & {"shortest_edge"} or ("height", "width")
    scaled = [int(side / config.crop_pct) for side in config.edges("size", *sides)]
    config["size"] = as_edges("size", scaled if len(set(scaled)) > 1 else scaled[0], False)


def levit(config: Config) -> None:
    if "shortest_edge" in config.size:
        config["size"] = {"shortest_edge": int(256 / 224 * config.size["shortest_edge"])}


def bridgetower(config: Config) -> None:
    if config.do_center_crop:
        (edge,) = config.edges("crop_size", "shortest_edge")
        config["crop_size"] = {"height": edge, "width": edge}


def efficientnet(config: Config) -> None:
    if config.rescale_offset:
        raise Refused("rescale_offset", True, _DISAGREE)
    if config.include_top:  # it divides by the std again
        mean, std = (config.image_mean, config.image_std) if config.do_normalize else (0, 1)
        stds = [s if isinstance(s, list) else [s] * 3 for s in (std, config.image_std)]
        config.update(
            do_normalize=True, image_mean=mean, image_std=list(map(math.prod, zip(*stds)))
        )


def pixtral(config: Config) -> None:
    if config.do_center_crop:
        raise Refused("do_center_crop", True, _DISAGREE)
    config["patch_size"] = as_edges("patch_size", config.patch_size, True)


def vilt(config: Config) -> None:
    if config.stated.get("size_divisor", 1) is None:
        raise Refused("size_divisor", None, _DISAGREE)


def pinpoints(config: Config) -> None:
    points = config.image_grid_pinpoints
    if not points or not isinstance(points, list) or not all(isinstance(p, list) for p in points):
        raise Refused("image_grid_pinpoints", points, "it must be a list of [height, width]")
    for point in points:
        as_edges("image_grid_pinpoints", point, True)
