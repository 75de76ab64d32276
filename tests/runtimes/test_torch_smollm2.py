"""The real SmolLM2 as Q4_K_M, packed, against transformers' own decoding of that file."""

import copy
import runpy
import sys

import pytest
import torch
import transformers

import ndlayout as nl
from tests.support.process import ROOT, run_python
from tests.support.runtimes import llama

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def file(f16):
    llama("llama-quantize", f16, path := f16.with_name("Q4_K_M.gguf"), "Q4_K_M")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def dense(file):
    return transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)


def test_the_example_gives_the_decoded_models_tokens(file, dense, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(file.parent), file.name])
    example = runpy.run_path(str(ROOT / "examples/packed_chat.py"))
    assert "The capital of France is Paris." in capsys.readouterr().out
    model, tokenizer = example["model"], example["tokenizer"]
    assert model.lm_head.encoded is model.model.embed_tokens.encoded
    for text in "Once upon a time", "def fibonacci(n):":
        prompt = tokenizer(text, return_tensors="pt") | {"min_new_tokens": 32, "max_new_tokens": 32}
        assert model.generate(**prompt).tolist() == dense.generate(**prompt).tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_weights_take_little_more_than_the_file(file):
    """Measured on a second model, when the libraries and the kernels are in memory already."""
    code = f"""
        import ctypes, gc, re, torch

        def resident():
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            status = open("/proc/self/status").read()
            return np.array(re.findall("Rss(?:Anon|File):(.*)kB", status), int)

        def used():
            model = nl.torch.from_pretrained({str(file)!r})
            model.generate(torch.tensor([[1, 4093, 198]]), min_new_tokens=2, max_new_tokens=2)
            return model

        first, before = used(), resident()
        second = used()
        print(*(resident() - before) * 1024)
    """
    private, mapped = (int(size) / file.stat().st_size for size in run_python(code).split())
    print(f"{private:.3f} of the file is private, and {mapped:.3f} mapped")
    assert mapped > 0.9 and private + mapped <= 1.2


def test_a_lora_step_has_the_dense_models_gradients_and_keeps_no_weight(file, dense):
    import peft

    tokens = torch.randint(49152, (1, 12), generator=torch.Generator().manual_seed(0))
    shapes = {tuple(sorted(p.shape)) for p in dense.parameters() if p.ndim == 2}

    def step(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model, saved = peft.get_peft_model(model, config), []
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name, parameter in trained.items():
            torch.nn.init.normal_(parameter, std=0.01, generator=seeded(name))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        gradients = {name: parameter.grad for name, parameter in trained.items()}
        torch.optim.SGD(trained.values(), 0.01).step()
        assert model(tokens, labels=tokens).loss < loss
        return gradients, sum(tuple(sorted(tensor.shape)) in shapes for tensor in saved)

    def seeded(name):
        return torch.Generator().manual_seed(sum(name.encode()))

    ours, kept = step(nl.torch.from_pretrained(file))
    expected, dense_kept = step(copy.deepcopy(dense))
    assert kept == 0 and dense_kept > 200
    assert ours.keys() == expected.keys() and len(ours) == 30 * 7 * 2
    errors = [float((ours[name] - g).norm() / g.norm()) for name, g in expected.items()]
    print(f"the largest relative error of a gradient is {max(errors):.1e}")
    assert max(errors) < 2**-12 * 30  # that of one product, for each block
