"""Recovers from dead workers and unfinished uploads."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.errors import StorageError, StoreClosed
from ebbstore.domain.records import ReconcileReport, SubmissionState
from ebbstore.infrastructure import shed, submissions
from ebbstore.infrastructure.bucket import BucketDown
from ebbstore.projections import queue
from ebbstore.projections.view import micros

if TYPE_CHECKING:
    from ebbstore.infrastructure.engine import Engine

T = TypeVar("T")
_BATCH = 100
_BAD_ROW = "bad row"

logger = logging.getLogger("ebbstore")


def reconcile(
    engine: "Engine", now: datetime | None = None, *, patient: bool = False
) -> ReconcileReport:
    """`patient` leaves alone the uploads that their writers may still be busy with."""
    engine.require_writable()
    now = now or engine.now()
    outcomes = Counter(_each(engine, now, "expired", submissions.reconcile))
    readied = _upload(engine, patient) if engine.bucket else 0
    # A backup holds its values itself, so there an unready submission waits for nothing.
    readiness = Counter(() if engine.bucket else _each(engine, now, "unready", submissions.ready))
    return ReconcileReport(
        requeued=outcomes[SubmissionState.QUEUED],
        failed=outcomes[SubmissionState.FAILED],
        aborted=outcomes[SubmissionState.ABORTED],
        readied=readied + readiness[True],
        errors=outcomes[_BAD_ROW] + readiness[_BAD_ROW],
    )


def _each(
    engine: "Engine", now: datetime, listing: queue.Listing, command: Callable[..., T]
) -> Iterator[T | str]:
    after = 0
    while page := engine.read(
        partial(queue.positions, name=listing, now=now, after=after, limit=_BATCH)
    ):
        jobs = engine.write_each([partial(command, position=position) for position in page])
        for position, job in zip(page, jobs, strict=True):
            if isinstance(job.error, StorageError | StoreClosed):
                raise job.error
            if job.error:
                logger.error("Could not reconcile position %d", position, exc_info=job.error)
            yield _BAD_ROW if job.error else job.value
        after = page[-1]


def _upload(engine: "Engine", patient: bool) -> int:
    readied, after = 0, ""
    if patient and engine.objects.bucket.rest():
        return readied
    due_by = micros(engine.now()) if patient else LARGEST
    try:
        while page := engine.read(partial(shed.spooled, after=after, due_by=due_by, limit=_BATCH)):
            for blob in page:
                readied += shed.upload(engine, blob)
            after = page[-1]
    except BucketDown as error:
        logger.warning("Spooled values wait for the bucket. %s", error)
    return readied
