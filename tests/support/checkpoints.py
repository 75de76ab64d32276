"""Small checkpoints, as another tool would write them."""

import json
from pathlib import Path

import ndlayout as nl

MLP = "model.layers.0.mlp"
UP, GATE, DOWN = (f"{MLP}.{name}_proj" for name in ("up", "gate", "down"))


def write(tensors, quantization=None, folder="in", metadata=None, **config):
    """With `config=None`, it has no config.json."""
    Path(folder).mkdir(exist_ok=True)
    nl.save(f"{folder}/model.safetensors", tensors, metadata=metadata)
    if config.pop("config", True):
        config = {"model_type": "llama"} | config
        config |= {"quantization_config": quantization} if quantization else {}
        Path(folder, "config.json").write_text(json.dumps(config))


def layers(parts, *modules):
    return {f"{module}.{key}": part for module in modules or [DOWN] for key, part in parts.items()}


def settings(path="out/config.json"):
    return json.loads(Path(path).read_text()).get("quantization_config")


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
