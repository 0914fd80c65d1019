"""fork(), close(), a read-only folder and a host's environment."""

import os
import pwd
import shutil
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

from ebbstore import ReadOnly, StorageError, Store, StoreClosed, Worker
from tests.faults.child import in_child
from tests.support import noise, output_of


def texts(store, conversation="c"):
    return [e.value for e in store.conversations.timeline(conversation, limit=10**6, full=True)]


def forked(work):
    """Returns a function that waits for the child and requires its success."""
    if pid := os.fork():
        return lambda: _require_success(pid)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _require_success(pid):
    assert os.waitpid(pid, 0)[1] == 0


def calls(store, folder):
    """One of each kind of call, on a store with work in progress."""
    output = store.outputs.record("c", noise(600_000), tool="t")
    submission = store.submissions.admit("queue", "go")
    attempt, writer = store.submissions.claim("worker"), store.streams.start("stream")
    file, replay = store.values.open(output.ref), store.audit.replay()

    def batch():
        with store.batch():
            store.messages.append("c", "user", "late")

    return [
        lambda: store.messages.append("c", "user", "late"),
        lambda: store.outputs.record("c", os.urandom(3 * 2**20), tool="t"),
        lambda: store.values.read(output.ref),
        lambda: store.conversations.timeline("c"),
        lambda: store.conversations.fork("c", "fork"),
        lambda: store.conversations.erase("c"),
        lambda: store.submissions.admit("queue", "late"),
        lambda: store.submissions.claim("worker"),
        lambda: store.submissions.wait(submission.id),
        lambda: store.streams.start("stream"),
        lambda: list(store.streams.follow(writer.id)),
        lambda: writer.append("late"),
        lambda: next(replay),
        lambda: store.backup(Path(folder) / "backup.db"),
        lambda: Worker(store, print),
        *(batch, file.read, writer.flush, writer.complete, attempt.renew, attempt.complete),
        *(store.tick, store.next_due, store.stats, store.compact, store.subscribe),
        *(store.submissions.reconcile, store.audit.verify, store.audit.rebuild),
    ]


def require_closed(all_calls, message):
    for call in all_calls:
        with pytest.raises(StoreClosed, match=message):
            call()


def test_every_call_on_a_closed_store_says_so_and_writes_nothing(open_store, tmp_path):
    store = open_store(scheduler=True)
    all_calls, events = calls(store, tmp_path), store.stats().events
    store.close()
    require_closed(all_calls, "closed")
    store.close()
    assert open_store().stats().events == events


def test_closing_under_writers_keeps_exactly_what_was_acknowledged(open_store):
    store, acknowledged, enough = open_store(), [], threading.Event()

    def write():
        with suppress(StoreClosed):
            while True:
                acknowledged.append(store.messages.append("c", "user", "x").id)
                if len(acknowledged) > 50:
                    enough.set()
        ended.append(True)

    ended, threads = [], [threading.Thread(target=write, daemon=True) for _ in range(6)]
    for thread in threads:
        thread.start()
    assert enough.wait(60)
    store.close()
    for thread in threads:
        thread.join(60)
    assert len(ended) == len(threads)
    stored = open_store().conversations.timeline("c", limit=10**6)
    assert {entry.id for entry in stored} == set(acknowledged)


def use_the_parents_store(url):
    def child():
        require_closed([writer.flush, attempt.renew], "fork")  # they stay the parent's
        store.messages.append("c", "user", "the child has its own connections")
        store.close()

    with Store(url) as store:
        store.submissions.admit("c", "go")
        writer, attempt = store.streams.start("c"), store.submissions.claim("worker")
        events = store.stats().events
        forked(child)()
        store.messages.append("c", "user", "the parent goes on")
        assert store.stats().events == events + 2
        assert store.audit.verify().problems == ()


def test_a_store_opens_anew_in_a_forked_child_and_goes_on_serving_its_parent(url):
    in_child(use_the_parents_store, url)


def outlive_the_parents_store(url):
    (opened, say_opened), (closed, say_closed) = os.pipe(), os.pipe()

    def child():
        own = Store(url)
        own.messages.append("c", "user", "before")
        os.write(say_opened, b".")
        os.read(closed, 1)
        own.messages.append("c", "user", "after")  # and it exits without closing

    with Store(url) as store:
        store.messages.append("c", "user", "parent")
        assert texts(store) == ["parent"]
        wait = forked(child)
        os.close(say_opened)
        os.read(opened, 1)
    os.write(say_closed, b".")
    wait()
    with Store(url) as store:
        assert texts(store) == ["parent", "before", "after"]
        assert store.audit.verify().problems == ()


def test_a_forked_child_keeps_its_own_writes_when_its_parent_closes(url):
    in_child(outlive_the_parents_store, url)


