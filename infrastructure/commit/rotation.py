"""Gives a conversation a fresh key. Its pages and chunks are sealed anew, and the old key is gone.

The chain's digests stay, so the salts that earlier keys gave are kept, under the present key.
"""

from collections.abc import Mapping

from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.database import keyring, settings
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.keyring import Cipher
from ebbstore.infrastructure.eventlog import mapper, pages, purges

_PAGES = 64  # in memory at once
_LEFT = "rotating"  # a setting: the tokens between which keys have yet to be rotated


def rotate(sql: Connection, token: int, replaced: Mapping[int, bytes]) -> Cipher:
    """`replaced` gives other bytes for some events, by position."""
    if sql.unwritten:
        sql.unwritten()
    before = keyring.wrapped_keys(sql, [token]).get(token)
    old = sql.keyring.cipher(sql, token, before)
    wrapped, new = sql.keyring.fresh(sql, token)
    after = 0
    while headers := pages.after(sql, token, after, _PAGES):
        rows = []
        for header, page in zip(headers, pages.load(sql, headers), strict=True):
            if not page:
                raise mapper.unreadable(f"The page up to position {header.last}")
            events = {position: replaced.get(position, event) for position, event in page.items()}
            rows.append(pages.pack(new, token, events, thorough=len(events) > 1))
        pages.delete(sql, token, after + 1, after := headers[-1].last, *rows)
    segments.reseal(sql, token, before, wrapped)
    keyring.keep_salts(sql, token, new, [*keyring.earlier_salts(sql, token, old), old.salt])
    sql.keyring.replace(sql, token, wrapped)
    purges.add_whole_store(sql)
    return new


def left(sql: Connection) -> tuple[int, int] | None:
    """The first and the last token that a change of the host's key has yet to rotate."""
    first, _, last = str(settings.read(sql).get(_LEFT)).partition(" ")
    return (int(first), int(last)) if first.isdecimal() and last.isdecimal() else None


def leave(sql: Connection, tokens: tuple[int, int] | None) -> None:
    settings.put(sql, **{_LEFT: " ".join(map(str, tokens or ()))})
