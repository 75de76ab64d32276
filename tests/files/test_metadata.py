"""Metadata outlives loading, saving and a change of format."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import ndlayout as nl
from tests.support.command import run
from tests.support.process import ROOT

pytestmark = pytest.mark.usefixtures("in_own_folder")

M, INDEX = "model.safetensors", "model.safetensors.index.json"
X = np.arange(48, dtype="f4").reshape(2, 3, 1, 2, 4)


def official_metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "wan")
    for kind in "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64":
        getattr(writer, f"add_{kind}")(kind, 4)
    writer.add_float32("eps", 1e-5)
    writer.add_float64("limit", float("inf"))
    writer.add_bool("flag", True)
    writer.add_string("text", "4")
    writer.add_string("bytes", b"\xff\x1b[0m")
    writer.add_array("tokens", ["a", "é", "c", "d"])
    writer.add_array("scores", [0.1])
    writer.add_array("nested", [[1, 2], [3]])
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("edit", [lambda d: d, lambda d: d.copy(), lambda d: d | {"v": X}])
def test_saving_what_was_loaded_keeps_it(edit):
    safetensors.numpy.save_file({"w": X}, M, metadata := {"format": "mlx", "steps": "4"})
    nl.save(M, edit(nl.load(M)))
    assert official_metadata(M).items() > metadata.items()


def test_a_lone_array_keeps_it_too():
    nl.save(M, X, metadata={"by": "me"})
    nl.save(M, nl.load(M))
    assert official_metadata(M)["by"] == "me"
    nl.save(M, nl.asarray(X))
    assert "by" not in official_metadata(M)


def test_pythons_numbers_are_narrowed_only_if_they_fit():
    nl.save("a.gguf", {}, metadata={"a": 0.1, "b": 1e300, "c": 1e-60, "d": 2**40 + 1})
    expected = {"a": np.float32(0.1), "b": 1e300, "c": 1e-60, "d": 2**40 + 1}
    assert nl.load("a.gguf").metadata == expected


def test_shards_keep_theirs_and_their_split():
    nl.save(INDEX, {"a": X, "b": X}, shard_size=1, metadata={"by": "me"})
    index = json.loads(Path(INDEX).read_text())
    index["metadata"]["total_parameters"] = 96
    Path(INDEX).write_text(json.dumps(index))
    nl.save(INDEX, nl.load(INDEX))
    assert json.loads(Path(INDEX).read_text()) == index
    assert official_metadata(index["weight_map"]["b"])["by"] == "me"
    nl.save(INDEX, nl.load(INDEX) | {"c": X})
    assert json.loads(Path(INDEX).read_text())["metadata"] == {"total_size": 3 * X.nbytes}
    assert nl.load(INDEX).metadata["by"] == "me"


@pytest.mark.parametrize("between", [M, INDEX])
def test_a_gguf_of_five_axes_comes_back_byte_for_byte(between):
    write_gguf("a.gguf", {"patch": X})
    assert np.array_equal(nl.load("a.gguf")["patch"], X)
    run(f"convert a.gguf {between}")
    run(f"convert {between} b.gguf")
    nl.save(between, nl.load("a.gguf"))
    nl.save("c.gguf", nl.load(between))
    assert len({Path(f"{name}.gguf").read_bytes() for name in "abc"}) == 1


def test_a_version_4_file_opens_here_and_elsewhere():
    write_gguf("a.gguf", {"patch": X})
    nl.save("b.gguf", nl.load(path := ROOT / "tests/data/metadata-v4.safetensors"))
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
    assert official_metadata(path)["uint32"] == "4"
    assert np.array_equal(safetensors.numpy.load_file(path)["patch"], X)


@pytest.mark.parametrize("text", ["4.5", "-1", "four", "{}"])
def test_a_value_that_another_tool_changed_stays_text(text):
    nl.save(M, {"w": X}, metadata={"n": np.uint8(4)})
    safetensors.numpy.save_file({"w": X}, M, official_metadata(M) | {"n": text})
    assert nl.load(M).metadata["n"] == text


def test_inspect_shows_a_vocabulary():
    write_gguf("vocab.gguf", {})
    output = run("inspect vocab.gguf").stdout
    rows = dict(line.split(None, 1) for line in output.splitlines() if line)
    assert (rows["general.architecture"], rows["eps"]) == ("wan", "1e-05")
    assert rows["tokens"] == "[a, é, c, ... 4 in all]" and "\x1b" not in output


def test_inspect_says_how_to_read_the_dumps_in_a_folder():
    X.tofile("conv1.bin")
    assert "1 raw dump, add --from-dtype" in run("inspect .").stdout
    assert "raw dump" not in run("inspect . --from-dtype f32").stdout


def test_a_model_does_not_become_a_gguf_that_nothing_runs():
    nl.save(M, {"w": X})
    assert not run(f"convert {M} a.gguf").stderr
    Path("config.json").write_text('{"model_type": "llama"}')
    assert "convert_hf_to_gguf.py" in run(f"convert {M} b.gguf", 2).stderr
    run(f"convert {M} b.gguf --extract")
