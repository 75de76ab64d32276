"""Slabs are made tiny here, so that small arrays are cut in every way that large ones are."""

import errno
import gc
import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

import ndlayout as nl
from ndlayout import _platform
from ndlayout._cli import main
from ndlayout._files import slabs, streaming
from ndlayout._files.npy import LONGEST_HEADER
from tests.support import oracle
from tests.support.process import run_python
from tests.support.systems import needs_proc

pytestmark = pytest.mark.usefixtures("in_own_folder")

LOGICAL = np.arange(1, 1 + 2 * 11 * 7 * 9, dtype=np.float32).reshape(2, 11, 7, 9)
TAGS = ["abcd", "dcba", "acdb", "aBcd4b", "aBcd3b", "ABcd2b2a2b", "DCba4c4d"]


@pytest.fixture
def tiny_slabs(monkeypatch):
    for name, value in {"CHUNK": 512, "LARGEST_SLAB": 2048, "SMALL_GAP": 4}.items():
        monkeypatch.setattr(slabs, name, value)
    monkeypatch.setattr(streaming, "CHUNK", 512)


def convert(line, status=0):
    result = CliRunner().invoke(main, f"convert {line}", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("held", TAGS)
def test_any_layout_streams_to_any_other(tiny_slabs, held):
    oracle.pack(LOGICAL, held, fill=np.nan).tofile("in.bin")
    for wanted, dtype in zip(TAGS, ["float32", "int16"] * 4):
        said = f"--from {held} --shape 2,11,7,9 --from-dtype f32"
        convert(f"in.bin out.npy {said} --to {wanted} --dtype {dtype}")
        expected = oracle.pack(LOGICAL.astype(dtype), wanted)
        oracle.assert_same_bits(np.load("out.npy"), expected, wanted)


@pytest.mark.parametrize(
    ("layout", "room"),
    [
        ("abcd,align=c:64", (2, 11, 7, 16)),
        ("abcd,stride=c:400", (2, 11, 7, 100)),
        ("abcd,pad=b:40,pad=d:10", (2, 40, 7, 10)),
    ],
)
def test_gaps_are_skipped_when_read_and_zero_when_written(tiny_slabs, layout, room):
    stored = np.full(room, np.nan, np.float32)
    stored[:, :11, :, :9] = LOGICAL
    stored.tofile("in.bin")
    said = f"--from {layout} --shape 2,11,7,9 --from-dtype f32"
    convert(f"in.bin out.npy {said} --to dcba")
    assert np.array_equal(np.load("out.npy"), LOGICAL.T)
    for source in f"in.bin {said}", "out.npy --from dcba":
        convert(f"{source} out.bin --to {layout}")
        assert np.array_equal(np.fromfile("out.bin", "f4"), np.nan_to_num(stored).ravel())


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(("dtype", "order"), [(">f4", "C"), (">c8", "F"), ("<i2", "F")])
def test_numpys_files_stream_in_any_order_and_byte_order(tiny_slabs, save, dtype, order):
    native = LOGICAL.astype(dtype[1:]) * (1 - 2j if "c" in dtype else 1)
    name = "in.npy" if save is np.save else "in.npz"
    save(name, oracle.pack(native, "aBcd4b").astype(dtype, order=order))
    convert(f"{name} out.npy --from aBcd4b --shape 2,11,7,9")
    oracle.assert_same_bits(np.load("out.npy"), native)
    save(name, native.astype(dtype, order=order))
    convert(f"{name} out.npy --to {order}")
    oracle.assert_same_bits(np.load("out.npy"), native.T if order == "F" else native)


def test_views_are_saved_slab_by_slab(tiny_slabs):
    blocked = nl.asarray(LOGICAL).to("nChw4c")
    for view in lambda x: x[:, 1:10:2, ::-1], lambda x: x.T, lambda x: x[1, 2:]:
        for name in "a.npy", "a.safetensors":
            nl.save(name, view(blocked))
            oracle.assert_same_bits(nl.load(name), view(LOGICAL))


def test_a_large_transposition_takes_one_slab_of_heap_and_moves_each_byte_once(
    monkeypatch, set_variable
):
    set_variable("NDLAYOUT_ENGINE", "numpy")
    monkeypatch.setattr(slabs, "CHUNK", 1 << 18)
    monkeypatch.setattr(slabs, "LARGEST_SLAB", 1 << 20)
    values = np.arange(1500 * 1400, dtype=">i4").reshape(1500, 1400)
    np.save("in.npy", values)
    convert("--help")  # its imports are not the conversion's heap
    moved = {"read_at": 0, "write_at": 0}
    for name in moved:

        def counting(*args, name=name, call=getattr(_platform, name)):  # noqa: B008
            moved[name] += (count := call(*args))
            return count

        monkeypatch.setattr(_platform, name, counting)
    tracemalloc.start()
    convert("in.npy in.npy --to F")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert moved["write_at"] == values.nbytes == moved["read_at"] - LONGEST_HEADER
    assert np.array_equal(np.load("in.npy"), values.T)


def test_huge_gaps_take_no_memory():
    np.save("in.npy", np.uint8([[1, 2], [3, 4]]))
    convert(f"in.npy out.bin --to ab,stride=a:{2**32}")
    convert(f"out.bin back.npy --from ab,stride=a:{2**32} --shape 2,2 --from-dtype u8")
    assert np.load("back.npy").tolist() == [[1, 2], [3, 4]]
    os.remove("out.bin")


def test_short_reads_and_writes_are_resumed(monkeypatch):
    read, write = _platform.read_at, _platform.write_at
    monkeypatch.setattr(_platform, "read_at", lambda fd, into, at: read(fd, into[:999], at))
    monkeypatch.setattr(_platform, "write_at", lambda fd, data, at: write(fd, data[:999], at))
    nl.save("a.npy", LOGICAL)
    oracle.assert_same_bits(nl.load("a.npy"), LOGICAL)


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("out", ["out.npy", "out.npz", "out.safetensors.index.json"])
@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        (full_disk, 2, "No space left"),
        (lambda: signal.raise_signal(signal.SIGINT), 130, ""),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, ""),
        (lambda: os.truncate("in.npy", 200), 2, "Error: 'in.npy': the file was truncated"),
    ],
    ids=["full", "interrupt", "terminate", "input-shrinks"],
)
def test_a_mishap_leaves_the_folder_as_it_was(
    tiny_slabs, tmp_path, monkeypatch, out, mishap, status, message
):
    def outputs():
        return {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != "in.npy"}

    np.save("in.npy", LOGICAL)
    nl.save(out, [1])
    before, write, mishaps = outputs(), _platform.write_at, [mishap]

    def failing(*args):
        if mishaps:
            mishaps.pop()()
        return write(*args)

    monkeypatch.setattr(_platform, "write_at", failing)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    try:
        assert message in convert(f"in.npy {out} --to nhwc", status)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert outputs() == before


