"""The events as responses for Starlette and FastAPI."""

from ebbstore import AsyncStore
from ebbstore.integrations.core.starlette_responses import Request, Response, checked, response
from ebbstore.web.answers import stream_events, submission_events
from ebbstore.web.conversations import conversation_events


async def stream_response(
    store: AsyncStore,
    request: Request,
    id: str,
    *,
    reveal_error: bool = False,
    reveal_tools: bool = False,
) -> Response:
    """`stream_events` as a response, from the request's Last-Event-ID."""
    options = {"reveal_error": reveal_error, "reveal_tools": reveal_tools}
    cursor = request.headers.get("last-event-id")
    return await response(stream_events(checked(store), id, last_event_id=cursor, **options))


async def submission_response(
    store: AsyncStore,
    request: Request,
    id: str,
    *,
    reveal_error: bool = False,
    reveal_tools: bool = False,
) -> Response:
    """`submission_events` as a response, from the request's Last-Event-ID."""
    options = {"reveal_error": reveal_error, "reveal_tools": reveal_tools}
    cursor = request.headers.get("last-event-id")
    return await response(submission_events(checked(store), id, last_event_id=cursor, **options))


async def conversation_response(
    store: AsyncStore,
    request: Request,
    conversation: str,
    *,
    outputs: bool = True,
    reveal_error: bool = False,
    reveal_tools: bool = False,
) -> Response:
    """`conversation_events` as a response, from the request's Last-Event-ID."""
    options = {"reveal_error": reveal_error, "reveal_tools": reveal_tools, "outputs": outputs}
    cursor = request.headers.get("last-event-id")
    return await response(
        conversation_events(checked(store), conversation, last_event_id=cursor, **options)
    )
