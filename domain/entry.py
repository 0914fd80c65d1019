"""What the aggregates of a timeline have in common: messages, outputs, submissions and streams."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

from eventsourcing.domain import BaseAggregate
from eventsourcing.utils import resolve_topic

from ebbstore.domain.errors import Conflict
from ebbstore.domain.event import Event
from ebbstore.domain.records import ANSWER, EntryKind, amend, assemble
from ebbstore.domain.refs import Meta, Ref, deserialise, is_inline, ref_id
from ebbstore.domain.text import to_bytes


class Mark(NamedTuple):
    """A name under which a submission's later attempts find an event."""

    submission: str
    kind: str  # step, signal, sleep, child or retry
    name: str


class Marking(Event):
    def marks(self) -> Iterable[Mark]:
        raise NotImplementedError


class EntryEvent(Event):
    """An event of an aggregate. `entry` is that aggregate's position in the timeline."""

    entry: int = 0

    def changes(self) -> dict[str, Any]:
        """The state that this event sets. The aggregate and its view both apply it."""
        return {}

    def apply(self, aggregate: Any) -> None:
        aggregate.__dict__.update(self.changes())


@cache
def _aggregate_type(kind: EntryKind) -> Any:
    return resolve_topic(f"ebb.{kind}")


class EntryAdded(EntryEvent):
    """The first event of an aggregate. `copied` marks one that a fork wrote.

    Of one that is `redacted`, the log has only what the redaction has left.
    """

    KIND: ClassVar[EntryKind]

    at: datetime
    meta: Meta | None = None
    key: str | None = None
    copied: bool = False
    redacted: bool | None = None

    def mutate(self, aggregate: Any) -> Any:
        return _aggregate_type(self.KIND).at_start(self)

    def content(self) -> object:
        """What a repeat under the same key must equal."""
        return self.originator_id


class ValueEvent(EntryEvent):
    """Carries a value's ref. `exact` is set only for a small text that has lone surrogates."""

    ref: Ref
    exact: str | None = None

    def refs(self) -> tuple[Ref, ...]:
        """Every ref of this event, by slot."""
        return (self.ref,)

    def value(self) -> Any:
        """A new object each time, or None if a sidecar has it."""
        ref = self.ref
        is_held = is_inline(ref.kind, ref.size)
        return deserialise(ref.kind, to_bytes(self.exact or ref.preview)) if is_held else None

    def holder(self, slot: int = 0) -> str | None:
        """The unsettled submission that keeps this value from expiring."""
        return None


class Written(EntryAdded, ValueEvent, Marking):
    """The first event of a message or an output.

    `history` is True if it was written as a part of a history. It is False for any other that has
    meta, by which a history may take it for its own. `step` is the name under which its run finds
    it again, or is empty if it needs none. `repeats` is the id of the submission or stream whose
    words it holds too, or ANSWER for those of its turn's streams.
    """

    submission: str | None = None
    attempt: int | None = None
    history: bool | None = None
    step: str | None = None
    repeats: str | None = None

    def marks(self) -> Iterable[Mark]:
        if self.submission and not self.copied and self.step is not None:
            yield Mark(self.submission, "step", self.step or self.originator_id)

    def handed_on(self, id: str, now: datetime, successors: Mapping[str | None, str]) -> Self:
        """As a retry's own. It shares the value, for as long again."""
        due = self.ref.expires_at and max(self.ref.expires_at, self.timestamp)
        return amend(
            self,
            originator_id=id,
            timestamp=now,
            ref=amend(self.ref, id=ref_id(id), expires_at=due and now + (due - self.timestamp)),
            submission=successors[self.submission],
            attempt=None,
            repeats=successors.get(self.repeats, self.repeats),
        )


class ExpiryEvent(EntryEvent):
    """The aggregate's values that had a deadline are gone."""


class Header(NamedTuple):
    """What a caller says of any new entry. `author` is the submission and attempt that write it."""

    id: str
    conversation: str
    key: str | None = None
    at: datetime | None = None
    meta: Meta | None = None
    author: tuple[str, int | None] | None = None

    def fields(self, now: datetime) -> dict[str, Any]:
        id, conversation, key, at, meta, author = self
        fields = {"originator_id": id, "timestamp": now, "conversation": conversation}
        signed = {"submission": author[0], "attempt": author[1]} if author else {}
        return {**fields, "at": at or now, "meta": meta, "key": key, **signed}

    def written(self, now: datetime) -> dict[str, Any]:
        """The fields of a message or an output."""
        return self.fields(now) | {"history": False} if self.meta else self.fields(now)


class Fork(NamedTuple):
    """Where copies go. They hold no id of the source, which may be erased later."""

    now: datetime
    conversation: str
    token: int
    prefix: str
    secret: str
    includes: Callable[[str], bool]  # whether the entry with this id is copied too

    def id(self, original: str) -> str:
        """Derived, so that copies can point at each other with no table in memory."""
        return self.prefix + sha256(f"{self.secret}{original}".encode()).hexdigest()[:20]

    def link(self, original: str | None) -> str | None:
        return self.id(original) if original and self.includes(original) else None

    def ref(self, original: Ref) -> Ref:
        owner, _, slot = original.id.partition(".")
        return amend(original, id=f"{self.id(owner)}.{slot}")


