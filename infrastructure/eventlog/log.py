"""Reading the log: in order, by conversation, or where a view points."""

from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from hashlib import sha256
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, TypeVar, cast

from eventsourcing.persistence import Notification

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation_events import ConversationErased, EntriesRedacted
from ebbstore.domain.entry import EntryEvent
from ebbstore.domain.errors import Conflict, StoreCorrupt
from ebbstore.domain.event import EVENT_TYPES, Event
from ebbstore.infrastructure.database import keyring
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import chain, mapper, pages
from ebbstore.infrastructure.eventlog.chain import START, Chained, Place
from ebbstore.infrastructure.eventlog.head import digest
from ebbstore.projections import aggregates, timeline
from ebbstore.projections.view import Answer, Query, Row

T = TypeVar("T")
PAGE = 256
TABLES = "events", "pages", "secrets"
_NO_EVENT = (None,) * 4
_UNREADABLE = ("", 0, "unreadable", b"?")  # raises when it is decoded


class Logged(NamedTuple):
    id: str
    version: int
    topic: str
    content: bytes
    position: int

    @property
    def state(self) -> bytes:
        """What the recorder was given."""
        return self.content if self.topic in EVENT_TYPES else b64decode(self.content)

    def notification(self) -> Notification:
        return Notification(self.id, self.version, self.topic, self.state, self.position)

    def decode(self) -> Event:
        return mapper.decode(self.id, self.version, self.topic, self.content)


def fields(event: bytes) -> tuple[str, int, str, bytes]:
    name, _, content = event.partition(b"\n")
    try:
        id, version, topic = name.decode().split(" ", 2)
        return id, int(version), topic, content
    except ValueError:
        return _UNREADABLE


def _logged(position: int, event: bytes | None) -> Logged:
    if event is None:
        raise mapper.unreadable(f"Position {position}")
    return tuple.__new__(Logged, (*fields(event), position))  # its own __new__ runs Python


class Checked(NamedTuple):
    """An event as verify sees it. It was erased if it has neither content nor a fault."""

    position: int
    token: int
    link: bytes
    event: Logged | None
    fault: str | None


def _current(sql: Connection) -> Connection:
    """A transaction reads its own events too."""
    if sql.unwritten:
        sql.unwritten()
    return sql


def end(sql: Connection) -> Place:
    return chain.end(_current(sql))


def last_position(sql: Connection) -> int:
    return end(sql).position


def chained_at(sql: Connection, position: int) -> Chained | None:
    return next(iter(chain.read(_current(sql), position - 1, position)), None)


def place_at(sql: Connection, position: int) -> Place | None:
    """None past the end. Erasure, merging and compact change no link, and a backup keeps them."""
    if position == 0:
        return START
    return Place(position, found.link) if (found := chained_at(sql, position)) else None


def diverged(position: int) -> Conflict:
    return Conflict(
        f"This store's log does not hold what was read up to position {position}, as after a "
        "restore. Drop what you made from it, and read it from the start."
    )


def _pages_of(
    sql: Connection, chained: list[Chained]
) -> tuple[dict[int, pages.Page], dict[int, bytes]]:
    """By token, the events that can be read, and the keys of the conversations that have some.

    So zeros for a key do not pass for an erasure, unless the erasure's own page follows.
    """
    first, last = chained[0].position, chained[-1].position
    events = dict.fromkeys([each.token for each in chained], pages.Page())
    headers, keys = pages.scan(sql, [(token, first, last) for token in events], lazy=True), {}
    for (token, *_, key), page in zip(headers, pages.load(sql, headers), strict=True):
        if page:  # most have one page, which need not be copied
            events[token], keys[token] = events[token] | page if token in keys else page, key
    return events, keys


def stored_page(sql: Connection, after: int) -> tuple[list[Checked], dict[int, str]]:
    """Events checked against their digests, erased ones too, and the chain's faults by position."""
    faults: dict[int, str] = {}
    if not (chained := chain.read(_current(sql), after, after + 10 * chain.RUN, faults)):
        return [], faults
    events, keys = _pages_of(sql, chained)

    @cache
    def salts(token: int, is_earlier: bool) -> list[bytes]:
        cipher = sql.keyring.cipher(sql, token, keys[token])
        return keyring.earlier_salts(sql, token, cipher) if is_earlier else [cipher.salt]

    found = [
        _checked(c, events[c.token].get(c.position), keys.get(c.token), salts) for c in chained
    ]
    return found, faults


def _checked(
    chained: Chained,
    event: bytes | None,
    key: bytes | None,
    salts: Callable[[int, bool], list[bytes]],
) -> Checked:
    """A stub passes here. The redaction that vouches for it comes later in the log."""
    position, token, expected, name, link = chained
    erased, here = key == keyring.ERASED, f"the event at position {position}"
    if event is None:
        return Checked(position, token, link, None, None if erased else f"{here} cannot be read")
    logged, fault = _logged(position, event), None
    if mapper.is_stub(logged.content):
        sound = True
    elif name:
        sound = event.startswith(name + b"\n") and sha256(logged.content).digest() == expected
    else:
        known = (salt for is_earlier in (False, True) for salt in salts(token, is_earlier))
        sound = any(digest(salt, position, event) == expected for salt in known)
    if not sound:
        fault = f"the content of {here} was altered"
    elif erased != (logged.topic == ConversationErased.TOPIC):
        fault = f"{here} does not agree with its key about an erasure"
    return Checked(position, token, link, logged, fault)


