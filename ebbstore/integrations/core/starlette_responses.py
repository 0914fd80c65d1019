"""An EventStream as Starlette's response."""

from collections.abc import Awaitable
from typing import Any

from ebbstore import AsyncStore
from ebbstore.integrations.core.event_streams import EventStream
from ebbstore.toolkit import wrong_type

try:
    from sse_starlette import EventSourceResponse
    from starlette.requests import Request as Request
    from starlette.responses import Response as Response
    from starlette.types import Message, Receive, Scope, Send
except ImportError as error:
    raise ImportError(
        "A response for Starlette needs ebbstore's `web` extra. Install it."
    ) from error


def checked(store: Any) -> AsyncStore:
    if not isinstance(store, AsyncStore):
        raise wrong_type("store", "an AsyncStore", store)
    return store


async def response(opening: Awaitable[EventStream]) -> Response:
    events = await opening
    if events.frames is None:
        return Response(events.text, events.status, events.headers)
    return _Events(events)


class _Events(EventSourceResponse):
    def __init__(self, events: EventStream) -> None:
        assert events.frames
        super().__init__(events.frames, headers=events.headers)
        self._cut_off = events.cut_off

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def guarded(message: Message) -> None:
            # A shutdown cancels the frames, and then sends only this closing message.
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and scope["method"] != "HEAD":
                message = {**message, "body": self._cut_off()}
            await send(message)

        await super().__call__(scope, receive, guarded)
