"""The folder's syncs on macOS, and the bucket's module where POSIX's calls are missing."""

import errno
import fcntl
import os
import stat
import types

import pytest

from tests.bucket.places import admit
from tests.harness.faults import inject
from tests.support import output_of

F_FULLFSYNC = 51


@pytest.fixture
def macos(monkeypatch):
    """Gives the kinds of file that were fully synced. Set `errno` on it to fail those calls."""
    system, call = types.SimpleNamespace(platform="darwin", synced=[], errno=None), fcntl.fcntl

    def control(descriptor, command, *rest):
        if command != F_FULLFSYNC:
            return call(descriptor, command, *rest)
        if system.errno:
            raise OSError(system.errno, os.strerror(system.errno))
        return system.synced.append(stat.S_IFMT(os.fstat(descriptor).st_mode))

    inject(monkeypatch, "platform", system)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    return system


@pytest.mark.sqlite_only
def test_macos_flushes_the_drive_for_files_and_folders(store, macos):
    admit(store, conversation="earlier")
    macos.synced.clear()
    admit(store)
    store.conversations.erase("chat")
    assert macos.synced == [stat.S_IFREG, stat.S_IFDIR, stat.S_IFDIR]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(("code", "state"), [(errno.ENOTSUP, "queued"), (errno.EIO, "unready")])
def test_only_a_file_system_without_that_flush_is_excused(store, macos, code, state):
    macos.errno = code
    assert admit(store).state == state


def test_the_module_needs_neither_fcntl_nor_fork():
    program = """
        import importlib, os, sys
        from tests.harness.internals import folder, folders, urls

        sys.modules["fcntl"] = None
        del os.register_at_fork, os.fork
        importlib.reload(folders)
        print(importlib.reload(folder) and importlib.reload(urls).connect("file:///values").url)
    """
    assert output_of(program) == "file:///values\n"
