"""Copies the owned sidecars into a new store, still encrypted, sharing no object."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from ebbstore.domain.errors import ValueCorrupt
from ebbstore.domain.event import Event
from ebbstore.domain.submission_events import SubmissionAdmitted
from ebbstore.infrastructure.blobs import parts, table
from ebbstore.infrastructure.blobs.bucket.interface import BucketDown
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.blobs.table import Blob
from ebbstore.infrastructure.blobs.uploads import is_for_bucket
from ebbstore.infrastructure.database import settings, tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.format1.sidecars import Encrypting
from ebbstore.projections.view import marks

_Fetch: TypeAlias = Callable[[int, int], list[parts.Part]]


class Copying:
    """Until a blob's bytes have come, its row has `copy_of` set, and the source's layout."""

    def __init__(self, out: Connection, objects: Objects | None) -> None:
        self._out, self._objects = out, objects
        self._encrypting = Encrypting(out)  # for objects that are still as format 1 uploaded them
        self.done = 0  # how many of the last snapshot's blobs have their bytes

    def from_database(
        self, sql: Connection, spool_due: Callable[[Blob], int | None]
    ) -> Iterator[None]:
        """Yields after each. Bytes that came for an earlier snapshot are kept.

        `spool_due` gives a time for each blob whose upload must be left to the new store.
        """
        self._out.run("UPDATE blobs SET fingerprint = NULL")
        self.done = 0
        for blob, fetch in self._wanted(sql):
            if fetch is None:
                self.done += 1
            elif blob.state == "uploaded":
                self._begin(blob, bucket=bool(self._objects), due=None)
            else:
                due = spool_due(blob) if self._objects and blob.size else None
                is_large = bool(self._objects) and is_for_bucket(blob.size, attached=False)
                begun = self._begin(blob, bucket=is_large or due is not None, due=due)
                self._receive(begun, fetch)
                self.done += 1
            yield

    def from_bucket(self, source: Objects) -> Iterator[str | None]:
        """Yields after each: its id if it was missing or damaged."""
        for blob in _blobs(self._out):
            if blob.fingerprint and blob.copy_of:
                get: _Fetch = partial(source.get, blob.id, blob.layout or b"")
                try:
                    self._receive(
                        blob,
                        get if blob.wrapped else partial(self._encrypting.encrypted, blob, get),
                    )
                except ValueCorrupt:
                    yield blob.id
                else:
                    self.done += 1
                    yield None

    def drop_unowned(self) -> None:
        for blob in _blobs(self._out):
            if blob.fingerprint is None:
                self._drop(blob)

    def meet(self, event: Event) -> None:
        """Call it for the whole log. Only events have digests, and say what is an attachment."""
        self._encrypting.give_keys(event)
        for ref in (
            event.refs()[1:] if self._objects and isinstance(event, SubmissionAdmitted) else ()
        ):
            blob = is_for_bucket(ref.size, attached=True) and table.find(self._out, ref.sha256)
            if blob and not blob.bucket:
                self._receive(
                    blob._replace(bucket=1), partial(table.read_parts, self._out, blob.id)
                )
                self._out.run("DELETE FROM parts WHERE blob = ?", (blob.id,))

    def finish(self) -> None:
        self._out.run("UPDATE blobs SET state = 'uploaded' WHERE layout IS NOT NULL")
        if self._out.one("SELECT 1 FROM blobs WHERE state = 'uploaded' LIMIT 1"):
            settings.put(self._out, has_shed="yes")

    def _wanted(self, sql: Connection) -> Iterator[tuple[Blob, _Fetch | None]]:
        """Each owned blob, with the way to its bytes unless they have come already."""
        owned = (blob for blob in _blobs(sql) if blob.fingerprint is not None)
        for group in parts.groups(owned, lambda blob: max(blob.size, table.LEAST_IN_A_GROUP)):
            taken = self._take_up(group)
            small = [b.id for b in group if b.id not in taken and parts.count(b.size) == 1]
            read = partial(_read, sql, table.only_parts(sql, small))
            yield from ((b, None if b.id in taken else partial(read, b.id)) for b in group)

    def _take_up(self, group: list[Blob]) -> set[str]:
        """Takes up the whole copies from an earlier snapshot, and drops partial ones."""
        fingerprints, taken = {blob.id: blob.fingerprint for blob in group}, set()
        query = f"SELECT * FROM blobs WHERE id IN ({marks(group)})"
        for earlier in self._out.map(Blob._make, query, list(fingerprints)):
            if earlier.copy_of:
                self._drop(earlier)
            else:
                update = "UPDATE blobs SET fingerprint = ? WHERE id = ?"
                self._out.run(update, (fingerprints[earlier.id], earlier.id))
                taken.add(earlier.id)
        return taken

    def _begin(self, blob: Blob, *, bucket: bool, due: int | None) -> Blob:
        state = "kept" if due is None else "spooled"
        row = blob._replace(state=state, bucket=int(bucket), due=due, copy_of=blob.id)
        tables.insert(self._out, "blobs", [row])
        return row

    def _receive(self, blob: Blob, fetch: _Fetch) -> None:
        objects = self._objects if blob.state == "kept" and blob.bucket else None
        layout, stored = b"", 0
        for run in parts.checked_runs(blob.id, blob.size, fetch):
            stored += sum(len(part.data) for part in run)
            if not objects:
                table.insert_parts(self._out, blob.id, run)
            elif placed := objects.put(blob.id, run):
                layout += placed
            else:
                raise BucketDown(f"The bucket {objects.bucket.url} gave back other bytes.")
        self._out.run(
            "UPDATE blobs SET copy_of = NULL, bucket = ?, stored = ?, layout = ? WHERE id = ?",
            (blob.bucket, stored, layout or None, blob.id),
        )

    def _drop(self, blob: Blob) -> None:
        if self._objects and blob.bucket:
            self._objects.delete([(blob.id, blob.size)])
        table.delete(self._out, blob.id)


def _read(
    sql: Connection, ahead: dict[str, list[parts.Part]], blob: str, first: int, count: int
) -> list[parts.Part]:
    return ahead.pop(blob, None) or table.read_parts(sql, blob, first, count)


def _blobs(sql: Connection) -> Iterator[Blob]:
    for page in tables.pages(sql, "blobs", ("id",), 64):
        yield from map(Blob._make, page)
