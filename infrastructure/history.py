"""The past, read from the log alone."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from ebbstore.domain import records
from ebbstore.domain.conversation import (
    ConversationPinned,
    ConversationUnpinned,
    VisibilityChanged,
)
from ebbstore.domain.event import EntryAdded, EntryAggregate, EntryEvent, ExpiryEvent
from ebbstore.domain.records import ConversationState, LogEntry, assemble
from ebbstore.domain.refs import ref_id
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure import codec, log
from ebbstore.projections import conversations
from ebbstore.projections.view import Row, Sql

if TYPE_CHECKING:
    from ebbstore.infrastructure.engine import Engine


def log_entry(row: Row) -> LogEntry:
    id, version, topic, content, position = row
    try:
        data = {"id": id, "version": version, **codec.defaults(topic), **codec.split(content)}
        fields = {
            "position": position,
            "conversation": data.pop("conversation") or None,
            "topic": topic,
            "at": datetime.fromisoformat(data.pop("timestamp")),
            "data": data,
        }
    except codec.UNREADABLE as error:
        raise codec.unreadable(f"Position {position}") from error
    return assemble(LogEntry, fields)


class Replay:
    """Pages through the log as it stood when the first page was read."""

    def __init__(self, conversation: str | None, after: int, until: int) -> None:
        self._conversation = conversation
        self._token: int | None = None
        self.after = after  # moved by the caller, as a page may be read and then not used
        self._until = until
        self._begun = False

    def page(self, sql: Sql) -> list[Row]:
        if not self._begun:
            self._until = min(self._until, log.last_position(sql))
            if self._conversation is not None:
                found = conversations.find(sql, self._conversation)
                self._token = found.token if found else -1
            self._begun = True
        return log.page(sql, self.after, self._until, token=self._token)


def state_at(
    engine: "Engine", conversation: str, position: int, after: int, limit: int
) -> ConversationState:
    """Keeps only the first `limit` entries after `after`, so memory follows the page."""
    aggregates: dict[str, EntryAggregate[Any]] = {}
    retracted: set[str] = set()
    expired: set[str] = set()
    pinned, last, more = False, after, False
    replay = Replay(conversation, 0, position)
    while rows := engine.read(replay.page):
        replay.after = rows[-1][4]
        for event in (codec.decode(*row[:4]) for row in rows):
            if isinstance(event, EntryAdded) and event.entry > after:
                if not (more := len(aggregates) >= limit):
                    aggregates[event.originator_id], last = event.mutate(None), event.entry
            elif isinstance(event, EntryEvent) and (owner := aggregates.get(event.originator_id)):
                event.mutate(owner)
                if isinstance(event, ExpiryEvent):
                    attached = owner.origin.attachments if isinstance(owner, Submission) else ()
                    expired.update([ref.id for ref in attached] or [ref_id(owner.id)])
            elif isinstance(event, VisibilityChanged):
                change = retracted.update if event.HIDES else retracted.difference_update
                change(aggregates.keys() & event.ids)
            elif isinstance(event, ConversationPinned | ConversationUnpinned):
                pinned = isinstance(event, ConversationPinned)
    known = engine.read(lambda sql: conversations.find(sql, conversation))
    if known and known.erased and aggregates:  # between two pages, so this is only a part
        return state_at(engine, conversation, position, after, limit)
    found = [aggregate.record() for aggregate in aggregates.values()]

    def only(kind: type[records.T]) -> tuple[records.T, ...]:
        return tuple(record for record in found if isinstance(record, kind))

    return ConversationState(
        submissions=only(records.Submission),
        messages=only(records.Message),
        outputs=only(records.Output),
        streams=only(records.Stream),
        retracted=frozenset(retracted),
        expired=frozenset(expired),
        pinned=pinned,
        more_after=last if more else None,
    )
