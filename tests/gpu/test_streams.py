"""Exchange with a stand-in for another library, on the simulator's lazy streams.

Work runs only when something waits for it, so a missing wait shows as stale values.
"""

import ctypes
import gc
import weakref
from functools import partial

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._cuda import device
from tests.support.gpu import described

SIDE = 0x7000  # another stream
COUNT = 64

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def fields(capsule):
    """Its data pointer, and its device's type and number."""
    tensor = _pointer(capsule, b"dltensor_versioned") + 32
    return ctypes.c_uint64.from_address(tensor), (ctypes.c_int32 * 2).from_address(tensor + 8)


class Theirs:
    """Zeros, which a kernel that is still queued on `stream` will make sevens."""

    def __init__(self, simulator, stream=SIDE, ordinal=0):
        self.simulator, self.stream, self.ordinal = simulator, stream, ordinal
        self.values = np.zeros(COUNT, "i4")
        self.address = simulator.adopt(self.values.view("u1"), ordinal)
        simulator.queue(stream, lambda values=self.values: values.fill(7))


class ByDLPack(Theirs):
    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream=None, max_version=None, **options):
        self.simulator.queue(
            stream, partial(self.simulator.reach, *self.simulator.mark(self.stream))
        )
        held = self.values.view()
        weakref.finalize(held, self.values.fill, -1)  # as their allocator may, at once
        capsule = held.__dlpack__(max_version=max_version)
        data, device = fields(capsule)
        data.value, device[:] = self.address, self.__dlpack_device__()
        return capsule


class ByInterface(Theirs):
    @property
    def __cuda_array_interface__(self):
        more = {"shape": (COUNT,), "typestr": "<i4", "stream": self.stream}
        return described(self.address, 0, **more).__cuda_array_interface__

    def __del__(self):
        self.values.fill(-1)


def host_view(simulator, address):
    return simulator._bytes(address, 4 * COUNT).view("i4")


@pytest.mark.parametrize(
    ("kind", "take"),
    [
        (ByDLPack, nl.asarray),
        (ByDLPack, nl.from_dlpack),
        (ByDLPack, lambda theirs: nl.from_physical(theirs, "Ab2a", (8, 8))),
        (ByDLPack, lambda theirs: theirs),
        (ByInterface, nl.asarray),
        (ByInterface, lambda theirs: nl.from_physical(theirs, "Ab2a", (8, 8))),
        (ByInterface, lambda theirs: theirs),
    ],
)
def test_we_wait_for_their_work_and_their_memory_waits_for_ours(simulator, kind, take):
    for _ in range(4):  # replayed too
        theirs = kind(simulator)
        values, result = theirs.values, nl.add(take(theirs), 1)
        del theirs
        gc.collect()
        assert not values.any() and not simulator.copied
        assert (np.asarray(result.to_device("cpu")) == 8).all()
        assert (values == -1).all()  # given back
        simulator.copied.clear()


def test_without_a_stream_there_is_no_wait(simulator):
    theirs = ByInterface(simulator)
    theirs.stream = None
    assert not any(nl.asarray(theirs).tolist())


@pytest.mark.parametrize("kind", [ByDLPack, ByInterface])
def test_their_memory_is_shared_on_their_device(simulator, kind):
    theirs = kind(simulator, ordinal=1)
    x = nl.asarray(theirs)
    x[::2] = 3
    assert x.device == "cuda:1" and x.tolist() == theirs.values.tolist() == [3, 7] * 32


def test_only_a_few_of_their_arrays_wait_for_us(simulator, monkeypatch):
    monkeypatch.setattr(device, "MOST_RETIRED", 16)
    total, kept = nl.zeros(COUNT, dtype="i4", device="cuda"), []
    for _ in range(3 * device.MOST_RETIRED):
        kept.append(weakref.ref(theirs := ByInterface(simulator)))
        total += nl.asarray(theirs)
    assert sum(own() is not None for own in kept) <= device.MOST_RETIRED + 1
    assert total.tolist() == [21 * device.MOST_RETIRED] * COUNT


def test_strides_and_read_only_memory_come_in(simulator):
    values = np.arange(24, dtype="f4").reshape(4, 6)
    first = simulator.adopt(values.reshape(-1).view("u1")) + 18 * 4
    more = {"shape": (3, 4), "typestr": "<f4", "strides": (8, -24), "data": (first, True)}
    x = nl.asarray(described(0, 0, **more))
    assert x.tolist() == values[::-1, ::2].T.tolist()
    assert x.__cuda_array_interface__.items() >= more.items()
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mask": object()}, "mask"),
        ({"stream": 0}, "ambiguous"),
        ({"typestr": ">f4", "shape": (4,)}, ">f4"),
        ({"typestr": "<f4", "shape": (2,), "strides": (6,)}, "contiguous copy"),
        ({"strides": (1, 1)}, "strides"),
        ({"data": None}, "malformed"),
        ({"data": (4096, False)}, "no address of CUDA memory"),
    ],
)
def test_interfaces_that_we_cannot_take(simulator, change, words):
    with pytest.raises((BufferError, nl.DeviceError), match=words):
        nl.asarray(described(simulator.adopt(np.zeros(16, "u1")), 16, **change))


