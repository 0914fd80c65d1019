"""Loads conversations with what only the log has of them: names, details and holds."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from ebbstore.domain import records
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import ConversationPinned, ConversationUpdated
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections import conversation_pages, conversations, pins
from ebbstore.projections.view import Answer, Query, Row, slices


class Described(NamedTuple):
    conversation: Conversation
    started_at: datetime
    spawned: bool
    restores: int

    def record(self) -> records.Conversation:
        it = self.conversation
        return records.Conversation(
            id=it.id,
            token=it.token,
            started_at=self.started_at,
            active_at=it.active_at or self.started_at,
            entries=it.entries,
            unsettled=it.unsettled,
            pinned=it.pinned,
            owner=it.owner,
            title=it.details.title if it.details else None,
            meta=it.details.meta if it.details else None,
            holds=tuple(sorted(it.holds)),
            erase_at=it.erase_at,
            spawned=self.spawned,
            restores=self.restores,
            paused=it.paused,
            retained=it.retained,
            revision=it.revision,
        )


def ask(sql: Connection, query: Query, *, lazy: bool = True) -> Answer[list[Described]]:
    answer = log.ask_joined(sql, query, _described, lazy=lazy)

    def with_holds() -> list[Described]:
        found = answer()
        for some in slices([each.conversation for each in found if each.conversation.pinned]):
            _add_holds(sql, some)
        return found

    return with_holds


def load(sql: Connection, query: Query) -> list[Described]:
    return ask(sql, query)()


def at(sql: Connection, tokens: list[int]) -> list[Conversation]:
    """Less the erased."""
    pages = slices(tokens)
    return [each.conversation for page in pages for each in load(sql, conversation_pages.at(page))]


def _described(row: Row) -> Described:
    *columns, spawned, restores = row[:-8]
    first = mapper.decode(*row[-8:-4])
    conversation = conversations.restore(first.conversation, tuple(columns))
    if row[-2] is not None:
        if not isinstance(details := mapper.decode(*row[-4:]), ConversationUpdated):
            raise damaged(conversation)
        conversation.details = details
    return Described(conversation, first.timestamp, bool(spawned), restores)


def _add_holds(sql: Connection, pinned: list[Conversation]) -> None:
    names = defaultdict(set)
    query = pins.holds([each.token for each in pinned])
    for event in log.joined(sql, query, lambda row: mapper.decode(*row[1:])):
        if isinstance(event, ConversationPinned):
            names[event.token].add(event.name)
    for conversation in pinned:
        conversation.holds = names[conversation.token]
        if not conversation.holds:
            raise damaged(conversation)


def damaged(conversation: Conversation) -> StoreCorrupt:
    return damaged_view(repr(conversation.id))
