"""Runs the tick. It stores no schedule: it sleeps until the earliest deadline in the views."""

import time
from collections import deque
from collections.abc import Callable
from datetime import datetime, timedelta

from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.threads.loop import Loop

# Another process may write a deadline and then die, so the views are read again this often.
_REREAD = timedelta(minutes=1)
_RETRY = timedelta(seconds=5)
_BETWEEN_BATCHES = 0.005


class Scheduler:
    def __init__(
        self,
        tick: Callable[[], object],
        next_due: Callable[[], datetime | None],
        clock: Callable[[], datetime],
        poll: float,
    ) -> None:
        """It reads the clock, not the store, every `poll` seconds, as clocks can jump."""
        self._tick, self._next_due, self._clock, self._poll = tick, next_due, clock, poll
        self._now: datetime | None = None
        self._alarm: datetime | None = None  # None while it is being read
        self._noticed: deque[datetime] = deque()  # deadlines that may be earlier
        self._limit = 0.0  # the alarm in real time, for a clock that stands still
        self._stale = self._backing_off = False
        self.loop = Loop("scheduler", self._step, self._failed)

    def notice(self, deadline: datetime | None, freed: bool) -> None:
        """A commit wrote this deadline, or ended a hold and so may have made an old one due."""
        alarm = self._alarm
        if deadline and (alarm is None or deadline < alarm):
            self._noticed.append(deadline)
            self.loop.wake()
        if freed:
            self._stale = True  # seen at the next poll, so a busy queue causes few reads

    def _step(self) -> float | None:
        if self.loop.closed:
            return None
        self._now = None
        self._now = now = self._clock()
        while self._noticed:
            deadline = self._noticed.popleft()
            if self._alarm and not self._backing_off:
                self._alarm = min(self._alarm, deadline)
        alarm, limit = self._alarm, self._limit - time.monotonic()
        if alarm and now < alarm and limit > 0 and (self._backing_off or not self._stale):
            return min((alarm - now).total_seconds(), self._poll)
        self._alarm, self._stale, self._backing_off = None, False, False
        try:
            due = self._next_due()
        except StoreCorrupt:
            due = now  # the tick does what it can, and then raises the same error
        if due and due <= self._clock():
            self._tick()
            time.sleep(_BETWEEN_BATCHES)
        else:
            self._set_alarm(now, min(due - now, _REREAD) if due else _REREAD)
        return 0

    def _set_alarm(self, now: datetime, after: timedelta) -> None:
        self._alarm, self._limit = now + after, time.monotonic() + max(after.total_seconds(), 1)

    def _failed(self, error: BaseException) -> float | None:
        if self.loop.closed:
            return None
        logger.error("The tick failed, and will be tried again", exc_info=error)
        if self._now is None:  # the clock itself is what fails
            return _RETRY.total_seconds()
        self._backing_off = True
        self._set_alarm(self._now, _RETRY)
        return self._poll