class Stubs:
    """Holds each rewritten event against the redactions that follow it."""

    def __init__(self) -> None:
        self.count = 0
        self._open: dict[int, dict[str, str]] = {}  # by token, as a redaction lists them

    @property
    def unvouched(self) -> list[int]:
        return [int(position) for listed in self._open.values() for position in listed]

    def meet(self, row: Checked) -> None:
        if not (it := row.event):
            return
        if mapper.is_stub(it.content):
            whole = f"{it.id} {it.version} {it.topic}\n".encode() + it.content
            self._open.setdefault(row.token, {})[str(row.position)] = sha256(whole).hexdigest()
            self.count += 1
        elif it.topic == ConversationErased.TOPIC:
            self._open.pop(row.token, None)
        elif it.topic == EntriesRedacted.TOPIC and not row.fault:
            listed = cast(EntriesRedacted, it.decode()).stubs
            self._open[row.token] = dict(self._open.get(row.token, {}).items() - listed.items())


def checked(sql: Connection) -> Iterator[Checked]:
    """The whole log, stopping at the first event that breaks the chain."""
    position, last = 0, last_position(sql)
    stubs = Stubs()
    unerased: dict[int, int] = {}  # by token, a position that is gone, until its erasure comes
    while position < last:
        rows, faults = stored_page(sql, position)
        for fault in (*(row.fault for row in rows if row.fault), *faults.values()):
            raise StoreCorrupt(f"The log is damaged: {fault}. Restore a backup.")
        if not rows:
            raise mapper.unreadable(f"The page after position {position}")
        for row in rows:
            stubs.meet(row)
            if not row.event:
                unerased.setdefault(row.token, row.position)
            elif row.event.topic == ConversationErased.TOPIC:
                unerased.pop(row.token, None)
        yield from rows
        position = rows[-1].position
    for position in (*unerased.values(), *stubs.unvouched):
        raise mapper.unreadable(f"Position {position}")


def page(
    sql: Connection,
    after: int,
    until: int,
    limit: int = PAGE,
    *,
    token: int | None = None,
    topics: Sequence[str] = (),
) -> list[Logged]:
    """Erased events are skipped."""
    if token is None:
        rows = _in_order(sql, after, min(until, last_position(sql)), min(limit, PAGE))
    else:
        rows = _of_conversation(_current(sql), token, after, until, max(min(limit, PAGE), 1))
    if topics:
        rows = (row for row in rows if row.topic in topics)
    return list(islice(rows, limit))


def events_of(
    sql: Connection, token: int, after: int = 0, topics: Sequence[str] = ()
) -> Iterator[tuple[int, Any]]:
    """A conversation's events after a position, each with its own, read a page at a time."""
    while token and (rows := page(sql, after, LARGEST, token=token, topics=topics)):
        yield from ((row.position, row.decode()) for row in rows)
        after = rows[-1].position


def _in_order(sql: Connection, after: int, until: int, step: int) -> Iterator[Logged]:
    while after < until:
        if not (chained := chain.read(sql, after, min(after + step, until))):
            raise mapper.unreadable(f"The page after position {after}")
        events, keys = _pages_of(sql, chained)
        for position, token, _, _, _ in chained:
            if (event := events[token].get(position)) or keys.get(token) != keyring.ERASED:
                yield _logged(position, event)
        after, step = chained[-1].position, PAGE


def _of_conversation(
    sql: Connection, token: int, after: int, until: int, step: int
) -> Iterator[Logged]:
    while after < until:
        wanted, count, reached = list[pages.Header](), 0, until
        for header in pages.after(sql, token, after, step):
            if not (type(header.last) is type(header.events) is int and header.last > after):
                raise mapper.unreadable(f"The page after position {after}")
            wanted.append(header)
            count += max(header.events, 1)
            if count >= step or header.last >= until:
                reached = min(header.last, until)
                break
        events = pages.Page()
        for header, held in zip(wanted, pages.load(sql, wanted), strict=True):
            if not held:
                raise mapper.unreadable(f"The page up to position {header.last}")
            events |= held
        positions = [p for p in events if after < p <= reached]
        if len(positions) > step:
            reached = positions[step - 1]
        _require_entries(sql, token, after, reached, events)
        yield from (_logged(p, events[p]) for p in positions[:step])
        after, step = reached, min(2 * step, PAGE)


def _require_entries(
    sql: Connection, token: int, after: int, until: int, events: pages.Page
) -> None:
    """Only a walk of the whole chain lists a conversation's events, but the views know most."""
    if entries := timeline.positions(sql, token, after, until, len(events) + 1):
        indexed = _positions(sql, aggregates.histories(entries, until))
        for position in {*entries, *indexed} - events.keys():
            raise mapper.unreadable(f"Position {position}")


