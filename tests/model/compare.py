"""Everything that a store can be asked, held against the model's answer."""

from contextlib import nullcontext
from functools import partial
from hashlib import sha256

import pytest

from ebbstore import Queue, StreamBroken, StreamExpired, ValueExpired, Wait
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.submission import lane
from tests.harness import inside
from tests.harness.internals import Repository, log


def compare(store, model):
    _conversations(store, model)
    for conversation in (*model.conversations, *model.erased):
        _timeline(store, model, conversation)
    for entry in model.where(unlisted=False):
        refs = _RECORDS[entry.kind](store, model, entry)
        for ref, share in zip(refs, entry.shares, strict=True):
            _value(store, model, ref, share)
    _queue(store, model)
    _limits(store, model)
    _schedules(store, model)
    _totals(store, model)


def _conversations(store, model):
    listed = store.conversations.list()
    assert [found.id for found in listed] == list(model.conversations)
    for found, chat in zip(listed, model.conversations.values(), strict=True):
        for name in ("owner", "title", "meta", "active_at", "erase_at"):
            assert getattr(found, name) == getattr(chat, name), (found.id, name)
        assert (found.holds, found.pinned) == (tuple(sorted(chat.holds)), bool(chat.holds))
        assert found.spawned == bool(chat.spawned_by)
        assert found.unsettled == len(model.unsettled(found.id))
        assert found.entries == len(model.where(conversation=found.id, retracted=False))


def compare_snapshots(store, model, names):
    """What is loaded from a view equals what a replay gives, and the SQL agrees with the rules."""

    def check(sql):
        repository = Repository(sql)
        lanes = dict(sql.all("SELECT id, lane FROM submissions"))
        for entry in model.where(kind="submission"):
            if entry.conversation not in names:
                continue
            ((replayed, _),) = repository.replay([store.submissions.get(entry.id).position])
            assert repository.entry(entry.id, "submission") == replayed
            is_first = model.line(entry.conversation)[:1] == [entry]
            assert lanes[entry.id] == lane(replayed.state, is_first, bool(replayed.not_before))
        for name in names:
            viewed, replayed = repository.conversation(name), Conversation(name)
            for row in log.page(sql, 0, 2**62, 2**62, token=viewed.token):
                replayed.apply(row.decode())
            assert viewed == replayed
        if (kept := inside.caches(store).known) and kept.end[0] == log.end(sql).link:
            _compare_kept(kept, sql)

    inside.read(store, check)


def _compare_kept(kept, sql):
    """What the last commit left in memory equals what is stored."""
    stored = Repository(sql)
    for name, conversation in kept.conversations.items():
        found = stored.conversation(name, details=True)
        assert conversation == found
        if name in kept.described and not found.erased:
            assert (conversation.owner, conversation.holds) == (found.owner, found.holds)
    for position, entry in kept.entries.items():
        ((replayed, _),) = stored.replay([position])
        assert (entry.version, entry.record()) == (replayed.version, replayed.record())
    for position, joined, due in sql.all("SELECT position, guests, not_before FROM submissions"):
        assert position not in kept.entries or kept.joined.get(position, 0) == joined
        assert due is None or kept.alarm is None or kept.alarm <= due
    for awaited, waiter in sql.all("SELECT awaited, waiter FROM waiters"):
        assert waiter in kept.waiters.get(awaited, [waiter])


def _timeline(store, model, conversation):
    found = store.conversations.timeline(conversation, limit=1000, full=True, budget=None)
    expected = model.where(conversation=conversation, retracted=False)
    assert [(e.id, e.kind, e.tool or e.role) for e in found if e.kind in ("output", "message")] == [
        (e.id, e.kind, e.label) for e in expected if e.label
    ]
    assert [(e.id, e.submission) for e in found] == [(e.id, e.author) for e in expected]
    for line, entry in zip(found, expected, strict=True):
        expired = bool(entry.shares) and model.is_expired(entry.shares[0])
        assert line.expired == expired
        is_free = entry.shares and not model.is_held(entry.shares[0])
        assert expired or line.expires_at == (entry.shares[0].due if is_free else None)
        assert line.value == (entry.shares[0].value if entry.shares and not expired else None)


