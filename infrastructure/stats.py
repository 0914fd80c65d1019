"""A store's figures, from running totals and work in progress rather than a walk of its history."""

from typing import TYPE_CHECKING

from ebbstore.domain.records import Stats
from ebbstore.infrastructure import expiry, log
from ebbstore.projections import conversations, queue
from ebbstore.projections.view import Sql, scalar

if TYPE_CHECKING:
    from ebbstore.infrastructure.engine import Engine

_UNFINISHED = (
    "SELECT sum(length(data)) FROM blobs b CROSS JOIN parts p"
    " WHERE p.blob = b.id AND bucket = ? AND due IS NOT NULL"
)


def stats(engine: "Engine") -> Stats:
    now, next_due, file_bytes = engine.now(), expiry.next_due(engine), engine.database.size()

    def read(sql: Sql) -> Stats:
        values, value_bytes, stored_bytes = sql.all("SELECT blobs, size, stored FROM usage")[0]
        return Stats(
            events=log.last_position(sql),
            conversations=conversations.total(sql),
            values=values,
            value_bytes=value_bytes,
            stored_bytes=stored_bytes,
            spooled_bytes=int(scalar(sql, _UNFINISHED, (1,)) or 0),
            pending_bytes=int(scalar(sql, _UNFINISHED, (0,)) or 0),
            chunk_bytes=int(scalar(sql, "SELECT sum(size) FROM segments") or 0),
            file_bytes=file_bytes,
            unready=queue.count(sql, "unready", now),
            runnable=queue.count(sql, "runnable", now),
            running=queue.count(sql, "running", now),
            next_due=next_due,
        )

    return engine.read(read)
