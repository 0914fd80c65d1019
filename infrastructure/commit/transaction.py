"""What a command works with: the open transaction, its repository, and the way to save."""

import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from eventsourcing.persistence import IntegrityError

from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import (
    ConversationCondemned,
    ConversationErased,
    ConversationResumed,
    ConversationRetained,
    ConversationUnpinned,
    ConversationUpdated,
)
from ebbstore.domain.entry import AnyEntry, EntryEvent, ValueEvent
from ebbstore.domain.event import Event, topics_of
from ebbstore.domain.output import OutputRecorded
from ebbstore.domain.queues import QueueSet
from ebbstore.domain.schedules import ScheduleFired, ScheduleSet
from ebbstore.domain.stream_events import StreamEnded, StreamEvent
from ebbstore.domain.submission_events import (
    SubmissionAdmitted,
    SubmissionDue,
    SubmissionReadied,
    SubmissionReleased,
    SubmissionRequeued,
    SubmissionSettled,
    SubmissionSuspended,
    SubmissionWoken,
)
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit import rotation
from ebbstore.infrastructure.commit.fetching import take_all
from ebbstore.infrastructure.commit.known import MOST, Known
from ebbstore.infrastructure.commit.needs import NOTHING, Needs, together
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection, Database, Write
from ebbstore.infrastructure.database.watcher import WORK
from ebbstore.infrastructure.eventlog.head import Head, ask_end
from ebbstore.infrastructure.eventlog.recorder import EbbApplication
from ebbstore.infrastructure.telemetry import meters
from ebbstore.projections import queue
from ebbstore.projections.view import Answer, Row, slices

_FREEING = topics_of(
    SubmissionSettled, ConversationUnpinned, ConversationResumed, ConversationCondemned
)
_DELAYING = topics_of(SubmissionAdmitted, SubmissionRequeued, SubmissionSuspended)
_DATED = topics_of(OutputRecorded, StreamEvent)  # those that may have a deadline
_LIFTING = topics_of(
    SubmissionSettled, SubmissionSuspended, ConversationErased, ConversationUpdated, QueueSet
)
_QUEUEING = topics_of(
    SubmissionAdmitted,
    SubmissionRequeued,
    SubmissionReleased,
    SubmissionWoken,
    SubmissionDue,
    SubmissionReadied,
)


