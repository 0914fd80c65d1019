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
_WITHDRAWN = submission_events.SubmissionAborted.TOPIC, submission_events.SubmissionFailed.TOPIC
_OLD_ITEM = "openai_item"  # format 2 had this in an item's meta, and no `history` in its event


class Steps(Protocol):
    attempt: AsyncAttempt
    answer: Answer

    async def run(self, name: str, function: Callable[[], Awaitable[object]]) -> Any: ...


class Approvals:
    """A request has `signal`, `call_id`, `tool` and `arguments`.

    Its decision has the first three of those, with `approved` and `reason`. That is a step, so it
    binds whatever a tool's rule says on a replay.
    """

    def __init__(self, steps: Steps, timeout: timedelta | None) -> None:
        self._attempt, self._steps, self._timeout = steps.attempt, steps, timeout
        self.asked: dict[str, Meta] = {}  # by signal, with the requests of earlier replays

    async def begin(self, tries: list[Submission]) -> None:
        """Learn what has been asked. A retry hides earlier requests, so it reads hidden ones."""
        store, ids = self._attempt.store, {each.id for each in tries}
        written = all_entries(store, name := tries[0].conversation, tries[-1].position)
        if asked := [e async for e in written if e.role == ASKED and e.submission in ids]:
            for request in await store.conversations.fetch(name, asked):
                self.asked[request.value["signal"]] = request.value

    async def decide(self, requests: list[Meta]) -> list[Meta]:
        """One round of questions. A request is stored before any client can answer it."""
        answer = self._steps.answer
        asked = [await self._post(ASKED, request) for request in requests]
        for request in requests:
            self.asked[request["signal"]] = request
            await answer.emit(ASKED, request)
        name = f"decisions:{answer.round}"
        decisions: list[Meta] = await self._steps.run(name, lambda: self._ask(requests, asked[0]))
        answer.round += 1
        for decision in decisions:
            await answer.emit(ANSWERED, decision)
            await self._post(ANSWERED, decision)
        return decisions

    async def _ask(self, requests: list[Meta], first_id: str) -> list[Meta]:
        await self._steps.answer.pause()
        answers = await asyncio.gather(*map(self._answer, requests), return_exceptions=True)
        late, decisions = None, []
        for request, answer in zip(requests, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            if late is None:
                late = await self._overtaken(first_id)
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
        reason = given.get("reason")
        return {
            "approved": given.get("approved") is True,
            "reason": reason if isinstance(reason, str) else None,
        }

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


def _refusal(reason: str) -> Meta:
    return {"approved": False, "reason": reason}
