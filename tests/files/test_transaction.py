"""A fault at any step leaves the old files, the new ones, or a state that a rerun finishes."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import ndlayout as nl
from ndlayout import _platform
from ndlayout._cli import main
from ndlayout._files.journal import DRAFTS, Request
from ndlayout._files.transaction import Transaction
from tests.support.command import run
from tests.support.process import ROOT
from tests.support.systems import needs_links

pytestmark = pytest.mark.usefixtures("in_own_folder")

M, INDEX = "model.safetensors", "model.safetensors.index.json"
X = np.random.default_rng(0).normal(size=(8, 32)).astype("f4")
WEIGHTS = {"up.weight": X, "down.weight": X[::-1]}
CALLS = "open", "mkdir", "rmdir", "unlink", "rename", "replace", "fsync"
COMMANDS = {
    "file": f"convert {M} {M} --dtype f16",
    "config": f"convert {M} {M} --encode fp8",
    "shards": f"convert {INDEX} {INDEX} --to F",
    "split": f"convert {INDEX} {INDEX} --encode fp8 --shard-size 1MB",
    "scale": f"convert {INDEX} {INDEX} --only up.weight --dtype i8 --scale 0.05",
}


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith(".")}


def model(command):
    """In the folder "old". It gives the files before and after the command."""
    os.mkdir("old")
    name = command.split()[1]
    nl.save(f"old/{name}", WEIGHTS, shard_size=1 if name == INDEX else None)
    Path("old/config.json").write_text('{"model_type": "llama"}')
    with chdir(shutil.copytree("old", "new")):
        run(command)
    return files("old"), files("new")


@contextmanager
def before_each_step(action):
    """A step is a call that changes the disk. Those of `action` itself do not count."""
    steps, busy = itertools.count(), []

    def hooked(call):
        def step(*args, **options):
            if not busy:
                busy.append(call)
                try:
                    action(next(steps))
                finally:
                    busy.clear()
            return call(*args, **options)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [*((os, name) for name in CALLS), (_platform, "write_at")]:
            patch.setattr(owner, name, hooked(getattr(owner, name)))
        yield


def killed_states(action):
    """Copies of this folder as a kill before each step would leave it."""
    states = []

    def copy(step):
        skip = shutil.ignore_patterns("*.lock", "tmp*")  # Windows deletes both with the process
        states.append(shutil.copytree(".", os.path.abspath(f"../killed-{step}"), ignore=skip))

    with before_each_step(copy):
        action()
    return states


def is_committed(folder="."):
    return any(Path(folder, DRAFTS).glob("*.journal"))


def check_and_rerun(command, old, new):
    now, name = files("."), command.split()[1]
    if not is_committed():
        assert now in (old, new)
    else:
        assert now.items() <= old.items() or now.items() <= new.items()
        for announcer in {INDEX, "config.json"} & now.keys():
            if old[announcer] != new[announcer]:
                assert now.keys() | {"config.json"} in (old.keys(), new.keys())
        for changed in (n for n in old | new if old.get(n) != new.get(n) and n != "config.json"):
            with pytest.raises(ValueError, match=f"{changed}.*not finished.*ndlayout convert"):
                nl.load(changed)
    run(command if is_committed() or now == old else f"convert {name} {name}")
    assert files(".") == new
    assert sorted(os.listdir()) == sorted(new)


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_kill_at_every_step(command):
    old, new = model(command)
    with chdir("old"):
        states = killed_states(lambda: run(command))
    assert any(map(is_committed, states)) or command == COMMANDS["file"]
    for state in states:
        with chdir(state):
            check_and_rerun(command, old, new)


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("case", ["file", "config", "split"])
def test_an_error_at_every_step(case, fault):
    old, new = model(command := COMMANDS[case])
    for fatal in itertools.count():
        reached = []

        def fail(step, fatal=fatal, reached=reached):
            if step == fatal:
                reached.append(step)
                raise type(fault)(*fault.args)

        with chdir(shutil.copytree("old", f"{fatal}")):
            with before_each_step(fail):
                result = CliRunner().invoke(main, command, catch_exceptions=False)
            if not reached:
                break
            if result.exit_code == 0:
                assert files(".") == new
            else:
                assert not result.stdout
            if isinstance(fault, KeyboardInterrupt):
                assert result.exit_code == 130 and not is_committed()
                assert ("has been written" in result.stderr) == (files(".") == new)
            check_and_rerun(command, old, new)
    assert fatal > 5


@pytest.mark.parametrize(("call", "survived"), [("fsync", 1), ("replace", 2)])
def test_a_real_kill(call, survived):
    old, new = model(command := COMMANDS["split"])
    code = f"""if True:
        import os
        from ndlayout._cli import main
        call, left = os.{call}, [None] * {survived}
        def step(*args):
            if not left:
                os.kill(os.getpid(), 9)
            left.pop()
            call(*args)
        os.{call} = step
        os.chdir({os.path.abspath("old")!r})
        main({command.split()})
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode in (9, -9)
    with chdir("old"):
        assert os.listdir(DRAFTS) and is_committed() == (call == "replace")
        check_and_rerun(command, old, new)


