"""mlx-lm converts and loads, and MLX decodes. The names are those of mlx-lm's float model."""

from functools import partial

import numpy as np
import torch

from .folders import float_folder, with_weights


def mlx(folder, architecture="llama", **options):
    import mlx.core as mx
    from mlx_lm import convert, utils

    folder.rmdir()  # it refuses one that exists
    with float_folder(architecture) as source:
        convert(str(source), folder, quantize=True, **options)
    model, _ = utils.load_model(folder)
    model.set_dtype(mx.float32)
    weights = {}
    for name, module in model.named_modules():
        if "scales" in module:
            parts = module.weight, module.scales, module.get("biases")
            weight = mx.dequantize(
                *parts, module.group_size, module.bits, module.mode, dtype=mx.float32
            )
            weights[name] = torch.tensor(np.array(weight))
    return with_weights(folder, weights)


def _widths(name, _):
    if name.endswith("down_proj"):
        return {"bits": 8, "group_size": 32}
    return not name.endswith("o_proj")


WRITERS = {
    **{f"mlx-{bits}-bits": partial(mlx, q_bits=bits) for bits in (2, 3, 4, 5, 6, 8)},
    **{f"mlx-{mode}": partial(mlx, q_mode=mode) for mode in ("mxfp4", "nvfp4", "mxfp8")},
    "mlx-mixed": partial(mlx, architecture="llama-tied", quant_predicate=_widths),
    "mlx-experts": partial(mlx, architecture="mixtral"),
}
