"""What a function makes of each entry of a conversation, kept up by reading only what is new."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from ebbstore.application.reading import reader
from ebbstore.application.reading.reader import Load, Reader
from ebbstore.domain import conversation_events as events
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.entry import EntryEvent, ExpiryEvent
from ebbstore.domain.event import topics_of
from ebbstore.domain.records import Entry
from ebbstore.domain.stream_events import StreamMessageKept
from ebbstore.domain.submission_events import SubmissionSettled
from ebbstore.domain.text import INLINE_BYTES
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log, mapper, pages
from ebbstore.projections import entry_rows
from ebbstore.projections.view import optional_moment

_OVERHEAD = 1024  # of an entry, in memory
_CHANGING = topics_of(
    events.VisibilityChanged, events.EntryAnnotated, StreamMessageKept, ExpiryEvent
)
_HOLDING = topics_of(events.ConversationPinned, events.ConversationPaused)
_RELEASING = topics_of(SubmissionSettled, events.ConversationUnpinned, events.ConversationResumed)


class _History(NamedTuple):
    """A conversation as it stood at its `last` event. Readers share it, so none changes it.

    It has the entries up to the position `until`. Those past it did not fit, and are read anew.
    """

    last: tuple[int, bytes]
    until: int
    size: int
    results: dict[int, Any]
    sizes: dict[int, int]
    expiries: dict[int, tuple[bool, datetime | None]]  # of those that were written with a deadline


def mapped(source: Reader, name: str, function: Callable[[Entry], Any], load: Load) -> list[Any]:
    caches, key = source.values.transactions.database.keyring.caches, (name, function, load)
    before: _History | None = caches.histories.get(key)
    kept, clearings = before, caches.clearings

    def select(sql: Connection, now: datetime) -> list[Entry]:
        nonlocal kept
        conversation = Repository(sql).conversation(name)
        if conversation.erased or not conversation.token:
            kept = None
            return []
        for start in (before, None) if before else (None,):
            where = sql, now, conversation
            kept, entries = _catch_up(*where, start) if start else _begin(*where)
            if kept and len(kept.results) + len(entries) == conversation.entries:
                return entries
        raise damaged_view(repr(name))

    entries = source.read(select, load)
    if kept is None:
        if before:  # another process has erased it
            caches.clear()
        return []
    # One conversation must not drive out all the others.
    kept, rest = _with(kept, entries, function, caches.histories.size // 2)
    if kept is not before and clearings == caches.clearings:
        caches.histories.put(key, kept, kept.size)
    return [*kept.results.values(), *map(function, rest)]


def _begin(
    sql: Connection, now: datetime, conversation: Conversation
) -> tuple[_History | None, list[Entry]]:
    ending = pages.ask_last(sql, conversation.token)
    entries = _after(sql, now, conversation, 0)
    last = max(ending().items(), default=None)
    return last and _History(last, 0, _OVERHEAD, {}, {}, {}), entries


def _after(sql: Connection, now: datetime, of: Conversation, position: int) -> list[Entry]:
    rows = entry_rows.between(sql, now, of.token, (position, LARGEST), LARGEST)
    return reader.fold(sql, now, {of.token: of.id}, rows)


def _catch_up(
    sql: Connection, now: datetime, conversation: Conversation, known: _History
) -> tuple[_History | None, list[Entry]]:
    """What still holds, and the entries that are new or changed. None if it is another log's."""
    token, start = conversation.token, known.last[0]
    since = log.events_in(sql, [(token, start, LARGEST)])
    new = [log.fields(event) for position, event in since.items() if position > start]
    if any(topic == events.EntriesRedacted.TOPIC for _, _, topic, _ in new):
        sql.keyring.caches.clear()  # another process did it
        return None, []
    if since.get(start) != known.last[1]:
        return None, []
    last = max(since), since[max(since)]
    changed = _changed(sql, now, token, known, new)
    entries = reader.at(sql, now, conversation, list(changed)) if changed else []
    entries = [entry for entry in entries if not entry.retracted]
    if known.until < last[0]:
        entries += _after(sql, now, conversation, known.until)
    if new or changed or entries:
        results, sizes, expiries = known.results.copy(), known.sizes.copy(), known.expiries.copy()
        size = known.size - sum([sizes.pop(position, 0) for position in changed])
        for position in changed:
            results.pop(position, None)
            expiries.pop(position, None)
        known = _History(last, known.until, size, results, sizes, expiries)
    return known, entries


def _changed(
    sql: Connection,
    now: datetime,
    token: int,
    known: _History,
    new: list[tuple[str, int, str, bytes]],
) -> set[int]:
    """The positions of the known entries that these events, or the clock, have changed."""
    changed: set[int] = set()
    for event in [mapper.decode(*each) for each in new if each[2] in _CHANGING]:
        if isinstance(event, events.VisibilityChanged):
            changed.update(event.entries)
        elif isinstance(event, EntryEvent | events.EntryAnnotated):
            changed.add(event.entry)
    topics = {each[2] for each in new}
    holds, releases = not topics.isdisjoint(_HOLDING), not topics.isdisjoint(_RELEASING)
    doubtful = [
        position
        for position, (expired, due) in known.expiries.items()
        if holds or (releases if due is None else expired != (due <= now))
    ]
    for _, position, _, _, expired, due, *_ in entry_rows.at(sql, now, token, doubtful):
        if known.expiries.get(position) != (expired == 1, optional_moment(due)):
            changed.add(position)
    return {position for position in changed if position <= known.until}


def _with(
    known: _History, entries: list[Entry], function: Callable[[Entry], Any], room: int
) -> tuple[_History, list[Entry]]:
    """Add the entries that fit, and give the rest."""
    last, until, size, results, sizes, expiries = known
    is_in_order = not (results and entries) or entries[0].position > next(reversed(results))
    rest: list[Entry] = []
    for number, entry in enumerate(entries):
        position, ref = entry.position, entry.ref
        weight = _OVERHEAD + (
            0 if ref is None else INLINE_BYTES if entry.value is None else ref.size
        )
        if position > until and size + weight > room:
            rest = entries[number:]
            break
        if ref and ref.expires_at:
            expiries[position] = entry.expired, entry.expires_at
        results[position], sizes[position], size = function(entry), weight, size + weight
    until = rest[0].position - 1 if rest else last[0]
    if not entries and until == known.until:
        return known, rest
    ordered = results if is_in_order else {each: results[each] for each in sorted(results)}
    return _History(last, until, size, ordered, sizes, expiries), rest
