"""The one reader of the live log, and its form as an `eventsourcing` subscription."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeAlias

from eventsourcing import persistence
from eventsourcing.persistence import ApplicationRecorder, Notification

from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.watcher import Watcher
from ebbstore.infrastructure.eventlog import log
from ebbstore.infrastructure.eventlog.chain import Place
from ebbstore.infrastructure.threads.signal import Signal, finish

Read: TypeAlias = Callable[[Callable[[Connection], Any]], Any]
_SEARCHED = 4096  # positions in one snapshot, however few have the topics


class Source(Protocol):
    closed: bool
    watcher: Watcher


class Tail:
    """A reader's place in a growing log. It holds no transaction between pages."""

    def __init__(
        self, source: Source, start: Callable[[Connection], int], topics: Sequence[str]
    ) -> None:
        self.place: Place | None = None  # until the first page is taken
        self.caught_up = 0  # every event up to here was given, and the next asked for
        self._stopped = False
        self._source, self._start, self._topics = source, start, topics
        self._grown = Signal()

    @property
    def has_ended(self) -> bool:
        return self._stopped or self._source.closed

    async def next_rows(
        self, read: Read, wait: Callable[[Signal], Awaitable[object]]
    ) -> list[log.Logged]:
        """Waits until there are some. Empty once it is stopped or the store is closed."""
        while not self.has_ended:
            rows, place, is_at_end = await read(self._page)
            self.place = place
            if rows:
                return list(rows)
            self.caught_up = place.position
            if not is_at_end:
                continue
            self._grown = self._source.watcher.watch(last_link, 0, place.link)
            if self._stopped:
                self._grown.fire()
            await wait(self._grown)
        return []

    def stop(self) -> None:
        self._stopped = True
        self._grown.fire()

    def _page(self, sql: Connection) -> tuple[list[log.Logged], Place, bool]:
        if (end := log.end(sql)) == self.place:
            return [], end, True
        after = self.place.position if self.place else self._start(sql)
        found = log.place_at(sql, after)
        if found is None or (self.place and found != self.place):
            raise log.diverged(after)
        until = min(end.position, after + _SEARCHED)
        rows = log.page(sql, after, until, topics=self._topics)
        reached = rows[-1].position if len(rows) == log.PAGE else until
        place = end if reached == end.position else log.place_at(sql, reached) or end
        return rows, place, place is end


def last_link(sql: Connection, subjects: list[int]) -> dict[int, bytes]:
    return {0: log.end(sql).link}


class Subscription(persistence.Subscription[ApplicationRecorder]):
    def __init__(self, recorder: ApplicationRecorder, read: Read, tail: Tail) -> None:
        super().__init__(recorder)
        self.tail = tail
        self._read = read
        self._rows: deque[log.Logged] = deque()

    def __next__(self) -> Notification:
        self._rows = self._rows or deque(finish(self.tail.next_rows(self._reading, _waiting)))
        if not self._rows or self.tail.has_ended:
            raise StopIteration
        row = self._rows.popleft()
        self.tail.caught_up = row.position - 1
        return row.notification()

    def stop(self) -> None:
        super().stop()
        self.tail.stop()

    async def _reading(self, work: Callable[[Connection], Any]) -> Any:
        return self._read(work)


async def _waiting(signal: Signal) -> None:
    signal.wait()
