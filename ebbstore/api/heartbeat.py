"""Keeps a worker's leases and recovers other workers', in threads that no handler can block."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

from ebbstore.api.attempt import AsyncAttempt
from ebbstore.domain.errors import LeaseLost
from ebbstore.domain.submission import TIMED_OUT
from ebbstore.infrastructure import reconcile
from ebbstore.infrastructure.engine import Engine
from ebbstore.projections import queue

_BEAT = 0.05
_RECONCILE = 0.5

logger = logging.getLogger("ebbstore")


@dataclass(eq=False)
class Run:
    """An attempt whose handler is at work."""

    attempt: AsyncAttempt
    cancel: Callable[[], object] = lambda: None
    reason: str | None = None  # why the handler was told to stop
    shutdown: bool = False  # the worker was cancelled, so the work is not at fault
    renewed: float = field(default_factory=time.monotonic)

    def interrupt(self, reason: str) -> None:
        if self.reason is None and not self.attempt._ended:
            self.reason = reason
            self.cancel()


class Heartbeat:
    def __init__(self, engine: Engine, lease: timedelta, on_lost: Callable[[Run], None]) -> None:
        self.runs: set[Run] = set()
        self._engine = engine
        self._lease = lease
        self._on_lost = on_lost
        self._beating = threading.Lock()
        self._stopped = threading.Event()

    def start(self) -> None:
        beat = min(_BEAT, self._lease.total_seconds() / 6)
        for work, pause in ((self._beat, beat), (self._reconcile, _RECONCILE)):
            threading.Thread(
                None, self._repeat, "ebb-heartbeat", (work, pause), daemon=True
            ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _repeat(self, work: Callable[[], object], pause: float) -> None:
        while not self._stopped.is_set():
            try:
                work()
            except Exception:
                if self._engine.closed:
                    return
                logger.exception("The worker could not reach the store, and will try again")
                self._stopped.wait(_RECONCILE)
            self._stopped.wait(pause)

    def _reconcile(self) -> None:
        now = self._engine.now()
        self._beat()  # after a pause of the whole process, its own leases look lapsed too
        reconcile.reconcile(self._engine, now, patient=True)

    def _beat(self) -> None:
        with self._beating:
            if runs := list(self.runs.copy()):
                self._renew(runs)
                self._interrupt(runs)

    def _renew(self, runs: list[Run]) -> None:
        entries = [run.attempt._fence.entry for run in runs]
        states = self._engine.read(lambda sql: queue.progress(sql, entries))
        due = [
            run
            for run, entry in zip(runs, entries, strict=True)
            if self._is_due(run, states.get(entry))
        ]
        jobs = self._engine.write_each([run.attempt._renewal for run in due]) if due else []
        for run, job in zip(due, jobs, strict=True):
            if isinstance(job.error, LeaseLost):
                if not run.attempt._ended:
                    run.interrupt("The attempt lost its lease.")
                    self._on_lost(run)
            elif job.error:
                logger.error("A lease was not renewed", exc_info=job.error)
            else:
                run.renewed = time.monotonic()
                run.attempt._renewed(job.value)

    def _interrupt(self, runs: list[Run]) -> None:
        now = self._engine.now()
        for run in runs:
            deadline = run.attempt.submission.deadline
            if run.attempt.abort_requested:
                run.interrupt("The submission was aborted.")
            elif deadline and deadline <= now:
                run.interrupt(TIMED_OUT)

    def _is_due(self, run: Run, state: queue.Progress | None) -> bool:
        """Renew a third of the way through the lease, or at once to learn of a change."""
        attempt, third = run.attempt, self._lease / 3
        if state is None or state[:2] != ("running", attempt.number):
            return not attempt._ended
        if state[3] != attempt.abort_requested:
            return True
        late = time.monotonic() - run.renewed >= third.total_seconds()
        return late or self._engine.now() - attempt._renewed_at >= third
