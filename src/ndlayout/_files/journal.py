"""The journal of a `Transaction` that is committed but not finished, and how it is found."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from .. import _platform
from .errors import quoted

DRAFTS = ".ndlayout-drafts"
SUFFIX = ".journal"
_VERSION = 1


class Request(NamedTuple):
    """What a transaction is for."""

    command: str  # that finishes it, as a user would type it
    key: str | None = None  # equal for runs that ask for the same thing

    @classmethod
    def here(cls, command: str, meaning: str) -> "Request":
        """Typed in the working directory. Runs with the same `meaning` get the same key."""
        return cls(f"{command} (in {os.getcwd()})", hashlib.sha256(meaning.encode()).hexdigest())


class Change(NamedTuple):
    name: str  # of the file, from the transaction's folder
    draft: str | None  # in the folder of drafts; None if the file is only removed
    size: int


class Journal(NamedTuple):
    path: Path
    request: Request
    changes: list[Change]  # new files appear in this order, after the old ones went in reverse
    sources: dict[str, list[int]]  # the `stamp` of each input that is not among the changes

    @classmethod
    def read(cls, path: Path) -> "Journal":
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != _VERSION:
                raise ValueError(f"it has version {quoted(document['version'])}; upgrade ndlayout")
            changes = [Change(**change) for change in document["changes"]]
            for name, draft, _ in changes:
                if not is_inside_folder(name) or not re.fullmatch(r"\w+\.\d+", draft or "0.0"):
                    raise ValueError(f"{quoted(name)} or its draft is outside the folder")
            return cls(path, Request(**document["request"]), changes, dict(document["sources"]))
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(
                f"{os.fspath(path)!r} records an unfinished write, but cannot be read ({error}). "
                "To give that write up, delete the folder that it is in"
            ) from None

    def encoded(self) -> bytes:
        document = {
            "version": _VERSION,
            "request": self.request._asdict(),
            "changes": [change._asdict() for change in self.changes],
            "sources": self.sources,
        }
        return f"{json.dumps(document, indent=2)}\n".encode()

    @property
    def folder(self) -> Path:
        return self.path.parent.parent

    def touches(self, entry: Path) -> bool:
        """Whether it changes that file, or one in that folder."""
        return any((self.folder / change.name).is_relative_to(entry) for change in self.changes)

    def answers(self, request: Request) -> bool:
        same = request.key is not None and request.key == self.request.key
        return same and all(stamp(source) == then for source, then in self.sources.items())


def check_finished(path: Path) -> None:
    """Of a file or a folder that is about to be read."""
    for journal in unfinished(path):
        command = journal.request.command
        fix = f"finish it with: {command}" if command else "write it again"
        raise ValueError(f"it is part of a write that has not finished; if that stopped, {fix}")


def unfinished(path: Path) -> list[Journal]:
    """Those that change `path`, or what it leads to. Each may be in any folder above."""
    entries = {Path(os.path.realpath(path))}
    if os.path.islink(path):
        entries.add(entry_of(path))
    folders = {folder for entry in entries for folder in _upwards(os.fspath(entry))}
    journals = (journal for folder in folders for journal in journals_in(folder))
    return [journal for journal in journals if any(map(journal.touches, entries))]


def journals_in(folder: str) -> Iterator[Journal]:
    try:
        names = os.listdir(drafts := drafts_in(folder))
    except OSError:
        return
    for name in names:
        if name.endswith(SUFFIX) and not _platform.is_planted(drafts):
            try:
                yield Journal.read(Path(drafts, name))
            except FileNotFoundError:  # it has just been finished
                continue


def drafts_in(folder: str) -> str:
    """A fixed name, so that no folder, which may have a million files, is ever listed."""
    return os.path.join(folder, DRAFTS + _platform.user_suffix(folder))


def stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return []
    return [status.st_size, status.st_mtime_ns]


def entry_of(path: Path) -> Path:
    """The folder entry that writing `path` replaces."""
    return Path(os.path.realpath(path.parent), path.name)  # `resolve` raises on a loop of links


def is_inside_folder(name: str) -> bool:
    """By its name. Where a link leads is the user's choice, as in Hugging Face's cache."""
    path = PurePath(name)
    return bool(path.parts) and not (path.anchor or ".." in path.parts or "\0" in name)


def _upwards(path: str) -> Iterator[str]:
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)
