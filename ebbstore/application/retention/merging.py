"""The tick's merging of the log's pages. It has no deadline, so it is never in `next_due`."""

import time

from ebbstore.application.values import sweeping
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import DiskFull
from ebbstore.infrastructure.eventlog import merging

_STEPS = 4
_WAIT = 60.0  # seconds; each merge packs a conversation's last page again
# Events that end the wait. Merging competes with the writers, so a burst is let through first.
_BACKLOG = 32_768


class Merging:
    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions
        self._next_at = time.monotonic() + _WAIT
        self._has_failed = False

    def is_worthwhile(self) -> bool:
        """For the scheduler, which ticks far more often than merging should run."""
        is_early = time.monotonic() < self._next_at
        if is_early and self._has_failed:
            return False
        try:
            return self._transactions.read(merging.backlog) >= (_BACKLOG if is_early else 1)
        except StoreCorrupt:
            return False  # what is due must not wait for this

    def run(self) -> bool:
        """A few bounded steps. True if more is left."""
        self._has_failed, self._next_at = True, time.monotonic() + _WAIT
        try:
            return self._run()
        except DiskFull:
            return False  # it can wait for the room that expiry and erasure make

    def _run(self) -> bool:
        transactions, merged, applied, more = self._transactions, False, True, False
        for _ in range(_STEPS):
            if not (step := transactions.read(merging.prepare)):
                more = False
                break
            applied = transactions.write(lambda tx: merging.apply(tx.sql, step))
            merged = merged or bool(step.merged)
            # What is written meanwhile waits, or a busy store would merge without a pause.
            if not (more := applied and not step.is_last):
                break
        if merged:
            sweeping.sweep(transactions, steps=0)
        self._has_failed = not applied
        if more:
            self._next_at = time.monotonic()
        return more
