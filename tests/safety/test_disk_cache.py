"""Whatever is in the kernel cache's place, a read gives the right code or none."""

import ast
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ndlayout as nl
from ndlayout import _platform
from ndlayout._llvm import disk_cache
from tests.support.process import run_python
from tests.support.systems import (
    WINDOWS,
    needs_access_lists,
    needs_limits,
    needs_links,
    needs_modes,
    needs_pipes,
    open_to_all,
    security_descriptor,
)

CODE = bytes(range(256)) * 8
NOBODY = 65534
HUGE = 1 << 24 if WINDOWS else 1 << 36  # Windows would write all the zeros

as_root = pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NDLAYOUT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def entry(folder):
    disk_cache.write("key", CODE)
    assert disk_cache.read("key") == CODE
    (path,) = folder.iterdir()
    assert WINDOWS or (folder.stat().st_mode | path.stat().st_mode) & 0o077 == 0
    return path


def another_keys(path):
    disk_cache.write("another", CODE)
    (other,) = set(path.parent.iterdir()) - {path}
    other.replace(path)


def link_to_a_sound_copy(path):
    path.symlink_to(path.rename(path.parent.parent / "elsewhere"))


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: os.truncate(path, 100), id="cut short"),
        pytest.param(lambda path: os.truncate(path, HUGE), id="huge"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), id="changed"),
        pytest.param(open_to_all, id="open to all"),
        pytest.param(lambda path: path.chmod(0o620), id="open to the group", marks=needs_modes),
        pytest.param(lambda path: os.chown(path, NOBODY, -1), id="foreign", marks=as_root),
        pytest.param(
            lambda path: (path.unlink(), os.mkfifo(path, 0o600)), id="pipe", marks=needs_pipes
        ),
        pytest.param(
            lambda path: (path.unlink(), path.symlink_to(path)), id="loop", marks=needs_links
        ),
        pytest.param(lambda path: shutil.rmtree(path.parent), id="deleted"),
        another_keys,
        pytest.param(link_to_a_sound_copy, marks=needs_links),
    ],
)
def test_a_bad_entry_is_missed_and_then_replaced(entry, damage):
    damage(entry)
    assert disk_cache.read("key") is None
    disk_cache.write("key", CODE)
    assert disk_cache.read("key") == CODE
    assert list(entry.parent.iterdir()) == [entry]


def test_a_folder_in_an_entrys_place(entry):
    entry.unlink()
    entry.mkdir()
    disk_cache.write("key", CODE)
    assert disk_cache.read("key") is None
    assert list(entry.parent.iterdir()) == [entry]


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(open_to_all, id="open to all"),
        pytest.param(lambda path: path.chmod(0o1777), id="sticky", marks=needs_modes),
        pytest.param(lambda path: path.chmod(0o770), id="open to the group", marks=needs_modes),
        pytest.param(lambda path: os.chown(path, NOBODY, -1), id="foreign", marks=as_root),
    ],
)
def test_a_folder_that_others_can_write_is_not_used(entry, spoil):
    spoil(entry.parent)
    assert disk_cache.read("key") is None
    disk_cache.write("another", CODE)
    assert list(entry.parent.iterdir()) == [entry]


@needs_access_lists
@pytest.mark.parametrize(
    ("text", "is_private"),
    [
        ("O:{me}D:(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;{me})", True),  # a user's profile
        ("O:BAD:P(A;OICI;FA;;;SY)(A;OICI;FA;;;S-1-3-4)", True),  # os.mkdir(mode=0o700)
        ("O:{me}D:(A;;FA;;;{me})(A;;FRFX;;;WD)(A;;GRGX;;;BU)", True),
        ("O:{me}D:(D;;FA;;;WD)(A;OICIIO;GA;;;CO)", True),
        ("O:{me}D:(A;;FA;;;{me})(A;;0x1301bf;;;AU)", False),  # a folder at the top of a drive
        ("O:{me}D:(A;;0x4;;;BU)", False),
        ("O:{me}D:(A;;WD;;;BU)", False),  # they may change the list
        ("O:{me}D:(A;;GW;;;WD)", False),
        ("O:S-1-5-21-1-2-3-1002D:(A;;FA;;;{me})", False),
        ("O:{me}", False),  # as on FAT
    ],
)
def test_who_may_write_on_windows(text, is_private):
    me = "S-1-5-21-1-2-3-1001"
    user = security_descriptor(f"O:{me}")[20:48]
    assert _platform.only_writable_by(user, security_descriptor(text.format(me=me))) == is_private


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda p: os.mkfifo(p), marks=needs_pipes),
        lambda p: p.touch(),
        pytest.param(lambda p: p.symlink_to(p), marks=needs_links),
    ],
)
def test_something_else_in_the_folders_place(folder, make):
    make(folder)
    disk_cache.write("key", CODE)
    assert disk_cache.read("key") is None


@needs_limits
def test_a_full_or_read_only_folder_still_serves_what_it_has(entry):
    code = f"""
        import os, resource
        from ndlayout._llvm import disk_cache
        os.chdir(os.environ["NDLAYOUT_CACHE_DIR"])
        os.environ["NDLAYOUT_CACHE_DIR"] = "."
        def attempt():
            disk_cache.write("another", bytes(5000))
            print(len(disk_cache.read("key")), disk_cache.read("another"), len(os.listdir()))

        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        attempt()
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        os.chmod({entry.name!r}, 0o444)
        os.chmod(".", 0o555)
        if os.geteuid() == 0:  # root could write anyway
            os.seteuid({NOBODY})
        attempt()
    """
    assert run_python(code).splitlines() == [f"{len(CODE)} None 1"] * 2


def test_readers_never_see_half_of_a_concurrent_write(entry):
    versions = [bytes([number]) * 20_000 * number for number in range(1, 5)]

    def work(code):
        for _ in range(30):
            disk_cache.write("key", code)
            # Windows may refuse a file that is being replaced, or to replace one that is open.
            assert disk_cache.read("key") in [*versions, *([None, CODE] if WINDOWS else [])]

    with ThreadPoolExecutor(len(versions)) as writers:
        list(writers.map(work, versions))
    assert list(entry.parent.iterdir()) == [entry]


def test_it_is_bounded_and_deletes_only_its_own_oldest_files(entry, monkeypatch):
    monkeypatch.setattr(disk_cache, "SHARE_BYTES", 3 * 4096)
    unfinished = entry.with_name(f"{entry.name}.{'0' * 16}")
    users = [entry.with_name(f"{digit:x}.kernel") for digit in range(16)]
    for path in (entry, unfinished, *users):
        path.touch()
        os.utime(path, (0, 0))
    for number in range(200):
        disk_cache.write(f"key {number}", CODE)
    left = set(entry.parent.iterdir())
    assert left > set(users)
    assert not left & {entry, unfinished}
    assert len(left) == len(users) + 16 * 3


@pytest.mark.parametrize("back_end", ["_cpu", "_cuda"])
def test_the_version_covers_all_that_the_generators_import(back_end):
    package = Path(nl.__file__).parent
    covered = set(map(Path, disk_cache.generator_sources(back_end == "_cuda")))
    assert {*(package / back_end).rglob("*.py"), *(package / "_llvm").glob("*.py")} <= covered
    for path in covered:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for module in base, *(base / alias.name for alias in node.names):
                    if (source := module.with_suffix(".py")).is_file():
                        assert source in covered, f"{path} imports {source}"
