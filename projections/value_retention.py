"""One row for each owner of a sidecar: its deadline, and what holds it.

`slot` is 0 for the entry's own value, and counts from 1 for attachments. `fingerprint` is a salted
hash of the digest. `expired` says that a tick has recorded the expiry, but reads refuse the value
from its deadline on, unless it is held, paused or pinned. `kept_for` is the time from its writing
to its first deadline, and `paused_at` is when a pause began to hold it.
"""

from datetime import datetime, timedelta

from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation_events import (
    ConversationErased,
    ConversationPaused,
    ConversationPinned,
    ConversationResumed,
    ConversationUnpinned,
    EntriesRedacted,
)
from ebbstore.domain.entry import ExpiryEvent, ValueEvent
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.domain.refs import is_inline
from ebbstore.domain.retention import ValueLifetime
from ebbstore.domain.submission_events import SubmissionSettled
from ebbstore.projections.bulk import Insert, Update
from ebbstore.projections.conversations import IS_PAUSED, IS_PINNED
from ebbstore.projections.timeline import IN_CONVERSATION
from ebbstore.projections.view import Row, Sql, View, marks, micros, optional_moment, salted, scalar

_LIFETIME = "fingerprint, expires_at, held_by, paused_at, pinned, expired"
_FREE = "held_by IS NULL AND paused_at IS NULL AND pinned = 0"
_ARMED = f"expires_at IS NOT NULL AND expired = 0 AND {_FREE}"
# Not `= 0`, which would let a planner walk all of value_retention_by_value.
_KEPT = "expired <> 1"
_PARTS = "position = ? AND slot > 0"
_PAUSABLE = f"kept_for IS NOT NULL AND {_KEPT}"
# Restates ValueLifetime.is_over.
IS_EXPIRED = f"(expired = 1 OR ({_ARMED} AND expires_at <= ?))"
DEADLINE = f"CASE WHEN {_FREE} THEN expires_at END"

view = View(
    {"value_retention": ("position", "slot"), "value_owners": ("fingerprint",)},
    f"""
    CREATE TABLE value_retention (
        position INTEGER NOT NULL,
        slot INTEGER NOT NULL,
        token INTEGER NOT NULL,
        fingerprint BLOB NOT NULL,
        size INTEGER NOT NULL,
        expires_at INTEGER,
        kept_for INTEGER,
        held_by TEXT,
        paused_at INTEGER,
        pinned INTEGER NOT NULL,
        expired INTEGER NOT NULL,
        PRIMARY KEY (position, slot)
    ) WITHOUT ROWID;
    -- What is held is not in this index, so the tick never steps over it.
    CREATE INDEX value_retention_by_deadline ON value_retention (expires_at) WHERE {_ARMED};
    -- Does anybody still own these bytes?
    CREATE INDEX value_retention_by_value ON value_retention (fingerprint, token)
        WHERE expired = 0;
    CREATE INDEX value_retention_by_holder ON value_retention (held_by) WHERE held_by IS NOT NULL;
    -- What a pause would hold, so that it costs the same in a long conversation.
    CREATE INDEX value_retention_to_pause ON value_retention (token) WHERE {_PAUSABLE};
    -- A second word on the owners, so that one damaged row cannot cost another its bytes.
    CREATE TABLE value_owners (fingerprint BLOB PRIMARY KEY, owners INTEGER NOT NULL) WITHOUT ROWID;
    """,
)
_OWNERS = Insert(
    "INSERT INTO value_owners AS o VALUES {?, ?}"
    " ON CONFLICT (fingerprint) DO UPDATE SET owners = o.owners + excluded.owners"
)
_ADDED = Insert(
    "INSERT INTO value_retention VALUES {?, ?, ?, ?, ?, ?, ?, ?,"
    f" CASE WHEN {IS_PAUSED} THEN CAST(? AS BIGINT) END, {IS_PINNED}, 0}}"
)
# With the handlers of a pause, restates `retention.deadline`.
_SETTLED = Update(
    "value_retention",
    "holder at attachments",
    "held_by = NULL, expires_at = CASE WHEN slot > 0 THEN v.attachments"
    " WHEN v.at + kept_for > expires_at THEN v.at + kept_for ELSE expires_at END",
    "held_by = v.holder",
    texts="holder",
)


def fingerprint(sql: Sql, sha256: str) -> bytes:
    """Names a value's bytes without putting its digest in an index."""
    return salted(sql, sha256)


