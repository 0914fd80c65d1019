"""Confirms against the log what a view calls expired. A view only finds the work."""

from datetime import datetime
from typing import TypeAlias

from ebbstore.domain import retention
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation_events import ConversationPaused, ConversationPinned
from ebbstore.domain.entry import AnyEntry, ValueEvent
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.domain.event import Event
from ebbstore.domain.records import Entry
from ebbstore.domain.refs import Ref, is_inline
from ebbstore.domain.retention import ValueLifetime
from ebbstore.domain.stream import Stream
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import REBUILD_OR_RESTORE, Connection
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections import pauses, pins, queue, value_retention
from ebbstore.projections.view import slices

_Needs: TypeAlias = tuple[datetime, list[Event]]
"""What an expiry took: its deadline, and these events."""


def expired_refs(sql: Connection, places: list[tuple[int, int]], now: datetime) -> list[Ref]:
    """The refs of the values that a view calls expired, given by their entries and slots."""
    replayed = Repository(sql).replay([position for position, _ in places]) if places else []
    entries = {each.entry.origin.entry: each for each in replayed}
    refs: list[Ref] = []
    unrecorded = []
    for position, slot in places:
        entry, recorded = entries.get(position, (None, False))
        if not entry or not (own := entry.refs()[slot : slot + 1]) or not own[0].expires_at:
            raise _damaged(position)
        refs += own
        unrecorded += [] if recorded else [(entry, own[0].expires_at)]
    if unrecorded and not _are_over(sql, unrecorded, now):
        raise _damaged(unrecorded[0][0].origin.entry)
    return refs


def confirm_page(sql: Connection, entries: list[Entry], now: datetime) -> None:
    """An expiry that the tick has recorded is borne out by the deadline in the entry's own ref."""
    for some in slices([entry for entry in entries if entry.expired]):
        recorded = value_retention.recorded(sql, [entry.position for entry in some])
        past = {e.position for e in some if e.ref and e.ref.expires_at and e.ref.expires_at <= now}
        doubtful = {entry.position for entry in some} - (recorded & past)
        expired_refs(sql, [(position, 0) for position in doubtful], now)


def due_owners(
    sql: Connection, lifetimes: dict[int, list[ValueLifetime]], now: datetime
) -> list[AnyEntry]:
    """The entries with these rows in the view, all of whose values with a deadline may go now."""
    replayed = {each.entry.origin.entry: each for each in Repository(sql).replay(list(lifetimes))}
    found = []
    for position, rows in lifetimes.items():
        if position not in replayed:
            raise _damaged(position)
        entry, recorded = replayed[position]
        dated = [each for each in rows if each.expires_at]
        logged = {
            value_retention.fingerprint(sql, ref.sha256): ref.expires_at
            for ref in entry.refs()
            if ref.expires_at and not is_inline(ref.kind, ref.size)
        }
        is_whole = all(each.is_over(now) and not each.expired for each in dated)
        if recorded or not is_whole or logged.keys() != {each.fingerprint for each in dated}:
            raise _damaged(position)
        found.append((entry, max(logged.values())))
    if not _are_over(sql, found, now):
        raise _damaged(min(lifetimes))
    return [entry for entry, _ in found]


def confirm_chunks(sql: Connection, streams: list[Stream], now: datetime) -> None:
    """For streams whose chunks a view calls expired."""
    needs: list[_Needs] = []
    for stream in streams:
        if stream.due is not None:  # or else the log has recorded it
            if not (stream.kept and stream.due <= now):
                raise _damaged(stream.origin.entry)
            needs.append((stream.due, [stream.kept]))
    if needs and _is_any_pinned(sql, needs):
        raise _damaged(streams[0].origin.entry)


def of_own_values(sql: Connection, entries: list[AnyEntry], now: datetime) -> dict[str, datetime]:
    """By id, the deadline that each settled entry's own value would have if nothing held it now."""
    dated = [
        (entry, refs[0].expires_at)
        for entry in entries
        if (refs := entry.refs()) and refs[0].expires_at
    ]
    needs = _needs(sql, dated, now) if dated else []
    return {entry.id: need[0] for (entry, _), need in zip(dated, needs, strict=True) if need}


def _are_over(sql: Connection, due: list[tuple[AnyEntry, datetime]], now: datetime) -> bool:
    needs = [need for need in _needs(sql, due, now) if need and need[0] <= now]
    return len(needs) == len(due) and not _is_any_pinned(sql, needs)


def _needs(
    sql: Connection, dated: list[tuple[AnyEntry, datetime]], now: datetime
) -> list[_Needs | None]:
    """For entries with their first deadlines. None for one that an unsettled submission holds."""
    carriers: list[ValueEvent] = [
        entry.kept if isinstance(entry, Stream) and entry.kept else entry.origin
        for entry, _ in dated
    ]
    holders = list({holder for carrier in carriers if (holder := carrier.holder())})
    loaded = Repository(sql).submissions(queue.of_many(holders)) if holders else []
    outcomes = {each.id: each.outcome for each in loaded}
    paused = _pauses(sql, carriers, now)
    needs: list[_Needs | None] = []
    for carrier, (_, due) in zip(carriers, dated, strict=True):
        outcome = outcomes.get(holder := carrier.holder() or "")
        if holder != carrier.originator_id:  # an attachment's deadline comes from its outcome
            spans = [span for end, span in paused[carrier.token] if end > carrier.entry]
            settled = outcome.timestamp if outcome else None
            due = retention.deadline(carrier.timestamp, due, spans, settled)
        events: list[Event] = [carrier, outcome] if outcome else [carrier]
        needs.append((due, events) if outcome or not holder else None)
    return needs


def _pauses(
    sql: Connection, carriers: list[ValueEvent], now: datetime
) -> dict[int, list[tuple[int, tuple[datetime, datetime]]]]:
    """By token, each pause's last position and its times. One that still lasts ends now."""
    found: dict[int, list[tuple[int, tuple[datetime, datetime]]]] = {c.token: [] for c in carriers}
    query = pauses.since(list(found), min(carrier.entry for carrier in carriers))
    for position, event in log.joined(sql, query, lambda row: (row[0], mapper.decode(*row[1:]))):
        if (spans := found.get(event.token)) is None:
            raise _damaged(position)
        if isinstance(event, ConversationPaused):
            spans.append((LARGEST, (event.timestamp, now)))
        elif spans:
            spans[-1] = position, (spans[-1][1][0], event.timestamp)
    return found


def _is_any_pinned(sql: Connection, needs: list[_Needs]) -> bool:
    pinned, positions = pins.find(sql, list({events[0].token for _, events in needs}))
    return any(
        _pin_keeps(sql, token in pinned, positions.get(token), deadline, events)
        for deadline, events in needs
        if (token := events[0].token) in pinned or token in positions
    )


def _pin_keeps(
    sql: Connection, pinned: bool, position: int | None, deadline: datetime, needed: list[Event]
) -> bool:
    token = needed[0].token
    found = log.page(sql, position - 1, position, 1, token=token) if type(position) is int else []
    if not (pinned and found and found[0].topic == ConversationPinned.TOPIC):
        raise StoreCorrupt(f"The pin of token {token} is damaged. {REBUILD_OR_RESTORE}")
    pin = found[0]
    positions = (
        row.position
        for event in needed
        for row in log.history(sql, event.originator_id, event.originator_version - 1, limit=1)
    )
    return retention.pin_keeps(pin.decode().timestamp, pin.position, deadline, positions)


def _damaged(position: int) -> StoreCorrupt:
    return StoreCorrupt(f"The deadline at position {position} is damaged. {REBUILD_OR_RESTORE}")
