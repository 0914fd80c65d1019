"""A conversation's entries and their changes, as its part of the log tells of them."""

from datetime import datetime
from typing import Any, NamedTuple

from ebbstore.application.reading import reader, records
from ebbstore.application.values import deadlines
from ebbstore.domain import stream_events
from ebbstore.domain import submission_events as events
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import (
    ConversationPaused,
    ConversationPinned,
    VisibilityChanged,
)
from ebbstore.domain.entry import EntryAdded, EntryEvent
from ebbstore.domain.event import Event, topics_of
from ebbstore.domain.records import Change, Entry, assemble
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.watcher import Probe
from ebbstore.infrastructure.eventlog import log, pages
from ebbstore.infrastructure.eventlog.chain import Place
from ebbstore.infrastructure.eventlog.tail import last_link
from ebbstore.projections import timeline_page
from ebbstore.projections.view import Sql

_UNSEEN = (
    *(events.SubmissionRenewed, events.SubmissionStepStarted, events.SubmissionSpawned),
    *(events.SubmissionWaitElapsed, events.SubmissionAbortRequested),
    *(stream_events.StreamExtended, stream_events.ChunksExpired),
)
_HOLDING = topics_of(ConversationPinned, ConversationPaused)
_ADDED = frozenset(topics_of(EntryAdded))


class Reading(NamedTuple):
    """An entry that began after `start` is given as it stands, which covers all up to `end`."""

    start: int
    end: int
    place: Place  # how far it has come


class Page(NamedTuple):
    changes: list[Change]
    reading: Reading
    watch: tuple[Probe, int, object] | None  # what to wait for, once it has caught up


def begin(sql: Sql, after: int) -> Reading:
    if (place := log.place_at(sql, after)) is None:
        raise log.diverged(after)
    return Reading(after, log.last_position(sql), place)


def page(sql: Sql, name: str, reading: Reading, now: datetime) -> Page:
    after, end = reading.place.position, log.end(sql)
    if log.place_at(sql, after) != reading.place:
        raise log.diverged(after)
    conversation = Repository(sql).conversation(name)
    conversation.require_writable()
    if not (token := conversation.token):
        return Page([], reading._replace(place=end), (last_link, 0, end.link))
    rows = log.page(sql, after, LARGEST, token=token)
    causes: dict[int, int] = {}  # by entry, the position of the first event that changed it
    for row in rows:
        for entry in _changed_by(row.decode()):
            if not reading.start < entry < row.position <= reading.end:
                causes.setdefault(entry, row.position)
    changes = _changes(sql, name, token, causes, now) if causes else []
    if len(changes) != len(causes):
        raise described.damaged(conversation)
    # Nobody has seen one that was hidden as soon as it began.
    changes = [each for each in changes if not (each.retracted and each.position > after)]
    if len(rows) == log.PAGE:
        place = log.place_at(sql, rows[-1].position) or end
        return Page(changes, reading._replace(place=place), None)
    watch = pages.ends, token, pages.ends(sql, [token]).get(token)
    return Page(changes, reading._replace(place=end), watch)


def changed(sql: Sql, conversation: Conversation, since: Place) -> set[int] | None:
    """The positions of the entries that began or changed since. None if it may be any of them."""
    if conversation.erased or log.place_at(sql, since.position) != since:
        return None
    token = conversation.token
    rows = log.page(sql, since.position, LARGEST, token=token) if token else []
    # A pin or a pause from a clock that is behind keeps values that had seemed expired.
    if len(rows) == log.PAGE or any(row.topic in _HOLDING for row in rows):
        return None
    added = {row.position for row in rows if row.topic in _ADDED}
    return added.union(*[_changed_by(row.decode()) for row in rows if row.position not in added])


def entries_at(
    sql: Sql, name: str, token: int, positions: list[int], now: datetime
) -> list[tuple[Entry, bool]]:
    """Each with whether it is retracted."""
    entries, rows = reader.entries_of(sql, name, timeline_page.at(token, positions, now))
    deadlines.confirm_page(sql, entries, now)
    return [(entry, bool(row[0])) for entry, row in zip(entries, rows, strict=True)]


def _changed_by(event: Event) -> tuple[int, ...]:
    if isinstance(event, VisibilityChanged):
        return event.entries
    return (
        (event.entry,) if isinstance(event, EntryEvent) and not isinstance(event, _UNSEEN) else ()
    )


def _changes(
    sql: Sql, name: str, token: int, causes: dict[int, int], now: datetime
) -> list[Change]:
    found = entries_at(sql, name, token, list(causes), now)
    known = _records(sql, [entry for entry, _ in found])
    by_position = {pair[0].position: pair for pair in found}
    last = {cause: entry for entry, cause in causes.items()}
    changes = []
    for position, cause in causes.items():
        if position in by_position:
            entry, retracted = by_position[position]
            # One event may change many entries, and a reader may stop between them.
            own = {"cursor": cause - (last[cause] != position), "record": known.get(entry.id)}
            changes.append(assemble(Change, {**vars(entry), **own, "retracted": retracted}))
    return changes


def _records(sql: Sql, entries: list[Entry]) -> dict[str, object]:
    def find(kind: str) -> list[Any]:
        return Repository(sql).find_many([e.id for e in entries if e.kind == kind], kind)

    found: list[Any] = records.of_submissions(sql, find("submission"))
    return {each.id: each for each in found + records.of_streams(sql, find("stream"))}
