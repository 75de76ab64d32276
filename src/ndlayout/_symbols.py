"""Sizes that may be symbols: a call is traced on them once, and then serves a class of shapes.

A symbol behaves as an int or a float. Its arithmetic is recorded, and each comparison narrows the
class. So code that handles sizes keeps classes wide by using these in place of their namesakes.
Outside a trace they are the plain functions. `_core.pyi` documents them.
"""

from ._core import Family as Family
from ._core import as_index as as_index
from ._core import computed as computed
from ._core import fixed as fixed
from ._core import gcd as gcd
from ._core import is_symbolic as is_symbolic
from ._core import is_tracing as is_tracing
from ._core import maximum as maximum
from ._core import minimum as minimum
from ._core import peek as peek


def exceeds(a: int, b: int) -> int:
    """`int(a > b)`, without a comparison."""
    return minimum(maximum(a - b, 0), 1)


def either(condition: int, a: int, b: int) -> int:
    """`a` if the condition is 1, and `b` if it is 0, without a comparison."""
    return b + (a - b) * condition
