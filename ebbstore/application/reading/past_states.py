"""A conversation as it stood, read from the log alone, a page at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from ebbstore.domain import records
from ebbstore.domain.conversation_events import (
    ConversationPinned,
    ConversationUnpinned,
    VisibilityChanged,
)
from ebbstore.domain.entry import EntryAdded, EntryAggregate, EntryEvent
from ebbstore.domain.event import topics_of
from ebbstore.domain.records import ConversationState
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log
from ebbstore.infrastructure.eventlog.chain import START, Place

_FIRST_TOPICS, _ENTRY_TOPICS = sorted(topics_of(EntryAdded)), topics_of(EntryEvent)
_REMEMBERED = 64
_WORD = 256


@dataclass
class _Flags:
    """What a conversation's own events have set, up to a place. It holds nothing to erase."""

    place: Place = START
    pinned: bool = False
    hidden: dict[int, int] = field(default_factory=dict)  # a bit for each position, in words

    def apply(self, event: object) -> None:
        if isinstance(event, ConversationPinned | ConversationUnpinned):
            self.pinned = isinstance(event, ConversationPinned) or event.remaining > 0
        elif isinstance(event, VisibilityChanged):
            for word, bit in (divmod(entry, _WORD) for entry in event.entries):
                self.hidden[word] = self.hidden.get(word, 0) & ~(1 << bit) | event.HIDES << bit

    def hides(self, entry: int) -> bool:
        word, bit = divmod(entry, _WORD)
        return bool(self.hidden.get(word, 0) >> bit & 1)


class PastStates:
    """An index leads to an entry's events, but none to retractions and pins.

    So those are found in one pass over the conversation, and remembered for the next page.
    The same pass checks that the index hides no event.
    """

    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions
        self._remembered = lru_cache(_REMEMBERED)(lambda token, position: [_Flags()])

    def at(self, conversation: str, position: int, after: int, limit: int) -> ConversationState:
        def locate(sql: Connection) -> tuple[int, Place]:
            found = Repository(sql).confirmed(conversation)
            return 0 if found.erased else found.token, log.place_at(sql, position) or log.end(sql)

        token, place = self._transactions.read(locate)
        if not token:
            return _state([], _Flags(), set(), None)
        flags = self._flags(token, position, place)
        page: list[EntryAggregate[Any]] = []
        expired: set[str] = set()
        more = False
        for rows in self._pages(token, after, place.position, limit + 1, topics=_FIRST_TOPICS):
            room = limit - len(page)
            more = len(rows) > room
            page += self._replay(rows[:room], place.position, expired)
        # Erased between two reads, so this is a part.
        if self._transactions.read(lambda sql: Repository(sql).conversation(conversation)).erased:
            return self.at(conversation, position, after, limit)
        last = page[-1].origin.entry if page else after
        return _state(page, flags, expired, last if more else None)

    def _flags(self, token: int, position: int, place: Place) -> _Flags:
        slot = self._remembered(token, position)
        known = slot[0]
        if known.place == place:
            return known
        # The place moves if the position is past the end of the log, or the log was replaced.
        held = self._transactions.read(partial(log.place_at, position=known.place.position))
        if known.place.position > place.position or held != known.place:
            known = _Flags()
        flags = _Flags(place, known.pinned, known.hidden.copy())
        after, until = known.place.position, place.position
        for rows in self._pages(token, after, until, until, checking=True):
            for row in rows:
                if row.topic not in _ENTRY_TOPICS:
                    flags.apply(row.decode())
        slot[0] = flags
        return flags

    def _pages(
        self,
        token: int,
        after: int,
        until: int,
        most: int,
        *,
        topics: Sequence[str] = (),
        checking: bool = False,
    ) -> Iterator[list[log.Logged]]:
        def read(sql: Connection) -> list[log.Logged]:
            rows = log.page(sql, after, until, limit, token=token, topics=topics)
            if checking:
                log.require_indexed(sql, rows)
            return rows

        while limit := min(most, log.PAGE):
            yield (rows := self._transactions.read(read))
            if len(rows) < limit:
                return
            after, most = rows[-1].position, most - limit

    def _replay(self, firsts: list[log.Logged], until: int, expired: set[str]) -> list[Any]:
        if not firsts:
            return []
        positions = [row.position for row in firsts]
        replayed = self._transactions.read(lambda sql: Repository(sql).replay(positions, until))
        for entry, has_expired in replayed:
            expired.update(ref.id for ref in entry.refs() if has_expired and ref.expires_at)
        return [entry for entry, _ in replayed]


def _state(
    page: list[EntryAggregate[Any]], flags: _Flags, expired: set[str], more_after: int | None
) -> ConversationState:
    found = [aggregate.record() for aggregate in page]

    def only(kind: type[records.T]) -> tuple[records.T, ...]:
        return tuple(record for record in found if isinstance(record, kind))

    return ConversationState(
        submissions=only(records.Submission),
        messages=only(records.Message),
        outputs=only(records.Output),
        streams=only(records.Stream),
        retracted=frozenset(entry.id for entry in page if flags.hides(entry.origin.entry)),
        expired=frozenset(expired),
        pinned=flags.pinned,
        more_after=more_after,
    )
