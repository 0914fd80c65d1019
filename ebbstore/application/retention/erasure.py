"""Erasing a conversation."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from ebbstore.application.conversations import lineage, usage
from ebbstore.application.progress import Progress, silent
from ebbstore.application.queue import submissions
from ebbstore.application.retention import pending_erasures, rotating
from ebbstore.application.retention.redacting import Changed, Plan
from ebbstore.application.values import sweeping
from ebbstore.application.values.uploads import Uploads
from ebbstore.domain import generations
from ebbstore.domain.records import Receipt, amend
from ebbstore.infrastructure import logger, new_id
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database import keyring
from ebbstore.infrastructure.database.interface import Connection, KeysRemain, ReaderInTheWay
from ebbstore.infrastructure.eventlog import log, purges
from ebbstore.projections import (
    calls,
    conversation_pages,
    schedules,
    steps,
    streams,
    timeline,
    value_retention,
)
from ebbstore.projections.lineage import forks as forks_of
from ebbstore.projections.view import salted

_RETRY = timedelta(seconds=1)
_SERVER_RETRY = timedelta(seconds=10)  # a try may lock the table of keys


class Erasure:
    def __init__(self, transactions: Transactions, uploads: Uploads | None) -> None:
        self._transactions, self._uploads = transactions, uploads
        self._retry_at: datetime | None = None  # set while a reader is in the way
        self._retry_limit = 0.0  # for a clock that stands still or steps back

    def erase(self, name: str, idle_since: datetime | None, progress: Progress) -> Receipt:
        progress("erasing", 0, 0)
        receipt = self._transactions.reclaim(lambda tx: _record(tx, name, idle_since))
        (receipt,) = self._finish([receipt], progress)
        if not receipt.events:
            self._transactions.read(
                lambda sql: generations.require_no_successor(name, Repository(sql).conversation)
            )
        return receipt

    def redact(self, plan: Callable[[], Plan], progress: Progress) -> Receipt:
        progress("redacting", 0, 0)
        while True:
            with suppress(Changed):
                return self._finish([self._transactions.reclaim(plan().apply)], progress)[0]

    def delete_thread(self, thread: str, progress: Progress) -> Receipt | None:
        receipt = self._transactions.reclaim(partial(_delete_thread, thread=thread))
        return self._finish([receipt], progress)[0] if receipt else None

    def erase_owner(self, owner: str, progress: Progress) -> list[Receipt]:
        """One transaction decides it. Each is then erased in another, by whoever comes to it."""
        held = self._transactions.read(partial(_held_by, owner=owner))
        ledgers = self._transactions.read(partial(calls.ledgers_of, owner=owner))
        names = self._transactions.reclaim(partial(pending_erasures.condemn, owner=owner))
        receipts = []
        for done, name in enumerate(names):
            progress("erasing", done, len(names))
            receipt = self._transactions.reclaim(partial(_record, name=name))
            if not receipt.events and receipt.token in held:  # a tick came to it first
                receipt = Receipt(receipt.token, receipt.position, receipt.at, *held[receipt.token])
            receipts.append(receipt)
        return [each for each in self._finish(receipts, progress) if each.token not in ledgers]

    def erase_if_over(self, name: str) -> bool:
        """For one that the view calls due. `resume` then takes its key out of the files."""
        confirm = pending_erasures.confirmation(self._transactions, name)
        erased = self._transactions.reclaim(lambda tx: confirm(tx) and _record(tx, name))
        self._transactions.database.keyring.caches.clear()
        return bool(erased)

    def _finish(self, receipts: list[Receipt], progress: Progress) -> list[Receipt]:
        self._transactions.database.keyring.caches.clear()
        try:
            pending = self._scrub(progress, wait=True)
        except BaseException:
            self._transactions.notice(self._transactions.now(), True)  # the tick finishes it
            raise

        def forks(sql: Connection, token: int) -> tuple[str, ...]:
            return tuple(each.id for each in described.at(sql, forks_of(sql, token)))

        return self._transactions.read(
            lambda sql: [amend(r, pending=pending, forks=forks(sql, r.token)) for r in receipts]
        )

    def next_due(self, sql: Connection, now: datetime) -> datetime | None:
        if not purges.any_pending(sql):
            return None
        return self._retry_at if self._retry_at and time.monotonic() < self._retry_limit else now

    def resume(self) -> None:
        """Finish the recorded erasures, or leave them for later if a reader is in the way."""
        while names := self._transactions.read(pending_erasures.condemned):
            for name in names:
                self.erase_if_over(name)
        try:
            if self._transactions.read(purges.any_pending):
                self._scrub(silent, wait=False)
        except ReaderInTheWay as error:
            self._retry(error, _RETRY)

    def scrub_files(self, *, wait: bool) -> tuple[str, ...]:
        """Returns why destroyed keys remain in a server's files, if they do."""
        rotating.finish(self._transactions, silent)
        recorded = self._transactions.read(purges.pending)
        try:
            self._transactions.database.scrub(wait=wait)
        except KeysRemain as error:
            self._retry(error, _SERVER_RETRY)
            return (str(error),)
        self._retry_at = None
        self._transactions.reclaim(lambda tx: purges.finish(tx.sql, recorded))
        return ()

    def _retry(self, error: Exception, after: timedelta) -> None:
        if self._retry_at is None:
            logger.warning("An erasure is not finished. %s", error)
        self._retry_at = self._transactions.now() + after
        self._retry_limit = time.monotonic() + after.total_seconds()
        self._transactions.notice(self._retry_at, False)

    def _scrub(self, progress: Progress, *, wait: bool) -> tuple[str, ...]:
        """Take the bytes of recorded erasures out of the files. Safe to repeat after a crash."""
        sweeping.sweep(self._transactions, trim=False, progress=progress)
        pending = self.scrub_files(wait=wait)
        return (*pending, *(self._uploads.delete_all_garbage() if self._uploads else ()))


