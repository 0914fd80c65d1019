"""The pages table: runs of one conversation's events, compressed and encrypted with its key."""

import re
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.resources import files
from itertools import chain, pairwise
from typing import NamedTuple, TypeAlias

import zstandard

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database import tables
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.keyring import ERASED, PUBLIC, Cipher, Keyring
from ebbstore.infrastructure.encryption import NONCE_BYTES, UNDECRYPTABLE, encrypt
from ebbstore.projections.bulk import Insert
from ebbstore.projections.view import Answer, Query, Row, marks, numbers, scalar, slices

PAGE_BYTES = 128 * 1024  # before compression
_SEPARATOR = b"\xff"  # never part of UTF-8
_SMALL_BYTES = 4096  # a page up to this size comes with the row that points at it
_FETCHED = 512
_GAP = 64  # positions that a scan reads through, rather than seek past
_ERASURE = re.compile(rf"\w+ 1 {re.escape(ConversationErased.TOPIC)}\n".encode())
_EVENT_OVERHEAD = 120  # in memory
# The names of the fields, so that a page of one event need not spell them. Part of the format.
DICTIONARY = (files(__package__) / "dictionary.txt").read_bytes()
_PAGES = Insert("INSERT INTO pages VALUES {?, ?, ?, ?, ?, ?}", most=128)

Page: TypeAlias = dict[int, bytes]
"""Events by position, in order. Each is a line with its id, version and topic, and its content."""
Span: TypeAlias = tuple[int, int, int]
"""A conversation's token, and the first and the last of a run of positions."""
Pointed: TypeAlias = tuple[list[Row], list[list[bytes | None]], int]
"""A view's rows, each pointer's event for each row, and the index of a row's first pointer."""


class _Contexts(threading.local):
    def __init__(self) -> None:
        words = zstandard.ZstdCompressionDict(DICTIONARY, zstandard.DICT_TYPE_RAWCONTENT)
        self.quick = zstandard.ZstdCompressor(3, words)
        self.thorough = zstandard.ZstdCompressor(6, words)
        self.decompressor = zstandard.ZstdDecompressor(words)


_contexts = _Contexts()


class Header(NamedTuple):
    """A page's row. `data` may be None if it is large, and `wrapped` is its conversation's key."""

    token: int
    last: int
    events: int
    nonce: bytes
    data: bytes | None
    wrapped: bytes


def _columns(page: str, *, lazy: bool = True) -> str:
    small = f"CASE WHEN length({page}.data) <= {_SMALL_BYTES} THEN {page}.data END"
    data = small if lazy else f"{page}.data"
    return f"{page}.last_position, {page}.event_count, {page}.nonce, {data}"


def _place(token: int, last: int, count: int) -> bytes:
    return b"%d %d %d" % (token, last, count)


def split(events: Page) -> Iterator[Page]:
    page: Page = {}
    size = 0
    for position, event in events.items():
        if page and size + len(event) > PAGE_BYTES:
            yield page
            page, size = {}, 0
        page[position] = event
        size += len(event)
    yield page


def pack(cipher: Cipher, token: int, page: Page, *, thorough: bool = False) -> Row:
    positions = list(page)
    steps = " ".join([str(b - a) for a, b in pairwise([token, *positions])])
    plain = _SEPARATOR.join([steps.encode(), *page.values()])
    compressed = (_contexts.thorough if thorough else _contexts.quick).compress(plain)
    encrypted = encrypt(cipher.pages, compressed, _place(token, positions[-1], len(page)))
    # An erasure's page lies apart. Among deleted ones it would keep a page of PostgreSQL's index.
    filed_under = -token if cipher is PUBLIC else token
    about = filed_under, positions[-1], len(page), len(plain)
    return *about, encrypted[:NONCE_BYTES], encrypted[NONCE_BYTES:]


def insert(sql: Connection, row: Row, page: Page | None = None) -> None:
    """With `page`, the next read of it needs no decrypting."""
    _PAGES.add(sql, row)
    if page:
        _remember(sql, row[1], row[4], page, row[3])


def _remember(sql: Connection, last: int, nonce: bytes, page: Page, size: int) -> None:
    # With its nonce, since all else about a page may repeat after a rollback or a restore.
    sql.keyring.caches.pages.put((last, nonce), page, size + _EVENT_OVERHEAD * (len(page) + 2))