def test_an_array_that_would_give_numpy_a_copy_is_shared(simulator):
    class AsJaxDoes(ByDLPack):
        def __array__(self, dtype=None, copy=None):
            return np.full(COUNT, 7)

    for x in nl.from_dlpack(AsJaxDoes(simulator)), nl.asarray(AsJaxDoes(simulator)):
        assert x.device == "cuda:0" and not simulator.copied
    assert nl.asarray(AsJaxDoes(simulator), device="cpu").device == "cpu"


@pytest.mark.parametrize("stream", [None, 1, 2, SIDE])
def test_a_consumers_stream_waits_for_our_work(simulator, stream):
    for value in range(1, 5):
        x, seen = nl.full(COUNT, value, dtype="i4", device="cuda"), []
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
        data, device = fields(capsule)
        assert tuple(device) == x.__dlpack_device__() == (2, 0)
        memory = host_view(simulator, data.value)
        simulator.queue(stream, lambda memory=memory, seen=seen: seen.extend(memory.tolist()))
        del x, capsule, data, device  # nor is the memory freed under their kernel
        nl.ones(COUNT, device="cuda").to_device("cpu")
        simulator.cuCtxSynchronize()
        assert seen == [value] * COUNT


def test_a_consumer_may_decline_the_wait(simulator):
    x = nl.ones(COUNT, dtype="i4", device="cuda")
    queued = len(simulator.queues[1])
    x.__dlpack__(stream=-1)
    assert len(simulator.queues[1]) == queued > simulator.done[1]


def test_our_interface_names_our_stream(simulator):
    x = nl.ones(COUNT, dtype="i4", device="cuda")
    interface = x.__cuda_array_interface__
    simulator.cuStreamSynchronize(interface["stream"])
    assert host_view(simulator, interface["data"][0]).tolist() == [1] * COUNT
    assert not hasattr(nl.ones(3), "__cuda_array_interface__")
    assert nl.zeros((0, 2), device="cuda").__cuda_array_interface__["data"][0] == 0


def test_what_a_consumer_may_ask_for(gpu):
    x = nl.asarray(np.arange(40.0).reshape(1, 20, 2, 1), device="cuda").to("nChw16c")
    for ask in x.__dlpack__, lambda: x.__cuda_array_interface__:
        with pytest.raises(BufferError, match=r"\.physical"):
            ask()
    assert nl.from_dlpack(x.__dlpack__(copy=True)).tolist() == x.tolist()
    assert np.from_dlpack(x, device="cpu", copy=True).tolist() == x.tolist()
    with pytest.raises(BufferError, match="cuda:0"):
        np.from_dlpack(x.to("C"), device="cpu", copy=False)
    for stream in 0, -2, "1":
        with pytest.raises(BufferError, match="not a CUDA stream"):
            x.physical.__dlpack__(stream=stream)


def test_memory_and_events_are_given_back(simulator):
    def work():
        x = nl.asarray(ByInterface(simulator)).to(None, "f4") * 2
        x.__dlpack__(stream=SIDE)
        return x.tolist()

    work()
    gc.collect()
    nl.cuda.synchronize()
    blocks, objects = len(simulator.memory), len(simulator.objects)
    for _ in range(10):
        work()
    nl.cuda.synchronize()
    assert (len(simulator.memory), len(simulator.objects)) == (blocks + 10, objects)  # theirs


def test_a_negative_stride_that_was_divided_as_unsigned(simulator):
    class Backwards(ByDLPack):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            data, _ = fields(capsule)
            data.value += 4 * (COUNT - 1)
            strides = ctypes.c_void_p.from_address(ctypes.addressof(data) + 32)
            ctypes.c_uint64.from_address(strides.value).value = (2**64 - 4) // 4
            return capsule

    assert nl.asarray(Backwards(simulator)).strides == (-4,)


def test_managed_memory_is_asked_for_as_the_hosts_or_shared_by_the_interface(simulator):
    class Managed(ByInterface):
        def __array__(self, *args, **options):
            raise TypeError("no implicit copy")

        def __dlpack_device__(self):
            return 13, 0

        def __dlpack__(self, *, dl_device, **options):
            return self.values.__dlpack__(dl_device=dl_device, **options)

    assert nl.from_dlpack(Managed(simulator)).device == "cpu"
    x = nl.asarray(Managed(simulator))
    assert x.device == "cuda:0" and x.tolist() == [7] * COUNT


@pytest.mark.parametrize("kind", [ByDLPack, ByInterface])
def test_their_arrays_are_operands(simulator, kind):
    x = nl.ones(COUNT, dtype="i4", device="cuda")
    results = x + kind(simulator), nl.fuse(lambda x, y: y * 1 + x)(x, kind(simulator))
    simulator.copied.clear()
    assert [result.tolist() for result in results] == [[8] * COUNT] * 2
