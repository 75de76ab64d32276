"""DLPack with NumPy and PyTorch, and the capsules themselves."""

import ctypes
import sys

import numpy as np
import pytest
import torch

import ndlayout as nl
from tests.support import oracle
from tests.support.lifetimes import assert_no_growth, survives
from tests.support.process import run_python

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
DTYPES = [*map(str, oracle.COMPILED), "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"]
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[:, 1:, ::2],
    lambda a: a[1, 2, 3, ...],
    lambda a: a[:0],
    lambda a: a[1:][::-1],
]

pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def field(capsule, offset, kind):
    """Of a versioned capsule's struct."""
    return kind.from_address(pointer_of(capsule, b"dltensor_versioned") + offset)


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_shared_with_pytorch_both_ways(dtype):
    x = nl.asarray([0, 1, 2]).to(dtype=dtype)
    tensor = torch.from_dlpack(x)
    back = nl.asarray(tensor)
    assert (str(tensor.dtype), back.dtype) == (f"torch.{dtype}", x.dtype)
    assert tensor.to(torch.complex128).tolist() == x.astype(complex).tolist()
    assert tensor.data_ptr() == x.storage.ctypes.data == back.storage.ctypes.data


@pytest.mark.parametrize("view", VIEWS)
def test_views(view):
    x, expected = view(nl.asarray(A.copy())), view(A)
    tensor = torch.from_dlpack(x)
    for ours in np.from_dlpack(x), tensor, nl.asarray(tensor), nl.from_dlpack(expected):
        oracle.assert_same_bits(ours, expected)
    tensor += 1
    oracle.assert_same_bits(x, expected + 1)


def test_as_tensor_shares_too():
    x = nl.asarray([[1, 2], [3, 4]])
    tensor = torch.as_tensor(x)
    assert (tensor.tolist(), tensor.data_ptr()) == (x.tolist(), x.storage.ctypes.data)


def test_channels_last_is_nhwc():
    for shape in (2, 3, 4, 5), (1, 3, 4, 5), (2, 1, 4, 5):
        tensor = torch.empty(shape, memory_format=torch.channels_last)
        x = nl.asarray(tensor)
        assert x.layout == nl.Layout("nhwc", shape)
        assert torch.from_dlpack(x).stride() == tensor.stride()


def test_negative_and_zero_strides_come_in():
    for a in A[:, ::-1], np.broadcast_to(A, (2, 2, 3, 4)):
        x = nl.asarray(Producer(a))
        assert np.shares_memory(x, a) and x.tolist() == a.tolist()


def test_what_cannot_be_shared_needs_copy_true():
    x = nl.asarray(A)
    for unsharable in x.to("aBc4b"), x[:, ::-1]:
        for copy in None, False:
            with pytest.raises(BufferError, match="copy=True"):
                unsharable.__dlpack__(max_version=(1, 0), copy=copy)
        with pytest.raises(BufferError, match=r"\.to\('C'\) makes$"):
            unsharable.__dlpack__(stream=None)  # as JAX asks, even if it is to copy
        before = unsharable.layout
        assert torch.from_dlpack(unsharable, copy=True).tolist() == unsharable.tolist()
        assert unsharable.layout == before
    for options in {"stream": 1}, {"dl_device": (2, 0)}:
        with pytest.raises(BufferError):
            x.__dlpack__(**options)


def test_flags_and_versions():
    x = nl.asarray(A.copy())
    frozen = x.broadcast_to(x.shape)
    for array, copy, flags in (x, None, 0), (frozen, None, 1), (x, True, 2), (frozen, True, 2):
        capsule = array.__dlpack__(max_version=(1, 0), copy=copy)
        assert field(capsule, 0, ctypes.c_uint32).value == 1
        assert field(capsule, 24, ctypes.c_uint64).value == flags
    assert '"dltensor"' in repr(x.__dlpack__()) and '"dltensor"' in repr(
        x.__dlpack__(max_version=(0, 8))
    )
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__()
    for readonly in Producer(frozen), LegacyProducer(x):
        imported = nl.from_dlpack(readonly)
        assert np.shares_memory(imported, x)
        with pytest.raises(ValueError, match="read-only"):
            imported[0] = 0
    nl.from_dlpack(Producer(x))[0] = -1
    assert (x[0] == -1).all() and not np.shares_memory(nl.from_dlpack(Producer(x), copy=True), x)


@pytest.mark.parametrize(
    ("offset", "kind", "value", "words"),
    [
        (0, ctypes.c_uint32, 2, "version 2"),
        (32, ctypes.c_uint64, 0, "no memory"),
        (40, ctypes.c_int32, 10, "device"),
        (48, ctypes.c_int32, -1, "-1 axes"),
        (52, ctypes.c_uint8, 17, "code 17"),
        (54, ctypes.c_uint16, 4, "4 lanes"),
    ],
)
def test_tensors_that_we_cannot_take_are_refused_and_released(offset, kind, value, words):
    a = A.copy()
    references = sys.getrefcount(a)
    capsule = a.__dlpack__(max_version=(1, 0))
    field(capsule, offset, kind).value = value
    with pytest.raises(BufferError, match=words):
        nl.from_dlpack(capsule)
    del capsule
    assert sys.getrefcount(a) == references


@pytest.mark.parametrize("device", [3, 11, 13])
def test_pinned_and_managed_memory_is_the_cpus_too(device):
    capsule = A.__dlpack__(max_version=(1, 0))
    field(capsule, 40, ctypes.c_int32).value = device
    assert np.shares_memory(nl.from_dlpack(capsule), A)


