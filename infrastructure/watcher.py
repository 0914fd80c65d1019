"""Wakes whoever waits for something in the store to change: one loop, however many wait.

A waiter names a subject and the state in which it last saw it. Commits are only hints to look
again, and the stored state decides, so a lost notice can delay a waiter but never hang it.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeAlias

from ebbstore.infrastructure.database import Database
from ebbstore.infrastructure.signal import Bell, Signal
from ebbstore.projections.view import Sql

Probe: TypeAlias = Callable[[Sql, list[int]], Mapping[int, object]]
"""Gives the present state of each subject. One that is left out has the state None."""

_POLL = 0.01
_PACE = 0.002
_UNPROMPTED = 0.25  # some states change with time alone
_BATCH = 500

logger = logging.getLogger("ebbstore")


class Watcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._mutex = threading.Lock()
        self._waiting: dict[Signal, tuple[Probe, int, object]] = {}
        self._hint = Bell()
        self._thread: threading.Thread | None = None
        self._closed = False

    def watch(self, probe: Probe, subject: int, seen: object) -> Signal:
        """Fires once the subject's state is not `seen`. Fire it yourself to stop waiting."""
        signal = Signal()
        with self._mutex:
            self._waiting[signal] = (probe, subject, seen)
            if self._thread is None:
                self._thread = threading.Thread(None, self._serve, "ebb-watcher", daemon=True)
                self._thread.start()
        signal.then(lambda: self._waiting.pop(signal, None))
        self._hint.set()
        return signal

    def hint(self) -> None:
        if self._waiting:
            self._hint.set()

    def close(self) -> None:
        self._closed = True
        self._hint.set()
        with self._mutex:
            thread = self._thread
        if thread:
            thread.join()

    def _serve(self) -> None:
        looked = time.monotonic()
        while True:
            hinted = self._hint.wait(_POLL)
            with self._mutex:
                if not self._waiting and (self._closed or time.monotonic() - looked > 1):
                    self._thread = None
                    self._database.unwatch()
                    return
            if not self._waiting:
                continue
            try:
                if self._closed:
                    self._wake_all()
                elif self._database.changed() or hinted or time.monotonic() - looked > _UNPROMPTED:
                    looked = time.monotonic()
                    self._look()
                    time.sleep(_PACE)
            except Exception:
                # Each waiter reads for itself when woken, and so meets the error if it lasts.
                logger.debug("Watching %s failed", self._database.name, exc_info=True)
                self._wake_all()
                time.sleep(_UNPROMPTED)

    def _wake_all(self) -> None:
        for signal in self._waiting.copy():
            signal.fire()

    def _look(self) -> None:
        waiting = self._waiting.copy()
        subjects: defaultdict[Probe, set[int]] = defaultdict(set)
        for probe, subject, _ in waiting.values():
            subjects[probe].add(subject)

        def read(sql: Sql) -> dict[Probe, dict[int, object]]:
            states: dict[Probe, dict[int, object]] = {probe: {} for probe in subjects}
            for probe, wanted in subjects.items():
                ordered = sorted(wanted)
                for start in range(0, len(ordered), _BATCH):
                    states[probe].update(probe(sql, ordered[start : start + _BATCH]))
            return states

        states = self._database.read(read)
        for signal, (probe, subject, seen) in waiting.items():
            if states[probe].get(subject) != seen:
                signal.fire()
