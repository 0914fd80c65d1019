"""The objects that format 1 left unencrypted in a bucket."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from ebbstore.application.progress import Progress
from ebbstore.application.values.staging import Staging
from ebbstore.application.values.uploads import Uploads
from ebbstore.domain.errors import ValueCorrupt
from ebbstore.domain.refs import Measure
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.blobs import parts
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.bucket.marker import NOT_ORIGINAL
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database import settings
from ebbstore.infrastructure.format1 import sidecars as old_blobs

UNENCRYPTED = "has_unsealed_objects"
_BATCH = 16


@dataclass
class OldObjects:
    """Encrypts what format 1 uploaded: it stores each value anew, and deletes its old objects."""

    uploads: Uploads
    staging: Callable[[], Staging]
    _after: str = ""
    _is_stuck: bool = False  # what is left needs a person: it is damaged, or this is a copy

    @property
    def may_remain(self) -> bool:
        return bool(self.uploads.transactions.database.settings.get(UNENCRYPTED))

    def next_try(self, now: datetime) -> datetime | None:
        if self._is_stuck or not self.may_remain:
            return None
        return now + timedelta(seconds=self.uploads.objects.bucket.backoff())

    def encrypt_all(self, progress: Progress) -> None:
        if self.may_remain:
            self._after, done = "", 0
            total = self.uploads.transactions.read(old_blobs.count_unencrypted)
            while encrypted := self.encrypt_some():
                progress("objects", done := done + encrypted, total)

    def encrypt_some(self) -> int:
        """A copy of the database leaves them alone, since they are the original's."""
        if not self.may_remain:
            return 0
        was_stuck, self._is_stuck = self._is_stuck, not self.uploads.objects.marker.is_original()
        if self._is_stuck:
            if not was_stuck:
                logger.warning("The objects from format 1 are not encrypted yet. %s", NOT_ORIGINAL)
            return 0
        read = self.uploads.transactions.read
        found = read(partial(old_blobs.unencrypted, after=self._after, limit=_BATCH))
        for blob in found:
            try:
                self._encrypt(blob)
            except ValueCorrupt as error:
                # It is no damage if the value has gone, or another process has encrypted it.
                if blob in read(partial(old_blobs.unencrypted, after=self._after, limit=1)):
                    logger.error("An object was left as it is. %s", error)
            self._after = blob.id
        if not found:
            self._finish()
        return len(found)

    def _finish(self) -> None:
        transactions = self.uploads.transactions
        pending = self.uploads.delete_all_garbage()
        if transactions.read(old_blobs.count_unencrypted) + len(pending):
            self._is_stuck = not self.uploads.objects.bucket.backoff()
        else:
            transactions.write(lambda tx: settings.put(tx.sql, **{UNENCRYPTED: ""}))
            transactions.database.settings[UNENCRYPTED] = ""

    def _encrypt(self, blob: blobs.Blob) -> None:
        def pieces() -> Iterator[bytes]:
            get = partial(self.uploads.objects.get, blob.id, blob.layout or b"")
            for run in parts.checked_runs(blob.id, blob.size, get):
                yield from (parts.unpack(blob.id, blob.size, blob.id, None, part) for part in run)

        def replace(tx: Transaction) -> None:
            current = blobs.find(tx.sql, value.measure.sha256)
            if current and current.id == blob.id:  # else it has gone, or been encrypted, meanwhile
                blobs.keep(tx, value)

        staging = self.staging()
        try:
            value = staging.add_pieces(Measure("bytes"), pieces())
            value.spool, value.replaces = True, blob.id
            self.uploads.transactions.write(replace)
        finally:
            staging.discard()
        self.uploads.upload_new([value])
