"""Arrays as the chunks of a dask.array. The oracle is NumPy on the logical array."""

import json
import os
import pickle
import runpy

import dask
import dask.array as da
import numpy as np
import pytest
import safetensors.numpy
from dask.base import tokenize
from dask.distributed import Client
from dask.sizeof import sizeof

import ndlayout as nl
from tests.support import oracle
from tests.support.arrays import dirty
from tests.support.oracle import BFLOAT16, assert_same_bits
from tests.support.process import ROOT, run_python

# Small whole numbers, so that sums are exact in any order.
LOGICAL = np.random.default_rng(0).integers(-9, 10, (2, 20, 3, 5)).astype(np.float32)
CHUNKS = (2, 12, 3, 3)  # these cut through the blocks
TAGS = ["aBcd8b", "acdb"]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "dask_repack.py"))
LEAN_WORKERS = {  # profiling, and dask.array's optional import of SciPy, would take seconds
    "distributed.worker.profile.enabled": False,
    "distributed.worker.preload": ["import sys\nsys.modules['scipy'] = None"],
}

KEEP_THE_LAYOUT = {
    "whole": lambda x: x,
    "slice": lambda x: x[1:, 3:17, ::2],
    "reverse": lambda x: x[:, ::-1],
    "concatenate": lambda x: np.concatenate([x, x[:, :3]], axis=1),
    "elementwise": lambda x: np.where(x > 0, x * x, -x) + 1,
    "broadcast": lambda x: x - x.max(axis=1, keepdims=True),
    "cast": lambda x: x.astype(np.int8),
    "nansum": lambda x: np.nansum(x, axis=2, keepdims=True),
}
OTHERS = {
    "element": lambda x: x[1, 13, 2, 4],
    "plane": lambda x: x[0, 17],
    "empty": lambda x: x[:, :0],
    "take": lambda x: x[:, [19, 2, 13]],
    "stack": lambda x: np.stack([x, -x], axis=2),
    "transpose": lambda x: x.transpose(1, 3, 0, 2),
    "reshape": lambda x: x.reshape(2, 20, 15),
    "cumsum": lambda x: x.cumsum(axis=1),
    "matmul": lambda x: x @ x.swapaxes(2, 3),
    "tensordot": lambda x: np.tensordot(x, x, ((1, 2, 3), (1, 2, 3))),
}


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(tag="aBcd8b", logical=LOGICAL):
    return da.from_array(dirty(logical, tag), chunks=CHUNKS)


