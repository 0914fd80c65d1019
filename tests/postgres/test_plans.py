"""Every transaction of ordinary work visits few rows, however many the store holds."""

from datetime import timedelta

import pytest

from ebbstore import Attachment
from tests.harness import inside
from tests.postgres.effort import rows_read
from tests.support import drain, noise, sql

pytestmark = pytest.mark.postgres_only
SIZE = 400


def ordinary_work(store, clock, chat):
    submission = store.submissions.admit(chat, "hi", attachments=[Attachment(b"x")], key="k")
    store.submissions.admit(chat, "hi", attachments=[Attachment(b"x")], key="k")
    attempt = store.submissions.claim("w")
    attempt.renew()
    attempt.join()
    output = attempt.record(noise(40_000), tool="t", keep=timedelta(minutes=1))
    with attempt.stream() as writer:
        writer.append("text")
    attempt.complete()
    list(store.streams.read(writer.id))
    store.values.read(output.ref)
    store.submissions.get(submission.id)
    for listing in ("unready", "runnable", "running", "expired"):
        getattr(store.submissions, listing)(limit=3)
    store.submissions.reconcile()
    store.conversations.list(limit=3)
    store.conversations.timeline(chat, full=True)
    store.conversations.timeline("long", limit=3, before=2**40)
    store.conversations.timeline("long", limit=3, after=SIZE)
    store.conversations.latest([chat, "long"], limit=2)
    store.streams.fetch([writer.id])
    list(store.audit.replay(chat))
    store.conversations.pin(chat)
    store.conversations.unpin(chat)
    store.conversations.fork(chat, f"{chat} fork")
    store.conversations.abort(chat)
    clock.advance(minutes=11)
    store.tick()
    store.next_due()
    store.conversations.erase(chat)


def fill(store):
    with store.batch():
        for n in range(SIZE):
            store.submissions.admit(f"chat {n}", "hi", key="k")
            store.submissions.admit("long", "hi", attachments=[Attachment(b"%d" % n)], key=str(n))
            store.outputs.record("long", b"output %d" % n, tool="t", keep=timedelta(days=9))


@pytest.mark.parametrize("planned", ["while empty", "after ANALYZE"])
def test_no_transaction_walks_a_table(store, clock, url, monkeypatch, planned):
    ordinary_work(store, clock, "first")
    fill(store)
    drain(store)  # merging takes a bounded step, but one as large as these tables
    if planned == "after ANALYZE":
        for (table,) in sql(
            url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
        ):
            sql(url, f"ANALYZE {table}")
    database, efforts = inside.database(store), []

    def measured(transact):
        def run(work):
            def measuring(session):
                results = []
                efforts.append((rows_read(session, lambda s: results.append(work(s))), work))
                return results[0]

            return transact(measuring)

        return run

    for name in ("read", "write"):
        monkeypatch.setattr(database, name, measured(getattr(database, name)))
    ordinary_work(store, clock, "second")
    assert any(rows for rows, _ in efforts)
    assert [(n, str(work)[:80]) for n, work in efforts if n >= SIZE / 2] == []
