"""A rename replaces anything, so what `open` would keep or refuse has to be seen to."""

import os
import stat
from pathlib import Path

import pytest

import ndlayout as nl
from ndlayout import _platform
from tests.support.command import run
from tests.support.systems import WINDOWS, needs_access_lists, needs_modes, needs_pipes, open_to_all

pytestmark = pytest.mark.usefixtures("in_own_folder")

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"
ARRAYS = {"a": [1.0], "b": [2.0]}


def permissions(path):
    status = os.stat(path)
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def give_away(path, mode):
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    os.chmod(path, mode)
    return permissions(path)


def folder():
    return {name: os.lstat(name).st_ino for name in os.listdir()}


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.bin"])
@needs_modes
def test_a_file_keeps_its_mode_and_owner_unless_it_is_protected(name):
    Path(name).write_bytes(b"old")
    os.symlink(name, f"link-{name}")
    expected = give_away(name, 0o640)
    for path in f"link-{name}", name:
        assert Path(name).read_bytes() == b"old"
        nl.save(path, [1])
        assert permissions(path) == expected
    os.chmod(name, 0o444)
    before = folder()
    with pytest.raises(PermissionError, match=f"write-protected.*{name}"):
        nl.save(name, [2])
    assert folder() == before


@needs_access_lists
def test_a_file_keeps_its_access_list():
    def is_private():
        with open("a.npy", "rb") as file:
            return _platform.is_private(file.fileno())

    nl.save("a.npy", [1])
    assert is_private()
    open_to_all("a.npy")
    nl.save("a.npy", [2])
    assert not is_private()


@pytest.mark.skipif(not WINDOWS, reason="only Windows locks an open file")
def test_a_file_that_is_open_elsewhere_is_left_as_it_is():
    nl.save("a.npy", [1])
    with open("a.npy", "rb"), pytest.raises(PermissionError, match="open or mapped elsewhere"):
        nl.save("a.npy", [2])
    assert os.listdir() == ["a.npy"] and nl.load("a.npy").tolist() == [1]


@pytest.mark.parametrize("shard_size", [1, 100])
@needs_modes
def test_a_checkpoint_keeps_its_modes_and_owner(shard_size):
    nl.save(INDEX, ARRAYS, shard_size=1)
    for name in os.listdir():
        of_shards = give_away(name, 0o600)
    of_index = give_away(INDEX, 0o664)
    run(f"convert {INDEX} {INDEX} --shard-size {shard_size}")
    assert permissions(INDEX) == of_index
    assert {permissions(name) for name in os.listdir() if name != INDEX} == {of_shards}


@pytest.mark.parametrize("shard_size", [1, 100])
@pytest.mark.parametrize("protected", [INDEX, SHARD])
def test_a_protected_checkpoint_is_left_whole(protected, shard_size):
    nl.save(INDEX, ARRAYS, shard_size=1)
    os.chmod(protected, 0o444)
    before = folder()
    message = run(f"convert {INDEX} {INDEX} --shard-size {shard_size}", 2).stderr
    assert f"'{protected}': It is write-protected" in message
    assert folder() == before


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(("pipe", "output"), [("a.npz", "a.npz"), (INDEX, INDEX), (SHARD, INDEX)])
@needs_pipes
def test_a_pipe_is_never_replaced(pipe, output, linked):
    os.mkfifo("pipe" if linked else pipe)
    if linked:
        os.symlink("pipe", pipe)
    before = folder()
    with pytest.raises(OSError, match="pipe, socket or device"):
        nl.save(output, ARRAYS, shard_size=1 if output == INDEX else None)
    assert folder() == before
