"""On the caller's streams and in its graphs, without Python or waits, on the lazy simulator."""

import gc
import sys
import threading
import weakref
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import ndlayout as nl
from ndlayout._cuda import device
from ndlayout._interop import foreign
from tests.support.gpu import described
from tests.support.kernels import python_calls

FIRST, SECOND = 0x7100, 0x7200
VALUES = np.arange(64 * 32, dtype="f4").reshape(64, 32) % 100


def on_gpu(values=VALUES):
    return nl.asarray(values, device="cuda")


def pending(simulator, stream):
    return len(simulator.queues[stream]) - simulator.done[stream]


def _norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def _calls():
    x, ids, gain = on_gpu(), on_gpu([3, 1, 4]), on_gpu(VALUES[0] + 1)
    out, blocked, scales = nl.empty_like(x), x.to("Ab8a"), np.linspace(1, 2, 32, dtype="f4")
    weight = nl.weights.encode(VALUES, "gptq:group=32").to_device("cuda")
    frame, long = on_gpu(np.zeros((8, 8, 3), "u1")), nl.ones(100_000, dtype="f4", device="cuda")
    return {
        "operator": lambda: x + x,
        "number": lambda: nl.multiply(x, 2.5, out=out),
        "zeros": lambda: nl.zeros_like(blocked),
        "tables": lambda: blocked[::3].to("Ab5a"),
        "sum": lambda: x.sum(1),
        "sum in shares": long.sum,
        "argmax": lambda: x.argmax(1),
        "softmax": lambda: nl.softmax(x),
        "norm": partial(nl.fuse(_norm), x, gain),
        "gather": lambda: x[ids],
        "take": lambda: nl.take(x, ids, 1),
        "scales on the host": lambda: nl.quantize(x, scales, axis=1),
        "scales on the device": lambda: nl.quantize(x, gain, axis=1),
        "decode": lambda: weight.decode("f2"),
        "rows": lambda: weight[ids],
        "frame": lambda: nl.image.to_tensor(frame, mean=(0.4, 0.5, 0.6), std=0.25),
    }


@pytest.mark.parametrize("stream", [0, FIRST])
def test_a_repeated_call_enters_no_python_and_neither_waits_nor_copies(simulator, stream):
    with nl.cuda.stream(stream):
        for name, call in _calls().items():
            for _ in range(3):
                call()
            gc.collect()
            simulator.waits.clear(), simulator.copied.clear(), simulator.launched.clear()
            assert python_calls(call) == ["Encoded.__getitem__"] * (name == "rows"), name
            assert (simulator.waits, simulator.copied) == ([], []), name
            assert simulator.launched or name == "zeros"


def test_new_shapes_are_served_by_their_classes(simulator):
    table, gain, norm = on_gpu(), on_gpu(VALUES[0] + 1), nl.fuse(_norm)
    cases = {
        "softmax": (lambda x: nl.softmax(x.T), lambda x: nl.softmax(x.T)),
        "norm": (lambda x: norm(x, gain), lambda x: _norm(x, VALUES[0] + 1)),
        "variance": (lambda x: x.var(0), lambda x: x.var(0)),
        "gather": (lambda x: table[x[:, 0].astype("i8")], lambda x: VALUES[x[:, 0].astype("i8")]),
        "conversion": (lambda x: x.to("F", "f2"), lambda x: x),
    }
    rng = np.random.default_rng(0)
    for name, (ours, oracle) in cases.items():
        planned = 0
        for rows in range(300, 360):
            values, results = rng.integers(9, size=(rows, 32)).astype("f4"), []
            x = on_gpu(values)
            entered = python_calls(lambda x=x, f=ours, results=results: results.append(f(x)))
            planned += "launches_of" in entered
            np.testing.assert_allclose(results[0].to_device("cpu"), oracle(values), 1e-5)
        assert planned < 15, name
    for rows in range(60, 100):  # each class's error has its own shape's size
        with pytest.raises(IndexError, match=f"index 100 .* size {rows}"):
            nl.empty((rows, 4), device="cuda")[on_gpu([100])].tolist()


def test_a_growing_row_needs_few_kernels(simulator):
    for length in range(1, 1500, 23):
        nl.softmax(nl.empty((9, length), dtype="f2", device="cuda"))
    assert len(set(simulator.launched)) <= 12


