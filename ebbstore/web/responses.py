"""What all event streams share: resuming, refusing and ending."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import TypeAlias

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ebbstore import AsyncStore, Erased, NotFound, StoreClosed, StoreCorrupt, ValueCorrupt
from ebbstore.integrations.core.reveal import Reveal
from ebbstore.toolkit import wrong_type

_RECONNECT_MS = 1000

Frame: TypeAlias = ServerSentEvent | bytes

logger = logging.getLogger("ebbstore")


class BadCursor(Exception):
    pass


class Events(ABC):
    """One response. Each event's id is a cursor that says what the client holds after it."""

    def __init__(self, store: AsyncStore, id: str, reveal: Reveal) -> None:
        if not isinstance(store, AsyncStore):
            raise wrong_type("store", "an AsyncStore", store)
        if not isinstance(id, str):
            raise wrong_type("id", "a str", id)
        self._store = store
        self._id = id
        self._reveal = reveal
        self.has_ended = False

    @abstractmethod
    async def _resume(self, cursor: str) -> None:
        """Take the client's cursor as this response's own."""

    @abstractmethod
    async def _check(self) -> None:
        """Raises NotFound, or BadCursor if the cursor is ahead of what is stored."""

    @abstractmethod
    def _follow(self) -> AsyncIterator[Frame]:
        """The events after the cursor, up to and with `end`."""

    @abstractmethod
    def _cursor(self) -> str: ...

    async def response(self, request: Request) -> Response:
        try:
            if cursor := request.headers.get("last-event-id"):
                await self._resume(cursor)
            await self._check()
        except NotFound:
            return _refusal(404, "There is nothing with this id, or it was erased.")
        except BadCursor:
            return _refusal(400, "Last-Event-ID is not an id that was sent from here. Omit it.")
        if self.has_ended:
            # EventSource reconnects whenever a response ends, until it is told this.
            return Response(status_code=204, headers={"Cache-Control": "no-store"})
        return EventSourceResponse(self._send())

    async def _send(self) -> AsyncIterator[Frame]:
        # The standard starts each response with an empty id, which a ping would make the
        # client's cursor. This frame has no data, so it sets the id and is not an event.
        yield ServerSentEvent(id=self._cursor(), retry=_RECONNECT_MS)
        try:
            async for event in self._follow():
                yield event
        except (NotFound, Erased):
            yield self._end("erased")
        except (ValueCorrupt, StoreCorrupt):
            # Without an end, the client would come back to the same damage for ever.
            logger.exception("The events of %s cannot be read", self._id)
            yield self._end("damaged")
        except StoreClosed:
            return  # the client reconnects, and another process carries on

    def _end(self, state: str, error: str | None = None) -> ServerSentEvent:
        self.has_ended = True
        return self._event("end", {"state": state, "error": self._reveal.error(error)})

    def _event(self, name: str, data: object) -> ServerSentEvent:
        # The format turns CR into LF and cannot carry a lone surrogate. ASCII JSON has neither.
        return ServerSentEvent(json.dumps(data), event=name, id=self._cursor())


def _refusal(status: int, reason: str) -> Response:
    return PlainTextResponse(reason, status, {"Cache-Control": "no-store"})