def _value(store, model, ref, share):
    assert ref.sha256 == sha256(share.data).hexdigest()
    assert ref.expires_at == share.deadline
    if model.is_expired(share):
        with pytest.raises(ValueExpired):
            store.values.read(ref)
        assert ref.matches(share.value)
    elif share.in_sidecar:
        assert store.values.read(ref) == share.value


def _submission(store, model, entry):
    found = store.submissions.get(entry.id)
    assert (found.state, found.attempts) == (entry.state, entry.attempts)
    assert (found.joined_to, found.lease_until) == (entry.host, entry.lease_until)
    for name in ("queue", "parent", "retry_of", "priority"):
        assert getattr(found, name) == getattr(entry, name), name
    assert entry.copied or found.max_attempts == entry.max_attempts + entry.spared
    assert found.waits == ((Wait(*entry.wait),) if entry.wait else ())
    assert found.not_before == (None if entry.wait else entry.not_before)
    assert bool(found.traceback) == bool(entry.traceback)
    if entry.traceback:
        _value(store, model, found.traceback, *model.entries[entry.traceback].shares)
    if entry.state in ("running", "waiting"):
        assert (found.deadline, found.stream_id) == (entry.deadline, entry.stream)
    return [found.message, *found.attachments]


def _stream(store, model, entry):
    found = store.streams.get(entry.id)
    assert (found.state, found.chunk_count) == (entry.state, len(entry.chunks))
    assert found.follows == entry.follows
    if model.chunks_expired(entry):
        with pytest.raises(StreamExpired):
            list(store.streams.read(entry.id))
    else:
        read = store.streams.read if entry.state == "streaming" else store.streams.follow
        seen, broken = [], entry.state in ("failed", "interrupted")
        with pytest.raises(StreamBroken) if broken else nullcontext():
            seen.extend(
                (c.seq, c.data if c.type == "text" else (c.type, c.data)) for c in read(entry.id)
            )
        assert seen == list(enumerate(entry.chunks))
    return [found.message] if found.message else []


_RECORDS = {
    "output": lambda store, model, entry: [store.outputs.get(entry.id).ref],
    "message": lambda store, model, entry: [store.messages.get(entry.id).ref],
    "submission": _submission,
    "stream": _stream,
}


def _queue(store, model):
    for listing, expected in (
        (store.submissions.runnable, model.runnable()),
        (store.submissions.running, model.where(state="running")),
        (store.submissions.expired, model.lapsed()),
        (store.submissions.unready, model.where(state="unready")),
        (partial(store.submissions.list, state="waiting"), model.where(state="waiting")),
    ):
        assert [s.id for s in listing()] == [s.id for s in expected], listing


def _limits(store, model):
    settings = [model.settings(name) for name in sorted(model.queues)]
    assert store.queues.list() == [each for each in settings if each != Queue(each.name)]
    for queue in store.stats().queues if settings else ():
        runnable = [each for each in model.runnable() if each.queue == queue.name]
        certain = {model.held_by(each) for each in runnable if not each.not_before} - {None}
        # One whose time has come is no owner's work until a claim or a tick has recorded that.
        assert queue.held_by in (certain or {None, *map(model.held_by, runnable)})


def _schedules(store, model):
    assert [(s.name, s.conversation, s.message, s.due, s.last) for s in store.schedules.list()] == [
        (name, plan.conversation, plan.message, plan.due, plan.last)
        for name, plan in sorted(model.schedules.items())
    ]


def _totals(store, model):
    stats, sidecars = store.stats(), model.sidecars()
    assert (stats.values, stats.value_bytes) == (len(sidecars), sum(map(len, sidecars)))
    assert bool(stats.spooled_bytes) == bool(model.spooled())
    assert stats.unready == len(model.where(state="unready"))
    assert stats.pending_bytes == 0
    assert bool(stats.chunk_bytes) == any(e.chunks and e.chunks_due for e in model.where())
    # The tick may look early at a live stream, and has to tidy up after a failed upload.
    if model.where(state="streaming") or model.had_outage:
        assert not (due := model.next_due()) or store.next_due() <= due
    else:
        assert store.next_due() == model.next_due()