class Transaction(Write):
    """Shared by all the commands of one commit."""

    def __init__(
        self,
        application: EbbApplication,
        database: Database,
        sql: Connection,
        now: Callable[[], datetime],
        needs: Needs,
        late: Callable[[], Needs],
    ) -> None:
        """`late` adds commands to the group, and gives their needs."""
        super().__init__(sql)
        self.began, self._application = time.perf_counter(), application
        self.released: set[int | None] = set()  # tokens whose due ones were released, None for all
        self.queued: set[str | None] = set()  # the queues that have new work, or None for any
        self.saved: list[tuple[object, Any]] | None = [] if meters.is_on() else None
        self._head: Head | None = None
        self._has_rotated = False  # which wraps the salt anew
        # Taken away until the commit, so that a failure leaves nothing of it.
        caches = sql.keyring.caches
        self.known: Known = Known() if caches.known is None else caches.known
        caches.known, self.repository = None, Repository(sql, self.known, now)
        self._epoch, self._number = database.epoch, database.begun
        end_row = self.known.next_end.pop((self._epoch, self._number), None)
        ending: Answer[Row] = (lambda: end_row) if end_row else ask_end(sql)
        asked = self.repository.ask(needs) + self._ask(needs)
        self._end, self.now = ending(), now()
        self.follows_others = is_stale = self.known.end != (end := self._stamp(self._end[1]))
        if is_stale:
            self.known.clear()
            self.known.end, self.known.ciphers = end, {}
        take_all(asked)
        if is_stale and (more := late()) is not NOTHING:  # a second round trip is due anyway
            needs = together([needs, more])
            take_all(self.repository.ask(needs, at_once=True) + self._ask(more))
        self.repository.fetch(needs)

    def _ask(self, needs: Needs) -> list[Answer[object]]:
        asked: list[Answer[object]] = []
        if needs.tails:
            asked += [segments.ask_tails(self, some) for some in slices(list(set(needs.tails)))]
        if needs.values:
            asked += [blobs.ask_equal(self, some) for some in slices(needs.values)]
        return asked

    def _stamp(self, link: bytes) -> object:
        """A link stands for the whole log up to it. The wrapped salt changes with the key."""
        return link, self._end[-1], self._epoch

    @property
    def head(self) -> Head:
        if not self._head:
            self._head = Head(self.sql, self._end, self.repository.key, self.known.ciphers)
        return self._head

    @property
    def next_position(self) -> int:
        return self.head.position + 1

    def conversation(self, name: str, *, details: bool = False) -> Conversation:
        """To write to. A new one's token is the position that its first event will have."""
        conversation = self.repository.conversation(name, details=details)
        conversation.token = conversation.token or self.next_position
        return conversation

    def save(self, *aggregates: AnyEntry | Conversation) -> None:
        if self.saved is not None:
            self.saved += [(each, event) for each in aggregates for event in each.pending_events]
        self._application.save(*aggregates, transaction=self)

    def record(self, event: Event) -> None:
        """One that has no aggregate."""
        self._application.save(event, transaction=self)

    def rotate(self, token: int, replaced: Mapping[int, bytes]) -> None:
        """Give a conversation a fresh key, and some of its events other bytes."""
        self.head.flush()
        self.known.ciphers[token] = rotation.rotate(self.sql, token, replaced)
        self.known.clear()
        self.tails.clear()
        self._has_rotated = True

    def finish(self) -> None:
        """Call it before the commit."""
        if self.sql.unwritten:
            self.sql.unwritten()
        end = self._head.end if self._head else self._end
        self.known.end = self._stamp(end[1])
        self.known.next_end = {} if self._has_rotated else {(self._epoch, self._number + 1): end}

    def keep_known(self) -> None:
        """Call it after the commit."""
        if len(self.known) + len(self.known.ciphers) <= MOST:
            self.sql.keyring.caches.known = self.known

    def require_current(self, event: Event) -> None:
        conversation = self.conversation(event.conversation)
        conversation.require_writable()
        if not event.conversation or conversation.token != event.token:
            raise IntegrityError(f"{event.originator_id} does not have its conversation's token.")

    def recorded(self, event: Event) -> None:
        self.repository.notice(event)
        self.touched.update((event.token, entry := getattr(event, "entry", 0)))
        if event.TOPIC in _LIFTING:
            self._note_room(event, self.known.entries.get(entry))
        if event.TOPIC in _QUEUEING or isinstance(event, SubmissionSettled):
            self._note_work(event, self.known.entries.get(entry))
        elif isinstance(event, StreamEnded) and (tail := self.tails.get(entry)):
            tail.state = event.STATE.value
        elif type(event) is ConversationErased:
            self.tails.clear()
        if event.TOPIC in _FREEING:
            self.freed = True
        elif event.TOPIC in _DELAYING and isinstance(event, EntryEvent):
            self.arm(event.changes()["not_before"])
        elif isinstance(event, ConversationRetained | ScheduleSet | ScheduleFired):
            self.arm(event.due)
        elif event.TOPIC in _DATED:
            self.arm(event.ref.expires_at if isinstance(event, ValueEvent) else None)
            self.arm(event.changes().get("due") if isinstance(event, StreamEvent) else None)

    def _note_room(self, event: Event, changed: AnyEntry | None) -> None:
        """A limit may have lifted."""
        if isinstance(event, ConversationUpdated):
            found = self.known.conversations.get(event.conversation)
            if found and not found.unsettled:
                return
        if not (changed and changed.origin.queue in self.known.unset):
            self.queued.add(None)
            self.touched.add(WORK)

    def _note_work(self, event: Event, changed: AnyEntry | None) -> None:
        conversation = self.known.conversations.get(event.conversation)
        if conversation and conversation.unsettled == 0:
            queue.skip_review(self.sql, event.token)
        else:
            is_own = changed and not changed.settled  # or else it is whichever is next in line
            self.queued.add(changed.origin.queue if changed and is_own else None)
            self.touched.add(WORK)
