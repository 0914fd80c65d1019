"""The one way to load an aggregate.

Submissions and conversations have many events, so their view rows serve as snapshots.
"""

from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, cast

from eventsourcing import application
from eventsourcing.domain import OriginatorVersionError
from eventsourcing.persistence import EventStore

from ebbstore.domain import checks
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import ConversationCondemned, ConversationErased
from ebbstore.domain.entry import AnyEntry, EntryAdded, ExpiryEvent, Mark, Marking, ValueEvent
from ebbstore.domain.errors import NotFound, StoreCorrupt
from ebbstore.domain.event import Event
from ebbstore.domain.records import SubmissionState, amend
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.domain.submission import Submission
from ebbstore.domain.submission_events import (
    SubmissionAdmitted,
    SubmissionEvent,
    SubmissionSuspended,
)
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.infrastructure.eventlog.recorder import Recorder
from ebbstore.projections import aggregates, conversations, keys, listings, queue, steps
from ebbstore.projections.queue import Snapshot
from ebbstore.projections.view import Query, moment, slices

_QUEUEING = SubmissionEvent, ConversationCondemned, ConversationErased
_STATES = {state.value: state for state in SubmissionState}


class Needs(NamedTuple):
    """What a command will load. On a server each read is a round trip with the log locked."""

    conversation: str | None = None
    submission: int | None = None
    queues: tuple[str, ...] = ()  # to claim from
    claims: int = 1


NOTHING = Needs()


class Replayed(NamedTuple):
    entry: AnyEntry
    expired: bool  # whether the log has recorded that its values with a deadline are gone


