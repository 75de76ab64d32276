"""Compares many tensors, one pair at a time, and judges each beside those before it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._array.assignment import asarray
from .._dtypes import is_integer
from .._files import onnx
from .._files.describe import squeezed
from .._files.errors import naming_file, quoted
from .._files.opaque import Opaque
from .._files.safetensors import json_object
from .._files.scaling import Scale, is_quantised
from .._guess.results import LEAST_SCORE
from ..weights import Encoded
from .channels import ChannelTally, usual_axis
from .criteria import Criteria
from .inputs import Affine, ComparedArray, Operand, decoded, dtype_of, holds_codes
from .measuring import Hinter, compared, measured
from .model import NO_MODEL, Layer, Model
from .noise import Noise, noise_of
from .onnx_model import read_model
from .order import Listed, pairings
from .reports import UNLIKE, Comparisons, Row, Weight
from .tolerance import Gauge

_RELATED = 0.9  # a cosine that a wrong layout hardly gives
_BRANCHES = 3  # without a graph, a layer's input is taken to be among so many before it


def model_of(scales: Any) -> Model:
    """From a table, a JSON file of one, or an ONNX model."""
    if scales is None:
        return NO_MODEL
    if not isinstance(scales, str | os.PathLike):
        try:
            return Model.of_table(scales)
        except ValueError as error:
            raise ValueError(f"compare: scales: {error}") from None
    if (path := Path(scales)).suffix.lower() == onnx.MODEL:
        return read_model(path)
    with naming_file(path):
        return Model.of_table(json_object(path.read_bytes(), f"it is not named {onnx.MODEL}, and"))


class Comparer:
    """Give `compare` each of its `rows` in turn, and then take the `report`."""

    def __init__(
        self,
        a: Sequence[Listed],
        b: Sequence[Listed],
        criteria: Criteria,
        model: Model,
        channel_axis: int | None,
    ) -> None:
        self.criteria, self._model, self._channel_axis = criteria, model, channel_axis
        self._pairs = {pair.a: pair for pair in pairings(a, b, model)}
        self.rows = [Row(pair.a, pair.b, pair.is_placed) for pair in self._pairs.values()]
        partners = {row.partner for row in self.rows}
        self._only_in_a = tuple(x.name for x in a if x.name not in self._pairs)
        self._only_in_b = tuple(y.name for y in b if y.name not in partners)
        self._noise: dict[str, Noise] = {}
        self._gauge, self._hinter = Gauge(), Hinter()
        names = list(model.positions)
        if self.rows and names and not any(pair.in_model for pair in self._pairs.values()):
            raise ValueError(
                f"what is given to scales= has none of the tensors, such as "
                f"{quoted(self.rows[0].name)}; its names are like {quoted(names[-1])}"
            )
        if criteria.allow_noise and self.rows and not any(row.is_placed for row in self.rows):
            raise ValueError(
                "noise is judged from layer to layer, but their order is not known; give the ONNX "
                "model to scales=, or start each name with its number"
            )

    def layer(self, row: Row) -> Layer:
        name = self._pairs[row.name].in_model
        return Layer(None) if name is None else self._model.layer(name)

    def compare(
        self,
        row: Row,
        a: Operand | Opaque,
        b: Operand | Opaque,
        scale: Scale | Affine | None = None,
        hints: bool = True,
    ) -> None:
        """`scale` is for a tensor that the model has none for."""
        if isinstance(a, Opaque) or isinstance(b, Opaque):
            _compare_bytes(row, a, b)
            return
        row.weights = _weight(a), _weight(b)
        if a.shape != b.shape and squeezed(a.shape) == squeezed(b.shape):
            row.notes.append(f"shape {a.shape} is taken as {b.shape}")
            a = decoded(a)[*(0 if n == 1 else slice(None) for n in a.shape), ...]
            a = a[*(None if n == 1 else slice(None) for n in b.shape), ...]
        layer, dtypes = self.layer(row), (dtype_of(a), dtype_of(b))
        if layer.scale and any(map(is_quantised, dtypes)):
            scale = layer.scale
        elif holds_codes(dtypes[0]) != holds_codes(dtypes[1]):
            self._note_missing_scale(row, next(filter(holds_codes, dtypes)), bool(scale))
        # Two floats that must match element by element are no run of the quantised model.
        is_of_model = self.criteria.is_statistical or any(map(is_quantised, dtypes))
        sides = ComparedArray.pair(a, b, scale, layer.activation if is_of_model else None)
        are_codes, channels = all(map(holds_codes, dtypes)), None
        if a.shape == b.shape and a.size and "c" not in (dtypes[0].kind, dtypes[1].kind):
            axis = self._axis(b.shape, scale, any(row.weights))
            channels = ChannelTally(b.shape, axis, finds_faults=self.criteria.allow_noise)
        rtol, atol = self.criteria[:2]
        has_codes = any(map(holds_codes, dtypes))
        row.report = report = measured(sides, rtol, atol, has_codes, self._gauge, channels)
        row.failure = row.failure or self.criteria.failure(report)
        if channels:
            step = max(side.integer_step for side in sides)
            self._noise[row.name] = noise_of(channels, step, are_codes and bool(step))
            row.worst_channel = self._noise[row.name].worst
        elif self.criteria.allow_noise:  # nothing tells noise from a fault here
            row.failure = row.failure or Criteria().failure(report)
        is_noisy = (report.cosine or 0) > _RELATED and not report.suspect_layout
        if row.failure and hints and not (self.criteria.is_statistical and is_noisy):
            row.report = self._hinter.hinted(report, a, b, scaled=bool(scale))

    def report(self) -> Comparisons:
        for row, inputs in self._inputs():
            noise = self._noise[row.name]
            row.drop_from = max(inputs, key=lambda name: self._noise[name].level, default=None)
            row.drop = noise.drop(self._noise[row.drop_from].level if row.drop_from else 0)
            if self.criteria.allow_noise:
                row.failure = row.failure or noise.failure(row.drop)
        unused: tuple[str, ...] = ()
        if not self._model.is_graph:
            used = {pair.in_model for pair in self._pairs.values()}
            unused = tuple(name for name in self._model.positions if name not in used)
        lone = self._only_in_a, self._only_in_b
        return Comparisons(tuple(self.rows), *lone, unused, self.criteria)

    def _inputs(self) -> list[tuple[Row, list[str]]]:
        """The measured rows, each with those that its noise may have come from."""
        rows = [row for row in self.rows if row.name in self._noise]
        if not any(row.is_placed for row in rows):
            return []
        positions, names_at = {}, dict[int, list[str]]()
        for row in rows:
            if self._model.is_graph and (name := self._pairs[row.name].in_model):
                positions[row.name] = self._model.positions[name]
                names_at.setdefault(positions[row.name], []).append(row.name)
        feeding, result = self._model.nearest_inputs(names_at), []
        for number, row in enumerate(rows):
            if row.name in positions:
                inputs = [
                    name for position in feeding[positions[row.name]] for name in names_at[position]
                ]
            else:
                inputs = [before.name for before in rows[max(number - _BRANCHES, 0) : number]]
            result.append((row, inputs))
        return result

    def _axis(self, shape: tuple[int, ...], scale: Any, is_weight: bool) -> int | None:
        if (axis := self._channel_axis) is not None and -len(shape) <= axis < len(shape):
            return axis % len(shape)
        if scale and scale.axis is not None:
            return int(scale.axis % len(shape))
        return 0 if is_weight and len(shape) > 1 else usual_axis(shape)

    def _note_missing_scale(self, row: Row, codes: Any, is_scaled: bool) -> None:
        is_fitted = row.read_as is not None and row.read_as.score >= LEAST_SCORE
        if self._model.scales and is_quantised(codes):
            row.failure = f"it is {codes}, but the scales have none for it"
            row.notes.append("not in the scales")
        elif not (is_scaled or is_fitted) and is_integer(codes):
            row.notes.append(f"{codes} with no scale")


def _compare_bytes(row: Row, a: Any, b: Any) -> None:
    """An opaque tensor can be compared only with its like, and only exactly."""
    if type(a) is type(b) and (a.dtype, a.shape) == (b.dtype, b.shape):
        row.report = compared(asarray(a.storage), asarray(b.storage), 0, 0, None)
    row.failure = UNLIKE if row.report is None else Criteria().failure(row.report)


def _weight(operand: Operand) -> Weight | None:
    if not isinstance(operand, Encoded):
        return None
    return Weight.of(operand.scheme, operand.nbytes, operand.size)
