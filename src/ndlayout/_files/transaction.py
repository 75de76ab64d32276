"""The only code that creates, replaces or removes a user's files.

Every file is checked and drafted first, in a hidden folder. One file is then published by one
rename. Several are committed by a journal, from which any process can roll forward: the old files
go, and only then do the new ones come, so no reader sees some of each.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from .. import _platform
from .._platform import Permissions
from .errors import naming_file, quoted
from .journal import (
    SUFFIX,
    Change,
    Journal,
    Request,
    drafts_in,
    entry_of,
    journals_in,
    stamp,
    unfinished,
)

_PUBLISHING = "publishing"  # the lock of whoever writes or rolls forward a journal
_UNNAMED = Request("")


class Transaction:
    """Changes to files in `folder` and below it, all made when the `with` block ends, or none.

    Entering finishes an interrupted run of the same `request`. `resumed` then says that nothing is
    left to do. With `create`, the folder need not exist. A link is replaced, and never followed.
    """

    def __init__(self, folder: Path, request: Request = _UNNAMED, *, create: bool = False) -> None:
        self.folder, self.resumed = Path(os.path.realpath(folder)), False
        self._typed, self._request, self._create = folder, request, create
        self._id = os.urandom(8).hex()
        self._changes: dict[Path, Change] = {}
        self._sources: dict[str, list[int]] = {}
        self._cleanup, self._published = ExitStack(), False

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            if self._create:
                for folder in reversed([self.folder, *self.folder.parents]):
                    if not folder.exists():
                        cleanup.callback(_remove_if_empty, folder)
                        folder.mkdir(exist_ok=True)
            elif not self.folder.is_dir():
                raise FileNotFoundError(
                    errno.ENOENT, "There is no such folder; make it first", os.fspath(self._typed)
                )
            for journal in journals_in(os.fspath(self.folder)):
                if journal.answers(self._request):
                    _finish(journal)
                    self.resumed = True
            self._drafts = Path(drafts_in(os.fspath(self.folder)))
            self._journal = self._drafts / (self._id + SUFFIX)
            cleanup.callback(_sweep, self._drafts)
            _sweep(self._drafts)  # now, since the space may be needed
            with _blaming(self._typed):
                cleanup.enter_context(_holding(self._drafts, self._id))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            with self._cleanup:
                if kind is None and self._changes:
                    self._publish()
        except (KeyboardInterrupt, SystemExit) as interruption:
            if self._published:
                interruption.add_note("The output was already whole, and has been written.")
            raise

    @contextmanager
    def draft(self, path: Path, like: Permissions | None = None) -> Iterator[BinaryIO]:
        """The next content of `path`. It keeps its permissions; a new file gets those of `like`."""
        entry, permissions = self._checked(path)
        if entry in self._changes and self._changes[entry].draft:
            raise ValueError(f"{os.fspath(path)!r} would be written twice; rename one of the two")
        draft = self._drafts / f"{self._id}.{int.from_bytes(os.urandom(8))}"
        with naming_file(path), _new_file(draft, path) as file:
            if permissions := permissions or like:
                permissions.give_to(file)
            yield file
        self._changes[entry] = Change(self._name(entry), draft.name, draft.stat().st_size)

    def copy(self, source: Path, path: Path) -> None:
        """If `source` is a link, of what it leads to."""
        self.depends_on([source])
        with open(source, "rb") as original, self.draft(path) as file:
            shutil.copyfileobj(original, file, 1 << 20)

    def remove(self, path: Path) -> None:
        """Unless it is drafted too."""
        entry, _ = self._checked(path)
        if os.path.lexists(entry):
            self._changes.setdefault(entry, Change(self._name(entry), None, 0))

    def drafted_bytes(self, suffix: str) -> int:
        return sum(change.size for path, change in self._changes.items() if path.suffix == suffix)

    def depends_on(self, sources: Iterable[Path]) -> None:
        """If one of these changes after an interruption, a rerun is no longer the same request."""
        self._sources |= {source: stamp(source) for source in map(os.path.realpath, sources)}

    def _name(self, entry: Path) -> str:
        return entry.relative_to(self.folder).as_posix()

    def _checked(self, path: Path) -> tuple[Path, Permissions | None]:
        """Whatever would stop a rename must show before the commit."""
        finish(path)
        entry = entry_of(path)
        parent = next(folder for folder in entry.parents if os.path.lexists(folder))
        if not parent.is_relative_to(self.folder) or (
            parent.stat().st_dev != self._drafts.stat().st_dev
        ):
            raise ValueError(
                f"{os.fspath(path)!r} is outside {os.fspath(self._typed)!r}, or behind a link or a "
                "mount, so it cannot change together with the rest; write to another folder"
            )
        permissions = replaceable(path)
        if not os.access(parent, os.W_OK):
            raise OSError(errno.EACCES, "Its folder is write-protected", os.fspath(path))
        return entry, permissions

    def _publish(self) -> None:
        try:
            if not self._renamed():
                self._commit()
        except (KeyboardInterrupt, SystemExit):
            if self._journal.exists():
                _finish(Journal.read(self._journal))
            raise
        finally:
            drafts = (change.draft for change in self._changes.values() if change.draft)
            self._published = not any((self._drafts / draft).exists() for draft in drafts)

    def _renamed(self) -> bool:
        """Windows cannot replace a mapped file in one step, so there that takes a journal too."""
        (entry, change), *others = self._changes.items()
        if others or not change.draft:
            return False
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _blaming(self._typed / change.name):
            return _platform.replace_at_once(self._drafts / change.draft, entry)

    def _commit(self) -> None:
        # Loaders start from config.json, and then from an index, so those go first and come last.
        entries = sorted(
            self._changes, key=lambda p: (p.name == "config.json", p.suffix == ".json")
        )
        for entry in entries:
            finish(entry)
            _platform.check_movable(entry)
        sources = {s: then for s, then in self._sources.items() if Path(s) not in self._changes}
        changes = [self._changes[entry] for entry in entries]
        journal = Journal(self._journal, self._request, changes, sources)
        draft = self._journal.with_suffix(".draft")
        with _holding(self._drafts, _PUBLISHING):
            with naming_file(self._typed), _new_file(draft, self._typed) as file:
                file.write(journal.encoded())
            with _blaming(self._typed):
                os.replace(draft, journal.path)
            _roll_forward(journal)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A transaction of one file."""
    with Transaction(path.parent) as transaction, transaction.draft(path) as file:
        yield file


