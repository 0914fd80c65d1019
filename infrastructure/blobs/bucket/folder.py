"""A folder as a bucket."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ebbstore.infrastructure.blobs.bucket.interface import PAGE, Bucket
from ebbstore.infrastructure.folders import sync, sync_path


class Folder(Bucket):
    """obstore's local store does not sync, and the spool is deleted on this one's word.

    Only `prepare` makes folders. Where the store's own is absent later, the disk is not mounted or
    this is another host's, and that is an outage: nothing may be put there, or count as deleted.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(root.as_uri())
        self._root = root

    def prepare(self, folder: str) -> None:
        with self._reporting():
            _make(self._root / folder)

    def put(self, key: str, data: bytes) -> None:
        path = self._root / key
        with self._reporting():
            with open(path, "wb", opener=_open_private) as file:
                file.write(data)
                file.truncate()
                sync(file.fileno())
            sync_path(path.parent)

    def get(self, key: str, start: int, end: int) -> bytes | None:
        with self._reporting():
            try:
                with (self._root / key).open("rb") as file:
                    file.seek(start)
                    return file.read(end - start)
            except FileNotFoundError:
                (self._root / key).parent.stat()
                return None

    def delete(self, keys: list[str]) -> None:
        with self._reporting(deleting=True):
            for key in keys:
                (self._root / key).unlink(missing_ok=True)
            for folder in {(self._root / key).parent for key in keys}:
                sync_path(folder)

    def keys(self, folder: str) -> Iterator[list[str]]:
        with self._reporting(), os.scandir(self._root / folder) as entries:
            # File systems and their browsers leave hidden files of their own.
            found = (f"{folder}/{each.name}" for each in entries if not each.name.startswith("."))
            while page := list(islice(found, PAGE)):
                yield page


def _make(folder: Path) -> None:
    if folder.is_dir():
        # A process that was killed may have made it, or its marker, and synced neither.
        with suppress(OSError):  # it is not ours
            sync_path(folder)
            sync_path(folder.parent)
    else:
        _make(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync_path(folder.parent)


def _open_private(name: str, flags: int) -> int:
    """Not emptied first, so that nobody reads an empty marker while it is replaced."""
    return os.open(name, flags & ~os.O_TRUNC, 0o600)