def interrupted(command):
    """The folders that a kill leaves once the command has committed."""
    with chdir("old"):
        return list(filter(is_committed, killed_states(lambda: run(command))))


def test_another_write_finishes_the_interrupted_one_first():
    _, new = model(COMMANDS["config"])
    states = interrupted(COMMANDS["config"])
    with chdir(states[0]):
        nl.save("other.npy", X)
        assert is_committed() and nl.load("other.npy").shape == X.shape
        nl.save(M, {"w": X})
        assert files(".")["config.json"] == new["config.json"] and list(nl.load(M)) == ["w"]
    with chdir(states[-2]):
        run(f"convert {M} {M} --decode")
        assert json.loads(Path("config.json").read_text()) == {"model_type": "llama"}
        assert np.allclose(nl.load(M)["up.weight"], X, rtol=0.07, atol=0.01)


def test_a_rerun_converts_again_if_its_input_has_changed():
    os.mkdir("old")
    nl.save(source := os.path.abspath("in.npz"), WEIGHTS)
    command = ["convert", source, INDEX]
    with chdir(interrupted(command)[0]):
        nl.save(source, {"w": X})
        run(command)
        assert list(nl.load(INDEX)) == ["w"]


def test_a_restored_file_is_not_given_the_new_config():
    old, _ = model(COMMANDS["config"])
    states = interrupted(COMMANDS["config"])
    with chdir(next(state for state in states if files(state).get(M, old[M]) != old[M])):
        Path(M).write_bytes(old[M])
        assert "has changed" in run(COMMANDS["config"], 2).stderr
        assert files(".") == {M: old[M]}


def test_the_drafts_of_a_live_transaction_stay():
    with Transaction(Path()) as transaction:
        with transaction.draft(Path("a.txt")) as file:
            file.write(b"1")
        nl.save("b.npy", X)
    assert sorted(os.listdir()) == ["a.txt", "b.npy"]


def test_subfolders_of_a_new_folder():
    np.save("a.npy", X)
    source, request = Path("a.npy").absolute(), Request("the command", "key")

    def write():
        with Transaction(Path("x/y"), request, create=True) as transaction:
            if not transaction.resumed:
                for name in "x/y/z/b.npy", "x/y/c.npy":
                    transaction.copy(source, Path(name))
        return transaction.resumed

    os.mkdir("old")
    with chdir("old"):
        with pytest.raises(FileNotFoundError), Transaction(Path("x/y"), create=True) as transaction:
            transaction.copy(Path("absent"), Path("x/y/z/b.npy"))
        assert not os.listdir()
        states = killed_states(write)
    for state in states:
        with chdir(state):
            if committed := is_committed("x/y"):
                with pytest.raises(ValueError, match="finish it with: the command"):
                    nl.load("x/y/z/b.npy")
            assert write() == committed
            assert files(".") == dict.fromkeys(["x/y/z/b.npy", "x/y/c.npy"], source.read_bytes())


