"""A submission's attempts, with the steps and waits of each, as its events tell of them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from ebbstore import EbbstoreError, LogEntry, Store, Submission
from ebbstore.report import backlog, calls, wording
from ebbstore.toolkit import withheld

EVENTS = 1000
_OUTCOMES = {f"ebb.submission.{name}": name for name in ("completed", "failed", "aborted")}
_OUTCOMES["ebb.submission.suspended"] = "waited"  # its next claim has the same number
_CLAIMED = "ebb.submission.claimed"
_REQUEUED = "ebb.submission.requeued"
_WAITS = 5
_OWN_EVENTS = 200
# A frame of a traceback whose line calls a step, with its name if that is written there.
_STEP_CALL = re.compile(
    r"""File "(?:.*[/\\])?(.*)", line (\d+), in .*\n.*\.(step\((?:["'](.*?)["'][,)])?.*)"""
)


class Activity(NamedTuple):
    """Something that happened in a run. `value` is a ref's id, and `child` a submission's."""

    at: datetime
    kind: str
    name: str = ""
    detail: str = ""
    value: str | None = None
    size: int | None = None
    child: str | None = None


@dataclass
class Claim:
    """Without an owner, it stands for what came before the first claim that was read."""

    number: int
    owner: str | None
    at: datetime
    outcome: str = "running"
    ended: datetime | None = None
    error: str | None = None
    activities: list[Activity] = field(default_factory=list)


def claims(id: str, events: Iterable[LogEntry]) -> list[Claim]:
    """`events` are the submission's own, or its conversation's."""
    found: list[Claim] = []
    streams: set[str] = set()
    for event in events:
        topic, data = event.topic, event.data
        if topic == "ebb.stream.started" and data["submission"] == id:
            streams.add(data["id"])
        if id not in (data["id"], data.get("submission")) and data["id"] not in streams:
            continue
        is_end = topic in _OUTCOMES or topic == _REQUEUED
        if topic == _CLAIMED:
            found.append(Claim(data["attempt"], data["owner"], event.at))
        elif topic == "ebb.submission.released" and found and found[-1].owner:
            found.pop()  # never counted, as its owner never saw it
        elif is_end and (found := found or [Claim(0, None, event.at)])[-1].outcome == "running":
            requeued = backlog.LAPSED if data.get("lapsed") else "requeued"
            found[-1].outcome, found[-1].ended = _OUTCOMES.get(topic, requeued), event.at
            found[-1].error = data.get("error")
        for activity in _activities(event):
            found = found or [Claim(0, None, event.at)]
            rows = found[-1].activities
            if "\n" in (data.get("step") or "") and rows and rows[-1][1:3] == activity[1:3]:
                said = f"{rows[-1].detail} {activity.detail}"  # a later entry of the same step
                rows[-1] = rows[-1]._replace(detail=said)
            else:
                rows.append(activity)
        if topic == "ebb.submission.failed" and withheld.is_tripwire(data["error"]):
            for claim in found:
                claim.activities = [_unquoted(each) for each in claim.activities]
    return found


def _unquoted(activity: Activity) -> Activity:
    kind = activity.kind.removeprefix("kept ")
    is_said = kind == "stream" or withheld.is_response(kind, activity.name)
    return activity._replace(detail="", value=None) if is_said else activity


def _activities(event: LogEntry) -> Iterator[Activity]:
    at, data, topic = event.at, event.data, event.topic.removeprefix("ebb.")

    def written(kind: str, name: str) -> Activity:
        ref = data["ref"]
        if withheld.is_marked(ref["media_type"], data.get("meta")):
            return Activity(at, kind, name, "held for a guardrail")
        return Activity(at, kind, name, calls.gist(ref), ref["id"], ref["size"])

    match topic:
        case _ if step := calls.response_of(data):
            yield written("step" if data["attempt"] else "kept step", step)
        case "output.recorded" if data["purpose"] == "step" and data["attempt"] is None:
            yield written("kept step", data["tool"])
        case "output.recorded" if data["purpose"] != "traceback":
            yield written(data["purpose"] or "output", data["tool"])
        case "submission.step_started":
            yield Activity(at, "step began", data["name"], "may run only once")
        case "submission.spawned":
            yield Activity(at, "child", data["name"], child=data["child"])
        case "submission.suspended":
            for wait in data["waits"][:_WAITS]:
                until = wait.get("until") and wording.second(datetime.fromisoformat(wait["until"]))
                detail = f"a {wait['kind']}" + (f", until {until}" if until else "")
                child = wait["name"] if wait["kind"] == "submission" else None
                yield Activity(at, "wait", "" if child else wait["name"], detail, child=child)
        case "submission.wait_elapsed":
            yield Activity(at, "slept" if data["kind"] == "sleep" else "timed out", data["name"])
        case "submission.abort_requested":
            yield Activity(at, "asked to stop")
        case _ if "role" in data and calls.has_mark(data["meta"], "tag"):
            pass  # its words follow as entries of their own
        case _ if "role" in data and not calls.is_models_copy(data["role"], data["meta"]):
            yield written("message", data["role"])
        case _ if topic.startswith("stream.") and "ref" in data:
            yield written("stream", topic.removeprefix("stream."))


class Page(NamedTuple):
    """`later` and `last` are the positions after which the next page and the last one begin."""

    claims: list[Claim]
    later: int | None
    last: int


def page(store: Store, submission: Submission, after: int | None, now: datetime) -> Page:
    """The claims in one run of the conversation's events."""
    id = submission.id
    own = store.audit.history(id, newest=True, limit=_OWN_EVENTS)
    end = own[-1].position
    first = [
        event.position for event in store.audit.history(id, limit=8) if event.topic == _CLAIMED
    ]

    def read(start: int) -> list[LogEntry]:
        until = end if submission.state.settled else None
        past = store.audit.replay(submission.conversation, after=start, until=until)
        return list(islice(past, EVENTS))

    events = last = read(submission.position if after is None else after)
    if len(events) == EVENTS and first and events[-1].position < first[0]:
        last = read(first[0] - 1)  # past the work that it waited behind
        events = events + last
    is_cut = len(last) == EVENTS and (submission.state == "running" or last[-1].position < end)
    found, cut = claims(id, events), last[-1].position if is_cut else None
    if found and found[-1].outcome == "running":
        found[-1].outcome = backlog.state_of(submission, now)
        if cut:  # its own newest events tell how this claim ended, if they reach back to it
            rest = own[0].position <= cut and claims(id, (e for e in own if e.position > cut))
            if rest is False or (rest and rest[0].ended):
                found[-1].outcome = rest[0].outcome if rest else "goes on"
    for claim in found:
        if claim.error and claim.ended:
            claim.activities += _raised(store, submission, claim, claim.ended)
    return Page(found, cut, max(end - EVENTS, cut or 0))


def _raised(store: Store, submission: Submission, claim: Claim, at: datetime) -> list[Activity]:
    """A step that raises leaves no event, but for its start if it may run only once."""
    if (last := claim.activities[-1:]) and last[0].kind == "step began":
        return [Activity(at, "unfinished", last[0].name)]
    if claim.outcome == "failed" and submission.traceback:
        with suppress(EbbstoreError), store.values.open(submission.traceback) as file:
            frames = _STEP_CALL.findall(file.read(2**16).decode(errors="replace"))
            for source, line, call, name in frames[-1:]:
                return [Activity(at, "raised", name, f"{source}, line {line}: {call}")]
    return []
