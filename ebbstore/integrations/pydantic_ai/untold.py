"""The messages of a turn that was stopped or failed, and so was never saved."""

from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from ebbstore import AsyncStore, Chunk, Submission, ValueExpired
from ebbstore.integrations.core.sources import Sources
from ebbstore.integrations.pydantic_ai import records
from ebbstore.integrations.pydantic_ai.steps import amend
from ebbstore.toolkit import ANSWERED, ASKED, Stopped
from ebbstore.toolkit.questions import REMOVED
from ebbstore.toolkit.stopped import BEGUN, IN_DOUBT, UNFINISHED
from ebbstore.toolkit.turn import call_name, tries_of

_CALL, _RESULT = "tool_call", "tool_result"
_STEPS = BEGUN, "tool:", "approved:"
_CALLS_REMOVED = "[The tool calls of this turn were removed. They may have taken effect.]"
_NOT_KEPT = "This call has ended. Its result was not kept."


async def prompt(
    store: AsyncStore, submission: Submission, sources: Sources
) -> str | list[UserContent]:
    parts: list[UserContent] = [
        part if isinstance(part, str) else BinaryContent(part.data, media_type=part.media_type)
        for part in await sources.question(store, submission)
    ]
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


async def messages(store: AsyncStore, stopped: Stopped, sources: Sources) -> list[ModelMessage]:
    """Each call gets a result. They have the run's id, by which a retry takes them out again."""
    submission, steps = stopped.submission, await stopped.steps(store)
    asked = await prompt(store, submission, sources) if stopped.is_asked else REMOVED
    found: list[ModelMessage] = [ModelRequest([UserPromptPart(asked)])]
    decisions = [
        each for name, some in steps.items() if name.startswith("decisions:") for each in some
    ]
    for name, saved in steps.items():
        kind, _, number = name.partition(":")
        if (
            kind == "model"
            and f"usable:{number}" not in steps
            and not isinstance(saved, ValueExpired)
        ):
            found.append(response := records.load(saved))
            for part in response.parts:
                if isinstance(part, TextPart) and part.content not in stopped.text:
                    part.content = REMOVED  # with its stream
            for decision in decisions:
                if "arguments" in decision and decision["signal"].split(":")[1] == number:
                    amend(response, decision)
            if results := [_result(call, number, steps, decisions) for call in response.tool_calls]:
                found.append(ModelRequest(results))
    if not steps:
        found += _from_parts(stopped.parts)
        if any(name.startswith(_STEPS) for name in await stopped.redacted_steps(store)):
            found.append(ModelResponse([TextPart(_CALLS_REMOVED)]))
    said = [p.content for m in found for p in m.parts if isinstance(p, TextPart)]
    if text := stopped.text_after(said):
        found.append(ModelResponse([TextPart(text)]))
    sources |= dict.fromkeys([*said, text], submission.stream_id or submission.id)
    sources[REMOVED] = submission.id
    run_id = (await tries_of(store, submission))[-1].id
    for message in found:
        message.run_id = run_id
    return found


def _from_parts(parts: list[Chunk]) -> list[ModelMessage]:
    """The responses that had calls, for a fork, which has the answer's parts and no steps."""
    rounds: list[tuple[ModelResponse, dict[str, dict[str, Any]]]] = []  # with the calls' fates
    for part in parts:
        if part.type in ("text", _CALL):
            if not rounds or any(_RESULT in each for each in rounds[-1][1].values()):
                rounds.append((ModelResponse([]), {}))
            response, data = rounds[-1][0], part.data
            new = (
                ToolCallPart(data["tool"], data["arguments"], data["call_id"])
                if part.type == _CALL
                else TextPart(data.removeprefix("\n\n"))
            )
            response.parts = [*response.parts, new]
        elif rounds and part.type in (_RESULT, ASKED, ANSWERED):
            rounds[-1][1].setdefault(part.data["call_id"], {})[part.type] = part.data
            if "arguments" in part.data and part.type == ANSWERED:
                amend(rounds[-1][0], part.data)
    found: list[ModelMessage] = []
    for response, fates in rounds:
        if results := [_told(c, fates.get(c.tool_call_id, {})) for c in response.tool_calls]:
            found += response, ModelRequest(results)
    return found


def _told(call: ToolCallPart, fate: dict[str, Any]) -> ToolReturnPart:
    if result := fate.get(_RESULT):
        if "error" in result:
            return records.failure(call, result["error"])
        return ToolReturnPart(call.tool_name, result["output"] or _NOT_KEPT, call.tool_call_id)
    is_held = ASKED in fate and not fate.get(ANSWERED, {}).get("approved")
    return records.failure(call, UNFINISHED if is_held else IN_DOUBT)


def _result(
    call: ToolCallPart, number: str, steps: dict[str, Any], decisions: list[Any]
) -> ToolReturnPart:
    for kind in "approved", "tool":
        name = call_name(kind, number, call.tool_call_id)
        if name in steps and (part := records.part_of(call, steps[name])):
            return part
        if name not in steps and BEGUN + name in steps:
            return records.failure(call, IN_DOUBT)
    signal = call_name("approval", number, call.tool_call_id)
    refusals = [each for each in decisions if each["signal"] == signal and not each["approved"]]
    return records.failure(
        call, refusals[0]["reason"] or "It was denied." if refusals else UNFINISHED
    )
