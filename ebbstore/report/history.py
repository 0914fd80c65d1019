"""Conversations: a page of their list, and a page of one's timeline with the attempts behind it."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from ebbstore import Conversation, Entry, LogEntry, NotFound, Store
from ebbstore.report import attempts, calls, items
from ebbstore.report.items import Item

_ATTEMPTS = 10
_EVENTS = 300  # of one submission
_EVENTS_PER_ROW = 32  # past that, asking for each row is quicker
_SETTLED = {f"ebb.submission.{state}" for state in ("completed", "failed", "aborted")}


class Listed(NamedTuple):
    """The times are the entries' own, which for an import are not when they were written."""

    conversation: Conversation
    first: datetime
    last: datetime
    imported: bool


def listed(store: Store, conversation: Conversation) -> Listed:
    first, last, imported = conversation.started_at, conversation.active_at, False
    with suppress(NotFound):  # erased meanwhile
        for entry in store.conversations.timeline(conversation.id, limit=1):
            first = min(first, entry.at)
        for entry in store.conversations.timeline(conversation.id, before=sys.maxsize, limit=1):
            (written,) = store.audit.history(entry.id, limit=1)
            is_copy = written.data.get("copied") or entry.submission  # a fork's, or a retry's
            if written.at - entry.at > timedelta(minutes=1) and not is_copy:
                last, imported = entry.at, True
    return Listed(conversation, first, last, imported)


@dataclass
class Row:
    """`attempt` is the one that wrote it."""

    item: Item
    calls: list[calls.Call]
    text: str | None
    attempt: int | None
    is_step: bool
    claims: list[attempts.Claim]
    failed: bool = False


@dataclass
class History:
    """`earlier` and `later` are the edges of the pages beside this one, if there are any."""

    about: Listed
    rows: list[Row]
    copies: int  # entries that are left out
    earlier: int | None
    later: int | None


def read(
    store: Store, name: str, now: datetime, limit: int, before: int | None, after: int | None = None
) -> History:
    """The newest page, unless an edge is given."""
    conversation, timeline = items.existing(store, name), store.conversations.timeline
    if after is None:
        entries = timeline(name, before=sys.maxsize if before is None else before, limit=limit)
    else:
        entries = timeline(name, after=after, limit=limit)
    # A call's result may be just past the page.
    earlier = entries and timeline(name, before=entries[0], limit=1)
    later = timeline(name, after=entries[-1], limit=10) if entries else []
    failures = {calls.answered(each) for each in entries + later if calls.has_failed(each)} - {None}
    shown = [entry for entry in entries if not calls.is_models_copy(entry.role, entry.meta)]
    near = _events_near(store, name, shown)
    described = items.describe(store, shown, now)
    rows = [_row(store, item, near[item.entry.id]) for item in described]
    for row in rows:
        row.failed = calls.has_failed(row.item.entry) or any(c.id in failures for c in row.calls)
    edges = entries[0].position if earlier else None, entries[-1].position if later else None
    return History(listed(store, conversation), rows, len(entries) - len(shown), *edges)


def _events_near(store: Store, name: str, entries: list[Entry]) -> dict[str, list[LogEntry]]:
    """Each entry's own events, as far as one pass over this part of the log finds them."""
    found: dict[str, list[LogEntry]] = {entry.id: [] for entry in entries}
    if run := [entry.position for entry in entries if entry.submission]:
        events = store.audit.replay(name, after=run[0] - 1, until=run[-1])
        for event in islice(events, _EVENTS_PER_ROW * len(run)):
            found.get(event.data["id"], []).append(event)
    return found


def _row(store: Store, item: Item, events: list[LogEntry]) -> Row:
    entry, claims, written = item.entry, [], {}
    if item.submission:
        if len(events) > _EVENTS or not any(event.topic in _SETTLED for event in events):
            events = store.audit.history(entry.id, newest=True, limit=_EVENTS)
        claims = [claim for claim in attempts.claims(entry.id, events) if claim.owner][-_ATTEMPTS:]
    elif entry.submission:
        written = (events or store.audit.history(entry.id, limit=1))[0].data
    is_step = written.get("purpose") == "step"
    return Row(item, calls.made(entry), calls.text(entry), written.get("attempt"), is_step, claims)


def retracted(store: Store, name: str) -> int:
    """Walks all of the conversation's events."""
    signs = {"ebb.conversation.retracted": 1, "ebb.conversation.restored": -1}
    events = store.audit.replay(name)
    return sum(signs[each.topic] * len(each.data["ids"]) for each in events if each.topic in signs)
