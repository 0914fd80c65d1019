"""EBBSTORE_KEY, `rekey` and `migrate`."""

import os
import shutil

import pytest

from tests.erasure.keys import left
from tests.support import ROOT, sql

OLD, NEW = os.urandom(32), os.urandom(32)


@pytest.fixture
def keys(monkeypatch):
    def keys(key="", new_key=""):
        monkeypatch.setenv("EBBSTORE_KEY", key)
        monkeypatch.setenv("EBBSTORE_NEW_KEY", new_key)

    return keys


def test_rekey_sets_changes_and_removes_the_key(cli, store, url, keys):
    message = store.messages.append("c", "user", "hello")
    for old, new in [("", OLD.hex()), (OLD.hex(), NEW.hex()), (NEW.hex(), "")]:
        rows = [row for (row,) in sql(url, "SELECT wrapped FROM secrets")]
        keys(old, new)
        result = cli("rekey", url, "--json", *([] if new else ["--remove"]))
        assert result.records == [{"encrypted": bool(new)}]
        assert left(url, *rows) == 0
        assert "key" in cli("ls", url).error
        keys(new)
        assert cli("cat", url, message.id).out == "hello"


@pytest.mark.sqlite_only
def test_the_commands_take_the_key_and_never_print_it(cli, open_store, url, keys, tmp_path):
    open_store(key=OLD).messages.append("c", "user", "hello")
    for command, *rest in [
        *(["ls"], ["show", "c"], ["stats"], ["log"], ["verify"], ["tick"], ["rebuild"]),
        *(["compact"], ["migrate"], ["backup", tmp_path / "copy.db"], ["erase", "c", "-y"]),
    ]:
        for key, reason in [("", "EBBSTORE_KEY"), (NEW.hex(), "another"), (OLD.hex()[1:], "64")]:
            keys(key)
            error = cli(command, url, *rest).error
            assert reason in error
            assert OLD.hex()[1:] not in error and NEW.hex() not in error
        keys(OLD.hex().upper() + "\n")
        assert cli(command, url, *rest).status == 0


@pytest.mark.sqlite_only
def test_rekey_removes_no_key_just_because_the_new_one_is_unset(cli, open_store, url, keys):
    open_store(key=OLD)
    keys(OLD.hex())
    assert "--remove" in cli("rekey", url).error
    keys(OLD.hex(), NEW.hex())
    assert "either" in cli("rekey", url, "--remove").error
    keys(OLD.hex(), "a password")
    assert "EBBSTORE_NEW_KEY must be" in cli("rekey", url).error
    assert cli("ls", url).status == 0


def test_migrate_brings_an_old_file_to_the_present_format(cli, tmp_path, keys):
    keys()
    path = shutil.copy(ROOT / "tests/formats/1.db", tmp_path)
    seal = (ROOT / "tests/formats/1.seal").read_text().strip()
    (migrated,) = cli("migrate", path, "--json").records
    assert migrated["events"] > 0
    assert sql(path, "PRAGMA user_version") == [(3,)]
    assert cli("verify", path, "--seal", seal).status == 0


def test_a_key_that_failed_to_load_creates_no_store_in_the_clear(cli, tmp_path, keys):
    (history := tmp_path / "chat.json").write_text('[{"role": "user", "content": "7 Tide Lane"}]')
    keys("")
    assert "EBBSTORE_KEY is empty" in cli("import", tmp_path / "new.db", history).error
    assert list(tmp_path.glob("new.db*")) == []
    keys(NEW.hex())
    assert cli("import", tmp_path / "new.db", history).status == 0
