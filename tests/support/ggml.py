"""GGUF's block types by how they are encoded, and weights that are hard on a search."""

import numpy as np

from .weights import EXACT, SEARCHED

ROUNDED = [*EXACT, "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "NVFP4"]
GRIDS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
READ_ONLY = [*GRIDS, "Q8_1", "Q8_K"]
TYPES = ROUNDED + SEARCHED + READ_ONLY
# conda-forge's ggml has no Q2_0, and no ggml has a function that decodes Q8_1.
IN_GGML = [type for type in TYPES if type not in ("Q2_0", "Q8_1")]


def structured(shape=(32, 1024)):
    """By name, float32 weights that are far from a normal distribution."""
    rng = np.random.default_rng(0)
    normal, by_row = rng.standard_normal(shape), rng.uniform(0.01, 0.1, (shape[0], 1))
    groups = normal.reshape(-1, 128)
    step = np.ptp(groups, axis=1, keepdims=True) / 15
    weights = {
        "ternary": rng.integers(-1, 2, shape) * by_row,
        "int4": rng.integers(-8, 8, shape) * by_row,
        "int4 in groups": (np.rint(groups / step) * step).reshape(shape),
        "near 1": 1 + 0.003 * normal,
        "near -30": -30 + normal,
        "an offset for each row": rng.standard_normal(by_row.shape) + 0.05 * normal,
        "positive": abs(normal),
        "negative": -abs(normal),
        "rectified": np.maximum(normal, 0),
        "sparse": normal * (rng.random(shape) < 0.1),
        "pruned": normal * (abs(normal) > 1.3),
    }
    return {name: x.astype("f4") for name, x in weights.items()}
