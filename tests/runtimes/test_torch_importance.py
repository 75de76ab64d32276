"""`importance` against llama-imatrix, and for experts against their routers' choices."""

import gguf
import numpy as np
import pytest
import torch
import transformers

import ndlayout as nl
from tests.runtimes import architectures
from tests.runtimes.test_torch_models import TOKENS, dense_of, write_gguf
from tests.support.runtimes import llama

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = " ".join(f"On day {n}, the river rose by {n * n} inches." for n in range(12))
CHUNK = 32


def entries(path):
    """Each weight's mean squares and counts."""
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    counts = {name: tensors[f"{name}.counts"].reshape(-1, 1) for name in names}
    return {n: (tensors[f"{n}.in_sum2"] / np.maximum(c, 1), c.ravel()) for n, c in counts.items()}


def saved(model, batches, folder):
    nl.torch.importance(model, batches).save(folder / "ours.gguf")
    return entries(folder / "ours.gguf")


def test_it_is_llama_imatrixs_and_llama_quantize_takes_it(model, f16, tmp_path):
    (text := tmp_path / "text").write_text(TEXT)
    options = "--chunks", 2, "-c", CHUNK, "-b", CHUNK, "--process-output", "--no-ppl"
    llama("llama-imatrix", "-m", f16, "-f", text, "-o", tmp_path / "theirs.gguf", *options)
    tokens = transformers.AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    dense = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ours = saved(dense, tokens.split(CHUNK, 1)[:2], tmp_path)
    theirs = entries(tmp_path / "theirs.gguf")
    blocks = {name for name in theirs if name.startswith("blk.")}
    assert ours.keys() == blocks | {"output.weight"} and len(blocks) == 30 * 7
    for name in blocks:
        (squares, counts), (expected, their_counts) = ours[name], theirs[name]
        assert counts == their_counts == 2 * CHUNK
        # llama.cpp rounds activations to float16.
        assert np.median(abs(squares / expected - 1)) < 2e-3, name
        assert np.linalg.norm(squares - expected) < 2e-2 * np.linalg.norm(expected), name

    output = tmp_path / "q.gguf"
    log = llama("llama-quantize", "--imatrix", tmp_path / "ours.gguf", f16, output, "Q8_0")
    assert "loaded 211 importance matrix entries" in log
    assert "did not find weights for blk" not in log
    assert "did not find weights for token_embd" in log  # which shows that it would say so
    output.unlink()


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_each_expert_has_the_tokens_that_are_routed_to_it(name, tmp_path):
    model, calls = architectures.build(name, torch.float32), []
    experts, mask = model.model.layers[1].mlp.experts, torch.ones_like(TOKENS)
    mask[:, 20:] = 0
    batch = {"input_ids": TOKENS, "attention_mask": mask}
    with experts.register_forward_pre_hook(lambda _, args: calls.append(args)), torch.no_grad():
        model(**batch)
    x, chosen = (tensor[:20] for tensor in calls[0][:2])
    squares, file = nl.torch.importance(model, [batch]), saved(model, [batch], tmp_path)
    up, down = (squares[f"model.layers.1.mlp.experts.{p}_proj"] for p in ("gate_up", "down"))

    # With this projection down, an expert's result starts with that projection's input.
    width = down.shape[1]
    experts.down_proj.data[:] = torch.eye(*experts.down_proj.shape[1:])
    if experts.has_bias:
        experts.down_proj_bias.data.zero_()
    for expert in range(len(up)):
        routed = x[[expert in row for row in chosen.tolist()]]
        assert file["blk.1.ffn_down_exps.weight"][1][expert] == len(routed)
        if not len(routed):
            assert not (up[expert].any() or down[expert].any())
            continue
        only = torch.full((len(routed), 1), expert)
        hidden = experts(routed, only, torch.ones(only.shape)).detach()[:, :width]
        np.testing.assert_allclose(up[expert], routed.square().mean(0), 1e-4)
        np.testing.assert_allclose(down[expert], hidden.square().mean(0), 1e-3)
    for part, values in {"gate": up, "up": up, "down": down}.items():
        np.testing.assert_allclose(file[f"blk.1.ffn_{part}_exps.weight"][0], values, 1e-6)


@pytest.mark.parametrize("architecture", ["gpt2", "phi3", "qwen3moe", "qwen35"])
def test_a_packed_model_has_the_dense_ones_under_its_files_names(architecture, tmp_path):
    path, batches = write_gguf(tmp_path / "m.gguf", architecture), [TOKENS[:, :1]]
    models = nl.torch.from_pretrained(path), dense_of(path)
    ours, dense = (saved(model, batches, tmp_path) for model in models)
    weights = {n: w for n, w in nl.load(path, weights=True).items() if hasattr(w, "scheme")}
    assert ours.keys() == dense.keys() >= {name for name in weights if name.startswith("blk.")}
    for name, (squares, counts) in ours.items():
        assert np.linalg.norm(squares - dense[name][0]) <= 1e-2 * np.linalg.norm(squares)
        assert squares.any(1).tolist() == (counts > 0).tolist()  # one token leaves experts unused
        if name in weights:
            assert squares.shape[1] == weights[name].shape[-1]
    if architecture == "qwen35":
        order = models[0].state_dict()["model.layers.0.linear_attn.out_proj.input_order"]
        in_folder = ours["model.layers.0.linear_attn.out_proj.weight"][0]
        assert np.array_equal(ours["blk.0.ssm_out.weight"][0], in_folder[:, order])


def test_convert_and_pack_use_it_alike(tmp_path):
    source, scheme = architectures.save("llama", tmp_path / "float"), "compressed-tensors:group=32"
    model = architectures.load(source, torch.bfloat16).model
    (squares := nl.torch.importance(model, [TOKENS])).save(path := tmp_path / "i.gguf")
    nl.weights.convert(source, folder := tmp_path / "packed", encode=scheme, imatrix=path)
    converted, packed = (
        each.model.layers[1].mlp.down_proj.weight.float()
        for each in (
            nl.torch.from_pretrained(folder),
            nl.torch.pack(model, scheme, importance=squares),
        )
    )
    assert (converted == packed).float().mean() > 0.99  # the file has float32
