"""Sends submissions' answers as the AI SDK's UI message stream."""

import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial

from ebbstore import AsyncStore, Chunk, Erased, NotFound, StoreClosed, StoreCorrupt, ValueCorrupt
from ebbstore.integrations.ai_sdk import turns
from ebbstore.integrations.ai_sdk.encoding import Encoder, Interrupted, error
from ebbstore.integrations.ai_sdk.parts import UI
from ebbstore.integrations.core.event_streams import EventStream
from ebbstore.integrations.core.feed import Follower, Result, Waiting
from ebbstore.integrations.core.reveal import Reveal

_RESUME = "The answer was interrupted."  # pages match this text

logger = logging.getLogger("ebbstore")


async def _answer(store: AsyncStore, id: str, reveal: Reveal, seen: int) -> AsyncIterator[UI]:
    """It ends at a wait for approval, since the client sends its answer only once it has.

    That client's message goes on from the streams that it has `seen`.
    """
    encoder, follower = Encoder(store, id, partial(turns.written, store), reveal), Follower(store)
    async with aclosing(follower.submission(id)) as events:
        async for each in events:
            chunks = await encoder.add(each)
            is_old = follower.part < seen and isinstance(each, Chunk | Result)
            for chunk in () if is_old else chunks:
                yield chunk
            if isinstance(each, Waiting) and (last := encoder.stop_for(each)):
                for chunk in last:
                    yield chunk
                return


def _frame(chunk: UI) -> bytes:
    # ASCII JSON has no line break, so no text can forge an event.
    return f"data: {json.dumps(chunk)}\n\n".encode()


def answer_events(
    store: AsyncStore, ids: Sequence[str], reveal: Reveal, seen: int = 0
) -> EventStream:
    """The client takes any clean end for success, so an early one is preceded by an error."""
    last = [_frame(error(_RESUME))]

    async def frames() -> AsyncGenerator[bytes, None]:
        try:
            for id in ids:
                chunk: UI = {}
                async for chunk in _answer(store, id, reveal, seen):
                    # The client stops reading at an error, and a later answer is still to come.
                    if chunk["type"] != "error" or id == ids[-1]:
                        yield _frame(chunk)
                if chunk.get("finishReason") == "tool-calls":
                    break  # the later ones are behind it
        except (Interrupted, StoreClosed):
            yield last.pop()
            return
        except (NotFound, Erased):
            yield _frame(error("The chat was erased."))
        except (ValueCorrupt, StoreCorrupt):
            logger.exception("An answer among %s cannot be read", ids)
            yield _frame(error("The answer is damaged."))
        yield b"data: [DONE]\n\n"
        last.clear()

    events = EventStream.of(frames(), **{"x-vercel-ai-ui-message-stream": "v1"})
    events.cut_off = lambda: b"".join(last)
    return events
