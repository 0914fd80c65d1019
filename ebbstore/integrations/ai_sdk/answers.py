"""Sends submissions' answers as the AI SDK's UI message stream."""

import json
import logging
from collections.abc import AsyncIterator, Sequence
from functools import partial

from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from ebbstore import AsyncStore, Erased, NotFound, StoreClosed, StoreCorrupt, ValueCorrupt
from ebbstore.integrations.ai_sdk import turns
from ebbstore.integrations.ai_sdk.encoding import Encoder, Interrupted, error
from ebbstore.integrations.ai_sdk.parts import UI
from ebbstore.integrations.core.feed import Follower
from ebbstore.integrations.core.reveal import Reveal

_RESUME = "The answer was interrupted."  # pages match this text

logger = logging.getLogger("ebbstore")


async def _answer(store: AsyncStore, id: str, reveal: Reveal) -> AsyncIterator[UI]:
    encoder = Encoder(store, id, partial(turns.written, store), reveal)
    async for each in Follower(store).submission(id):
        for chunk in await encoder.add(each):
            yield chunk


def _frame(chunk: UI) -> bytes:
    # ASCII JSON has no line break, so no text can forge an event.
    return f"data: {json.dumps(chunk)}\n\n".encode()


class AnswerResponse(EventSourceResponse):
    """The client takes any clean end for success, so an early one is preceded by an error."""

    def __init__(self, store: AsyncStore, ids: Sequence[str], reveal: Reveal) -> None:
        headers = {"x-vercel-ai-ui-message-stream": "v1"}
        super().__init__(self._frames(store, ids, reveal), headers=headers)
        self._is_whole = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def guarded(message: Message) -> None:
            # A shutdown cancels the frames, and then sends only this closing message.
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and not self._is_whole and scope["method"] != "HEAD":
                message = {**message, "body": _frame(error(_RESUME))}
            await send(message)

        await super().__call__(scope, receive, guarded)

    async def _frames(
        self, store: AsyncStore, ids: Sequence[str], reveal: Reveal
    ) -> AsyncIterator[bytes]:
        try:
            for id in ids:
                async for chunk in _answer(store, id, reveal):
                    # The client stops reading at an error, and a later answer is still to come.
                    if chunk["type"] != "error" or id == ids[-1]:
                        yield _frame(chunk)
        except (Interrupted, StoreClosed):
            return
        except (NotFound, Erased):
            yield _frame(error("The chat was erased."))
        except (ValueCorrupt, StoreCorrupt):
            logger.exception("The answer to %s cannot be read", id)
            yield _frame(error("The answer is damaged."))
        yield b"data: [DONE]\n\n"
        self._is_whole = True
