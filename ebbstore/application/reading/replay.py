"""The log's entries, as a replay gives them."""

from datetime import datetime

from ebbstore.domain import checks
from ebbstore.domain.records import LogEntry, assemble
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections.view import Sql


def log_entry(row: log.Logged) -> LogEntry:
    id, version, topic, content, position = row
    try:
        data = {
            "id": id,
            "version": version,
            **mapper.defaults(topic),
            **mapper.fields_of(topic, content),
        }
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


def of_entry(sql: Sql, id: str, newest: bool, limit: int) -> list[LogEntry]:
    rows = log.history(sql, id, limit=max(limit, 1), order="DESC" if newest else "ASC")
    if not rows:
        raise checks.no_such("entry", id)
    return [log_entry(row) for row in sorted(rows[:limit], key=lambda row: row.position)]


def _identity(entry: LogEntry) -> object:
    return entry.data.get("id"), entry.data.get("version"), entry.topic, entry.at


def resume(sql: Sql, after: int | LogEntry) -> int:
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


class Replay:
    """Pages through the log as it stood when the first page was read."""

    def __init__(self, conversation: str | None, after: int | LogEntry, until: int) -> None:
        self._conversation = conversation
        self._token: int | None = None
        self.after = after  # moved by the caller, as a page may be read and then not used
        self._until = until
        self._begun = False

    def page(self, sql: Sql) -> list[log.Logged]:
        if not self._begun:
            self._until = min(self._until, log.last_position(sql))
            if self._conversation is not None:
                self._token = Repository(sql).confirmed(self._conversation).token
            self._begun = True
        after = resume(sql, self.after)
        return [] if self._token == 0 else log.page(sql, after, self._until, token=self._token)
