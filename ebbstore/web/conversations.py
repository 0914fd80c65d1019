"""A whole conversation as events: its entries, their changes, and its live chunks."""

import asyncio
import json
import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from ebbstore import (
    AsyncStore,
    Change,
    Chunk,
    Conflict,
    NotFound,
    Stream,
    StreamBroken,
    StreamExpired,
    Submission,
    Value,
    ValueExpired,
)
from ebbstore.integrations.core.event_streams import EventStream, in_both_styles
from ebbstore.integrations.core.reveal import Reveal, describe_waits, for_a_browser
from ebbstore.toolkit import check_flag, check_name
from ebbstore.toolkit.entries import newest_first
from ebbstore.toolkit.withheld import is_blocked
from ebbstore.web.events import BadCursor, Events

_CURSOR = re.compile(r"([0-9a-f]{12})\.([0-9]{1,18}|end)((?:\.[0-9a-f]{32}-[0-9]{1,18})*)")
_WHOLE_BYTES = 2**20
_TOGETHER_BYTES = 2**16
_AHEAD = 64  # events that wait for a slow client


@in_both_styles
async def conversation_events(
    store: AsyncStore,
    conversation: str,
    *,
    last_event_id: str | None = None,
    outputs: bool = True,
    reveal_error: bool = False,
    reveal_tools: bool = False,
) -> EventStream:
    """The entries, then their changes and live chunks, until the conversation is erased.

    Without `outputs`, tool outputs and steps are left out. An error's text is sent only with
    `reveal_error`, and what may hold tools' arguments or results only with `reveal_tools`.
    """
    name, outputs = check_name(conversation, "conversation"), check_flag(outputs, "outputs")
    reveal = Reveal(reveal_error, reveal_tools)
    return await _ConversationEvents(store, name, outputs, reveal).open(last_event_id)


