"""What the host's routes return: an answer, a resumed one, and the history."""

import json
from typing import Any

from ebbstore import AsyncStore
from ebbstore.integrations.ai_sdk import history, turns
from ebbstore.integrations.ai_sdk.answers import answer_events
from ebbstore.integrations.ai_sdk.parts import UI
from ebbstore.integrations.ai_sdk.requests import ChatRequest, refusals
from ebbstore.integrations.core.event_streams import EventStream, in_both_styles
from ebbstore.integrations.core.reveal import Reveal
from ebbstore.toolkit import check_count, check_name, wrong_type


@in_both_styles
async def chat_events(
    store: AsyncStore,
    chat: ChatRequest,
    *,
    conversation: str | None = None,
    reveal_error: bool = False,
    reveal_tools: bool = False,
    **options: Any,
) -> EventStream:
    """Admit the user's message, with `options` as for `admit`, and send its answer.

    If the request answers approvals, it sends the rest of the answer that waited for them.

    An error's text is sent only with `reveal_error`, and tools' arguments and results only with
    `reveal_tools`, since they may hold anything.
    """
    reveal = Reveal(reveal_error, reveal_tools)
    if not isinstance(chat, ChatRequest):
        raise wrong_type("chat", "what parse_chat or read_chat returns", chat)
    name = chat.id if conversation is None else check_name(conversation, "conversation")
    with refusals():
        if chat.approvals:
            id, seen = await turns.approve(store, name, chat)
            return answer_events(store, [id], reveal, seen)
        submission = await turns.admit(store, name, chat, options)
    return answer_events(store, [submission.id], reveal)


@in_both_styles
async def resume_events(
    store: AsyncStore, conversation: str, *, reveal_error: bool = False, reveal_tools: bool = False
) -> EventStream:
    """Send the unsettled answers and the last one, each from its start.

    The last is sent even if it has settled. Told that there is nothing to resume, a page that
    was cut off would take its half of the answer for the whole.
    """
    reveal = Reveal(reveal_error, reveal_tools)
    with refusals():
        ids = await turns.to_resume(store, conversation)
    if not ids:
        return EventStream.refusal(204)
    return answer_events(store, ids, reveal)


@in_both_styles
async def chat_messages(
    store: AsyncStore, conversation: str, *, limit: int = 100, reveal_tools: bool = False
) -> list[UI]:
    """The last `limit` turns as `UIMessage`s, for a page to start from.

    Tools' arguments and results are in them only with `reveal_tools`.
    """
    limit, reveal = check_count(limit, "limit", 1), Reveal(errors=False, tools=reveal_tools)
    with refusals():
        return _well_formed(await history.messages(store, conversation, limit, reveal))


def _well_formed(messages: list[UI]) -> list[UI]:
    """Pairs surrogates and replaces lone ones, which would fail the host's JSON response."""
    text = json.dumps(messages, ensure_ascii=False)
    return list(json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")))
