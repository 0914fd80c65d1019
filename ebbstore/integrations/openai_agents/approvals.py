"""Parks a turn until each call that needs approval has its signal."""

import asyncio
import copy
import inspect
from datetime import timedelta
from typing import Any

from agents import (
    FunctionTool,
    HostedMCPTool,
    MCPToolApprovalRequest,
    RunContextWrapper,
    RunState,
    ToolApprovalItem,
)

from ebbstore import AsyncAttempt, Conflict, WaitTimeout, events
from ebbstore.integrations.entries import all_entries
from ebbstore.integrations.openai_agents.history import History
from ebbstore.integrations.openai_agents.model_steps import Responses
from ebbstore.integrations.openai_agents.rebuilding import ANSWERED, ASKED, describe
from ebbstore.integrations.openai_agents.steps import Steps, call_name
from ebbstore.integrations.openai_agents.streaming import EventStreamer
from ebbstore.integrations.openai_agents.tool_steps import ToolSteps
from ebbstore.integrations.session_items import MARK, Item

_TIMED_OUT = "The call was not run: nobody approved it in time."
_OVERTAKEN = "The call was not run: a later message came while it waited for approval."


class Approvals:
    """A call that was asked about gets its recorded answer, whatever its tool's rule says now."""

    def __init__(
        self,
        attempt: AsyncAttempt,
        steps: Steps,
        responses: Responses,
        tools: ToolSteps,
        streamer: EventStreamer,
        timeout: timedelta | None,
    ) -> None:
        self._attempt, self._steps, self._responses, self._tools = attempt, steps, responses, tools
        self._streamer, self._timeout = streamer, timeout
        self._asked: dict[str, str] = {}  # by signal, the tools that earlier replays asked about
        self._asked_servers: set[str] = set()  # the hosted MCP servers among those
        self._decided: set[str] = set()

    async def begin(self) -> None:
        """Learn what has been asked. A retry hides earlier requests, so it reads hidden ones."""
        if not await self._steps.recorded("model:1"):
            return
        store, own = self._attempt.store, self._attempt.submission
        tries = await History(store, own.conversation).tries(own)
        ids = {each.id for each in tries}
        async for entry in all_entries(store, own.conversation, tries[-1].position):
            if entry.role == ASKED and entry.submission in ids:
                (request,) = await store.conversations.fetch(own.conversation, [entry])
                await self._remember(request.value)

    async def _remember(self, request: Item) -> None:
        self._asked[request["signal"]] = request["tool"]
        saved = await self._steps.recorded(f"model:{request['signal'].split(':')[1]}")
        for item in saved["response"]["output"]:
            if item["type"] == "mcp_approval_request" and item["id"] == request["call_id"]:
                self._asked_servers.add(item["server_label"])

    async def has_begun(self, call_id: str) -> bool:
        """Whether this call of the current response was asked about, or has got further."""
        return self._name(call_id) in self._asked or await self._tools.has_begun(call_id)

    def bind(self, tool: FunctionTool) -> FunctionTool:
        """Change the copy of a tool, so that its rule judges only calls that are new."""
        rule = tool.needs_approval

        async def needs_approval(context: RunContextWrapper[Any], arguments: Item, id: str) -> bool:
            if self._name(id) in self._asked:
                return True
            if not callable(rule) or await self._tools.has_begun(id):
                return False
            return bool(await _awaited(rule(context, arguments, id)))

        if callable(rule) or (rule is False and tool.name in self._asked.values()):
            tool.needs_approval = needs_approval
        return tool

    def bind_hosted(self, original: HostedMCPTool) -> HostedMCPTool:
        """A copy whose callback is a step, or that has none if a person has been asked."""
        tool, callback = copy.copy(original), original.on_approval_request

        async def decide(request: MCPToolApprovalRequest) -> Any:
            assert callback
            name = self._name(request.data.id, "callback")
            return await self._steps.run(name, lambda: _awaited(callback(request)))

        is_manual = not callback or tool.tool_config["server_label"] in self._asked_servers
        tool.on_approval_request = None if is_manual else decide
        return tool

    async def decide(self, state: RunState[Any]) -> None:
        """Approve or reject each call that the run waits on."""
        waiting: dict[str, ToolApprovalItem] = {}
        requests = []
        for item in state.get_interruptions():
            call = describe(item.raw_item)
            signal = self._name(id := call["call_id"])
            if signal in self._decided:
                raise Conflict(f"The run asks again about call {id!r}, which has been decided.")
            self._decided.add(signal)
            if signal not in self._asked and await self._tools.has_begun(id):
                state.approve(item)  # which replays its result
            elif given := await self._steps.recorded(self._name(id, "callback")):
                _apply(state, item, given["approve"], given.get("reason"))
            else:
                waiting[signal] = item
                requests.append({"signal": signal, **call})
        if not requests:
            return
        for decision in await self._decisions(requests):
            if decided := waiting.get(decision["signal"]):
                approved = decision["approved"] or await self._tools.has_begun(decision["call_id"])
                _apply(state, decided, approved, decision["reason"])

    def _name(self, call_id: str, kind: str = "approval") -> str:
        return call_name(kind, self._responses.count, call_id)

    async def _decisions(self, requests: list[Item]) -> list[Item]:
        """One round of questions. A request is stored before any client can answer it."""
        asked = [await self._post(ASKED, request) for request in requests]
        for request in requests:
            self._asked[request["signal"]] = request["tool"]
            await self._streamer.emit(ASKED, request)
        name = f"decisions:{self._streamer.round}"
        decisions: list[Item] = await self._steps.run(name, lambda: self._ask(requests, asked[0]))
        self._streamer.round += 1
        for decision in decisions:
            await self._streamer.emit(ANSWERED, decision)
            await self._post(ANSWERED, decision)
        return decisions

    async def _ask(self, requests: list[Item], first_id: str) -> list[Item]:
        await self._streamer.pause()
        answers = await asyncio.gather(*map(self._answer, requests), return_exceptions=True)
        late, decisions = None, []
        for request, answer in zip(requests, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            if late is None:
                late = await self._overtaken(first_id)
            is_late = answer[0] and request["signal"] in late
            approved, reason = (False, _OVERTAKEN) if is_late else answer
            named = {name: request[name] for name in ("signal", "call_id", "tool")}
            decisions.append(named | {"approved": approved, "reason": reason})
        return decisions

    async def _answer(self, request: Item) -> tuple[bool, str | None]:
        """Only True approves, so that "no" or "false" from a form does not."""
        try:
            value = await self._attempt.wait_for(request["signal"], timeout=self._timeout)
        except WaitTimeout:
            return False, _TIMED_OUT
        given = value if isinstance(value, dict) else {"approved": value}
        reason = given.get("reason")
        return given.get("approved") is True, reason if isinstance(reason, str) else None

    async def _post(self, role: str, value: Item) -> str:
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
            is_due = topic == events.SubmissionAdmitted.TOPIC and not data["not_before"]
            if is_due or (MARK in (data.get("meta") or {}) and data.get("submission") != own.id):
                unread.add(data["id"])
            elif topic in (events.SubmissionAborted.TOPIC, events.SubmissionFailed.TOPIC):
                unread.discard(data["id"])
            elif topic == events.EntriesRetracted.TOPIC:
                hidden.update(data["ids"])
            elif topic == events.EntriesRestored.TOPIC:
                hidden.difference_update(data["ids"])
            elif data.get("purpose") == "signal" and data["submission"] in run and unread - hidden:
                late.add(data["tool"])
        return late


def _apply(
    state: RunState[Any], item: ToolApprovalItem, approved: bool, reason: str | None
) -> None:
    if approved:
        state.approve(item)
    else:
        state.reject(item, rejection_message=reason)


async def _awaited(result: object) -> Any:
    return await result if inspect.isawaitable(result) else result
