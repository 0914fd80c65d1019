"""The events table: each event's token and digest, in a hash chain. An erasure leaves all of it."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from itertools import chain, count, repeat
from operator import itemgetter
from typing import NamedTuple

import zstandard

from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database import tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections.bulk import Insert
from ebbstore.projections.view import Row, scalar

GENESIS = bytes(32)
RUN = 26  # events in a row, so that two rows fill a page of SQLite's
_TOKEN_BYTES = 5
_WIDTH = _TOKEN_BYTES + 32
LAST_ROW = "SELECT run, link, digests, written FROM events ORDER BY run DESC LIMIT 1"
_RUNS = Insert(
    "INSERT INTO events AS e VALUES {?, ?, ?, ?, ?} ON CONFLICT (run) DO UPDATE SET"
    " link = excluded.link, digests = excluded.digests, written = excluded.written,"
    " format1 = COALESCE(excluded.format1, e.format1)"
)


class Place(NamedTuple):
    """A position with its link, which stands for the whole history up to there."""

    position: int
    link: bytes


START = Place(0, GENESIS)


class Chained(NamedTuple):
    """`name` is set for an event of format 1, whose link covers its id, version and topic."""

    position: int
    token: int
    digest: bytes
    name: bytes | None
    link: bytes


_chained = partial(tuple.__new__, Chained)  # its own __new__ runs Python
_TOKEN, _DIGEST = itemgetter(slice(_TOKEN_BYTES)), itemgetter(slice(_TOKEN_BYTES, None))


def _covered(position: int, entry: bytes, name: bytes) -> bytes:
    """What the link of an event of format 1 covers. That of a later one covers its entry."""
    return b"%b%d %b %d" % (
        entry[_TOKEN_BYTES:],
        position,
        name,
        int.from_bytes(entry[:_TOKEN_BYTES]),
    )


def _damaged(fault: str) -> StoreCorrupt:
    return StoreCorrupt(f"The log is damaged: {fault}. Restore a backup.")


class End:
    """The last row, to which events are added."""

    def __init__(self, row: Row | None) -> None:
        run, self.link, self._digests, written = row or (0, GENESIS, b"", 0)
        self.written: int = written if type(written) is int else 0  # only stats depend on it
        if not (type(self.link) is type(self._digests) is bytes) or len(self._digests) % _WIDTH:
            raise _damaged("its last events were altered")
        self.position: int = run * RUN + len(self._digests) // _WIDTH
        self._names: list[bytes] = []

    @property
    def row(self) -> Row:
        return max(self.position - 1, 0) // RUN, self.link, self._digests, self.written

    def extend(self, sql: Connection, events: Sequence[tuple[int, bytes, bytes | None]]) -> None:
        """Each is a token, a digest and, from format 1 alone, a name."""
        last = self.position + len(events)
        for token, digest, name in events:
            if self.position % RUN == 0:
                self._digests, self._names = b"", []
            entry = token.to_bytes(_TOKEN_BYTES) + digest
            self.position += 1
            covered = entry if name is None else _covered(self.position, entry, name)
            self.link = sha256(self.link + covered).digest()
            self._digests += entry
            if name:
                self._names.append(name)
            if self.position % RUN == 0 or self.position == last:
                names = zstandard.compress(b"\n".join(self._names)) if name else None
                run = (self.position - 1) // RUN
                _RUNS.add(sql, (run, self.link, self._digests, names, self.written), run)


def end(sql: Connection) -> Place:
    rows = sql.all("SELECT run, link, digests, 0 FROM events ORDER BY run DESC LIMIT 2")
    # No link covers a row's number, and a wrong one here would pass for a shorter log.
    if rows and rows[0][0] != (rows[1][0] + 1 if rows[1:] else 0):
        raise _damaged("its last events do not follow those before")
    last = End(rows[0] if rows else None)
    return Place(last.position, last.link)


def size(sql: Connection) -> int:
    """The bytes of the chain, and of all pages that were ever written with it."""
    last = End(sql.one(LAST_ROW))
    return last.position * _WIDTH + last.written


def read(
    sql: Connection, after: int, until: int, faults: dict[int, str] | None = None
) -> list[Chained]:
    """Up to the end of the log. A broken link raises, or else is put in `faults` by position."""
    first = after // RUN
    query = "SELECT run, link, digests, format1 FROM events WHERE run >= ? ORDER BY run LIMIT ?"
    rows = sql.all(query, (max(first - 1, 0), (until - 1) // RUN - first + 2))
    found: list[Chained] = []
    link, expected = GENESIS, first * RUN + 1
    for run, stored, digests, format1 in rows:
        if run >= first:
            start, fault = run * RUN + 1, None
            events = _events(start, link, digests, format1)
            if start != expected:
                fault = f"the events from position {expected} to {start - 1} are missing"
            elif not 0 < len(events) <= RUN or events[-1].link != stored:
                fault = f"the events from position {start} on do not follow from those before"
            if fault and faults is None:
                raise _damaged(fault)
            if fault and faults is not None:
                faults[expected] = fault
            found += events[:RUN]
            expected = start + min(len(events), RUN)
            if expected > until:
                break
        link = stored if type(stored) is bytes else GENESIS
    return [each for each in found if after < each.position <= until]


def _events(start: int, link: bytes, digests: bytes, format1: bytes | None) -> list[Chained]:
    try:
        entries = [digests[at : at + _WIDTH] for at in range(0, len(digests), _WIDTH)]
        names = zstandard.decompress(format1).split(b"\n") if format1 else []
        covered = [*map(_covered, count(start), entries, names), *entries[len(names) :]]
        links = [link := sha256(link + each).digest() for each in covered]
        tokens = map(int.from_bytes, map(_TOKEN, entries))
        columns = count(start), tokens, map(_DIGEST, entries), chain(names, repeat(None)), links
        return list(map(_chained, zip(*columns, strict=False)))
    except (zstandard.ZstdError, TypeError, MemoryError):
        return []


def has_rows_before_the_start(sql: Connection) -> bool:
    return bool(scalar(sql, "SELECT 1 FROM events WHERE run < 0 LIMIT 1"))


def copy(sql: Connection, out: Connection) -> None:
    deque(tables.copy(sql, out, "events", ("run",), 64), 0)
