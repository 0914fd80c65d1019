"""Where an index restates a rule of the domain in SQL, the two agree in every case."""

from datetime import timedelta
from itertools import product

from ebbstore.domain.conversation import Conversation
from ebbstore.domain.retention import ChunkLifetime, ValueLifetime
from tests.harness import inside
from tests.harness.internals import Repository, micros, stream_retention, streams, value_retention
from tests.support import START, sql

TIMES = [START + timedelta(microseconds=n) for n in (-1, 0, 1)]
FLAGS = (False, True)


def test_which_values_have_expired(store, url):
    cases, columns = [], product([None, *TIMES], [None, "a"], [None, 0], FLAGS, FLAGS)
    for position, (due, holder, paused_at, pinned, expired) in enumerate(columns):
        cases.append(ValueLifetime(b"x", due, bool(holder or paused_at == 0 or pinned), expired))
        row = (position, b"x", micros(due), holder, paused_at, int(pinned), int(expired))
        sql(url, "INSERT INTO value_retention VALUES (?, 0, 1, ?, 1, ?, NULL, ?, ?, ?, ?)", *row)
    over = {position for position, case in enumerate(cases) if case.is_over(START)}
    query = f"SELECT position FROM value_retention WHERE {value_retention.IS_EXPIRED}"
    assert {position for (position,) in sql(url, query, micros(START))} == over
    due = inside.read(store, lambda sql: value_retention.due(sql, START, 100))
    assert set(due) == {position for position in over if not cases[position].expired} != set()


def test_which_chunks_have_expired(store, url):
    cases = [ChunkLifetime(*case) for case in product(TIMES, FLAGS, FLAGS)]
    for position, (due, has_message, pinned) in enumerate(cases):
        row = (position, str(position), micros(due), int(has_message), int(pinned))
        sql(url, "INSERT INTO stream_retention VALUES (?, ?, 1, ?, ?, ?)", *row)
    over = {str(position) for position, case in enumerate(cases) if case.is_over(START)}
    query = f"SELECT id FROM stream_retention WHERE {stream_retention._EXPIRED}"
    assert {id for (id,) in sql(url, query, micros(START))} == over != set()
    assert over <= set(inside.read(store, lambda sql: stream_retention.due(sql, START, 100)))


def test_which_conversations_are_idle(store, clock):
    for n, (clock.now, unsettled, streaming) in enumerate(product(TIMES, FLAGS, FLAGS)):
        store.messages.append(str(n), "user", "hello")
        if unsettled:
            store.submissions.admit(str(n), "go")
        if streaming:
            store.streams.start(str(n))

    def is_idle(sql, name):
        conversation: Conversation = Repository(sql).conversation(name)
        return conversation.is_idle(START, streams.any_live(sql, conversation.token))

    idle = inside.read(store, lambda sql: [str(n) for n in range(12) if is_idle(sql, str(n))])
    assert [each.id for each in store.conversations.list(idle_since=START)] == idle == ["0", "4"]


def test_which_delayed_submissions_may_run(store, clock):
    store.submissions.admit("chat", "go")
    store.submissions.claim("worker").requeue(timedelta(seconds=1))
    clock.advance(microseconds=999_999)
    assert store.submissions.claim("worker") is None
    clock.advance(microseconds=1)
    assert store.submissions.claim("worker").number == 2  # the aggregate would have refused
