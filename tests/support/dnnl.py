"""oneDNN's reorder through ctypes: an oracle for the tests and a peer for the benchmarks.

DNNL_LIBRARY names a libdnnl 3.x; by default it is the one that `onednn-cpu-gomp` installs.
This module does not import NumPy: conda-forge's build must be loaded before it.
"""

import ctypes
import os
import sys
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import pairwise
from pathlib import Path

DATA_TYPES = {
    "float16": 1,
    "bfloat16": 2,
    "float32": 3,
    "int32": 4,
    "int8": 5,
    "uint8": 6,
    "float64": 7,
}
_CPU, _IN_ORDER, _SOURCE, _DESTINATION = 1, 1, 1, 17


class Refused(Exception):
    """oneDNN does not implement this."""


class _Argument(ctypes.Structure):
    _fields_ = [("role", c_int), ("memory", c_void_p)]


def library_path():
    return Path(os.environ.get("DNNL_LIBRARY") or Path(sys.prefix, "lib", "libdnnl.so.3"))


@cache
def library():
    return ctypes.CDLL(str(library_path()))


def version():
    library().dnnl_version.restype = ctypes.POINTER(c_int * 3)
    return ".".join(map(str, library().dnnl_version().contents))


def _create(function, *args):
    handle = c_void_p()
    if status := getattr(library(), f"dnnl_{function}")(byref(handle), *args):
        raise Refused(f"{function} gave status {status}")
    return handle


@cache
def _engine_and_stream():
    engine = _create("engine_create", _CPU, c_size_t(0))
    return engine, _create("stream_create", engine, _IN_ORDER)


def _descriptor(shape, tag, dtype):
    blocked = {letter for before, letter in pairwise(tag) if before.isdigit()}
    spelled = "".join(
        letter.upper() if letter in blocked and not before.isdigit() else letter
        for before, letter in zip(" " + tag, tag.lower())
    )
    if dtype.name not in DATA_TYPES:
        raise Refused(dtype.name)
    extents, kind = (c_int64 * 12)(*shape), DATA_TYPES[dtype.name]
    return _create(
        "memory_desc_create_with_string_tag", len(shape), extents, kind, spelled.encode()
    )


def reorder(shape, source, source_tag, destination, tag):
    """A function that converts one physical ndarray into another. Tags are positional."""
    engine, stream = _engine_and_stream()
    arrays = source, destination
    descriptors = [_descriptor(shape, t, a.dtype) for t, a in zip((source_tag, tag), arrays)]
    plan = _create(
        "reorder_primitive_desc_create", descriptors[0], engine, descriptors[1], engine, None
    )
    primitive = _create("primitive_create", plan)
    memories = [
        _create("memory_create", descriptor, engine, c_void_p(array.ctypes.data))
        for descriptor, array in zip(descriptors, arrays)
    ]
    arguments = (_Argument * 2)((_SOURCE, memories[0]), (_DESTINATION, memories[1]))
    execute = library().dnnl_primitive_execute

    def run(_keep_alive=arrays):
        if status := execute(primitive, stream, 2, arguments):
            raise RuntimeError(f"oneDNN's reorder gave status {status}")

    return run
