"""Device arrays as users meet them. The oracle is NumPy, or an Array on the host."""

import copy
import inspect
import pickle
import warnings

import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.arrays import assert_holds, dirty
from tests.support.generate import SEEDS
from tests.support.gpu import fetched
from tests.support.peers import require_onednn

pytestmark = pytest.mark.usefixtures("gpu")

SHAPE = 2, 20, 5, 6
VALUES = np.arange(1200, dtype="f4").reshape(SHAPE) / 8 - 40
ON_HOST = r"to_device\('cpu'\)"


def on_gpu(values=VALUES, layout=None):
    return nl.asarray(values).to(layout).to_device("cuda")


@pytest.mark.parametrize("layout", ["C", "nhwc", "nChw16c", "abcd,align=c:64"])
def test_there_and_back(layout):
    x = nl.asarray(VALUES).to(layout)
    y = x.to_device("cuda")
    assert (y.device, y.layout, y.dtype) == ("cuda:0", x.layout, x.dtype)
    assert y.to_device("cuda:0") is y is nl.asarray(y) is nl.asarray(y, device=y.device)
    assert y.to_device("cpu").layout == x.layout
    assert_holds(y.to_device("cpu"), VALUES)


def test_a_view_takes_only_its_own_elements_along(simulator):
    y = on_gpu(layout="nChw16c")[1, 3:7, ::-2]
    simulator.copied.clear()
    assert np.array_equal(y.to_device("cpu"), VALUES[1, 3:7, ::-2])
    assert sum(simulator.copied) <= 16 * 3 * 6 * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: nl.zeros(SHAPE, layout="nChw16c", **options),
        lambda **options: nl.ones(SHAPE, dtype="bfloat16", layout="nChw8c", **options),
        lambda **options: nl.full(SHAPE, -3, dtype="i2", layout="abcd,align=c:64", **options),
        lambda **options: nl.full((2, 3), [1, 2, 3], **options),
        lambda **options: nl.full((2, 3), 1 + 2j, **options),
        lambda **options: nl.full((5, 3), -2, dtype="int4", **options),
        lambda **options: nl.zeros((0, 3), **options),
        lambda **options: nl.ones((), **options),
        lambda **options: nl.arange(7, **options),
        lambda **options: nl.linspace(0, 1, 5, **options),
        lambda **options: nl.eye(3, **options),
        lambda **options: nl.asarray([[1, 2]], dtype="u1", **options),
        lambda **options: nl.asarray(2.5, **options),
        lambda **options: nl.from_dlpack(VALUES, **options),
        lambda **options: nl.astype(VALUES, "i4", **options),
        lambda **options: nl.ones_like(VALUES, **options),
    ],
)
def test_creation(make):
    ours, expected = make(device="cuda"), make()
    assert (ours.device, ours.layout) == ("cuda:0", expected.layout)
    assert fetched(ours).storage.tobytes() == expected.storage.tobytes()


def test_a_new_array_is_where_its_model_is():
    x = on_gpu(layout="nChw16c")
    for made in nl.empty_like(x), nl.zeros_like(x), np.ones_like(x), nl.full_like(x, 2), x.copy():
        assert (made.device, made.layout) == (x.device, x.layout)
    assert copy.deepcopy(x).device == copy.copy(x).device == x.device
    assert nl.zeros_like(x, device="cpu").device == "cpu"
    empty = fetched(nl.empty(SHAPE, layout="nChw16c", device="cuda"))
    assert not empty.physical[:, 1, ..., 4:].any()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_views_share_the_memory_and_launch_nothing(gpu, seed):
    rng = np.random.default_rng(seed)
    x = on_gpu(layout=generate.tag(rng, 4))
    key = *generate.key(rng, SHAPE), None
    views = [
        lambda x: x[key],
        lambda x: x.transpose(3, 1, 0, 2)[None, ::-1],
        lambda x: np.broadcast_to(np.flip(x, 1)[:1], SHAPE),
        lambda x: np.moveaxis(x, 0, -1).mT,
        lambda x: x.view("i4"),
        lambda x: np.split(x, 2, 1)[1],
        lambda x: list(x)[1],
    ]
    if gpu:
        gpu.launched.clear()
    results = [view(x) for view in views]
    assert not (gpu and gpu.launched)
    for view, result in zip(views, results):
        assert result.device == x.device and np.shares_memory(result, x) == bool(result.size)
        oracle.assert_same_bits(result.to_device("cpu"), view(VALUES))


