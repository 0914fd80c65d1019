"""Setting queues, and telling what holds their work back."""

from datetime import datetime

from ebbstore.domain.queues import Limit, Queue, QueueSet
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.turn_taking import queue_set
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import limits, shares
from ebbstore.projections.queue import queue_hash


def set_queue(tx: Transaction, queue: Queue) -> None:
    room = tx.repository.turns.room(queue.name)
    if queue != (room.settings if room else Queue(queue.name)):
        rate, period = queue.rate or (None, None)
        event = QueueSet(
            originator_id=new_id(),
            timestamp=tx.now,
            conversation="",
            token=tx.next_position,  # which gives it a key of its own
            queue=queue.name,
            concurrency=queue.concurrency,
            per_owner=queue.per_owner,
            rate=rate,
            period=period,
            paused=queue.paused,
        )
        tx.record(event)


def listed(sql: Connection) -> list[Queue]:
    found = [event.record() for event in log.joined(sql, limits.settings(), queue_set)]
    return sorted([each for each in found if each != Queue(each.name)], key=lambda q: q.name)


def holding_back(sql: Connection, queue: str, now: datetime) -> Limit | None:
    """For a queue that has runnable work."""
    if not (room := Repository(sql, now=lambda: now).turns.room(queue)):
        return None
    is_any_held = shares.owners_at_limit(sql, queue_hash(sql, queue))
    return room.limit() or ("per_owner" if is_any_held else None)
