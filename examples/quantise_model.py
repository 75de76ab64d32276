"""Quantises a real language model, checks each layer, and generates text with the result.

It needs the `transformers` extra, `accelerate` and `compressed-tensors`, and downloads 270 MB.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

import ndlayout as nl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def answer(folder: Path) -> str:
    """Nothing here knows of ndlayout, or that the model may be quantised."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    (tokens,) = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main(output: Path, scheme: str = "compressed-tensors:bits=4,group=32") -> None:
    original = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    print(nl.weights.convert(original, output, encode=scheme), flush=True)

    compare = [sys.executable, "-m", "ndlayout", "compare", output, original, "--min-sqnr", "15"]
    if subprocess.run(compare).returncode:
        raise SystemExit(f"{scheme} is too coarse for this model.")

    print(QUESTION)
    print("Original:", answer(original))
    print("Quantised:", answer(output))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, nargs="?", default="smollm2-quantised")
    parser.add_argument("--scheme", default=argparse.SUPPRESS, help="such as bnb:nf4 or fp8")
    main(**vars(parser.parse_args()))
