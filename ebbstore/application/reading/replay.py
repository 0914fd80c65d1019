"""The log's entries, as a replay gives them."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from typing import TypeVar

from ebbstore.application.runtime import Feed, Runtime
from ebbstore.domain import checks
from ebbstore.domain.records import LogEntry, assemble
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.infrastructure.eventlog.tail import Tail

T = TypeVar("T")


@cache
def _blank(topic: str) -> mapper.Fields:
    return {"id": "", "version": 0, **mapper.defaults(topic)}


def log_entry(row: log.Logged) -> LogEntry:
    id, version, topic, content, position = row
    try:
        data = _blank(topic) | mapper.fields_of(topic, content)
        data["id"], data["version"] = id, version
        fields = {
            "position": position,
            "conversation": data.pop("conversation") or None,
            "topic": topic,
            "at": datetime.fromisoformat(data.pop("timestamp")),
            "data": data,
        }
    except mapper.UNREADABLE as error:
        raise mapper.unreadable(f"Position {position}") from error
    return assemble(LogEntry, fields)


def of_entry(sql: Connection, id: str, newest: bool, limit: int) -> list[LogEntry]:
    rows = log.history(sql, id, limit=max(limit, 1), order="DESC" if newest else "ASC")
    if not rows:
        raise checks.no_such("entry", id)
    return [log_entry(row) for row in sorted(rows[:limit], key=lambda row: row.position)]


def _identity(entry: LogEntry) -> object:
    return entry.data.get("id"), entry.data.get("version"), entry.topic, entry.at


def resume(sql: Connection, after: int | LogEntry) -> int:
    """The position to read after. An entry must be this log's own."""
    if not isinstance(after, LogEntry):
        return after
    chained = log.chained_at(sql, after.position)
    # Of an erased event, only its conversation's token is left to compare.
    kept = map(log_entry, log.page(sql, after.position - 1, after.position)) if chained else ()
    if (
        not chained
        or chained.token != after.data.get("token")
        or any(_identity(entry) != _identity(after) for entry in kept)
    ):
        raise log.diverged(after.position)
    return after.position


class Replay(Feed[LogEntry]):
    """Pages through the log as it stood when the first page was read."""

    def __init__(
        self, runtime: Runtime, conversation: str | None, after: int | LogEntry, until: int
    ) -> None:
        self._runtime, self._conversation = runtime, conversation
        self._after, self._until = after, until
        self._token: int | None = None
        self._begun = self._ended = False

    async def next_page(self) -> Iterator[LogEntry] | None:
        if self._ended or not (rows := await self._runtime.read(self._read)):
            return None
        self._after, self._ended = rows[-1].position, len(rows) < log.PAGE
        return map(log_entry, rows)

    def _read(self, sql: Connection) -> list[log.Logged]:
        if not self._begun:
            self._until = min(self._until, log.last_position(sql))
            if self._conversation is not None:
                self._token = Repository(sql).confirmed(self._conversation).token
            self._begun = True
        after = resume(sql, self._after)
        return [] if self._token == 0 else log.page(sql, after, self._until, token=self._token)


class LiveLog(Feed[T]):
    """The log and then what is added to it, until `stop` is called or the store is closed."""

    def __init__(
        self,
        runtime: Runtime,
        after: int | LogEntry,
        topics: Sequence[str],
        convert: Callable[[log.Logged], T],
    ) -> None:
        self._runtime = runtime
        self._tail = Tail(runtime.transactions, partial(resume, after=after), topics)
        self._convert = convert

    async def next_page(self) -> Iterator[T] | None:
        rows = await self._tail.next_rows(self._runtime.read, self._runtime.wait)
        return map(self._convert, rows) if rows else None

    def stop(self) -> None:
        self._page = iter(())
        self._tail.stop()

    async def __aenter__(self) -> "LiveLog[T]":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
