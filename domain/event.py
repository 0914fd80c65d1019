"""What all events and aggregates have in common."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Generic, Self, TypeVar

from eventsourcing.domain import BaseAggregate, CanMutateAggregate
from eventsourcing.utils import register_topic, resolve_topic

from ebbstore.domain.records import EntryKind, assemble
from ebbstore.domain.refs import Meta, Ref

# The store resolves topics here alone, so a stored topic can never cause an import.
EVENT_TYPES: dict[str, type["Event"]] = {}


@dataclass(frozen=True, kw_only=True)
class Event(CanMutateAggregate[str]):
    """`token` stands for the conversation, and is all that an erasure leaves of its name."""

    TOPIC: ClassVar[str]

    originator_id: str
    originator_version: int = 1
    timestamp: datetime
    conversation: str
    token: int = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "TOPIC" in vars(cls) and cls.__module__.startswith("ebbstore."):
            register_topic(cls.TOPIC, cls)
            EVENT_TYPES[cls.TOPIC] = cls


@dataclass(frozen=True, kw_only=True)
class EntryEvent(Event):
    """An event of an aggregate. `entry` is that aggregate's position in the timeline."""

    entry: int = 0

    def changes(self) -> dict[str, Any]:
        """The state that this event sets. The aggregate and its view both apply it."""
        return {}

    def apply(self, aggregate: Any) -> None:
        vars(aggregate).update(self.changes())


@dataclass(frozen=True, kw_only=True)
class EntryAdded(EntryEvent):
    """The first event of an aggregate. `copied` marks one that a fork wrote."""

    KIND: ClassVar[EntryKind]
    AGGREGATE: ClassVar[str]

    at: datetime
    meta: Meta | None = None
    key: str | None = None
    copied: bool = False

    def mutate(self, aggregate: Any) -> Any:
        made = object.__new__(resolve_topic(self.AGGREGATE))
        made.__base_init__(self.originator_id, self.originator_version, self.timestamp)
        made.origin = self
        self.apply(made)
        return made

    def content(self) -> object:
        """What a repeat under the same key must equal."""
        return self.originator_id


@dataclass(frozen=True, kw_only=True)
class ValueEvent(EntryEvent):
    """Carries a value's ref. `exact` is set only for a small text that has lone surrogates."""

    ref: Ref
    exact: str | None = None

    def refs(self) -> tuple[Ref, ...]:
        """Every ref of this event, by slot."""
        return (self.ref,)

    def holder(self) -> str | None:
        """The unsettled submission that keeps these values from expiring."""
        return None


@dataclass(frozen=True, kw_only=True)
class ExpiryEvent(EntryEvent):
    """The aggregate's values that had a deadline are gone."""


Origin = TypeVar("Origin", bound=EntryAdded)


class EntryAggregate(BaseAggregate[str], Generic[Origin]):
    @property
    def origin(self) -> Origin:
        """The first event, which holds all that never changes."""
        return self._origin

    @origin.setter
    def origin(self, event: Origin) -> None:
        self._origin = event

    @classmethod
    def begin(cls, event: Origin) -> Self:
        aggregate: Self = event.mutate(None)
        aggregate.pending_events.append(event)
        return aggregate

    def record(self) -> Any:
        """The public record, as things stand."""
        raise NotImplementedError

    def expire(self, now: datetime) -> None:
        """Record that the values which had a deadline are gone."""
        raise NotImplementedError

    def _happen(self, event_class: type[EntryEvent], now: datetime, **fields: object) -> None:
        """`trigger_event`, without the frozen dataclass's __init__, which is most of its cost."""
        origin = self._origin
        fields["originator_id"], fields["originator_version"] = self._id, self._version + 1
        fields["timestamp"], fields["conversation"] = now, origin.conversation
        fields["token"], fields["entry"] = origin.token, origin.entry
        event = assemble(event_class, fields)
        event.mutate(self)
        self._pending_events.append(event)