@view.on(ValueEvent)
def _kept(sql: Sql, position: int, event: ValueEvent) -> None:
    for slot, ref in enumerate(event.refs()):
        if not is_inline(ref.kind, ref.size):
            value = fingerprint(sql, ref.sha256)
            owner = (event.entry, slot, event.token, value, ref.size)
            owners = sql.pending(_OWNERS)
            owners[value] = value, owners.get(value, (value, 0))[1] + 1
            since = event.timestamp if ref.expires_at and not slot else None
            kept_for = ref.expires_at and since and (ref.expires_at - since) // timedelta.resolution
            held = micros(ref.expires_at), kept_for, event.holder(slot), event.token, micros(since)
            _ADDED.add(sql, (*owner, *held, event.token))


@view.on(SubmissionSettled)
def _settled(sql: Sql, position: int, event: SubmissionSettled) -> None:
    times = micros(event.timestamp), micros(event.attachments_expire_at)
    _SETTLED.add(sql, event.entry, event.originator_id, *times)


@view.on(ConversationPaused)
def _paused(sql: Sql, position: int, event: ConversationPaused) -> None:
    at = micros(event.timestamp)
    sql.run(
        f"UPDATE value_retention SET paused_at = ? WHERE token = ? AND {_PAUSABLE}"
        f" AND NOT {IS_EXPIRED}",
        (at, event.token, at),
    )


@view.on(ConversationResumed)
def _resumed(sql: Sql, position: int, event: ConversationResumed) -> None:
    at = micros(event.timestamp)
    sql.run(
        "UPDATE value_retention SET paused_at = NULL,"
        " expires_at = expires_at + CASE WHEN paused_at < ? THEN ? - paused_at ELSE 0 END"
        f" WHERE token = ? AND {_PAUSABLE} AND paused_at IS NOT NULL",
        (at, at, event.token),
    )


def _disown(sql: Sql, rows: str, subject: int) -> None:
    leaving = f"FROM value_retention WHERE {rows} AND {_KEPT}"
    affected = f"fingerprint IN (SELECT fingerprint {leaving})"
    sql.run(
        f"UPDATE value_owners AS o SET owners = owners - gone.number FROM (SELECT fingerprint,"
        f" count(*) AS number {leaving} GROUP BY 1) gone WHERE o.fingerprint = gone.fingerprint",
        (subject,),
    )
    sql.run(f"DELETE FROM value_owners WHERE {affected} AND owners = 0", (subject,))


@view.on(ExpiryEvent)
def _expired(sql: Sql, position: int, event: ExpiryEvent) -> None:
    _disown(sql, "position = ? AND expires_at IS NOT NULL", event.entry)
    sql.run(
        "UPDATE value_retention SET expired = 1 WHERE position = ? AND expires_at IS NOT NULL",
        (event.entry,),
    )


@view.on(EntriesRedacted)
def _redacted(sql: Sql, position: int, event: EntriesRedacted) -> None:
    for rows, entries in ("position = ?", event.entries), (_PARTS, event.trimmed):
        for entry in entries:
            _disown(sql, rows, entry)
            sql.run(f"DELETE FROM value_retention WHERE {rows}", (entry,))


def owned_by(sql: Sql, entries: list[int], trimmed: list[int]) -> dict[bytes, int]:
    """The sizes, by fingerprint, of these entries' sidecars and of those streams' parts."""
    query = f"SELECT fingerprint, size FROM value_retention WHERE {_KEPT} AND "
    asked = [sql.ask(f"{query}position = ?", (entry,)) for entry in entries]
    asked += [sql.ask(query + _PARTS, (entry,)) for entry in trimmed]
    return {value: size for answer in asked for value, size in answer()}


@view.on(ConversationPinned)
def _pinned(sql: Sql, position: int, event: ConversationPinned) -> None:
    sql.run(
        f"UPDATE value_retention SET pinned = 1 WHERE {IN_CONVERSATION} AND NOT {IS_EXPIRED}",
        (event.token, micros(event.timestamp)),
    )


@view.on(ConversationUnpinned)
def _unpinned(sql: Sql, position: int, event: ConversationUnpinned) -> None:
    if not event.remaining:
        sql.run(f"UPDATE value_retention SET pinned = 0 WHERE {IN_CONVERSATION}", (event.token,))


@view.on(ConversationErased)
def _erased(sql: Sql, position: int, event: ConversationErased) -> None:
    _disown(sql, IN_CONVERSATION, event.token)
    sql.run(f"DELETE FROM value_retention WHERE {IN_CONVERSATION}", (event.token,))


