"""Exchange and stream order with PyTorch, CuPy and JAX. These need a real GPU."""

import time
from functools import partial

import numpy as np
import pytest
import torch

import ndlayout as nl
from tests.support import oracle
from tests.support.gpu import REAL
from tests.support.kernels import python_calls

pytestmark = [
    pytest.mark.skipif(not REAL, reason="it needs a real GPU"),
    pytest.mark.filterwarnings("default"),
]

COUNT = 1 << 22
LONG = 200_000_000  # cycles


def busy_then_filled(value):
    """Zeros, until the current stream has slept and then filled them."""
    tensor = torch.zeros(COUNT, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(LONG)
    return tensor.fill_(value)


def late(x):
    """`x + 2`, queued on the default stream behind a long wait."""
    (x + 1).to_device("cpu")  # compiling would outlast the wait
    with torch.cuda.stream(torch.cuda.default_stream()):
        torch.cuda._sleep(LONG)
        return x + 2


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn"])
def test_pytorch_both_ways(name):
    tensor = torch.arange(120, device="cuda").reshape(2, 5, 3, 4).to(getattr(torch, name))
    x = nl.asarray(tensor.permute(0, 2, 3, 1))
    back = torch.from_dlpack(x)
    assert (x.device, x.dtype.name) == ("cuda:0", name)
    assert (back.data_ptr(), back.stride()) == (tensor.data_ptr(), (60, 4, 1, 12))
    blocks = torch.from_dlpack(x.to("nChw8c", "f4").physical).cpu().numpy()
    assert np.array_equal(blocks, oracle.pack(back.float().cpu().numpy(), "aBcd8b"))


@pytest.mark.parametrize("take", [nl.asarray, nl.from_dlpack])
def test_we_wait_for_pytorchs_stream(take):
    for value in range(1, 4):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = take(busy_then_filled(value))
        assert (np.asarray((x * 2).to_device("cpu")) == 2 * value).all()


def test_pytorchs_stream_waits_for_us():
    x = nl.ones(COUNT, dtype="f4", device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (torch.from_dlpack(late(x)) == 3).all().item()


def test_pytorch_does_not_reuse_memory_that_we_still_read():
    with torch.cuda.stream(torch.cuda.Stream()):
        result = late(nl.asarray(torch.ones(COUNT, device="cuda")))
        others = [torch.full((COUNT,), 9.0, device="cuda") for _ in range(4)]
        assert not torch.cuda.default_stream().query()
    assert (np.asarray(result.to_device("cpu")) == 3).all()
    del others


def test_we_do_not_reuse_memory_that_pytorch_still_reads():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(nl.ones(COUNT, dtype="f4", device="cuda"))
        result = tensor + 1  # loading its kernel would wait
        torch.cuda._sleep(LONG)
        torch.add(tensor, 1, out=result.zero_())
        assert not torch.cuda.current_stream().query()
        del tensor
        others = [nl.zeros(COUNT, dtype="f4", device="cuda") for _ in range(4)]
        assert (result == 2).all().item()
    del others


def test_a_result_may_go_on_to_another_stream(monkeypatch):
    monkeypatch.setattr("ndlayout._cuda.device.MOST_RETIRED", 2)
    x, side, seen = torch.ones(COUNT, device="cuda"), torch.cuda.Stream(), []
    x.max(), nl.multiply(x, 2)
    for factor in range(12):
        y = torch.from_dlpack(nl.multiply(x, factor))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG // 20)
            seen.append(y.max())
        del y
        nl.multiply(x, -1)
    torch.cuda.synchronize()
    assert [value.item() for value in seen] == list(range(12))


def test_a_cupy_array_as_out():
    cupy = pytest.importorskip("cupy")
    x, out = cupy.arange(5.0), cupy.zeros(5)
    assert nl.add(x, 1, out=out) is out and (out == x + 1).all()


class ByInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [lambda array: array, ByInterface])
def test_cupy_both_ways_on_its_own_stream(wrap):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.zeros(COUNT, "f4")
        array.fill(1)  # compiling would outlast the wait
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(LONG)
        array.fill(5)
        assert not stream.done
        x = nl.asarray(wrap(array[::-1]))
        assert x.strides == (-4,) and x[0].item() == 5
        assert cupy.asarray(x[::-1]).data.ptr == array.data.ptr
        for take in cupy.asarray, cupy.from_dlpack:
            assert (take(late(x).to("C")) == 7).all()


def test_jax_both_ways(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    array = jax.numpy.arange(12.0).reshape(3, 4)
    x = nl.from_dlpack(array)
    assert x.__cuda_array_interface__["data"][0] == array.unsafe_buffer_pointer()
    assert (jax.numpy.from_dlpack((x * 2).to("C")) == array * 2).all()


@pytest.mark.parametrize("is_warm", [True, False])
def test_pytorchs_graph_captures_our_calls(is_warm):
    def work(rows):
        nl.softmax(nl.asarray(x)[ids] * 2 + rows, out=out)
        return nl.sum(out, 0)

    x, out = torch.zeros(100, 300, device="cuda"), torch.empty(3, 300, device="cuda")
    ids, graph = torch.tensor([5, 0, 7], device="cuda"), torch.cuda.CUDAGraph()
    rows, handed = (nl.ones(300, dtype="f4", device="cuda") for _ in range(2))
    handed.__dlpack__(stream=-1)
    nl.configure()
    for _ in range(3 * is_warm):
        work(rows)
    with torch.cuda.graph(graph):
        total = work(rows)
        del handed, rows
    nl.configure(), nl.cuda.synchronize()
    others = [nl.zeros(300, dtype="f4", device="cuda") for _ in range(20)]
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(out, (x[ids] * 2).softmax(1))
        torch.testing.assert_close(torch.from_dlpack(total), out.sum(0))
    assert not any(other.any() for other in others)
    kept = len(graphs := nl._core.gpus[0].graphs)
    del graph
    for _ in range(100):  # the driver says so from a thread of its own
        nl.cuda.synchronize(), time.sleep(0.001)
    assert len(graphs) < kept


def test_tensors_are_operands_without_python_or_waits():
    x, ids = torch.randn(64, 64, device="cuda"), torch.arange(3, device="cuda")
    calls = [lambda: nl.add(x, x), lambda: nl.softmax(x.T, out=x.T), lambda: nl.take(x, ids, 0)]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for call in calls * 3:
            call()
        torch.cuda._sleep(LONG)
        assert list(map(python_calls, calls)) == [[]] * 3 and not stream.query()


def test_each_call_sees_its_own_tensors():
    for turn in range(12):
        x = torch.randn(8, 8, dtype=torch.complex64, device="cuda")
        x = [x.real, x.imag.T, x.conj().imag, x.real[1:].half()][turn % 4]
        assert torch.equal(torch.from_dlpack(nl.multiply(x, 2)), x * 2)


def test_tensors_of_ever_new_shapes_and_strides():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows, columns, step = rng.integers(1, [400, 400, 3]).tolist()
        x = torch.randn(rows, columns * step, device="cuda")[:, ::step]
        x = x.T if rng.integers(2) else x
        ids = torch.randint(len(x), (rows,), device="cuda")
        torch.testing.assert_close(torch.from_dlpack(nl.softmax(x)), x.softmax(-1))
        assert torch.equal(torch.from_dlpack(nl.take(x, ids, 0)), x[ids])


def test_a_chosen_stream_of_pytorch_or_cupy():
    cupy = pytest.importorskip("cupy")
    for make in torch.cuda.Stream, partial(cupy.cuda.Stream, non_blocking=True):
        tensor = busy_then_filled(3)
        with nl.cuda.stream(make()):
            result = nl.add(tensor, 1)
        del tensor
        assert (torch.from_dlpack(result) == 4).all().item()
