"""A store's figures, from running totals and work in progress rather than a walk of its history."""

from collections import defaultdict
from datetime import datetime

from ebbstore.application.queue import limits
from ebbstore.application.retention.tick import Tick
from ebbstore.domain.records import QueueStats, Space, Stats
from ebbstore.infrastructure.blobs import totals
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection, Sizes
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import calls, census, conversations, queue


def stats(transactions: Transactions, expiry: Tick) -> Stats:
    now, next_due, sizes = transactions.now(), expiry.next_due(), transactions.database.sizes()

    def read(sql: Connection) -> Stats:
        usage, found, chunk_bytes = totals.usage(sql), queues(sql, now), segments.total_bytes(sql)
        pending = totals.unfinished_bytes(sql, bucket=False)
        contents = log.size(sql), usage.in_database + pending, chunk_bytes
        return Stats(
            events=log.last_position(sql),
            conversations=conversations.total(sql) - calls.count_ledgers(sql),
            values=usage.blobs,
            value_bytes=usage.size,
            stored_bytes=usage.stored,
            spooled_bytes=totals.unfinished_bytes(sql, bucket=True),
            pending_bytes=pending + totals.undeleted_bytes(sql),
            chunk_bytes=chunk_bytes,
            file_bytes=sizes.total,
            unready=sum(each.unready for each in found),
            runnable=sum(each.runnable for each in found),
            running=sum(each.running for each in found),
            next_due=next_due,
            queues=found,
            space=_space(sizes, contents),
        )

    return transactions.read(read)


def queues(sql: Connection, now: datetime) -> tuple[QueueStats, ...]:
    """A queue's name is users' text, so it comes from its first submission's event."""
    by_queue = defaultdict(list)
    for group in census.groups(sql, now):
        by_queue[group.queue].append(group)
    found = []
    for groups in by_queue.values():
        oldest = min(groups, key=lambda group: (group.reason == "failed", group.first))
        (first,) = Repository(sql).submissions(queue.at([oldest.first]))  # skips its renewals
        admitted = first.origin
        age = None if oldest.reason == "failed" else now - admitted.timestamp
        counts = {group.reason: group.size for group in groups}
        held_by = limits.holding_back(sql, admitted.queue, now) if "runnable" in counts else None
        found.append(QueueStats(admitted.queue, **counts, oldest=age, held_by=held_by))
    return tuple(sorted(found, key=lambda each: each.name))


def _space(sizes: Sizes, contents: tuple[int, int, int]) -> Space:
    """Where the database cannot say what its tables take, their contents stand for them."""
    tables, left = sizes.tables, sizes.total - sizes.free
    if tables:
        parts = log.TABLES, totals.TABLES, segments.TABLES
        measured = [sum(tables.get(name, 0) for name in part) for part in parts]
    taken = []
    for size in measured if tables else contents:
        taken.append(min(size, left))  # a write may have come between the two readings
        left -= taken[-1]
    return Space(taken[0], taken[1], taken[2], left, sizes.free)
