"""Mixtures and sizes, against llama-quantize's files and llama.cpp's measure of divergence."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import ndlayout as nl
from ndlayout._convert.mixtures import _NAMED
from ndlayout._files import imatrix
from ndlayout.weights import convert
from tests.support.divergence import Reference
from tests.support.runtimes import llama

pytestmark = pytest.mark.usefixtures("in_own_folder")

OF_TYPES = "Q2_K Q6_K IQ4_XS IQ4_NL Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 TQ1_0 TQ2_0"
# The width, the heads of keys, the experts, and whether the output layer is the embedding.
MODELS = {"usual": (256, 8, 0, False), "narrow": (96, 2, 0, True), "experts": (256, 2, 8, False)}


def write_model(width, key_heads, experts, is_tied, blocks=16):
    """Its weights have few rows, which llama-quantize does not mind."""
    rng, stack = np.random.default_rng(0), ((experts,), "_exps") if experts else ((), "")
    shapes = {f"attn_{part}": (2, width) for part in ("q", "k", "v", "output")}
    shapes |= {f"ffn_{part}{stack[1]}": (*stack[0], 2, 256) for part in ("up", "gate", "down")}
    shapes = {f"blk.{n}.{name}.weight": it for n in range(blocks) for name, it in shapes.items()}
    if is_tied:  # as in a hybrid, some blocks have no feed-forward layer
        shapes = {n: it for n, it in shapes.items() if not re.match(r"blk\.[1-6]\.ffn", n)}
    sums = {name: rng.random((np.prod(it[:-2], dtype=int), it[-1])) for name, it in shapes.items()}
    imatrix.write("imatrix.gguf", {name: (it, [1] * len(it)) for name, it in sums.items()}, 1, 1)
    shapes |= {f"{name}.weight": (8, width) for name in ["token_embd", "output"][: 2 - is_tied]}
    tensors = {name: rng.standard_normal(shape).astype("f2") for name, shape in shapes.items()}
    numbers = {"block_count": blocks, "context_length": 8, "embedding_length": width}
    numbers |= {"attention.head_count": 8, "attention.head_count_kv": key_heads}
    numbers |= {"expert_count": experts, "expert_used_count": min(experts, 2)}
    metadata = {f"llama.{key}": np.uint32(number) for key, number in numbers.items()}
    metadata |= {"llama.attention.layer_norm_rms_epsilon": np.float32(1e-5)}
    tensors["output_norm.weight"] = np.ones(width, "f4")
    nl.save("in.gguf", tensors, metadata={"general.architecture": "llama", **metadata})


def described(path):
    file = gguf.GGUFReader(path)
    label = file.get_field("general.file_type").contents()
    return {"label": label} | {it.name: (it.tensor_type.name, it.n_bytes) for it in file.tensors}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_each_mixture_has_llama_quantizes_types(model, weighted):
    write_model(*MODELS[model])
    importance = "imatrix.gguf" if weighted else None
    options = ("--imatrix", importance) if weighted else ()
    for name in *_NAMED, *OF_TYPES.split():
        if weighted or name != "Q2_K_S":  # which llama-quantize refuses
            llama("llama-quantize", *options, "in.gguf", "theirs.gguf", name)
            convert("in.gguf", "ours.gguf", encode=f"gguf:{name}", imatrix=importance)
            assert described("ours.gguf") == described("theirs.gguf"), name


@pytest.fixture(scope="module")
def reference(f16, tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("reference")
    yield Reference(f16, folder, chunks=getattr(request, "param", 4))
    (folder / "logits").unlink()


def assert_as_good_as_llama_quantizes(reference, mixture, weighted):
    theirs = reference.divergence(reference.quantize(path := Path("q.gguf"), mixture, weighted))
    size, importance = path.stat().st_size, reference.imatrix if weighted else None
    convert(reference.model, path, encode=f"gguf:{mixture}", imatrix=importance)
    assert abs(path.stat().st_size - size) < 1000  # the metadata differs
    assert reference.divergence(path) <= 1.03 * theirs
    path.unlink()


@pytest.mark.parametrize(
    ("mixture", "weighted"), [("Q2_K", False), ("Q2_K", True), ("Q4_K_M", True)]
)
def test_a_mixture_diverges_no_more_than_llama_quantizes(reference, mixture, weighted):
    assert_as_good_as_llama_quantizes(reference, mixture, weighted)


def test_a_size_beats_the_preset(reference):
    theirs = reference.divergence(reference.quantize(path := Path("q.gguf"), "Q4_K_S", True))
    convert(reference.model, path, size=(size := path.stat().st_size), imatrix=reference.imatrix)
    assert path.stat().st_size <= size and reference.divergence(path) <= 0.75 * theirs
    path.unlink()


@pytest.mark.parametrize("reference", [16], indirect=True)
def test_a_mixture_that_is_too_close_for_a_short_text_to_tell(reference):
    assert_as_good_as_llama_quantizes(reference, "Q4_K_M", weighted=False)
