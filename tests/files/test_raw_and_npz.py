import io
import os
import struct
import zipfile

import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.command import run
from tests.support.systems import WINDOWS

pytestmark = pytest.mark.usefixtures("in_own_folder")

LOGICAL = np.arange(40, dtype=np.int16).reshape(2, 5, 2, 2)
PACKED = oracle.pack(LOGICAL, "aBcd4b")
SAID = {"layout": "nChw4c", "shape": LOGICAL.shape, "dtype": "int16"}


@pytest.mark.parametrize("mmap", [False, True])
def test_a_raw_dump_holds_the_storage(tmp_path, mmap):
    path = tmp_path / "出力 1.BIN"
    nl.save(path, nl.asarray(LOGICAL).to("nChw4c"))
    assert path.read_bytes() == PACKED.tobytes()
    oracle.assert_same_bits(nl.load(path, mmap=mmap, dtype="int16"), PACKED.ravel())
    path.write_bytes(b"odd" + PACKED.tobytes() + b"trailer")
    x = nl.load(path, mmap=mmap, offset=3, **SAID)
    oracle.assert_same_bits(x, LOGICAL)
    assert x.storage.flags.writeable != mmap
    view = nl.Layout("nChw4c", LOGICAL.shape)[1, ::-2]
    x = nl.load(path, mmap=mmap, offset=3, layout=view, dtype="int16")
    oracle.assert_same_bits(x, LOGICAL[1, ::-2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": None}, "does not say what its 128 bytes hold"),
        ({"shape": None}, "shape="),
        ({"dtype": "float32"}, "needs 256 bytes"),
        ({"shape": (2**20, 2**20, 2, 2)}, "has 128"),
        ({"offset": 2}, "needs 128 bytes"),
        ({"offset": 129}, "outside the file"),
        ({"offset": -1}, "outside the file"),
        ({"layout": None, "shape": None, "offset": 1}, "127 bytes are not a whole number"),
    ],
)
def test_a_dump_that_does_not_fit_is_refused(changes, message):
    PACKED.tofile("a.raw")
    with pytest.raises(ValueError, match=f"a.raw.*{message}"):
        nl.load("a.raw", **SAID | changes)


@pytest.mark.parametrize("name", ["dump.dat", "conv1.bytes", "output_0", "0.1"])
def test_a_dump_may_have_any_name(name):
    PACKED.tofile(name)
    oracle.assert_same_bits(nl.load(name, **SAID), LOGICAL)
    with pytest.raises(ValueError, match=r"no known extension.*raw dump with dtype="):
        nl.load(name)
    np.save("golden.npy", LOGICAL)
    assert "nChw4c" in run(f"guess {name} golden.npy").stdout
    run(f"compare {name} golden.npy --from nChw4c")
    run(f"convert {name} out.npy --from nChw4c --shape 2,5,2,2 --from-dtype i16")
    oracle.assert_same_bits(np.load("out.npy"), LOGICAL)


def test_only_a_dump_takes_an_offset_and_only_a_file_is_opened():
    np.save("a.npy", LOGICAL)
    with pytest.raises(ValueError, match="only for raw dumps"):
        nl.load("a.npy", offset=0)
    (os.mkdir if WINDOWS else os.mkfifo)("pipe.npy")
    with pytest.raises(ValueError, match="pipe or device"):
        nl.load("pipe.npy")


def test_bytes_in_fortran_order_are_read_in_logical_order():
    np.save("a.npy", np.asfortranarray(LOGICAL))
    oracle.assert_same_bits(nl.load("a.npy", dtype="int8"), LOGICAL.view("i1"))


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpys_archives_load(save, mmap):
    arrays = {"a/b": LOGICAL, "名": LOGICAL.T.astype(">f8"), "0": LOGICAL[:0], "s": np.array(1.5)}
    arrays["zeros"] = np.zeros(1 << 21, np.uint8)  # shrinks a thousandfold, and is no bomb
    save("a.npz", **arrays)
    loaded = nl.load("a.npz", mmap=mmap)
    assert list(loaded) == list(arrays)
    assert all(np.array_equal(np.asarray(loaded[name]), arrays[name]) for name in arrays)
    assert loaded["a/b"].storage.flags.writeable != (mmap and save is np.savez)


