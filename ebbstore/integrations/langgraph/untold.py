"""What a thread lacks of the turns that were stopped: questions, results and half an answer."""

import base64
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from ebbstore import AsyncStore, Submission, ValueExpired
from ebbstore.integrations.core.sources import Sources
from ebbstore.integrations.core.tool_results import expired_text
from ebbstore.integrations.langgraph.tools import result_of
from ebbstore.toolkit import Stopped
from ebbstore.toolkit.questions import Part
from ebbstore.toolkit.stopped import BEGUN, IN_DOUBT, UNFINISHED
from ebbstore.toolkit.turn import call_name, tries_of


async def question(store: AsyncStore, submission: Submission, sources: Sources) -> HumanMessage:
    """Its id is that of the submission's first try, so a retry finds it, or replaces it."""
    parts = await sources.question(store, submission)
    is_text = len(parts) == 1 and isinstance(parts[0], str)
    content: Any = parts[0] if is_text else list(map(_block, parts))
    return HumanMessage(content, id=(await tries_of(store, submission))[-1].id)


def _block(part: Part) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    data = {"base64": base64.b64encode(part.data).decode(), "mime_type": part.media_type}
    if part.media_type.startswith("image/"):
        return {"type": "image", **data}
    return {"type": "file", **data, "filename": part.name}


async def messages(
    store: AsyncStore,
    stopped: list[Stopped],
    stored: dict[str, str | None],
    state: list[Any],
    serde: SerializerProtocol,
    sources: Sources,
) -> list[BaseMessage]:
    """To follow the `state`'s messages. `stored` gives, by turn, its question's id among those."""
    steps = {name: each for one in stopped for name, each in (await one.steps(store)).items()}
    text = UNFINISHED if stopped else IN_DOUBT  # with no turn, nothing tells what has run
    found: list[BaseMessage] = [_result(call, steps, serde, text) for call in _unanswered(state)]
    for each in stopped:
        asked = await question(store, each.submission, sources)
        ids = {asked.id, stored.get(each.submission.id) or asked.id}
        start = next((n for n, m in enumerate(state) if getattr(m, "id", "") in ids), len(state))
        is_stored = each.submission.id in stored or start < len(state)
        found += [] if is_stored or not each.is_asked else [asked]
        said = [str(m.text) for m in state[start:] if isinstance(m, AIMessage)]
        if (start < len(state) or not is_stored) and (text := each.text_after(said)):
            found.append(AIMessage(text))
            sources[text] = each.submission.stream_id or each.submission.id
    return found


def _unanswered(messages: list[Any]) -> list[Any]:
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            return [c for c in getattr(message, "tool_calls", ()) if c["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def _result(call: Any, steps: dict[str, Any], serde: SerializerProtocol, text: str) -> ToolMessage:
    end = call_name("", "", call["id"])[1:]
    for name, record in reversed(steps.items()):
        if name.endswith(end) and name.startswith(("tool:", BEGUN)):
            if name.startswith(BEGUN):
                text = IN_DOUBT
            elif isinstance(record, ValueExpired):
                text = expired_text(record.ref.size, record.ref.preview)
            elif isinstance(
                result := result_of(record, serde, call["name"], call["id"]), ToolMessage
            ):
                return result
            else:
                text = "This call has ended. Its turn was stopped before its result was used."
            break
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")
