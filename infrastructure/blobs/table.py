"""The life of a sidecar in the database: staged, owned, and in the end garbage.

A blob with a bucket goes from `spooled` to `uploaded`. One without stays `kept`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from ebbstore.domain.errors import Conflict, StoreCorrupt
from ebbstore.domain.refs import Measure
from ebbstore.infrastructure.blobs import parts, totals
from ebbstore.infrastructure.blobs.parts import Part
from ebbstore.infrastructure.database.interface import Connection, Write
from ebbstore.infrastructure.encryption import AESGCM
from ebbstore.projections import value_retention
from ebbstore.projections.bulk import Insert
from ebbstore.projections.view import Answer, marks, micros, optional_moment, scalar

LEASE = timedelta(hours=1)
# The writer uploads what it spooled. Only after this long does the tick step in.
HEAD_START = timedelta(seconds=10)
_SWEEP_BYTES = 4 * 2**20
_SWEEP_BLOBS = 256
LEAST_IN_A_GROUP = 2**14  # bytes that a blob counts for, which bounds how many one query names
_LEAST_BYTES = 4096  # that deleting a part counts for
_BLOBS = Insert("INSERT INTO blobs VALUES {?, ?, ?, ?, ?, ?, ?, NULL, NULL, ?}")
_PARTS = Insert("INSERT INTO parts VALUES {?, ?, ?, ?}", most=32)


@dataclass
class Prepared:
    """A value that is measured and compressed, but that no event owns yet."""

    measure: Measure
    blob: str | None = None  # None if the event will hold the value
    key: bytes = field(default=b"", repr=False)
    unsaved: list[Part] = field(default_factory=list)
    stored: int = 0
    staged: bool = False
    spool: bool = False  # whether it is bound for the bucket
    replaces: str | None = None  # an equal blob that could not be read back


class Blob(NamedTuple):
    id: str
    state: str
    fingerprint: bytes | None
    size: int
    stored: int
    bucket: int
    due: int | None
    copy_of: str | None
    layout: bytes | None
    wrapped: bytes | None


def insert_parts(sql: Connection, blob: str, unsaved: Iterable[Part]) -> None:
    _PARTS.run(sql, [(blob, *part) for part in unsaved])


def read_parts(sql: Connection, blob: str, first: int, count: int) -> list[Part]:
    rows = sql.all(
        "SELECT number, checksum, data FROM parts WHERE blob = ? AND number >= ? AND number < ?"
        " ORDER BY number",
        (blob, first, first + count),
    )
    return list(map(Part._make, rows))


def only_parts(sql: Connection, ids: list[str]) -> dict[str, list[Part]]:
    """For blobs of one part, in one query."""
    query = f"SELECT blob, checksum, data FROM parts WHERE number = 0 AND blob IN ({marks(ids)})"
    return {id: [Part(0, *rest)] for id, *rest in sql.all(query, ids)} if ids else {}


def find(sql: Connection, sha256: str) -> Blob | None:
    query = "SELECT * FROM blobs WHERE fingerprint = ?"
    row = sql.one(query, (value_retention.fingerprint(sql, sha256),))
    return Blob._make(row) if row else None


def first_parts(sql: Connection, digests: list[str]) -> dict[str, tuple[str, AESGCM, Part]]:
    """In one query, the blob, cipher and first part of each value that the database has."""
    wanted = {value_retention.fingerprint(sql, sha256): sha256 for sha256 in digests}
    rows = sql.all(
        "SELECT fingerprint, b.id, wrapped, checksum, data FROM blobs b CROSS JOIN parts p"
        " WHERE p.blob = b.id AND number = 0 AND layout IS NULL"
        f" AND fingerprint IN ({marks(keys := list(wanted))})",
        keys,
    )
    return {
        wanted[found]: (blob, cipher, Part(0, checksum, data))
        for found, blob, wrapped, checksum, data in rows
        if (cipher := parts.unwrap(sql, wanted[found], wrapped))
    }


def lease(sql: Connection, now: datetime, blob: str, *, first: bool) -> None:
    """Start or extend an upload's hold on its staged parts."""
    due = micros(now + LEASE)
    if first:
        sql.run(
            "INSERT INTO blobs VALUES (?, 'staged', NULL, 0, 0, 0, ?, NULL, NULL, NULL)",
            (blob, due),
        )
    else:
        # Updating first locks the row, so the tick cannot take it between the check and the commit.
        sql.run("UPDATE blobs SET due = ? WHERE id = ? AND state = 'staged'", (due, blob))
        require_staged(sql, blob)


