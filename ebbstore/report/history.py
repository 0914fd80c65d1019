"""Conversations: a page of their list, and a page of one's timeline with the attempts behind it."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from ebbstore import Conversation, EbbstoreError, Entry, LogEntry, NotFound, Store
from ebbstore.report import attempts, backlog, calls, lookups, pictures
from ebbstore.report.calls import Call
from ebbstore.report.lookups import DescribedEntry
from ebbstore.toolkit import ASKED

_SPEAKERS = dict.fromkeys(("submission", "human", "request"), "user")
_SPEAKERS |= dict.fromkeys(("stream", "function_call", "ai", "response", "answer"), "assistant")
_WORDS_BYTES, _RESULT_BYTES = 2**18, 2**15  # of a larger value, a row has only the preview
_OF_A_TURN = "ebb_turn"  # in the meta of a stream that goes on while its tools run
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


@dataclass(eq=False)
class Row:
    """Its `text` is shown in the open if it `is_speech`. A result `answers` a call."""

    item: DescribedEntry
    state: str | None
    calls: list[Call]
    text: str
    thought: str
    is_speech: bool
    pictures: int
    claims: list[attempts.Claim] = field(default_factory=list)
    failed: bool = False
    answers: Call | None = None

    @property
    def who(self) -> str:
        entry = self.item.entry
        who = self.item.who
        if who == "session" and entry.repeats:
            who = "answer" if entry.repeats == "answer" else "user"
        return entry.tool or _SPEAKERS.get(who, who)

    @property
    def is_tool_use(self) -> bool:
        entry = self.item.entry
        return entry.kind == "output" or bool(self.calls and entry.role != ASKED)


def rows_of(store: Store, name: str, entries: list[Entry], now: datetime) -> list[Row]:
    with suppress(EbbstoreError):  # a damaged value or a lost bucket leaves the previews
        entries = store.conversations.fetch(name, entries, load=_is_shown_whole)
    runs = store.submissions.get_many({e.submission for e in entries if e.submission})
    lapsed = {id for id, run in runs.items() if backlog.state_of(run, now) == backlog.LAPSED}
    rows = []
    for item in lookups.describe(store, entries, now):
        entry, row, run = item.entry, _row(item), runs.get(item.entry.submission or "")
        if row.state in ("running", "streaming") and entry.submission in lapsed:
            row.state = backlog.LAPSED
        if run and entry.repeats and (run.stream_id or row.text == run.message.preview):
            row.text, row.is_speech = "", False  # the question or the stream says it
        is_framing = entry.repeats or calls.has_mark(entry.meta, "tag")
        if not is_framing or row.text or row.thought or row.calls or row.pictures:
            rows.append(row)
    return rows


def _row(item: DescribedEntry) -> Row:
    entry, made, words = item.entry, calls.made(item.entry), calls.paragraphs(item.entry)
    ref, value, count = entry.ref, entry.value, 0
    text = value if isinstance(value, str) else ref.preview if ref else ""
    thoughts = [each for each in words or () if each.startswith(calls.THINKING)]
    if ref and ref.kind == "json":
        whole = text if value is None else json.dumps(value, ensure_ascii=False)
        text, count = pictures.taken_out(whole)
        if made or words is not None:
            text = "\n\n".join(each for each in words or () if each not in thoughts)
    elif ref and ref.kind == "bytes":
        text, count = lookups.label(ref), int(ref.media_type in pictures.TYPES.values())
    is_aside = entry.kind == "output" or entry.role in ("system", "developer")
    is_speech, thought = bool(text or item.stream) and not is_aside, "\n\n".join(thoughts)
    return Row(item, item.state, made, text, thought, is_speech, 0 if entry.expired else count)


def _is_shown_whole(entry: Entry) -> bool:
    most = _RESULT_BYTES if entry.kind == "output" else _WORDS_BYTES
    return bool(entry.ref and entry.ref.kind != "bytes" and entry.ref.size <= most)


def _as_dialogue(rows: list[Row]) -> list[Row]:
    """Results go under their calls, and a turn's answer under the tools that it has used."""
    placed: list[Row] = []
    made: dict[str | None, tuple[Call, Row]] = {}
    for row in rows:
        entry, at = row.item.entry, len(placed)
        made |= {call.id: (call, row) for call in row.calls if call.id}
        if row.is_tool_use and placed and entry.submission:
            last = placed[-1].item.entry
            at -= last.submission == entry.submission and _OF_A_TURN in (last.meta or {})
        if found := made.get(calls.answered(entry)):
            row.answers, caller = found
            start = placed.index(caller) + 1
            if all(each.is_tool_use for each in placed[start:at]):
                at = next((n for n in range(start, at) if placed[n].calls), at)
            if at == start and len(caller.calls) == 1:
                row.answers = None  # its place says so
        placed.insert(at, row)
    return placed


@dataclass
class History:
    """`earlier` and `later` are the edges of the pages beside this one, if there are any."""

    about: Listed
    rows: list[Row]
    copies: int  # entries that are left out
    earlier: int | None
    later: int | None


def read(
    store: Store,
    name: str,
    now: datetime,
    limit: int,
    before: int | None,
    after: int | None = None,
    since: int | None = None,
) -> History:
    """The newest page, unless an edge is given. It grows to four pages to keep what is `since`."""
    conversation, timeline = lookups.existing(store, name), store.conversations.timeline
    if after is None:
        most = limit if since is None else 4 * limit
        entries = timeline(name, before=sys.maxsize if before is None else before, limit=most)
        entries = [e for e in entries if e.position >= (since or 0)] or entries[-limit:]
    else:
        entries = timeline(name, after=after, limit=limit)
    # A call's result may be just past the page.
    earlier = entries and timeline(name, before=entries[0], limit=1)
    later = timeline(name, after=entries[-1], limit=10) if entries else []
    failures = {calls.answered(each) for each in entries + later if calls.has_failed(each)} - {None}
    shown = [entry for entry in entries if not calls.is_models_copy(entry.role, entry.meta)]
    rows, claims = rows_of(store, name, shown, now), _claims(store, name, shown)
    for row in rows:
        entry = row.item.entry
        row.failed = calls.has_failed(entry) or any(call.id in failures for call in row.calls)
        row.claims = claims.get(entry.id, [])
        if row.claims and row.state == backlog.LAPSED:
            row.claims[-1].outcome = row.state
    edges = entries[0].position if earlier else None, entries[-1].position if later else None
    about, copies = listed(store, conversation), len(entries) - len(rows)
    return History(about, _as_dialogue(rows), copies, *edges)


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
