"""A store's place decides whether it may delete objects, so no copy may share it."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from ebbstore import Store
from tests.harness.faults import inject, real
from tests.harness.internals import SqliteDatabase
from tests.support import output_of


def place(path):
    return SqliteDatabase(str(path), read_only=True).place()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "here").mkdir()
    Store(tmp_path / "here" / "s.db").close()
    return tmp_path / "here" / "s.db"


@pytest.fixture
def equal_numbers(monkeypatch):
    """As on two hosts made from one image, or when a new file gets a deleted one's number."""
    real = os.stat

    def stat(*args, **options):
        mode, _, *rest = real(*args, **options)
        return os.stat_result((mode, 7, *rest))

    monkeypatch.setattr(type(Path()), "stat", stat)


def test_the_place_outlasts_writes_compaction_and_the_process(path):
    before = place(path)
    with Store(path) as store:
        store.messages.append("c", "user", "x" * 100_000)
        store.compact()
    path.chmod(0o640)
    code = "import sys; from tests.log.test_place import place; print(place(sys.argv[1]))"
    assert output_of(code, path).strip() == before


def test_the_place_is_the_same_under_another_path_and_host_name(path, tmp_path, monkeypatch):
    if real("file's birth")(path) is None:
        pytest.skip("needs a file system that records when a file was made")
    before = place(path)
    monkeypatch.setattr(socket, "gethostname", lambda: "a container")
    assert place(path.parent.rename(tmp_path / "mounted") / path.name) == before


def test_a_copy_of_the_folder_is_another_place(path, tmp_path):
    assert place(shutil.copytree(path.parent, tmp_path / "copy") / path.name) != place(path)


def test_a_copy_with_the_same_path_and_numbers_is_another_place(path, tmp_path, equal_numbers):
    if real("file's birth")(path) is None:
        pytest.skip("needs a file system that records when a file was made")
    before = place(path)
    Store(path).close()
    os.replace(shutil.copy2(path, tmp_path / "copy"), path)
    assert place(path) != before


def test_without_a_time_of_birth_another_host_is_another_place(path, monkeypatch):
    inject(monkeypatch, "file's birth", lambda path: None)
    before = place(path)
    monkeypatch.setattr(socket, "gethostname", lambda: "staging")
    assert place(path) != before
