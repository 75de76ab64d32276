"""What `scales` says of the tensors: a table of scales, or a model's whole graph."""

from collections.abc import Iterable, Mapping
from types import NoneType
from typing import Any, NamedTuple, Self

import numpy as np

from .._files.errors import quoted
from .._files.scaling import Scale


class Layer(NamedTuple):
    scale: Scale | None
    inputs: tuple[int, ...] = ()  # the positions of the layers that it is computed from
    activation: tuple[float, float] | None = None  # the bounds of a ReLU that its codes apply


class Model(NamedTuple):
    layers: tuple[Layer, ...]
    positions: Mapping[str, int]  # of each name's layer
    scales: Mapping[str, Scale]  # a layer that is quantised twice has two, under two names
    is_graph: bool  # whether the layers have their inputs, and are in the order of execution

    @classmethod
    def of_table(cls, table: Any) -> Self:
        """It has a number, or the arguments of `dequantize`, for each name."""
        if not isinstance(table, Mapping) or not table:
            raise ValueError('it must give each name a scale, as in {"conv1": 0.04}')
        scales = {name: _scale(name, entry) for name, entry in table.items()}
        positions = {name: position for position, name in enumerate(scales)}
        return cls(tuple(map(Layer, scales.values())), positions, scales, is_graph=False)

    def layer(self, name: str) -> Layer:
        layer = self.layers[self.positions[name]]
        return layer._replace(scale=self.scales.get(name, layer.scale))

    def nearest_inputs(self, positions: Iterable[int]) -> dict[int, set[int]]:
        """For each of these layers, those of them that feed it with no other in between."""
        chosen, reaching = set(positions), list[set[int]]()
        for layer in self.layers:
            feeding = (
                {position} if position in chosen else reaching[position]
                for position in layer.inputs
            )
            reaching.append(set().union(*feeding))
        return {position: reaching[position] for position in chosen}


NO_MODEL = Model((), {}, {}, is_graph=False)


def _scale(name: str, entry: Any) -> Scale:
    entry = entry if isinstance(entry, Mapping) else {"scale": entry}
    scale, zero_point, axis, block_size = map(entry.get, Scale._fields)
    zero_point = 0 if zero_point is None else zero_point
    if (
        entry.keys() - {*Scale._fields}
        or not (_holds(scale, int, float) and _holds(zero_point, int, float))
        or type(axis) not in (int, NoneType)
        or not _holds(block_size, int, NoneType)
    ):
        raise ValueError(
            f'{quoted(name)} must have a number, or be as {{"scale": 0.04, "zero_point": -3}}, '
            'with lists and an "axis" for a scale that varies'
        )
    return Scale(np.array(scale), np.array(zero_point), axis, block_size)


def _holds(numbers: Any, *kinds: type) -> bool:
    """Whether it is one of those, or equally long lists of them."""
    leaves = np.array(numbers, object).flat
    return all(type(x.item() if isinstance(x, np.generic) else x) in kinds for x in leaves)
