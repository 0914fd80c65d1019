"""Which conversations exist, when each was last active, and which were erased.

`active_at` is when the last entry was added, and null once it is erased. `entries` counts those
that show, and `restores` the events that showed some again. `condemned` says that its owner is
being erased, `reserved` that it only keeps a deleted thread's place, and `final` that its erasure
has ended its thread. `retained` says that `keep_idle`, how long it may be idle, has been set.
`erase_at` is when that is over, and `due` is the same unless a pin, a pause or unsettled work
spares it. `details` is the position of the event with its owner, title and meta. `share` is
its owner as a number, or 0. `ranked` says that a submission has had a priority. `names.prefix` is
the first eight bytes of `name_hash`, so that a damaged hash cannot pass for an unused id.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import attrgetter

from ebbstore.domain.conversation import Conversation, revision_after
from ebbstore.domain.conversation_events import (
    ConversationCondemned,
    ConversationErased,
    ConversationPaused,
    ConversationPinned,
    ConversationReserved,
    ConversationResumed,
    ConversationRetained,
    ConversationUnpinned,
    ConversationUpdated,
    EntriesRedacted,
    Opening,
    VisibilityChanged,
)
from ebbstore.domain.entry import EntryAdded, Written
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.domain.event import Event
from ebbstore.domain.submission_events import SubmissionSettled
from ebbstore.projections import prefixes
from ebbstore.projections.bulk import Insert, Update
from ebbstore.projections.view import (
    Answer,
    Deferred,
    Query,
    Row,
    Sql,
    View,
    marks,
    micros,
    moment,
    optional_moment,
    salted,
    scalar,
)

view = View(
    {"conversations": ("token",), "names": ("prefix",), "totals": ("id",)},
    """
    CREATE TABLE conversations (
        token INTEGER PRIMARY KEY,
        name_hash BLOB NOT NULL,
        active_at INTEGER,
        entries INTEGER NOT NULL DEFAULT 0,
        unsettled INTEGER NOT NULL DEFAULT 0,
        pinned INTEGER NOT NULL DEFAULT 0,
        erased INTEGER NOT NULL DEFAULT 0,
        condemned INTEGER NOT NULL DEFAULT 0,
        paused INTEGER NOT NULL DEFAULT 0,
        reserved INTEGER NOT NULL DEFAULT 0,
        final INTEGER NOT NULL DEFAULT 0,
        retained INTEGER NOT NULL DEFAULT 0,
        keep_idle INTEGER,
        erase_at INTEGER,
        details INTEGER,
        owner_hash BLOB,
        restores INTEGER NOT NULL DEFAULT 0,
        revision INTEGER NOT NULL DEFAULT 0,
        share INTEGER NOT NULL DEFAULT 0,
        ranked INTEGER NOT NULL DEFAULT 0,
        -- Restates Conversation.is_over. In an index's condition it would cost every write.
        due INTEGER GENERATED ALWAYS AS (
            CASE WHEN pinned = 0 AND (unsettled + paused = 0 OR condemned = 1) THEN erase_at END
        ) STORED
    );
    CREATE UNIQUE INDEX conversations_by_name ON conversations (name_hash);
    CREATE INDEX conversations_by_activity ON conversations (active_at, token);
    CREATE INDEX conversations_by_owner ON conversations (owner_hash, token)
        WHERE owner_hash IS NOT NULL;
    CREATE INDEX conversations_recent ON conversations (owner_hash, active_at, token)
        WHERE owner_hash IS NOT NULL;
    CREATE INDEX conversations_by_deadline ON conversations (due) WHERE due IS NOT NULL;
    CREATE INDEX conversations_condemned ON conversations (token) WHERE condemned = 1;
    -- A second word on which ids exist, so that a damaged row cannot pass for an unused id.
    CREATE TABLE names (prefix INTEGER PRIMARY KEY);
    -- One row, so that stats need not count.
    CREATE TABLE totals (id INTEGER PRIMARY KEY, conversations INTEGER NOT NULL);
    INSERT INTO totals VALUES (1, 0);
    """,
)

HAS_TEXT = "CASE WHEN c.details IS NULL THEN c.pinned ELSE 1 END"  # which only its events hold
IS_PAUSED = "(SELECT paused FROM conversations WHERE token = ?) = 1"
IS_PINNED = "COALESCE((SELECT pinned FROM conversations WHERE token = ?), 0)"
_FLAGS = "pinned, erased, condemned, paused, reserved, final, retained, ranked"
COLUMNS = f"c.token, active_at, entries, unsettled, {_FLAGS}, keep_idle, erase_at, revision"
_OPENED = Insert(
    "INSERT INTO conversations (token, name_hash, active_at, entries, unsettled)"
    " VALUES {?, ?, ?, ?, ?}"
)
_NAMES = Insert("INSERT INTO names VALUES {?} ON CONFLICT DO NOTHING")
_TOTAL = Deferred[None](
    lambda sql, new: sql.run("UPDATE totals SET conversations = conversations + ?", (len(new),))
)
_DETAILS = Deferred[Row](
    lambda sql, rows: sql.many(
        "UPDATE conversations SET details = ?, owner_hash = ?, share = ? WHERE token = ?",
        rows.values(),
    )
)
_RANKED = Update("conversations", "token", "ranked = 1", "token = v.token")
_RETAINED = Update(
    "conversations",
    "token keep due",
    "retained = 1, keep_idle = v.keep, erase_at = v.due",
    "token = v.token",
)
_CHANGED = Update(
    "conversations",
    "token entries unsettled restores reserved added busy revision",
    "entries = entries + v.entries, unsettled = unsettled + v.unsettled,"
    " restores = restores + v.restores, reserved = COALESCE(v.reserved, reserved),"
    " revision = COALESCE(v.revision, revision),"
    " active_at = CASE WHEN v.added > active_at THEN v.added ELSE active_at END,"
    " erase_at = CASE WHEN v.busy + keep_idle > erase_at THEN v.busy + keep_idle ELSE erase_at END",
    "token = v.token",
)


@dataclass(slots=True)
class _Change:
    """The sum of what a conversation's events do to its row."""

    token: int
    entries: int = 0
    unsettled: int = 0
    restores: int = 0
    reserved: int | None = None
    added: int | None = None  # when the last entry was
    busy: int | None = None  # when it was last kept from being idle
    revision: int | None = None

    def note_activity(self, event: Event) -> int:
        at = micros(event.timestamp) or 0
        self.busy = at if self.busy is None else max(self.busy, at)
        return at


