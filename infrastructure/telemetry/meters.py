"""Metrics. What has happened is counted from committed events, and the rest is read from stats."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol, TypeAlias
from weakref import WeakSet

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from ebbstore.domain import submission_events as events
from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.entry import AnyEntry, EntryAggregate, ExpiryEvent
from ebbstore.domain.errors import EbbstoreError
from ebbstore.domain.event import Event
from ebbstore.domain.records import Stats
from ebbstore.domain.stream_events import ChunksExpired
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure.telemetry import is_set_up, messaging

_Labels: TypeAlias = dict[str, str]
_SECONDS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 60, 300, 3600)

_meter = metrics.get_meter("ebbstore")
_sent = _meter.create_counter("messaging.client.sent.messages", "{message}")
_consumed = _meter.create_counter("messaging.client.consumed.messages", "{message}")
_settled = _meter.create_counter("ebbstore.submissions.settled", "{submission}")
_expired = _meter.create_counter("ebbstore.expired", "{item}")
_expired_bytes = _meter.create_counter("ebbstore.expired.size", "By")
_erased = _meter.create_counter("ebbstore.conversations.erased", "{conversation}")
_processing, _operations, _commits = (
    _meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=_SECONDS)
    for name in (
        "messaging.process.duration",
        "messaging.client.operation.duration",
        "db.client.operation.duration",
    )
)


def is_on() -> bool:
    return is_set_up(metrics.get_meter_provider())


def admitted(queue: str, seconds: float) -> None:
    if is_on():
        _operations.record(seconds, messaging(queue, "admit"))


def processed(queue: str, seconds: float, error_type: str | None) -> None:
    if is_on():
        failure = {"error.type": error_type} if error_type else {}
        _processing.record(seconds, messaging(queue, "process") | failure)


def committed(store: _Labels, saved: Sequence[tuple[object, Event]], seconds: float) -> None:
    """Each event comes with its aggregate."""
    _commits.record(seconds, store | {"db.operation.name": "COMMIT"})
    for aggregate, event in saved:
        if isinstance(event, ConversationErased):
            _erased.add(1, store)
        elif isinstance(aggregate, EntryAggregate) and not _is_being_copied(aggregate, event):
            _count(store, aggregate, event)


def _is_being_copied(entry: AnyEntry, event: Event) -> bool:
    """A fork writes an entry's history again, which is not that history happening again."""
    return bool(entry.origin.copied and entry.origin.timestamp == event.timestamp)


def _count(store: _Labels, entry: AnyEntry, event: Event) -> None:
    if isinstance(event, ExpiryEvent):
        sizes = [ref.size for ref in entry.refs() if ref.expires_at]
        _expired.add(len(sizes), store | {"ebbstore.kind": "value"})
        _expired_bytes.add(sum(sizes), store)
    elif isinstance(event, ChunksExpired):
        _expired.add(1, store | {"ebbstore.kind": "stream"})
    elif isinstance(entry, Submission):
        queue = entry.origin.queue
        if isinstance(event, events.SubmissionAdmitted):
            _sent.add(1, store | messaging(queue, "admit"))
        elif isinstance(event, events.SubmissionClaimed):
            _consumed.add(1, store | messaging(queue, "claim"))
        elif isinstance(event, events.SubmissionSettled):
            state = {"ebbstore.state": event.STATE.value}
            _settled.add(1, store | messaging(queue, "settle") | state)


class Observed(Protocol):
    labels: _Labels

    def stats(self) -> Stats: ...


stores: WeakSet[Observed] = WeakSet()
"""The open ones, which the gauges read."""


def _gauge(name: str, unit: str, read: Callable[[Stats], Iterator[tuple[float, _Labels]]]) -> None:
    def observe(_: CallbackOptions) -> Iterator[Observation]:
        for store in {each.labels["db.namespace"]: each for each in list(stores)}.values():
            with suppress(EbbstoreError):  # it has closed, or its server is away
                for value, labels in read(store.stats()):
                    yield Observation(value, store.labels | labels)

    _meter.create_observable_gauge(name, [observe], unit)


def _depths(stats: Stats) -> Iterator[tuple[float, _Labels]]:
    for queue in stats.queues:
        for state, count in queue.counts.items():
            yield count, {"messaging.destination.name": queue.name, "ebbstore.state": state}


def _ages(stats: Stats) -> Iterator[tuple[float, _Labels]]:
    for queue in stats.queues:
        age = queue.oldest.total_seconds() if queue.oldest else 0
        yield age, {"messaging.destination.name": queue.name}


def _held(stats: Stats) -> Iterator[tuple[float, _Labels]]:
    for queue in stats.queues:
        if queue.held_by:
            yield 1, {"messaging.destination.name": queue.name, "ebbstore.limit": queue.held_by}


def _sizes(stats: Stats) -> Iterator[tuple[float, _Labels]]:
    return ((size, {"ebbstore.part": part}) for part, size in vars(stats.space).items())


_gauge("ebbstore.queue.depth", "{submission}", _depths)
_gauge("ebbstore.queue.age", "s", _ages)
_gauge("ebbstore.queue.held", "1", _held)
_gauge("ebbstore.size", "By", _sizes)