def test_work_goes_to_the_chosen_stream(simulator):
    x = on_gpu()
    for given in FIRST, SimpleNamespace(__cuda_stream__=lambda: (0, FIRST)):
        with nl.cuda.stream(SECOND), nl.cuda.stream(given):
            y = x + 1
            assert y.__cuda_array_interface__["stream"] == FIRST
        assert pending(simulator, FIRST) and not pending(simulator, SECOND)
        nl.cuda.synchronize()
    with nl.cuda.stream(FIRST):
        thread = threading.Thread(target=nl.add, args=(x, 1))
        thread.start(), thread.join()
        nl.ones(3, device="cuda:1")  # the stream is another device's
    assert not pending(simulator, FIRST)


def test_what_is_no_stream(simulator):
    for given, error in ("1", TypeError), (None, TypeError), (-1, TypeError), (2, ValueError):
        with pytest.raises(error, match="stream"), nl.cuda.stream(given):
            pass
    with pytest.raises(ValueError, match="'cpu'"):
        nl.cuda.synchronize("cpu")


@pytest.mark.parametrize("streams", [(FIRST, SECOND), (0, FIRST), (FIRST, 0)])
def test_memory_remembers_its_stream(simulator, streams):
    first, second = (partial(nl.cuda.stream, stream) for stream in streams)
    for _ in range(3):
        with first():
            x = on_gpu() + 1
        with second():
            y = x * 2  # reads what the first writes
        with first():
            x[...] = 0  # writes what the second reads
            assert not x.any()
            z = x + 3
        with second():
            w = z + y
        del z  # freed on the first while the second reads it
        with first():
            on_gpu()
        assert np.array_equal(w.to_device("cpu"), 2 * VALUES + 5)


def test_streams_that_only_read_do_not_wait_for_each_other(simulator):
    x = on_gpu()
    with nl.cuda.stream(FIRST):
        kept = x + 1
    with nl.cuda.stream(SECOND):
        assert (x + 1).tolist() == (VALUES + 1).tolist()
    assert pending(simulator, FIRST) and kept.tolist() == (VALUES + 1).tolist()


def test_a_stream_may_be_destroyed_while_arrays_remember_it(simulator):
    with nl.cuda.stream(stream := 0x7300):
        x, y, handed = on_gpu() + 1, on_gpu() + 2, on_gpu()
        handed.__dlpack__(stream=stream)
    simulator.destroyed.add(stream)
    del y, handed
    assert np.array_equal((x * 2).to_device("cpu"), 2 * VALUES + 2)
    nl.cuda.synchronize()


def test_freeing_never_waits_and_what_went_out_is_freed_after_every_stream(simulator, monkeypatch):
    monkeypatch.setattr(device, "MOST_RETIRED", 8)
    blocks, seen = len(simulator.memory), []
    for number in range(40):
        x = nl.full(100, number, dtype="u1", device="cuda")
        x.__dlpack__(stream=[FIRST, -1, 1, 2][number % 4])
        # The consumer goes on to a stream of which we are not told.
        memory = simulator._bytes(x._address, 100)
        simulator.queue(SECOND, partial(simulator.reach, *simulator.mark(1)))
        simulator.queue(SECOND, lambda memory=memory: seen.append(memory[0]))
        del x
    assert not simulator.waits
    simulator.cuStreamSynchronize(device.device(0).releases)
    assert len(simulator.memory) <= blocks + 8 and seen[:32] == list(range(32))
    nl.cuda.empty_cache()
    assert len(simulator.memory) <= blocks


@pytest.mark.parametrize("is_warm", [True, False])
def test_calls_are_captured_in_a_graph_which_keeps_what_it_needs(simulator, is_warm):
    def work():
        return nl.softmax(x[ids] * 2, 1).argmax(1) + x.sum().astype("i8")

    x, ids, escaped = on_gpu(VALUES * 0), on_gpu([3, 1, 4]), on_gpu()
    escaped.__dlpack__(stream=-1)
    plain, theirs = on_gpu(), described(simulator.adopt(np.zeros(8, "u1")), 8, stream=1)
    nl.configure(), gc.collect()
    for _ in range(3 * is_warm):
        work()
    nl.cuda.synchronize()
    with nl.cuda.stream(FIRST), simulator.capturing(FIRST) as graph:
        result = work()
        del escaped, plain
        nl.zeros(5, device="cuda"), nl.asarray(theirs)
        with pytest.raises(nl.DeviceError, match="being captured"):
            result.tolist()
    nl.configure(), gc.collect(), nl.cuda.synchronize()
    for values in VALUES, VALUES[::-1, ::-1]:
        x[...] = on_gpu(values)
        graph.launch(0)
        assert result.tolist() == (values[[3, 1, 4]].argmax(1) + values.sum()).tolist()
    blocks = len(simulator.memory)
    graph.destroy()
    nl.cuda.synchronize()
    assert len(simulator.memory) <= blocks - 4


