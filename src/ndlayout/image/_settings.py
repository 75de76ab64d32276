"""The keywords of `to_tensor` that do not depend on a frame, checked and hashable."""

from functools import lru_cache
from typing import Any, NamedTuple

from .._dtypes import DType
from ._filters import check_resample
from ._fits import Geometry
from ._levels import Output, check_output, levels_of, numbers
from ._records import Filtering


class Settings(NamedTuple):
    geometry: Geometry
    filtering: Filtering
    output: Output


def settings_of(
    geometry: Geometry,
    order: str,
    resample: str,
    antialias: bool,
    background: str | None,
    fill: Any,
    scale: Any,
    mean: Any,
    std: Any,
    quantize: Any,
    dtype: DType,
) -> Settings:
    if quantize is not None:
        if not isinstance(quantize, tuple | list) or len(quantize) != 2:
            raise TypeError(f"quantize must be a (scale, zero_point), not {quantize!r}")
        quantize = (
            numbers("quantize's scale", quantize[0]),
            numbers("quantize's zero point", quantize[1]),
        )
    if not isinstance(background, str | None):
        raise TypeError(f"background must be 'white', 'black' or None, not {background!r}")
    levels = levels_of(scale, mean, std)
    output = Output(order, background, numbers("fill", fill), levels, quantize, dtype)
    return _settings(geometry, resample, bool(antialias), output)


@lru_cache(maxsize=256)
def _settings(geometry: Geometry, resample: str, antialias: bool, output: Output) -> Settings:
    check_resample(resample)
    check_output(output)
    filtering = Filtering(output.order, output.background, resample, antialias, output.real)
    return Settings(geometry, filtering, output)