def test_a_capsule_serves_once():
    capsule = nl.asarray(A).__dlpack__()
    nl.from_dlpack(capsule)
    with pytest.raises(BufferError, match="used up"):
        nl.from_dlpack(capsule)


def test_tensors_whose_memory_is_not_their_values():
    z = torch.tensor([1 + 2j, 3 - 4j])
    for tensor in z.conj(), z.conj().imag, torch.ones(2, requires_grad=True) * 2:
        for x in nl.asarray(tensor), nl.from_dlpack(tensor):
            assert x.tolist() == tensor.tolist()
            with pytest.raises(ValueError, match="read-only"):
                x[0] = 0
    with pytest.raises(BufferError, match="copy=False"):
        nl.asarray(z.conj(), copy=False)


def test_tensors_that_are_no_strided_array():
    eye = torch.eye(2)
    for tensor, fix in (
        (eye.to("meta"), "cpu"),
        (eye.to_sparse(), "dense"),
        (eye.to_mkldnn(), "dense"),
    ):
        with pytest.raises(BufferError, match=fix):
            nl.asarray(tensor)
    with pytest.raises(TypeError, match="int4"):
        nl.asarray(torch.empty(2, dtype=torch.int4))


def test_tensors_as_operands():
    tensor, x = torch.full((2,), 3, dtype=torch.bfloat16), nl.ones(2, dtype="float32")
    x[...] = tensor
    assert (x + tensor).tolist() == nl.fuse(nl.add)(x, tensor).tolist() == [6, 6]
    assert nl.asarray([tensor, tensor]).dtype == oracle.BFLOAT16


def test_a_fused_function_keeps_no_view_of_an_outside_tensor():
    tensor = torch.ones(2)
    fused = nl.fuse(lambda x: x * tensor)
    fused(np.ones(2))
    tensor.data = torch.full((2,), 5.0)
    assert fused(np.ones(2)).tolist() == [5, 5]


def test_lifetimes():
    def with_its_storage_replaced():
        tensor = torch.full((48,), 7.0)
        x, tensor.data = nl.asarray(tensor), torch.zeros(1)
        return x

    for consume in torch.from_dlpack, np.from_dlpack:
        survives(lambda f=consume: f(nl.full(48, 7.0)), np.asarray, lambda: nl.zeros(48))
    survives(lambda: nl.asarray(torch.full((48,), 7.0)), np.array, lambda: torch.zeros(48))
    survives(with_its_storage_replaced, np.array, lambda: torch.zeros(48))
    survives(lambda: nl.from_dlpack(np.full(48, 7.0)), np.array, lambda: np.zeros(48))


def test_no_leaks():
    x = nl.asarray(A)

    def exchange():
        x.__dlpack__()
        nl.from_dlpack(np.from_dlpack(nl.asarray(torch.from_dlpack(x))))

    assert_no_growth(exchange, x, A, x._owner)


@pytest.mark.skipif(sys.platform == "win32", reason="it calls pthread_create")
def test_the_deleter_runs_on_a_foreign_thread_and_after_python_has_ended():
    printed = run_python(
        """
        import ctypes, weakref
        api, libc = ctypes.pythonapi, ctypes.CDLL(None)
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p
        USED = b"used_dltensor_versioned"

        def consumed(a):
            capsule = ctypes.py_object(nl.asarray(a).__dlpack__(max_version=(1, 0)))
            struct = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
            api.PyCapsule_SetName(capsule, USED)
            deleter = ctypes.c_void_p.from_address(struct + 16).value
            return ctypes.c_void_p(deleter), ctypes.c_void_p(struct)

        a, thread = np.ones(3), ctypes.c_ulong()
        alive, release = weakref.ref(a), consumed(a)
        del a
        print(alive() is not None)
        libc.pthread_create(ctypes.byref(thread), None, *release)
        libc.pthread_join(thread, None)
        print(alive() is None)

        getattr(libc, "__cxa_atexit")(*consumed(np.ones(3)), None)
        for _ in range(50):
            libc.pthread_create(ctypes.byref(thread), None, *consumed(np.ones(3)))
        """
    )
    assert printed.split() == ["True", "True"]


def test_what_aborts_pytorch_never_reaches_it():
    printed = run_python(
        """
        import torch
        x = nl.arange(12).reshape(3, 4)
        kept = torch.from_dlpack(x[:1][::-1]), nl.asarray(torch.ones(3))  # until the exit
        for way in torch.from_dlpack, torch.as_tensor:
            try:
                print(way(x[:, ::-1])[0].tolist() == [3, 2, 1, 0])
            except BufferError:
                print(True)
        """
    )
    assert printed.split() == ["True"] * 2


def test_torchs_dtypes_and_a_tensor_as_out():
    x, out = nl.ones((2, 3), dtype=torch.bfloat16, layout="aB2b"), torch.zeros(3, 2).T
    assert x.dtype == oracle.BFLOAT16 and x.to(dtype=torch.int8).dtype == np.int8
    assert nl.add(x, 1, out=out) is out and out.eq(2).all()
    assert np.multiply(x, 3, out=out) is out and out.eq(3).all()
    assert nl.fuse(lambda x: x * 4)(x, out=out) is out and out.eq(4).all()
    assert nl.sum(x, 0, out=out[0]).tolist() == [2, 2, 2]
    assert nl.take(x, [0, 0], 0, out=out) is out and out.eq(1).all()
    nl.copyto(out, 7)
    assert out.eq(7).all()
    with pytest.raises(ValueError, match="detach"):
        nl.add(x, 1, out=out.requires_grad_())
