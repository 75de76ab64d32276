"""PEP 3118, asked through CPython's own C API."""

import array
import collections
import ctypes
import hashlib
import io
import itertools
import mmap

import numpy as np
import pytest
from PIL import Image

import ndlayout as nl
from tests.support import oracle
from tests.support.lifetimes import assert_no_growth, survives

WRITABLE, FORMAT, ND, STRIDES, C, F, ANY, INDIRECT = 1, 4, 8, 0x18, 0x38, 0x58, 0x98, 0x118
A = np.arange(18, dtype=np.float32).reshape(2, 3, 3)


class View(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_void_p) for name in ("buf", "obj")],
        *[(name, ctypes.c_ssize_t) for name in ("len", "itemsize")],
        *[(name, ctypes.c_int) for name in ("readonly", "ndim")],
        ("format", ctypes.c_char_p),
        *[(name, ctypes.POINTER(ctypes.c_ssize_t)) for name in ("shape", "strides", "suboffsets")],
        ("internal", ctypes.c_void_p),
    ]


def request(exporter, flags):
    view = View()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(exporter), ctypes.byref(view), flags)
    lists = [part[: view.ndim] if part else None for part in (view.shape, view.strides)]
    seen = view.buf, view.len, view.readonly, view.format, *lists
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(view))
    return seen


ARRAYS = {
    "C": (lambda x: x, [0, ND, STRIDES, C, ANY, INDIRECT]),
    "F": (lambda x: x.to("F"), [STRIDES, F, ANY, INDIRECT]),
    "gapped": (lambda x: x.to("ncnn"), [STRIDES, INDIRECT]),
    "reversed": (lambda x: x[:, ::-1], [STRIDES, INDIRECT]),
    "blocked": (lambda x: x.to("Abc4a"), [0, ND, STRIDES, C, ANY, INDIRECT]),
    "read-only": (lambda x: x.broadcast_to(x.shape), [0, ND, STRIDES, C, ANY, INDIRECT]),
}


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("extra", [0, WRITABLE, FORMAT, WRITABLE | FORMAT])
def test_every_request(name, extra):
    make, granted = ARRAYS[name]
    x, readonly = make(nl.asarray(A)), name in ("blocked", "read-only")
    for flags in 0, ND, STRIDES, C, F, ANY, INDIRECT:
        if flags not in granted or (readonly and extra & WRITABLE):
            with pytest.raises(BufferError):
                request(x, flags | extra)
            continue
        address, length, is_readonly, code, shape, strides = request(x, flags | extra)
        assert (length, is_readonly, code) == (72, readonly, b"f" if extra & FORMAT else None)
        assert shape == ([2, 3, 3] if flags else None)
        assert strides == (list(np.asarray(x).strides) if flags >= STRIDES else None)
        first = x.storage.ctypes.data + 4 * x.layout.offset((0, 0, 0))
        assert (address == first) == (name != "blocked")


def test_what_consumers_see():
    x = nl.asarray(A)
    assert memoryview(x.to("ncnn")).strides == (48, 12, 4)
    assert memoryview(x.to("Abc4a")).tolist() == memoryview(x.to("F")).tolist() == A.tolist()
    assert memoryview(x.astype("float16")).format == "e"
    assert hashlib.sha256(x.to("Abc4a")).digest() == hashlib.sha256(A).digest()
    assert (memoryview(x[0, 0, 1]).tolist(), memoryview(x[:0]).shape) == (1, (0, 3, 3))
    target = nl.zeros((2, 3, 3), dtype="float32")
    io.BytesIO(A.tobytes()).readinto(target)
    oracle.assert_same_bits(target, A)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_dtypes_without_a_format_code(dtype):
    x = nl.asarray(A).to(dtype=dtype)
    with pytest.raises(BufferError, match=dtype):
        memoryview(x)
    assert request(x, 0)[1] == x.nbytes
    assert np.asarray(x).dtype.name == dtype and np.shares_memory(np.asarray(x), x.storage)


def test_any_buffer_comes_in_without_a_copy():
    mapped = mmap.mmap(-1, 3)
    owners = [bytearray(3), array.array("d", [0] * 3), mapped, (ctypes.c_int16 * 3)()]
    for owner in [*owners, memoryview(bytearray(6))[::-2]]:
        x = nl.asarray(owner, copy=False)
        x[1] = 7
        assert owner[1] == 7 and x.shape == (3,)
    with pytest.raises(ValueError, match="read-only"):
        nl.asarray(b"abc")[0] = 0
    held = nl.asarray(mapped)
    with pytest.raises(BufferError):
        mapped.close()
    assert held[1] == 7


