"""Which expressions have a kernel."""

from functools import lru_cache

from .._dtypes import name_of
from .._expr import Expr, Op, walk


@lru_cache(maxsize=256)
def why_no_kernel(outputs: tuple[Expr, ...]) -> str | None:
    """Moves and casts are answered without importing the emitters, to keep a first call short."""
    if len(outputs) == 1 and outputs[0].op == Op.LOAD:
        return None
    for node in walk(outputs):
        if name_of(node.dtype).startswith("complex"):
            return f"kernels only move {node.dtype}, and do not compute with it"
        if node.op not in (Op.LOAD, Op.CAST):
            from .operations import has_kernel

            if not has_kernel(node):
                return f"there is no kernel for {node.op} of {node.args[0].dtype}"
    return None