def load(sql: Connection, headers: Sequence[Row]) -> list[Page]:
    """Each header's page. A damaged one is empty, so that it fails only those who need it."""
    found = sql.keyring.caches.pages.get_each([(row[1], row[3]) for row in headers])
    large = [row for row, page in zip(headers, found, strict=True) if not (page or row[4])]
    fetched: dict[Row, bytes] = {}
    for some in slices(large, _FETCHED):
        fetched |= _fetch(sql, some)
    ciphers: dict[int, Cipher] = {}
    decompress = _contexts.decompressor.decompress

    def unpack(token: int, last: int, count: int, nonce: bytes, data: bytes, key: bytes) -> Page:
        try:
            if token not in ciphers:
                ciphers[token] = sql.keyring.cipher(sql, token, key)
            cipher, place = ciphers[token], _place(token, last, count)
            plain = decompress(cipher.pages.decrypt(nonce, data or fetched[token, last], place))
            page = _events(token, plain)
        except (StoreCorrupt, KeyError, zstandard.ZstdError, *UNDECRYPTABLE):
            return {}
        # Anyone can zero a key and encrypt under the public one, so that passes for no content.
        if cipher is PUBLIC and not (count == 1 and _ERASURE.match(page.get(last, b""))):
            return {}
        if len(page) != count or last not in page:
            return {}
        if count > 1:  # or else keeping it would cost as much as unpacking it again
            _remember(sql, last, nonce, page, len(plain))
        return page

    return [page or unpack(*row) for row, page in zip(headers, found, strict=True)]


def _events(position: int, plain: bytes) -> Page:
    """With `find`, which is many times faster than `split` over long events."""
    page, find = {}, plain.find
    end = find(_SEPARATOR)
    *steps, last = plain[:end].split()
    for step in steps:
        position += int(step)
        page[position] = plain[end + 1 : (end := find(_SEPARATOR, end + 1))]
    page[position + int(last)] = plain[end + 1 :]
    return page


def _fetch(sql: Connection, headers: list[Row]) -> dict[Row, bytes]:
    query = (
        f"SELECT token, last_position, data FROM {numbers(len(headers), 2)} CROSS JOIN pages"
        " WHERE token = w.column1 AND last_position = w.column2"
    )
    rows = sql.all(query, [number for header in headers for number in header[:2]])
    return {row[:2]: row[2] for row in rows}


def ask_pointed(sql: Connection, query: Query, *, lazy: bool = True) -> Answer[Pointed]:
    """Without `lazy` it takes no second round trip, but fetches a page for each row."""
    answer = sql.ask(_join(*query[:-1], lazy), query.params)
    return lambda: _pointed(sql, answer(), len(query.pointers))


def _pointed(sql: Connection, rows: list[Row], count: int) -> Pointed:
    token = -2 - 4 * count  # the key follows, and then four columns for each pointer's page
    nonces = range(token + 4, 0, 4)
    # Most rows share their page with others, and its nonce alone tells it from the rest.
    headers = {
        nonce: (row[token], *row[at - 2 : at + 2 or None], row[token + 1])
        for at in nonces
        for nonce, row in {row[at]: row for row in rows}.items()
        if nonce
    }
    pages = dict(zip(headers, load(sql, list(headers.values())), strict=True))
    events = [
        [pages[row[at]].get(row[pointer]) if row[at] else None for row in rows]
        for pointer, at in enumerate(nonces, token - count)
    ]
    return rows, events, token - count


@lru_cache(maxsize=1024)
def _join(
    columns: str, tables: str, token: str, pointers: tuple[str, ...], where: str, lazy: bool
) -> str:
    columns = ", ".join([columns, *pointers, token, Keyring.wrapped_of(token)])
    for n, pointer in enumerate(pointers):
        columns += f", {_columns(f'p{n}', lazy=lazy)}"
        tables += (
            f" LEFT JOIN pages p{n} ON p{n}.token = {token}"
            f" AND p{n}.last_position = {_holding(token, pointer)}"
        )
    return f"SELECT {columns} FROM {tables} WHERE {where}"


def _holding(token: str, position: str) -> str:
    """An expression for the last position of the first page that reaches this position."""
    return (
        f"(SELECT q.last_position FROM pages q WHERE q.token = {token}"
        f" AND q.last_position >= {position} ORDER BY q.last_position LIMIT 1)"
    )


def scan(sql: Connection, spans: Sequence[Span], *, lazy: bool = False) -> list[Row]:
    """The headers of the pages that hold these spans, each once. A token's spans must be in order.

    With `lazy`, a large page is left for `load` to fetch, unless that finds it in the cache.
    """
    found: list[Row] = []
    covered = [
        (*span, before[2] if before[0] == span[0] else 0)
        for before, span in pairwise([(-1, 0, 0), *spans])
    ]
    for some in slices(covered, _FETCHED):
        found += sql.all(_scan(len(some), lazy), [*chain.from_iterable(some), ERASED])
    return found


