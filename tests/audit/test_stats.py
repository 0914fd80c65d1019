from dataclasses import astuple
from datetime import timedelta

import pytest

from ebbstore import QueueStats, Retry, Worker
from tests.plans import Probe
from tests.runs.support import DAY, claim, park, start
from tests.servers import eventually
from tests.support import START, drain, noise, sql


def test_every_unsettled_submission_is_in_one_count_of_its_queue(store, clock):
    start(store, "done").complete()
    start(store, "failed").fail("no")
    store.submissions.admit("gpu", "go", queue="gpu")
    claim(store, "gpu").fail("no")
    clock.advance(minutes=1)
    start(store, "backing off").requeue(timedelta(minutes=30))
    park(start(store, "waiting").wait_for, "go")
    park(start(store, "overslept").sleep, "nap", timedelta(minutes=1))
    host = start(store, "running")
    for name in ("running", *["backing off"] * 6, "runnable"):
        store.submissions.admit(name, "go")
    host.join()
    store.submissions.admit("later", "go", not_before=START + DAY, queue="mail")
    clock.advance(minutes=5)
    age, stats = timedelta(minutes=5), store.stats()
    counts = {"running": 1, "joined": 1, "runnable": 2, "behind": 6, "waiting": 1, "retrying": 1}
    assert stats.queues == (
        QueueStats("default", **counts, failed=1, oldest=age),
        QueueStats("gpu", failed=1),
        QueueStats("mail", delayed=1, oldest=age),
    )
    unsettled = sum(each.unsettled for each in store.conversations.list())
    assert (sum(each.unsettled for each in stats.queues), stats.runnable) == (unsettled, 2)


def test_a_delayed_retry_says_what_went_wrong(store):
    def handler(attempt):
        raise ConnectionError("429")

    id = store.submissions.admit("chat", "go").id
    with Worker(store, handler, retry=Retry()):
        eventually(lambda: store.submissions.get(id).not_before)
    (found,) = store.submissions.list(state="queued")
    assert (found.error, found.retry_error) == (None, "ConnectionError: 429")


@pytest.mark.parametrize("bucket", [False, True])
def test_the_bytes_add_up_and_follow_what_is_stored(open_store, url, database, tmp_path, bucket):
    store = open_store(values=(tmp_path / "bucket").as_uri() if bucket else None)
    store.outputs.record("chat", noise(1_000_000), tool="t")
    with store.streams.start("chat") as writer:
        writer.emit("padding", noise(300_000))
    for number in range(120):
        store.messages.append(f"chat {number % 2}", "user", noise(3000))
    for change in (lambda: None, lambda: drain(store), lambda: store.conversations.erase("chat 1")):
        change()
        if database == "postgres":
            sql(url, "VACUUM FULL parts")  # of what went on to the bucket
        stats = store.stats()
        space = stats.space
        assert sum(astuple(space)) == stats.file_bytes and min(astuple(space)) >= 0
        assert (space.values > 500_000, space.chunks > 300_000) == (not bucket, True)
        ((pages,),) = sql(url, "SELECT sum(length(data)) FROM pages")
        logged = pages + 37 * stats.events
        assert space.log == logged if database == "sqlite" else space.log > logged
    assert store.audit.verify().problems == ()


@pytest.mark.sqlite_only
def test_they_cost_no_more_with_history(open_store, url):
    start(writer := open_store()).fail("no")
    with Probe(url) as probe:
        store = open_store()
        store.stats()
        before = probe.watch(store.stats).steps
        for number in range(200):
            start(writer, str(number)).complete()
        assert probe.watch(store.stats).steps < 1.2 * before
