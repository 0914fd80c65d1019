"""Subscriptions, projections, and the worked example."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from itertools import islice

import pytest
from eventsourcing.persistence import IntegrityError
from eventsourcing.popo import POPOTrackingRecorder
from eventsourcing.projection import ApplicationSubscription, Projection
from eventsourcing.tests import persistence

from ebbstore import Conflict, InvalidInput, Store, WaitTimeout, events
from examples.tool_usage import ToolUsage, UsageView
from tests.audit.history import chat, head
from tests.support import ROOT, START, python


class Calls(Projection):
    def __init__(self, call):
        super().__init__(POPOTrackingRecorder())
        self._call = call

    def process_event(self, event, tracking):
        self._call(event)
        self.view.insert_tracking(tracking)


@pytest.fixture
def view(tmp_path):
    with closing(UsageView(str(tmp_path / "usage.db"))) as view:
        yield view


def test_the_recorder_passes_the_librarys_subscription_test(store):
    class Case(persistence.ApplicationRecorderTestCase):
        def create_recorder(self):
            return store.subscribe().recorder

        def new_originator_id(self):
            return str(super().new_originator_id())

    Case().optional_test_insert_subscribe()


def test_a_subscription_gives_public_events_with_their_positions(store):
    made = chat(store)
    with store.subscribe() as subscription:
        assert isinstance(subscription, ApplicationSubscription)
        seen = list(islice(subscription, head(store)))
    assert [(type(event).TOPIC, tracking.notification_id) for event, tracking in seen] == [
        (entry.topic, entry.position) for entry in store.audit.replay()
    ]
    assert all(getattr(events, type(event).__name__) is type(event) for event, _ in seen)
    assert (seen[1][0].ref, seen[1][0].tool) == (made.output.ref, "read")


def test_a_subscription_filters_goes_live_and_can_be_stopped(store, open_store):
    chat(store)
    subscription = store.subscribe(after=2, topics=[events.OutputRecorded.TOPIC])
    with ThreadPoolExecutor() as pool, subscription:
        assert next(subscription)[0].tool == "grep"
        waiting = pool.submit(next, subscription)
        other = open_store()
        other.messages.append("chat", "user", "passed over")
        other.outputs.record("chat", "live", tool="late")
        assert waiting.result(60)[0].tool == "late"
        waiting = pool.submit(list, subscription)
    assert waiting.result() == []


def test_a_late_subscriber_sees_the_erasure_and_nothing_that_it_erased(store):
    chat(store)
    receipt = store.conversations.erase("chat")
    with store.subscribe() as subscription:
        event, tracking = next(subscription)
    assert isinstance(event, events.ConversationErased)
    assert (event.token, event.conversation) == (receipt.token, "")
    assert tracking.notification_id == receipt.position


@pytest.mark.sqlite_only
def test_a_mistyped_topic_or_projection_is_refused(store):
    for topics in (["ebb.output.recordd"], events.OutputRecorded.TOPIC, [events.OutputRecorded]):
        with pytest.raises(InvalidInput, match="topic"):
            store.subscribe(topics=topics)
    with pytest.raises(InvalidInput, match="instance"):
        store.project(ToolUsage)


@pytest.mark.sqlite_only
def test_an_error_stops_a_projection_and_a_restart_retries_that_event(store):
    for text in "abc":
        store.messages.append("chat", "user", text)
    seen = []

    def fail_once(event):
        seen.append(event.ref.preview)
        if seen == ["a", "b"]:
            raise OSError("the view's disk is full")

    projection = Calls(fail_once)
    with pytest.raises(OSError, match="full"), store.project(projection) as run:
        run.wait(timeout=60)
    with store.project(projection) as run:
        run.wait(timeout=60)
    assert seen == ["a", "b", "b", "c"]


@pytest.mark.sqlite_only
def test_wait_returns_only_once_the_event_is_processed(store):
    store.messages.append("chat", "user", "hello")
    gate = threading.Event()
    projection = Calls(lambda _: gate.wait(60))
    with store.project(projection) as run:
        with pytest.raises(WaitTimeout):
            run.wait(timeout=0.05)
        gate.set()
        run.wait(timeout=60)
        assert projection.view.max_tracking_id("ebbstore") == 1


@pytest.mark.sqlite_only
def test_a_read_model_that_is_ahead_of_the_log_is_refused(store, view, tmp_path):
    store.backup(tmp_path / "backup.db")
    chat(store)
    with store.project(ToolUsage(view)) as run:
        run.wait(timeout=60)
    with Store(tmp_path / "backup.db") as restored, pytest.raises(Conflict, match="ahead"):
        restored.project(ToolUsage(view))


def test_the_example_counts_by_tool_and_day_and_follows_forks_and_erasures(store, clock, view):
    with store.project(ToolUsage(view)) as run:
        store.outputs.record("a", "1234", tool="read")
        store.outputs.record("b", "é", tool="read", key="once")
        store.outputs.record("b", "é", tool="read", key="once")
        store.outputs.record("a", b"123", tool="grep", at=START - timedelta(days=1))
        store.conversations.fork("a", "copy")
        clock.advance(days=1)
        store.outputs.record("copy", "12345", tool="read")
        run.wait(timeout=60)
        assert view.totals() == [
            ("2029-12-31", "grep", 1, 3),
            ("2030-01-01", "read", 2, 6),
            ("2030-01-02", "read", 1, 5),
        ]
        store.conversations.erase("a")
        run.wait(timeout=60)
        assert view.totals() == [("2030-01-01", "read", 1, 2), ("2030-01-02", "read", 1, 5)]


@pytest.mark.sqlite_only
def test_two_runs_on_one_view_cannot_count_an_event_twice(store, view):
    runs = [store.project(ToolUsage(view)) for _ in range(2)]
    store.outputs.record("chat", "1234", tool="read")
    refused = 0
    for run in runs:
        try:
            with run:
                run.wait(timeout=60)
        except IntegrityError:
            refused += 1
    assert (refused, view.totals()) == (1, [("2030-01-01", "read", 1, 4)])


def test_the_example_counts_each_event_once_across_kills_and_restarts(store, url, tmp_path):
    usage = tmp_path / "usage.db"
    # Dies as the read model is about to run a statement for the tenth time.
    code = """
        import itertools, os, signal, sqlite3, sys
        from examples import tool_usage
        text, seen, connect = sys.argv.pop(), itertools.count(1), sqlite3.connect
        def trace(statement):
            if statement.startswith(text) and next(seen) == 10:
                os.kill(os.getpid(), signal.SIGKILL)
        def traced(database, **options):
            connection = connect(database, **options)
            if database == sys.argv[2]:
                connection.set_trace_callback(trace)
            return connection
        sqlite3.connect = traced
        tool_usage.main()
    """
    for statement in ("INSERT INTO tracking", "INSERT INTO tool_usage", "COMMIT"):
        with store.batch():
            for number in range(20):
                store.outputs.record(f"chat {number % 2}", "12345", tool="read")
        with python(code, url, usage, "--follow", statement) as process:
            try:
                assert process.wait(60) == -signal.SIGKILL
            finally:
                process.kill()
    with closing(UsageView(str(usage))) as view:
        assert 0 < view.totals()[0].calls < 60
    command = [sys.executable, ROOT / "examples" / "tool_usage.py", url, usage]
    printed = subprocess.check_output(command, text=True)
    assert printed.split() == ["2030-01-01", "60", "calls", "300", "bytes", "'read'"]
