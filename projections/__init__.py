"""The built-in views. Each is a function of the log, applied in the writing transaction.

Views hold positions, tokens and salted hashes, never users' text: they are not encrypted, so
neither an erasure nor the host's key would cover the stale copies of their rows.
"""

from functools import cache

from ebbstore.domain.event import EVENT_TYPES, Event
from ebbstore.projections import (
    aggregates,
    calls,
    conversations,
    keys,
    limits,
    lineage,
    pauses,
    pins,
    prefixes,
    queue,
    schedules,
    shares,
    steps,
    stream_retention,
    streams,
    timeline,
    value_retention,
)
from ebbstore.projections.view import Handler, Sql

# The timeline is last, because the others find an erased conversation's rows through it.
VIEWS = (
    aggregates.view,
    conversations.view,
    calls.view,
    keys.view,
    lineage.view,
    pauses.view,
    pins.view,
    prefixes.view,
    queue.view,
    shares.view,
    limits.view,
    schedules.view,
    steps.view,
    streams.view,
    value_retention.view,
    stream_retention.view,
    timeline.view,
)


@cache
def _handlers(topic: str) -> list[Handler[Event]]:
    event_type = EVENT_TYPES[topic]
    return [
        handler for view in VIEWS for base, handler in view.handlers if issubclass(event_type, base)
    ]


def apply(sql: Sql, position: int, event: Event) -> None:
    for handler in _handlers(event.TOPIC):
        handler(sql, position, event)


def recreate(sql: Sql) -> None:
    """Leave every view as it is before the first event."""
    for view in VIEWS:
        for table in view.tables:
            sql.define(f"DROP TABLE IF EXISTS {table}")
        sql.define(view.schema)
