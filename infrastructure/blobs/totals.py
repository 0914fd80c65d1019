"""Counts over all sidecars, and the rows that should not be there."""

from typing import NamedTuple

from ebbstore.domain.refs import PART_BYTES
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections.value_retention import owners_of
from ebbstore.projections.view import Deferred, Sql, scalar

TABLES = "blobs", "parts"
SUMS = (
    "count(*) AS blobs, COALESCE(sum(size), 0) AS size, COALESCE(sum(stored), 0) AS stored,"
    " COALESCE(sum(CASE WHEN state <> 'uploaded' THEN stored END), 0) AS in_database"
)
_COUNTED = f"SELECT {SUMS} FROM blobs WHERE fingerprint IS NOT NULL"
_TOTALS = "SELECT blobs, size, stored, in_database FROM usage"
ORPHANS = {
    "blob {} has no owner": "SELECT id FROM blobs b WHERE due IS NULL AND fingerprint IS NULL"
    " AND NOT (bucket = 1 AND state = 'garbage')"
    f" OR fingerprint IS NOT NULL AND NOT EXISTS ({owners_of('b.fingerprint')})",
    "blob {} has an owner, but is marked for deletion": "SELECT id FROM blobs"
    " WHERE fingerprint IS NOT NULL AND state NOT IN ('kept', 'spooled', 'uploaded')",
    "there are parts of an unknown blob {}": "SELECT DISTINCT blob FROM parts p"
    " WHERE NOT EXISTS (SELECT 1 FROM blobs b WHERE b.id = p.blob AND state <> 'uploaded')",
    "blob {} has parts past its end": "SELECT DISTINCT blob FROM parts p JOIN blobs b"
    " ON b.id = p.blob WHERE fingerprint IS NOT NULL"
    f" AND (number < 0 OR number * {PART_BYTES} >= size)",
}


class Usage(NamedTuple):
    blobs: int
    size: int
    stored: int
    in_database: int


def usage(sql: Connection) -> Usage:
    return Usage(*sql.all(_TOTALS)[0])


@Deferred
def _write_usage(sql: Sql, changes: dict[int, Usage]) -> None:
    sql.run(
        "UPDATE usage SET blobs = blobs + ?, size = size + ?, stored = stored + ?,"
        " in_database = in_database + ?",
        list(map(sum, zip(*changes.values(), strict=True))),
    )


def add(sql: Connection, blobs: int, size: int, stored: int, in_database: int) -> None:
    changes = sql.pending(_write_usage)
    changes[len(changes)] = Usage(blobs, size, stored, in_database)


def is_usage_right(sql: Connection) -> bool:
    return sql.all(_TOTALS) == sql.all(_COUNTED)


def recount(sql: Connection) -> None:
    sql.run("DELETE FROM usage")
    sql.run(f"INSERT INTO usage SELECT 1, counted.* FROM ({_COUNTED}) counted")


def unfinished_bytes(sql: Connection, *, bucket: bool) -> int:
    query = (
        "SELECT sum(length(data)) FROM blobs b CROSS JOIN parts p"
        " WHERE p.blob = b.id AND bucket = ? AND due IS NOT NULL"
    )
    return int(scalar(sql, query, (int(bucket),)) or 0)


def undeleted_bytes(sql: Connection) -> int:
    """Of the expired and erased objects that the bucket still holds."""
    query = "SELECT sum(stored) FROM blobs WHERE bucket = 1 AND state = 'garbage'"
    return int(scalar(sql, query) or 0)
