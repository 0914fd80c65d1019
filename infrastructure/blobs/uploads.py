"""The rows of a sidecar's way to the bucket, and of its objects' deletion.

An upload copies a spooled `source` to a `target` with a new id, which is never used again. So no
deletion of equal content can race with it.
"""

from datetime import datetime, timedelta

from ebbstore.infrastructure import logger
from ebbstore.infrastructure.blobs import table, totals
from ebbstore.infrastructure.database import settings
from ebbstore.infrastructure.database.interface import Connection, Write
from ebbstore.projections.view import micros, scalar

# A crashed upload's objects go after this long, when no request of it can still be in flight.
_LEASE = timedelta(minutes=15)
_DAMAGED_RETRY = timedelta(hours=1)
_GARBAGE = "bucket = 1 AND state = 'garbage'"
_BUCKET_OVER = 32 * 1024


def is_for_bucket(size: int, *, attached: bool) -> bool:
    """Attachments go to the bucket, and whatever is large."""
    return size > (0 if attached else _BUCKET_OVER)


def spooled(sql: Connection, after: str, due_by: int | None, limit: int) -> list[str]:
    query = "SELECT id FROM blobs WHERE state = 'spooled' AND due <= ? AND id > ? ORDER BY id"
    return [blob for (blob,) in sql.all(f"{query} LIMIT ?", (due_by, after, limit))]


def begin(tx: Write, source: str, target: str) -> int | None:
    """The size to upload, or None if the source is no longer spooled."""
    query = "SELECT size FROM blobs WHERE id = ? AND state = 'spooled'"
    size: int | None = scalar(tx.sql, query, (source,))
    if size is not None:
        insert = "INSERT INTO blobs VALUES (?, 'staged', NULL, ?, 0, 1, 0, ?, NULL, NULL)"
        tx.sql.run(insert, (target, size, source))
        renew(tx, source, target)
    return size


def is_current(sql: Connection, source: str, target: str) -> bool:
    query = "SELECT 1 FROM blobs WHERE id = ? AND state = 'staged' AND copy_of = ?"
    return sql.one(query, (target, source)) is not None


def renew(tx: Write, source: str, target: str) -> bool:
    for blob, state, length in ((target, "staged", _LEASE), (source, "spooled", table.HEAD_START)):
        params = (micros(tx.now + length), blob, state)
        tx.sql.run("UPDATE blobs SET due = ? WHERE id = ? AND state = ?", params)
    return is_current(tx.sql, source, target)


def finish(tx: Write, source: str, target: str, size: int, layout: bytes | None) -> bytes | None:
    """Point the value at its objects, and return its fingerprint. None if that cannot be."""
    sql = tx.sql
    query = "SELECT fingerprint, stored, wrapped FROM blobs WHERE id = ? AND state = 'spooled'"
    fingerprint, stored, wrapped = sql.one(query, (source,)) or (None, 0, None)
    if fingerprint is None or layout is None or not is_current(sql, source, target):
        # The row may have been swept already, and objects put since then must go too.
        sql.run("DELETE FROM blobs WHERE id = ?", (target,))
        garbage = (target, size, micros(tx.now))
        insert = "INSERT INTO blobs VALUES (?, 'garbage', NULL, ?, 0, 1, ?, NULL, NULL, NULL)"
        sql.run(insert, garbage)
        tx.arm(tx.now)
        if fingerprint and layout is None:
            logger.error("Spooled blob %s could not be read. Run `ebbstore verify`.", source)
            retry = micros(tx.now + _DAMAGED_RETRY)
            sql.run("UPDATE blobs SET due = ? WHERE id = ?", (retry, source))
        return None
    sql.run("UPDATE blobs SET copy_of = NULL WHERE id = ?", (target,))
    table.discard(tx, source)
    sql.run(
        "UPDATE blobs SET state = 'uploaded', fingerprint = ?, stored = ?, layout = ?, due = NULL"
        ", wrapped = ? WHERE id = ?",
        (fingerprint, stored, layout, wrapped, target),
    )
    table.delete_parts(sql, source)
    totals.add(sql, 0, 0, 0, -stored)
    settings.put(sql, has_shed="yes")
    return bytes(fingerprint)


def has_due_garbage(sql: Connection) -> bool:
    return bool(sql.one(f"SELECT 1 FROM blobs WHERE {_GARBAGE} AND due IS NOT NULL LIMIT 1"))


def schedule_garbage(tx: Write, due: datetime | None) -> None:
    """A copy's garbage stays recorded but is never due, so that the tick rests."""
    tx.sql.run(f"UPDATE blobs SET due = ? WHERE {_GARBAGE}", (micros(due),))
    tx.arm(due)


def forget(tx: Write, deleted: list[str]) -> None:
    """A request of an unfinished upload (`stored` is 0) may yet land, so its keys go twice."""
    again = micros(tx.now + _LEASE)
    tx.sql.many(
        "UPDATE blobs SET state = 'staged', stored = size, copy_of = NULL, due = ?"
        " WHERE id = ? AND stored = 0",
        [(again, blob) for blob in deleted],
    )
    tx.sql.many("DELETE FROM blobs WHERE id = ? AND state = 'garbage'", zip(deleted))