_Counts = tuple[int, int, int, int, int, int]


def _counts(sql: Connection, token: int, sums: list[int] | None = None) -> _Counts:
    """In the order of a receipt."""
    owned, alone = value_retention.count_owned(sql, token)
    values, value_bytes, *_ = sums or blobs.owned_alone(sql, token)
    events, entries = log.count(sql, token), timeline.count(sql, token)
    return events, entries, values, value_bytes, owned - alone, segments.count_in(sql, token)


def _held_by(sql: Connection, owner: str) -> dict[int, _Counts]:
    found = described.load(sql, conversation_pages.owned(sql, owner))
    return {each.conversation.token: _counts(sql, each.conversation.token) for each in found}


def _delete_thread(tx: Transaction, thread: str) -> Receipt | None:
    name = generations.current(thread, tx.repository.conversation).id
    deleted = tx.repository.conversation(name, details=True)
    if not deleted.active_at or deleted.reserved:
        return None
    receipt = _record(tx, name, final=deleted.condemned)
    if not deleted.condemned:
        lineage.reserve(tx, deleted)
    return receipt


def _record(
    tx: Transaction, name: str, idle_since: datetime | None = None, *, final: bool = True
) -> Receipt:
    """One transaction, so that no reader, rebuild or crash ever meets half an erasure."""
    sql, conversation = tx.sql, tx.conversation(name)
    token = conversation.token
    if conversation.erased:
        (row,) = log.page(sql, 0, tx.head.position, 1, token=token)
        return Receipt(token, row.position, row.decode().timestamp, 0, 0, 0, 0, 0, 0)
    is_live = bool(idle_since) and (streams.any_live(sql, token) or schedules.any_in(sql, token))
    waiters = steps.waiters_in(sql, token) if conversation.unsettled else []
    name_hash = salted(sql, name).hex()
    before = amend(conversation, pending_events=[])
    conversation.erase(tx.now, new_id(), name_hash, idle_since, is_live, final=final)
    kept = usage.keep(tx, before)
    sums = blobs.owned_alone(sql, token)
    counts, position = _counts(sql, token, sums), tx.next_position
    blobs.erase(tx, token, sums)
    segments.erase(sql, token)
    tx.head.erase(token)
    keyring.drop_salts(sql, token)
    tx.save(conversation)
    submissions.wake(tx, waiters)
    purges.add(sql, position)
    return Receipt(token, position, tx.now, *counts, calls_kept=kept)