def require_staged(sql: Connection, blob: str) -> None:
    if not is_staged(sql, blob):
        raise Conflict("An upload stalled for over an hour and was removed. Write it again.")


def is_staged(sql: Connection, blob: str) -> bool:
    return sql.one("SELECT 1 FROM blobs WHERE id = ? AND state = 'staged'", (blob,)) is not None


def ask_equal(tx: Write, values: Sequence[Prepared]) -> Answer[None]:
    """Finds the new ones, and checks the small copies, so that `keep` need not ask for each."""
    sql = tx.sql
    wanted = {value_retention.fingerprint(sql, v.measure.sha256): v for v in values}
    small = [key for key, v in wanted.items() if parts.count(v.measure.size) == 1 and not v.staged]
    answer = sql.ask(
        "SELECT fingerprint, id, wrapped, checksum, data FROM blobs b LEFT JOIN parts p"
        " ON p.blob = b.id AND number = 0 AND state || '' = 'kept'"
        f" AND fingerprint IN ({marks([*small, 0])})"
        f" WHERE fingerprint IN ({marks(keys := list(wanted))})",
        [*small, b"", *keys],
    )

    def note() -> None:
        rows = answer()
        tx.unstored |= wanted.keys() - {row[0] for row in rows}
        for key, id, wrapped, checksum, data in rows:
            is_intact = data and key in wanted and parts.is_intact(id, Part(0, checksum, data))
            if is_intact and parts.unwrap(sql, wanted[key].measure.sha256, wrapped):
                tx.sound.add(key)

    return note


def keep(tx: Write, value: Prepared) -> bool:
    """Store a value, so that equal ones have one copy. True if its bytes wait for the bucket."""
    if value.blob is None:
        return False
    sql, measure, blob, spool = tx.sql, value.measure, value.blob, value.spool
    fingerprint = value_retention.fingerprint(sql, measure.sha256)
    query = "SELECT id, state, wrapped FROM blobs WHERE fingerprint = ?"
    if fingerprint in tx.sound and not value.staged:
        return False
    if fingerprint in tx.unstored:
        tx.unstored.remove(fingerprint)
    elif row := sql.one(query, (fingerprint,)):
        # Good bytes are never thrown away for damaged ones. A large copy cannot be checked under
        # the lock: one for the bucket was checked before, and any other is replaced unasked.
        equal, state, wrapped = row
        if state == "uploaded" or (value.staged and state == "spooled"):
            sound = equal != value.replaces
        else:
            fetch = partial(read_parts, sql, equal)
            sound = not value.staged and parts.is_sound(equal, measure.size, fetch)
        if sound and parts.unwrap(sql, measure.sha256, wrapped):
            return bool(state == "spooled")
        drop(tx, [fingerprint])
        spool = spool or state == "spooled"
    if value.staged:
        require_staged(sql, blob)
        sql.run("DELETE FROM blobs WHERE id = ?", (blob,))
    due = tx.now + HEAD_START if spool else None
    row = (blob, "spooled" if spool else "kept", fingerprint, measure.size, value.stored)
    _BLOBS.add(sql, (*row, int(spool), micros(due), parts.wrap(sql, measure.sha256, value.key)))
    for part in value.unsaved:
        _PARTS.add(sql, (blob, *part))
    if not (spool or value.staged):
        tx.sound.add(fingerprint)
    totals.add(sql, 1, measure.size, value.stored, value.stored)
    tx.arm(due)
    return spool


def drop(tx: Write, fingerprints: list[bytes]) -> None:
    """Make garbage of values whose last owners have gone."""
    query = (
        f"SELECT id, size, stored, state FROM blobs WHERE fingerprint IN ({marks(fingerprints)})"
    )
    for blob, size, stored, state in tx.sql.all(query, fingerprints) if fingerprints else ():
        discard(tx, blob)
        totals.add(tx.sql, -1, -size, -stored, 0 if state == "uploaded" else -stored)


def discard(tx: Write, blob: str) -> None:
    """Make a blob garbage, with any uploads of it that are in progress."""
    _discard(tx, "= ?", blob)


def _discard(tx: Write, which: str, subject: object) -> None:
    garbage = (
        "UPDATE blobs SET bucket = CASE WHEN state = 'spooled' THEN 0 ELSE bucket END, due = ?,"
        " state = 'garbage', fingerprint = NULL, copy_of = NULL, layout = NULL, wrapped = NULL"
    )
    for column in ("copy_of", "id"):
        tx.sql.run(f"{garbage} WHERE {column} {which}", (micros(tx.now), subject))
    tx.sound.clear()
    tx.arm(tx.now)