def test_lifetimes():
    survives(lambda: memoryview(nl.full(48, 7.0)), np.array, lambda: nl.zeros(48))
    survives(lambda: np.asarray(nl.full(48, 7.0)[::2]), np.array, lambda: nl.zeros(48))
    survives(lambda: nl.asarray(np.full(48, 7.0)), np.array, lambda: np.zeros(48))
    survives(lambda: nl.asarray(bytearray([7] * 48)), np.array, lambda: bytearray(48))


KEEP_ONLY_THE_POINTER = {
    "frombuffer": lambda x: np.frombuffer(x, x.dtype),
    "ndarray": lambda x: np.ndarray(x.shape, x.dtype, buffer=x),
    "interface": lambda x: np.asarray(Described(x)),
}


class Described:
    """Has an array's interface, and keeps the array."""

    def __init__(self, x):
        self.x, self.__array_interface__ = x, dict(x.__array_interface__)
        self.__array_interface__["data"] = x.__array_interface__["data"] or x


@pytest.mark.parametrize("tag", ["ab", "Ab16a"])
@pytest.mark.parametrize("shape", [(20, 20), (300, 300)])
@pytest.mark.parametrize("consume", KEEP_ONLY_THE_POINTER.values(), ids=KEEP_ONLY_THE_POINTER)
def test_a_consumer_that_keeps_only_the_pointer(consume, shape, tag):
    def full(value):
        return nl.full(shape, value, dtype="f4", layout=tag)

    survives(lambda: consume(full(7)), np.array, lambda: full(0).to("C"))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("consume", KEEP_ONLY_THE_POINTER.values(), ids=KEEP_ONLY_THE_POINTER)
def test_snapshots_keep_their_values_while_they_are_used(consume, dtype):
    x, seen = nl.zeros((20, 20), dtype=dtype, layout="Ab16a"), []
    for value in range(6):
        x[...] = value // 2
        seen += [consume(x), np.asarray(x)]
    assert [set(one.ravel().tolist()) for one in seen] == [{n // 4} for n in range(12)]
    assert not any(one.flags.writeable for one in seen)


def test_snapshots_do_not_leak():
    x, values, kept = (
        nl.ones((20, 20), layout="Ab16a"),
        itertools.count(),
        collections.deque(maxlen=3),
    )

    def change_and_read():
        x[0, 0] = value = next(values)
        kept.append(np.frombuffer(x))
        assert kept[-1][0] == value

    assert_no_growth(change_and_read, count=5000)
    assert len({np.ndarray(400, buffer=x).ctypes.data for _ in range(10)}) == 1


def test_what_a_consumer_holds_never_changes_whoever_else_holds_the_array():
    x = nl.zeros((20, 20), layout="Ab16a")
    others = [x] * 9
    held = [consume(x) for consume in KEEP_ONLY_THE_POINTER.values()]
    for consume in KEEP_ONLY_THE_POINTER.values():
        del others[:3]
        x += 1
        assert consume(x).max() == x.max() and not any(array.any() for array in held)


def test_snapshots_that_are_never_given_back_are_limited():
    x = nl.zeros((1024, 1024), layout="Ab16a")
    with pytest.raises(BufferError, match=r"pass np.asarray\(x\)"):
        for _ in range(17):
            x[0, 0] += 1
            np.ndarray(x.shape, buffer=x)
    assert np.frombuffer(x)[0] == 17


@pytest.mark.parametrize("tag", ["abc", "cab", "abC4c", "abc,align=a:64"])
def test_pillow_takes_an_array_in_any_layout(tag):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    assert np.array_equal(Image.fromarray(nl.asarray(pixels).to(tag)), pixels)
    gray = Image.fromarray(nl.asarray(pixels).to(tag)[..., 0].to("Ab2a"))
    others = [nl.zeros((5, 7), dtype="u1") for _ in range(50)]
    assert np.array_equal(gray, pixels[..., 0]) and others


def test_no_leaks():
    x = nl.asarray(A)
    assert_no_growth(lambda: nl.asarray(memoryview(x)), x, A, x._owner)
