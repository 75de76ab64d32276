"""A model's config.json, and the files beside it that say how it is quantised."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

from .errors import naming_file
from .folder import CONFIG, config_of
from .reader import Reader
from .safetensors import json_object

Settings: TypeAlias = Mapping[str, Any]

KEY = "quantization_config"
_KEYS = KEY, "compression_config", "quantization", "expert_dtype"
_LANGUAGE_MODELS = "text_config", "llm_config", "language_config", "thinker_config"


class Configs:
    """Those of the weights in one file."""

    def __init__(self, weights: Path) -> None:
        self.path = config_of(weights)
        self.model = read_json(self.path)

    @property
    def quantization(self) -> Settings:
        """Loaders also look in the config of a multimodal model's language model."""
        for config in self.model, *map(self.model.get, _LANGUAGE_MODELS):
            for key in _KEYS:
                if isinstance(config, dict) and isinstance(config.get(key), dict) and config[key]:
                    return without_nulls(config[key])
        return {}

    def beside(self, name: str) -> Settings:
        return read_json(self.path.with_name(name)) if self.beside_exists(name) else {}

    def beside_exists(self, name: str) -> bool:
        """Weights that have a config of their own have nothing to do with the folder's files."""
        return self.path.name == CONFIG and self.path.with_name(name).exists()


def read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with naming_file(path), closing(Reader(path, mapped=False)) as reader:
        return json_object(reader.file.read(reader.size), "it")


def as_json(config: Settings) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()


def unquantised(config: Settings) -> dict[str, Any]:
    rest = {key: value for key, value in config.items() if key not in _KEYS}
    for key in _LANGUAGE_MODELS:
        if isinstance(nested := rest.get(key), dict):
            rest[key] = unquantised(nested)
    return rest


def without_nulls(settings: Settings) -> Settings:
    """Tools write null for a setting that has its default."""
    return {key: value for key, value in settings.items() if value is not None}


def with_dtype(config: Settings, dtype: str) -> dict[str, Any]:
    """Loaders cast the weights to what the config and its parts say."""

    def changed(key: str, value: Any) -> Any:
        if key in ("dtype", "torch_dtype") and isinstance(value, str):
            return dtype
        return with_dtype(value, dtype) if isinstance(value, dict) and key not in _KEYS else value

    return {key: changed(key, value) for key, value in config.items()}


def model_types(config: Settings) -> Iterator[object]:
    """Of the model and of its parts."""
    if "model_type" in config:
        yield config["model_type"]
    for value in config.values():
        if isinstance(value, dict):
            yield from model_types(value)
