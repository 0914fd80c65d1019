"""A password shows in no error, traceback, log or repr."""

import logging
import traceback
from urllib.parse import quote

import pytest

from ebbstore import AsyncStore, EbbstoreError, InvalidInput, StorageError, Store
from tests.harness.faults import set_limit
from tests.support import sql

pytestmark = pytest.mark.postgres_only


@pytest.fixture(autouse=True)
def all_logs(caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")


def shown(error):
    return "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize(
    ("form", "error"),
    [
        ("postgresql://ebb:hunter2@{server}/postgres", StorageError),
        ("postgres://ebb@{server}/postgres?password=hunter2", StorageError),
        ("postgresql://ebb:x?schema=hunter2&y@{server}/postgres", StorageError),
        ("postgresql://ebb:hunter2@{server}/postgres?sslmode=nonsense", StorageError),
        ("postgresql://ebb:hunter2@{server}/postgres?nonsense=1", InvalidInput),
        ("postgresql://ebb:hunter2@{server}/postgres?schema=a;b", InvalidInput),
        ("postgresql://ebb:hunter2@{server}/postgres?schema=a&schema=b", InvalidInput),
        ("postgresql://ebb:x@hunter2@{server}/postgres", InvalidInput),
        ("postgresql://ebb:hunter2/hunter2@{server}/postgres", InvalidInput),
        ("postgresql://ebb:hunter2%zz@{server}/postgres", InvalidInput),
        ("postgresql://ebb:hunter2\udc80@{server}/postgres", InvalidInput),
        ("postgresql://ebb:hunter2\0@{server}/postgres", InvalidInput),
        ("postgresql+psycopg://ebb:hunter2@{server}/postgres", InvalidInput),
        ("postgresql:/ebb:hunter2@{server}/postgres", InvalidInput),
        ("host=127.0.0.1 port={port} password=hunter2", InvalidInput),
    ],
)
def test_a_url_that_fails_does_not_repeat_its_password(postgres, caplog, form, error):
    with pytest.raises(error) as caught:
        Store(form.format(server=f"127.0.0.1:{postgres.port}", port=postgres.port))
    assert "hunter2" not in shown(caught.value) + caplog.text


def test_an_open_store_does_not_repeat_its_password(postgres, proxy, remote, caplog, monkeypatch):
    set_limit(monkeypatch, "postgres reconnect", 0.1)
    text = repr(remote) + repr(AsyncStore(proxy.url)) + repr(remote.stats())
    proxy.refusing = True
    proxy.cut_all()
    for _ in ("unreachable", "closed"):
        with pytest.raises(EbbstoreError) as caught:
            remote.messages.append("chat", "user", "hello")
        text += shown(caught.value)
        remote.close()
    assert "127.0.0.1" in text
    assert "Cannot connect to" in caplog.text
    assert postgres.PASSWORD not in text + caplog.text


def test_any_password_works_once_it_is_encoded(postgres, url):
    role, password = url.rpartition("=")[2], "p@ss/word&schema=x#: é"
    sql(url, f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{password}'")
    with Store(url.replace(f"ebb:{postgres.PASSWORD}", f"{role}:{quote(password, '')}")) as store:
        assert store.stats().events == 0
