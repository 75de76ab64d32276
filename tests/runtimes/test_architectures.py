"""Whole models through `convert` and into transformers: each loads and is right, or is refused."""

import json

import numpy as np
import pytest
import torch

import ndlayout as nl
import tests.support.runtimes  # noqa: F401  # GPTQ's and AWQ's loader
from tests.runtimes import architectures
from tests.runtimes.architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore")

# With the largest error of the logits beside the float model's, relative to their norm. Tiny random
# models amplify the error of their weights, which is 0.1 in four bits, up to five times.
SCHEMES = {
    "bnb:nf4": 0.6,
    "bnb:fp4": 0.5,
    "bnb:int8": 0.06,
    "compressed-tensors": 0.5,
    "compressed-tensors:bits=8,group=-1,sym=0": 0.03,
    "int8": 0.06,
    "fp8:block=channel": 0.16,
    "mxfp8": 0.16,
    "mxfp4": 0.5,
    "nvfp4": 0.5,
    "gptq": 0.5,
    "awq": 0.5,
}
IN_BFLOAT16 = "bnb:nf4", "bnb:fp4", "bnb:int8", "mxfp8", "mxfp4", "nvfp4"  # their loaders need it
PACKED = [scheme for scheme in SCHEMES if scheme.startswith("compressed") or scheme[2:] == "fp4"]
NOT_FOR_EXPERTS = [PACKED[1], "int8", "mxfp8", "nvfp4"], "experts only if"
# All others must load.
REFUSED = {
    **dict.fromkeys(["mixtral", "qwen2-moe", "qwen3-moe", "deepseek-v4"], NOT_FOR_EXPERTS),
    **dict.fromkeys(["whisper", "vit"], (["gptq"], "only for models of text")),
    "clip": (["gptq"], r"reads its \.weight"),
    "gpt2": ([*PACKED, "int8", "fp8:block=channel", "mxfp8", "awq"], r"stored as \(in, out\)"),
    "siglip": ([*PACKED, "gptq"], r"reads its \.weight"),
    "t5": ([*PACKED, "gptq", "awq"], r"reads its \.weight"),
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request, tmp_path_factory):
    folder = architectures.save(request.param, tmp_path_factory.mktemp("float"))
    return (
        request.param,
        folder,
        architectures.logits(request.param, architectures.load(folder).model),
    )


def error(logits, reference):
    return np.linalg.norm(logits - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_loads_and_computes_what_we_decode_or_is_refused(model, scheme, tmp_path):
    name, folder, exact = model
    encoded, decoded = tmp_path / "encoded", tmp_path / "decoded"
    refused, reason = REFUSED.get(name, ([], ""))
    if scheme in refused:
        with pytest.raises(ValueError, match=reason):
            nl.weights.convert(folder, encoded, encode=scheme)
        assert not encoded.exists()
        return
    nl.weights.convert(folder, encoded, encode=scheme)
    nl.weights.convert(encoded, decoded, decode=True)
    dtype = torch.bfloat16 if scheme in IN_BFLOAT16 else torch.float32
    loaded, plain = architectures.load(encoded, dtype), architectures.load(decoded)
    assert not (loaded.missing or loaded.unexpected or plain.missing or plain.unexpected)
    theirs, ours = (architectures.logits(name, one.model) for one in (loaded, plain))
    # The loaders compute in 16 bits, or round the activations. A router may then choose otherwise.
    assert error(theirs, ours) < (0.15 if name == "deepseek-v4" else 0.06)
    assert 0 < error(theirs, exact) < SCHEMES[scheme]


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("llama4", "awq"),
        ("dinov2", "awq"),
        ("llava", "gptq"),
        ("mamba2", "fp8"),
        ("rwkv", "awq"),
        ("rwkv", "bnb:nf4"),
        ("switch", "bnb:nf4"),
    ],
)
def test_an_odd_architecture_loads_in_its_own_dtype(name, scheme, tmp_path):
    folder, decoded = architectures.save(name, tmp_path / "model"), tmp_path / "decoded"
    nl.weights.convert(folder, folder, encode=scheme)
    nl.weights.convert(folder, decoded, decode=True)
    loaded, plain = architectures.load(folder, "auto"), architectures.load(decoded)
    assert not (loaded.missing or loaded.unexpected)
    assert error(*(architectures.logits(name, one.model) for one in (loaded, plain))) < 0.06


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("stated", [{}, {"dtype": "float32"}, {"torch_dtype": "float16"}])
def test_the_config_names_the_dtype_that_the_loader_unpacks_to(scheme, stated, tmp_path):
    folder = architectures.save("bert", tmp_path, torch.float32)
    exact = architectures.logits("bert", architectures.load(folder).model)
    config = json.loads((folder / "config.json").read_bytes())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config | stated))
    for options in {"encode": scheme}, {"dtype": "float16"}:
        assert "dtype is bfloat16" in repr(nl.weights.convert(folder, folder, **options))
        theirs = architectures.logits("bert", architectures.load(folder, "auto").model)
        assert error(theirs, exact) < SCHEMES[scheme]


@pytest.mark.parametrize(
    ("name", "scheme", "reason"),
    [
        ("dinov2", "fp8", "the rule that splits"),
        ("dinov2", "nvfp4", "bnb:nf4 fits this model"),
        ("falcon", "bnb:nf4", "it is a FalconLinear"),
    ],
)
def test_an_odd_architecture_is_refused(name, scheme, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        nl.weights.convert(architectures.save(name, tmp_path), tmp_path / "out", encode=scheme)
    assert not (tmp_path / "out").exists()
