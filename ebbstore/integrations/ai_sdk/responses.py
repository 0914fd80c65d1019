"""The routes' answers as responses for Starlette and FastAPI."""

from typing import Any

from ebbstore import AsyncStore
from ebbstore.integrations.ai_sdk.requests import MAX_BYTES, ChatRequest, parse_chat
from ebbstore.integrations.ai_sdk.routes import chat_events, resume_events
from ebbstore.integrations.core.starlette_responses import Request, Response, checked, response
from ebbstore.toolkit import check_count


async def read_chat(request: Request, *, max_bytes: int = MAX_BYTES) -> ChatRequest:
    """`parse_chat` of the request's body, of which it reads no more than that allows."""
    data, max_bytes = bytearray(), check_count(max_bytes, "max_bytes", 1)
    async for piece in request.stream():
        data += piece
        if len(data) > max_bytes:
            break
    return parse_chat(data, request.headers.get("content-type"), max_bytes=max_bytes)


async def chat_response(
    store: AsyncStore,
    chat: ChatRequest,
    *,
    conversation: str | None = None,
    reveal_error: bool = False,
    reveal_tools: bool = False,
    **options: Any,
) -> Response:
    """`chat_events` as a response."""
    options |= {"reveal_error": reveal_error, "reveal_tools": reveal_tools}
    return await response(chat_events(checked(store), chat, conversation=conversation, **options))


async def resume_response(
    store: AsyncStore, conversation: str, *, reveal_error: bool = False, reveal_tools: bool = False
) -> Response:
    """`resume_events` as a response."""
    reveal = {"reveal_error": reveal_error, "reveal_tools": reveal_tools}
    return await response(resume_events(checked(store), conversation, **reveal))
