"""Moves spooled values to the bucket, and deletes the objects of garbage."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from ebbstore.application.values import sweeping
from ebbstore.domain.errors import ValueCorrupt
from ebbstore.domain.records import SubmissionState as State
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure import logger, new_id
from ebbstore.infrastructure.blobs import parts, uploads
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.bucket import old_versions
from ebbstore.infrastructure.blobs.bucket.interface import BucketDown
from ebbstore.infrastructure.blobs.bucket.marker import NOT_ORIGINAL
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections import value_retention
from ebbstore.projections.view import micros

_PER_TICK = 16


@dataclass(frozen=True)
class Uploads:
    transactions: Transactions
    objects: Objects

    def next_due(self, sql: Connection, now: datetime) -> datetime | None:
        due, backoff = blobs.next_due(sql, bucket=True), self.objects.bucket.backoff()
        return max(due, now + timedelta(seconds=backoff)) if due and backoff else due

    def tick(self) -> None:
        # Each is tried, since a bucket may refuse deletions alone, or be full and refuse uploads.
        for work in (self._delete_garbage, self._upload_due):
            try:
                work()
            except BucketDown as error:
                logger.warning("The tick will try the bucket again. %s", error)

    def check_duplicates(self, values: Sequence[Prepared]) -> None:
        """Mark each value whose stored equal is damaged or out of reach, so that it replaces it."""
        new = [value for value in values if value.blob]
        for value, blob in zip(new, self._stored(new), strict=True):
            if blob and blob.state != "kept" and not self._reads_back(blob):
                value.replaces = blob.id

    def upload_new(self, values: Sequence[Prepared]) -> None:
        """Upload what a write has just spooled. It is already durable, so this never fails it."""
        leaving = [value for value in values if value.spool]
        if not leaving or self.objects.bucket.is_avoided():
            return
        try:
            for id in {b.id: None for b in self._stored(leaving) if b and b.state == "spooled"}:
                self.upload(id)
            if any(value.replaces for value in leaving):
                self._delete_garbage()
        except Exception as error:
            logger.warning("Values stay spooled for now. %s", error)

    def upload(self, source: str) -> int:
        """Upload and check one blob, and drop its spool. Returns how many that made ready."""
        target, write = new_id(), self.transactions.write
        self.objects.marker.establish()
        if (size := write(lambda tx: uploads.begin(tx, source, target))) is None:
            return 0
        layout = self._copy(source, target, size)

        def finish(tx: Transaction) -> int:
            fingerprint = uploads.finish(tx, source, target, size, layout)
            owners = value_retention.attached_to(tx.sql, fingerprint) if fingerprint else ()
            return sum(ready(tx, position) for position in owners)

        readied = write(finish)
        sweeping.sweep(self.transactions, steps=0 if size < 2**20 else None, trim=False)
        return readied

    def adopt(self) -> None:
        """Make this database the original, and have the tick delete what it kept as a copy."""
        self.objects.marker.adopt()
        self.transactions.write(lambda tx: uploads.schedule_garbage(tx, tx.now))

    def delete_all_garbage(self) -> tuple[str, ...]:
        """Returns the reasons why some objects remain, if any do."""
        try:
            while self._delete_garbage():
                pass
            is_withheld = self.has_garbage() and not self.objects.marker.is_original()
            return (*([NOT_ORIGINAL] if is_withheld else []), *old_versions.pending(self.objects))
        except BucketDown as error:
            logger.warning("Erased objects will be deleted when the bucket returns. %s", error)
            return (f"The tick will delete objects when the bucket returns. {error}",)

    def has_garbage(self) -> bool:
        return bool(self.transactions.read(partial(blobs.garbage, bucket=True, limit=1)))

    def _stored(self, values: Sequence[Prepared]) -> list[blobs.Blob | None]:
        digests = [value.measure.sha256 for value in values]
        return self.transactions.read(lambda sql: [blobs.find(sql, each) for each in digests])

    def _read_parts(self, blob: str, first: int, count: int) -> list[parts.Part]:
        return self.transactions.read(lambda sql: blobs.read_parts(sql, blob, first, count))

    def _reads_back(self, blob: blobs.Blob) -> bool:
        objects, fetch = self.objects, partial(self._read_parts, blob.id)
        try:
            if blob.layout:
                # A copy needs an object of its own, since the original may delete this one.
                if objects.bucket.is_avoided() or not objects.marker.is_original():
                    return False
                fetch = partial(objects.get, blob.id, blob.layout)
            return parts.is_sound(blob.id, blob.size, fetch)
        except BucketDown:
            return False

    def _copy(self, source: str, target: str, size: int) -> bytes | None:
        """The layout of the uploaded copy, or None if the source has gone or is damaged."""

        def fetch(first: int, count: int) -> list[parts.Part]:
            if first and not self.transactions.write(lambda tx: uploads.renew(tx, source, target)):
                return []
            return self._read_parts(source, first, count)

        layout = b""
        try:
            for run in parts.checked_runs(source, size, fetch):
                moved = [parts.Part(n, parts.checksum(target, n, data), data) for n, _, data in run]
                if placed := self.objects.put(target, moved):
                    layout += placed
                elif self.transactions.read(lambda sql: uploads.is_current(sql, source, target)):
                    raise BucketDown(f"The bucket {self.objects.bucket.url} gave back other bytes.")
                else:
                    return None  # it expired or was erased, and the object was deleted meanwhile
        except ValueCorrupt:
            return None
        return layout

    def _upload_due(self) -> None:
        due_by = micros(self.transactions.now())
        for blob in self.transactions.read(lambda sql: uploads.spooled(sql, "", due_by, _PER_TICK)):
            self.upload(blob)

    def _delete_garbage(self) -> bool:
        """Delete one batch of objects. True if it did."""
        if not (found := self.transactions.read(partial(blobs.garbage, bucket=True))):
            return False
        self.objects.marker.establish()
        if not self.objects.marker.is_original():  # asked each time, as another may be adopted
            self._withhold()
            return False
        try:
            self._delete(found)
        except BucketDown:
            if len(found) == 1:
                raise
            # In a new order each time, so that one that cannot be deleted shields no other.
            for each in random.sample(found, len(found)):
                self._delete([each])
        return True

    def _withhold(self) -> None:
        if self.transactions.read(uploads.has_due_garbage):
            logger.warning(NOT_ORIGINAL)
            self.transactions.write(lambda tx: uploads.schedule_garbage(tx, None))
            if self.objects.marker.is_original():  # adopted meanwhile
                self.transactions.write(lambda tx: uploads.schedule_garbage(tx, tx.now))

    def _delete(self, garbage: list[tuple[str, int]]) -> None:
        old_versions.remember(self.objects, garbage)
        self.objects.delete(garbage)
        old_versions.prune(self.objects)  # while the garbage is still due, so the tick would retry
        self.transactions.write(lambda tx: uploads.forget(tx, [blob for blob, _ in garbage]))


def is_spooled(tx: Transaction, submission: Submission) -> bool:
    found = [blobs.find(tx.sql, ref.sha256) for ref in submission.origin.attachments]
    return any(blob and blob.state == "spooled" for blob in found)


def ready(tx: Transaction, position: int) -> bool:
    """Make a submission ready, if none of its attachments still waits for the bucket."""
    submission = tx.repository.submission(position)
    if submission is None or submission.state is not State.UNREADY or is_spooled(tx, submission):
        return False
    submission.ready(tx.now)
    tx.save(submission)
    return True
