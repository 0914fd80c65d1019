"""Keeps a worker's leases and recovers other workers', in threads that no handler can block."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from ebbstore.application.queue.recovery import Recovery
from ebbstore.application.runs.execution import Execution
from ebbstore.domain.errors import LeaseLost
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.threads.loop import Loop
from ebbstore.projections import queue

_BEAT = 0.05
_RECONCILE = 0.5
_CLEAN_UP = 1.0  # the least time for which a handler keeps its slot after ending its attempt


@dataclass(eq=False)
class Run:
    """An attempt whose handler is at work."""

    attempt: Execution
    cancel: Callable[[], object] = lambda: None
    has_begun: bool = False
    reason: str | None = None  # why the handler was told to stop
    shutdown: bool = False  # the worker was cancelled, so the work is not at fault
    renewed: float = field(default_factory=time.monotonic)
    ended: float | None = None  # when the store first showed that the handler ended its attempt

    def interrupt(self, reason: str) -> None:
        if self.reason is None and not self.attempt.ended:
            self.reason = reason
            self.cancel()


class Heartbeat:
    def __init__(
        self,
        transactions: Transactions,
        recovery: Recovery,
        lease: timedelta,
        on_lost: Callable[[Run], None],
    ) -> None:
        self.runs: set[Run] = set()
        self._transactions, self._recovery = transactions, recovery
        self._lease, self._on_lost = lease, on_lost
        self._grace: Iterator[float] = iter(())
        # Apart, so that a slow bucket holds up no recovery, and neither holds up a renewal.
        steps = (self._beat, self._recover, self._upload)
        self._loops = [Loop("heartbeat", partial(self._step, each), self._failed) for each in steps]
        self._stopped = False

    def start(self) -> None:
        for loop in self._loops:
            loop.wake()

    def stop(self) -> None:
        self._stopped = True
        for loop in self._loops:
            loop.close(wait=False)

    def _step(self, work: Callable[[], float]) -> float | None:
        return None if self._stopped else work()

    def _failed(self, error: BaseException) -> float | None:
        if self._transactions.closed:
            return None
        logger.error("The worker could not reach the store, and will try again", exc_info=error)
        return _RECONCILE

    def _recover(self) -> float:
        if (pause := next(self._grace, None)) is None:
            self._grace = self._recovery.take_lapsed()
        return pause or next(self._grace, _RECONCILE)

    def _upload(self) -> float:
        self._recovery.make_ready(only_due=True)
        return _RECONCILE

    def _beat(self) -> float:
        if runs := list(self.runs.copy()):
            self._renew(runs)
            now = self._transactions.now()
            for run in runs:
                if reason := run.attempt.state.reason_to_stop(now):
                    run.interrupt(reason)
        return min(_BEAT, self._lease.total_seconds() / 6)

    def _renew(self, runs: list[Run]) -> None:
        entries = [run.attempt.fence.entry for run in runs]
        states = self._transactions.read(lambda sql: queue.statuses(sql, entries))
        due = []
        for run, state in zip(runs, map(states.get, entries), strict=True):
            # A renewal is also how the attempt learns of a loss or an abort.
            owning = "running", run.attempt.fence.claimed
            if state is None or (state.state, state.claimed) != owning:
                if run.attempt.ended:
                    self._limit_clean_up(run)
                else:
                    due.append(run)
            elif (
                bool(state.abort_at) != run.attempt.abort_requested
                or self._age(run) >= self._lease / 3
            ):
                due.append(run)
        needs = Needs(submissions=[run.attempt.fence.entry for run in due])
        jobs = self._transactions.write_each([r.attempt.renewal for r in due], needs) if due else []
        for run, job in zip(due, jobs, strict=True):
            if isinstance(job.error, LeaseLost):
                if not run.attempt.ended:
                    run.interrupt("The attempt lost its lease.")
                    self._on_lost(run)
            elif job.error:
                logger.error("A lease was not renewed", exc_info=job.error)
            else:
                run.renewed = time.monotonic()
                run.attempt.renewed(job.value)

    def _limit_clean_up(self, run: Run) -> None:
        """A handler that has ended its attempt keeps its slot for the rest of its last lease."""
        run.ended = run.ended or time.monotonic()
        if self._age(run) >= self._lease and time.monotonic() - run.ended >= _CLEAN_UP:
            logger.warning(
                "The handler of submission %s runs on after ending its attempt, and loses its slot",
                run.attempt.submission.id,
            )
            self._on_lost(run)

    def _age(self, run: Run) -> timedelta:
        """The time since its last renewal, by whichever clock has moved further."""
        real = timedelta(seconds=time.monotonic() - run.renewed)
        return max(real, self._transactions.now() - run.attempt.renewed_at)
