"""The keywords of `to_tensor` that do not depend on a frame, checked and hashable."""

from typing import Any, NamedTuple

from .._caches import memoised
from .._dtypes import DType
from ._colours import Backdrop, check_background
from ._filters import check_backend, check_resample
from ._fits import Geometry
from ._levels import Levels, Output, check_output, numbers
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
    backend: str,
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
    scale = None if scale is None else numbers("scale", scale)
    levels = scale, numbers("mean", mean), numbers("std", std)
    if background is not None:
        check_background(background, order)
    fill = numbers("fill", fill)
    return _settings(
        geometry,
        order,
        resample,
        bool(antialias),
        backend,
        background,
        fill,
        levels,
        quantize,
        dtype,
    )


@memoised(256)
def _settings(
    geometry: Geometry,
    order: str,
    resample: str,
    antialias: bool,
    backend: str,
    background: str | None,
    fill: Any,
    levels: Any,
    quantize: Any,
    dtype: DType,
) -> Settings:
    check_resample(resample)
    check_backend(backend)
    backdrop = background and Backdrop(background, truncates=backend != "pillow")
    check_output(output := Output(order, backdrop or None, fill, Levels(*levels), quantize, dtype))
    filtering = Filtering(order, output.background, resample, antialias, backend, output.real)
    return Settings(geometry, filtering, output)
