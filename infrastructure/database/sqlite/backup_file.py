"""The file that a backup or a copy is built in, and how it gets its name.

Where Linux allows, it has no name until it is whole, so a kill leaves nothing. Elsewhere it lies in
a hidden folder, which a lock tells from one that a killed backup left.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ebbstore.domain.errors import StorageError
from ebbstore.infrastructure.database.interface import taken
from ebbstore.infrastructure.folders import sync_path

_HIDDEN = re.compile(r"\..+\.[a-z0-9_]{8}")
_LOCKS = {"running", "copy-lock"}
_STEP = 2**20


class BackupFile:
    def __init__(self, target: Path, folder: Path, stack: ExitStack) -> None:
        self.path = folder / "copy"
        self._target = target
        self._stack = stack
        self._nameless: tuple[BinaryIO, BinaryIO] | None = None

    def drop_name(self) -> bool:
        """Call once SQLite has opened `path`, which it can only do by name. False if it stays."""
        try:
            descriptor = os.open(self._target.parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
            final = self._stack.enter_context(open(descriptor, "wb"))  # noqa: SIM115
            os.stat(_proc_path(final))
        except (AttributeError, OSError):
            return False
        self._nameless = self._stack.enter_context(self.path.open("r+b")), final
        _remove(self.path.parent)
        return True

    def finish(self) -> None:
        """Call once SQLite has closed it. A file that has lost its name cannot get another."""
        if self._nameless:
            _move_bytes(*self._nameless)

    def publish(self) -> None:
        """Never replaces a file, even one that has appeared since the backup began."""
        try:
            if self._nameless:
                final = self._nameless[1]
                # With a descriptor, even one that goes unused, Python follows the /proc link.
                os.link(_proc_path(final), self._target, src_dir_fd=final.fileno())
                return
            try:
                os.link(self.path, self._target)
            except OSError:  # a file system with no hard links
                self._target.touch(0o600, exist_ok=False)
                os.replace(self.path, self._target)
        except FileExistsError:
            raise taken(self._target) from None


@contextmanager
def backup_file(target: Path) -> Iterator[BackupFile]:
    remove_leftovers(target.parent)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
        stack.callback(_remove, folder)
        _lock(stack.enter_context((folder / "running").open("wb")))
        yield BackupFile(target, folder, stack)


def remove_leftovers(parent: Path) -> None:
    """Remove what killed backups left in this folder, as far as it is ours to remove."""
    with suppress(OSError):
        for name in filter(_HIDDEN.fullmatch, os.listdir(parent)):
            with suppress(OSError), ExitStack() as stack:
                files = set(os.listdir(folder := parent / name))
                ours = all(file in _LOCKS or file.startswith("copy-") for file in files - {"copy"})
                # A backup takes its lock before it makes its copy.
                if ours and ("copy-lock" in files or {"copy", "running"} <= files):
                    for lock in files & _LOCKS:
                        _lock(stack.enter_context((folder / lock).open("r+b")))
                    _remove(folder)


def _remove(folder: Path) -> None:
    """The copy goes first, since a crash must not leave it without the locks it is known by."""
    with suppress(OSError):
        (folder / "copy").unlink()
        sync_path(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _lock(file: BinaryIO) -> None:
    try:
        import fcntl
    except ImportError:
        raise StorageError("A backup is a SQLite file, which needs a POSIX system.") from None
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _proc_path(file: BinaryIO) -> str:
    return f"/proc/self/fd/{file.fileno()}"


def _move_bytes(source: BinaryIO, target: BinaryIO) -> None:
    """From the end, so that the disk never holds the backup twice."""
    for start in reversed(range(0, source.seek(0, os.SEEK_END), _STEP)):
        source.seek(start)
        target.seek(start)
        target.write(source.read(_STEP))
        source.truncate(start)
    target.flush()
    os.fsync(target.fileno())
