"""Finds each weight's entry in an importance matrix."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from .._dtypes import NDArray
from .._files import imatrix
from .._files.errors import quoted
from .._files.tensors import Contents
from .._layout.errors import Shape
from .._text import counted
from .parts import EXPERT, Part, block_of, part_of


class Importance:
    """With `lossy`, a weight that has no entry does without."""

    def __init__(self, path: Path | None, contents: Contents, lossy: bool) -> None:
        self.path, self.contents, self.lossy = path, contents, lossy
        self.entries = imatrix.read(path) if path else {}
        self._experts = Counter(EXPERT.sub("", name) for name in contents.tensors)
        self.lacking: list[str] = []
        self._unused: set[str] = set()
        if path and all(self._entry(name) is None for name in contents.tensors):
            raise ValueError(
                f"{str(path)!r} has entries such as {quoted(min(self.entries))}, and none for a "
                "tensor of this model; collect an importance matrix for this model"
            )

    def of(self, name: str, shape: Shape) -> NDArray:
        """For a weight that is stored in that shape. `encode` checks the values."""
        values = self._entry(name)
        if values is None:
            self._check_may_lack(name)
            is_head = part_of(name, self.contents.tensors) is Part.HEAD
            guess = self.before_head(shape[-1]) if is_head else None
            return np.ones(shape[-1]) if guess is None else guess
        if (expert := EXPERT.search(name)) and values.size > shape[-1]:
            if values.size == self._experts[EXPERT.sub("", name)] * shape[-1]:
                values = values.reshape(-1, shape[-1])[int(expert[0][1:])]
            if not values.any():
                self._unused.add(name)
                return np.ones(shape[-1])
        if values.size not in (shape[-1], math.prod(shape[:-2]) * shape[-1]):
            raise ValueError(
                f"{str(self.path)!r} has {counted(values.size, 'value')} for it, but its shape is "
                f"{shape}; that is another model's importance matrix"
            )
        if values.size > shape[-1] and not values.reshape(-1, shape[-1]).any(1).all():
            self._unused.add(name)
        return values if values.size == shape[-1] else values.reshape(*shape[:-2], -1)

    def _check_may_lack(self, name: str) -> None:
        if not self.path or self._is_never_collected(name) or name in self.lacking:
            return
        if not self.lossy:
            raise ValueError(
                f"{str(self.path)!r} has no entry for it; if that is this model's importance "
                "matrix, round the weight plainly with lossy=True"
            )
        self.lacking.append(name)

    def before_head(self, columns: int) -> NDArray | None:
        """The output layer's mean square inputs, which are seldom collected. Those of the last
        norm average 1, and it scales them by its weights. The norm before it had much the same.
        """
        names = self.contents.tensors
        last = self._squares(next(filter(_LAST_NORM.fullmatch, names), ""), columns)
        block = f"blk.{max([block_of(name) or 0 for name in self.entries], default=0)}"
        earlier = self._squares(f"{block}.ffn_norm.weight", columns)
        collected = next(
            (self.entries[n] for n in self.entries if n.startswith(f"{block}.ffn_up")), None
        )
        if last is None or earlier is None or collected is None or collected.size % columns:
            return last
        if not 0 < collected.sum() < np.inf or collected.min() < 0:  # its own weight will be named
            return last
        inputs = collected.reshape(-1, columns).mean(0) / (earlier + earlier.mean() / 100)
        return np.asarray(last * (0.9 * inputs / inputs.mean() + 0.1))

    def _squares(self, name: str, columns: int) -> NDArray | None:
        """Of a norm's weights."""
        tensor = self.contents.tensors.get(name)
        if not tensor or tensor.layout.shape != (columns,) or tensor.opaque:
            return None
        squares: NDArray = np.square(np.asarray(tensor.fetch().astype(np.float64)))
        return squares if np.isfinite(squares).all() and squares.any() else None

    def remarks(self) -> list[str]:
        def listed(names: list[str]) -> str:
            return f"{counted(len(names), 'weight')}, such as {quoted(names[0])}"

        lines = [f"No importance was collected for {listed(self.lacking)}."] if self.lacking else []
        if unused := sorted(self._unused):
            lines.append(f"Some experts have no importance in {listed(unused)}.")
        return lines

    def _entry(self, name: str) -> NDArray | None:
        if not self.entries:
            return None
        names = [name] if name in self.entries else [*self.entries.keys() & _gguf_names(name)]
        if not names and part_of(name, self.contents.tensors) is Part.HEAD:
            names = [*self.entries.keys() & {"output.weight", "lm_head.weight"}]
        if part_of(name, self.contents.tensors) is Part.EMBEDDING:  # whose input is no activation
            return None
        return self.entries[names[0]] if len(names) == 1 else None

    def _is_never_collected(self, name: str) -> bool:
        """llama-imatrix sees only the products of the blocks that it runs."""
        metadata = self.contents.metadata
        block = block_of(name)
        part = part_of(name, self.contents.tensors)
        if part in (Part.HEAD, Part.EMBEDDING) or _NOT_MULTIPLIED.search(name):
            return True
        if not (architecture := metadata.get("general.architecture")):
            return False
        blocks, idle, sharing = (metadata.get(f"{architecture}.{key}", 0) for key in _COUNTS)
        idle += sharing if part in (Part.KEYS, Part.VALUES) else 0
        return block is None or (idle > 0 and block >= blocks - idle)


_LAST_NORM = re.compile(
    r"output_norm\.weight|(\w+\.)*(norm|ln_f|final_layernorm)\.weight(?<!\d\.norm\.weight)"
)
_COUNTS = "block_count", "nextn_predict_layers", "attention.shared_kv_layers"
_NOT_MULTIPLIED = re.compile(
    r"attn_kv_b\.|_ape\.|\bwpe\.|embed|vision_(tower|model)|\bvisual\.|multi_modal"
)


def _gguf_names(name: str) -> set[str]:
    """What llama.cpp may call a block's tensor that transformers names so."""
    name = name.replace("language_model.", "")
    if not (match := re.fullmatch(r"(.*?\.)(\d+)(\..*?)(\.weight)?", EXPERT.sub("", name))):
        return set()
    kinds = _patterns().get(f"{match[1]}{{bid}}{match[3]}", ())
    return {f"{kind.format(bid=match[2])}.weight" for kind in kinds}


@cache
def _patterns() -> Mapping[str, list[str]]:
    import gguf  # slow to import

    table: dict[str, list[str]] = {}
    for kind, patterns in gguf.TensorNameMap.block_mappings_cfg.items():
        for pattern in patterns:
            table.setdefault(pattern, []).append(gguf.TENSOR_NAMES[kind])
    return table
