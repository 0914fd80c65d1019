"""The tick: one bounded batch of whatever is due."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ebbstore.application.queue import submissions
from ebbstore.application.retention import pending_erasures
from ebbstore.application.retention.erasure import Erasure
from ebbstore.application.retention.merging import Merging
from ebbstore.application.runs import scheduling
from ebbstore.application.streams import keeping, lifecycle
from ebbstore.application.values import deadlines, sweeping
from ebbstore.application.values.old_objects import OldObjects
from ebbstore.application.values.staging import Staging
from ebbstore.application.values.uploads import Uploads
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.domain.policies import Limits
from ebbstore.domain.records import TickReport
from ebbstore.domain.retention import ValueLifetime
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.blobs.bucket.interface import BucketDown
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import REBUILD_OR_RESTORE, Connection, DiskFull
from ebbstore.infrastructure.eventlog import purges
from ebbstore.projections import conversations, queue, schedules, stream_retention, value_retention
from ebbstore.projections.view import slices

T = TypeVar("T")
_Expiring: TypeAlias = Callable[[Transaction, list[Any]], int | None]

BATCH = 256
_PER_COMMIT = 32
_SWEEP_STEPS = 64


@dataclass(frozen=True)
class Tick:
    transactions: Transactions
    staging: Callable[[], Staging]
    erasure: Erasure
    merging: Merging
    uploads: Uploads | None
    old_objects: OldObjects | None
    limits: Limits

    def next_due(self) -> datetime | None:
        def earliest(sql: Connection) -> datetime | None:
            now = self.transactions.now()
            times = (
                value_retention.next_due(sql),
                stream_retention.next_due(sql),
                queue.next_due(sql),
                schedules.next_due(sql),
                conversations.next_due(sql),
                blobs.next_due(sql, bucket=False),
                self.uploads.next_due(sql, now) if self.uploads else None,
                self.erasure.next_due(sql, now),
            )
            return min(filter(None, times), default=None)

        return self.transactions.read(earliest)

    def next_work(self) -> datetime | None:
        """For the scheduler: the next deadline, or now if there is enough to merge."""
        now = self.transactions.now()
        if self.merging.is_worthwhile():
            return now
        encrypting = self.old_objects.next_try(now) if self.old_objects else None
        return min(filter(None, (self.next_due(), encrypting)), default=None)

    def scheduled_tick(self) -> TickReport:
        return self.tick(merge=self.merging.is_worthwhile())

    def tick(self, *, merge: bool = True) -> TickReport:
        """A damaged row does not hold back the others. Its error is raised when they are done."""
        read, now = self.transactions.read, self.transactions.now()
        errors: list[BaseException] = []

        def attempt(step: Callable[..., T], *args: object) -> T | None:
            try:
                return step(*args)
            except Exception as error:
                errors.append(error)
                return None

        def run(command: _Expiring, subjects: Sequence[Any]) -> int:
            return sum(self._run(command, some, errors) for some in slices(subjects, _PER_COMMIT))

        errors.extend(attempt(self._release_due, now) or [])
        for schedule in attempt(read, partial(scheduling.due, now=now, limit=BATCH)) or []:
            attempt(scheduling.fire, self.transactions, self.staging, self.limits, schedule)
        due_streams = attempt(read, lambda sql: stream_retention.due(sql, now, BATCH)) or []
        unfinished = self._without_message(due_streams) if due_streams else []
        run(lifecycle.review, unfinished)
        for id in unfinished:
            attempt(self.salvage, id)
        swept = run(lifecycle.expire_chunks, due_streams)
        due_values = attempt(read, lambda sql: value_retention.due(sql, now, BATCH)) or []
        expired = run(_expire_values, list(dict.fromkeys(due_values)))
        idle = attempt(read, partial(pending_erasures.due, now=now)) or []
        erased = sum(bool(attempt(self.erasure.erase_if_over, name)) for name in idle)
        if due_streams or due_values or attempt(self._is_untidy) is not False:
            attempt(self.transactions.reclaim, blobs.take_lapsed)
            attempt(sweeping.sweep, self.transactions, _SWEEP_STEPS)
            attempt(self.erasure.resume)
            if self.uploads:
                attempt(self.uploads.tick)
        if more := bool(attempt(self._is_due)):
            attempt(read, self._require_work)
        upkeep = any([merge and attempt(self.merging.run), attempt(self._encrypt_old_objects)])
        for error in errors:
            # What found no room is still due, and the next tick has the room that this one made.
            if not (isinstance(error, DiskFull) and more and (expired or swept)):
                raise error
        return TickReport(expired, swept, more or upkeep, erased)

    def salvage_all(self, conversation: str) -> None:
        """Chunks are not copied, so an interrupted stream needs its message before a fork."""

        def find(sql: Connection) -> list[str]:
            found = Repository(sql).conversation(conversation)
            found.require_writable()
            return stream_retention.without_message(sql, found.token)

        for id in self.transactions.read(find):
            self.salvage(id)

    def salvage(self, id: str) -> None:
        """Join an interrupted stream's chunks into its message, outside the write lock."""
        stream = self.transactions.read(lambda sql: Repository(sql).find(id))
        if stream is None or not stream.needs_salvage:
            return
        staging = self.staging()
        try:
            source = self.transactions, stream.origin, stream.chunk_count
            pages = partial(keeping.stored, *source, salvaging=True)
            kept = keeping.prepare(staging, stream.origin, pages)
            if self.uploads:
                self.uploads.check_duplicates(kept)
            self.transactions.write(lambda tx: lifecycle.salvage(tx, id, kept))
        finally:
            staging.discard()

    def _run(self, command: _Expiring, subjects: list[Any], errors: list[BaseException]) -> int:
        """Together, since on a server each read is a round trip with the log locked."""
        with suppress(Exception):  # it comes again below, for its own subject alone
            return self.transactions.write(partial(_on, command, subjects))
        jobs = self.transactions.write_each([partial(_on, command, [each]) for each in subjects])
        done = 0
        for subject, job in zip(subjects, jobs, strict=True):
            try:
                if isinstance(job.error, DiskFull) and command is not lifecycle.review:
                    done += self._expire_on_full_disk(command, [subject])
                else:
                    done += job.result()
            except Exception as error:
                errors.append(error)
        return done

    def _without_message(self, ids: list[str]) -> list[str]:
        """All of them if one is damaged, so that each meets only its own fault."""
        with suppress(Exception):
            found = self.transactions.read(lambda sql: Repository(sql).find_many(ids, "stream"))
            return [stream.id for stream in found if not stream.kept]
        return ids

    def _release_due(self, now: datetime) -> list[StoreCorrupt]:
        due = self.transactions.read(queue.next_due)
        return self.transactions.write(submissions.release_all_due) if due and due <= now else []

    def _expire_on_full_disk(self, command: _Expiring, subject: list[Any]) -> int:
        """An expiry takes room before it gives any, so each is followed through before the next."""
        reclaim, expire = self.transactions.reclaim, partial(_on, command, subject)
        if command is lifecycle.expire_chunks:
            with suppress(DiskFull):
                return reclaim(expire)
            # Deleting all of a long stream's chunks at once takes more room than the reserve has.
            while reclaim(partial(_on, lifecycle.delete_some_chunks, subject)):
                pass
        done = reclaim(expire)
        sweeping.sweep(self.transactions)
        return done

    def _encrypt_old_objects(self) -> int:
        with suppress(BucketDown):
            return self.old_objects.encrypt_some() if self.old_objects else 0
        return 0

    def _is_due(self) -> bool:
        due = self.next_due()
        return due is not None and due <= self.transactions.now()

    def _is_untidy(self) -> bool:
        return self._is_due() or self.transactions.read(purges.any_pending)

    def _require_work(self, sql: Connection) -> None:
        """A deadline that has passed with no work behind it would keep the tick going for ever."""
        now = self.transactions.now()

        def has_passed(deadline: datetime | None) -> bool:
            return deadline is not None and deadline <= now

        if has_passed(value_retention.next_due(sql)) and not any(
            _any_due(value_retention.lifetimes(sql, entry), now)
            for entry in value_retention.due(sql, now, 1)
        ):
            raise StoreCorrupt(f"The deadlines of values are damaged. {REBUILD_OR_RESTORE}")
        if has_passed(stream_retention.next_due(sql)) and not any(
            _stream_has_work(sql, id, now) for id in stream_retention.due(sql, now, 1)
        ):
            raise StoreCorrupt(f"The deadlines of streams are damaged. {REBUILD_OR_RESTORE}")
        for bucket in {False, bool(self.uploads)}:
            due = has_passed(blobs.next_due(sql, bucket=bucket))
            if due and not blobs.has_work(sql, now, bucket=bucket):
                raise StoreCorrupt("The deadlines of uploads are damaged. Restore a backup.")


