"""Wakes whoever waits for something in the store to change: one loop, however many wait.

A waiter names a subject and the state in which it last saw it. Commits are only hints to look
again, and the stored state decides, so a lost notice can delay a waiter but never hang it.

Each look takes the subjects that are likely to have changed. The idle ones are swept in between,
in a bounded share of the time, so that they do not slow the others down.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias

from ebbstore.infrastructure import logger
from ebbstore.infrastructure.database.interface import Connection, Database
from ebbstore.infrastructure.threads.loop import Loop
from ebbstore.infrastructure.threads.signal import Signal
from ebbstore.projections.view import slices

Probe: TypeAlias = Callable[[Connection, list[int]], Mapping[int, object]]
"""Gives the present state of each subject. One that is left out has the state None."""

_POLL = 0.01
_PACE = 0.002  # between looks, on average
_BURST = 8 * _PACE
_UNPROMPTED = 0.25  # some states change with time alone
_IDLE = 1.0
_BATCH = 500
_LIVELY = 1.0  # seconds for which a subject that has changed is looked at each time
_REST = 10  # times as long as a batch of a sweep took
EVERYTHING = 0  # the subject of a probe that any commit may concern


class Watcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._mutex = threading.RLock()  # a signal handler may fire a waiter's signal
        self._waiting: dict[int, dict[Signal, tuple[Probe, object]]] = {}  # by subject
        self._hinted: set[int] = set()
        self._lively: dict[int, float] = {}  # until when
        self._unswept: list[int] = []
        self._owes_sweep = False
        self._swept = self._next_batch = self._paid_until = 0.0
        self.loop = Loop("watcher", self._step, self._failed)

    def watch(self, probe: Probe, subject: int, seen: object) -> Signal:
        """Fires once the subject's state is not `seen`. Fire it yourself to stop waiting."""
        signal = Signal()
        with self._mutex:
            self._waiting.setdefault(subject, {})[signal] = probe, seen
            self._hinted.add(subject)
        signal.then(partial(self._forget, subject, signal))
        self.loop.wake()
        if self.loop.closed:
            signal.fire()
        return signal

    def hint(self, subjects: Iterable[int]) -> None:
        """A commit has touched these entries and conversations."""
        if self._waiting:
            with self._mutex:
                self._hinted.update([s for s in (EVERYTHING, *subjects) if s in self._waiting])
            if self._hinted:
                self.loop.wake()

    def _forget(self, subject: int, signal: Signal) -> None:
        with self._mutex:
            waiting = self._waiting.get(subject, {})
            waiting.pop(signal, None)
            if not waiting:
                self._waiting.pop(subject, None)

    def _step(self) -> float | None:
        now = time.monotonic()
        if self.loop.closed:
            self._wake_all()
        elif self._waiting:
            with self._mutex:
                subjects, self._hinted = self._hinted, set()
            if self._database.changed() or now - self._swept > _UNPROMPTED:
                self._lively = {s: until for s, until in self._lively.items() if until > now}
                subjects.update((EVERYTHING, *self._lively))
                self._owes_sweep, self._swept = True, now
            if self._look(subjects):
                self._pace()
            self._sweep(subjects)
            return _POLL
        elif now - self._swept < _IDLE:
            return _IDLE
        self._database.unwatch()
        return None

    def _sweep(self, seen: set[int]) -> None:
        if (began := time.monotonic()) < self._next_batch:
            return
        if self._owes_sweep and not self._unswept:
            self._owes_sweep, self._unswept = False, list(self._waiting.copy().keys() - seen)
        batch, self._unswept = self._unswept[:_BATCH], self._unswept[_BATCH:]
        if self._look(batch):
            self._next_batch = began + _REST * (time.monotonic() - began)

    def _pace(self) -> None:
        """A few commits in a row are each seen at once. Only a steady flow is slowed."""
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now) + _PACE
        if self._paid_until > now + _BURST:
            time.sleep(_PACE)

    def _failed(self, error: BaseException) -> float:
        """Each waiter reads for itself when woken, and so meets the error if it lasts."""
        logger.debug("Watching %s failed", self._database.name, exc_info=error)
        self._wake_all()
        time.sleep(_UNPROMPTED)
        return _POLL

    def _wake_all(self) -> None:
        with self._mutex:
            signals = [signal for waiting in self._waiting.values() for signal in waiting]
        for signal in signals:
            signal.fire()

    def _look(self, subjects: Iterable[int]) -> bool:
        """False if nobody waits for any of them."""
        with self._mutex:
            waiters = [(s, *w) for s in subjects for w in self._waiting.get(s, {}).items()]
        wanted: defaultdict[Probe, set[int]] = defaultdict(set)
        for subject, _, (probe, _) in waiters:
            wanted[probe].add(subject)

        def read(sql: Connection) -> dict[Probe, dict[int, object]]:
            states: dict[Probe, dict[int, object]] = {probe: {} for probe in wanted}
            for probe, ordered in zip(wanted, map(sorted, wanted.values()), strict=True):
                for some in slices(ordered, _BATCH):
                    states[probe].update(probe(sql, some))
            return states

        states = self._database.read(read) if waiters else {}
        for subject, signal, (probe, seen) in waiters:
            if states[probe].get(subject) != seen:
                self._lively[subject] = time.monotonic() + _LIVELY
                signal.fire()
        return bool(waiters)