_OWNED_ALONE = f"FROM blobs WHERE fingerprint IN ({value_retention.OWNED_ALONE})"


def owned_alone(sql: Connection, token: int) -> list[int]:
    """The totals of the values that only this conversation owns: number and size come first."""
    return list(map(int, sql.all(f"SELECT {totals.SUMS} {_OWNED_ALONE}", (token,))[0]))


def erase(tx: Write, token: int, sums: list[int]) -> None:
    """Drop the values that only this conversation owns, given what `owned_alone` says of them."""
    count, size, stored, in_database = sums
    if count:
        _discard(tx, f"IN (SELECT id {_OWNED_ALONE})", token)
        totals.add(tx.sql, -count, -size, -stored, -in_database)


def abandon(tx: Write, staged: list[str]) -> bool:
    """Discard those of an upload's blobs that no event took. True if there is garbage now."""
    for blob in staged:
        if is_staged(tx.sql, blob):
            discard(tx, blob)
    return bool(garbage(tx.sql, bucket=False, limit=1))


def take_lapsed(tx: Write) -> None:
    now = micros(tx.now)
    for blob in _lapsed(tx.sql, tx.now, _SWEEP_BLOBS):
        # Checked again, because on a server the upload may be renewing beside this transaction.
        tx.sql.run("UPDATE blobs SET state = 'garbage' WHERE id = ? AND due <= ?", (blob, now))


def _lapsed(sql: Connection, now: datetime, limit: int) -> list[str]:
    query = "SELECT id FROM blobs WHERE state = 'staged' AND due <= ? ORDER BY due LIMIT ?"
    return [blob for (blob,) in sql.all(query, (micros(now), limit))]


def has_work(sql: Connection, now: datetime, *, bucket: bool) -> bool:
    """Whether the tick will find a blob to work on, judged by the rows and not an index alone."""
    if garbage(sql, bucket=bucket, limit=1):
        return True
    found = _lapsed(sql, now, 1)
    if bucket:
        query = "SELECT id FROM blobs WHERE state = 'spooled' AND due <= ? LIMIT 1"
        found += [blob for (blob,) in sql.all(query, (micros(now),))]
    query = "SELECT 1 FROM blobs WHERE id = ? AND due <= ?"
    return any(sql.one(query, (blob, micros(now))) for blob in found)


def garbage(sql: Connection, *, bucket: bool, limit: int = _SWEEP_BLOBS) -> list[tuple[str, int]]:
    """Ids and sizes. Garbage goes whatever its time, since the clock may have stepped back."""
    return sql.all(
        "SELECT id, size FROM blobs WHERE bucket = ? AND state = 'garbage' LIMIT ?",
        (int(bucket), limit),
    )


def delete_parts(sql: Connection, blob: str, room: int = _SWEEP_BYTES) -> int:
    """Delete up to about `room` bytes of a garbage blob, and return the room that is left."""
    rows = sql.all(
        "SELECT number, length(data) FROM parts WHERE blob = ? ORDER BY number LIMIT 1024", (blob,)
    )
    for number, size in rows:
        room -= max(size, _LEAST_BYTES)
        if room <= 0:
            sql.run("DELETE FROM parts WHERE blob = ? AND number <= ?", (blob, number))
            return 0
    delete(sql, blob)
    return room


def delete(sql: Connection, blob: str) -> None:
    sql.run("DELETE FROM parts WHERE blob = ?", (blob,))
    sql.run("DELETE FROM blobs WHERE id = ?", (blob,))


def sweep(tx: Write, room: int = _SWEEP_BYTES) -> bool:
    """Delete about `room` bytes of garbage, and one part at least. True if there was any."""
    found = garbage(tx.sql, bucket=False)
    for blob, size in found:
        # No need to ask for the parts of a small one. An upload that was abandoned has no size.
        if parts.count(size) == 1 and (cost := max(size, _LEAST_BYTES)) < room:
            delete(tx.sql, blob)
            room -= cost
        elif not (room := delete_parts(tx.sql, blob, room)):
            return True
    if found and set(found) <= set(garbage(tx.sql, bucket=False)):
        raise StoreCorrupt("The index of deleted values is damaged. Restore a backup.")
    return bool(found)


def next_due(sql: Connection, *, bucket: bool) -> datetime | None:
    query = "SELECT due FROM blobs WHERE bucket = ? AND due IS NOT NULL ORDER BY due LIMIT 1"
    return optional_moment(scalar(sql, query, (int(bucket),)))
