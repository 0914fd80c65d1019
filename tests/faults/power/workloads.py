"""What the power is cut under. Each runs in a process of its own, and is given a Caller."""

import ctypes
import os
import shutil
import signal
import traceback
from functools import partial
from itertools import count

from ebbstore import Attachment, NewEntry
from tests.harness.faults import FOR_GOOD, set_limit
from tests.harness.internals import sync_path
from tests.support import drain

KEYS = b"1" * 32, b"2" * 32
START, STOP = "start", "stop"  # the marks between which the power is cut
SIDECAR, OBJECT = 6000, 34_000  # sizes that take one


def creation(caller):
    caller.mark(START)
    store = caller.open()
    caller.acknowledge("open")
    store.messages.append("chat", "user", "first")
    caller.acknowledge("append")
    caller.close()
    caller.open().messages.append("chat", "user", "second")
    caller.acknowledge("open and append")
    caller.close()


def creation_in_an_empty_file(caller):
    creation(caller)


def creation_after_a_deletion(caller):
    creation(caller)


def commits(caller):
    store = _begin(caller)
    store.messages.append("chat", "user", "hello", key="first")
    caller.acknowledge("append")
    store.outputs.record("chat", caller.text(SIDECAR), tool="read")
    caller.acknowledge("record")
    with store.batch():
        store.messages.append("chat", "user", "one of two")
        store.messages.append("other", "user", "two of two")
    caller.acknowledge("batch")
    store.submissions.admit("work", "go", attachments=[Attachment(b"notes")])
    caller.acknowledge("admit")
    attempt = store.submissions.claim("worker")
    caller.acknowledge("claim")
    attempt.step("search", lambda: caller.text(SIDECAR))
    caller.acknowledge("step")
    attempt.step("pay", lambda: caller.acknowledge("a step that runs once starts"), once=True)
    caller.acknowledge("a step that runs once")
    writer = attempt.stream()
    caller.acknowledge("stream")
    for chunk in ("Hel", "lo"):
        writer.append(chunk)
        writer.flush()
        caller.acknowledge("flush")
    writer.complete()
    caller.acknowledge("complete the stream")
    attempt.complete()
    caller.acknowledge("complete")
    caller.close()


def checkpoints(caller):
    """With a small WAL, which SQLite then starts again on top of its old frames."""
    set_limit(FOR_GOOD, "wal bytes", 64 * 1024)
    store, headers = _begin(caller), set()
    while len(headers) < 3:
        store.outputs.record("chat", caller.text(SIDECAR), tool="read")
        caller.acknowledge("record")
        headers.add(_wal_header(caller))
    caller.close()


def merging(caller):
    store = caller.open()
    for number in range(12):
        store.messages.append(f"chat {number % 2}", "user", caller.text(1000))
    caller.acknowledge(START)
    drain(store)
    assert caller.query("SELECT count(*) FROM pages") == {2}
    caller.acknowledge("tick")
    caller.close()


def erasure(caller):
    store = _filled(caller)
    caller.destroy("erase", lambda: store.conversations.erase("secret"))
    caller.destroy("erase_owner", lambda: store.conversations.erase_owner("eve"))
    caller.close()


def redaction(caller):
    store = _begin(caller, bucket="bucket")
    with store.streams.start("chat") as writer:
        caller.acknowledge("start a stream")
        writer.append("It stays, with its chunks.")
        writer.flush()
        caller.acknowledge("flush")
    caller.acknowledge("complete")
    for size in 10, SIDECAR, OBJECT:
        id = store.outputs.record("chat", caller.text(size), tool="read").id
        caller.acknowledge("record")
        caller.destroy("redact", partial(store.conversations.redact, "chat", id))
    caller.close()


def rotation(caller):
    """A rekey of several commits. After a cut, ticks must leave none of its old pages."""
    store = caller.open()
    for name in "abc":
        store.conversations.append(name, [NewEntry("hi", role="user")] * 256)
    caller.acknowledge(START)
    caller.key, caller.stale = KEYS[0], caller.query("SELECT hex(nonce) FROM pages")
    caller.destroy("rekey", lambda: store.rekey(caller.key))
    caller.close()


def rekeying(caller):
    store = _filled(caller)
    for caller.key in (*KEYS, None):
        caller.destroy("rekey", lambda: store.rekey(caller.key))
    caller.close()


def bucket(caller):
    store = _begin(caller, bucket="bucket")
    store.outputs.record("chat", caller.text(OBJECT), tool="read")
    caller.acknowledge("record")
    store.submissions.admit("secret", "go", attachments=[Attachment(b"passport")])
    caller.acknowledge("admit")
    caller.destroy("erase", lambda: store.conversations.erase("secret"))
    caller.advance(days=8)
    caller.destroy("expiry", lambda: drain(store))
    caller.close()


def migration(caller, bucket=None):
    caller.clock.advance(days=16, hours=1)
    with caller.open(bucket=bucket, read_only=True):
        caller.acknowledge(START, adopted=False)
    unsealed = caller.objects() or {b"a line that repeats"}
    assert bucket or b"a line that repeats" in (caller.root / "store.db").read_bytes()
    caller.open(bucket=bucket).adopt()
    caller.gone |= unsealed
    caller.acknowledge("adopt")
    caller.close()


def migration_with_a_bucket(caller):
    migration(caller, "bucket")


def compaction(caller):
    store = _filled(caller)
    header = _wal_header(caller)
    store.compact()
    caller.gone.add(header)  # and so the old pages that follow it
    caller.acknowledge("compact")
    caller.close()


def backup(caller):
    store = _filled(caller, bucket="bucket")
    store.backup(caller.root / "backup.db")
    caller.stores["backup.db"] = {**caller.stores["store.db"], "values": None}
    caller.mark("backup")
    store.copy(caller.root / "copy.db", values=(values := (caller.root / "other").as_uri()))
    caller.stores["copy.db"] = {**caller.stores["store.db"], "values": values}
    caller.mark("copy")


def backup_with_no_nameless_files(caller):
    del os.O_TMPFILE
    backup(caller)


def kills(caller):
    """A process dies in place of each sync in turn. The next finds its writes, still unsynced."""

    def work(name):
        store = caller.open(f"{name}/store.db", f"{name}/bucket")
        store.submissions.admit("chat", "go", attachments=[Attachment(b"notes")], key="once")

    for number in count(1):
        (folder := caller.root / str(number)).mkdir()
        sync_path(caller.root)
        was_killed = _is_killed(number, lambda: work(folder.name))
        caller.mark(START)
        work(folder.name)
        caller.acknowledge(f"admit, after a kill at sync {number}")
        caller.stores.clear()
        caller.mark(STOP)
        caller.store.close()
        shutil.rmtree(folder)
        if not was_killed:
            return


def _begin(caller, **options):
    store = caller.open(**options)
    caller.acknowledge(START)
    return store


def _filled(caller, **options):
    store = caller.open(**options)
    for name in ("chat", "secret", "eve 1", "eve 2"):
        store.conversations.update(name, owner=name[:3])
        store.outputs.record(name, caller.text(SIDECAR), tool="read")
    store.submissions.admit("chat", "go", attachments=[Attachment(b"notes")])
    caller.acknowledge(START)
    return store


def _wal_header(caller):
    return (caller.root / "store.db-wal").read_bytes()[:32]


def _is_killed(at_sync, work):
    if not (child := os.fork()):
        try:
            ctypes.c_int.in_dll(ctypes.CDLL(None), "syncs_until_kill").value = at_sync
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)
