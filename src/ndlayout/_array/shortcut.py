"""`x + y` on two small arrays, where the way through a program would cost more than the sum.

It does just what that program would, having asked it once.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from .._dtypes import DType
from .._engine.execute import SMALL
from .._engine.explain import steps
from .._engine.operand import Operand
from .._engine.reference import quiet
from .._engine.runtime._native import getenv
from .._layout import Layout
from .array import Array
from .calls import traceable, ufunc_program


def binary(ufunc: np.ufunc, x: Array, y: Array) -> Array | None:
    """None if the call has to take the usual way."""
    a, b = x._operand, y._operand
    if a.layout._size >= SMALL or getenv(b"NDLAYOUT_ENGINE") or steps.get() is not None:
        return None
    known = _shortcut(ufunc, a.layout, a.dtype, b.layout, b.dtype)
    if known is None:
        return None
    function, make = known
    result = object.__new__(Array)
    result._operand = out = make()
    quiet().run(function, a.strided(), b.strided(), out.strided())
    return result


@lru_cache(maxsize=256)
def _shortcut(
    ufunc: np.ufunc, a: Layout, a_dtype: DType, b: Layout, b_dtype: DType
) -> tuple[Callable[..., Any], Callable[[], Operand]] | None:
    if not traceable(ufunc):
        return None
    program = ufunc_program(ufunc, (a, a_dtype), (b, b_dtype))
    function = program.direct()
    return function and (function, program.makers[0])
