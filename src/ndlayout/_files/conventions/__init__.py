"""Quantised checkpoints, read and written by declaration.

A config or a marker picks the convention. Every tensor is then claimed by a weight or known to be
plain, and whatever is neither stops the run.
"""

from pathlib import Path

from ...weights._schemes import split
from ..configs import Configs, Settings
from ..errors import quoted
from ..folder import owns_config
from ..tensors import Contents
from . import bitsandbytes, comfyui, compressed_tensors, gptq, mlx, modelopt, scaled
from .checkpoint import Checkpoint
from .convention import Convention, Writer, method_of

CONVENTIONS = (
    comfyui.COMFYUI,
    mlx.MLX,
    gptq.GPTQ,
    gptq.AWQ,
    gptq.AUTO_ROUND,
    modelopt.MODELOPT,
    compressed_tensors.COMPRESSED_TENSORS,
    bitsandbytes.BITSANDBYTES,
    scaled.FP8,
    scaled.GPT_OSS,
)
_VARIANTS = {"gptq": ("gptq", "gptq"), "gptq_v2": ("gptq", "gptq_v2")}  # with their formats
NAMES = tuple(dict.fromkeys([*(convention.name for convention in CONVENTIONS), *_VARIANTS]))
# With no config, each claims what its names and shapes settle, and refuses what they leave open.
_UNANNOUNCED = (
    bitsandbytes.read,
    compressed_tensors.read_packed,
    gptq.read_unannounced,
    modelopt.read_unannounced,
    scaled.read_gpt_oss,
    scaled.read_unannounced,
)


def recognised(contents: Contents, path: Path, named: str | None) -> Contents:
    """With each weight's tensors as one. `named` serves where nothing announces another."""
    if named is not None and named not in NAMES:
        raise ValueError(f"convention {quoted(named)} is unknown; use one of {', '.join(NAMES)}")
    configs = Configs(path)
    convention, settings = _announced(configs, contents)
    if named and (not convention or convention.name == _VARIANTS.get(named, [named])[0]):
        convention, settings = _named(named, configs, contents)
    checkpoint = Checkpoint(contents, configs.model, settings)
    if not convention and configs.quantization and owns_config(path):
        raise ValueError(
            f"{configs.path.name} names the quantisation method "
            f"{quoted(method_of(configs.quantization))}, which ndlayout does not know. It knows "
            f"{', '.join(entry.name for entry in CONVENTIONS)}; start from the float model"
        )
    for read in [convention.read] if convention else _UNANNOUNCED:
        read(checkpoint)
    return checkpoint.finished()


def writer_of(scheme: str) -> Writer | None:
    family = split(scheme)[0]
    writers = (convention.writer for convention in CONVENTIONS)
    return next((writer for writer in writers if writer and family in writer.families), None)


def _announced(configs: Configs, contents: Contents) -> tuple[Convention | None, Settings | None]:
    for convention in CONVENTIONS:
        if (settings := convention.announced(configs, contents)) is not None:
            return convention, settings
    return None, None


def _named(name: str, configs: Configs, contents: Contents) -> tuple[Convention, Settings]:
    name, format = _VARIANTS.get(name, (name, None))
    convention = next(convention for convention in CONVENTIONS if convention.name == name)
    settings = convention.announced(configs, contents) or {}
    if format:
        settings = {**settings, **dict.fromkeys(gptq.FORMAT_KEYS, format)}
    return convention, settings
