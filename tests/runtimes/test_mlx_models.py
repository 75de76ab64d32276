"""Whole models that we encoded, run by mlx-lm."""

import numpy as np
import pytest
import torch

import ndlayout as nl
from tests.runtimes import architectures

mx = pytest.importorskip("mlx.core")
pytestmark = pytest.mark.filterwarnings("ignore")

SCHEMES = "mlx", "mlx:bits=3,group=32", "mlx:bits=8", "mlx:mxfp4", "mlx:mxfp8", "mlx:nvfp4"
MODELS = "llama-tied", "phi3", "qwen3-moe", "mixtral", "mamba"
# mlx-lm needs these, which the hub's configs have and transformers no longer writes.
EARLIER_KEYS = {"num_experts": 4, "rope_theta": 10000.0}


def logits(folder):
    from mlx_lm.utils import load_model

    model, _ = load_model(folder, model_config=EARLIER_KEYS)  # which is strict about names
    return np.array(model(mx.arange(3, 27)[None]).astype(mx.float32))


@pytest.mark.parametrize(
    ("name", "scheme"), [*(("llama", s) for s in SCHEMES), *((name, "mlx") for name in MODELS)]
)
def test_mlx_lm_computes_what_we_decode(name, scheme, tmp_path):
    folder = architectures.save(name, tmp_path / "float", torch.float32)
    nl.weights.convert(folder, tmp_path / "mlx", encode=scheme)
    nl.weights.convert(tmp_path / "mlx", tmp_path / "decoded", decode=True)
    np.testing.assert_allclose(logits(tmp_path / "mlx"), logits(tmp_path / "decoded"), atol=1e-4)
