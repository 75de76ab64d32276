"""`from_pretrained`: finds a checkpoint's files, and builds its model without any weights."""

import copy
import glob
import os
import re
import stat
import warnings
from pathlib import Path
from typing import Any

import torch

from .. import _files
from .._convert.folders import weights_in
from .._files.configs import unquantised
from .._files.tensors import Contents
from ._layers import check_activations
from ._packed import SCHEME
from ._packing import listed

_OF_THE_HUB = "cache_dir", "force_download", "local_files_only", "revision", "token"


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    activations: str | None = None,
    convention: str | None = None,
    **options: Any,
) -> Any:
    """A transformers model whose quantised weights stay packed, and mapped from their files.

    `path` is a .gguf file, a folder, or a name on the Hugging Face hub. `gguf_file` names a file in
    either of the last two. `convention` names that of a folder whose config does not. `options` are
    transformers' own: `dtype`, `config`, settings of the config, `attn_implementation`, those of
    the hub, and a `device_map` that is one device. The setting `architectures` chooses the head.
    """
    try:
        from . import _filling, _gguf_config, _naming
    except ImportError as error:
        raise ImportError(
            f"from_pretrained needs ndlayout's `transformers` extra; install it ({error})"
        ) from None
    check_activations("from_pretrained", activations)
    device = _one_device(options.pop("device_map", "cpu"))
    options.pop("low_cpu_mem_usage", None)  # which always holds
    swaps_head = "architectures" in options
    key_mapping, generation = (
        options.pop("key_mapping", None),
        options.pop("generation_config", None),
    )
    file = _located(path, gguf_file, options)
    is_gguf = _files.format_of(file) is _files.gguf
    if not is_gguf:
        _check_not_a_state(file)
    weights = convention or True
    with _files.opened(file, mapped=True, weights=weights) as contents, torch.device("cpu"):
        architecture = contents.metadata.get("general.architecture") if is_gguf else None
        tensors = {n: t for n, t in contents.tensors.items() if n not in contents.extras}
        try:
            if is_gguf and not architecture:
                raise _filling.UnmappedError("it has no general.architecture, so is only tensors")
            if architecture:
                _gguf_config.check_architecture(contents, architecture)
            model = _built(file, contents, architecture, os.fspath(path), options)
            if architecture:
                tensors.pop(_gguf_config.ROPE_FACTORS, None)
                groups = _naming.of_gguf(model, tensors, architecture)
            else:
                groups = _naming.of_folder(model, tensors, key_mapping)
            notes = _filling.fill(model, tensors, groups, activations, swaps_head)
            if architecture:
                _gguf_config.scale_rope(model, contents, architecture)
        except (_filling.UnmappedError, NotImplementedError) as error:
            kind = f"the architecture {architecture!r} of " if architecture else ""
            raise ValueError(f"from_pretrained: cannot map {kind}{str(file)!r}: {error}") from None
    for note in notes:
        warnings.warn(f"from_pretrained: {note}", stacklevel=2)
    if generation:
        model.generation_config = generation
    elif model.can_generate() and not is_gguf and file.with_name("generation_config.json").exists():
        model.generation_config = model.generation_config.from_pretrained(file.parent)
    return model.to(device).eval()


def _check_not_a_state(file: Path) -> None:
    """Before any convention is looked for, since a scheme's tensors may have its names."""
    with _files.opened(file, mapped=True) as contents:
        if names := [name for name in contents.tensors if name.endswith(f".{SCHEME}")]:
            raise ValueError(
                f"from_pretrained: {str(file)!r} is the state_dict of a packed model, as "
                f"{names[0]} shows, and no checkpoint. Open or pack the original model in the same "
                "way and use load_state_dict, or run `ndlayout convert` on the original folder"
            )


def _one_device(device_map: Any) -> torch.device:
    if device_map == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        return torch.device("cpu" if device_map is None else device_map)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"from_pretrained: device_map is {device_map!r}; pass one device, such as 'cuda'"
        ) from None


def _located(path: str | os.PathLike[str], gguf_file: str | None, options: dict[str, Any]) -> Path:
    """The file that has the weights, or their index. Takes its options out of `options`."""
    hub = {name: options.pop(name) for name in _OF_THE_HUB if name in options}
    local, subfolder = Path(path), options.pop("subfolder", "")
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(path)) and local.suffix != ".gguf"
    if is_name and isinstance(path, str) and not local.exists():
        from huggingface_hub import snapshot_download

        parts = gguf_file and re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(gguf_file))
        patterns = [parts] if parts else ["*.json", "*.safetensors"]
        patterns = [Path(subfolder, pattern).as_posix() for pattern in patterns]
        local = Path(snapshot_download(path, allow_patterns=patterns, **hub))
    local = local.joinpath(subfolder, gguf_file or "")
    if not stat.S_ISDIR(local.stat().st_mode):  # which raises if nothing is there
        return local
    if not (local / "config.json").exists():
        raise ValueError(
            f"from_pretrained: {os.fspath(path)!r} has no config.json; add it, or name a GGUF file "
            "there with gguf_file="
        )
    return weights_in(local)


def _built(
    file: Path, contents: Contents, architecture: str | None, name: str, options: dict[str, Any]
) -> Any:
    """On the meta device."""
    import transformers

    from ._filling import UnmappedError
    from ._gguf_config import config_of

    if isinstance(chosen := options.get("architectures"), str):
        raise TypeError(f"from_pretrained: architectures is a str; pass [{chosen!r}]")
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    if isinstance(config := options.pop("config", None), transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    elif architecture and not config:
        options.pop("trust_remote_code", None)
        config, options = config_of(file, contents, architecture, options)
    else:
        options |= {"trust_remote_code": False, "return_unused_kwargs": True}
        try:
            config, options = transformers.AutoConfig.from_pretrained(
                config or file.parent, **options
            )
        except ValueError as error:
            raise UnmappedError(f"transformers has no config for it: {error}") from None
        for key in "name_or_path", "_from_auto":
            options.pop(key, None)
    if unknown := options.keys() - {"attn_implementation", "experts_implementation"}:
        raise TypeError(
            f"from_pretrained: {listed(sorted(unknown))} is no option here, and no setting of the "
            "model's config; leave it out"
        )
    for part in config, config.get_text_config():  # or PEFT would look for that tool's layers
        for key in vars(part).keys() - unquantised(vars(part)).keys():
            delattr(part, key)
    config.name_or_path = name
    if dtype in (None, "auto"):
        dtype = config.dtype or torch.float32

    if config.architectures:
        kind = getattr(transformers, config.architectures[0], None)
    elif config.is_encoder_decoder:
        kind = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(type(config), None)
    else:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        wanted = (config.architectures or [f"language model for {config.model_type!r}"])[0]
        raise UnmappedError(f"transformers has no {wanted}, and a repository's code is not run")
    if chosen and not isinstance(config, kind.config_class):  # type: ignore[union-attr]
        raise UnmappedError(f"{chosen[0]} takes no {type(config).__name__}; name a class that does")
    with torch.device("meta"):
        return kind._from_config(config, dtype=dtype, **options)  # type: ignore[union-attr]
