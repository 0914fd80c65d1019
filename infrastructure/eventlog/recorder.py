"""The store as an `eventsourcing` application. Its recorder is the one way into the log."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from uuid import UUID

from eventsourcing.application import Application
from eventsourcing.persistence import (
    ApplicationRecorder,
    IntegrityError,
    Notification,
    Recording,
    StoredEvent,
)
from eventsourcing.utils import Environment, EnvType

from ebbstore import projections
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.entry import EntryAdded
from ebbstore.domain.event import EVENT_TYPES, Event
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log
from ebbstore.infrastructure.eventlog.head import Head
from ebbstore.infrastructure.eventlog.mapper import MAPPER, MappedEvent, Mapper
from ebbstore.infrastructure.eventlog.tail import Read, Source, Subscription, Tail
from ebbstore.projections import aggregates


class Appending(Protocol):
    """The open transaction, which `Application.save` hands on as `transaction=`."""

    sql: Connection

    @property
    def head(self) -> Head: ...
    def require_current(self, event: Event) -> None: ...
    def recorded(self, event: Event) -> None: ...


class Store(Source, Protocol):
    def write(self, command: Callable[[Appending], list[int]], /) -> list[int]: ...


@dataclass
class Recorder(ApplicationRecorder):
    """With only `read`, it serves a repository inside somebody else's transaction."""

    read: Read
    store: Store | None = None

    def insert_events(
        self, stored_events: Sequence[StoredEvent], transaction: Appending | None = None, **_: Any
    ) -> list[int]:
        if transaction:
            return [_record(transaction, stored, unlocked=False) for stored in stored_events]
        assert self.store
        return self.store.write(lambda tx: [_record(tx, s, unlocked=True) for s in stored_events])

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> list[StoredEvent]:
        bounds = (-1 if gt is None else gt, LARGEST if lte is None else lte)
        most, order = LARGEST if limit is None else limit, "DESC" if desc else "ASC"
        rows = self.read(lambda sql: log.history(sql, str(originator_id), *bounds, most, order))
        return [StoredEvent(row.id, row.version, row.topic, row.state) for row in rows]

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> list[Notification]:
        after = 0 if start is None else start - inclusive_of_start
        until = LARGEST if stop is None else stop
        rows = self.read(lambda sql: log.page(sql, after, until, limit, topics=topics))
        return [row.notification() for row in rows]

    def max_notification_id(self) -> int | None:
        return self.read(log.last_position) or None

    def subscribe(self, gt: int | None = None, topics: Sequence[str] = ()) -> Subscription:
        assert self.store
        return Subscription(self, self.read, Tail(self.store, lambda sql: gt or 0, topics))


def _record(tx: Appending, stored: StoredEvent, *, unlocked: bool) -> int:
    """`unlocked` says that the event was decided on before the log was locked, so may be stale."""
    id, version = str(stored.originator_id), stored.originator_version
    if unlocked and log.history(tx.sql, id, version - 1, version):
        raise IntegrityError(f"{id} already has an event of version {version}.")
    if stored.topic not in EVENT_TYPES:  # a recorder must take any topic, and any bytes
        position = tx.head.append(id, version, stored.topic, 0, b64encode(stored.state))
        entry = first.position if (first := aggregates.first(tx.sql, id)) else position
        aggregates.add(tx.sql, position, 0, id, version, entry)
        return position
    event = stored.event if type(stored) is MappedEvent else MAPPER.to_domain_event(stored)
    if unlocked:
        tx.require_current(event)
    head = tx.head
    if version == 1 and isinstance(event, EntryAdded) and event.entry != head.position + 1:
        raise IntegrityError(f"{id} was not placed at the end of the log.")
    position = head.append(id, version, stored.topic, event.token, stored.state)
    projections.apply(tx.sql, position, event)
    tx.recorded(event)
    return position


class EbbApplication(Application[str]):
    name = "ebbstore"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        super().__init__()

    def save(self, *objs: Any, **kwargs: Any) -> list[Recording[str]]:
        """Returns no recordings, which only the library's runners of systems read.

        Making those, and telling aggregates by runtime protocols, would cost a third of a write.
        """
        events: list[Any] = []
        for obj in filter(None, objs):
            events += obj.collect_events() if hasattr(obj, "collect_events") else [obj]
        self.recorder.insert_events(list(map(self.mapper.to_stored_event, events)), **kwargs)
        return []

    def construct_env(self, name: str, env: EnvType | None = None) -> Environment:
        # The host's PERSISTENCE_MODULE, CIPHER_TOPIC and the like are for its own applications.
        return Environment(name, {})

    def construct_mapper(self) -> Mapper:
        return MAPPER

    def construct_recorder(self) -> Recorder:
        return self._recorder
