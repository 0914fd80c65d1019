"""Setting, changing and removing the key."""

import os
import signal
from itertools import pairwise

import pytest

from ebbstore import Erased, InvalidInput, ReadOnly, StorageError, WrongKey
from tests.audit.history import chat, shown
from tests.erasure.keys import left
from tests.harness import inside
from tests.support import noise, python, sql

OLD, NEW = os.urandom(32), os.urandom(32)


def wrapped(url):
    return [key for (key,) in sql(url, "SELECT wrapped FROM secrets") if any(key)]


def crowd(store, conversations):
    with store.batch():
        for number in range(conversations):
            store.messages.append(f"c{number}", "user", "hello")


def test_it_sets_changes_and_removes_the_key_and_rewrites_no_value(open_store, url):
    def sealed():
        tables = ("events", "blobs", "parts")
        return [sql(url, f"SELECT * FROM {table} ORDER BY 1, 2") for table in tables]

    def rotated():
        queries = "SELECT data FROM pages WHERE token > 0", "SELECT data FROM segments"
        return {data for query in queries for (data,) in sql(url, query)}

    store = open_store()
    chat(store)
    crowd(store, 150)
    store.conversations.erase("c0")
    before, rows, seal = shown(store, "chat"), sealed(), store.audit.verify().seal
    for old, new in pairwise([None, OLD, NEW, None]):
        keys, pages = wrapped(url), rotated()
        assert left(url, *keys) == 151
        store.rekey(new)
        assert left(url, *keys) == 0
        assert sealed() == rows
        assert len(rotated() - pages) == len(pages)
        assert shown(store, "chat") == before
        with pytest.raises(WrongKey):
            open_store(key=old)
        store = open_store(key=new)
        assert shown(store, "chat") == before
        assert store.audit.verify(seal).problems == ()
        with pytest.raises(Erased):
            store.messages.append("c0", "user", "late")


@pytest.mark.parametrize("when", ["halfway", "after the commit"])
def test_after_a_kill_exactly_one_key_opens_all_of_it(open_store, url, when):
    with open_store(key=OLD) as store:
        crowd(store, 600)
    keys = wrapped(url)
    code = """
        import os, signal, sys
        from ebbstore import Store
        from tests.harness.faults import FOR_GOOD, inject
        url, old, new, when = sys.argv[1:]
        def die(*_, **__):
            os.kill(os.getpid(), signal.SIGKILL)
        store = Store(url, key=bytes.fromhex(old), scheduler=False)
        inject(FOR_GOOD, "scrub files", die)
        store.rekey(bytes.fromhex(new), progress=die if when == "halfway" else print)
    """
    with python(code, url, OLD.hex(), NEW.hex(), when) as process:
        assert process.wait() == -signal.SIGKILL
    right, wrong = (OLD, NEW) if when == "halfway" else (NEW, OLD)
    with pytest.raises(WrongKey):
        open_store(key=wrong)
    store = open_store(key=right)
    assert store.audit.verify().problems == ()
    assert left(url, *keys) == (len(keys) if when == "halfway" else 0)


def test_after_a_rekey_that_failed_the_store_goes_on_under_the_old_key(open_store):
    def fail(*_):
        raise ZeroDivisionError

    store = open_store(key=OLD)
    store.messages.append("before", "user", "hello")
    with pytest.raises(ZeroDivisionError):
        store.rekey(NEW, progress=fail)
    store.messages.append("after", "user", "hello")
    assert open_store(key=OLD).audit.verify().problems == ()


@pytest.mark.parametrize(("old", "new"), [(None, NEW), (OLD, NEW), (OLD, None)], ids=[*"+=-"])
def test_another_open_store_fails_clearly_and_loses_nothing(open_store, url, old, new):
    stale = open_store(key=old)
    chat(stale)
    queued = stale.submissions.admit("chat", "go")
    before, events = shown(stale, "chat"), stale.stats().events
    open_store(key=old).rekey(new)
    for call in (
        lambda: stale.messages.append("chat", "user", "hello"),
        lambda: stale.outputs.record("new", noise(50_000), tool="read"),
        lambda: stale.submissions.claim("w"),
        lambda: stale.conversations.fork("chat", "copy"),
        lambda: stale.conversations.erase("chat"),
        lambda: stale.rekey(old),
        stale.audit.rebuild,
        stale.audit.verify,
    ):
        with pytest.raises(WrongKey, match="was changed"):
            call()
    store = open_store(key=new)
    assert (shown(store, "chat"), store.stats().events) == (before, events)
    assert store.audit.verify().problems == ()
    assert store.submissions.claim("w").submission.id == queued.id


@pytest.mark.sqlite_only
def test_it_is_refused_in_a_batch_and_on_a_read_only_store(store, open_store):
    with pytest.raises(InvalidInput, match="batch"), store.batch():
        store.rekey(NEW)
    with pytest.raises(ReadOnly):
        open_store(read_only=True).rekey(NEW)
    assert open_store().audit.verify().ok


@pytest.mark.sqlite_only
def test_an_earlier_scrub_does_not_finish_a_later_rekey(open_store, url, monkeypatch):
    first = open_store()
    database, scrub = inside.database(first), inside.database(first).scrub

    def rekey_and_die(wait):
        scrub(wait=wait)
        inside.replace_scrub(second, lambda wait: ("It stopped.",))
        with pytest.raises(StorageError, match="The key was changed"):
            second.rekey(NEW)

    second = open_store()
    monkeypatch.setattr(database, "scrub", rekey_and_die)
    first.rekey(None)
    assert len(sql(url, "SELECT * FROM scrubs")) == 1