def require_indexed(sql: Connection, rows: Sequence[Logged]) -> None:
    """A replay through the index cannot tell that an entry's last events are hidden from it."""
    if theirs := [r for r in rows if issubclass(EVENT_TYPES.get(r.topic, Event), EntryEvent)]:
        one_of_each = {row.id: row for row in theirs}.values()
        entries = [cast(EntryEvent, row.decode()).entry for row in one_of_each]
        query = aggregates.histories(entries, theirs[-1].position)
        for position in {row.position for row in theirs} - _positions(sql, query):
            raise _bad_index(position)


def _positions(sql: Connection, query: Query) -> set[int]:
    rows = sql.all(f"SELECT h.position FROM {query.tables} WHERE {query.where}", query.params)
    return {position for (position,) in rows}


def _bad_index(position: int) -> StoreCorrupt:
    return StoreCorrupt(f"The index of position {position} is damaged. Run `ebbstore rebuild`.")


def events_in(sql: Connection, spans: Sequence[pages.Span]) -> pages.Page:
    return pages.events_in(_current(sql), spans)


def joined(sql: Connection, query: Query, convert: Callable[[Row], T]) -> list[T]:
    """A view's rows, each followed by the id, version, topic and content of its events."""
    return ask_joined(sql, query, convert)()


def ask_joined(
    sql: Connection, query: Query, convert: Callable[[Row], T], *, lazy: bool = True
) -> Answer[list[T]]:
    answer = pages.ask_pointed(_current(sql), query, lazy=lazy)
    return lambda: _joined(*answer(), convert)


def _joined(
    rows: list[Row], columns: list[list[bytes | None]], first: int, convert: Callable[[Row], T]
) -> list[T]:
    found = []
    for number, row in enumerate(rows):
        whole = row[:first]
        for pointer, events in enumerate(columns, first):
            event = events[number]
            whole += fields(event) if event else _NO_EVENT if row[pointer] is None else _UNREADABLE
        found.append(convert(whole))
    return found


def ask_indexed(sql: Connection, query: Query, *, lazy: bool = True) -> Answer[list[Logged]]:
    """The events that the index of aggregates points at, which must be those that it says."""
    answer = pages.ask_pointed(_current(sql), query, lazy=lazy)
    return lambda: _as_indexed(*answer())


def _indexed(sql: Connection, query: Query) -> list[Logged]:
    return ask_indexed(sql, query)()


def _as_indexed(rows: list[Row], columns: list[list[bytes | None]], pointer: int) -> list[Logged]:
    found = []
    for row, event in zip(rows, columns[0], strict=True):
        found.append(logged := _logged(row[pointer], event))
        if (aggregates.packed(logged.id), logged.version) != row[:pointer]:
            raise _bad_index(row[pointer])
    return found


def history(
    sql: Connection,
    id: str,
    after: int = -1,
    until: int = LARGEST,
    limit: int = LARGEST,
    order: str = "ASC",
) -> list[Logged]:
    """One aggregate's events, by version."""
    return _indexed(sql, aggregates.history(id, after, until, limit, order))


def histories(sql: Connection, entries: Sequence[int], until: int = LARGEST) -> list[Logged]:
    """In order, the events up to `until` of the aggregates that begin at these positions."""
    return _indexed(sql, aggregates.histories(entries, until))


def firsts(sql: Connection, ids: Sequence[str]) -> list[Logged]:
    """The first events of those of these aggregates that exist."""
    return _indexed(sql, aggregates.firsts(ids)) if ids else []


def lasts(sql: Connection, entries: Sequence[int]) -> list[Logged]:
    """The last events of the aggregates that begin here, each of which has more than one."""
    return _indexed(sql, aggregates.lasts(entries))


def at(sql: Connection, position: int) -> Logged | None:
    """An aggregate's first event, unless it was erased."""
    return next(iter(histories(sql, [position], position)), None)


def copy(sql: Connection, out: Connection) -> Iterator[int]:
    """Yields how far it has come."""
    keyring.copy(sql, out)
    out.keyring.unlock(out)
    last = last_position(sql)  # with the erased events, which have no page
    yield from (done for done in accumulate(pages.copy(sql, out), initial=0) if done < last)
    chain.copy(sql, out)
    yield last


def spans(sql: Connection, token: int, until: int, size: int) -> Iterator[tuple[int, int]]:
    """Bounds that cut a conversation, up to `until`, into runs of about `size` bytes of events."""
    cuts = [cut for cut in pages.cuts(_current(sql), token, size)[:-1] if 0 < cut < until]
    return pairwise([0, *cuts, until])


def size(sql: Connection) -> int:
    return max(chain.size(sql) - pages.freed(sql), 0)


def count(sql: Connection, token: int | None = None) -> int:
    """The events that can be read, of one conversation or of all."""
    return pages.count(_current(sql), token)