_row = attrgetter(*_Change.__slots__)
_CHANGES = Deferred[_Change](lambda sql, changes: _CHANGED.run(sql, map(_row, changes.values())))


def _change(sql: Sql, event: Event) -> _Change:
    changes, token = sql.pending(_CHANGES), event.token
    return changes.get(token) or changes.setdefault(token, _Change(token))


def _open(sql: Sql, event: Event, entries: int = 0, unsettled: int = 0) -> None:
    name_hash = salted(sql, event.conversation)
    _OPENED.add(sql, (event.token, name_hash, micros(event.timestamp), entries, unsettled))
    _NAMES.add(sql, (prefixes.of(name_hash),))
    sql.pending(_TOTAL)[event.token] = None


def _revised(sql: Sql, position: int, event: Event) -> None:
    if revision := revision_after(event):
        _change(sql, event).revision = revision


@view.on(EntryAdded)
def _added(sql: Sql, position: int, event: EntryAdded) -> None:
    unsettled = int(event.KIND == "submission")
    if unsettled and getattr(event, "priority", None):
        _RANKED.add(sql, event.token, event.token)
    if position == event.token:
        _open(sql, event, 1, unsettled)
        return
    change = _change(sql, event)
    at = change.note_activity(event)
    change.added = at if change.added is None else max(change.added, at)
    change.entries += 1
    change.unsettled += unsettled
    change.reserved = 0


@view.on(SubmissionSettled)
def _settled(sql: Sql, position: int, event: SubmissionSettled) -> None:
    change = _change(sql, event)
    change.note_activity(event)
    change.unsettled -= 1


@view.on(VisibilityChanged)
def _visibility_changed(sql: Sql, position: int, event: VisibilityChanged) -> None:
    change = _change(sql, event)
    change.entries += len(event.entries) * (-1 if event.HIDES else 1)
    change.restores += not event.HIDES


@view.on(Opening)
def _opening(sql: Sql, position: int, event: Opening) -> None:
    if position == event.token:
        _open(sql, event)
    else:
        _change(sql, event).reserved = int(isinstance(event, ConversationReserved))


@view.on(ConversationPaused)
def _paused(sql: Sql, position: int, event: ConversationPaused) -> None:
    sql.run("UPDATE conversations SET paused = 1 WHERE token = ?", (event.token,))


@view.on(ConversationResumed)
def _resumed(sql: Sql, position: int, event: ConversationResumed) -> None:
    sql.run("UPDATE conversations SET paused = 0 WHERE token = ?", (event.token,))
    _change(sql, event).note_activity(event)


