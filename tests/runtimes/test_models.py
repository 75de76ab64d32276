"""A whole model that we encoded, run by llama.cpp and by transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.command import run
from tests.support.divergence import TECHNICAL as TEXT
from tests.support.runtimes import llama


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for path in tmp_path.rglob("*.*"):  # pytest would keep gigabytes
        path.unlink()


def perplexity(path, chunks):
    Path("text").write_text(TEXT, "utf-8")
    output = llama("llama-perplexity", "-m", path, "-f", "text", "--chunks", chunks)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1])


def types_of(path):
    """Read from llama.cpp's own report, which is far quicker than the `gguf` package."""
    return sorted(
        re.findall(
            r"- type +(\w+): +(\d+) tensors", llama("llama-quantize", "--dry-run", path, "COPY")
        )
    )


def test_the_command_writes_what_llama_quantize_does(f16):
    run(f"convert {f16} ours.gguf --encode gguf:Q4_0")
    llama("llama-quantize", f16, "theirs.gguf", "Q4_0")
    run("compare ours.gguf theirs.gguf --atol 0 --rtol 0")
    assert types_of("ours.gguf") == types_of("theirs.gguf") != []
    assert perplexity("ours.gguf", 1) == perplexity("theirs.gguf", 1) < 40


def test_rows_that_do_not_fit_a_type_fall_back_as_in_llama_quantize(f16):
    run(f"convert {f16} ours.gguf --encode gguf:Q4_K")
    assert dict(types_of("ours.gguf")) == {"f32": "61", "q4_K": "30", "q5_0": "180", "q8_0": "1"}
    assert perplexity("ours.gguf", 1) < 1.2 * perplexity(f16, 1)


def logits(folder, tokens, dtype):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not any(report.values()), report
    if getattr(loaded, "is_loaded_in_4bit", False):
        loaded.dequantize()  # its own product rounds in another way on each CPU
    with torch.no_grad():
        return loaded(tokens).logits.float().numpy()


@pytest.mark.parametrize(
    "scheme",
    [
        "compressed-tensors:bits=4,group=64",
        "compressed-tensors:bits=4,group=128,sym=0",
        "compressed-tensors:bits=8,group=-1",
        "fp8",
        "fp8:block=channel",
        "fp8:block=128x128",
        "mxfp4",
        "nvfp4",
        "bnb:nf4",
    ],
)
def test_transformers_computes_with_the_values_that_we_decode(model, scheme):
    run(f"convert {model} encoded --encode {scheme}")
    dtype = "bfloat16" if re.search("fp4|nf4", scheme) else "float32"  # what it unpacks them to
    run(f"convert encoded decoded --decode --dtype {dtype}")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json"))
    tokens = torch.tensor([tokenizer.encode(TEXT[:200])])
    np.testing.assert_array_equal(*(logits(side, tokens, dtype) for side in ("encoded", "decoded")))
