"""The submissions that are not done, or have failed, each with why."""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from ebbstore import Stats, Store, Submission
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


class Line(NamedTuple):
    view: str
    submission: Submission
    why: list[str]

    @property
    def error(self) -> str | None:
        return self.submission.error or self.submission.retry_error


def line(view: str, one: Submission, now: datetime) -> Line:
    if view == "running" and one.lease_until and one.lease_until <= now:
        view = LAPSED
    why = [VIEWS[view]] if VIEWS.get(view) else []
    if view == "running" and one.lease_until:
        why.append(f"its lease ends {wording.due(one.lease_until, now)}")
    if one.joined_to:
        why.append(f"shares the run of {one.joined_to}")
    return Line(view, one, why + lookups.run_facts(one, now))


def page(
    store: Store, view: str, now: datetime, limit: int, after: Submission | None = None
) -> list[Line]:
    if view == LAPSED:
        found = store.submissions.expired(after=after, limit=limit)
    else:
        found = store.submissions.counted_as(view, after=after, limit=limit)
    return [line(view, one, now) for one in found]


def view_of(store: Store, one: Submission) -> str:
    """A queued one is in the count whose next page would begin with it."""
    if one.state != "queued":
        return one.state.value
    before = replace(one, position=one.position - 1) if one.position > 1 else None
    for view in ("runnable", "retrying", "delayed"):
        if any(it.id == one.id for it in store.submissions.counted_as(view, after=before, limit=1)):
            return view
    return "behind"


def totals(stats: Stats) -> dict[str, int]:
    """Over all queues, leaving out the empty counts."""
    counts = [queue.counts | {"failed": queue.failed} for queue in stats.queues]
    sums = {view: sum(each.get(view, 0) for each in counts) for view in VIEWS}
    return {view: count for view, count in sums.items() if count}


def sample(store: Store, stats: Stats, now: datetime, limit: int) -> list[Line]:
    """The first few of each view."""
    views = [LAPSED, *totals(stats)]
    limits = {"behind": 2}  # they all say the same
    lines = [each for view in views for each in page(store, view, now, limits.get(view, limit))]
    return list({each.submission.id: each for each in lines}.values())
