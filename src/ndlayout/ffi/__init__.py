"""Calls between Python, C and C++ by name, with arrays in any layout. It builds on Apache TVM FFI.

>>> import ndlayout as nl
>>> nl.ffi.get("ndlayout.echo")({"sizes": [1, (2.5, None)]})
{'sizes': [1, (2.5, None)]}
"""

from ._registry import Library, get, include_dir, load, names, register
from ._values import Function, box, unbox

__all__ = ["Function", "Library", "box", "get", "include_dir", "load", "names", "register", "unbox"]
