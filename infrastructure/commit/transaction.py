"""What a command works with: the open transaction, its repository, and the way to save."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from eventsourcing.persistence import IntegrityError

from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import (
    ConversationCondemned,
    ConversationResumed,
    ConversationRetained,
    ConversationUnpinned,
)
from ebbstore.domain.entry import AnyEntry, EntryEvent, ValueEvent
from ebbstore.domain.event import Event, topics_of
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.stream_events import StreamEvent
from ebbstore.domain.submission_events import (
    SubmissionAdmitted,
    SubmissionRequeued,
    SubmissionSettled,
    SubmissionSuspended,
)
from ebbstore.infrastructure.commit.repository import Needs, Repository
from ebbstore.infrastructure.database.interface import Connection, Write
from ebbstore.infrastructure.eventlog.head import Head
from ebbstore.infrastructure.eventlog.recorder import EbbApplication
from ebbstore.infrastructure.telemetry import meters

_FREEING = topics_of(
    SubmissionSettled, ConversationUnpinned, ConversationResumed, ConversationCondemned
)
_DELAYING = topics_of(SubmissionAdmitted, SubmissionRequeued, SubmissionSuspended)
_DATED = topics_of(OutputRecorded, StreamEvent)  # those that may have a deadline


class Transaction(Write):
    """Shared by all the commands of one commit."""

    def __init__(
        self, application: EbbApplication, sql: Connection, now: datetime, needs: Sequence[Needs]
    ) -> None:
        super().__init__(sql, now)
        self.repository = Repository(sql)
        self.released: set[int | None] = (
            set()
        )  # the tokens whose due ones were released; None for all
        self.began = time.perf_counter()
        self.saved: list[tuple[object, Any]] | None = [] if meters.is_on() else None
        self._application = application
        self._head: Head | None = None
        if len(needs) > 1 or (needs and needs[0].claims > 1):
            self.repository.prefetch(needs, now)

    @property
    def head(self) -> Head:
        self._head = self._head or Head(self.sql, self.repository.tokens)
        return self._head

    @property
    def next_position(self) -> int:
        return self.head.position + 1

    def conversation(self, name: str) -> Conversation:
        """To write to. A new one's token is the position that its first event will have."""
        conversation = self.repository.conversation(name)
        conversation.token = conversation.token or self.next_position
        return conversation

    def save(self, *aggregates: AnyEntry | Conversation) -> None:
        if self.saved is not None:
            self.saved += [(each, event) for each in aggregates for event in each.pending_events]
        self._application.save(*aggregates, transaction=self)

    def finish(self) -> None:
        """Call it before the commit."""
        if self.sql.unwritten:
            self.sql.unwritten()

    def require_current(self, event: Event) -> None:
        conversation = self.conversation(event.conversation)
        conversation.require_writable()
        if not event.conversation or conversation.token != event.token:
            raise IntegrityError(f"{event.originator_id} does not have its conversation's token.")

    def recorded(self, event: Event) -> None:
        self.repository.notice(event)
        self.touched.update((event.token, getattr(event, "entry", 0)))
        if event.TOPIC in _FREEING:
            self.freed = True
        elif event.TOPIC in _DELAYING and isinstance(event, EntryEvent):
            self.arm(event.changes()["not_before"])
        elif type(event) is ConversationRetained:
            self.arm(event.due)
        elif event.TOPIC in _DATED:
            self.arm(event.ref.expires_at if isinstance(event, ValueEvent) else None)
            self.arm(event.changes().get("due") if isinstance(event, StreamEvent) else None)