Origin = TypeVar("Origin", bound=EntryAdded)


class EntryAggregate(BaseAggregate[str], Generic[Origin]):
    # At run time the library would turn annotations into dataclass fields.
    if TYPE_CHECKING:
        origin: Origin  # the first event, which holds all that never changes

    @classmethod
    def at_start(cls, event: Origin) -> Self:
        made = object.__new__(cls)
        made.__dict__ = {**cls.initial(), **event.changes(), "origin": event}
        made.__base_init__(event.originator_id, event.originator_version, event.timestamp)
        return made

    @classmethod
    def begin(cls, event: Origin) -> Self:
        aggregate = cls.at_start(event)
        aggregate._pending_events.append(event)
        return aggregate

    def collect_events(self) -> list[Any]:
        collected, self._pending_events = self._pending_events, []
        return collected

    @staticmethod
    def initial() -> dict[str, Any]:
        """The state before the first event."""
        return {}

    @property
    def author(self) -> str | None:
        """The submission whose attempt wrote this."""
        return getattr(self.origin, "submission", None)

    @property
    def settled(self) -> bool:
        return True

    def placed(self, token: int, position: int) -> Self:
        return self.begin(amend(self.origin, token=token, entry=position))

    def require_repeat(self, draft: "AnyEntry") -> None:
        """A draft with this entry's key must have its content too."""
        if not self.origin.redacted and self.origin.content() != draft.origin.content():
            raise Conflict(
                f"The key {draft.origin.key!r} was used for other content, in {self.origin.KIND} "
                f"{self.id}. Use a new key."
            )

    def record(self) -> Any:
        """The public record, as things stand."""
        raise NotImplementedError

    def refs(self) -> tuple[Ref, ...]:
        """Its values by slot, with their deadlines as things stand."""
        return self.origin.refs() if isinstance(self.origin, ValueEvent) else ()

    def expire(self, now: datetime) -> None:
        """Record that the values which had a deadline are gone."""
        raise NotImplementedError

    def links(self) -> Iterable[str | None]:
        """The other entries that a copy of it points at, if they are copied too."""
        repeats = getattr(self.origin, "repeats", None)
        return self.author, None if repeats == ANSWER else repeats

    def copy(self, fork: Fork, position: int, expired: bool, due: datetime | None) -> Self:
        """A settled entry as the fork's own. It shares the values, and keeps their deadlines.

        `due` is the deadline of its own value as it stands, which a run or a pause may have moved.
        """
        place = {"timestamp": fork.now, "conversation": fork.conversation, "token": fork.token}
        place |= {"originator_id": fork.id(self.id), "entry": position}
        first, *later = (
            amend(event, originator_version=version, **place)
            for version, event in enumerate(self._copied_events(fork), 1)
        )
        copy = self.begin(_with_own_ref(amend(first, key=None, copied=True), fork, due))
        for event in later:
            copy._apply_new(_with_own_ref(event, fork, due))
        if expired:
            copy.expire(fork.now)
        return copy

    def _copied_events(self, fork: Fork) -> Iterable[EntryEvent]:
        """The events that give its present state, less what ties them to the source."""
        author, repeats = map(fork.link, self.links())
        if getattr(self.origin, "repeats", None) == ANSWER:
            repeats = ANSWER
        yield amend(self.origin, submission=author, attempt=None, repeats=repeats)

    def _trigger(self, event_class: type[EntryEvent], now: datetime, **fields: object) -> None:
        """`trigger_event`, without the frozen dataclass's __init__, which is most of its cost."""
        origin = self.origin
        fields["originator_id"], fields["originator_version"] = self._id, self._version + 1
        fields["timestamp"], fields["conversation"] = now, origin.conversation
        fields["token"], fields["entry"] = origin.token, origin.entry
        self._apply_new(assemble(event_class, fields))

    def _apply_new(self, event: EntryEvent) -> None:
        self.follow(event)
        self._pending_events.append(event)

    def follow(self, event: EntryEvent) -> None:
        """Apply an event that was made for this version, where `mutate` has nothing to check."""
        event.apply(self)
        self._version, self._modified_on = event.originator_version, event.timestamp

    def branch(self) -> Self:
        """A copy for a command to change, which may then fail."""
        made = object.__new__(type(self))
        made.__dict__ = {**self.__dict__, "_pending_events": []}
        return made


AnyEntry: TypeAlias = EntryAggregate[Any]


def _with_own_ref(event: Any, fork: Fork, due: datetime | None) -> Any:
    if not isinstance(event, ValueEvent):
        return event
    return amend(event, ref=amend(fork.ref(event.ref), expires_at=due or event.ref.expires_at))
