"""The one write path: events, their sidecars and the views, in one transaction."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ebbstore import projections
from ebbstore.domain.conversation import ConversationUnpinned
from ebbstore.domain.errors import Erased
from ebbstore.domain.event import EntryAggregate, Event
from ebbstore.domain.records import amend
from ebbstore.domain.submission_events import SubmissionSettled
from ebbstore.infrastructure import codec
from ebbstore.infrastructure.log import Head
from ebbstore.infrastructure.lookahead import Lookahead, Needs
from ebbstore.projections import conversations
from ebbstore.projections.view import Sql

_FREEING = (SubmissionSettled, ConversationUnpinned)


class Transaction:
    """Shared by all the commands of one commit."""

    def __init__(self, sql: Sql, now: datetime, needs: Sequence[Needs] = ()) -> None:
        self.sql = sql
        self.ahead = Lookahead(sql, now, needs)
        self.now = now
        self.earliest: datetime | None = None  # the first deadline written, for the scheduler
        self.freed = False  # whether a hold ended, which may have made an old deadline due
        self._head: Head | None = None

    @property
    def head(self) -> Head:
        if self._head is None:
            self._head = Head(self.sql)
        return self._head

    def save(self, aggregate: EntryAggregate[Any]) -> None:
        for event in aggregate.collect_events():
            assert isinstance(event, Event)
            self.append(event)

    def append(self, event: Event) -> int:
        position = self.head.append(
            event.originator_id,
            event.originator_version,
            event.TOPIC,
            event.token,
            codec.encode(event),
        )
        projections.apply(self.sql, position, event)
        self.ahead.note(event)
        if isinstance(event, _FREEING):
            self.freed = True
        elif ref := getattr(event, "ref", None):
            self.arm(ref.expires_at)
        return position

    def arm(self, deadline: datetime | None) -> None:
        if deadline and (self.earliest is None or deadline < self.earliest):
            self.earliest = deadline

    def writable(self, conversation: str) -> conversations.Found | None:
        return _unerased(conversation, self.ahead.conversation(conversation))

    def token_for(self, found: conversations.Found | None) -> int:
        """A new conversation's token is the position of its first event, which is the next."""
        return found.token if found else self.head.position + 1

    def announce(self, event: Event, found: conversations.Found | None) -> int:
        """Append an event about a conversation as a whole."""
        return self.append(amend(event, token=self.token_for(found)))


def writable(sql: Sql, conversation: str) -> conversations.Found | None:
    return _unerased(conversation, conversations.find(sql, conversation))


def _unerased(conversation: str, found: conversations.Found | None) -> conversations.Found | None:
    if found and found.erased:
        raise Erased(f"Conversation {conversation!r} was erased. Use another id.")
    return found