class _ConversationEvents(Events):
    def __init__(self, store: AsyncStore, name: str, outputs: bool, reveal: Reveal) -> None:
        super().__init__(store, name, reveal)
        self._outputs = outputs
        self._label = sha256(name.encode()).hexdigest()[:12]  # a name may not fit into a header
        self._position = 0
        self._held: dict[str, int] = {}  # by live stream, how many chunks the client has
        self._taken = deque[Any]()
        self._values: dict[str, Value | None] = {}

    def _cursor(self) -> str:
        live = "".join(f".{id}-{held}" for id, held in self._held.items())
        return f"{self._label}.{'end' if self.has_ended else self._position}{live}"

    async def _resume(self, cursor: str) -> None:
        match = _CURSOR.fullmatch(cursor)
        if match is None or match[1] != self._label:
            raise BadCursor
        self.has_ended = match[2] == "end"
        self._position = 0 if self.has_ended else int(match[2])
        self._held = {id: int(held) for id, held in re.findall(r"(\w+)-(\d+)", match[3])}

    async def _check(self) -> None:
        if self.has_ended:
            return
        if not await self._store.conversations.get(self._id):
            async for event in self._store.audit.replay(self._id):
                if event.conversation is None:  # all that an erased one has
                    raise NotFound
        for id, held in self._held.items():
            await self._check_stream(id, held)
        for id in await self._hidden(set(self._held)):
            del self._held[id]

    async def _hidden(self, ids: set[str]) -> set[str]:
        """Those that are not on the timeline. Live streams are near its end."""
        entries = newest_first(self._store, self._id, 100)
        while ids and (entry := await anext(entries, None)):
            ids.discard(entry.id)
        return ids

    async def _check_stream(self, id: str, held: int) -> None:
        """The client names it, so it must be one that the client may see."""
        try:
            stream = await self._store.streams.get(id)
        except NotFound:
            raise BadCursor from None
        if stream.conversation != self._id or held > stream.chunk_count:
            raise BadCursor

    async def _follow(self) -> AsyncIterator[bytes]:
        inbox: asyncio.Queue[Any] = asyncio.Queue(_AHEAD)
        reader = asyncio.create_task(self._read(inbox))
        try:
            while not isinstance(item := await self._next(inbox), Exception):
                yield await self._changed(item) if isinstance(item, Change) else self._chunk(*item)
        finally:
            reader.cancel()
        if not isinstance(item, Conflict):
            raise item
        yield self._end("restored")  # the log no longer holds what the client has

    async def _next(self, inbox: asyncio.Queue[Any]) -> Any:
        """Takes all that wait, so that their values are read together."""
        if not self._taken:
            self._taken.append(await inbox.get())
            self._taken.extend(inbox.get_nowait() for _ in range(inbox.qsize()))
            changes = [each for each in self._taken if isinstance(each, Change)]
            shown = [each for each in changes if self._reveal.shows(each) and not each.retracted]
            wanted = [each for each in shown if _is_sent(each, _TOGETHER_BYTES)]
            found = await self._store.conversations.fetch(self._id, wanted) if wanted else []
            self._values = {entry.id: entry.value for entry in found}
        return self._taken.popleft()

    async def _read(self, inbox: asyncio.Queue[Any]) -> None:
        """Puts the changes and the chunks in order: a stream's end comes after its last chunk."""
        live: dict[str, asyncio.Task[None]] = {}

        async def chunks(id: str, held: int) -> None:
            with suppress(StreamBroken, StreamExpired):  # its entry tells the client
                async for chunk in self._store.streams.follow(id, after=held - 1):
                    await inbox.put((id, chunk))

        try:
            async with asyncio.TaskGroup() as group:
                for id, held in self._held.copy().items():
                    live[id] = group.create_task(chunks(id, held))
                async for change in self._store.conversations.follow(
                    self._id, after=self._position
                ):
                    is_live = change.state == "streaming" and not change.retracted
                    if not is_live and (task := live.pop(change.id, None)):
                        task.cancel() if change.retracted else await asyncio.wait([task])
                    if self._outputs or change.kind != "output":
                        await inbox.put(change)
                        if is_live and change.id not in live:
                            live[change.id] = group.create_task(chunks(change.id, 0))
        except ExceptionGroup as errors:
            await inbox.put(errors.exceptions[0])

    def _chunk(self, stream: str, chunk: Chunk) -> bytes:
        self._held[stream] = chunk.seq + 1
        data = self._reveal.chunk(chunk.type, chunk.data)
        data = data if chunk.type == "text" else for_a_browser(data)
        return self._event("chunk", {"stream": stream, "type": chunk.type, "data": data})

    async def _changed(self, change: Change) -> bytes:
        # Only its id, since what is hidden may never have been for the client: a traceback is.
        data = {"id": change.id} if change.retracted else await self._describe(change)
        self._position = change.cursor
        if change.state == "streaming" and not change.retracted:
            self._held.setdefault(change.id, 0)
        else:
            self._held.pop(change.id, None)
        return self._event("retracted" if change.retracted else "entry", data)

    async def _describe(self, change: Change) -> dict[str, Any]:
        names = "id", "position", "kind", "role", "tool", "submission", "state", "expired"
        data = {name: getattr(change, name) for name in names}
        data |= {"at": change.at.isoformat(), "meta": for_a_browser(self._reveal.meta(change))}
        data |= {"notes": for_a_browser(change.notes), "redacted": change.redacted}
        data["error"] = self._reveal.error(change.record.error) if change.record else None
        data["value"] = await self._value(change) if self._reveal.shows(change) else None
        if isinstance(record := change.record, Submission):
            files = [{"id": r.id, "name": r.name, "size": r.size} for r in record.attachments]
            data |= {"attachments": files, "joined_to": record.joined_to}
            data |= describe_waits(record.waits)
        return data

    async def _value(self, change: Change) -> dict[str, Any] | None:
        """`content` is whole or null. A large tool output is left for the client to ask for."""
        record = change.record
        if not (ref := change.ref) or (isinstance(record, Stream) and is_blocked(record)):
            return None
        content = None if ref.truncated else ref.preview
        if _is_sent(change, _WHOLE_BYTES):
            with suppress(ValueExpired):
                value = self._values.pop(change.id, None) or await self._store.values.read(ref)
                content = value if isinstance(value, str) else json.dumps(value)
        about = {"id": ref.id, "kind": ref.kind, "media_type": ref.media_type, "size": ref.size}
        return about | {"content": content, "preview": ref.preview if content is None else None}


def _is_sent(change: Change, most: int) -> bool:
    """Whether its value is a sidecar that the client gets whole, and of at most this size."""
    ref = change.ref
    return bool(
        ref and ref.truncated and ref.kind != "bytes" and not change.tool and ref.size <= most
    )
