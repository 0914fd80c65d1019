"""The records of conversations. A name is users' text, so it comes from the first event."""

from datetime import datetime

from ebbstore.domain.records import Conversation
from ebbstore.infrastructure import codec
from ebbstore.projections import conversations
from ebbstore.projections.view import Row, Sql, moment


def page(
    sql: Sql, idle_since: datetime | None, after: Conversation | None, limit: int
) -> list[Conversation]:
    return [_record(row) for row in conversations.page(sql, idle_since, after, limit)]


def get(sql: Sql, conversation: str) -> Conversation | None:
    row = conversations.named(sql, conversation)
    return None if row is None else _record(row)


def _record(row: Row) -> Conversation:
    token, active_at, entries, unsettled, pinned, *first = row
    event = codec.decode(*first)
    return Conversation(
        id=event.conversation,
        token=token,
        started_at=event.timestamp,
        active_at=moment(active_at),
        entries=entries,
        unsettled=unsettled,
        pinned=bool(pinned),
    )
