import os
import sys

import pytest
from eventsourcing.application import AggregateNotFoundError, Application
from eventsourcing.persistence import IntegrityError, StoredEvent

from ebbstore import Attachment, StoreCorrupt
from ebbstore.domain.event import EVENT_TYPES
from tests.support import drain, noise, output_of, sql


@pytest.fixture
def application(store):
    return store._inner._engine.application


def test_the_repository_replays_a_message_and_an_expired_output(store, application, clock):
    message = store.messages.append("chat", "user", "a\udcffb", meta={"n": 2**80})
    output = store.outputs.record("chat", noise(40_000), tool="read")
    clock.advance(days=8)
    drain(store)
    assert isinstance(application, Application)
    for record, version in ((message, 1), (output, 2)):
        aggregate = application.repository.get(record.id)
        assert (aggregate.record(), aggregate.version) == (record, version)
    assert aggregate.modified_on == clock()


def test_the_repository_replays_a_submission_at_each_step_of_its_life(store, application, clock):
    id = store.submissions.admit("chat", "go", attachments=[Attachment(b"x", name="a")]).id
    seen = {}

    def look():
        aggregate = application.repository.get(id)
        seen[aggregate.version] = store.submissions.get(id)

    look()
    attempt = store.submissions.claim("worker")
    look()
    attempt.requeue()
    look()
    clock.advance(minutes=10)
    attempt = store.submissions.claim("worker")
    attempt.stream()
    look()
    attempt.fail("no luck")
    look()
    states = ["queued", "running", "queued", "running", "failed"]
    assert [record.state for record in seen.values()] == states
    assert {n: application.repository.get(id, version=n).record() for n in seen} == seen


def test_the_repository_replays_a_stream(store, application):
    with store.streams.start("chat", meta={"model": "m"}) as writer:
        writer.append("one ")
        writer.append("two")
    assert application.repository.get(writer.id, version=1).record().state == "streaming"
    assert application.repository.get(writer.id).record() == store.streams.get(writer.id)


def test_the_repository_does_not_find_what_was_erased(store, application):
    message = store.messages.append("chat", "user", "hi")
    store.conversations.erase("chat")
    with pytest.raises(AggregateNotFoundError):
        application.repository.get(message.id)


def test_the_recorder_keeps_all_of_a_list_of_events_or_none(application):
    recorder = application.recorder
    events = [StoredEvent("a", version, "topic", b"%d" % version) for version in (1, 2, 3, 4)]
    assert recorder.insert_events(events[:3]) == [1, 2, 3]
    with pytest.raises(IntegrityError):
        recorder.insert_events([events[3], events[0]])
    assert recorder.select_events("a") == events[:3]
    assert recorder.select_events("a", gt=1, lte=2) == [events[1]]
    assert recorder.select_events("a", desc=True, limit=2) == [events[2], events[1]]
    assert recorder.insert_events(events[3:]) == [4]


def test_topics_are_short_and_name_no_module():
    assert {"ebb.message.appended", "ebb.output.recorded", "ebb.output.expired"} <= set(EVENT_TYPES)
    assert all(t.startswith("ebb.") and ":" not in t and len(t) <= 40 for t in EVENT_TYPES)


@pytest.mark.sqlite_only
def test_a_stored_topic_never_causes_an_import(store, application, url):
    message = store.messages.append("chat", "user", "hi")
    sql(url, "UPDATE events SET topic = 'tabnanny:NannyNag'")
    with pytest.raises(StoreCorrupt):
        application.repository.get(message.id)
    assert "tabnanny" not in sys.modules


def test_using_the_library_loads_no_command_line_library_and_no_extra(tmp_path):
    code = """
        import sys, ebbstore
        with ebbstore.Store(sys.argv[1]) as store:
            store.values.read(store.outputs.record("chat", "x" * 40_000, tool="read").ref)
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    loaded = set(output_of(code, os.fspath(tmp_path / "store.db")).split())
    unwanted = "typer click rich jinja2 psycopg psycopg_pool obstore starlette sse_starlette agents"
    assert "eventsourcing" in loaded
    assert not loaded & set(unwanted.split())