def test_a_failed_check_is_raised_once_at_the_next_wait(gpu):
    x, out = on_gpu(), nl.zeros((2, 32), dtype="f4", device="cuda")
    for wait in nl.cuda.synchronize, x.tolist, x[0, 0].item, partial(x.to_device, "cpu"):
        for _ in range(3):  # so that the wait is replayed
            wait()
        nl.take(x, on_gpu([1, 64]), 0, out=out)
        with pytest.raises(IndexError, match=r"index 64 is out of bounds .* size 64") as caught:
            wait()
        assert "earlier call" in caught.value.__notes__[0] and not out.any()
    assert np.array_equal(nl.take(x, on_gpu([1, 63]), 0, out=out).to_device("cpu"), VALUES[[1, 63]])
    with pytest.raises(IndexError, match="index -65"):
        x[[0, -65]]


@pytest.mark.parametrize("then", [lambda x, ids: x[ids], lambda x, ids: x.__dlpack__()])
def test_a_program_that_never_waits_hears_of_a_failure_too(simulator, then):
    x, good, bad = on_gpu(), on_gpu([1]), on_gpu([99])
    for _ in range(3):
        then(x, good)
    x[bad]
    simulator.cuCtxSynchronize()
    with pytest.raises(IndexError, match="index 99"):
        then(x, good)


@pytest.fixture
def torch(simulator, monkeypatch):
    """As much of a PyTorch with CUDA as we ask for."""

    class Tensor:
        is_cuda, is_cpu, is_nested, requires_grad = True, False, False, False
        dtype, layout = "torch.float32", "strided"
        is_neg = is_conj = get_device = staticmethod(int)

        def __init__(self, values):
            self.values, self.shape = values, values.shape
            self.address = simulator.adopt(values.reshape(-1).view("u1"))

        def untyped_storage(self):
            return self

        def data_ptr(self):
            return self.address

        def stride(self):
            return tuple(stride // 4 for stride in self.values.strides)

    module, core = ModuleType("torch"), ModuleType("torch._C")
    module.Tensor, module.nn, module._C = Tensor, SimpleNamespace(Parameter=Tensor), core
    module.strided, module.version, module.current = "strided", SimpleNamespace(hip=None), FIRST
    module.autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=id))
    core._cuda_getCurrentRawStream = lambda ordinal: module.current
    monkeypatch.setitem(sys.modules, "torch", module)
    monkeypatch.setitem(sys.modules, "torch._C", core)
    yield module
    foreign.importer.cache_clear(), foreign.is_tensor.cache_clear()


def test_tensors_are_operands_on_pytorchs_stream_without_python(simulator, torch):
    for turn, shape in enumerate([(8, 4)] * 4 + [(4, 8)]):
        x, out = (torch.Tensor(np.zeros(shape, "f4")) for _ in range(2))
        simulator.queue(FIRST, partial(x.values.fill, turn))
        entered = python_calls(lambda x=x, out=out: nl.add(x, 1, out=out))
        assert (turn != 3 or not entered) and nl.multiply(out, 2, out=out) is out
        alive = weakref.ref(x)
        del x
        assert alive() is None and not simulator.waits  # PyTorch reuses it in the stream's order
        simulator.reach(*simulator.mark(FIRST))
        assert (out.values == 2 * turn + 2).all()
    out.requires_grad = True
    with pytest.raises(ValueError, match="needs grad"):
        nl.add(out, 1, out=out)


def test_tensors_of_new_shapes_have_classes_too(simulator, torch):
    planned = 0
    for rows in range(300, 340):
        values = np.arange(rows * 8, dtype="f4").reshape(rows, 8)
        x, results = torch.Tensor(values), []
        entered = python_calls(lambda x=x, results=results: results.append(nl.sum(x, 1)))
        planned += "launches_of" in entered
        assert results[0].tolist() == values.sum(1).tolist()
    assert planned < 8


def test_another_stream_waits_for_pytorchs_and_holds_its_tensor(simulator, torch):
    for turn in range(4):
        x = torch.Tensor(np.zeros(8, "f4"))
        nl.add(x, 1)
        simulator.queue(FIRST, partial(x.values.fill, turn))
        with nl.cuda.stream(SECOND):
            result, alive = nl.add(x, 1), weakref.ref(x)
            del x
            assert alive() and result.tolist() == [turn + 1] * 8
        assert alive() is None


def test_an_interface_on_the_chosen_stream(simulator):
    values = np.zeros(16, "u1")
    simulator.queue(FIRST, partial(values.fill, 7))
    with nl.cuda.stream(SECOND):
        x = nl.asarray(described(simulator.adopt(values), 16, stream=FIRST))
    assert x.tolist() == [7] * 16
