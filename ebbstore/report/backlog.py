"""The submissions that are not done, or have failed, each with why."""

import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from ebbstore import EbbstoreError, Stats, Store, Submission
from ebbstore.report import lookups, wording

LAPSED = "lease ran out"
# What most needs an operator comes first.
VIEWS = {
    LAPSED: "its worker has stopped renewing, and none has reconciled it yet",
    "retrying": "",
    "waiting": "",
    "running": "",
    "unready": "its attachments have not reached the bucket",
    "runnable": "no worker has claimed it yet",
    "behind": "an earlier submission of its conversation has not settled",
    "delayed": "",
    "joined": "",
    "failed": "",
}
_QUEUED = "runnable", "retrying", "delayed", "behind"
_READS = 20  # of pages, in one search
_RECOUNTED = 100


class Line(NamedTuple):
    """`other` is the submission that this one is behind, or the last retry of it."""

    view: str
    submission: Submission
    why: list[str]
    other: Submission | None

    @property
    def error(self) -> str | None:
        return self.submission.error or self.submission.retry_error

    @property
    def is_mended(self) -> bool:
        return bool(self.view == "failed" and self.other and self.other.state == "completed")


def state_of(one: Submission, now: datetime) -> str:
    is_lapsed = one.state == "running" and one.lease_until and one.lease_until <= now
    return LAPSED if is_lapsed else one.state.value


def line(store: Store, view: str, one: Submission, now: datetime) -> Line:
    view = state_of(one, now) if view == "running" else view
    why = [VIEWS[view]] if VIEWS.get(view) else []
    if view == "running" and one.lease_until:
        why.append(f"its lease ends {wording.due(one.lease_until, now)}")
    if one.joined_to:
        why.append(f"shares the run of {one.joined_to}")
    other = None
    with suppress(EbbstoreError):  # erased meanwhile, or damaged
        other = _blocker(store, one) if view == "behind" else _last_retry(store, one)
    return Line(view, one, why + lookups.run_facts(one, now), other)


def _blocker(store: Store, one: Submission) -> Submission | None:
    """The run at the head of the conversation has usually written its newest entries."""
    name, timeline = one.conversation, store.conversations.timeline
    near = timeline(name, before=one.position, limit=50)
    near += timeline(name, before=sys.maxsize, limit=10)
    found = store.submissions.get_many({entry.submission for entry in near if entry.submission})

    def is_ahead(it: Submission) -> bool:
        is_in_line = it.position < one.position and (it.attempts > 0 or not it.not_before)
        return it.state in ("running", "waiting") or (is_in_line and it.state in states)

    states = "running", "waiting", "unready", "queued"
    firsts = (it for s in states for it in store.submissions.list(conversation=name, state=s))
    ahead = sorted(filter(is_ahead, found.values()), key=lambda it: (not it.attempts, it.position))
    return ahead[0] if ahead else next(filter(is_ahead, firsts), None)


def _last_retry(store: Store, one: Submission) -> Submission | None:
    """A retry hides what it succeeds, so only a hidden one is worth the search."""
    name, last, after = one.conversation, one, one

    def may_have_one(it: Submission) -> bool:
        fetch, is_open = store.conversations.fetch, it.state in ("failed", "aborted")
        return is_open and fetch(name, [it.id], load=lambda _: False)[0].retracted

    for _ in range(_READS):
        later = may_have_one(last) and store.submissions.list(conversation=name, after=after)
        if not later:
            break
        for after in later:
            last = after if after.retry_of == last.id else last
    return None if last is one else last


def _just_before(one: Submission) -> Submission | None:
    return replace(one, position=one.position - 1) if one.position > 1 else None


def page(
    store: Store,
    view: str,
    now: datetime,
    limit: int,
    after: Submission | None = None,
    queue: str | None = None,
) -> tuple[list[Line], Submission | None]:
    """The lines, and the submission to go on after if there may be more."""
    lines: list[Line] = []
    state = "queued" if view in _QUEUED else "running" if view == LAPSED else view
    for _ in range(_READS):
        if queue and view != "failed":  # skip the other queues, up to the next of this one
            if not (own := store.submissions.list(state=state, queue=queue, after=after, limit=1)):
                return lines, None
            after = _just_before(own[0])
        if view == LAPSED:
            found = store.submissions.expired(after=after, limit=limit + 1)
        else:
            found = store.submissions.counted_as(view, after=after, limit=limit + 1)
        for after in found:
            each = line(store, view, after, now) if queue in (None, after.queue) else None
            if each and each.view == view and not each.is_mended:
                if len(lines) == limit:
                    return lines, lines[-1].submission
                lines.append(each)
        if len(found) <= limit:
            return lines, None
    return lines, after


def view_of(store: Store, one: Submission) -> str:
    """A queued one is in the count whose next page would begin with it."""
    if one.state != "queued":
        return one.state.value
    for view in _QUEUED[:-1]:
        found = store.submissions.counted_as(view, after=_just_before(one), limit=1)
        if found and found[0].id == one.id:
            return view
    return "behind"


def counts(store: Store, stats: Stats, now: datetime) -> dict[str, Counter[str]]:
    """By queue and view. Lapsed leases and mended failures are found among the first hundred."""
    found = {q.name: Counter({LAPSED: 0, **q.counts, "failed": q.failed}) for q in stats.queues}
    for one in store.submissions.expired(limit=_RECOUNTED):
        found.get(one.queue, Counter()).update({LAPSED: 1, "running": -1})
    for one in store.submissions.counted_as("failed", limit=_RECOUNTED):
        found.get(one.queue, Counter())["failed"] -= line(store, "failed", one, now).is_mended
    return {name: +each for name, each in found.items()}


def totals(counts: dict[str, Counter[str]], queue: str | None = None) -> dict[str, int]:
    """Of one queue or of all, leaving out the empty counts."""
    sums = sum((each for name, each in counts.items() if queue in (None, name)), Counter[str]())
    return {view: sums[view] for view in VIEWS if sums[view]}


def sample(store: Store, views: dict[str, int], now: datetime, limit: int) -> list[Line]:
    """The first few of each view."""
    limits = {"behind": 2}  # they all say the same
    lines = [each for view in views for each in page(store, view, now, limits.get(view, limit))[0]]
    return list({each.submission.id: each for each in lines}.values())