class Repository(application.Repository[str]):
    """Loads inside one transaction."""

    def __init__(self, sql: Connection) -> None:
        super().__init__(EventStore(mapper.MAPPER, Recorder(lambda work: work(sql))))
        self.tokens: set[int] = set()  # of all that was loaded
        self._sql = sql
        self._joined: dict[int, int] = {}  # how many follow-ups each loaded submission has
        self._conversations: dict[str, Conversation] = {}  # kept up with the events saved here
        self._submissions: dict[int, tuple[Snapshot, int]] = {}  # with `_changed` as it was
        self._runnable: dict[tuple[str, ...], deque[Snapshot]] = {}
        self._awaited: set[str] = set()
        self._unused_keys: set[tuple[str, str]] = set()  # with their conversations
        self.has_due = False  # whether a search for runnable ones met one whose time has come
        self._changed: dict[int, int] = {}  # by token, how often its submissions' rows have

    def prefetch(self, needs: Sequence[Needs], now: datetime) -> None:
        """One query for each kind of need. What changes afterwards is read again."""
        if names := list({need.conversation for need in needs if need.conversation}):
            self._load_conversations(names)
        if entries := [need.submission for need in needs if need.submission]:
            self._submissions = {s.position: (s, 0) for s in self._snapshots(queue.at(entries))}
        wanted = Counter[tuple[str, ...]]()
        for need in needs:
            wanted[need.queues] += need.claims
        for queues, claims in wanted.items():
            if queues:
                self._runnable[queues] = deque(self._claimable(queues, now, 0, claims))

    def prefetch_entries(self, drafts: Sequence[AnyEntry]) -> None:
        """What adding them will ask of their conversations and keys."""
        keyed: dict[str, list[str]] = {draft.origin.conversation: [] for draft in drafts}
        for draft in drafts:
            if draft.origin.key is not None:
                keyed[draft.origin.conversation].append(draft.origin.key)
        if names := [name for name in keyed if name not in self._conversations]:
            self._load_conversations(names)
        for name, given in keyed.items():
            token = self._conversations[name].token
            unused = keys.unused(self._sql, token, given) if token and given else given
            self._unused_keys.update((name, key) for key in unused)

    def notice(self, event: Event) -> None:
        """Keeps what was loaded true, so that a batch need not read it again for each write."""
        if isinstance(event, _QUEUEING):
            self._changed[event.token] = self._changed.get(event.token, 0) + 1
        if type(event) is SubmissionSuspended:
            self._awaited.update(wait.name for wait in event.waits)
        if self._unused_keys and isinstance(event, EntryAdded):
            self._unused_keys.discard((event.conversation, event.key))
        if not event.conversation:
            self._conversations.clear()  # an erasure does not name its conversation
        elif loaded := self._conversations.get(event.conversation):
            loaded.apply(event)

    def conversation(self, name: str) -> Conversation:
        """Before its first event, its token is 0."""
        if name not in self._conversations:
            self._load_conversations([name])
        return amend(self._conversations[name], pending_events=[])

    def conversations(self, names: Sequence[str]) -> list[Conversation]:
        for some in slices([name for name in set(names) if name not in self._conversations]):
            self._load_conversations(some)
        return list(map(self.conversation, names))

    def _load_conversations(self, names: list[str]) -> None:
        rows = conversations.snapshots(self._sql, names)
        self.tokens.update([row[0] for row in rows.values()])
        for name in names:
            row = rows.get(name)
            self._conversations[name] = (
                conversations.restore(name, row) if row else Conversation(name)
            )

    def confirmed(self, name: str) -> Conversation:
        """Held against its first event, for those who go on to read the log by its token."""
        found = self.conversation(name)
        if found.token:
            until = checks.LARGEST if found.erased else found.token
            first = [row.decode() for row in log.page(self._sql, 0, until, 1, token=found.token)]
            if [(isinstance(e, ConversationErased), e.conversation) for e in first] != [
                (True, "") if found.erased else (False, name)
            ]:
                raise mapper.unreadable(f"The first event of {name!r}")
        return found

    def find(self, id: str) -> Any:
        """Replays an entry. None if it was erased."""
        try:
            entry: AnyEntry = self.get(id)
        except application.AggregateNotFoundError:
            return None
        except (OriginatorVersionError, AssertionError) as error:  # how the library meets a gap
            raise mapper.unreadable(f"The history of {id}") from error
        self.tokens.add(entry.origin.token)
        return entry

    def find_many(self, ids: Sequence[str], kind: str) -> list[Any]:
        """Those that exist and are of this kind."""
        found = []
        for some in slices(ids):
            if not (indexed := aggregates.shown(self._sql, some)):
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
        if kind == "submission" and (found := self.submissions(queue.of(id))):
            if found[0].id != id:
                raise _unviewed(found[0].origin.entry)
            return found[0]
        entry = self.find(id)
        if entry is None or kind != entry.origin.KIND:
            raise checks.no_such(kind, id)
        if kind == "submission":
            raise _unviewed(entry.origin.entry)
        return entry

    def at(self, position: int) -> AnyEntry:
        first = log.at(self._sql, position)
        if first and first.topic == SubmissionAdmitted.TOPIC:
            return self._viewed(position)
        if not (first and (entry := self.find(first.id))):
            raise mapper.unreadable(f"Position {position}")
        return cast(AnyEntry, entry)

    def replay(self, positions: list[int], until: int = checks.LARGEST) -> list[Replayed]:
        """Many entries at once, from the log alone, as they stood at `until`."""
        entries: dict[str, AnyEntry] = {}
        expired = set()
        for row in log.histories(self._sql, positions, until):
            event = row.decode()
            try:
                entries[row.id] = event.mutate(entries.get(row.id))  # type: ignore[assignment]
            except (OriginatorVersionError, AssertionError) as error:
                raise mapper.unreadable(f"The history of {row.id}") from error
            if isinstance(event, ExpiryEvent):
                expired.add(row.id)
        self.tokens.update([entry.origin.token for entry in entries.values()])
        return [Replayed(entry, id in expired) for id, entry in entries.items()]

    def value_events(self, ids: list[str]) -> list[ValueEvent]:
        """The events that carry these entries' values. Only a stream's is not its first."""
        events: list[object] = [row.decode() for row in log.firsts(self._sql, ids)]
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
        if key is None or not conversation.active_at or (conversation.id, key) in self._unused_keys:
            return None
        if (position := keys.find(self._sql, token, key)) is None:
            return None
        first = self.at(position)
        if (first.origin.token, first.origin.key) != (token, key):
            raise keys.damaged()
        first.require_repeat(draft)
        return first

    def submission(
        self, position: int, admitted: SubmissionAdmitted | None = None
    ) -> Submission | None:
        """None if it was erased. Giving its first event saves decoding that."""
        found, changes = self._submissions.get(position, (None, 0))
        if found is None or changes != self._changed.get(found.token, 0):
            if not (found := next(iter(self._snapshots(queue.at([position]))), None)):
                return None
            self._submissions[position] = found, self._changed.get(found.token, 0)
        return self._restore(found, admitted)

    def submissions(self, query: Query) -> list[Submission]:
        return [self._restore(snapshot) for snapshot in self._snapshots(query)]

    def joined(self, host: Submission) -> list[Submission]:
        count = self._joined[host.origin.entry]
        return self.submissions(queue.line(host.origin.token, host.place, count)) if count else []

    def waiters(self, awaited: Submission) -> list[int]:
        """Those that wait for a submission that was loaded here."""
        return steps.waiters(self._sql, awaited.id) if awaited.id in self._awaited else []

    def marked(self, token: int, mark: Mark, claimed: int | None = None) -> Event | None:
        """The event that a run has under a name. With `claimed`, only while that claim runs."""
        for event in self.marks(steps.named(self._sql, token, mark, claimed)):
            if mark not in event.marks():
                raise _unmarked()
            return event
        return None

    def marks(self, query: Query) -> list[Marking]:
        found = []
        for event in log.joined(self._sql, query, lambda row: row[0] and mapper.decode(*row[1:])):
            if not isinstance(event, Marking):
                raise _unmarked()
            found.append(event)
        return found

    def due(self, now: datetime, limit: int) -> tuple[list[Submission], list[StoreCorrupt]]:
        """Those whose delay or wait is over, and the faults of bad rows, which block no other."""
        found, faults = [], []
        for row in self._snapshots(queue.due(now, limit)):
            try:
                submission = self._restore(row)
                if submission.not_before is None or submission.not_before > now:
                    raise _unviewed(row.position)
                found.append(submission)
            except StoreCorrupt as error:
                faults.append(error)
        return found, faults

    def runnable(
        self, queues: tuple[str, ...], now: datetime, *, quiet: bool = False
    ) -> list[Submission]:
        """The oldest runnable submission, then those that joined it. A bad row blocks no other."""
        after = 0
        while found := self._prefetched(queues) or self._claimable(queues, now, after, 1):
            try:
                host = self._restore(found[0])
                if host.origin.queue not in queues:
                    raise _unviewed(found[0].position)
                return [host, *self.joined(host)]
            except StoreCorrupt as error:
                if not quiet:
                    logger.error("Skipping a runnable submission. %s", error)
                after = found[0].position
        return []

    def forget_runnable(self) -> None:
        self._runnable.clear()

    def _claimable(
        self, queues: tuple[str, ...], now: datetime, after: int, limit: int
    ) -> list[Snapshot]:
        found = self._snapshots(listings.claimable(self._sql, queues, now, after, limit))
        self.has_due = any(row.not_before is not None for row in found)
        if self.has_due and limit == 1:
            found = self._snapshots(listings.claimable(self._sql, queues, None, after, limit))
        return [row for row in found if row.lane == "runnable" and row.position > after]

    def _prefetched(self, queues: tuple[str, ...]) -> list[Snapshot]:
        """The oldest as the group began. Its commands are concurrent, so claims may come first."""
        rows = self._runnable.get(queues)
        if rows and rows[0].token in self._changed:
            rows.clear()
        return [rows.popleft()] if rows else []

    def _viewed(self, position: int) -> Submission:
        if (submission := self.submission(position)) is None:
            raise _unviewed(position)
        return submission

    def _snapshots(self, query: Query) -> list[Snapshot]:
        found = log.joined(self._sql, query, Snapshot._make)
        self.tokens.update([snapshot.token for snapshot in found])
        return found

    def _restore(self, row: Snapshot, admitted: Event | None = None) -> Submission:
        first = admitted or mapper.decode(row.id, row.first_version, row.topic, row.content)
        if not (row.is_sound and isinstance(first, SubmissionAdmitted)):
            raise _unviewed(row.position)
        submission, self._joined[row.position] = Submission.at_start(first), row.joined
        if row.is_awaited:
            self._awaited.add(submission.id)
        if row.version == 1:
            return submission
        submission.version, submission.state = row.version, _STATES[row.state]
        submission.attempts, submission.claimed = row.attempts, row.claimed
        submission.place, submission.not_before = row.place, None
        submission.stream_id, submission.joined_to = row.stream_id, row.joined_to
        for name in ("lease_until", "deadline", "abort_at", "not_before"):
            if (stored := getattr(row, name)) is not None:
                setattr(submission, name, moment(stored))
        if row.last_topic:
            last = mapper.decode(row.last_id, row.last_version, row.last_topic, row.last_content)
            if isinstance(last, SubmissionSuspended):
                submission.suspension = last
            else:
                last.apply(submission)
        return submission


def _unmarked() -> StoreCorrupt:
    return StoreCorrupt("The view of a run's steps is damaged. Run a rebuild.")


def _unviewed(position: int) -> StoreCorrupt:
    return StoreCorrupt(f"The view of the submission at {position} is damaged. Run a rebuild.")