def _on(command: _Expiring, subjects: list[Any], tx: Transaction) -> int:
    return int(command(tx, subjects) or 0)


def _stream_has_work(sql: Connection, id: str, now: datetime) -> bool:
    stream = Repository(sql).find(id)
    if stream and not stream.settled:
        return bool(stream.due and stream.due <= now)
    return bool(
        stream and (stream.needs_salvage or lifecycle.with_expired_chunks(sql, [stream], now))
    )


def _any_due(lifetimes: list[ValueLifetime], now: datetime) -> bool:
    return any(not each.expired and each.is_over(now) for each in lifetimes)


def _expire_values(tx: Transaction, entries: list[int]) -> int:
    # Read again, because a pin, an erasure or another process may have come first.
    found: dict[int, list[ValueLifetime]] = {entry: [] for entry in entries}
    for (entry, _), lifetime in value_retention.of_entries(tx.sql, entries).items():
        found.get(entry, []).append(lifetime)
    if not (due := {entry: rows for entry, rows in found.items() if _any_due(rows, tx.now)}):
        return 0
    owners = deadlines.due_owners(tx.sql, due, tx.now)
    tx.repository.tokens.update([owner.origin.token for owner in owners])
    for owner in owners:
        owner.expire(tx.now)
    tx.save(*owners)
    values = [each.fingerprint for rows in due.values() for each in rows if each.expires_at]
    for some in slices(values, _PER_COMMIT):
        blobs.drop(tx, value_retention.unowned(tx.sql, some))
    return len(values)
