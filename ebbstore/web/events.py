"""What all event streams share: resuming, refusing and ending."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator

from ebbstore import AsyncStore, Erased, NotFound, StoreClosed, StoreCorrupt, ValueCorrupt
from ebbstore.integrations.core.event_streams import EventStream
from ebbstore.integrations.core.reveal import Reveal
from ebbstore.toolkit import wrong_type

_RECONNECT_MS = 1000

logger = logging.getLogger("ebbstore")


class BadCursor(Exception):
    pass


class Events(ABC):
    """One response. Each event's id is a cursor that says what the client holds after it."""

    def __init__(self, store: AsyncStore, id: str, reveal: Reveal) -> None:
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
    def _follow(self) -> AsyncIterator[bytes]:
        """The events after the cursor, up to and with `end`."""

    @abstractmethod
    def _cursor(self) -> str: ...

    async def open(self, cursor: str | None) -> EventStream:
        if not isinstance(cursor, str | None):
            raise wrong_type("last_event_id", "a str", cursor)
        try:
            if cursor:
                await self._resume(cursor)
            await self._check()
        except NotFound:
            return EventStream.refusal(404, "There is nothing with this id, or it was erased.")
        except BadCursor:
            return EventStream.refusal(
                400, "Last-Event-ID is not an id that was sent from here. Omit it."
            )
        if self.has_ended:
            # EventSource reconnects whenever a response ends, until it is told this.
            return EventStream.refusal(204)
        return EventStream.of(self._send())

    async def _send(self) -> AsyncGenerator[bytes, None]:
        # The standard starts each response with an empty id, which a ping would make the
        # client's cursor. This frame has no data, so it sets the id and is not an event.
        yield f"id: {self._cursor()}\r\nretry: {_RECONNECT_MS}\r\n\r\n".encode()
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

    def _end(self, state: str, error: str | None = None) -> bytes:
        self.has_ended = True
        return self._event("end", {"state": state, "error": self._reveal.error(error)})

    def _event(self, name: str, data: object) -> bytes:
        # The format turns CR into LF and cannot carry a lone surrogate. ASCII JSON has neither.
        lines = f"id: {self._cursor()}", f"event: {name}", f"data: {json.dumps(data)}", "", ""
        return "\r\n".join(lines).encode()