def test_reshaping_and_other_dtypes():
    x = on_gpu()
    assert np.shares_memory(x.reshape(40, 30), x) and x.strides == VALUES.strides
    for view in (
        lambda x: x.transpose(1, 0, 2, 3).reshape(-1, 5),
        lambda x: x[1, 2:].view("u1"),
        lambda x: x.view("c8").imag,
        lambda x: x.T.ravel(),
    ):
        oracle.assert_same_bits(view(x).to_device("cpu"), view(VALUES))


def test_physical_and_back():
    x = on_gpu(layout="nChw16c")
    assert x.physical.device == x.storage.device == x.device
    assert np.array_equal(x.physical.to_device("cpu"), oracle.pack(VALUES, "aBcd16b"))
    for buffer, dtype in (x.physical, None), (x.storage, "f4"):
        again = nl.from_physical(buffer, "nChw16c", SHAPE, dtype)
        assert again.layout == x.layout and np.shares_memory(again, x)
    second = nl.from_physical(x.storage, "nChw16c", (1, *SHAPE[1:]), "f4", offset=32 * 30 * 4)
    assert np.array_equal(second.to_device("cpu"), VALUES[1:])
    with pytest.raises(nl.LayoutError, match="7680"):
        nl.from_physical(x.storage, "nChw16c", (3, *SHAPE[1:]), "f4")


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "int4", "c16"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4), (40, 50)])
def test_it_prints_as_on_the_host(dtype, shape):
    x = nl.asarray((np.arange(np.prod(shape)) % 7).reshape(shape)).to("F", dtype)
    y = x.to_device("cuda")
    assert str(y) == str(x)
    assert repr(y).split() == f"{repr(x)[:-1]}, device='cuda:0')".split()


def test_printing_a_large_array_copies_only_what_is_shown(simulator):
    x = nl.zeros((2000, 2000), dtype="i2", layout="Ab8a", device="cuda")
    x[-1, -1] = 7
    assert "0, 0, 7]]" in repr(x)
    assert sum(simulator.copied) < 200


def test_numbers_are_copied_when_python_asks_for_them():
    x = on_gpu(layout="nChw16c")
    element = x[1, 17, 2, 3]
    assert element.device == x.device
    assert float(element) == x.item(1, 17, 2, 3) == x.item(1125) == VALUES[1, 17, 2, 3]
    assert element > 0 and int(element) == 100 and f"{element:.1f}" == "100.6"
    assert x[0, 0].tolist() == VALUES[0, 0].tolist()
    x[...] = 0
    assert float(element) == 100.625  # as with NumPy's scalars


@pytest.mark.parametrize(
    "ask",
    [
        np.asarray,
        np.array,
        memoryview,
        bytes,
        pickle.dumps,
        lambda x: np.frombuffer(x),
        lambda x: x.tobytes(),
        lambda x: np.ascontiguousarray(x),
        lambda x: VALUES.__setitem__(..., x),
        lambda x: nl.compare(x, x),
        lambda x: nl.guess_layout(x, VALUES),
        lambda x: pytest.importorskip("ncnn") and nl.ncnn.to_mat(x[0]),
        lambda x: x.__dask_tokenize__(),
        lambda x: pytest.importorskip("tvm_ffi") and x.__tvm_ffi_object__(),
        lambda x: nl.guess_layout(VALUES.tobytes(), x),
        lambda x: require_onednn() or nl.onednn.Conv2d(x, input_shape=(1, 20, 8, 8)),
        lambda x: require_onednn() or nl.onednn.Conv2d(VALUES, input_shape=SHAPE)(x),
        lambda x: nl.image.from_tensor(x[:, :3]),
    ],
)
@pytest.mark.parametrize("layout", ["C", "nChw16c"])
def test_the_host_gets_no_values_unasked(ask, layout):
    with pytest.raises((TypeError, ValueError), match=r"to_device\('"):
        ask(on_gpu(layout=layout))


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.bin"])
def test_saving_is_refused_and_leaves_no_file(tmp_path, name):
    x = on_gpu()
    with pytest.raises(TypeError, match=ON_HOST):
        nl.save(tmp_path / name, {"x": x} if name.endswith(("z", "s")) else x)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, host: x + host,
        lambda x, host: host * x,
        lambda x, host: nl.copyto(x, host),
        lambda x, host: nl.copyto(host, x),
        lambda x, host: nl.add(x, 1, out=host),
        lambda x, host: x.__setitem__(0, host[0]),
        lambda x, host: nl.concat([x, host]),
        lambda x, host: nl.fuse(lambda x: x * host)(x),
        lambda x, host: x + host[0, 0, 0].tolist(),
    ],
)
@pytest.mark.parametrize("wrap", [np.array, nl.asarray])
def test_mixing_devices_names_the_call_to_use(mix, wrap):
    x, host = on_gpu(), wrap(VALUES.copy())
    for _ in range(3):
        with pytest.raises(ValueError, match=r"cpu and cuda:0.*to_device\('cuda:0'\)"):
            mix(x, host)
    assert np.array_equal(host, VALUES) and np.array_equal(x.to_device("cpu"), VALUES)


