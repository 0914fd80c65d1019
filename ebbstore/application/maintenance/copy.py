"""Copies a live store, from any database and bucket, into a new one. A backup is such a copy."""

from contextlib import closing
from functools import partial

from ebbstore.application.maintenance.migration import migrate
from ebbstore.application.maintenance.rebuild import rebuild_views
from ebbstore.application.maintenance.verify import verify
from ebbstore.application.progress import Access, Progress, guarded
from ebbstore.application.values.reading import Values
from ebbstore.domain.errors import StorageError, ValueCorrupt, ValueMissing
from ebbstore.infrastructure.blobs import totals
from ebbstore.infrastructure.blobs.bucket.interface import Bucket
from ebbstore.infrastructure.blobs.bucket.new_folder import NewFolder
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.blobs.table import Blob
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.copying import Copying
from ebbstore.infrastructure.database.interface import Connection, NewStore
from ebbstore.infrastructure.eventlog import log, purges
from ebbstore.projections import listings, value_retention
from ebbstore.projections.view import micros

_TRIES = 5


def copy(
    source: Values, target: NewStore, bucket: Bucket | None, operation: str, progress: Progress
) -> None:
    """`operation` is what messages call it."""
    progress = guarded(progress, source.transactions.database, operation, Access.MAINTAIN)
    progress = guarded(progress, target, operation, Access.READ)
    target.keyring = source.transactions.database.keyring.copy()
    objects = Objects(bucket, target) if bucket else None
    folder = None
    try:
        with closing(target):
            target.open(partial(migrate, values=bucket.url if bucket else None))
            if folder := NewFolder(objects) if objects else None:
                target.write(folder.begin)
            seal = target.write(_Filling(source, objects, progress).fill)
            # Whoever rotates backups, or retires the source, must not be left with a bad copy.
            copied = Values(Transactions(target, source.now, read_only=True), objects, source.now)
            found = verify(copied, None, seal, lambda name, *n: progress(f"copy's {name}", *n))
            for problem in found.problems:
                raise ValueCorrupt(
                    f"The store is damaged: {problem.detail}. No {operation} was made."
                )
            if folder:
                folder.finish()
            target.publish()
            if folder:
                folder.claim()
    except OSError as error:
        reason = error.strerror or error
        raise StorageError(f"Cannot write the {operation} {target.name}: {reason}.") from error
    finally:
        if folder and not target.may_be_published:
            folder.remove()


class _Filling:
    def __init__(self, source: Values, objects: Objects | None, progress: Progress) -> None:
        self._source, self._objects, self._progress = source, objects, progress
        self._snapshots = self._total = 0

    def fill(self, out: Connection) -> str:
        """Returns the source's seal at the moment that was copied."""
        source, blobs = self._source, Copying(out, self._objects)
        # Objects are outside the snapshot. If one goes before it is fetched, a later snapshot no
        # longer needs it, and the objects fetched so far are kept.
        for _ in range(_TRIES):
            seal, lost = source.transactions.read(partial(self._snapshot, out, blobs)), None
            for missing in blobs.from_bucket(source.objects) if source.objects else ():
                lost = missing or lost
                self._progress("values", blobs.done, self._total)
            if not lost:
                break
        else:
            raise ValueMissing(f"The bucket has no sound copy of {lost}. Run `ebbstore verify`.")
        if self._snapshots > 1:  # a server keeps the old rows of keys that were erased in between
            purges.add_whole_store(out)
            blobs.drop_unowned()
        rebuild_views(out, self._progress, blobs.meet)
        blobs.finish()
        totals.recount(out)
        return seal

    def _snapshot(self, out: Connection, blobs: Copying, sql: Connection) -> str:
        self._snapshots += 1
        end = log.end(sql)
        for position in log.copy(sql, out):
            self._progress("log", position, end.position)
        segments.copy(sql, out)
        self._total = totals.usage(sql).blobs
        for _ in blobs.from_database(sql, partial(self._spool_due, sql)):
            self._progress("values", blobs.done, self._total)
        return f"{end.position}:{end.link.hex()}"

    def _spool_due(self, sql: Connection, blob: Blob) -> int | None:
        """An upload is what makes a submission ready, also one that came by way of a backup."""
        if blob.state == "spooled":
            return blob.due
        now = self._source.now()
        for position in value_retention.attached_to(sql, blob.fingerprint or b""):
            if listings.positions(sql, "unready", now, position - 1, 1) == [position]:
                return micros(now)
        return None
