"""Encrypts the sidecars of a format 1 store, as they are: none is decompressed."""

from collections.abc import Callable, Iterator

from ebbstore.domain.entry import ValueEvent
from ebbstore.domain.event import Event
from ebbstore.domain.refs import is_inline
from ebbstore.infrastructure.blobs import parts, table, totals
from ebbstore.infrastructure.blobs.parts import Part
from ebbstore.infrastructure.database import tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.encryption import AESGCM, derive, new_key
from ebbstore.projections import value_retention
from ebbstore.projections.view import scalar

_KEYLESS = "wrapped IS NULL AND state IN ('kept', 'spooled')"
_UNENCRYPTED = "FROM blobs WHERE state = 'uploaded' AND wrapped IS NULL"


class Encrypting:
    """Only events have the digests that wrap a key, so a pass over the log gives the keys."""

    def __init__(self, sql: Connection) -> None:
        self._sql = sql
        self._secret = new_key()  # gives each blob's key twice, with no table in memory

    def give_keys(self, event: Event) -> None:
        sql = self._sql
        for ref in event.refs() if isinstance(event, ValueEvent) else ():
            if not is_inline(ref.kind, ref.size):
                fingerprint = value_retention.fingerprint(sql, ref.sha256)
                wrapped = parts.wrap(sql, ref.sha256, derive(self._secret, fingerprint))
                statement = f"UPDATE blobs SET wrapped = ? WHERE fingerprint = ? AND {_KEYLESS}"
                sql.run(statement, (wrapped, fingerprint))

    def encrypted(
        self, blob: table.Blob, fetch: Callable[[int, int], list[Part]], first: int, count: int
    ) -> list[Part]:
        """A damaged part is left out, and so is found missing."""
        assert blob.fingerprint
        cipher = AESGCM(derive(self._secret, blob.fingerprint))
        sound = [part for part in fetch(first, count) if parts.is_intact(blob.id, part)]
        return [parts.encrypt_part(blob.id, cipher, part.number, part.data) for part in sound]

    def carry_over(self) -> Iterator[None]:
        """Yields after each owned blob. The parts of unfinished uploads and garbage stay behind."""
        sql = self._sql
        sql.run("UPDATE blobs SET state = 'garbage', copy_of = NULL WHERE state = 'staged'")
        for page in tables.pages(sql, "blobs", ("id",), 64):
            for blob in map(table.Blob._make, page):
                if blob.wrapped:
                    self._carry(blob)
                if blob.fingerprint:
                    yield
        totals.recount(sql)

    def _carry(self, blob: table.Blob) -> None:
        def fetch(first: int, count: int) -> list[Part]:
            query = (
                "SELECT number, checksum, data FROM old_parts"
                " WHERE blob = ? AND number >= ? AND number < ? ORDER BY number"
            )
            return self._sql.map(Part._make, query, (blob.id, first, first + count))

        stored = 0
        for first in range(0, parts.count(blob.size), parts.RUN):
            table.insert_parts(
                self._sql, blob.id, run := self.encrypted(blob, fetch, first, parts.RUN)
            )
            stored += sum(len(part.data) for part in run)
        self._sql.run("UPDATE blobs SET stored = ? WHERE id = ?", (stored, blob.id))


def unencrypted(sql: Connection, after: str, limit: int) -> list[table.Blob]:
    """The blobs whose objects are still as format 1 uploaded them."""
    query = f"SELECT * {_UNENCRYPTED} AND id > ? ORDER BY id LIMIT ?"
    return sql.map(table.Blob._make, query, (after, limit))


def count_unencrypted(sql: Connection) -> int:
    return int(scalar(sql, f"SELECT count(*) {_UNENCRYPTED}"))