def lifetimes(sql: Sql, position: int, slot: int | None = None) -> list[ValueLifetime]:
    """Of an entry's sidecars, or of one of them."""
    rows = sql.all(
        f"SELECT {_LIFETIME} FROM value_retention WHERE position = ? AND slot BETWEEN ? AND ?",
        (position, slot or 0, LARGEST if slot is None else slot),
    )
    return list(map(_lifetime, rows))


def of_entries(sql: Sql, positions: list[int]) -> dict[tuple[int, int], ValueLifetime]:
    """By entry and slot."""
    query = f"SELECT position, slot, {_LIFETIME} FROM value_retention WHERE position IN"
    rows = sql.all(f"{query} ({marks(positions)})", positions) if positions else []
    return {(row[0], row[1]): _lifetime(row[2:]) for row in rows}


def _lifetime(row: Row) -> ValueLifetime:
    found, due, held_by, paused_at, pinned, expired = row
    is_held = bool(held_by or paused_at is not None or pinned)
    return ValueLifetime(found, optional_moment(due), is_held, expired == 1)


def recorded(sql: Sql, positions: list[int]) -> set[int]:
    """Those of these entries whose own value the tick has expired, and that nothing holds."""
    rows = sql.all(
        f"SELECT position FROM value_retention WHERE position IN ({marks(positions)})"
        f" AND slot = 0 AND expired = 1 AND {_FREE}",
        positions,
    )
    return {position for (position,) in rows}


def due(sql: Sql, now: datetime, limit: int) -> list[int]:
    """The entries that own values due by now, earliest first, once for each value."""
    rows = sql.all(
        f"SELECT position FROM value_retention WHERE {_ARMED} AND expires_at <= ?"
        " ORDER BY expires_at LIMIT ?",
        (micros(now), limit),
    )
    return [position for (position,) in rows]


def next_due(sql: Sql) -> datetime | None:
    query = f"SELECT expires_at FROM value_retention WHERE {_ARMED} ORDER BY expires_at LIMIT 1"
    return optional_moment(scalar(sql, query))


def owners_of(fingerprint: str) -> str:
    """A query for the rows that keep the bytes with this fingerprint, which is an expression."""
    return f"SELECT 1 FROM value_retention v WHERE v.fingerprint = {fingerprint} AND expired = 0"


def unowned(sql: Sql, values: list[bytes]) -> list[bytes]:
    """Raises if the two tables disagree, since either answer might then be wrong for good."""
    counted = "SELECT 1 FROM value_owners WHERE fingerprint = ?"
    asked = f"EXISTS ({owners_of('?')}), EXISTS ({counted})"
    query = f"SELECT {', '.join([asked] * len(values))}"
    (row,) = sql.all(query, [value for value in values for _ in range(2)])
    if row[::2] != row[1::2]:
        raise StoreCorrupt("The view of a value's owners is damaged. Run `ebbstore rebuild`.")
    return [value for value, is_owned in zip(values, row[::2], strict=True) if not is_owned]


# Each takes a conversation's token, and gives the fingerprints of the values that it owns.
_OWNED = (
    "SELECT fingerprint, count(*) AS number, min(token) AS token FROM value_retention"
    f" WHERE {IN_CONVERSATION} AND {_KEPT} GROUP BY 1"
)
OWNED_ALONE = (
    f"SELECT fingerprint FROM ({_OWNED}) own WHERE number >="
    " (SELECT owners FROM value_owners o WHERE o.fingerprint = own.fingerprint)"
    f" AND NOT EXISTS ({owners_of('own.fingerprint')} AND v.token <> own.token)"
)


def count_owned(sql: Sql, token: int) -> tuple[int, int]:
    """How many values a conversation owns, and how many of them nobody else does."""
    query = f"SELECT (SELECT count(*) FROM ({_OWNED}) a), (SELECT count(*) FROM ({OWNED_ALONE}) b)"
    ((owned, alone),) = sql.all(query, (token, token))
    return owned, alone


def attached_to(sql: Sql, value: bytes) -> list[int]:
    """The unsettled submissions that have these bytes as an attachment."""
    rows = sql.all(
        "SELECT DISTINCT position FROM value_retention WHERE fingerprint = ? AND expired = 0"
        " AND slot > 0 AND held_by IS NOT NULL",
        (value,),
    )
    return [position for (position,) in rows]
