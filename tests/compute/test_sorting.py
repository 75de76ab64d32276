"""Large stable sorts take a detour, and must still give NumPy's bits."""

import numpy as np
import pytest

import ndlayout as nl


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("odd", [1, -0.0, np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u4", "i8", "f2"])
def test_they_are_numpys(dtype, odd, axis):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (30, 20, 11)).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random(x.shape) < 0.1] = odd
    assert nl.sort(x, axis=axis).tobytes() == np.sort(x, axis, stable=True).tobytes()
    assert np.array_equal(nl.argsort(x, axis=axis), np.argsort(x, axis, stable=True))
    if not np.isnan(odd):
        expected = np.argsort(-x.astype("f8"), axis, stable=True)
        assert np.array_equal(nl.argsort(x, axis=axis, descending=True), expected)
