"""The pages table: runs of one conversation's events, compressed and sealed with its key."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from importlib.resources import files
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import zstandard

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation_events import ConversationErased
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure.database import tables
from ebbstore.infrastructure.database.keyring import ERASED, PUBLIC, Cipher, Keyring
from ebbstore.infrastructure.encryption import NONCE_BYTES, decrypt, encrypt
from ebbstore.projections.view import Query, Row, Sql, marks, scalar, slices

PAGE_BYTES = 128 * 1024  # before compression
_SEPARATOR = b"\xff"  # never part of UTF-8
_SMALL_BYTES = 1024  # a page up to this size comes with the row that points at it
_FETCHED = 512
_ERASURE = re.compile(rf"\w+ 1 {re.escape(ConversationErased.TOPIC)}\n".encode())
_EVENT_OVERHEAD = 120  # in memory
# The names of the fields, so that a page of one event need not spell them. Part of the format.
DICTIONARY = (files(__package__) / "dictionary.txt").read_bytes()
# An erasure's page lies apart. Among deleted ones it would keep a page of PostgreSQL's index.
_FILED_UNDER = "CASE WHEN k.wrapped = ? THEN -k.token ELSE k.token END"

Page: TypeAlias = dict[int, bytes]
"""Events by position, in order. Each is a line with its id, version and topic, and its content."""
Loaded: TypeAlias = dict[Row, Page]
"""Pages by the first two fields of their headers."""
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
    """A page's row. `data` is None unless it is small, and `wrapped` is its conversation's key."""

    token: int
    last: int
    events: int
    nonce: bytes
    data: bytes | None
    wrapped: bytes


def _columns(page: str) -> str:
    small = f"CASE WHEN length({page}.data) <= {_SMALL_BYTES} THEN {page}.data END"
    return f"{page}.last_position, {page}.event_count, {page}.nonce, {small}"


def _place(token: int, last: int, count: int) -> bytes:
    return f"{token} {last} {count}".encode()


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
    sealed = encrypt(cipher.pages, compressed, _place(token, positions[-1], len(page)))
    filed_under = -token if cipher is PUBLIC else token
    about = filed_under, positions[-1], len(page), len(plain)
    return *about, sealed[:NONCE_BYTES], sealed[NONCE_BYTES:]


def insert(sql: Sql, row: Row, page: Page | None = None) -> None:
    """With `page`, the next read of it needs no decrypting."""
    sql.run("INSERT INTO pages VALUES (?, ?, ?, ?, ?, ?)", row)
    if page:
        token, last, count, size, nonce, _ = row
        _remember(sql, (abs(token), last, count, nonce), page, size)


def _remember(sql: Sql, key: Row, page: Page, size: int) -> None:
    # With its nonce, since all else about a page may repeat after a rollback or a restore.
    sql.keyring.cache.put(key, page, size + _EVENT_OVERHEAD * (len(page) + 2))


def _unpack(sql: Sql, header: Header, data: bytes) -> Page:
    token, last, count, nonce, _, wrapped = header
    try:
        cipher: Cipher = sql.keyring.cipher(sql, token, wrapped)
    except StoreCorrupt:
        return {}
    compressed = decrypt(cipher.pages, data, _place(token, last, count), nonce or b"")
    if compressed is None:
        return {}
    try:
        plain = _contexts.decompressor.decompress(compressed)
        steps, *events = plain.split(_SEPARATOR)
        _, *positions = accumulate(map(int, steps.split()), initial=token)
        page = dict(zip(positions, events, strict=True))
    except (zstandard.ZstdError, ValueError):
        return {}
    # Anyone can zero a key and seal a page under the public one, so that passes for no content.
    if cipher is PUBLIC and not (len(events) == 1 and _ERASURE.match(events[0])):
        return {}
    if len(page) != count or positions[-1:] != [last]:
        return {}
    _remember(sql, header[:4], page, len(plain))
    return page


def load(sql: Sql, headers: Iterable[Header]) -> Loaded:
    """A damaged page is empty, so that it fails only those who want one of its events."""
    found: Loaded = {}
    large: list[Header] = []
    for header in headers:
        page = sql.keyring.cache.get(header[:4])
        if page is None and header.data is not None:
            page = _unpack(sql, header, header.data)
        elif page is None:
            large.append(header)
        found[header[:2]] = page or {}
    for some in slices(large, _FETCHED):
        stored = _fetch(sql, some)
        found |= {h[:2]: _unpack(sql, h, stored[h[:2]]) for h in some if h[:2] in stored}
    return found


def _fetch(sql: Sql, headers: list[Header]) -> dict[Row, bytes]:
    wanted = ",".join(["(CAST(? AS BIGINT), CAST(? AS BIGINT))"] * len(headers))
    query = (
        f"SELECT token, last_position, data FROM (VALUES {wanted}) w CROSS JOIN pages"
        " WHERE token = w.column1 AND last_position = w.column2"
    )
    rows = sql.all(query, [number for header in headers for number in header[:2]])
    return {row[:2]: row[2] for row in rows}


def pointed_at(sql: Sql, query: Query) -> Pointed:
    rows, count = sql.all(_join(*query[:-1]), query.params), len(query.pointers)
    token = -2 - 4 * count  # the key follows, and then four columns for each pointer's page
    nonces = range(token + 4, 0, 4)
    # Most rows share their page with others, and its nonce alone tells it from the rest.
    headers = {
        nonce: tuple.__new__(Header, (row[token], *row[at - 2 : at + 2 or None], row[token + 1]))
        for at in nonces
        for nonce, row in {row[at]: row for row in rows}.items()
        if nonce
    }
    loaded = load(sql, headers.values())
    pages = {nonce: loaded[header[:2]] for nonce, header in headers.items()}
    events = [
        [pages[row[at]].get(row[pointer]) if row[at] else None for row in rows]
        for pointer, at in enumerate(nonces, token - count)
    ]
    return rows, events, token - count


@lru_cache(maxsize=1024)
def _join(columns: str, tables: str, token: str, pointers: tuple[str, ...], where: str) -> str:
    columns = ", ".join([columns, *pointers, token, Keyring.wrapped_of(token)])
    for n, pointer in enumerate(pointers):
        columns += f", {_columns(f'p{n}')}"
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


def between(sql: Sql, tokens: Sequence[int], after: int, until: int) -> list[Header]:
    """These conversations' pages that end after `after`, up to the first that reaches `until`."""
    query = (
        f"SELECT k.token, {_columns('p')}, k.wrapped FROM secrets k CROSS JOIN pages p"
        f" WHERE k.token IN ({marks(tokens)}) AND p.token = {_FILED_UNDER} AND p.last_position > ?"
        f" AND p.last_position <= COALESCE({_holding('k.token', '?')}, {LARGEST}) ORDER BY 1, 2"
    )
    return sql.map(Header._make, query, (*tokens, ERASED, after, until))