def test_two_gpus(simulator):
    x = on_gpu()
    y = x.to_device("cuda:1")
    assert y.device == (y * 2).device == "cuda:1" and y.__dlpack_device__() == (2, 1)
    assert np.array_equal((y * 2).to_device("cpu"), VALUES * 2)
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        x + y
    assert nl.__array_namespace_info__().devices() == ("cpu", "cuda:0", "cuda:1")


def test_copy_false_and_bad_names():
    with pytest.raises(ValueError, match="from cpu to cuda:0 needs a copy"):
        nl.asarray(VALUES, device="cuda", copy=False)
    for name in "gpu", "cuda:", "cuda:-1", 0:
        with pytest.raises(ValueError, match="device must be 'cpu', 'cuda'"):
            nl.zeros(3, device=name)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("matmul", lambda x: x @ x.mT),
        ("sort", nl.sort),
        ("arctan", np.arctan),
        ("complex", lambda x: x.view("c8") * 2),
        ("indexing", lambda x: x[x > 0]),
        ("indexing", lambda x: x.__setitem__([0, 1], 3)),
    ],
)
def test_what_has_no_kernel_is_refused_by_name(name, call):
    with pytest.raises(TypeError, match=f"{name}.*cuda:0.*{ON_HOST}"):
        call(on_gpu())


def _leaves(result):
    return (
        [leaf for part in result for leaf in _leaves(part)]
        if isinstance(result, (list, tuple))
        else [result]
    )


def _callables():
    for owner in nl, nl.linalg, nl.fft:
        for name in owner.__all__:
            if inspect.isroutine(function := getattr(owner, name)) and "thread" not in name:
                yield name, function
    for name in dir(nl.Array):
        if not name.startswith("_") and name not in ("tofile", "dump"):
            yield (
                f"Array.{name}",
                lambda x, *args, name=name: (
                    member(*args) if callable(member := getattr(x, name)) or args else member
                ),
            )


@pytest.mark.parametrize("count", [1, 2])
def test_every_function_agrees_with_the_host_or_says_what_to_do(count, monkeypatch, tmp_path):
    """The simulator's addresses crash a process that follows them."""
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("ignore")
    served, faults = 0, {}
    for name, function in _callables():
        args = [
            nl.asarray(np.array([[3, 0.5, -1], [0.25, 2, 1], [1, 1, 4]], "f4")) + n
            for n in range(count)
        ]
        there = [arg.to_device("cuda") for arg in args]
        try:
            expected = _leaves(function(*args))
        except Exception:
            continue
        try:
            results = _leaves(function(*there))
        except TypeError as error:
            if "to_device('cpu')" not in str(error):
                faults[name] = error
            continue
        for result, wanted in zip(results, expected, strict=True):
            if isinstance(result, nl.Array) and "empty" not in name:
                served += 1
                if result.device == "cpu" or not np.allclose(
                    result.to_device("cpu"), wanted, 1e-6, 0, True
                ):
                    faults[name] = result
    assert faults == {} and served > 25


