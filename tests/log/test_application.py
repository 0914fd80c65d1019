import os
import sys

import pytest
from eventsourcing.application import AggregateNotFoundError, Application
from eventsourcing.persistence import IntegrityError, StoredEvent

from ebbstore import Attachment, Erased, StoreCorrupt, UnsupportedFormat
from ebbstore.domain.entry import Header
from ebbstore.domain.event import EVENT_TYPES
from ebbstore.domain.message import Message, MessageAppended
from ebbstore.domain.refs import Measure
from tests.harness import inside
from tests.harness.faults import inject, real
from tests.harness.internals import new_id
from tests.support import drain, noise, output_of, sql


@pytest.fixture
def application(store):
    return inside.application(store)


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


def test_a_stored_topic_never_causes_an_import(store, application):
    message = store.messages.append("chat", "user", "hi")
    application.recorder.insert_events([StoredEvent(message.id, 2, "tabnanny:NannyNag", b"{}")])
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
    unwanted = "typer click rich jinja2 psycopg obstore starlette sse_starlette agents"
    assert "eventsourcing" in loaded
    assert not loaded & set(unwanted.split())


def new_message(store, clock, text):
    measure = Measure("text")
    measure.update(text.encode())
    draft = Message.create(Header(new_id(), "chat"), clock(), measure, "user")
    return draft.placed(store.conversations.get("chat").token, store.stats().events + 1)


def test_a_save_through_the_library_reaches_the_views_and_is_erased(store, application, clock, url):
    id = store.submissions.admit("chat", "go").id
    submission = application.repository.get(id)
    submission.abort(clock())
    application.save(new_message(store, clock, "7 Tide Lane"), submission)
    assert [entry.value for entry in store.conversations.timeline("chat")] == ["go", "7 Tide Lane"]
    assert (store.submissions.get(id).state, store.submissions.runnable()) == ("aborted", [])
    assert store.audit.verify().problems == ()
    store.conversations.erase("chat")
    assert sql(url, "SELECT event_count FROM pages") == [(1,)]  # the erasure's own
    assert sql(url, "SELECT wrapped FROM secrets WHERE token > 0") == [(bytes(60),)]


def test_a_save_of_what_has_changed_or_was_erased_meanwhile_is_refused(store, application, clock):
    id = store.submissions.admit("chat", "go").id
    stale, misplaced = application.repository.get(id), new_message(store, clock, "late")
    store.submissions.claim("worker")
    stale.abort(clock())
    for aggregate in (stale, misplaced):
        with pytest.raises(IntegrityError):
            application.save(aggregate)
    running = application.repository.get(id)
    running.fail(clock(), "7 Tide Lane")
    store.conversations.erase("chat")
    with pytest.raises(Erased):
        application.save(running)
    assert store.audit.verify().problems == ()


def test_every_reader_upcasts_an_old_version_of_an_event(store, monkeypatch):
    old = store.messages.append("chat", "human", "hi")

    def upcast(fields):
        fields["role"] = {"human": "user"}[fields["role"]]

    with monkeypatch.context() as newer:
        newer.setattr(MessageAppended, "class_version", 2)
        newer.setattr(MessageAppended, "upcast_v1_v2", upcast, raising=False)
        new = store.messages.append("chat", "tool", "already in version 2")
        with store.subscribe() as events:
            roles = [next(events)[0].role for _ in range(2)]
        assert roles == ["user", "tool"]
        assert [entry.role for entry in store.conversations.timeline("chat")] == roles
        assert [event.data["role"] for event in store.audit.replay()] == roles
        assert [store.messages.get(each.id).role for each in (old, new)] == roles
        assert store.audit.verify().problems == ()
    for read in (lambda: store.messages.get(new.id), lambda: store.conversations.timeline("chat")):
        with pytest.raises(UnsupportedFormat, match="Upgrade"):
            read()


def test_a_renamed_field_is_upcast_rather_than_taken_for_damage(store, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(Message, "create", with_old_field(Message.create))
        message = store.messages.append("chat", "user", "hi")
    with pytest.raises(StoreCorrupt):
        store.messages.get(message.id)
    monkeypatch.setattr(MessageAppended, "class_version", 2)
    monkeypatch.setattr(MessageAppended, "upcast_v1_v2", lambda f: f.pop("mood"), raising=False)
    assert store.messages.get(message.id) == message


def with_old_field(create):
    def old(*args):
        vars((message := create(*args)).origin)["mood"] = "calm"
        return message

    return old


def test_each_write_is_a_save(store, monkeypatch):
    saved, save = [], real("save")

    def saving(application, *aggregates, **options):
        saved.extend(event for each in aggregates for event in each.pending_events)
        return save(application, *aggregates, **options)

    inject(monkeypatch, "save", saving)
    store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    attempt.retract(attempt.record(noise(40_000), tool="read").id)
    with attempt.stream() as writer:
        writer.append("text")
    attempt.complete()
    store.conversations.pin("other")
    store.conversations.fork("chat", "copy")
    store.conversations.erase("chat")
    assert len(saved) == store.stats().events
