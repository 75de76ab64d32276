"""Encodes samples of weights in several schemes, to see what error each leaves."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .._array.assignment import asarray
from .._dtypes import NDArray
from .._files.encoding import slabs_of_tensor
from .._files.errors import naming_tensor
from .._files.tensors import Tensor
from .._graph.calls import compute
from .._graph.recipes import recipe
from ..weights._codec import Codec
from ..weights._encoded import encoded_plainly
from ..weights._filling import checked_importance
from ..weights._schemes import parse

_CHUNK = 1 << 15  # values; rows are cut into such chunks, so that all trials have one shape
_BATCH = 16  # chunks
_LEAST_ROWS, _MOST_CHUNKS, _SHARE = 16, 32, 128


class Candidate(NamedTuple):
    tensor: Tensor  # as it would be stored
    importance: NDArray
    schemes: tuple[str, ...]


class Errors(NamedTuple):
    """Sums of squares over the whole weight, each weighted by its column's importance."""

    energy: float  # of the values
    by_scheme: NDArray


def errors_of(
    candidates: Iterable[tuple[str, Candidate]], advance: Callable[[int], object]
) -> dict[str, Errors]:
    totals: dict[str, NDArray] = {}
    waiting: dict[tuple[str, ...], list[tuple[str, float, NDArray]]] = defaultdict(list)

    def flush(schemes: tuple[str, ...]) -> None:
        names, factors, chunks = zip(*waiting.pop(schemes))
        batch = np.zeros((2, _BATCH, _CHUNK), np.float32)
        batch[:, : len(chunks)] = np.stack(chunks, 1)
        x, importance = batch.reshape(2, 1, -1)
        values = [0 * x, *(encoded_plainly(asarray(x), s, importance).decode() for s in schemes)]
        sums = np.array([compute(_weighted, (v, x, importance)) for v in values])
        for name, factor, column in zip(names, factors, sums.T):
            totals[name] += factor * column

    for name, candidate in candidates:
        with naming_tensor(name):
            factor, sample = _sample(candidate)
        blocks = [_activation_block(scheme) for scheme in candidate.schemes]
        noise = {size: _of_activations(size, *sample) for size in set(blocks) if size}
        totals[name] = factor * np.array([0, *[noise.get(size, 0) for size in blocks]], float)
        padded = np.pad(sample.reshape(2, -1), ((0, 0), (0, -sample[0].size % _CHUNK)))
        for chunk in padded.reshape(2, -1, _CHUNK).swapaxes(0, 1):
            waiting[candidate.schemes].append((name, factor, chunk))
            if len(waiting[candidate.schemes]) == _BATCH:
                flush(candidate.schemes)
        advance(candidate.tensor.layout.size)
    for schemes in list(waiting):
        flush(schemes)
    return {name: Errors(float(total[0]), total[1:]) for name, total in totals.items()}


def _sample(candidate: Candidate) -> tuple[float, NDArray]:
    """The factor from its sums to the weight's, and some rows with their importance."""
    tensor, squares, schemes = candidate
    shape, columns = tensor.layout.shape, tensor.layout.shape[-1]
    importance = checked_importance(squares, schemes[0], shape)
    height = tensor.layout.size // columns
    assert importance is not None
    sample_size = min(
        max(_LEAST_ROWS * columns, tensor.layout.size // _SHARE), _MOST_CHUNKS * _CHUNK
    )
    count = min(max(math.ceil(sample_size / _CHUNK) * _CHUNK // columns, 1), height)
    chosen = np.sort(np.random.default_rng(0).choice(height, count, replace=False))
    rows = [
        np.asarray(slab)[in_slab - first].astype(np.float32)
        for first, slab in slabs_of_tensor(tensor, Codec())
        if len(in_slab := chosen[(chosen >= first) & (chosen < first + len(slab))])
    ]
    # Encoding the weight itself names a value that is not finite, or that no scale can hold.
    x = np.nan_to_num(np.concatenate(rows), posinf=0, neginf=0)
    peak = float(abs(x).max()) or 1
    scale = 2.0 ** math.ceil(math.log2(peak)) if peak > 1e4 else 1
    factor = height / count * scale**2 * float(np.max(squares, -1).mean())
    return factor, np.stack([x / scale, importance[chosen // shape[-2] % len(importance)]])


def _activation_block(scheme: str) -> int:
    """ggml rounds activations to 8 bits, in blocks like the weight's. It is 0 for other tools."""
    return parse(scheme)[1].units()[1] if scheme.startswith("gguf:") else 0


def _of_activations(size: int, x: NDArray, importance: NDArray) -> float:
    """The error from that. An outlier drowns its neighbours."""
    blocks = importance.reshape(-1, size)
    noise = np.minimum(blocks.max(1, keepdims=True) / (12 * 127**2), blocks)
    return float(np.square(x).ravel() @ noise.ravel())


@recipe
def _weighted(values: Any, x: Any, importance: Any) -> Any:
    return (np.square(values - x) * importance).reshape(-1, _CHUNK).sum(-1)
