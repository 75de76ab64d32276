"""Sharded checkpoints: .safetensors files, and a JSON index that says which has each tensor."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from .. import _platform
from . import safetensors
from .describe import Description
from .errors import naming_file, quoted
from .journal import entry_of, is_inside_folder
from .reader import Reader
from .streaming import Streamer
from .tensors import Contents, Sharding, Tensor
from .transaction import Transaction, finish, replaceable

EXTENSION = ".safetensors.index.json"
# Hugging Face puts a variant, such as .fp16, before or after .index.
INDEX_NAME = re.compile(r"(.*)\.safetensors(\.[^.]+)?\.index(\.[^.]+)?\.json", re.I | re.S)
SHARD_SIZE = 5 * 10**9  # bytes


def read(index: Reader, open_shard: Callable[[Path], Reader]) -> Contents:
    shards, metadata = _parsed(index)
    files = {}
    for shard in dict.fromkeys(shards.values()):
        if not is_inside_folder(shard):
            raise ValueError(
                f"shard {quoted(shard)} is not a file inside the index's folder; move it there, "
                "and give its name alone"
            )
        path = index.path.parent / shard
        with naming_file(path):
            files[shard] = safetensors.read(open_shard(path), Description())
    # The index lists an encoded weight's parts.
    weights = ((name, t.weight) for file in files.values() for name, t in file.tensors.items())
    owners = {part: name for name, weight in weights if weight for part in weight.names.values()}
    shards = {owners.get(name, name): shard for name, shard in shards.items()}
    for name, shard in shards.items():
        if name not in files[shard].tensors:
            raise ValueError(f"it puts {quoted(name)} in {quoted(shard)}, which has no such tensor")
    shared: dict[str, str] = {}
    for shard, contents in files.items():
        shared |= contents.metadata
        for name in contents.tensors:  # one that the index forgot must survive a rewrite
            shards.setdefault(name, shard)
    tensors = {name: files[shard].tensors[name] for name, shard in shards.items()}
    return Contents(tensors, True, shared, Sharding(index.path.absolute(), shards, metadata))


def write(
    path: Path,
    contents: Contents,
    streamer: Streamer,
    shard_size: int | None,
    transaction: Transaction,
) -> None:
    finish(path)
    tensors = {name: tensor.storable() for name, tensor in contents.tensors.items()}
    groups = _groups(path, tensors, contents.sharding, shard_size)
    metadata = dict(contents.sharding.metadata if contents.sharding else {})
    if contents.sharding and tensors.keys() != contents.sharding.shards.keys():
        metadata.pop("total_parameters", None)
    metadata["total_size"] = sum(tensor.nbytes for tensor in tensors.values())
    stale = _exclusive_shards(path) - set(groups)
    # Nothing is written unless all may be. A shard with a new name takes after an earlier one.
    earlier = [replaceable(path.parent / shard) for shard in (*groups, *sorted(stale))]
    earlier += [_platform.Permissions(shard) for shard in files_of(path)[1:] if shard.is_file()]
    model = next(filter(None, [*earlier, replaceable(path)]), None)

    for shard in stale:
        transaction.remove(path.parent / shard)
    for shard, names in groups.items():
        part = Contents({name: tensors[name] for name in names}, True, contents.metadata)
        with transaction.draft(path.parent / shard, model) as file:
            safetensors.write(file, part, streamer)
    where = {name: shard for shard, names in groups.items() for name in names}
    weight_map = {
        part: where[name]
        for name, tensor in tensors.items()
        for part in (tensor.part_names(name).values() if tensor.encoded else [name])
    }
    index = {"metadata": metadata, "weight_map": weight_map}
    with transaction.draft(path, model) as file:
        file.write(f"{json.dumps(index, indent=2)}\n".encode())


def files_of(path: Path) -> list[Path]:
    """A file and, if it is an index, its shards."""
    shards = _listed(path) if INDEX_NAME.fullmatch(path.name) else set()
    return [path, *(path.parent / shard for shard in sorted(shards) if is_inside_folder(shard))]


def _parsed(index: Reader) -> tuple[dict[str, str], dict[str, Any]]:
    document = safetensors.json_object(index.file.read(index.size), "the index")
    shards, metadata = document.get("weight_map"), document.get("metadata")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise ValueError("the index needs a 'weight_map' from tensor names to file names")
    return shards, metadata if isinstance(metadata, dict) else {}


def _groups(
    path: Path, tensors: Mapping[str, Tensor], earlier: Sharding | None, shard_size: int | None
) -> dict[str, list[str]]:
    """The tensors of each file. A checkpoint keeps its split unless a size is given."""
    in_place = (
        earlier is not None
        and earlier.path.name == path.name
        and path.exists()
        and path.samefile(earlier.path)
    )
    if earlier and shard_size is None and tensors.keys() <= earlier.shards.keys():
        by_shard: dict[str, list[str]] = {}
        for name in tensors:
            by_shard.setdefault(_intended(earlier.shards[name]), []).append(name)
        if in_place:
            return by_shard
        parts = [by_shard[shard] for shard in sorted(by_shard)]
    else:
        parts = _filled(tensors, SHARD_SIZE if shard_size is None else shard_size)
    groups = {
        f"{stem(path)}-{number:05}-of-{len(parts):05}.safetensors": names
        for number, names in enumerate(parts, 1)
    }
    if earlier and not in_place:
        inputs = {entry_of(earlier.path.parent / shard) for shard in set(earlier.shards.values())}
        for shard in {*groups, *_exclusive_shards(path)}:
            if entry_of(path.parent / shard) in inputs:
                raise ValueError(
                    f"writing it would replace {shard!r}, which belongs to the input; choose "
                    "another name or folder"
                )
    return groups


def _filled(tensors: Mapping[str, Tensor], shard_size: int) -> list[list[str]]:
    if shard_size <= 0:
        raise ValueError(f"a shard size must be a positive number of bytes, not {shard_size}")
    parts: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room or not parts:
            parts.append([])
            room = shard_size
        parts[-1].append(name)
        room -= tensor.nbytes
    return parts


def _exclusive_shards(path: Path) -> set[str]:
    """The drafts and numbered shards of the index now at `path`. Other files may be shared."""
    numbered = re.compile(rf"{re.escape(stem(path))}-\d+-of-\d+\.safetensors")
    return {
        shard
        for shard in _listed(path)
        if numbered.fullmatch(shard) or (_intended(shard) != shard and "/" not in shard)
    }


def _listed(path: Path) -> set[str]:
    with suppress(FileNotFoundError, ValueError), closing(Reader(path, mapped=False)) as index:
        return set(_parsed(index)[0].values())
    return set()


def _intended(shard: str) -> str:
    """An earlier release, if it was interrupted, left an index that names the shards' drafts."""
    return re.sub(r"(^|/)\.([^/]+)\.[0-9a-f]{12}\.tmp$", r"\1\2", shard)


def stem(path: Path) -> str:
    """With the variant, whose shards would otherwise be those of the full model."""
    return INDEX_NAME.sub(r"\1\2\3", path.name)
