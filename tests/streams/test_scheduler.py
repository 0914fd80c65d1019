import subprocess
import time
from collections import Counter
from datetime import timedelta

import pytest

from ebbstore import Retention, Store, TickReport
from tests.plans import Probe
from tests.queue.steps import admit, emit
from tests.servers import eventually
from tests.support import noise, output_of, python, sql

SOON = Retention(finished_streams=timedelta(seconds=5))


def rows(url, table="segments"):
    """Counted beside the store, which so gets no call of any kind."""
    return sql(url, f"SELECT count(*) FROM {table}")[0][0]


def finish_one(store):
    with store.streams.start("chat") as writer:
        writer.append("text")


def nap():
    """Long enough for a scheduler on a test's clock to look at it several times."""
    time.sleep(0.1)


def test_by_default_one_streams_chunks_go_with_no_further_call(url):
    with Store(url, retention=Retention(finished_streams=timedelta(milliseconds=200))) as store:
        finish_one(store)
        eventually(lambda: rows(url) == 0)
        *_, ended, swept = store.audit.replay()
    assert swept.topic == "ebb.stream.chunks_expired"
    assert swept.at - ended.at >= timedelta(milliseconds=200)


def test_each_deadline_is_met_in_turn_and_none_early(open_store, url, clock):
    store = open_store(scheduler=True)
    finish_one(store)
    clock.advance(seconds=10)
    finish_one(store)
    clock.advance(minutes=10, seconds=-10, microseconds=-1)
    nap()
    assert rows(url) == 2
    clock.advance(microseconds=1)
    eventually(lambda: rows(url) == 1)
    clock.advance(seconds=10)
    eventually(lambda: rows(url) == 0)


def by_a_failure(store):
    emit(store.streams.start("chat"), "text").fail("boom")


def by_abandonment(store):
    emit(store.streams.start("chat"), "text")


def by_an_attempts_outcome(store):
    admit(store, "chat")
    attempt = store.submissions.claim("worker")
    emit(attempt.stream(), "text")
    with store.batch():
        attempt.complete()


def by_an_output(store):
    store.outputs.record("chat", noise(40_000), tool="shell", keep=timedelta(seconds=5))


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "write", [finish_one, by_a_failure, by_abandonment, by_an_attempts_outcome, by_an_output]
)
def test_every_way_to_write_an_earlier_deadline_wakes_the_scheduler(open_store, url, clock, write):
    brief = Retention(abandoned_streams=timedelta(seconds=5))
    store = open_store(scheduler=True, retention=brief if write is by_abandonment else SOON)
    nap()
    write(store)
    assert rows(url) + rows(url, "parts") == 1
    clock.advance(seconds=5)
    eventually(lambda: rows(url) + rows(url, "parts") == 0)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("hold", ["pin", "submission"])
def test_the_end_of_a_hold_wakes_the_scheduler(open_store, url, clock, hold):
    store = open_store(scheduler=True)
    admit(store, "chat")
    attempt = store.submissions.claim("worker")
    attempt.record(noise(40_000), tool="shell")
    if hold == "pin":
        store.conversations.pin("chat")
        attempt.complete()
    clock.advance(days=8)
    nap()
    assert rows(url, "parts") == 1
    store.conversations.unpin("chat") if hold == "pin" else attempt.complete()
    clock.advance(days=0 if hold == "pin" else 7)
    eventually(lambda: rows(url, "parts") == 0)


@pytest.mark.parametrize("reopened", [True, False])
def test_a_stream_whose_process_was_killed_is_reclaimed(open_store, url, clock, reopened):
    code = """
        import sys
        from ebbstore import Store
        from tests.support import Clock

        writer = Store(sys.argv[1], clock=Clock()).streams.start("chat")
        writer.append("half an answer")
        writer.flush()
        print(writer.id, flush=True)
        sys.stdin.read()
    """
    bystander = None if reopened else open_store(scheduler=True)
    with python(code, url, stdin=subprocess.PIPE) as process:
        id = process.stdout.readline().strip()
        process.kill()
    assert rows(url) == 1
    clock.advance(hours=1)
    store = bystander or open_store(scheduler=True)
    eventually(lambda: rows(url) == 0)
    stream = store.streams.get(id)
    assert (stream.state, store.values.read(stream.message)) == ("interrupted", "half an answer")