@lru_cache(maxsize=1024)
def _scan(spans: int, lazy: bool) -> str:
    end, covered = _holding("w.column1", "w.column3"), _holding("w.column1", "w.column4")
    return (
        f"SELECT w.column1, {_columns('p', lazy=lazy)}, k.wrapped FROM {numbers(spans, 4)}"
        " LEFT JOIN secrets k ON k.token = w.column1 CROSS JOIN pages p"
        " WHERE p.token = CASE WHEN k.wrapped = ? THEN -w.column1 ELSE w.column1 END"
        f" AND p.last_position BETWEEN w.column2 AND COALESCE({end}, {LARGEST})"
        f" AND (w.column4 = 0 OR p.last_position > {covered})"
    )


def after(sql: Connection, token: int, position: int, limit: int) -> list[Header]:
    """The first of a conversation's pages that end past a position, in order."""
    key = scalar(sql, f"SELECT {Keyring.wrapped_of('?')}", (token,))
    where = "token = ? AND last_position > ? ORDER BY last_position LIMIT ?"
    params = -token if key == ERASED else token, position, limit
    rows = sql.all(f"SELECT {_columns('p')} FROM pages p WHERE {where}", params)
    return [Header._make((token, *row, key)) for row in rows]


def events_in(sql: Connection, spans: Sequence[Span]) -> Page:
    """The events of these spans that can be read, and their neighbours on the same pages."""
    events: Page = {}
    for page in load(sql, scan(sql, spans, lazy=sql.IS_LOCAL)):
        events |= page
    return events


def spans_of(token: int, positions: list[int]) -> list[Span]:
    """Runs that cover these positions, and few others. They must be in order."""
    is_dense = positions[-1] - positions[0] - len(positions) < _GAP
    gaps = () if is_dense else [gap for gap in pairwise(positions) if gap[1] - gap[0] > _GAP]
    edges = [positions[0], *chain.from_iterable(gaps), positions[-1]]
    return [(token, *run) for run in zip(edges[::2], edges[1::2], strict=True)]


def cuts(sql: Connection, token: int, size: int) -> list[int]:
    """The positions that end a conversation's runs of about `size` bytes."""
    query = (
        "SELECT max(last_position) FROM (SELECT last_position,"
        " CAST(sum(size) OVER (ORDER BY last_position) AS BIGINT) / ? AS run"
        " FROM pages WHERE token = ?) p GROUP BY run ORDER BY 1"
    )
    return [position for (position,) in sql.all(query, (size, token))]


def ask_last(sql: Connection, token: int) -> Answer[Page]:
    """A conversation's last page."""
    where = "token = ? ORDER BY last_position DESC LIMIT 1"
    columns = f"token, {_columns('p', lazy=sql.IS_LOCAL)}, {Keyring.wrapped_of('p.token')}"
    answer = sql.ask(f"SELECT {columns} FROM pages p WHERE {where}", (token,))
    return lambda: next(iter(load(sql, answer())), {})


def ends(sql: Connection, tokens: list[int]) -> dict[int, int | None]:
    """Each conversation's last position, or None once it is erased."""
    last = "SELECT max(last_position) FROM pages p WHERE p.token = k.token"
    query = f"SELECT token, ({last}) FROM secrets k WHERE token IN ({marks(tokens)})"
    return dict(sql.all(query, tokens))


def count(sql: Connection, token: int | None = None) -> int:
    """The events of one conversation, or of all."""
    where, params = ("", ()) if token is None else (" WHERE token = ?", (token,))
    return int(scalar(sql, f"SELECT sum(event_count) FROM pages{where}", params) or 0)


def delete(sql: Connection, token: int, first: int = 0, last: int = LARGEST, *new: Row) -> None:
    """The `new` take their place."""
    rows = "FROM pages WHERE token = ? AND last_position BETWEEN ? AND ?"
    gone = f"(SELECT COALESCE(sum(length(data)), 0) {rows})"
    sql.run(
        f"UPDATE freed SET bytes = bytes + {gone} - ? WHERE EXISTS (SELECT 1 {rows})",
        (token, first, last, sum(len(row[-1]) for row in new), token, first, last),
    )
    sql.run(f"DELETE {rows}", (token, first, last))
    for row in new:
        insert(sql, row)


def freed(sql: Connection) -> int:
    return found if type(found := scalar(sql, "SELECT bytes FROM freed")) is int else 0


def copy(sql: Connection, out: Connection) -> Iterator[int]:
    """Yields how many events each step copied."""
    out.run("UPDATE freed SET bytes = ?", (freed(sql),))
    for rows in tables.copy(sql, out, "pages", ("token", "last_position"), 16):
        yield sum(row[2] for row in rows if type(row[2]) is int)
