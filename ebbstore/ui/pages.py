"""What each page reads. None does more for a longer history."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeAlias

from starlette.requests import Request

from ebbstore import Conversation, EbbstoreError, InvalidInput, Store, Submission
from ebbstore.report import attempts, backlog, figures, history, lookups, page
from ebbstore.ui import query, values

Parts: TypeAlias = dict[str, Any]

ROWS = 50
MEASURED_EVENTS = 2000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def overview(store: Store, request: Request, now: datetime) -> Parts:
    sections, end = page.Sections(EbbstoreError), store.audit.position()
    start = max(end - MEASURED_EVENTS, 0)
    measure = partial(figures.measure, store, start, end, now, lambda stage, done, total: None)
    listed = sections.read("conversations", partial(page.recent, store, 10))
    parts = page.summary(store, now, sections, measure, 3)
    return parts | {"listed": listed, "unreadable": sections.unreadable}


def conversations(store: Store, request: Request, now: datetime) -> Parts:
    owner = request.query_params.get("owner") or None
    listed = page.recent(store, ROWS + 1, owner=owner, after=_last_listed(request))
    older = None
    if len(listed) > ROWS:
        last = listed[ROWS - 1].conversation
        active = (last.active_at - _EPOCH) // _MICROSECOND
        older = query.url("conversations", owner=owner, active=active, token=last.token)
    is_first = "active" not in request.query_params
    return {"owner": owner, "listed": listed[:ROWS], "older": older, "is_first": is_first}


def _last_listed(request: Request) -> Conversation | None:
    """As it stood on the page before: it may have moved up the list since, or been erased."""
    active, token = query.number(request, "active"), query.number(request, "token")
    if active is None or token is None:
        return None
    at = _EPOCH + min(active * _MICROSECOND, datetime.max.replace(tzinfo=UTC) - _EPOCH)
    return Conversation("", token, at, at, entries=0, unsettled=0, pinned=False)


def conversation(store: Store, request: Request, now: datetime) -> Parts:
    edges = query.number(request, "before"), query.number(request, "after")
    return {"history": history.read(store, query.text(request, "name"), now, ROWS, *edges)}


def queue(store: Store, request: Request, now: datetime) -> Parts:
    counts = backlog.totals(store.stats())
    view = request.query_params.get("view") or next(iter(counts), "runnable")
    if view not in backlog.VIEWS:
        raise InvalidInput(f"The link's view must be one of {', '.join(backlog.VIEWS)}.")
    last = _last_shown(store, request)
    lines = backlog.page(store, view, now, ROWS + 1, last)
    more = None
    if len(lines) > ROWS:
        more = query.url("queue", view=view, after=lines[ROWS - 1].submission.position)
    return {"view": view, "counts": counts, "lines": lines[:ROWS], "more": more, "last": last}


def _last_shown(store: Store, request: Request) -> Submission | None:
    """Only its position counts, so any submission can stand for one that may have been erased."""
    position = query.number(request, "after")
    found = store.submissions.list(limit=1) if position else []
    return replace(found[0], position=position) if found and position else None


def submission(store: Store, request: Request, now: datetime) -> Parts:
    found, after = store.submissions.get(query.text(request, "id")), query.number(request, "after")
    claims, more = attempts.page(store, found, after)
    stream = store.streams.get(found.stream_id) if found.stream_id else None
    gone = lookups.expired_attachments(store, [found])
    return {
        "work": backlog.line(backlog.view_of(store, found), found, now),
        "attachments": [(ref, ref.id in gone) for ref in found.attachments],
        "claims": claims,
        "after": after,
        "more": more,
        "streaming": stream.id if stream and stream.state == "streaming" else None,
    }


def value(store: Store, request: Request, now: datetime) -> Parts:
    shown = values.show(store, query.text(request, "id"), query.number(request, "offset") or 0)
    return {"shown": shown, "page_bytes": values.PAGE_BYTES}
