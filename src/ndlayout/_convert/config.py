"""Writes the config.json that goes with a conversion's output."""

from pathlib import Path

from .._dtypes import DType
from .._files.configs import KEY, Configs, Settings, as_json, read_json, unquantised, with_dtype
from .._files.folder import CONFIG, config_of, overlap, owns_config, private_config
from .._files.journal import entry_of
from .._files.transaction import Transaction
from .folders import DESCRIPTIONS

_LOADERS_DTYPES = "float16", "bfloat16", "float32"
_UNPACKED_TO_BFLOAT16 = "mxfp4", "mxfp8", "nvfp4"


def updated(config: Settings, settings: Settings | None, dtype: DType | None) -> Settings:
    """`settings` take the place of all that it says of quantisation, unless they are None."""
    config = config if settings is None else unquantised(config) | dict(settings)
    if dtype is None or dtype.name not in _LOADERS_DTYPES:
        return config
    if "model_type" in config and not (config.get("dtype") or config.get("torch_dtype")):
        config = {**config, "dtype": dtype.name}
    return with_dtype(config, dtype.name)


def needs_bfloat16(config: Settings) -> bool:
    """transformers unpacks some of compressed-tensors' formats to that, whatever the model's is."""
    settings = config.get(KEY)
    if not isinstance(settings, dict) or settings.get("quant_method") != "compressed-tensors":
        return False
    groups = [settings, *(settings.get("config_groups") or {}).values()]
    formats = (group.get("format") for group in groups if isinstance(group, dict))
    return any(str(format).startswith(_UNPACKED_TO_BFLOAT16) for format in formats)


def write(transaction: Transaction, path: Path, config: Settings, is_requantised: bool) -> None:
    with transaction.draft(path) as file:
        file.write(as_json(config))
    if is_requantised and path.name == CONFIG:
        for name in DESCRIPTIONS:
            transaction.remove(path.with_name(name))


def beside_file(
    transaction: Transaction,
    source: Path,
    destination: Path,
    settings: Settings | None,
    dtype: DType | None,
) -> Path | None:
    """For an output that is one file or index. A config.json that is another's stays as it is."""
    path, configs = config_of(destination), Configs(source)
    present = read_json(path)
    config = updated(configs.model or present, settings, dtype)
    same_folder = entry_of(destination).parent == entry_of(source).parent
    described = [name for name in DESCRIPTIONS if configs.beside_exists(name)]
    if config == present and not described:
        return None
    is_anothers = not overlap(source, destination) and (
        same_folder or _but_dtype(unquantised(present)) != _but_dtype(unquantised(config))
    )
    if (present and is_anothers) or not owns_config(destination):
        path = private_config(destination)
    write(transaction, path, config, settings is not None)
    if settings is None and path.name == CONFIG and not same_folder:
        for name in described:
            transaction.copy(source.with_name(name), destination.with_name(name))
    return path


def _but_dtype(config: Settings) -> Settings:
    return with_dtype({**config, "dtype": ""}, "")
