import gc
import signal
import subprocess
import threading
import time
from datetime import timedelta

import pytest

from ebbstore import Conflict, InvalidInput, ReadOnly, Store, Worker
from tests.plans import Probe
from tests.queue.steps import PATIENCE, admit, damage_events, states, together
from tests.servers import eventually
from tests.support import python, raw


def settled(store, submissions):
    return [store.submissions.wait(id, PATIENCE) for id in submissions]


def test_returning_completes_and_raising_fails_with_the_errors_text(store, caplog):
    def handler(attempt):
        if attempt.submission.conversation == "raises":
            raise KeyError("no such tool")
        if attempt.submission.conversation == "exits":
            raise SystemExit(3)

    with Worker(store, handler):
        results = settled(store, admit(store, "raises", "exits", "returns"))
    assert [(s.state, s.error, s.attempts) for s in results] == [
        ("failed", "KeyError: 'no such tool'", 1),
        ("failed", "SystemExit: 3", 1),
        ("completed", None, 1),
    ]
    logged = [record.exc_info[0] for record in caplog.records if record.name == "ebbstore"]
    assert logged == [KeyError, SystemExit]


def test_an_outcome_that_the_handler_wrote_stands(store, caplog):
    def handler(attempt):
        if attempt.number == 1:
            attempt.requeue(timedelta(0))
        else:
            attempt.fail("on purpose")

    with Worker(store, handler):
        (result,) = settled(store, admit(store, "chat"))
    assert (result.state, result.error, result.attempts) == ("failed", "on purpose", 2)
    assert caplog.records == []


def test_exactly_the_given_number_of_handlers_run_at_once(store):
    made, seen = admit(store, *"abcdefghi"), []
    barrier = threading.Barrier(3, lambda: seen.append(len(store.submissions.running())))
    with Worker(store, lambda attempt: barrier.wait(PATIENCE), concurrency=3):
        settled(store, made)
    assert seen == [3, 3, 3]


def test_an_idle_worker_wakes_for_another_store_and_for_the_end_of_a_delay(open_store, clock):
    store, other = open_store(), open_store()

    def handler(attempt):
        if attempt.number == 1:
            attempt.requeue(timedelta(minutes=5))

    with Worker(store, handler):
        (id,) = admit(other, "chat")
        next(s for s in other.submissions.follow(id) if (s.state, s.attempts) == ("queued", 1))
        clock.advance(minutes=5)
        assert other.submissions.wait(id, PATIENCE).state == "completed"


@pytest.mark.sqlite_only
def test_an_idle_worker_takes_no_write_lock_and_seldom_reads(url, open_store):
    with Probe(url) as probe:
        store = open_store()
        with Worker(store, lambda attempt: None):
            settled(store, admit(store, "chat"))

            def idles():
                began = time.monotonic()
                work = probe.watch(lambda: time.sleep(0.6))
                reads = len(work.reading("submissions")) / (time.monotonic() - began)
                return "BEGIN IMMEDIATE" not in work.statements and reads < 12

            eventually(idles, 15)


@pytest.mark.sqlite_only
def test_a_damaged_submission_does_not_make_the_worker_spin(open_store, url, caplog):
    damage_events(url, *admit(open_store(), "bad"))
    store = open_store()
    with Worker(store, lambda attempt: None):
        eventually(lambda: caplog.records)

        def calm():
            caplog.clear()
            time.sleep(0.5)
            return len(caplog.records) <= 1

        eventually(calm, 10)
        assert settled(store, admit(store, "good"))[0].state == "completed"


def test_a_stopping_worker_claims_no_more_and_lets_running_work_finish(store):
    started, release = threading.Event(), threading.Event()

    def handler(attempt):
        started.set()
        assert release.wait(PATIENCE)

    made = admit(store, "a")
    with Worker(store, handler, concurrency=4) as worker:
        assert started.wait(PATIENCE)
        worker.stop()
        made += admit(store, "a", "b")
        threading.Timer(0.1, release.set).start()
    assert states(store, made) == ["completed", "queued", "queued"]
    assert [store.submissions.get(id).attempts for id in made] == [1, 0, 0]


@pytest.mark.sqlite_only
def test_a_claim_that_commits_after_stop_is_given_back_uncounted(store, url):
    (id,) = admit(store, "chat", max_attempts=1)
    worker, ran = Worker(store, lambda attempt: ran.append(attempt)), []
    with raw(url) as run:
        run("BEGIN IMMEDIATE")
        with worker:
            time.sleep(0.1)  # for its claim to get as far as the lock
            worker.stop()
            run("ROLLBACK")
    back = store.submissions.get(id)
    assert (ran, back.state, back.attempts, back.deadline) == ([], "queued", 0, None)


@pytest.mark.sqlite_only
def test_run_blocks_until_a_handler_stops_the_worker_and_it_runs_only_once(store):
    made = admit(store, "a", "b")
    worker = Worker(store, lambda attempt: worker.stop())
    worker.run()
    assert states(store, made) == ["completed", "queued"]
    with pytest.raises(Conflict, match="runs once"):
        worker.run()


def test_closing_the_store_ends_an_idle_worker(store):
    worker = Worker(store, lambda attempt: None)

    def close():
        settled(store, admit(store, "chat"))
        store.close()

    assert together(worker.run, close) == [None, None]


@pytest.mark.sqlite_only
def test_ctrl_c_lets_running_work_finish(store, url):
    (id,) = admit(store, "chat")
    code = """
        import signal, sys, time
        from ebbstore import Store, Worker

        def handler(attempt):
            time.sleep(0.2)
            print("working", flush=True)
            sys.stdin.read()

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner may ignore it
        with Store(sys.argv[1]) as store:
            try:
                Worker(store, handler).run()
            except KeyboardInterrupt:
                print("interrupted")
    """
    with python(code, url, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "working\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE)[0] == "interrupted\n"
    assert states(store, [id]) == ["completed"]


@pytest.mark.sqlite_only
def test_a_worker_that_could_not_work_is_refused_when_it_is_made(store, open_store):
    async def asynchronous(attempt): ...

    with pytest.raises(InvalidInput, match="AsyncStore"):
        Worker(store, asynchronous)
    with pytest.raises(InvalidInput, match="concurrency"):
        Worker(store, print, concurrency=0)
    with pytest.raises(ReadOnly):
        Worker(open_store(read_only=True), print)


@pytest.mark.sqlite_only
def test_a_handler_that_yields_is_refused_and_completes_nothing(store):
    def tokens(attempt):
        yield "token"

    with pytest.raises(InvalidInput, match="yields"):
        Worker(store, tokens)
    with Worker(store, lambda attempt: tokens(attempt)):
        done = store.submissions.wait(store.submissions.admit("chat", "go").id, 20)
    assert done.state == "failed" and "yields" in done.error


@pytest.mark.sqlite_only
@pytest.mark.parametrize("kind", [KeyboardInterrupt, GeneratorExit, BaseException])
def test_whatever_a_handler_raises_in_its_thread_fails_the_submission(store, kind):
    def handler(attempt):
        raise kind

    with Worker(store, handler):
        result = store.submissions.wait(*admit(store, "chat"), 10)
    assert (result.state, result.error, result.attempts) == ("failed", kind.__name__, 1)


def test_an_attempt_has_its_store_although_the_host_kept_only_the_worker(store, url):
    def handler(attempt):
        seen.append(attempt.store)
        worker.stop()

    store.submissions.admit("chat", "hello")
    seen, worker = [], Worker(Store(url, scheduler=False), handler)
    gc.collect()
    worker.run()
    with seen[0] as kept:
        assert kept.submissions.list()[0].state == "completed"