@pytest.mark.sqlite_only
def test_with_nothing_due_it_writes_nothing_and_reads_once_a_minute(open_store, url, clock):
    with Probe(url) as probe:
        open_store(scheduler=True)

        def after(seconds, pause):
            work = probe.watch(lambda: (clock.advance(seconds=seconds), time.sleep(pause)))
            assert "BEGIN IMMEDIATE" not in work.statements
            return len(work.reading("stream_retention"))

        # Once it has been seen to read, its minute has begun.
        assert eventually(lambda: after(60, 0.2)) <= 2
        nap()
        assert [after(step, 0.1) for step in (1, 29, 29)] == [0, 0, 0]
        assert eventually(lambda: after(1, 0.2)) == 1


@pytest.mark.sqlite_only
def test_a_tick_with_nothing_due_writes_nothing(open_store, url):
    with Probe(url) as probe:
        store = open_store()
        finish_one(store)
        store.tick()  # merges the new pages
        work = probe.watch(store.tick)
    assert work.result == TickReport(values=0, streams=0, more=False)
    assert "BEGIN IMMEDIATE" not in work.statements


@pytest.mark.sqlite_only
def test_a_backlog_goes_in_bounded_batches_and_other_writers_get_their_turn(open_store, clock):
    store = open_store()
    for _ in range(400):
        store.streams.start("chat")
    clock.advance(hours=1)
    report = store.tick()
    assert 0 < report.streams < 400 and report.more
    start, store = store.stats().events, open_store(scheduler=True)
    while store.next_due():
        store.messages.append("other", "user", "my turn")
    topics = [entry.topic for entry in store.audit.replay(after=start)]
    sweeps = [n for n, topic in enumerate(topics) if topic == "ebb.stream.chunks_expired"]
    assert len(sweeps) == 400 - report.streams
    assert "ebb.message.appended" in topics[sweeps[0] : sweeps[-1]]


def test_a_failed_tick_is_logged_and_tried_again(open_store, url, clock, caplog):
    finish_one(open_store(scheduler=True, retention=SOON))
    sql(url, "ALTER TABLE segments RENAME TO away")
    clock.advance(seconds=5)
    record = eventually(lambda: [r for r in caplog.records if r.name == "ebbstore"])[0]
    assert record.levelname == "ERROR" and record.exc_info
    sql(url, "ALTER TABLE away RENAME TO segments")
    eventually(lambda: clock.advance(seconds=5) or rows(url) == 0)


def test_several_schedulers_on_one_store_record_each_expiry_once(open_store, url, clock, caplog):
    store, *_ = (open_store(scheduler=True) for _ in range(3))
    for _ in range(10):
        finish_one(store)
        by_abandonment(store)
        by_an_output(store)
    start = store.stats().events
    clock.advance(hours=1)
    eventually(lambda: store.next_due() is None)
    assert Counter(entry.topic for entry in store.audit.replay(after=start)) == {
        "ebb.stream.interrupted": 10,
        "ebb.stream.salvaged": 10,
        "ebb.stream.chunks_expired": 20,
        "ebb.output.expired": 10,
    }
    assert rows(url) == rows(url, "parts") == 0
    assert caplog.records == []


def test_a_store_that_is_never_closed_lets_the_interpreter_exit(url):
    code = """
        import sys
        from ebbstore import Store

        Store(sys.argv[1]).streams.start("chat").append("text")
        print("done")
    """
    assert output_of(code, url, stderr=subprocess.STDOUT) == "done\n"
