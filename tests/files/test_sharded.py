import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from click.testing import CliRunner

import ndlayout as nl
from ndlayout import _files
from ndlayout._cli import main
from tests.support import oracle
from tests.support.process import run_python
from tests.support.systems import needs_limits, needs_links

INDEX = "model.safetensors.index.json"
ARRAYS = {name: np.arange(6, dtype="f4").reshape(2, 3) + n for n, name in enumerate("abc")}
SHARDS = {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path / "model")
    for shard in set(SHARDS.values()):
        own = {name: values for name, values in ARRAYS.items() if SHARDS[name] == shard}
        safetensors.numpy.save_file(own, shard, {"format": "pt"})
    write_index(SHARDS)


def write_index(shards):
    metadata = {"total_size": 72, "total_parameters": 18}
    Path(INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": shards}))


def official(index):
    """What a reader with no ndlayout sees."""
    shards = json.loads(Path(index).read_text())["weight_map"]
    files = {name: Path(index).parent / shard for name, shard in shards.items()}
    return {name: safetensors.numpy.load_file(file)[name].tolist() for name, file in files.items()}


def lists(arrays):
    return {name: values.tolist() for name, values in arrays.items()}


def convert(line, status=0):
    result = CliRunner().invoke(main, f"convert {line}", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("mmap", [False, True])
def test_a_checkpoint_loads_in_the_order_of_its_index(mmap):
    assert list(lists(nl.load(INDEX, mmap=mmap)).items()) == list(lists(ARRAYS).items())


def test_a_tensor_that_the_index_forgot_is_kept():
    write_index({"a": "one.safetensors"})
    assert list(nl.load(INDEX)) == ["a", "c"]


def test_a_conversion_keeps_the_split_and_the_metadata():
    convert(f"{INDEX} packed.safetensors.index.json --to Ba2b --dtype f16")
    first, second = (f"packed-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert json.loads(Path("packed.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 48, "total_parameters": 18},
        "weight_map": {"a": first, "b": second, "c": first},
    }
    packed = {name: oracle.pack(values, "Ba2b") for name, values in ARRAYS.items()}
    assert official("packed.safetensors.index.json") == lists(packed)
    assert lists(nl.load("packed.safetensors.index.json")) == official(INDEX) == lists(ARRAYS)
    with safetensors.safe_open(second, "numpy") as file:
        assert file.metadata()["format"] == "pt"


def test_a_new_split_removes_only_the_shards_named_after_the_index():
    nl.save(INDEX, ARRAYS, shard_size=1)
    assert len(os.listdir()) == 6
    convert(f"{INDEX} {INDEX} --shard-size 48")
    ours = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert sorted(os.listdir()) == [*ours, INDEX, "one.safetensors", "two.safetensors"]
    assert official(INDEX) == lists(ARRAYS)


def test_the_inputs_shards_are_not_another_outputs():
    nl.save(INDEX, ARRAYS)
    os.rename(INDEX, "old.safetensors.index.json")
    assert "belongs to the input" in convert(f"old.safetensors.index.json {INDEX}", 2)


@pytest.mark.parametrize("shard", ["../x.safetensors", "{outside}", "a/../../x.safetensors", ""])
def test_an_index_cannot_point_outside_its_folder(tmp_path, shard):
    outside = shutil.copy("one.safetensors", tmp_path / "x.safetensors")
    write_index({"a": shard.format(outside=outside)})
    with pytest.raises(ValueError, match="not a file inside the index's folder"):
        nl.load(INDEX)


@needs_links
def test_a_hugging_face_cache_is_read_and_its_blobs_are_never_written(tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in os.listdir():
        (snapshot / name).symlink_to(f"../model/{name}")
    convert(f"../snapshot/{INDEX} ../snapshot/{INDEX} --to F")
    assert lists(nl.load(snapshot / INDEX)) == official(INDEX) == lists(ARRAYS)


@needs_links
def test_shards_may_be_links_into_a_shared_blob_store(tmp_path):
    for number, name in enumerate(os.listdir()):
        (store := tmp_path / "blobs" / f"{number:02}").mkdir(parents=True)
        os.symlink(shutil.move(name, store / "hash"), name)
    assert lists(nl.load(INDEX)) == lists(ARRAYS)


@pytest.mark.parametrize("ending", ["index.fp16.json", "fp16.index.json"])
def test_a_variant_has_shards_of_its_own(ending):
    nl.save(INDEX, ARRAYS)
    convert(f"{INDEX} {(variant := f'model.safetensors.{ending}')} --dtype f16")
    assert os.path.exists("model.fp16-00001-of-00001.safetensors")
    assert official(variant) == official(INDEX) == lists(ARRAYS)
    assert (nl.load(variant)["a"].dtype, nl.load(INDEX)["a"].dtype) == ("f2", "f4")


@needs_limits
def test_shards_may_outnumber_descriptors():
    nl.save(INDEX, {f"w{n}": np.full(2, n, "f4") for n in range(163)}, shard_size=1)
    run_python(f"""
        import resource
        from tests.support.command import run
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        index, other = {os.path.abspath(INDEX)!r}, {os.path.abspath(f"half-{INDEX}")!r}
        run(["convert", index, other, "--dtype", "f16"])
        run(["convert", index, index, "--dtype", "f64"])
        run(["compare", index, other])
        for mmap in False, True:
            assert [x.item(1) for x in nl.load(index, mmap=mmap).values()] == list(range(163))
    """)
    assert official(f"half-{INDEX}") == {f"w{n}": [n, n] for n in range(163)}


def test_a_shard_that_is_replaced_while_it_is_closed_is_not_misread():
    nl.save(INDEX, {f"w{n}": [n] for n in range(20)}, shard_size=1)
    with _files.opened(INDEX, False) as contents:
        nl.save("model-00001-of-00020.safetensors", {"w0": [7]})
        with pytest.raises(ValueError, match=r"00001-of.*changed while it was being read"):
            contents.tensors["w0"].fetch()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "index is damaged"),
        ('{"weight_map": {"a": 1}}', "needs a 'weight_map'"),
        ('{"weight_map": {"a": "two.safetensors"}}', "no such tensor"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "'gone.safetensors': "),
        (f'{{"weight_map": {{"a": "{INDEX}"}}}}', "not a .safetensors file"),
    ],
)
def test_damaged_indexes(text, message):
    Path(INDEX).write_text(text)
    (line,) = convert(f"{INDEX} out.safetensors", 2).splitlines()
    assert message in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_loads(encoding):
    text = json.dumps({"weight_map": SHARDS}, indent=2)
    Path(INDEX).write_text(text, encoding, newline="\r\n")
    assert lists(nl.load(INDEX)) == lists(ARRAYS)
