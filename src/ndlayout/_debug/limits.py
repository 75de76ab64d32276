"""How finely a floating dtype resolves numbers."""

from typing import Any

import numpy as np

from .. import _dtypes


def finfo(dtype: _dtypes.DType) -> Any:
    """`np.finfo`, which also knows ml_dtypes' floats; None for an integer or bool."""
    if dtype.kind in "fc" and not _dtypes.is_from_ml_dtypes(dtype):
        return np.finfo(dtype)
    if not _dtypes.is_floating(dtype):
        return None
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
