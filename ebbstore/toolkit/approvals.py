"""Parks a turn until each call that needs approval has its signal."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Protocol

from ebbstore.api.attempt import AsyncAttempt
from ebbstore.domain import conversation_events, submission_events
from ebbstore.domain.errors import WaitTimeout
from ebbstore.domain.parts import ANSWERED, ASKED
from ebbstore.domain.records import Submission
from ebbstore.domain.refs import Meta
from ebbstore.toolkit.answer import Answer
from ebbstore.toolkit.entries import all_entries

_TIMED_OUT = "The call was not run: nobody approved it in time."
_OVERTAKEN = "The call was not run: a later message came while it waited for approval."
_MALFORMED = "The call was not run: its approval gave arguments that are no JSON object."
INPUT = "input_request"
_WITHDRAWN = submission_events.SubmissionAborted.TOPIC, submission_events.SubmissionFailed.TOPIC
_OLD_ITEM = "openai_item"  # format 2 had this in an item's meta, and no `history` in its event


class Steps(Protocol):
    attempt: AsyncAttempt
    answer: Answer

    async def run(self, name: str, function: Callable[[], Awaitable[object]]) -> Any: ...


class Amended(Exception):
    """An approval has changed a call's arguments, so the run must replay with those."""


class Approvals:
    """A request has `signal`, `call_id`, `tool` and `arguments`.

    Its decision has the first three of those, with `approved`, `reason` and perhaps new
    `arguments`. That is a step, so it binds whatever a tool's rule says on a replay.
    """

    def __init__(self, steps: Steps, timeout: timedelta | None) -> None:
        self._attempt, self._steps, self._timeout = steps.attempt, steps, timeout
        # By signal, with those of earlier replays.
        self.asked: dict[str, Meta] = {}
        self.decided: dict[str, Meta] = {}

    async def begin(self, tries: list[Submission]) -> None:
        """Learn what has been asked. A retry hides earlier requests, so it reads hidden ones."""
        store, ids = self._attempt.store, {each.id for each in tries}
        written = all_entries(store, name := tries[0].conversation, tries[-1].position)
        if posts := [
            e async for e in written if e.role in (ASKED, ANSWERED) and e.submission in ids
        ]:
            for post in await store.conversations.fetch(name, posts):
                (self.asked if post.role == ASKED else self.decided)[post.value["signal"]] = (
                    post.value
                )

    async def decide(
        self, requests: list[Meta], *, name: str | None = None, replays: bool = False
    ) -> list[Meta]:
        """One round of questions. A request is stored before any client can answer it.

        `name` is that of the step, for a run that cannot count its rounds. With `replays` it raises
        Amended where a decision has new arguments that `decided` did not have yet.
        """
        if not requests:
            return []
        answer = self._steps.answer
        requests = [self.asked.setdefault(request["signal"], request) for request in requests]
        asked = [await self._post(ASKED, request) for request in requests]
        for request in requests:
            await answer.emit(ASKED, request)
        step = name or f"decisions:{answer.round}"
        decisions: list[Meta] = await self._steps.run(step, lambda: self._ask(requests, asked[0]))
        is_amended = any("arguments" in d and d["signal"] not in self.decided for d in decisions)
        for decision in decisions:
            self.decided[decision["signal"]] = decision
            await self._post(ANSWERED, decision)
        if replays and is_amended:
            raise Amended
        answer.round += 1
        for decision in decisions:
            await answer.emit(ANSWERED, decision)
        return decisions

    async def inputs(self, requests: list[Meta]) -> list[Any]:
        """One round of waits for values, such as an interrupt's. Each request has a `signal`."""
        answer = self._steps.answer
        for request in requests:
            await answer.emit(INPUT, request)
        await answer.pause()
        values = await _all([self._attempt.wait_for(request["signal"]) for request in requests])
        answer.round += 1
        return values

    async def _ask(self, requests: list[Meta], first_id: str) -> list[Meta]:
        await self._steps.answer.pause()
        answers = await _all([self._answer(request) for request in requests])
        late, decisions = await self._overtaken(first_id), []
        for request, answer in zip(requests, answers, strict=True):
            is_late = answer["approved"] and request["signal"] in late
            named = {name: request[name] for name in ("signal", "call_id", "tool")}
            decisions.append(named | (_refusal(_OVERTAKEN) if is_late else answer))
        return decisions

    async def _answer(self, request: Meta) -> Meta:
        """Only True approves, so that "no" or "false" from a form does not."""
        try:
            value = await self._attempt.wait_for(request["signal"], timeout=self._timeout)
        except WaitTimeout:
            return _refusal(_TIMED_OUT)
        given = value if isinstance(value, dict) else {"approved": value}
        reason, arguments = given.get("reason"), given.get("arguments")
        if given.get("approved") is not True:
            return _refusal(reason if isinstance(reason, str) else None)
        if not isinstance(arguments, dict | None):
            return _refusal(_MALFORMED)
        changed = {} if arguments is None else {"arguments": arguments}
        return {"approved": True, "reason": reason if isinstance(reason, str) else None} | changed

    async def _post(self, role: str, value: Meta) -> str:
        key = f"{role}:{self._attempt.submission.id}:{value['signal']}"
        return (await self._attempt.append(role, value, key=key)).id

    async def _overtaken(self, request_id: str) -> set[str]:
        """The signals that came when a message, sent since the request, was waiting to be read.

        That may say "stop". The log's order decides, so it does not matter when a worker looks.
        """
        store, own = self._attempt.store, self._attempt.submission
        run = {own.id, *(each.id for each in self._attempt.joined)}
        (request,) = await store.audit.history(request_id, limit=1)
        unread, hidden, late = set[str](), set[str](), set[str]()
        async for event in store.audit.replay(own.conversation, after=request.position):
            topic, data = event.topic, event.data
            is_due = topic == submission_events.SubmissionAdmitted.TOPIC and not data["not_before"]
            is_item = data.get("history") or _OLD_ITEM in (data.get("meta") or {})
            if is_due or (is_item and data.get("submission") != own.id):
                unread.add(data["id"])
            elif topic in _WITHDRAWN:
                unread.discard(data["id"])
            elif topic == conversation_events.EntriesRetracted.TOPIC:
                hidden.update(data["ids"])
            elif topic == conversation_events.EntriesRestored.TOPIC:
                hidden.difference_update(data["ids"])
            elif data.get("purpose") == "signal" and data["submission"] in run and unread - hidden:
                late.add(data["tool"])
        return late


async def _all(waits: list[Awaitable[Any]]) -> list[Any]:
    """Each has ended before any one's suspension is raised."""
    answers = await asyncio.gather(*waits, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers


def _refusal(reason: str | None) -> Meta:
    return {"approved": False, "reason": reason}