def test_assignment_and_updates_in_place():
    x, expected = on_gpu(layout="nChw8c"), VALUES.copy()
    for a in x, expected:
        a[0, 3] = 1.5
        a[1, 2, 3, 4] = np.float32(7)
        a += a[:, ::-1]
        a[:, 1:] = a[:, :-1]
        a *= a[1, 0, 0, 0]
        a[a > 500] = -1
        np.maximum(a, -900, out=a)
    assert_holds(fetched(x), expected)


def test_joining():
    pieces = [
        dirty(VALUES[:, :n], tag).to_device("cuda") for n, tag in ((3, "acdb"), (20, "aBcd16b"))
    ]
    joined = nl.concat(pieces, axis=1, layout="nChw8c")
    assert_holds(fetched(joined), np.concatenate([VALUES[:, :3], VALUES], 1))
    rows = list(on_gpu().reshape(200, 6))
    assert_holds(fetched(np.stack(rows)), VALUES.reshape(200, 6))


def test_a_repeated_call_takes_each_calls_arrays_and_numbers():
    function = nl.fuse(lambda x, k: x * k + 1)
    for k in range(6):
        device = ["cuda", "cuda", "cpu"][k % 3]
        x = nl.asarray(VALUES + k, device=device).reshape(-1)[k % 2 :][:1000]
        result = function(x, k + 0.5) - k
        assert result.device == x.device
        assert np.array_equal(
            result.to_device("cpu"), (VALUES + k).ravel()[k % 2 :][:1000] * (k + 0.5) + 1 - k
        )


def test_negative_powers_of_integers_are_refused_before_anything_is_written():
    x, powers = (nl.asarray(np.arange(5000) % n, device="cuda") for n in (7, 4))
    assert np.array_equal(
        (x**powers).to_device("cpu"), (np.arange(5000) % 7) ** (np.arange(5000) % 4)
    )
    powers[4321] = -1
    x **= powers
    with pytest.raises(ValueError, match="negative"):
        nl.cuda.synchronize()
    assert np.array_equal(x.to_device("cpu"), np.arange(5000) % 7)


@pytest.mark.parametrize("prepare", [lambda function: function, nl.fuse], ids=["eager", "fused"])
def test_scales_on_the_device_are_checked_before_anything_is_written(prepare):
    quantize = prepare(nl.quantize)
    x, out = nl.ones((2, 8), dtype="f4", device="cuda"), nl.zeros((2, 8), dtype="i1", device="cuda")

    def call(scale, zero_point):
        parameters = np.float32([1, scale]), np.int32([0, zero_point])
        quantize(
            x, *(nl.asarray(p, device="cuda") for p in parameters), axis=0, dtype="i1", out=out
        )
        return out[:, 0].tolist()

    for _ in range(3):
        assert call(0.5, 3) == [1, 5]
    for scale, zero_point, words in (0, 0, "scale"), (np.nan, 0, "scale"), (1, 128, "zero point"):
        with pytest.raises(ValueError, match=words):
            call(scale, zero_point)
        assert out[:, 0].tolist() == [1, 5]


def test_a_fused_function_makes_its_constants_where_it_runs():
    function = nl.fuse(lambda x: nl.where(x > 0, x, nl.zeros_like(x)) + np.full_like(x, 2))
    for _ in range(3):
        assert np.array_equal(function(on_gpu()).to_device("cpu"), np.maximum(VALUES, 0) + 2)


@pytest.mark.parametrize("ask", [bool, int, float, bytes, lambda x: x.item()])
def test_nothing_is_copied_for_a_number_that_is_refused(simulator, ask):
    x = on_gpu()
    simulator.copied.clear()
    with pytest.raises((TypeError, ValueError)):
        ask(x)
    assert not simulator.copied


def test_habits_from_other_libraries_get_a_hint(tmp_path):
    x = on_gpu()
    for words, call in {
        r"to_device\('cuda'\)": lambda: x.to("cuda"),
        "use axis=": lambda: x.sum(dim=0),
        "nl.stack": lambda: nl.asarray([x, x]),
        "add with where=": lambda: np.add(x, 1, out=x, where=x > 0),
        "nvptx64": lambda: nl.export(tmp_path / "k", VALUES, layout="nhwc", cpu="sm_87"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()
