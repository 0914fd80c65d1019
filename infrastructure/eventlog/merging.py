"""Merges a conversation's small pages into full ones, which compress far better.

Pages are read and packed with no lock held. One short transaction then swaps those that are still
as they were read, so a kill, a reader or an erasure meets either the old pages or the new.
"""

from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.database import settings
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.database.keyring import PUBLIC
from ebbstore.infrastructure.eventlog import chain, pages
from ebbstore.projections.view import Row, marks

# No merge spans two of these. So what a replay in the log's order must keep unpacked fits into the
# cache, however many conversations take turns, while their events average under a kilobyte.
_EPOCH = 8192
_WINDOW = 1024  # positions whose conversations are looked at in one step
_STEP_BYTES = 2**20


class _Small(NamedTuple):
    header: pages.Header
    size: int


class _Merged(NamedTuple):
    old: list[pages.Header]
    new: Row


class Plan(NamedTuple):
    """It moves the mark, up to which no page is left to merge, from `after` to `reached`."""

    merged: list[_Merged]
    after: int
    reached: int
    is_last: bool


def _progress(sql: Connection) -> tuple[int, int]:
    """The mark and the end of the log. A damaged mark starts the work over."""
    stored, end = str(settings.read(sql).get("merged")), chain.end(sql).position
    return int(stored) if stored.isdecimal() and int(stored) <= end else 0, end


def backlog(sql: Connection) -> int:
    """How many events have been written since merging last caught up."""
    mark, end = _progress(sql)
    return end - mark


def prepare(sql: Connection) -> Plan | None:
    after, end = _progress(sql)
    if after == end:
        return None
    start = after - after % _EPOCH
    until = min(after + _WINDOW, start + _EPOCH, end)
    tokens = list({each.token for each in chain.read(sql, after, until, {})})
    groups = _groups(sql, tokens, start, after) if tokens else []
    chosen, room = list[list[pages.Header]](), _STEP_BYTES
    for group in groups:
        if room > 0:
            chosen.append([small.header for small in group])
            room -= sum(small.size + 256 for small in group)
    headers = [header for group in chosen for header in group]
    loaded = dict(zip([header.last for header in headers], pages.load(sql, headers), strict=True))
    merged = [each for group in chosen for each in _merge(sql, group, loaded)]
    # A step that met nothing but damage moves on too.
    reached = after if merged and len(chosen) < len(groups) else until
    return Plan(merged, after, reached, reached == end)


def _merge(
    sql: Connection, group: list[pages.Header], loaded: dict[int, pages.Page]
) -> list[_Merged]:
    """A damaged page stays as it is, for verify to find, and those on either side are merged."""
    token, cipher, merged = group[0].token, PUBLIC, []
    with suppress(StoreCorrupt):
        cipher = sql.keyring.cipher(sql, token, group[0].wrapped)
    # The cache may still have the pages of a key that is lost.
    for is_sound, run in groupby(group, lambda h: cipher is not PUBLIC and bool(loaded[h.last])):
        old = list(run)
        if not is_sound:
            logger.error("The log is damaged at position %s. Run `ebbstore verify`.", old[0].last)
        elif len(old) > 1:
            events = {p: event for header in old for p, event in loaded[header.last].items()}
            merged.append(_Merged(old, pages.pack(cipher, token, events, thorough=True)))
    return merged


def _groups(sql: Connection, tokens: list[int], start: int, after: int) -> list[list[_Small]]:
    """Runs of pages that fit into one, from a conversation's last old page to the epoch's end."""
    query = (
        "SELECT k.token, last_position, event_count, nonce, NULL, wrapped, size"
        f" FROM secrets k CROSS JOIN pages p WHERE k.token IN ({marks(tokens)})"
        " AND p.token = k.token AND last_position <= ? AND last_position >= COALESCE("
        " (SELECT q.last_position FROM pages q WHERE q.token = k.token AND q.last_position > ?"
        " AND q.last_position <= ? ORDER BY q.last_position DESC LIMIT 1), ?) ORDER BY 1, 2"
    )
    rows = sql.all(query, (*tokens, start + _EPOCH, start, after, after + 1))
    groups: list[list[_Small]] = []
    for _, of_one in groupby(rows, lambda row: row[0]):
        room = -1
        for *header, stored in of_one:
            size = stored if type(stored) is int and stored > 0 else pages.PAGE_BYTES
            if size > room:
                groups.append([])
                room = pages.PAGE_BYTES
            groups[-1].append(_Small(pages.Header(*header), size))
            room -= size
    return [group for group in groups if len(group) > 1]


def apply(sql: Connection, step: Plan) -> bool:
    """False if it changed nothing, as when another process came first."""
    if _progress(sql)[0] != step.after:
        return False
    unchanged = _unchanged(sql, step.merged) if step.merged else []
    for old, new in unchanged:
        pages.delete(sql, old[0].token, old[0].last, old[-1].last, new)
    settings.put(sql, merged=str(step.reached))
    return bool(unchanged) or step.reached > step.after


def _unchanged(sql: Connection, merged: list[_Merged]) -> list[_Merged]:
    tokens = list({old[0].token for old, _ in merged})
    lasts = [header.last for old, _ in merged for header in old]
    query = (
        f"SELECT token, last_position, nonce FROM pages WHERE token IN ({marks(tokens)})"
        " AND last_position BETWEEN ? AND ?"
    )
    stored: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
    for token, last, nonce in sql.all(query, (*tokens, min(lasts), max(lasts))):
        stored[token][last] = nonce

    def is_unchanged(old: list[pages.Header]) -> bool:
        found = stored[old[0].token].items()
        within = {last: nonce for last, nonce in found if old[0].last <= last <= old[-1].last}
        return within == {header.last: header.nonce for header in old}

    return [each for each in merged if is_unchanged(each.old)]