def owner_hash(sql: Sql, owner: str) -> bytes:
    return salted(sql, f"owner:{owner}")[:16]


def share_of(sql: Sql, owner: str | None) -> int:
    return int.from_bytes(owner_hash(sql, owner)[:7]) + 1 if owner else 0


@view.on(ConversationUpdated)
def _updated(sql: Sql, position: int, event: ConversationUpdated) -> None:
    hashed = event.owner and owner_hash(sql, event.owner)
    params = position, hashed, share_of(sql, event.owner), event.token
    sql.pending(_DETAILS)[event.token] = params


@view.on(ConversationRetained)
def _retained(sql: Sql, position: int, event: ConversationRetained) -> None:
    keep = None if event.keep is None else event.keep // timedelta.resolution
    _RETAINED.add(sql, event.token, event.token, keep, micros(event.due))
    _change(sql, event).busy = None  # what came before does not move this deadline


@view.on(ConversationCondemned)
def _condemned(sql: Sql, position: int, event: ConversationCondemned) -> None:
    sql.run(
        "UPDATE conversations SET condemned = 1, keep_idle = NULL, erase_at = ? WHERE token = ?",
        (micros(event.timestamp), event.token),
    )


@view.on(ConversationPinned)
def _pinned(sql: Sql, position: int, event: ConversationPinned) -> None:
    sql.run("UPDATE conversations SET pinned = 1 WHERE token = ?", (event.token,))


@view.on(ConversationUnpinned)
def _unpinned(sql: Sql, position: int, event: ConversationUnpinned) -> None:
    if not event.remaining:
        sql.run("UPDATE conversations SET pinned = 0 WHERE token = ?", (event.token,))


for _kind in (
    Written,
    SubmissionSettled,
    VisibilityChanged,
    Opening,
    ConversationResumed,
    EntriesRedacted,
):
    view.on(_kind)(_revised)


@view.on(ConversationErased)
def _erased(sql: Sql, position: int, event: ConversationErased) -> None:
    # In a rebuild the earlier events are gone, and there is no row to replace.
    sql.run(
        "UPDATE totals SET conversations = conversations"
        " - (SELECT count(*) FROM conversations WHERE token = ?)",
        (event.token,),
    )
    sql.run("DELETE FROM conversations WHERE token = ?", (event.token,))
    sql.run(
        "INSERT INTO conversations (token, name_hash, erased, final) VALUES (?, ?, 1, ?)",
        (event.token, name_hash := bytes.fromhex(event.name_hash), int(event.final)),
    )
    _NAMES.add(sql, (prefixes.of(name_hash),))


def ask_rows(sql: Sql, names: list[str], also: str) -> Answer[dict[str, Row]]:
    """The rows of those that exist or were erased, with the columns that `also` gives."""
    hashed, columns = {salted(sql, name): name for name in names}, f"{COLUMNS}, {also}"
    answer = sql.ask(
        f"SELECT name_hash, {columns} FROM conversations c WHERE name_hash IN ({marks(names)})"
        f" UNION ALL SELECT NULL, count(*){', NULL' * columns.count(',')} FROM names"
        f" WHERE prefix IN ({marks(names)})",
        [*hashed, *map(prefixes.of, hashed)],
    )

    def checked() -> dict[str, Row]:
        rows = {row[0]: row[1:] for row in answer()}
        if rows.pop(None)[0] > len(rows) or not rows.keys() <= hashed.keys():
            raise StoreCorrupt("The view of conversations is damaged. Run `ebbstore rebuild`.")
        return {hashed[name_hash]: row for name_hash, row in rows.items()}

    return checked


def beside(query: Query, columns: str) -> Query:
    """Each row begins with these columns of its conversation's."""
    tables = f"{query.tables} LEFT JOIN conversations c ON c.token = {query.token}"
    return query._replace(columns=f"{columns}, {query.columns}", tables=tables)


def restore(name: str, row: Row) -> Conversation:
    token, active_at, entries, unsettled, *flags, keep_idle, erase_at, revision = row
    keep = None if keep_idle is None else moment(keep_idle) - moment(0)
    counted = token, optional_moment(active_at), entries, unsettled
    state: Row = (*counted, *map(bool, flags), keep, optional_moment(erase_at), revision)
    return Conversation(name, *state)


def total(sql: Sql) -> int:
    return int(scalar(sql, "SELECT conversations FROM totals"))


def next_due(sql: Sql) -> datetime | None:
    query = "SELECT due FROM conversations WHERE due IS NOT NULL ORDER BY due LIMIT 1"
    return optional_moment(scalar(sql, query))
