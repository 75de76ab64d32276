import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import ndlayout as nl
from tests.support import generate, oracle

DATA = Path(__file__).parents[1] / "data"


def samples():
    logical = np.arange(90, dtype=np.float32).reshape(2, 5, 3, 3)
    x = nl.asarray(logical)
    return {
        "plain": x,
        "fortran": x.to("F", "int16"),
        "blocked": x.to("nChw4c", "bfloat16"),
        "gaps": x[0].to("ncnn"),
        "padded": x.to("nhwc,pad=c:8", "uint8"),
        "weighted": x[0, :, 0, 0].to("xla:{0:T(8)(2)(2,1)}", "float16"),
        "scalar": nl.asarray(True),
        "empty": nl.zeros((0, 3)),
        "名前 [1]": nl.asarray(np.complex64([1j])),
    }


def assert_same_arrays(loaded, expected):
    assert list(loaded) == list(expected)
    for name, x in expected.items():
        assert loaded[name].layout == x.layout
        oracle.assert_same_bits(loaded[name], x, name)


@pytest.mark.parametrize("mmap", [False, True])
def test_safetensors_keep_values_dtypes_and_layouts(tmp_path, mmap):
    nl.save(tmp_path / "a b.SafeTensors", samples())
    loaded = nl.load(tmp_path / "a b.SafeTensors", mmap=mmap)
    assert_same_arrays(loaded, samples())
    assert loaded["plain"].storage.flags.writeable != mmap
    assert loaded["gaps"].to(dtype="int8").layout.strides[0] == 16


def test_a_version_1_file_opens():
    assert_same_arrays(nl.load(DATA / "arrays-v1.safetensors"), samples())


def test_the_official_reader_sees_physical_arrays(tmp_path):
    arrays = samples()
    nl.save(tmp_path / "a.safetensors", arrays)
    with safetensors.safe_open(tmp_path / "a.safetensors", "numpy") as file:
        ours = json.loads(file.metadata()["ndlayout"])
        for name, x in arrays.items():
            stored = x.storage.view(x.dtype) if name == "gaps" else x.physical
            oracle.assert_same_bits(file.get_tensor(name), stored, name)
    assert ours["version"] == 1
    assert ours["tensors"]["blocked"] == {"format": "aBcd4b", "shape": [2, 5, 3, 3]}


def test_the_official_writers_files_load(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {str(dtype): generate.values(rng, (3, 2), dtype) for dtype in oracle.COMPILED}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors")
    loaded = nl.load(tmp_path / "a.safetensors")
    for name, values in arrays.items():
        oracle.assert_same_bits(loaded[name], values)


@pytest.mark.parametrize("extension", ["npy", "safetensors"])
def test_one_array_or_view_comes_back_as_one(tmp_path, extension):
    blocked = samples()["blocked"]
    for x in (
        *samples().values(),
        blocked[:, 1:4],
        blocked[::-1].T,
        blocked[1].broadcast_to((2, 5, 3, 3)),
    ):
        nl.save(tmp_path / f"a.{extension}", x)
        oracle.assert_same_bits(nl.load(tmp_path / f"a.{extension}"), x)
        if extension == "npy":
            oracle.assert_same_bits(np.load(tmp_path / "a.npy"), x)


def test_dirty_padding_is_not_saved(tmp_path):
    nl.save(tmp_path / "a.safetensors", {"x": nl.from_physical(np.ones(4, "f4"), "A4a", 3)})
    assert safetensors.numpy.load_file(tmp_path / "a.safetensors")["x"].tolist() == [[1, 1, 1, 0]]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_numpys_files_load(tmp_path, version):
    base = np.arange(6).reshape(2, 3)
    for values in base, base.T, base.astype(">f4"), base.T.astype(">i2"), base[0, 0, ...], base[:0]:
        with open(tmp_path / "a.npy", "wb") as file:
            np.lib.format.write_array(file, values, version)
        assert nl.load(tmp_path / "a.npy", mmap=True).tolist() == values.tolist()


def test_keywords_describe_the_file(tmp_path):
    x = samples()["blocked"]
    np.save(tmp_path / "a.npy", x.physical)
    with pytest.raises(ValueError, match="no stated type"):
        nl.load(tmp_path / "a.npy")
    loaded = nl.load(tmp_path / "a.npy", layout="nChw4c", shape=x.shape, dtype="bfloat16")
    assert_same_arrays({"x": loaded}, {"x": x})


def forged(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


def described(version=1, **fields):
    ours = {"version": version, "tensors": {"x": fields}}
    return forged({"x": entry(), "__metadata__": {"ndlayout": json.dumps(ours)}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff" * 16, "not a .safetensors file"),
        (forged(b"[" * 100_000), "header is damaged"),
        (forged(b"\xff\xfe{"), "header is damaged"),
        (forged([]), "not a JSON object"),
        (forged(b'{"x": 1, "x": 2}'), "appears twice"),
        (forged({"x": 1}), "entry is damaged"),
        (forged({"x": entry(shape=[-2])}), "entry is damaged"),
        (forged({"x": entry(dtype="F5", data_offsets=[8, 0])}), "entry is damaged"),
        (forged({"x": entry(dtype="F5", data_offsets=[0, 9])}), "truncated"),
        (forged({"x": entry(shape=[3])}), "takes 12 bytes"),
        (forged({"x": entry(shape=[2**40], data_offsets=[0, 2**42])}), "truncated"),
        (forged({"x": entry(), "y": entry()}), "overlap"),
        (forged({"x": entry()}, bytes(9)), "hole"),
        (forged({"x": entry(), "__metadata__": {"a": 1}}), "metadata is damaged"),
        (described(5), "upgrade"),
        (described(2, format="a", shape=[2], dtype="int4"), "only U8 can hold"),
        (described(format="a"), "needs a format and a shape"),
        (described(format="A4a", shape=[2]), r"stored with shape \(1, 4\)"),
        (described(format="q", shape=[2]), "tensor 'x': format 'q'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_safetensors(tmp_path, content, message):
    (tmp_path / "a.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=f"a.safetensors.*{message}"):
        nl.load(tmp_path / "a.safetensors")


@pytest.mark.parametrize("extension", ["npy", "safetensors"])
def test_a_file_cut_anywhere_is_refused(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    nl.save(path, np.arange(4))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            nl.load(path, mmap=bool(length % 2))


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([None]))
    with pytest.raises(TypeError, match="object is not supported"):
        nl.load(tmp_path / "a.npy")


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "a.safetensors"
    nl.save(path, {"x": [1]})
    with pytest.raises(TypeError, match="complex128"):
        nl.save(path, {"x": [1j]})
    with pytest.raises(ValueError, match="one array, not 2"):
        nl.save(tmp_path / "a.npy", {"x": 1, "y": 2})
    with pytest.raises(ValueError, match="no known extension"):
        nl.save(tmp_path / "a.txt", 1)
    with pytest.raises(FileNotFoundError, match=r"no such folder.*missing"):
        nl.save(tmp_path / "missing" / "a.npy", 1)
    assert list(tmp_path.iterdir()) == [path]
    assert nl.load(path)["x"].tolist() == [1]


def test_more_physical_axes_than_a_shape_can_have(tmp_path):
    x = nl.ones(3, layout="a" + "1a" * 40)
    nl.save(tmp_path / "x.safetensors", x)
    assert nl.load(tmp_path / "x.safetensors").layout == x.layout