def following(sql: Sql, token: int, after: int, limit: int) -> list[Header]:
    query = (
        f"SELECT abs(token), {_columns('p')}, {Keyring.wrapped_of('?')}"
        f" FROM pages p WHERE token = COALESCE((SELECT {_FILED_UNDER} FROM secrets k"
        " WHERE k.token = ?), ?) AND last_position > ? ORDER BY last_position LIMIT ?"
    )
    return sql.map(Header._make, query, (token, ERASED, token, token, after, limit))


def cuts(sql: Sql, token: int, size: int) -> list[int]:
    """The positions that end a conversation's runs of about `size` bytes."""
    query = (
        "SELECT max(last_position) FROM (SELECT last_position,"
        " CAST(sum(size) OVER (ORDER BY last_position) AS BIGINT) / ? AS run"
        " FROM pages WHERE token = ?) p GROUP BY run ORDER BY 1"
    )
    return [position for (position,) in sql.all(query, (size, token))]


def ends(sql: Sql, tokens: list[int]) -> dict[int, int | None]:
    """Each conversation's last position, or None once it is erased."""
    last = "SELECT max(last_position) FROM pages p WHERE p.token = k.token"
    query = f"SELECT token, ({last}) FROM secrets k WHERE token IN ({marks(tokens)})"
    return dict(sql.all(query, tokens))


def count(sql: Sql, token: int | None = None) -> int:
    """The events of one conversation, or of all."""
    where, params = ("", ()) if token is None else (" WHERE token = ?", (token,))
    return int(scalar(sql, f"SELECT sum(event_count) FROM pages{where}", params) or 0)


def delete(
    sql: Sql, token: int, first: int = 0, last: int = LARGEST, new: Row | None = None
) -> None:
    """`new` takes their place."""
    rows = "FROM pages WHERE token = ? AND last_position BETWEEN ? AND ?"
    gone = f"(SELECT COALESCE(sum(length(data)), 0) {rows})"
    sql.run(
        f"UPDATE freed SET bytes = bytes + {gone} - ? WHERE EXISTS (SELECT 1 {rows})",
        (token, first, last, len(new[-1]) if new else 0, token, first, last),
    )
    sql.run(f"DELETE {rows}", (token, first, last))
    if new:
        insert(sql, new)


def freed(sql: Sql) -> int:
    return found if type(found := scalar(sql, "SELECT bytes FROM freed")) is int else 0


def copy(sql: Sql, out: Sql) -> Iterator[int]:
    """Yields how many events each step copied."""
    out.run("UPDATE freed SET bytes = ?", (freed(sql),))
    for rows in tables.copy(sql, out, "pages", ("token", "last_position"), 16):
        yield sum(row[2] for row in rows if type(row[2]) is int)
