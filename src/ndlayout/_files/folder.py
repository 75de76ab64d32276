"""What the files of a model's folder have to do with each other."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from . import sharded
from .journal import entry_of

CONFIG = "config.json"
# The weights that loaders take config.json to describe. A variant, such as .fp16, is another's.
_MODEL = re.compile(r"(model|diffusion_pytorch_model)\.safetensors(\.index\.json)?")
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin", re.I | re.S)


def overlap(first: Path, second: Path) -> bool:
    """Whether they, or their shards, are one file under any names."""
    return bool(_identities(sharded.files_of(first)) & _identities(sharded.files_of(second)))


def index_of(path: Path) -> Path | None:
    """The index beside it that has it as a shard."""
    indexes = (
        path.with_name(name) for name in _siblings(path) if sharded.INDEX_NAME.fullmatch(name)
    )
    return next((index for index in indexes if path in sharded.files_of(index)[1:]), None)


def private_config(path: Path) -> Path:
    """Where the config of weights goes if config.json describes others."""
    stem = f"{sharded.stem(path)}.index" if sharded.INDEX_NAME.fullmatch(path.name) else path.stem
    return path.with_name(f"{stem}.{CONFIG}")


def config_of(path: Path) -> Path:
    """The config to read for these weights."""
    private = private_config(path)
    return private if private.exists() else path.with_name(CONFIG)


def owns_config(path: Path) -> bool:
    """Whether config.json is about these weights: by their name, or since there are no others."""
    if model := _MODEL.fullmatch(path.name):  # loaders prefer the single file to an index
        return not (model[2] and path.with_name(f"{model[1]}.safetensors").exists())
    files = {entry_of(file).name for file in sharded.files_of(path)}
    return all(name in files for name in _siblings(path) if _WEIGHTS.fullmatch(name))


def check_fit_for_gguf(path: Path, metadata: Collection[str]) -> None:
    """Loose tensors are. A model would lack the settings and the names that llama.cpp needs."""
    if (
        _MODEL.fullmatch(path.name)
        and config_of(path).exists()
        and "general.architecture" not in metadata
    ):
        raise ValueError(
            f"{os.fspath(path)!r} is a model, and llama.cpp could not run its tensors alone; use "
            "llama.cpp's convert_hf_to_gguf.py first, or add --extract for only the tensors"
        )


def _siblings(path: Path) -> list[str]:
    return sorted(os.listdir(path.parent))


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    statuses = (path.stat() for path in paths if os.path.exists(path))
    return {(status.st_dev, status.st_ino) for status in statuses}
