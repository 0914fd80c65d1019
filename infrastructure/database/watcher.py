"""Wakes whoever waits for something in the store to change: one loop, however many wait.

A waiter names a subject and the state in which it last saw it. This store's own commits tell it
what changed. Others' are only hints to look again, and the stored state decides, so a lost notice
can delay a waiter but never hang it.

Each look takes the subjects that are likely to have changed. The idle ones are swept in between,
in a bounded share of the time, so that they do not slow the others down.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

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
_RECENT = 4096
EVERYTHING = 0  # the subject of a probe that any commit may concern
WORK = -1  # and of one for submissions that have become runnable


class Waiter(Signal):
    """`hear` gets a commit that touched the subject, and gives the `news` to fire with.

    It gives False if the waiter has no need to know, and None if only a look can tell.
    """

    __slots__ = ("hear", "news", "probe", "seen", "told")

    def __init__(self, probe: Probe, seen: object, hear: Callable[[Any], object] | None) -> None:
        super().__init__()
        self.probe, self.seen, self.hear = probe, seen, hear
        self.news: Any = None
        self.told = 0  # the watcher's count of commits as of its news


class Watcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._mutex = threading.RLock()  # a signal handler may fire a waiter's signal
        self._waiting: dict[int, set[Waiter]] = {}  # by subject
        self._hinted: set[int] = set()
        self._lively: dict[int, float] = {}  # until when
        self._unswept: list[int] = []
        self._owes_sweep = False
        self._swept = self._next_batch = self._paid_until = 0.0
        self.commits = 0  # those of this store, and each time that another's were noticed
        self._touched: dict[int, int] = {}  # by subject, the count at its last commit
        self._forgotten = 0  # the count before which any subject may have been touched
        self._others = 0  # the count when another store's commits were last noticed
        self.loop = Loop("watcher", self._step, self._failed)

    def watch(
        self,
        probe: Probe,
        subject: int,
        seen: object,
        hear: Callable[[Any], object] | None = None,
        since: int = -1,
    ) -> Waiter:
        """Fires once the subject's state is not `seen`. Fire it yourself to stop waiting.

        `since` is the count of commits from before that state was read. It may spare a look.
        """
        waiter = Waiter(probe, seen, hear)
        with self._mutex:
            is_idle = not self._waiting
            self._waiting.setdefault(subject, set()).add(waiter)
            if is_stale := self.may_have_changed(subject, since):
                self._hinted.add(subject)
        waiter.then(partial(self._forget, subject, waiter))
        if is_idle or is_stale or not self.loop.thread:
            self.loop.wake()
        if self.loop.closed:
            waiter.fire()
        return waiter

    def has_touched(self, subject: int, since: int) -> bool:
        """Whether a commit of this store may have, after that count."""
        with self._mutex:
            return since < self._touched.get(subject, self._forgotten)

    def may_have_changed(self, subject: int, since: int) -> bool:
        return since < self._others or self.has_touched(subject, since)

    def note_others(self) -> None:
        """Another store has committed."""
        with self._mutex:
            self._others = self.commits = self.commits + 1

    def tell(self, subjects: set[int], commit: object) -> None:
        """A commit of this store has touched these entries and conversations."""
        with self._mutex:
            count = self.commits = self.commits + 1
            self._touched |= dict.fromkeys(subjects := subjects | {EVERYTHING}, count)
            if len(self._touched) > _RECENT:
                self._touched, self._forgotten = {}, count
            told = [(s, waiter) for s in subjects for waiter in self._waiting.get(s, ())]
        for subject, waiter in told:
            if (news := waiter.hear(commit) if waiter.hear else None) is None:
                with self._mutex:
                    self._hinted.add(subject)
            elif news is not False:
                waiter.news, waiter.told = news, count
                waiter.fire()
        if told and self._hinted:
            self.loop.wake()

    def _forget(self, subject: int, waiter: Waiter) -> None:
        with self._mutex:
            waiting = self._waiting.get(subject, set())
            waiting.discard(waiter)
            if not waiting:
                self._waiting.pop(subject, None)

    def _step(self) -> float | None:
        now = time.monotonic()
        if self.loop.closed:
            self._wake_all()
        elif self._waiting:
            with self._mutex:
                subjects, self._hinted = self._hinted, set()
            if changed := self._database.changed():
                self.note_others()
            if changed or now - self._swept > _UNPROMPTED:
                self._lively = {s: until for s, until in self._lively.items() if until > now}
                subjects.update((EVERYTHING, WORK, *self._lively))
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
            waiters = [(s, waiter) for s in subjects for waiter in self._waiting.get(s, ())]
        wanted: defaultdict[Probe, set[int]] = defaultdict(set)
        for subject, waiter in waiters:
            wanted[waiter.probe].add(subject)

        def read(sql: Connection) -> dict[Probe, dict[int, object]]:
            states: dict[Probe, dict[int, object]] = {probe: {} for probe in wanted}
            for probe, ordered in zip(wanted, map(sorted, wanted.values()), strict=True):
                for some in slices(ordered, _BATCH):
                    states[probe].update(probe(sql, some))
            return states

        states = self._database.read(read) if waiters else {}
        for subject, waiter in waiters:
            if states[waiter.probe].get(subject) != waiter.seen:
                self._lively[subject] = time.monotonic() + _LIVELY
                waiter.fire()
        return bool(waiters)
