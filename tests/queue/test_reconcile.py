from datetime import timedelta

import pytest

from ebbstore import LeaseLost, ReconcileReport
from tests.harness.faults import inject, real
from tests.plans import Probe
from tests.queue.steps import admit, damage_events, emit, ids, lapse, states, texts, together
from tests.support import sql


def test_reconciling_applies_the_first_rule_that_fits(store, clock):
    brief = timedelta(seconds=1)
    made = [
        *admit(store, "aborted, spent and late", max_attempts=1, timeout=brief),
        *admit(store, "spent and late", max_attempts=1, timeout=brief),
        *admit(store, "late", timeout=brief),
        *admit(store, "crashed", "healthy"),
    ]
    attempts = [store.submissions.claim("worker") for _ in made]
    admit(store, "crashed")
    store.submissions.abort(made[0])
    clock.advance(seconds=29)
    assert store.submissions.reconcile() == ReconcileReport()
    attempts[4].renew()
    clock.advance(seconds=1)
    assert store.submissions.reconcile() == ReconcileReport(requeued=1, failed=2, aborted=1)
    assert states(store, made) == ["aborted", "failed", "failed", "queued", "running"]
    assert "attempt" in store.submissions.get(made[1]).error
    assert "deadline" in store.submissions.get(made[2]).error
    assert ids(store.submissions.runnable()) == [made[3]]


def test_of_recoverers_that_see_one_dead_attempt_only_one_gets_the_work(open_store, clock):
    stores = [open_store() for _ in range(3)]
    admit(stores[0], "chat")
    stores[0].submissions.claim("dead")

    def recover(store):
        return store.submissions.reconcile().requeued, store.submissions.claim("recoverer")

    for number in range(2, 8):
        clock.advance(seconds=30)
        results = together(*(lambda store=store: recover(store) for store in stores))
        assert sum(requeued for requeued, _ in results) == 1
        assert [attempt.number for _, attempt in results if attempt] == [number]


def test_a_recoverer_with_a_stale_list_spares_an_attempt_that_renewed(store, clock, monkeypatch):
    (id,) = admit(store, "chat")
    attempt, listed, positions = store.submissions.claim("worker"), [], real("list positions")

    def list_then_renew(*args, **options):
        if page := positions(*args, **options):
            listed.extend(page)
            attempt.renew()
        return page

    inject(monkeypatch, "list positions", list_then_renew)
    assert lapse(store, clock) == ReconcileReport()
    assert len(listed) == 1
    attempt.complete()
    assert states(store, [id]) == ["completed"]


@pytest.mark.parametrize(("cause", "state"), [("deadline", "failed"), ("abort", "aborted")])
def test_renewing_cannot_outlast_a_deadline_or_an_abort_by_a_minute(store, clock, cause, state):
    (id,) = admit(store, "chat", timeout=timedelta(minutes=5 if cause == "deadline" else 60))
    attempt = store.submissions.claim("worker", lease=timedelta(days=1))
    clock.advance(minutes=5)
    if cause == "abort":
        store.submissions.abort(id)
    for step in (30, 29):
        clock.advance(seconds=step)
        attempt.renew()
        assert store.submissions.reconcile() == ReconcileReport()
    clock.advance(seconds=1)
    attempt.renew()
    assert store.submissions.reconcile() == ReconcileReport(**{state: 1})
    with pytest.raises(LeaseLost, match=state):
        attempt.renew()


@pytest.mark.sqlite_only
def test_reconciling_marks_the_live_stream_interrupted_without_loading_it(url, open_store, clock):
    with Probe(url) as probe:
        store = open_store()
        admit(store, "chat")
        writer = emit(store.submissions.claim("worker").stream(), "half ", "an answer")

        def loads(call):
            return [query for query in probe.watch(call).reading("segments") if "data" in query]

        assert not loads(lambda: lapse(store, clock))
        assert loads(lambda: list(store.streams.read(writer.id)))
    stream = store.streams.get(writer.id)
    assert (stream.state, stream.chunk_count) == ("interrupted", 2)
    assert texts(store.streams.read(writer.id)) == ["half ", "an answer"]


@pytest.mark.sqlite_only
def test_a_long_pass_commits_in_bounded_batches(url, open_store, clock):
    with Probe(url) as probe:
        store = open_store()
        for _ in admit(store, *(f"chat {n}" for n in range(250))):
            store.submissions.claim("worker")
        work = probe.watch(lambda: lapse(store, clock))
    assert work.result == ReconcileReport(requeued=250)
    assert work.statements.count("COMMIT") >= 3


def damage_row(url, id):
    sql(url, "UPDATE submissions SET state = 'junk' WHERE id = ?", id)


@pytest.mark.parametrize("damage", [damage_events, damage_row])
def test_one_bad_row_stops_neither_reconciling_nor_claiming(open_store, url, clock, caplog, damage):
    store = open_store()
    bad, good, bad_and_queued, queued = admit(store, "a", "b", "c", "d")
    for _ in (bad, good):
        store.submissions.claim("worker")
    for id in (bad, bad_and_queued):
        damage(url, id)
    store = open_store()
    assert lapse(store, clock) == ReconcileReport(requeued=1, errors=1)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert [store.submissions.claim("worker").submission.id for _ in range(2)] == [good, queued]
