"""Polygraphy's JSON of a run's outputs or inputs. Each array is a .npy in base64."""

import base64
import io
import json
from typing import Any

import numpy as np

from .describe import Description
from .errors import naming_tensor, read_by_library
from .reader import Reader
from .tensors import Contents, Tensor

EXTENSION = ".json"
_CLASS = "polygraphy_class"


def read(reader: Reader, description: Description) -> Contents:
    """Among several runners or iterations, a name is RUNNER/ITERATION/NAME."""
    with read_by_library("JSON"):
        runs = _runs(json.loads(reader.path.read_bytes()))
    if not runs:
        raise ValueError(
            "it is JSON, but not from Polygraphy's --save-outputs or --save-inputs; save the "
            "tensors as .npy or .npz. A table of scales goes to compare's --scales"
        )
    tensors = {}
    for runner, iterations in runs:
        for number, arrays in enumerate(iterations):
            prefix = f"{runner}/" if len(runs) > 1 else ""
            prefix += f"{number}/" if len(iterations) > 1 else ""
            for name, stored in arrays.items():
                if prefix + name in tensors:
                    raise ValueError(f"two runners are called {runner!r}; save each on its own")
                with naming_tensor(name):
                    tensors[prefix + name] = Tensor.of(_array(stored))
    return Contents(tensors, named=True)


def _runs(document: Any) -> list[tuple[str, list[dict[str, Any]]]]:
    """Each runner's name and iterations. It is empty for a document of another kind."""
    if _class_of(document) == "RunResults":
        return [
            (runner, [{name: lazy["values"] for name, lazy in i["outputs"].items()} for i in run])
            for runner, run in document["lst"]
        ]
    feeds = document if isinstance(document, list) else [document]  # a folder has one in each file
    are_feeds = all(
        isinstance(feed, dict) and feed and all(map(_class_of, feed.values())) for feed in feeds
    )
    return [("", feeds)] if are_feeds and feeds else []


def _class_of(stored: Any) -> Any:
    return stored.get(_CLASS) if isinstance(stored, dict) else None


def _array(stored: Any) -> Any:
    if _class_of(stored) != "ndarray":
        raise ValueError(
            f"it is saved as {_class_of(stored)!r}, and only NumPy's arrays are read, since "
            "PyTorch's are pickled; give Polygraphy's runner NumPy arrays"
        )
    with read_by_library("a NumPy array"):
        npy = io.BytesIO(base64.b64decode(stored["array"], validate=True))
        return np.lib.format.read_array(npy, allow_pickle=False)
