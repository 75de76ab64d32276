"""What the writers share."""

import contextlib
import json
import tempfile
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

from tests.runtimes import architectures


def read(folder):
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors |= safetensors.torch.load_file(path)
    return {name: tensor.clone() for name, tensor in tensors.items()}  # the file may be replaced


def store(folder, tensors, **metadata):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"} | metadata)


@contextlib.contextmanager
def editing(path):
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content, indent=2))


@contextlib.contextmanager
def float_folder(architecture, dtype=torch.bfloat16):
    """With a tokenizer. It is the working directory too, since some tools leave logs there."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        source = architectures.save(architecture, Path(folder, "float"), dtype)
        words = {f"w{number}": number for number in range(architectures.VOCABULARY)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w3"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="w0", bos_token="w1", eos_token="w2"
        ).save_pretrained(source)
        yield source


def with_weights(folder, weights):
    """The folder's tensors, where each layer in `weights` has only that weight and its bias."""
    assert weights
    prefixes = tuple(f"{layer}." for layer in weights)
    plain = {
        name: tensor
        for name, tensor in read(folder).items()
        if not name.startswith(prefixes) or name.endswith(".bias")
    }
    return plain | {f"{layer}.weight": weight for layer, weight in weights.items()}


def layers(tensors, suffix):
    """For each layer that has a tensor with this suffix, its tensors by their suffixes."""
    return {
        layer: {
            name.removeprefix(f"{layer}."): tensor
            for name, tensor in tensors.items()
            if name.startswith(f"{layer}.")
        }
        for layer, _, last in (name.rpartition(".") for name in tensors)
        if last == suffix
    }
