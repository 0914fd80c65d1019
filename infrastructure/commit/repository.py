"""The one way to load an aggregate.

Submissions and conversations have many events, so their view rows serve as snapshots.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, cast

from ebbstore.domain import checks
from ebbstore.domain import submission_events as events
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import (
    ConversationCondemned,
    ConversationErased,
    ConversationUpdated,
    VisibilityChanged,
)
from ebbstore.domain.entry import AnyEntry, EntryAdded, ExpiryEvent, Mark, Marking, ValueEvent
from ebbstore.domain.errors import NotFound, StoreCorrupt
from ebbstore.domain.event import Event, topics_of
from ebbstore.domain.queues import QueueSet
from ebbstore.domain.records import SubmissionState as State
from ebbstore.domain.records import amend
from ebbstore.domain.rota import Share
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.chunks.segments import Progress
from ebbstore.infrastructure.commit.fetching import Fetcher, marking, replayed, take_all, unviewed
from ebbstore.infrastructure.commit.known import MOST, Known
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.database import keyring
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections import aggregates, conversations, queue
from ebbstore.projections.aggregates import First
from ebbstore.projections.view import PER_QUERY, Query, Row, micros, slices

_NOW = partial(datetime.now, UTC)
_EXPIRIES = topics_of(ExpiryEvent)
_REORDERING = topics_of(
    events.SubmissionDue, events.SubmissionReadied, ConversationCondemned, ConversationErased
)
_FREEING = topics_of(
    events.SubmissionSettled,
    events.SubmissionRequeued,
    events.SubmissionReleased,
    events.SubmissionSuspended,
    events.SubmissionWoken,
)


class Replayed(NamedTuple):
    entry: AnyEntry
    expired: bool  # whether the log has recorded that its values with a deadline are gone


class Repository(Fetcher):
    """Loads inside one transaction. Each caller gets an aggregate of its own to change."""

    def __init__(
        self,
        sql: Connection,
        known: Known | None = None,
        now: Callable[[], datetime] = _NOW,
    ) -> None:
        """`known` is given for a write, and `now` for a look at the queues' rates."""
        super().__init__(sql, Known() if known is None else known, now, ahead=known is not None)
        self.tokens: set[int] = set()  # of others that were loaded, whose keys a write may need
        self._freed: list[int] = []  # submissions that may have made one runnable
        self._opened: set[int] = set()  # the tokens of the conversations that began here

    def fetch(self, needs: Needs) -> None:
        while asked := self.ask(needs):
            take_all(asked)

    def notice(self, event: Event) -> None:
        """Keeps what was loaded true, so that no command need read what another has saved."""
        self._known.notice(event)
        if isinstance(event, EntryAdded):
            if event.entry == event.token:
                self._opened.add(event.token)
            if event.key is not None:
                self._keys[event.token, event.key] = event.entry
            if len(self._shown) > MOST:
                self._shown.clear()
            self._shown[event.originator_id] = First(event.entry, event.token, event.KIND), True
            if event.KIND == "submission" and event.token in self._lines:
                self._lines[event.token] = self._lines[event.token][0], False
        elif isinstance(event, VisibilityChanged):
            for id in event.ids:
                if found := self._shown.get(id):
                    self._shown[id] = found[0], not event.HIDES
        elif event.TOPIC in _FREEING:
            self._freed.append(entry := cast(events.SubmissionEvent, event).entry)
            if any(room.vacate(entry) for room in self.turns.rooms.values() if room):
                self.turns.rotas.clear()  # they left its owner out
        elif type(event) is QueueSet:
            self.turns.forget()
        elif type(event) is ConversationUpdated:
            self._known.shares[event.token] = conversations.share_of(self.sql, event.owner)
            if event.token not in self._opened:
                self.turns.forget()
        elif event.TOPIC in _REORDERING:
            self.turns.forget()
            self._lines.pop(event.token, None)
            if type(event) is ConversationErased:
                self._shown, self._marks, self._keys = {}, {}, {}
        if self._marks and isinstance(event, Marking):
            for mark in self._marks.keys() & event.marks():
                if not (self._marks[mark] and type(event) is events.SubmissionSuspended):
                    self._marks[mark] = event

    def key(self, token: int) -> bytes | None:
        """A conversation's wrapped key."""
        known = self._known.keys
        if token not in known:
            wanted = [token, *[self.tokens.pop() for _ in range(min(len(self.tokens), PER_QUERY))]]
            known |= dict.fromkeys(wanted) | keyring.wrapped_keys(self.sql, wanted)
        return known[token]

    def conversation(self, name: str, *, details: bool = False) -> Conversation:
        """Before its first event, its token is 0. With `details` it has its owner and holds."""
        known = self._known
        if name not in known.conversations:
            self._ask_conversations([name])()
        if details and name not in known.described:
            self._ask_details([name])()
        return amend(known.conversations[name], pending_events=[])

    def conversations(self, names: Sequence[str]) -> list[Conversation]:
        self.fetch(Needs(conversations=names))
        return list(map(self.conversation, names))

    def confirmed(self, name: str) -> Conversation:
        """Held against its first event, for those who go on to read the log by its token."""
        found = self.conversation(name)
        if found.token:
            until = checks.LARGEST if found.erased else found.token
            first = [row.decode() for row in log.page(self.sql, 0, until, 1, token=found.token)]
            if [(isinstance(e, ConversationErased), e.conversation) for e in first] != [
                (True, "") if found.erased else (False, name)
            ]:
                raise mapper.unreadable(f"The first event of {name!r}")
        return found

    def find(self, id: str) -> Any:
        """An entry of any kind. None if it was erased."""
        if id not in self._known.positions:
            self._ask_replays([id])()
        return self._held(id)

    def _held(self, id: str) -> Any:
        position = self._known.positions.get(id)
        return position and self._known.entries[position].branch()

    def find_many(self, ids: Sequence[str], kind: str) -> list[Any]:
        """Those that exist and are of this kind."""
        found = []
        for some in slices(ids):
            if not (indexed := aggregates.shown(self.sql, some)):
                continue
            positions = [first.position for first, _ in indexed.values()]
            entries: Sequence[AnyEntry] = (
                self.submissions(queue.at(positions))
                if kind == "submission"
                else [entry for entry, _ in self.replay(positions)]
            )
            loaded = {entry.id: entry for entry in entries if kind == entry.origin.KIND}
            for id in filter(indexed.__contains__, some):
                with suppress(NotFound):  # the load of one tells another kind from damage
                    found.append(loaded.get(id) or self.entry(id, kind))
        return found

    def entry(self, id: object, kind: str) -> Any:
        """By a caller's id. Raises NotFound unless it is of this kind."""
        id = checks.record_id(id, kind)
        if kind != "submission":
            entry = self.find(id)
        elif not (entry := self._held(id)):
            for found in self._ask_named([id])():
                if found.id != id:
                    raise unviewed(found.origin.entry)
            if not (entry := self._held(id)):
                for row in log.firsts(self.sql, [id]):
                    if row.decode().TOPIC == events.SubmissionAdmitted.TOPIC:
                        raise unviewed(row.position)
        if entry is None or kind != entry.origin.KIND:
            raise checks.no_such(kind, id)
        return entry

    def at(self, position: int) -> AnyEntry:
        if known := self._known.entries.get(position):
            return known.branch()
        first = log.at(self.sql, position)
        if first and first.topic == events.SubmissionAdmitted.TOPIC:
            return self._viewed(position)
        if not (first and (entry := self.find(first.id))):
            raise mapper.unreadable(f"Position {position}")
        return cast(AnyEntry, entry)

    def replay(self, positions: list[int], until: int = checks.LARGEST) -> list[Replayed]:
        """Many entries at once, from the log alone, as they stood at `until`."""
        rows = log.histories(self.sql, positions, until)
        expired, entries = {row.id for row in rows if row.topic in _EXPIRIES}, replayed(rows)
        self.tokens.update([entry.origin.token for entry in entries.values()])
        return [Replayed(entry, id in expired) for id, entry in entries.items()]

    def value_events(self, ids: list[str]) -> list[ValueEvent]:
        """The events that carry these entries' values. Only a stream's is not its first."""
        events: list[object] = [row.decode() for row in log.firsts(self.sql, ids)]
        if streams := [event.entry for event in events if isinstance(event, StreamStarted)]:
            events += [getattr(entry, "kept", None) for entry, _ in self.replay(streams)]
        return [event for event in events if isinstance(event, ValueEvent)]

    def repeated(self, draft: AnyEntry) -> AnyEntry | None:
        """The entry that adding this draft would return in its place."""
        conversation = self.conversation(draft.origin.conversation)
        conversation.require_writable()
        return self.first_under_key(conversation, draft)

    def first_under_key(self, conversation: Conversation, draft: AnyEntry) -> AnyEntry | None:
        """The entry that a draft repeats. Raises Conflict if their contents differ."""
        key, token = draft.origin.key, conversation.token
        if key is None or not conversation.active_at:
            return None
        if (token, key) not in self._keys and token not in self._opened:
            self._ask_keys([(token, key)])()
        if (position := self._keys.get((token, key))) is None:
            return None
        first = self.at(position) if position else None
        if not first or (first.origin.token, first.origin.key) != (token, key):
            raise damaged_view("idempotency keys")
        first.require_repeat(draft)
        return first

    def shown(self, ids: Sequence[str]) -> dict[str, tuple[First, bool]]:
        """Where these entries are, and whether their timelines show them."""
        for some in slices([id for id in ids if id not in self._shown]):
            self._ask_shown(some)()
        return {id: found for id in ids if (found := self._shown[id])}

    def submission(self, position: int) -> Submission | None:
        """None if it was erased."""
        if position not in self._known.entries:
            self._ask_submissions([position])()
        found = self._known.entries.get(position)
        return found.branch() if isinstance(found, Submission) else None

    def submissions(self, query: Query) -> list[Submission]:
        if len(self._known) > 4 * MOST:  # as in a long fork
            self._known.clear()
            self._lines.clear()
        return [each.branch() for each in self._ask_snapshots(query)()]

    def status(self, position: int) -> queue.Status | None:
        if position not in self._statuses:
            self._ask_statuses([position])()
        return self._statuses[position]

    def progress(self, positions: Sequence[int]) -> list[Progress]:
        """Of streams, for a read."""
        for some in slices([at for at in positions if at not in self._progress]):
            self._ask_progress(some)()
        return [self._progress[at] for at in positions]

    def behind(self, first: Submission, count: int) -> list[Submission]:
        """The next in line after one that is at its head, or was until it settled."""
        token = first.origin.token
        if self.conversation(first.origin.conversation).unsettled <= (not first.settled):
            return []
        line, is_whole = self._lines.get(token, ((), False))
        found = [s for s in map(self._viewed, line) if s.place > first.place and not s.settled]
        if is_whole or len(found) >= count:
            return found[:count]
        return self.submissions(queue.line(token, first.place, count))

    def first_in_line(self, member: Submission) -> Submission:
        """Of its conversation, or else itself."""
        if member.claimed and not member.settled:
            return member
        if self.conversation(member.origin.conversation).unsettled <= (not member.settled):
            return member
        return next(iter(self.submissions(queue.line(member.origin.token, 0, 1))), member)

    def joined(self, host: Submission) -> list[Submission]:
        self.submission(host.origin.entry)
        count = self._known.joined.get(host.origin.entry)
        return self.behind(host, count) if count else []

    def waiters(self, awaited: Submission) -> list[Submission]:
        """Those that wait for it."""
        if awaited.id not in self._known.waiters:
            self.submission(awaited.origin.entry)
            self._ask_waiters([awaited.origin.entry])()
        found = map(self.submission, sorted(self._known.waiters[awaited.id]))
        return [each for each in found if each and awaited.id in each.awaited]

    def marked(self, token: int, mark: Mark) -> Event | None:
        """The event that a run has under a name."""
        if mark not in self._marks:
            self._ask_marks([(token, mark)])()
        return self._marks[mark]

    def records(self, run: int, after: Row) -> tuple[list[Marking], Row | None]:
        """A page of a run's marks, and where the next begins."""
        if (run, after) not in self._records:
            self._ask_records(run, after)()
        rows = self._records[run, after]
        return [marking(*row[2:]) for row in rows], rows[-1][:2] if len(rows) == PER_QUERY else None

    def marks(self, query: Query) -> list[Marking]:
        return log.joined(self.sql, query, lambda row: marking(*row[-4:]))

    def has_due(self, now: datetime) -> bool:
        """Whether any delay or wait may be over."""
        if self._known.alarm is None:
            self._ask_alarm()()
        return (self._known.alarm or 0) <= (micros(now) or 0)

    def due(self, now: datetime, limit: int) -> tuple[list[Submission], list[StoreCorrupt]]:
        """Those whose delay or wait is over, and the faults of bad rows, which block no other."""
        found, faults, self._known.alarm = [], [], None
        for row in self._ask_rows(queue.due(now, limit))():
            try:
                submission = self._take_submission(row).branch()
                if submission.not_before is None or submission.not_before > now:
                    raise unviewed(submission.origin.entry)
                found.append(submission)
            except StoreCorrupt as error:
                faults.append(error)
        return found, faults

    def runnable(self, queues: tuple[str, ...], *, quiet: bool = False) -> list[Submission]:
        """The submission whose turn it is, then those that joined it. A bad row blocks no other.

        A group's commands are concurrent, so it need not see what another of them has admitted.
        """
        self._list_freed()
        while position := self.turns.pick(queues, lambda at: self.fetch(Needs(submissions=at))):
            try:
                host = self._viewed(position)
                if host.origin.queue not in queues:
                    raise unviewed(position)
                if host.state is State.QUEUED and not host.not_before:  # or another came first
                    return [host, *self.joined(host)]
            except StoreCorrupt as error:
                if not quiet:
                    logger.error("Skipping a runnable submission. %s", error)
            self.turns.skipped.add(position)
        return []

    def share(self, member: Submission) -> Share:
        self.conversation(member.origin.conversation)
        return Share(member.origin.queue, self._known.shares.get(member.origin.token, 0))

    def _list_freed(self) -> None:
        """Add what this transaction has made runnable to the rotas that it began with."""
        (freed, self._freed), rotas = (self._freed, []), self.turns.rotas
        self.turns.skipped.difference_update(freed)
        for changed in filter(None, map(self.submission, freed if rotas else ())):
            conversation = self.conversation(changed.origin.conversation)
            is_unclaimed = changed.settled and changed.claimed is None and not changed.joined_to
            if is_unclaimed or (conversation.ranked and conversation.unsettled):
                rotas.clear()  # it may not have been first in line, or its line has a priority
            elif not conversation.condemned:
                for first in self.behind(changed, 1) if changed.settled else [changed]:
                    for queues, rota in rotas.items():
                        if first.origin.queue in queues and first.state is State.QUEUED:
                            rota.add(self.share(first), first.origin.entry)

    def _viewed(self, position: int) -> Submission:
        if (submission := self.submission(position)) is None:
            raise unviewed(position)
        return submission