def fork_among_busy_threads(url):
    def child():
        with Store(url) as own:
            own.messages.append("children", "user", "x")

    def work():
        while not done.is_set():
            written.append(store.messages.append("c", "user", "x"))
            store.conversations.timeline("c")

    done, written = threading.Event(), []
    with Store(url) as store:
        threads = [threading.Thread(target=work, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(8):
            forked(child)()
        assert all(thread.is_alive() for thread in threads)
        done.set()
        for thread in threads:
            thread.join()
        assert (len(texts(store)), len(texts(store, "children"))) == (len(written), 8)
        assert store.audit.verify().problems == ()


def test_forking_in_the_middle_of_other_threads_writes_harms_neither_side(url):
    in_child(fork_among_busy_threads, url)


FORKING_AT_ONCE = """
    import asyncio, concurrent.futures.thread, logging, os, sys, threading

    def fork_and_read():
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
        store.stats()

    def intrude():
        if threading.current_thread() is threading.main_thread():
            other.start()
            other.join(1)  # its read must wait for this fork, and so outlasts the join
            waited.append(other.is_alive())

    other, waited = threading.Thread(target=fork_and_read), []
    os.register_at_fork(before=intrude)  # so it runs after the store's hook, and before the others
    from ebbstore import Store

    with Store(sys.argv[1], scheduler=False) as store:
        if not (pid := os.fork()):
            with Store(sys.argv[1]) as own:
                own.messages.append("child", "user", "kept")
            os._exit(0)
        os.waitpid(pid, 0)
        other.join()
        print(waited, store.stats().events)
"""


def test_one_threads_fork_opens_no_connection_for_anothers_child(tmp_path):
    assert output_of(FORKING_AT_ONCE, tmp_path / "store.db") == "[True] 1\n"


def use_a_read_only_folder(folder, left):
    path, value = Path(folder) / "store.db", noise(50_000)

    def write():
        store = Store(path)
        store.outputs.record("c", value, tool="t")
        if left == "closed":
            store.close()

    forked(write)()
    with Store(Path(folder) / "other.db") as other:  # so that nothing is left to import
        other.audit.verify()
    files = sorted(Path(folder).iterdir())
    for file in files:
        file.chmod(0o444)
    os.chmod(folder, 0o555)
    if os.geteuid() == 0:
        os.setuid(pwd.getpwnam("nobody").pw_uid)
    with pytest.raises(StorageError, match="read_only=True"):
        Store(path)
    with pytest.raises(StorageError, match="Permission denied"):
        Store(Path(folder) / "new.db")
    with Store(path, read_only=True) as store:
        assert texts(store) == [value]
        assert store.audit.verify().problems == ()
        with pytest.raises(ReadOnly):
            store.messages.append("c", "user", "no")
        with pytest.raises(StorageError, match="Permission denied"):
            store.backup(Path(folder) / "backup.db")
    assert sorted(Path(folder).iterdir()) == files


@pytest.mark.parametrize("left", ["closed", "crashed"])
def test_a_store_in_a_read_only_folder_can_be_read_and_refuses_writers(left):
    folder = tempfile.mkdtemp()  # pytest's own folders are closed to other users
    try:
        in_child(use_a_read_only_folder, folder, left)
    finally:
        os.chmod(folder, 0o700)
        shutil.rmtree(folder)


def share_a_process_with_a_hosts_application(url):
    from eventsourcing.application import Application
    from eventsourcing.domain import Aggregate

    with Store(url) as store:
        host, thing = Application(), Aggregate()
        host.save(thing)
        store.messages.append("c", "user", "plain")
        with store.subscribe() as events:
            assert next(events)[0].ref.preview == "plain"
        assert host.repository.get(thing.id) == thing
        assert host.recorder.max_notification_id() == store.stats().events == 1


def test_a_hosts_eventsourcing_settings_do_not_reach_the_store(url, open_store, tmp_path):
    hosts = {
        "PERSISTENCE_MODULE": "eventsourcing.sqlite",
        "SQLITE_DBNAME": str(tmp_path / "host.db"),
        "COMPRESSOR_TOPIC": "eventsourcing.compressor:ZlibCompressor",
        "IS_SNAPSHOTTING_ENABLED": "y",
        "AGGREGATE_CACHE_MAXSIZE": "10",
        "EBBSTORE_PERSISTENCE_MODULE": "no.such.module",
        "EBBSTORE_CIPHER_TOPIC": "no.such:Cipher",
        "EBBSTORE_MAPPER_TOPIC": "no.such:Mapper",
    }
    in_child(share_a_process_with_a_hosts_application, url, env=os.environ | hosts)
    assert (tmp_path / "host.db").exists()
    assert texts(open_store()) == ["plain"]
    assert open_store().audit.verify().problems == ()
