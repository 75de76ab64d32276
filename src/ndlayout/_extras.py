"""Libraries that only some calls need."""

import importlib
from typing import Any


def imported(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package}: pip install {package} ({error})") from None
