"""Quantised weights as runtimes store them: GGUF, GPTQ, AWQ, NF4, MXFP4, NVFP4, FP8 and others."""

import typing as _typing

from ._encoded import Encoded, encode, wrap

__all__ = ["Conversion", "Encoded", "convert", "encode", "wrap"]

# Pickles name these, so their home must not change.
Encoded.__module__ = wrap.__module__ = __name__

if _typing.TYPE_CHECKING:
    from .._convert import Conversion, convert
else:

    def __getattr__(name: str) -> object:
        """Converting stands on the files, which stand on the weights."""
        if name not in ("Conversion", "convert"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .. import _convert

        return getattr(_convert, name)

    def __dir__() -> list[str]:
        return __all__