@pytest.mark.parametrize(
    "later", ["atexit.register(save)", "threading.Thread(target=after_main).start()"]
)
def test_saving_works_once_the_main_thread_has_ended(tmp_path, later):
    run_python(f"""
        import atexit, threading
        nl.set_num_threads(2)
        values = np.arange(3_000_000, dtype="f4").reshape(1500, 2000).T

        def save():
            for name in "a.safetensors", "a.npz":
                nl.save({str(tmp_path)!r} + "/" + name, {{"w": values}})

        def after_main():
            threading.main_thread().join()
            save()

        {later}
    """)
    values = np.arange(3_000_000, dtype="f4").reshape(1500, 2000).T
    for name in "a.safetensors", "a.npz":
        oracle.assert_same_bits(nl.load(name)["w"], values)


def test_many_small_tensors_keep_their_places_among_large_ones(tiny_slabs):
    arrays = {
        str(n): np.arange(n % 13, dtype=["f4", "i2", "u1"][n % 3]) + n % 99 for n in range(400)
    }
    nl.save("a.safetensors", arrays)
    for loaded in safetensors.numpy.load_file("a.safetensors"), nl.load("a.safetensors"):
        for name, values in arrays.items():
            oracle.assert_same_bits(loaded[name], values, name)


@pytest.mark.parametrize("count", [1, 10_000])
def test_the_garbage_collector_is_left_as_it_was(count):
    arrays = dict.fromkeys(map(str, range(count)), LOGICAL[0, 0, 0])
    for switch, enabled in (gc.disable, False), (gc.enable, True):
        switch()
        nl.save("a.safetensors", arrays)
        assert len(nl.load("a.safetensors")) == count
        with pytest.raises(FileNotFoundError):
            nl.load("missing.npy")
        assert gc.isenabled() == enabled


@needs_proc
def test_a_mapping_ends_with_its_last_array(tmp_path):
    np.save("a.npy", LOGICAL)
    x, maps = nl.load("a.npy", mmap=True), Path("/proc/self/maps")
    assert str(tmp_path) in maps.read_text()
    oracle.assert_same_bits(x, LOGICAL)
    assert np.array_equal(x, x)  # which NumPy serves
    del x
    assert str(tmp_path) not in maps.read_text()


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors", "a.safetensors.index.json"])
def test_a_mapped_file_can_be_replaced_and_leaves_nothing_behind(name):
    def load(**options):
        return nl.load(name, **options) if name == "a.npy" else nl.load(name, **options)["w"]

    def save(values):
        nl.save(name, values if name == "a.npy" else {"w": values})

    save(LOGICAL)
    old, names = load(mmap=True), sorted(os.listdir())
    save(old[::-1])
    oracle.assert_same_bits(old, LOGICAL)
    oracle.assert_same_bits(load(), LOGICAL[::-1])
    del old
    assert sorted(os.listdir()) == names
