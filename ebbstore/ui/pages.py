"""What each page reads. None but the usage and a search do more for a longer history."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import unquote

from starlette.requests import Request

from ebbstore import (
    Conversation,
    EbbstoreError,
    Hit,
    InvalidInput,
    LimitExceeded,
    Store,
    Submission,
)
from ebbstore.report import attempts, backlog, figures, history, lookups, page
from ebbstore.ui import query, values

Parts: TypeAlias = dict[str, Any]

ROWS = 50
MEASURED_EVENTS = 2000
SEARCHED = 2000  # conversations, for one page
USAGE_PERIOD = timedelta(days=30)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def overview(store: Store, request: Request, now: datetime) -> Parts:
    sections, end = page.Sections(EbbstoreError), store.audit.position()
    start = max(end - MEASURED_EVENTS, 0)
    measure = partial(figures.measure, store, start, end, now, lambda stage, done, total: None)
    listed = sections.read("conversations", partial(page.recent, store, 10))
    parts = page.summary(store, now, sections, measure, 3)
    parts["limits"] = sections.read("limits", store.queues.list)
    parts["schedules"] = sections.read("schedules", store.schedules.list)
    return parts | {"listed": listed, "unreadable": sections.unreadable}


def usage(store: Store, request: Request, now: datetime) -> Parts:
    owner = request.query_params.get("owner") or None
    found = store.usage(owner=owner, since=now - USAGE_PERIOD)
    return {"owner": owner, "usage": found, "days": USAGE_PERIOD.days}


def conversations(store: Store, request: Request, now: datetime) -> Parts:
    owner, wanted = (request.query_params.get(name) or None for name in ("owner", "q"))
    owner = owner or unquote(request.query_params.get("within", "")) or None  # from the form
    after, most = _last_listed(request), SEARCHED if wanted else ROWS
    read = store.conversations.list(owner=owner, order="recent", after=after, limit=most + 1)
    found = [one for one in read[:most] if _mentions(one, wanted or "")]
    last = found[ROWS - 1] if found[ROWS:] else read[most - 1] if read[most:] else None
    older = None
    if last:
        active = (last.active_at - _EPOCH) // _MICROSECOND
        older = query.url("conversations", owner=owner, q=wanted, active=active, token=last.token)
    named, runs = _named(store, wanted.strip()) if wanted and not after else ([], [])
    once = {one.token: one for one in named + found[:ROWS]}
    return {
        "owner": owner,
        "wanted": wanted,
        "hits": _said(store, wanted, owner) if "said" in request.query_params else None,
        "lines": [backlog.line(store, backlog.view_of(store, run), run, now) for run in runs],
        "listed": [history.listed(store, one) for one in once.values()],
        "older": older,
        "is_first": not after,
    }


def _said(store: Store, wanted: str | None, owner: str | None) -> list[Hit]:
    """Only on request, since it reads every conversation."""
    text = (wanted or "").strip()
    return store.conversations.search(text, owner=owner, limit=ROWS) if text else []


def _mentions(one: Conversation, wanted: str) -> bool:
    return wanted.strip().casefold() in f"{one.id}\n{one.title or ''}\n{one.owner or ''}".casefold()


def _named(store: Store, name: str) -> tuple[list[Conversation], list[Submission]]:
    """What an exact id or owner leads to, however old it is."""
    with suppress(InvalidInput, LimitExceeded):  # part of a title need not be a valid name
        runs = list(store.submissions.get_many([name]).values())
        found = store.conversations.get(runs[0].conversation if runs else name)
        owned = store.conversations.list(owner=name, order="recent", limit=ROWS)
        return [found, *owned] if found else owned, runs
    return [], []


def _last_listed(request: Request) -> Conversation | None:
    """As it stood on the page before: it may have moved up the list since, or been erased."""
    active, token = query.number(request, "active"), query.number(request, "token")
    if active is None or token is None:
        return None
    at = _EPOCH + min(active * _MICROSECOND, datetime.max.replace(tzinfo=UTC) - _EPOCH)
    return Conversation("", token, at, at, entries=0, unsettled=0, pinned=False)


def conversation(store: Store, request: Request, now: datetime) -> Parts:
    """The newest page's `address` names its first entry, so that new ones do not push it out."""
    name, names = query.text(request, "name"), ("before", "after", "since")
    edges = [query.number(request, each) for each in names]
    found = history.read(store, name, now, ROWS, *edges)
    address = query.url("conversation", name=name, since=found.earlier or 0)
    return {"history": found, "address": address if edges == [None] * 3 else ""}


def queue(store: Store, request: Request, now: datetime) -> Parts:
    queue = request.query_params.get("queue") or None
    counts = backlog.totals(backlog.counts(store, store.stats(), now), queue)
    view = request.query_params.get("view") or next(iter(counts), "runnable")
    if view not in backlog.VIEWS:
        raise InvalidInput(f"The link's view must be one of {', '.join(backlog.VIEWS)}.")
    last = _last_shown(store, request)
    lines, edge = backlog.page(store, view, now, ROWS, last, queue)
    more = edge and query.url("queue", view=view, queue=queue, after=edge.position)
    return {
        "view": view,
        "queue": queue,
        "counts": counts,
        "lines": lines,
        "more": more,
        "last": last,
    }


def _last_shown(store: Store, request: Request) -> Submission | None:
    """Only its position counts, so any submission can stand for one that may have been erased."""
    position = query.number(request, "after")
    found = store.submissions.list(limit=1) if position else []
    return replace(found[0], position=position) if found and position else None


def submission(store: Store, request: Request, now: datetime) -> Parts:
    found, after = store.submissions.get(query.text(request, "id")), query.number(request, "after")
    read, name = attempts.page(store, found, after, now), found.conversation
    children = {each.child for claim in read.claims for each in claim.activities if each.child}
    stream = store.conversations.fetch(name, filter(None, [found.stream_id]), load=lambda _: False)
    gone = lookups.expired_attachments(store, [found])
    return {
        "work": backlog.line(store, backlog.view_of(store, found), found, now),
        "attachments": [(ref, ref.id in gone) for ref in found.attachments],
        "page": read,
        "after": after,
        "children": store.submissions.get_many(children),
        "answer": history.rows_of(store, name, lookups.without_withheld(store, stream), now),
    }


def value(store: Store, request: Request, now: datetime) -> Parts:
    shown = values.show(store, query.text(request, "id"), query.number(request, "offset") or 0)
    return {"shown": shown, "page_bytes": values.PAGE_BYTES}
