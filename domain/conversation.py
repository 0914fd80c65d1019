"""The rules that span a conversation's entries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from xxhash import xxh3_64_intdigest

from ebbstore.domain import conversation_events as events
from ebbstore.domain.entry import AnyEntry, EntryAdded
from ebbstore.domain.errors import Conflict, Erased, LimitExceeded, NotFound, Pinned, Stale
from ebbstore.domain.event import Event, topics_of
from ebbstore.domain.policies import Limits
from ebbstore.domain.submission_events import (
    SubmissionAborted,
    SubmissionAdmitted,
    SubmissionFailed,
    SubmissionSettled,
)

MAX_HOLDS = 100  # all are loaded whenever it is listed
_IDS_PER_EVENT = 64
_ACTIVITY = EntryAdded, SubmissionSettled, events.ConversationResumed
_REVISING = topics_of(
    *(events.ConversationPinned, events.ConversationPaused, events.ConversationResumed),
    *(events.ConversationForked, events.VisibilityChanged, SubmissionFailed, SubmissionAborted),
    events.EntriesRedacted,
)


def revision_after(event: Event) -> int | None:
    """A new revision, if the event bears on a history: its entries, their expiry, or a Stop.

    It is a hash and not a count, so that a log which was restored cannot repeat one.
    """
    fields = vars(event)
    is_entry = fields.get("history") is not None
    if is_entry or (event.TOPIC in _REVISING and not fields.get("at_once")):
        return xxh3_64_intdigest(event.originator_id.encode()) >> 2
    return None


@dataclass
class Conversation:
    """Its history is every event with its token, which is the position of the first."""

    id: str
    token: int = 0
    active_at: datetime | None = None  # None before its first event, and once erased
    entries: int = 0
    unsettled: int = 0
    pinned: bool = False
    erased: bool = False
    condemned: bool = False
    paused: bool = False
    reserved: bool = False  # for a deleted thread, which has not gone on yet
    final: bool = False  # its erasure has ended its thread too
    retained: bool = False  # its retention has been set, though perhaps to never
    ranked: bool = False  # a submission of its has had a priority
    keep_idle: timedelta | None = None
    erase_at: datetime | None = None
    revision: int = 0
    # Users' text, which the view only points at. The repository loads it for those who ask.
    details: events.ConversationUpdated | None = field(default=None, compare=False)
    holds: set[str] = field(default_factory=set, compare=False)
    pending_events: list[Event] = field(default_factory=list)

    def apply(self, event: Event) -> None:
        self.token, self.active_at = event.token, self.active_at or event.timestamp
        self.revision = revision_after(event) or self.revision
        if self.keep_idle and self.erase_at and isinstance(event, _ACTIVITY):
            self.erase_at = max(self.erase_at, event.timestamp + self.keep_idle)
        if isinstance(event, (EntryAdded, events.Opening)):
            self.reserved = isinstance(event, events.ConversationReserved)
        if isinstance(event, EntryAdded):
            self.active_at = max(self.active_at, event.timestamp)
            self.entries += 1
            if isinstance(event, SubmissionAdmitted):
                self.unsettled, self.ranked = (
                    self.unsettled + 1,
                    self.ranked or bool(event.priority),
                )
        elif isinstance(event, SubmissionSettled):
            self.unsettled -= 1
        elif isinstance(event, events.VisibilityChanged):
            self.entries += len(event.entries) * (-1 if event.HIDES else 1)
        elif isinstance(event, events.ConversationPinned):
            self.holds, self.pinned = self.holds | {event.name}, True
        elif isinstance(event, events.ConversationUnpinned):
            self.holds, self.pinned = self.holds - {event.name}, event.remaining > 0
        elif isinstance(event, events.ConversationUpdated):
            self.details = event
        elif isinstance(event, events.ConversationRetained):
            self.retained, self.keep_idle, self.erase_at = True, event.keep, event.due
        elif isinstance(event, events.ConversationPaused | events.ConversationResumed):
            self.paused = isinstance(event, events.ConversationPaused)
        elif isinstance(event, events.ConversationCondemned):
            self.condemned, self.keep_idle, self.erase_at = True, None, event.timestamp
        elif isinstance(event, events.ConversationErased):
            self.active_at, self.entries, self.unsettled, self.erased = None, 0, 0, True
            self.condemned = self.paused = self.reserved = self.retained = self.ranked = False
            self.keep_idle, self.erase_at, self.final = None, None, event.final
            self.revision = 0

    @property
    def owner(self) -> str | None:
        return self.details.owner if self.details else None

    def collect_events(self) -> list[Event]:
        collected, self.pending_events = self.pending_events, []
        return collected

    def require_writable(self) -> None:
        if self.erased or self.condemned:
            raise Erased(f"Conversation {self.id!r} was erased. Use another id.")

    def require_revision(self, revision: int | None) -> None:
        if revision not in (None, self.revision):
            raise Stale(f"Conversation {self.id!r} has changed since it was read. Read it again.")

    def require_unpinned(self) -> None:
        if self.pinned:
            raise Pinned(f"Conversation {self.id!r} is pinned. Unpin it before erasing it.")

    def add(self, draft: AnyEntry, position: int, limits: Limits) -> AnyEntry:
        """The draft as this conversation's entry. The draft stays as it is, for a rerun."""
        self.require_writable()
        if isinstance(draft.origin, SubmissionAdmitted) and self.unsettled >= limits.queued:
            raise limits.exceeded("queued")
        return draft.placed(self.token, position)

    def show(
        self,
        now: datetime,
        new_id: Callable[[], str],
        entries: Mapping[str, tuple[int, bool]],
        *,
        visible: bool,
        **why: object,
    ) -> None:
        """Restore or retract entries, given by id with their position and whether they show."""
        self.require_writable()
        change = events.EntriesRestored if visible else events.EntriesRetracted
        changed = ((id, position) for id, (position, shown) in entries.items() if shown != visible)
        while some := dict(islice(changed, _IDS_PER_EVENT)):
            self._trigger(change, now, new_id(), ids=(*some,), entries=(*some.values(),), **why)

    def rewind(self, now: datetime, event_id: str, to: str, place: int) -> None:
        self._trigger(events.ConversationRewound, now, event_id, to=to, place=place)

    def update(self, now: datetime, event_id: str, changes: Mapping[str, object]) -> None:
        self.require_writable()
        before = {name: getattr(self.details, name, None) for name in ("owner", "title", "meta")}
        after = {**before, **changes}
        if repr(after) != repr(before) or not self.active_at:  # repr tells 1 from True
            self._trigger(events.ConversationUpdated, now, event_id, **after)

    def take(self, now: datetime, event_id: str, owner: str, *, has_entries: bool) -> None:
        """Give it to this owner, unless it is another's or holds what somebody else has written."""
        self.require_writable()
        if self.owner != owner:
            if self.owner or has_entries:
                raise Conflict(f"Conversation {self.id!r} is taken. Use another id.")
            self.update(now, event_id, {"owner": owner})

    def pin(self, now: datetime, event_id: str, name: str) -> None:
        self.require_writable()
        if name not in self.holds:
            if len(self.holds) >= MAX_HOLDS:
                raise LimitExceeded(f"Conversation {self.id!r} has {MAX_HOLDS} holds, the limit.")
            self._trigger(events.ConversationPinned, now, event_id, name=name)

    def unpin(self, now: datetime, event_id: str, name: str) -> None:
        self.require_writable()
        if name in self.holds:
            fields = {"name": name, "remaining": len(self.holds) - 1}
            self._trigger(events.ConversationUnpinned, now, event_id, **fields)

    def retain(
        self, now: datetime, event_id: str, keep: timedelta | None, busy_at: datetime | None = None
    ) -> None:
        """Have it erased once it has been idle that long, or with None never.

        `busy_at` is when it last had work, which may be after its last entry.
        """
        self.require_writable()
        since = max(filter(None, (self.active_at, busy_at)), default=now)
        due = None if keep is None else since + keep
        if not self.retained or (keep, due) != (self.keep_idle, self.erase_at):
            self._trigger(events.ConversationRetained, now, event_id, keep=keep, due=due)

    def pause(self, now: datetime, event_id: str, turn: str | None = None) -> None:
        self.require_writable()
        if not self.paused:
            self._trigger(events.ConversationPaused, now, event_id, submission=turn)

    def resume(self, now: datetime, event_id: str) -> None:
        self.require_writable()
        if self.paused:
            self._trigger(events.ConversationResumed, now, event_id)

    def note(self, what: type[Event], now: datetime, event_id: str, **fields: Any) -> None:
        """Add an event of which the conversation has no rule."""
        self.require_writable()
        self._trigger(what, now, event_id, **fields)

    def reserve(self, now: datetime, event_id: str) -> None:
        self._trigger(events.ConversationReserved, now, event_id)

    @property
    def has_live_work(self) -> bool:
        return self.paused or self.unsettled > 0

    def is_over(self, now: datetime) -> bool:
        """Whether the tick erases it, unless it has a schedule, or a stream or a parent is live."""
        is_due = self.erase_at is not None and self.erase_at <= now
        return self.condemned or (is_due and not self.pinned and not self.has_live_work)

    def condemn(self, now: datetime, event_id: str) -> None:
        self.require_unpinned()
        if not self.condemned:
            self._trigger(events.ConversationCondemned, now, event_id)

    def inherit_owner(self, now: datetime, event_id: str, source: "Conversation") -> None:
        if source.owner and not self.owner:
            self.update(now, event_id, {"owner": source.owner})

    def follows_owner(self, before: str | None, after: str | None, *, is_fork: bool) -> bool:
        """Whether it changes owner with its source. A fork that has one keeps it."""
        follows = not self.owner or (self.owner == before and not is_fork)
        return follows and self.owner != after and not self.condemned

    def spawn(self, now: datetime, event_id: str, child: "Conversation") -> None:
        self.require_writable()
        child.require_writable()
        if self.owner and child.owner not in (None, self.owner):
            raise Conflict(f"Conversation {child.id!r} has another owner. Spawn into a new one.")
        child._trigger(events.ConversationSpawned, now, event_id, sources=(self.token,))

    def fork(
        self, now: datetime, event_id: str, target: "Conversation", sources: Sequence[int]
    ) -> None:
        """Open the target. Each entry then makes its own copy. `sources` are this one's own."""
        self.require_writable()
        if self.active_at is None:
            raise NotFound(f"There is no conversation {self.id!r} to fork.")
        target.require_writable()
        if target.active_at and not target.reserved:
            raise Conflict(f"Conversation {target.id!r} exists already. Fork to a new id.")
        target._trigger(events.ConversationForked, now, event_id, sources=(*sources, self.token))

    def is_idle(self, since: datetime, is_live: bool) -> bool:
        """It `is_live` if it has an open stream or a schedule."""
        is_recent = self.active_at and self.active_at > since
        return not (self.has_live_work or is_live or is_recent)

    def erase(
        self,
        now: datetime,
        event_id: str,
        name_hash: str,
        idle_since: datetime | None,
        is_live: bool,
        *,
        final: bool = True,
    ) -> None:
        if not self.condemned:
            self.require_writable()
        if not self.active_at:
            raise NotFound(f"There is no conversation {self.id!r}. Nothing was erased.")
        self.require_unpinned()
        if idle_since and not self.is_idle(idle_since, is_live):
            raise Conflict(f"Conversation {self.id!r} is no longer idle, and was not erased.")
        fields = {"conversation": "", "name_hash": name_hash, "final": final}
        self._trigger(events.ConversationErased, now, event_id, **fields)

    def _trigger(self, change: type[Event], now: datetime, event_id: str, **fields: Any) -> None:
        fields.setdefault("conversation", self.id)
        event = change(originator_id=event_id, timestamp=now, token=self.token, **fields)
        self.apply(event)
        self.pending_events.append(event)
