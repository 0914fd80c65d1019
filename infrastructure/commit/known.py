"""Aggregates in memory, kept up with each event that is saved.

All of it is a function of the log. So what one commit leaves serves the next, if the log still ends
where that commit left it.
"""

from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.entry import AnyEntry, EntryAdded, EntryEvent
from ebbstore.domain.event import Event
from ebbstore.domain.queues import QueueSet
from ebbstore.domain.submission_events import (
    SubmissionEvent,
    SubmissionJoined,
    SubmissionSuspended,
)
from ebbstore.infrastructure.database.keyring import Cipher
from ebbstore.projections.view import Row, micros

MOST = 8192  # aggregates and ciphers that are kept between commits


class Known:
    def __init__(self) -> None:
        self.end: object = None  # where the log ended
        # The row of that end, under the epoch and the number of the write that may take it unread.
        self.next_end: dict[tuple[int, int], Row] = {}
        self.ciphers: dict[int, Cipher] = {}  # by token. The log's head keeps them true
        self.clear()

    def clear(self) -> None:
        self.conversations: dict[str, Conversation] = {}
        self.described: set[str] = set()  # those that have their details and holds
        self.keys: dict[int, bytes | None] = {}  # wrapped, by token
        self.entries: dict[int, AnyEntry] = {}
        self.positions: dict[str, int] = {}
        self.joined: dict[int, int] = {}  # how many follow-ups a submission has, if any
        self.waiters: dict[str, set[int]] = {}  # by id: all that wait for it, and some that did
        self.shares: dict[int, int] = {}  # by token, its owner as a number
        self.unset: set[str] = set()  # queues that have never had a limit
        self.alarm: int | None = None  # no delay or wait ends before this time

    def __len__(self) -> int:
        return len(self.entries) + len(self.conversations)

    def add(self, entry: AnyEntry) -> None:
        self.entries[entry.origin.entry], self.positions[entry.id] = entry, entry.origin.entry

    def notice(self, event: Event) -> None:
        if type(event) is ConversationErased:  # it names neither its conversation nor its entries
            self.clear()
            return
        if type(event) is QueueSet:
            self.unset.discard(event.queue)
        if conversation := self.conversations.get(event.conversation):
            conversation.apply(event)
        if isinstance(event, EntryAdded):
            if event.KIND == "submission":
                self.waiters[event.originator_id] = set()
            if event.KIND in ("submission", "stream"):  # the others hardly ever change
                self.add(event.mutate(None))
        elif isinstance(event, EntryEvent) and (entry := self.entries.get(event.entry)):
            entry.follow(event)
        if isinstance(event, SubmissionEvent):
            self._notice_queued(event)

    def _notice_queued(self, event: SubmissionEvent) -> None:
        if type(event) is SubmissionJoined:
            self.joined[event.host_entry] = self.joined.get(event.host_entry, 0) + 1
        elif type(event) is SubmissionSuspended:
            for wait in event.waits:
                self.waiters.get(wait.name, set()).add(event.entry)
        if self.alarm is not None and (due := event.changes().get("not_before")):
            self.alarm = min(self.alarm, micros(due) or 0)
