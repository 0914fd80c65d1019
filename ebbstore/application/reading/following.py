"""A conversation's entries and their changes, as its part of the log tells of them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from ebbstore.application.reading import reader, records
from ebbstore.application.runtime import Feed, Runtime
from ebbstore.domain import stream_events
from ebbstore.domain import submission_events as events
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import (
    EntriesRedacted,
    EntryAnnotated,
    VisibilityChanged,
)
from ebbstore.domain.entry import EntryEvent
from ebbstore.domain.event import Event
from ebbstore.domain.records import Change, Entry, assemble
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.watcher import Probe
from ebbstore.infrastructure.eventlog import log, pages
from ebbstore.infrastructure.eventlog.chain import Place
from ebbstore.infrastructure.eventlog.tail import last_link

_UNSEEN = (
    *(events.SubmissionRenewed, events.SubmissionStepStarted, events.SubmissionSpawned),
    *(events.SubmissionWaitElapsed, events.SubmissionAbortRequested),
    *(stream_events.StreamExtended, stream_events.ChunksExpired),
)


class _Reading(NamedTuple):
    """An entry that began after `start` is given as it stands, which covers all up to `end`."""

    start: int
    end: int
    place: Place  # how far it has come


class _Page(NamedTuple):
    changes: list[Change]
    reading: _Reading
    watch: tuple[Probe, int, object] | None  # what to wait for, once it has caught up


class ChangeFeed(Feed[Change]):
    def __init__(self, runtime: Runtime, name: str, after: int) -> None:
        self._runtime, self._name, self._after = runtime, name, after
        self._last: _Page | None = None

    async def next_page(self) -> Iterator[Change] | None:
        while True:
            if self._last and self._last.watch:
                watcher = self._runtime.transactions.watcher
                await self._runtime.wait(watcher.watch(*self._last.watch))
            self._last = page = await self._runtime.read(self._read)
            if page.changes:
                return iter(page.changes)

    def _read(self, sql: Connection) -> _Page:
        reading = self._last.reading if self._last else _begin(sql, self._after)
        return _page(sql, self._name, reading, self._runtime.engine.now())


def _begin(sql: Connection, after: int) -> _Reading:
    if (place := log.place_at(sql, after)) is None:
        raise log.diverged(after)
    return _Reading(after, log.last_position(sql), place)


def _page(sql: Connection, name: str, reading: _Reading, now: datetime) -> _Page:
    after, end = reading.place.position, log.end(sql)
    if log.place_at(sql, after) != reading.place:
        raise log.diverged(after)
    conversation = Repository(sql).conversation(name)
    conversation.require_writable()
    if not (token := conversation.token):
        return _Page([], reading._replace(place=end), (last_link, 0, end.link))
    rows = log.page(sql, after, LARGEST, token=token)
    causes: dict[int, int] = {}  # by entry, the position of the first event that changed it
    for row in rows:
        for entry in _changed_by(row.decode()):
            if not reading.start < entry < row.position <= reading.end:
                causes.setdefault(entry, row.position)
    changes = _changes(sql, conversation, causes, now) if causes else []
    if len(changes) != len(causes):
        raise described.damaged(conversation)
    # Nobody has seen one that was hidden as soon as it began.
    changes = [each for each in changes if not (each.retracted and each.position > after)]
    if len(rows) == log.PAGE:
        place = log.place_at(sql, rows[-1].position) or end
        return _Page(changes, reading._replace(place=place), None)
    watch = pages.ends, token, pages.ends(sql, [token]).get(token)
    return _Page(changes, reading._replace(place=end), watch)


def _changed_by(event: Event) -> tuple[int, ...]:
    if isinstance(event, VisibilityChanged):
        return event.entries
    if isinstance(event, EntriesRedacted):
        return event.entries + event.trimmed
    if isinstance(event, EntryAnnotated):
        return (event.entry,)
    return (
        (event.entry,) if isinstance(event, EntryEvent) and not isinstance(event, _UNSEEN) else ()
    )


def _changes(
    sql: Connection, conversation: Conversation, causes: dict[int, int], now: datetime
) -> list[Change]:
    found = {each.position: each for each in reader.at(sql, now, conversation, list(causes))}
    known = _records(sql, list(found.values()))
    last = {cause: position for position, cause in causes.items()}
    changes = []
    for position, cause in causes.items():
        if entry := found.get(position):
            # One event may change many entries, and a reader may stop between them.
            own = {"cursor": cause - (last[cause] != position), "record": known.get(entry.id)}
            changes.append(assemble(Change, vars(entry) | own))
    return changes


def _records(sql: Connection, entries: list[Entry]) -> dict[str, object]:
    repository = Repository(sql)

    def find(kind: str) -> list[Any]:
        return repository.find_many([e.id for e in entries if e.kind == kind], kind)

    found: list[Any] = records.of_submissions(sql, find("submission"))
    return {each.id: each for each in found + records.of_streams(repository, find("stream"))}