def test_our_archives_open_in_numpy_and_map_aligned():
    arrays = {"x": nl.asarray(LOGICAL).to("nChw4c"), "名前": nl.asarray(LOGICAL.T)}
    nl.save("a.npz", arrays)
    with np.load("a.npz") as theirs:
        for name, x in nl.load("a.npz", mmap=True).items():
            oracle.assert_same_bits(theirs[name], arrays[name])
            oracle.assert_same_bits(x, arrays[name])
            assert x.storage.ctypes.data % 64 == 0


def test_a_dtype_names_the_untyped_members():
    values = LOGICAL.astype(oracle.BFLOAT16)
    np.savez("a.npz", w=values, steps=LOGICAL)
    loaded = nl.load("a.npz", dtype="bfloat16")
    oracle.assert_same_bits(loaded["w"], values)
    oracle.assert_same_bits(loaded["steps"], LOGICAL)
    with pytest.raises(ValueError, match="describes one tensor"):
        nl.load("a.npz", dtype="float32")


def npy(shape=(8,), descr="u1", data=bytes(range(8))):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + data


def archive(*members, method=zipfile.ZIP_DEFLATED, **lies):
    """`lies` change what the central directory says of the last member."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as zipped:
        for name, member in zip("xy", members):
            zipped.writestr(f"{name}.npy", member)
        for field, value in lies.items():
            setattr(zipped.filelist[-1], field, value)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (archive(npy())[:-5], "not a .npz file"),
        (archive(b"text"), "tensor 'x': it is not a .npy file"),
        (archive(npy((2**40,))), "truncated"),
        (archive(npy((2**40,)), file_size=2**40 + 128), "cannot hold"),
        (archive(npy((20_000,)), file_size=20_128), "less than the 20128 bytes"),
        (archive(npy(), file_size=2**40, compress_size=2**40), "truncated"),
        (archive(npy(), header_offset=2**40), "truncated"),
        (archive(npy(data=bytes(10**6))), "zip bomb"),
        (archive(npy(), npy(), header_offset=0), "zip bomb"),
        (archive(npy(), npy(), filename="x.npy"), "appears twice"),
        (archive(npy(), method=zipfile.ZIP_BZIP2), "does not use"),
        (archive(npy(), flag_bits=1), "encrypted"),
        (archive(npy((20_000,), data=bytes(20_000)), method=zipfile.ZIP_STORED, CRC=1), "CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_archives(tmp_path, content, message):
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises((ValueError, TypeError), match=f"a.npz.*{message}"):
        nl.load("a.npz")


def test_any_damaged_byte_of_an_archive_is_an_error_or_harmless(tmp_path):
    whole = archive(npy())
    for place in range(len(whole)):
        (tmp_path / "a.npz").write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        try:
            loaded = nl.load("a.npz")
        except ValueError:
            continue
        assert [x.tolist() for x in loaded.values()] == [list(range(8))]


@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [
        ("a.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**27), b""),
        ("a.safetensors", struct.pack("<Q", 2**27) + b"{", b""),
        ("a.safetensors.index.json", b"{", b"}"),
        ("a.npz", b"", b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, 1, 1, 2**27, 0, 0)),
    ],
    ids=["npy", "safetensors", "index", "npz"],
)
def test_a_header_above_100_mb_is_not_read(name, head, tail):
    with open(name, "wb") as file:
        file.write(head)
        file.truncate(2**27 + 100)
        file.seek(0, os.SEEK_END)
        file.write(tail)
    with pytest.raises(ValueError, match=r"13421\d{4} bytes"):
        nl.load(name)


def test_converting_checks_a_large_stored_member(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.zeros(300_000, "f4"))
    with open(path, "r+b") as file:
        file.seek(600_000)
        file.write(b"\1")
    assert "CRC" in run(["convert", str(path), str(tmp_path / "b.npz")], 2).stderr
