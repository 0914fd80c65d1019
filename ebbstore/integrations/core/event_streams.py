"""A response of server-sent events, for any web framework and both call styles."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from ebbstore import AsyncStore, Store
from ebbstore.toolkit import Bridge

PING = 15.0  # seconds. A server learns that its client has gone only when it writes
_NOT_CACHED = {"Cache-Control": "no-store"}
_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}


@dataclass
class EventStream:
    """Send its `status` and `headers`, and then each of its pieces of bytes as it comes.

    Iterate it once, with `for` or `async for`. A refusal has a text for its body.
    """

    status: int
    headers: dict[str, str]
    frames: AsyncGenerator[bytes, None] | None = field(default=None, repr=False)
    text: str = ""
    cut_off: Callable[[], bytes] = field(default=bytes, repr=False)  # to send at a shutdown

    @classmethod
    def of(cls, frames: AsyncGenerator[bytes, None], **headers: str) -> "EventStream":
        return cls(200, _HEADERS | _NOT_CACHED | headers, frames)

    @classmethod
    def refusal(cls, status: int, text: str = "") -> "EventStream":
        kind = {"Content-Type": "text/plain; charset=utf-8"} if text else {}
        return cls(status, _NOT_CACHED | kind, text=text)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self.frames is None:
            yield self.text.encode()
            return
        inbox, end = asyncio.Queue[bytes](1), b""

        async def read(frames: AsyncGenerator[bytes, None]) -> None:
            try:
                async with aclosing(frames):
                    async for frame in frames:
                        await inbox.put(frame)
            finally:
                if not reader.cancelling():
                    await inbox.put(end)

        reader = asyncio.create_task(read(self.frames))
        try:
            while True:
                frame = b": ping\n\n"
                with suppress(TimeoutError):
                    async with asyncio.timeout(PING):
                        frame = await inbox.get()
                if frame is end:
                    await reader
                    return
                yield frame
        finally:
            reader.cancel()

    def __iter__(self) -> Iterator[bytes]:
        pieces: Any = aiter(self)

        async def following() -> bytes | None:
            return await anext(pieces, None)

        with asyncio.Runner() as runner:  # which closes the pieces too
            while (piece := runner.get_loop().run_until_complete(following())) is not None:
                yield piece


def in_both_styles(
    function: Callable[..., Awaitable[object]],
) -> Callable[..., Any]:
    """With a Store it blocks and gives the result. With an AsyncStore, await it."""

    @wraps(function)
    def call(store: Store | AsyncStore, *args: Any, **options: Any) -> Any:
        work: Any = function(Bridge(store, allow_blocking=True).suspending, *args, **options)
        return asyncio.run(work) if isinstance(store, Store) else work

    return call
