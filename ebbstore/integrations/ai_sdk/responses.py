"""What the host's routes return: an answer, a resumed one, and the history."""

import json
from typing import Any

from starlette.responses import Response

from ebbstore import AsyncStore
from ebbstore.integrations.ai_sdk import history, turns
from ebbstore.integrations.ai_sdk.answers import AnswerResponse
from ebbstore.integrations.ai_sdk.parts import UI
from ebbstore.integrations.ai_sdk.requests import ChatRequest, refusals
from ebbstore.integrations.core.reveal import Reveal
from ebbstore.toolkit import check_count, check_name, wrong_type


async def chat_response(
    store: AsyncStore,
    chat: ChatRequest,
    *,
    conversation: str | None = None,
    reveal_error: bool = False,
    reveal_tools: bool = False,
    **options: Any,
) -> Response:
    """Admit the user's message, with `options` as for `admit`, and send its answer.

    An error's text is sent only with `reveal_error`, and tools' arguments and results only with
    `reveal_tools`, since they may hold anything.
    """
    _check(store)
    reveal = Reveal(reveal_error, reveal_tools)
    if not isinstance(chat, ChatRequest):
        raise wrong_type("chat", "what read_chat returns", chat)
    name = chat.id if conversation is None else check_name(conversation, "conversation")
    with refusals():
        submission = await turns.admit(store, name, chat, options)
    return AnswerResponse(store, [submission.id], reveal)


async def resume_response(
    store: AsyncStore, conversation: str, *, reveal_error: bool = False, reveal_tools: bool = False
) -> Response:
    """Send the unsettled answers and the last one, each from its start.

    The last is sent even if it has settled. Told that there is nothing to resume, a page that
    was cut off would take its half of the answer for the whole.
    """
    _check(store)
    reveal = Reveal(reveal_error, reveal_tools)
    with refusals():
        ids = await turns.to_resume(store, conversation)
    if not ids:
        return Response(status_code=204, headers={"Cache-Control": "no-store"})
    return AnswerResponse(store, ids, reveal)


async def chat_messages(
    store: AsyncStore, conversation: str, *, limit: int = 100, reveal_tools: bool = False
) -> list[UI]:
    """The last `limit` turns as `UIMessage`s, for a page to start from.

    Tools' arguments and results are in them only with `reveal_tools`.
    """
    _check(store)
    limit, reveal = check_count(limit, "limit", 1), Reveal(errors=False, tools=reveal_tools)
    with refusals():
        return _well_formed(await history.messages(store, conversation, limit, reveal))


def _well_formed(messages: list[UI]) -> list[UI]:
    """Pairs surrogates and replaces lone ones, which would fail the host's JSON response."""
    text = json.dumps(messages, ensure_ascii=False)
    return list(json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")))


def _check(store: object) -> None:
    if not isinstance(store, AsyncStore):
        raise wrong_type("store", "an AsyncStore", store)
