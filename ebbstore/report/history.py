"""Conversations: a page of their list, and a page of one's timeline with the attempts behind it."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from ebbstore import Conversation, Entry, LogEntry, NotFound, Store
from ebbstore.report import attempts, calls, lookups
from ebbstore.report.lookups import DescribedEntry

_ATTEMPTS = 10
_EVENTS = 300  # of one submission
_EVENTS_PER_ROW = 32  # past that, asking for each submission is quicker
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
    item: DescribedEntry
    calls: list[calls.Call]
    text: str | None
    claims: list[attempts.Claim]
    failed: bool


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
    conversation, timeline = lookups.existing(store, name), store.conversations.timeline
    if after is None:
        entries = timeline(name, before=sys.maxsize if before is None else before, limit=limit)
    else:
        entries = timeline(name, after=after, limit=limit)
    # A call's result may be just past the page.
    earlier = entries and timeline(name, before=entries[0], limit=1)
    later = timeline(name, after=entries[-1], limit=10) if entries else []
    failures = {calls.answered(each) for each in entries + later if calls.has_failed(each)} - {None}
    shown = [entry for entry in entries if not calls.is_models_copy(entry.role, entry.meta)]
    rows, claims = [], _claims(store, name, shown)
    for item in lookups.describe(store, shown, now):
        entry, made = item.entry, calls.made(item.entry)
        failed = calls.has_failed(entry) or any(call.id in failures for call in made)
        rows.append(Row(item, made, calls.text(entry), claims.get(entry.id, []), failed))
    edges = entries[0].position if earlier else None, entries[-1].position if later else None
    return History(listed(store, conversation), rows, len(entries) - len(shown), *edges)


def _claims(store: Store, name: str, entries: list[Entry]) -> dict[str, list[attempts.Claim]]:
    """Each submission's last claims. One pass over this part of the log finds most of them."""
    near: dict[str, list[LogEntry]] = {e.id: [] for e in entries if e.kind == "submission"}
    if run := [entry.position for entry in entries if entry.submission]:
        replay = store.audit.replay(name, after=run[0] - 1, until=run[-1])
        for event in islice(replay, _EVENTS_PER_ROW * len(run)):
            near.get(event.data["id"], []).append(event)
    found = {}
    for id, events in near.items():
        if len(events) > _EVENTS or not any(event.topic in _SETTLED for event in events):
            events = store.audit.history(id, newest=True, limit=_EVENTS)
        found[id] = [claim for claim in attempts.claims(id, events) if claim.owner][-_ATTEMPTS:]
    return found


def retracted(store: Store, name: str) -> int:
    """Walks all of the conversation's entries."""
    return sum(entry.retracted for entry in lookups.entries(store, name, hidden=True))