def finish(path: Path) -> None:
    """Completes any interrupted transaction that changes this file, or one in this folder."""
    for journal in unfinished(path):
        _finish(journal)


def replaceable(path: Path) -> Permissions | None:
    """Those of the file at `path`, if any. A rename alone would replace anything."""
    if path.is_symlink() and not os.path.exists(path):
        return None
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        code, reason = errno.EISDIR, os.strerror(errno.EISDIR)
    elif not stat.S_ISREG(status.st_mode):
        code, reason = errno.ESPIPE, "It is a pipe, socket or device; name a regular file"
    elif path.is_symlink() or (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        return Permissions(path)
    else:  # by its mode too, since root has access to any
        code, reason = errno.EACCES, "It is write-protected; make it writable, or name another file"
    raise OSError(code, reason, os.fspath(path))


def _finish(journal: Journal) -> None:
    with _holding(journal.path.parent, _PUBLISHING):
        if journal.path.exists():  # its process may have been alive
            _roll_forward(journal)
    _sweep(journal.path.parent)


def _roll_forward(journal: Journal) -> None:
    """The drafts that are left say how far it got."""
    drafts, paths = journal.path.parent, [journal.folder / c.name for c in journal.changes]
    waiting, any_placed = {}, False
    for path, (name, draft, size) in zip(paths, journal.changes):
        is_placed = draft is not None and not (drafts / draft).exists()
        if entry_of(path) != path or (is_placed and stamp(os.fspath(path))[:1] != [size]):
            raise ValueError(
                f"an interrupted write cannot be finished, since {quoted(name)} has changed. To "
                f"give that write up, delete {os.fspath(drafts)!r}"
            )
        any_placed |= is_placed
        if draft and not is_placed:
            waiting[path] = drafts / draft
    try:
        _platform.sync_folder(drafts)
        if not any_placed:
            for path in reversed(paths):
                _platform.remove(path)
        for path, source in waiting.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with _blaming(path):
                os.replace(source, path)
        for folder in filter(Path.exists, {path.parent for path in paths}):
            _platform.sync_folder(folder)
        journal.path.unlink()
    except OSError as error:
        error.strerror = f"{error.strerror}. The output is drafted; to finish, write it again"
        raise


@contextmanager
def _holding(drafts: Path, name: str) -> Iterator[None]:
    """A lock in the folder of drafts, which another process removes whenever it is empty."""
    with ExitStack() as stack:
        while True:
            with suppress(FileExistsError):
                _platform.make_shared_folder(drafts)
            with suppress(FileNotFoundError):
                if _platform.is_planted(os.fspath(drafts)):
                    raise OSError(errno.EACCES, f"Its {drafts.name} is not ours; remove that")
                stack.enter_context(_platform.locked(drafts / f"{name}.lock", wait=True))
                break
        yield


def _sweep(drafts: Path) -> None:
    """Removes the drafts that neither a live process nor a journal has. It is never a failure."""
    with suppress(OSError):
        names = [] if _platform.is_planted(os.fspath(drafts)) else os.listdir(drafts)
        for owner in {name.partition(".")[0] for name in names}:
            with suppress(OSError), _platform.locked(drafts / f"{owner}.lock", wait=False):
                if not (drafts / (owner + SUFFIX)).exists():
                    for name in os.listdir(drafts):
                        if name.startswith(f"{owner}.") and not name.endswith(".lock"):
                            (drafts / name).unlink()
        drafts.rmdir()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _new_file(draft: Path, blamed: Path) -> Iterator[BinaryIO]:
    """It is on the disk when the block ends."""
    with _blaming(blamed):
        file = open(draft, "xb+")  # noqa: SIM115
    try:
        yield file
        file.flush()
        os.fsync(file.fileno())
    finally:
        with suppress(OSError):  # it could not be flushed, which is why it is being given up
            file.close()


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """A draft's name would mean nothing to a user."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
