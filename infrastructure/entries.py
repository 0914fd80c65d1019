"""Commands that add entries to a timeline, hide them or show them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ebbstore.domain import checks
from ebbstore.domain.conversation import VisibilityChanged
from ebbstore.domain.errors import Conflict, NotFound
from ebbstore.domain.event import EntryAdded, EntryAggregate
from ebbstore.domain.records import amend
from ebbstore.domain.stream import StreamStarted
from ebbstore.domain.submission_events import SubmissionAdmitted
from ebbstore.infrastructure import blobs, log, submissions
from ebbstore.infrastructure.blobs import Prepared
from ebbstore.infrastructure.ids import new_id
from ebbstore.infrastructure.transaction import Transaction
from ebbstore.projections import keys, timeline
from ebbstore.projections.conversations import Found
from ebbstore.projections.view import Sql

if TYPE_CHECKING:
    from ebbstore.infrastructure.engine import Engine

# Smaller values are read often and gain little, so they stay in the database.
_BUCKET_OVER = 32 * 1024
_IDS_PER_EVENT = 64


@dataclass
class Draft:
    """An aggregate's first event and its values, all but its place in the log."""

    event: EntryAdded
    values: Sequence[Prepared] = ()
    fence: submissions.Fence | None = None

    def for_bucket(self) -> list[Prepared]:
        return [
            value
            for slot, value in enumerate(self.values)
            if value.measure.size > (0 if slot else _BUCKET_OVER)
        ]


def add(tx: Transaction, engine: "Engine", draft: Draft) -> EntryAggregate[Any]:
    """Returns the new aggregate, or the one that was first added under the draft's key."""
    event = draft.event
    if draft.fence:
        submissions.owned(tx, draft.fence)
    found = tx.writable(event.conversation)
    if first := first_under_key(tx.sql, found, event):
        return first
    unsettled = found.unsettled if found else 0
    if isinstance(event, SubmissionAdmitted) and unsettled >= engine.limits.queued:
        raise engine.limits.exceeded("queued")
    leaving = draft.for_bucket() if engine.bucket else []
    spooled = [
        blobs.keep(tx, engine.database, value, spool=any(value is other for other in leaving))
        for value in draft.values
    ]
    if isinstance(event, SubmissionAdmitted) and event.ready == any(spooled[1:]):
        event = amend(event, ready=not event.ready)
    return place(tx, event, tx.token_for(found))


def start_stream(
    tx: Transaction, engine: "Engine", event: StreamStarted, fence: submissions.Fence | None
) -> StreamStarted:
    stream = add(tx, engine, Draft(event, (), fence))
    if fence:
        submissions.change(tx, fence, lambda owned, now: owned.stream(now, stream.id))
    tx.arm(event.changes()["due"])
    started: StreamStarted = stream.origin
    return started


def place(tx: Transaction, event: EntryAdded, token: int) -> EntryAggregate[Any]:
    event = amend(event, token=token, entry=tx.head.position + 1)
    aggregate: EntryAggregate[Any] = event.mutate(None)
    tx.append(event)
    return aggregate


def first_under_key(sql: Sql, found: Found | None, event: EntryAdded) -> EntryAggregate[Any] | None:
    if found is None or event.key is None:
        return None
    position = keys.find(sql, found.token, event.key)
    if position is None:
        return None
    first = at(sql, position)
    require_same(first.origin, event)
    return first


def require_same(first: EntryAdded, repeat: EntryAdded) -> None:
    if first.content() != repeat.content():
        raise Conflict(
            f"The key {repeat.key!r} was used for other content, in {first.KIND} "
            f"{first.originator_id}. Use a new key."
        )


def at(sql: Sql, position: int) -> EntryAggregate[Any]:
    """The aggregate whose timeline entry has this position."""
    event = log.event_at(sql, position)
    if isinstance(event, SubmissionAdmitted):
        return submissions.at(sql, position)
    aggregate: EntryAggregate[Any] = log.replay(sql, event.originator_id)
    return aggregate


def set_visibility(
    tx: Transaction,
    change: type[VisibilityChanged],
    conversation: str,
    ids: Sequence[str],
    fence: submissions.Fence | None = None,
) -> None:
    """Entries that are already as wanted are left out of the event."""
    if fence:
        submissions.owned(tx, fence)
    found = tx.writable(conversation)
    changed: dict[str, int] = {}
    for id in ids:
        row = log.first_of(tx.sql, checks.record_id(id, "entry"))
        if not found or not row or row[2] != found.token or row[1].startswith("ebb.conversation."):
            raise NotFound(f"Conversation {conversation!r} has no entry with the id {id!r}.")
        if timeline.is_visible(tx.sql, found.token, row[0]) == change.HIDES:
            changed[id] = row[0]
    pairs = list(changed.items())
    for start in range(0, len(pairs), _IDS_PER_EVENT):
        some, entries = zip(*pairs[start : start + _IDS_PER_EVENT], strict=True)
        event = change(
            originator_id=new_id(),
            timestamp=tx.now,
            conversation=conversation,
            ids=some,
            entries=entries,
        )
        tx.announce(event, found)