@pytest.mark.parametrize(("version", "name"), [(1, "b.npy"), (2, "b.npy"), (1, "../a.npy")])
def test_a_stored_journal(version, name):
    journal = json.loads((ROOT / "tests/data/write-v1.journal").read_text())
    journal["version"], journal["changes"][0]["name"] = version, name
    (drafts := Path("folder", DRAFTS)).mkdir(parents=True)
    (drafts / "0a.journal").write_text(json.dumps(journal))
    (drafts / "0a.1").write_bytes(b"text")
    for path in "a.npy", "folder/b.npy":
        np.save(path, X)
    if (version, name) == (1, "b.npy"):
        with Transaction(Path("folder"), Request("", "key")) as transaction:
            assert transaction.resumed and files("folder") == {"c.txt": b"text"}
    else:
        with pytest.raises(ValueError, match=r"upgrade ndlayout|outside the folder"):
            nl.save("folder/c.npy", X)
    assert os.path.exists("a.npy")


def test_an_index_that_an_earlier_release_left_naming_drafts():
    nl.save(INDEX, WEIGHTS)
    shard, before = "model-00001-of-00001.safetensors", files(".")
    shutil.copy(shard, draft := f".{shard}.0123456789ab.tmp")
    Path(INDEX).write_text(Path(INDEX).read_text().replace(shard, draft))
    assert np.array_equal(nl.load(INDEX)["up.weight"], X)
    run(f"convert {INDEX} {INDEX}")
    assert files(".") == before and not os.path.exists(draft)


def test_a_protected_config_stops_everything():
    old, _ = model(COMMANDS["config"])
    with chdir("old"):
        os.chmod("config.json", 0o444)
        assert "'config.json': It is write-protected" in run(COMMANDS["config"], 2).stderr
        assert files(".") == old


def test_everything_is_published_before_anything_is_printed(monkeypatch):
    _, new = model(COMMANDS["config"])
    seen = []
    monkeypatch.setattr("click.echo", lambda *_, **__: seen.append(files(".")))
    with chdir("old"):
        run(COMMANDS["config"])
    assert seen[0] == new


@pytest.mark.parametrize("link", [pytest.param(os.symlink, marks=needs_links), os.link])
@pytest.mark.parametrize("case", ["config", "shards"])
@pytest.mark.parametrize("source", ["old", "out"])
def test_a_link_is_replaced_and_never_followed(link, case, source):
    old, new = model(COMMANDS[case])
    os.mkdir("out")
    for name in old:
        link(os.path.abspath(f"old/{name}"), f"out/{name}")
    _, name, _, *options = COMMANDS[case].split()
    run(["convert", f"{source}/{name}", f"out/{name}", *options])
    assert files("old") == old and files("out") == new


def test_a_copy_does_not_relabel_the_folders_model():
    old, _ = model(COMMANDS["config"])
    with chdir("old"):
        shutil.copy(M, copy := "copy.safetensors")
        run(f"convert {copy} {copy} --encode gptq:version=2,group=32")
        assert old.items() < files(".").items()
        assert "gptq_v2" in Path("copy.config.json").read_text()
        run(f"convert {copy} {copy} --decode")
        assert old.items() < files(".").items()
        assert "quant" not in Path("copy.config.json").read_text()


@pytest.mark.parametrize("other", ["copy.safetensors", INDEX])
def test_a_model_without_a_config_does_not_get_anothers(other):
    for name in M, other:
        nl.save(name, WEIGHTS)
    run(f"convert {other} {other} --encode fp8")
    assert not {"config.json", "model.config.json"} & {*os.listdir()}


def test_a_shard_is_not_converted_behind_its_index():
    old, _ = model(COMMANDS["shards"])
    with chdir("old"):
        shard = "model-00001-of-00002.safetensors"
        assert f"shard of '{INDEX}'" in run(f"convert {shard} {shard} --encode fp8", 2).stderr
        assert files(".") == old
