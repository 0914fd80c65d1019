"""Recovers from dead workers and unfinished uploads."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ebbstore.application.queue import submissions
from ebbstore.application.values.uploads import Uploads, ready
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.errors import StorageError, StoreClosed
from ebbstore.domain.records import ReconcileReport, SubmissionState
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.blobs import uploads
from ebbstore.infrastructure.blobs.bucket.interface import BucketDown
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database import settings
from ebbstore.projections import listings
from ebbstore.projections.view import micros

_BATCH = 100
_BAD_ROW = "bad row"
# Two seconds in all: after an outage, an owner may take over one to connect again.
_GRACE_COMMITS, _GRACE_PAUSE = 8, 0.25


@dataclass(frozen=True)
class Recovery:
    transactions: Transactions
    uploads: Uploads | None

    def reconcile(self) -> ReconcileReport:
        self.transactions.require_writable()
        outcomes = Counter(self._each(self.transactions.now(), "expired", submissions.reconcile))
        readiness = self.make_ready(only_due=False)
        return ReconcileReport(
            requeued=outcomes[SubmissionState.QUEUED],
            failed=outcomes[SubmissionState.FAILED],
            aborted=outcomes[SubmissionState.ABORTED],
            readied=readiness[True],
            errors=outcomes[_BAD_ROW] + readiness[_BAD_ROW],
        )

    def take_lapsed(self) -> Iterator[float]:
        """Take the leases that have run out, once their owners have had the chance to renew them.

        A lease also runs out while nobody can write. So the grace is counted in commits, which a
        stall cannot use up. The caller pauses for each yielded time.
        """
        now = self.transactions.now()
        lapsed = partial(listings.positions, name="expired", now=now, after=0, limit=1)
        for _ in range(_GRACE_COMMITS):
            if not self.transactions.read(lapsed):
                return
            self.transactions.write(lambda tx: settings.trial_write(tx.sql))
            yield _GRACE_PAUSE
        list(self._each(now, "expired", partial(submissions.reconcile, lapsed_by=now)))

    def make_ready(self, *, only_due: bool) -> Counter[object]:
        """`only_due` leaves alone the uploads that their writers may still be busy with."""
        now = self.transactions.now()
        if not self.uploads:  # a backup holds its values itself, so nothing is left to wait for
            return Counter(self._each(now, "unready", ready))
        readied = Counter[object]()
        if only_due and self.uploads.objects.bucket.backoff():
            return readied
        spooled = partial(
            uploads.spooled, due_by=micros(now) if only_due else LARGEST, limit=_BATCH
        )
        after = ""
        try:
            while page := self.transactions.read(partial(spooled, after=after)):
                for after in page:
                    readied[True] += self.uploads.upload(after)
        except BucketDown as error:
            logger.warning("Spooled values wait for the bucket. %s", error)
        return readied

    def _each(
        self, now: datetime, listing: listings.Listing, command: Callable[..., object]
    ) -> Iterator[object]:
        listed, after = partial(listings.positions, name=listing, now=now, limit=_BATCH), 0
        while page := self.transactions.read(partial(listed, after=after)):
            jobs = self.transactions.write_each([partial(command, position=p) for p in page])
            for after, job in zip(page, jobs, strict=True):
                if isinstance(job.error, StorageError | StoreClosed):
                    raise job.error
                if job.error:
                    logger.error("Could not reconcile position %d", after, exc_info=job.error)
                yield _BAD_ROW if job.error else job.value
