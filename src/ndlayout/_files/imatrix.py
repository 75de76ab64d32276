"""llama.cpp's importance matrices: the mean square of each column's activations, by weight."""

import struct
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from .._dtypes import NDArray
from . import PathLike, gguf, save
from .errors import naming_file, naming_tensor
from .reader import Reader

_SUMS, _COUNTS = ".in_sum2", ".counts"


def read(path: Path) -> dict[str, NDArray]:
    """Each is flat, and has 0 for an expert that was never used. It takes both of their formats."""
    with naming_file(path), closing(Reader(path, False, deque())) as reader:
        is_gguf = reader.file.read(4) == b"GGUF"
        means = _from_gguf(reader) if is_gguf else _from_dat(path.read_bytes())
        if not means:
            raise ValueError(
                "it is no importance matrix, or is cut short; llama-imatrix writes one"
            )
    return means


def write(
    path: PathLike, sums: Mapping[str, tuple[NDArray, NDArray]], chunks: int, chunk_size: int
) -> None:
    """For each weight, the sums of squares, (matrices, columns), and each matrix's count."""
    if Path(path).suffix != gguf.EXTENSION:
        raise ValueError(f"an importance matrix is a .gguf file, not {Path(path).name!r}")
    tensors = {}
    for name, (squares, counts) in sums.items():
        tensors[name + _SUMS] = np.asarray(squares, np.float32)
        tensors[name + _COUNTS] = np.asarray(counts, np.float32).reshape(-1, 1)
    sizes = {"imatrix.chunk_count": np.uint32(chunks), "imatrix.chunk_size": np.uint32(chunk_size)}
    sources = {"imatrix.datasets": ["batches"]}  # an empty list crashes some llama-quantize
    save(path, tensors, metadata={"general.type": "imatrix", **sources, **sizes})


def _from_gguf(reader: Reader) -> dict[str, NDArray]:
    tensors, means = gguf.read(reader, lambda path: reader).tensors, {}
    for name in (key.removesuffix(_SUMS) for key in tensors if key.endswith(_SUMS)):
        with naming_tensor(name):
            parts = [tensors.get(name + ending) for ending in (_SUMS, _COUNTS)]
            sums, *counts = (np.asarray(part.fetch(), np.float64) for part in parts if part)
            if not counts or not counts[0].size or sums.size % counts[0].size:
                raise ValueError("its counts are missing or damaged; collect it again")
            sums, count = sums.reshape(counts[0].size, -1), counts[0].reshape(-1, 1)
            means[name] = np.divide(sums, count, out=np.zeros_like(sums), where=count != 0).ravel()
    return means


def _from_dat(data: bytes) -> dict[str, NDArray]:
    """After their number, each entry has its name, a count, and its sums. A name and the sums
    follow their lengths.
    """
    means, at = {}, 4
    try:
        for _ in range(*struct.unpack_from("<I", data)):
            (length,) = struct.unpack_from("<I", data, at)
            name, calls, size = struct.unpack_from(f"<{length}sII", data, at + 4)
            sums = np.frombuffer(data, "<f4", size, at := at + length + 12)
            means[name.decode()], at = sums.astype(np.float64) / max(calls, 1), at + sums.nbytes
    except (struct.error, ValueError):
        return {}
    return means
