"""The array API's functions that NumPy serves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._array.array import Array
from . import sorting
from .delegation import served

One = Callable[..., Array]
Several = Callable[..., Any]


sort: One = served(sorting.sort)
argsort: One = served(sorting.argsort)
arange: One = served(np.arange)
cumulative_prod: One = served(np.cumulative_prod)
cumulative_sum: One = served(np.cumulative_sum)
diff: One = served(np.diff)
eye: One = served(np.eye)
isin: One = served(np.isin)
linspace: One = served(np.linspace)
matmul: One = served(np.matmul)
searchsorted: One = served(np.searchsorted)
tensordot: One = served(np.tensordot)
tril: One = served(np.tril)
triu: One = served(np.triu)
unique_values: One = served(np.unique_values)
vecdot: One = served(np.vecdot)
meshgrid: Several = served(np.meshgrid)
unique_all: Several = served(np.unique_all)
unique_counts: Several = served(np.unique_counts)
unique_inverse: Several = served(np.unique_inverse)