def assert_is(result, expected, tag):
    """By its bytes: it has the values, the layout, and zeros for padding."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.layout.format == tag
    assert_same_bits(result.physical, oracle.pack(expected, tag))


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("name", KEEP_THE_LAYOUT)
def test_results_keep_the_layout(name, tag):
    operation = KEEP_THE_LAYOUT[name]
    lazy = operation(chunked(tag))
    assert isinstance(lazy._meta, nl.Array)
    assert_is(lazy.compute(), operation(LOGICAL), tag)


@pytest.mark.parametrize("name", OTHERS)
def test_other_operations(name):
    result = OTHERS[name](chunked()).compute()
    assert isinstance(result, nl.Array)
    assert_same_bits(result, OTHERS[name](LOGICAL))


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "min", "max", "argmax", "any"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (1, True), (-1, False)])
def test_reductions(name, axis, keepdims):
    # No ties: of equal elements, Dask's argmax takes the one in the first chunk.
    logical = np.random.default_rng(1).permutation(LOGICAL.size).reshape(LOGICAL.shape) + 0.0
    lazy = getattr(chunked(logical=logical), name)(axis=axis, keepdims=keepdims, split_every=2)
    result, expected = lazy.compute(), getattr(logical, name)(axis=axis, keepdims=keepdims)
    np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-14, strict=True)
    if keepdims and name != "argmax":
        assert result.layout.format == "aBcd8b"


def test_every_chunk_is_an_array_in_the_layout():
    lazy = chunked().rechunk((1, 7, 2, 5))
    for chunk in dask.compute(*lazy.to_delayed().ravel()):
        assert chunk.copy().layout.format == "aBcd8b"
    assert_is(lazy.compute(), LOGICAL, "aBcd8b")


def test_map_blocks_changes_the_layout():
    lazy = da.from_array(LOGICAL, chunks=CHUNKS).map_blocks(nl.asarray)
    packed = lazy.map_blocks(nl.Array.to, "nChw4c", "bfloat16")
    assert packed.dtype == BFLOAT16
    assert_is(packed.compute(), LOGICAL.astype(BFLOAT16), "aBcd4b")


def test_a_fused_function_maps_over_blocks_of_different_layouts():
    lazy = da.map_blocks(nl.fuse(lambda a, b: a * b + 1), chunked(), chunked("acdb"))
    assert_is(lazy.compute(), LOGICAL * LOGICAL + 1, "aBcd8b")


def test_bfloat16():
    logical = LOGICAL.astype(BFLOAT16)
    lazy = chunked(logical=logical)
    assert_is((lazy + lazy)[:, 5:].compute(), (logical + logical)[:, 5:], "aBcd8b")
    assert_same_bits(lazy.max(axis=1).compute(), logical.max(axis=1))
    assert_same_bits(lazy.mean(axis=1, dtype=np.float32).compute(), LOGICAL.mean(axis=1))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to("nchw,align=h:64"),
        lambda x: x.to("ncnn:pack4"),
        lambda x: x.to("OIhw4i8o2i")[:, 17:2:-3].T,
        lambda x: x[:1].to("nChw8c").broadcast_to(x.shape),
        lambda x: x[0, 0, 0, 0],
    ],
)
def test_gaps_views_and_scalars(make):
    x = make(nl.asarray(LOGICAL))
    assert_same_bits((da.from_array(x, chunks=4) + 1).compute(), np.asarray(x) + 1)


def test_threads_run_kernels(jit):
    result = (chunked() * 2).compute(scheduler="threads", num_workers=4)
    assert_is(result, LOGICAL * 2, "aBcd8b")


@pytest.mark.parametrize(
    "mix",
    [
        lambda d, x: d - x,
        lambda d, x: x - d,
        lambda d, x: np.subtract(d, x),
        lambda d, x: np.subtract(x, d),
        lambda d, x: np.concatenate([x, d]),
        lambda d, x: np.where(x > 0, x, d),
    ],
)
def test_an_array_meets_a_dask_array_unannounced(mix, monkeypatch):
    known = [kind for kind in da.chunk_types._HANDLED_CHUNK_TYPES if kind is not nl.Array]
    monkeypatch.setattr(da.chunk_types, "_HANDLED_CHUNK_TYPES", known)
    lazy = mix(chunked(logical=LOGICAL * 3), dirty(LOGICAL, "aBcd8b"))
    assert isinstance(lazy, da.Array)
    assert_is(lazy.compute(), mix(LOGICAL * 3, LOGICAL), "aBcd8b")


def test_what_dask_declines_is_refused():
    with pytest.raises(TypeError, match="NotImplemented"):
        np.add.at(nl.zeros(3), [0], da.ones(1))


def test_tokens_ignore_padding_and_gaps():
    clean = nl.asarray(LOGICAL).to("aBcd8b")
    assert tokenize(dirty(LOGICAL, "aBcd8b")) == tokenize(clean)
    assert tokenize(pickle.loads(pickle.dumps(clean))) == tokenize(clean)
    assert chunked().name == da.from_array(clean, chunks=CHUNKS).name

    pitched = nl.asarray(LOGICAL).to("nchw,align=h:64")
    before = tokenize(pitched), tokenize(clean[:, :3])
    pitched.storage[20:64] = 0xFF
    clean[:, 3:] = 7
    assert (tokenize(pitched), tokenize(clean[:, :3])) == before


def test_tokens_tell_arrays_apart():
    zeros, square = nl.zeros((8, 8), dtype="int16"), nl.asarray(np.arange(64).reshape(8, 8))
    last = nl.zeros((8, 8), dtype="int16", layout="aB3b")
    last[-1, -1] = 1
    arrays = [
        *(zeros.to(format) for format in ["C", "F", "aB4b", "aB3b", "ab,align=a:64"]),
        *(zeros.view(dtype) for dtype in ["uint16", "float16", "bfloat16"]),
        zeros.reshape(4, 16),
        zeros[:0],
        zeros[0, 0],
        last,
        *(square, square.T, square[::-1], square[:4], square[4:]),
        *(square[row].broadcast_to((rows, 8)) for row in (0, 1) for rows in (8, 2**40)),
    ]
    assert len(set(map(tokenize, arrays))) == len(arrays)


def test_tokens_and_sizes_do_not_import_dask():
    code = """
        import sys
        x = nl.ones((2, 3), layout="aB2b")
        x.__dask_tokenize__(), sys.getsizeof(x)
        print("dask" in sys.modules)
    """
    assert run_python(code) == "False"


def test_sizeof_counts_padding_but_not_what_a_view_skips():
    x = nl.zeros((1, 3, 100, 100), dtype="float32", layout="nChw16c")
    overhead = sizeof(x[:0])
    assert sizeof(x) - overhead == 16 * 100 * 100 * 4
    assert sizeof(x[..., :10]) - overhead == 16 * 100 * 10 * 4
    assert sizeof(nl.zeros(5).broadcast_to((10**9, 5))) - overhead == 5 * 8
    assert sizeof(nl.zeros((10, 3), layout="ab,align=a:64")) - overhead == 10 * 64


def test_the_example_stays_within_its_folders(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../other.safetensors"}}))
    with pytest.raises(ValueError, match="not beside it"):
        EXAMPLE["repack"](index, tmp_path / "packed", "bfloat16")
    assert not (tmp_path / "packed").exists()


def test_on_a_cluster_of_processes(tmp_path, capsys):
    """One test, since starting the workers is most of its time."""
    with dask.config.set(LEAN_WORKERS), EXAMPLE["local_cluster"](2) as cluster:
        with Client(cluster) as client, dask.config.set(scheduler=client):
            check_arrays_cross(client)
        check_the_example(tmp_path, cluster.scheduler_address)
    assert capsys.readouterr().out == "4 tensors in 2 shards, 10,336 bytes\n"


def check_arrays_cross(client):
    processes = client.run(os.getpid)
    assert len({os.getpid(), *processes.values()}) == 3
    logical = LOGICAL.astype(BFLOAT16)
    x = nl.asarray(logical).to("aBcd8b")

    first, second = processes
    there = client.scatter(x, workers=[first])
    assert client.submit(tokenize, there, workers=[second]).result() == tokenize(x)
    assert_is(client.submit(nl.negative, there, workers=[second]).result(), -logical, "aBcd8b")

    lazy = chunked(logical=logical)
    assert_is((lazy + lazy).rechunk((1, 7, 3, 5)).compute(), logical + logical, "aBcd8b")
    assert_is(lazy.persist().max(2, keepdims=True).compute(), logical.max(2)[:, :, None], "aBcd8b")
    assert_is(chunked().rechunk((1, 7, 3, 5), method="p2p").compute(), LOGICAL, "aBcd8b")


def check_the_example(folder, scheduler):
    shards = {
        "model-1.safetensors": {
            "conv": LOGICAL[:, :, :, :3].copy(),
            "bias": LOGICAL[0, :4, 0, 0] + 0,
        },
        "model-2.safetensors": {"linear": LOGICAL[:, :, 0, 0] + 0, "ids": np.arange(10)[None]},
    }
    weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
    for shard, tensors in shards.items():
        safetensors.numpy.save_file(tensors, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))

    EXAMPLE["main"]([str(index), str(folder / "packed"), "--dtype=f16", "--scheduler", scheduler])

    total, tags = 0, {"conv": "ABcd16b16a", "linear": "AB16b16a"}
    for shard, tensors in shards.items():
        stored = safetensors.numpy.load_file(folder / "packed" / shard)
        assert stored.keys() == tensors.keys()
        for name, values in tensors.items():
            expected = oracle.pack(values.astype("f2"), tags[name]) if name in tags else values
            assert_same_bits(stored[name], expected)
            assert_same_bits(
                nl.load(folder / "packed" / shard)[name], values.astype(expected.dtype)
            )
            total += expected.nbytes
    written = json.loads((folder / "packed" / index.name).read_text())
    assert written == {"metadata": {"total_size": total}, "weight_map": weight_map}
