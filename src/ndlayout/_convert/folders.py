"""A model's folder: where its weights are, where the new ones go, and which files go along."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from .. import _files
from .._files import conventions, safetensors, sharded
from .._files.configs import read_json
from .._files.folder import CONFIG
from .._files.journal import check_finished
from .._files.transaction import Transaction

_STEMS = "model", "diffusion_pytorch_model", "consolidated"
_PICKLED = "pytorch_model.bin"
# Each of these is the whole model again, and would no longer be the one that the config describes.
_OTHER_COPIES = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|consolidated)([.-].*)?\.(safetensors|bin|pth|pt|ckpt)"
    r"(\..*index.*\.json|\.index\.json)?"
)
_OTHER_FORMATS = re.compile(
    r".*\.(gguf|onnx|onnx_data|h5|msgpack|ot|tflite|mlmodel|pth)(\.index\.json)?|openvino_.*|weight\.bin"
)
DESCRIPTIONS = sorted({name for convention in conventions.CONVENTIONS for name in convention.files})


def weights_in(folder: Path) -> Path:
    """As loaders look for them; or else the only ones that there are."""
    check_finished(folder)
    usual = [
        stem + ending for stem in _STEMS for ending in (safetensors.EXTENSION, sharded.EXTENSION)
    ]
    for name in (*usual, _PICKLED):
        if os.path.lexists(folder / name):
            return folder / name
    names = sorted(os.listdir(folder))
    indexes = [name for name in names if sharded.INDEX_NAME.fullmatch(name)]
    files = indexes or [name for name in names if name.endswith(safetensors.EXTENSION)]
    if len(files) == 1 and not re.search(r"-\d+-of-0*([2-9]|\d\d)\d*\.", files[0]):
        return folder / files[0]
    if any(re.search(r"-\d+-of-\d+\.safetensors", name) for name in files):
        fix = f"add their model{sharded.EXTENSION}"
    elif f"{_PICKLED}.index.json" in names:
        fix = "have transformers save it as .safetensors first"
    elif not files and CONFIG in names:
        fix = "download its weights too, or name the file that has them"
    else:
        fix = "name one file, or the folder that has its config.json"
    raise ValueError(
        f"{str(folder)!r} has no whole model in .safetensors files"
        f"{' among ' + ', '.join(files[:3]) if files else ''}; {fix}"
    )


def weights_for(folder: Path, source: Path, nbytes: int, shard_size: int | None) -> Path:
    """Shards stay shards, and what is larger than a shard is split."""
    kind = _files.format_of(source)
    if kind is sharded:
        stem = sharded.stem(source)
    else:
        stem = source.stem if kind is safetensors else _STEMS[0]
    is_split = nbytes > (shard_size or sharded.SHARD_SIZE) or (kind is sharded and not shard_size)
    return folder / (stem + (sharded.EXTENSION if is_split else safetensors.EXTENSION))


def remove_earlier_weights(transaction: Transaction, weights: Path, source: Path) -> None:
    """A loader could prefer them to the new ones."""
    stem = _files.without_extension(weights.name)
    earlier = [weights.with_name(stem + end) for end in (safetensors.EXTENSION, sharded.EXTENSION)]
    earlier += [source] if os.path.samefile(source.parent, weights.parent) else []
    for path in (weights.with_name(path.name) for path in earlier):
        if path != weights and os.path.lexists(path):
            for file in sharded.files_of(path):
                transaction.remove(file)


def copy_side_files(
    transaction: Transaction, source: Path, destination: Path, rewritten: list[str]
) -> tuple[int, list[str]]:
    """How many there were, and the other copies of the weights, which stay behind."""
    folder, copied, left = source.parent, 0, []
    weights = {path.relative_to(folder) for path in sharded.files_of(source)}
    for path in _files_under(folder, destination):
        name = path.relative_to(folder)
        if name in weights or name.as_posix() in rewritten:
            continue
        is_copy = len(name.parts) == 1 and _OTHER_COPIES.fullmatch(path.name)
        if is_copy or _OTHER_FORMATS.fullmatch(path.name):
            left.append(name.as_posix())
        else:
            transaction.copy(path, destination / name)
            copied += 1
    return copied, left


def _files_under(folder: Path, destination: Path) -> Iterator[Path]:
    """But for hidden folders, such as git's, and for other models, such as earlier outputs."""
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif not (
            path.name.startswith(".")
            or path.is_symlink()
            or path.samefile(destination)
            or _is_model(path)
        ):
            yield from _files_under(path, destination)


def _is_model(folder: Path) -> bool:
    return "architectures" in read_json(folder / CONFIG)
