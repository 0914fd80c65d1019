"""Turns what happens to one answer into the UI chunks of one assistant message."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ebbstore import AsyncStore, Chunk, Entry, Ref, ValueExpired
from ebbstore.integrations.ai_sdk import turns
from ebbstore.integrations.ai_sdk.parts import UI, Parts
from ebbstore.integrations.core.feed import AnswerEvent, Ended, Result, Started, Waiting
from ebbstore.integrations.core.format2_parts import PartRebuilder
from ebbstore.integrations.core.reveal import Reveal, describe_waits
from ebbstore.toolkit.entries import value_of


class Interrupted(Exception):
    """The client holds text that is void, and the protocol cannot take text back."""


class Encoder:
    """The message's id is that of the submission that answers. `written` gives a turn's entries."""

    def __init__(
        self,
        store: AsyncStore,
        id: str,
        written: Callable[[str], Awaitable[Sequence[Entry]]],
        reveal: Reveal,
    ) -> None:
        self._store, self._id, self._written, self._reveal = store, id, written, reveal
        self._parts, self._rebuilder, self._has_started = Parts(), PartRebuilder(), False

    async def add(self, each: AnswerEvent) -> list[UI]:
        parts, chunks = self._parts, list[UI]()
        if isinstance(each, Started):
            if not parts.is_empty:
                raise Interrupted
            self._id, self._rebuilder = each.submission, PartRebuilder()
        if not self._has_started:  # only now, since a queued submission may yet join another
            self._has_started, about = True, {"state": "running", "waits": []}
            chunks.append({"type": "start", "messageId": self._id, "messageMetadata": about})
        match each:
            case Chunk():
                chunks += self._chunk(each.type, each.data)
            case Result():
                if each.is_late:
                    raise Interrupted
                chunks += await self._result(each)
            case Waiting():
                waits = describe_waits(each.waits)["waits"]
                chunks.append(_metadata("waiting" if waits else "running", waits))
            case Ended():
                if not parts.has_text:  # a handler need not stream
                    chunks += await self._replies()
                chunks += parts.end(each.state == "completed")
                chunks += [_metadata(each.state, []), self._last(each)]
        return chunks

    def stop_for(self, waiting: Waiting) -> list[UI]:
        """The last chunks of a response, if the run waits for an approval from the page."""
        if not (asked := self._parts.ask(wait.name for wait in waiting.waits)):
            return []
        return [*self._parts.close(), *asked, {"type": "finish", "finishReason": "tool-calls"}]

    def _chunk(self, type: str, data: object) -> list[UI]:
        return self._parts.add(type, self._reveal.chunk(type, data))

    async def _result(self, result: Result) -> list[UI]:
        entries = await self._written(self._id)
        value = await self._value(result.ref, entries)
        if result.has_parts or not isinstance(value, str):
            return self._parts.whole(result.ref, value)
        rebuilt = self._rebuilder.stream(len(result.earlier), value, entries)
        return [chunk for each in rebuilt for chunk in self._chunk(*each)]

    async def _replies(self) -> list[UI]:
        chunks = []
        shown = filter(self._reveal.shows, await self._written(self._id))
        for entry in filter(turns.is_reply, shown):
            assert entry.ref
            text = await self._value(entry.ref, [entry])
            chunks += self._parts.close() + self._parts.whole(entry.ref, text)
        return chunks

    async def _value(self, ref: Ref, entries: Sequence[Entry]) -> Any:
        try:
            return await value_of(self._store, ref, entries)
        except ValueExpired:
            return f"{ref.preview}… [The rest has expired.]"

    def _last(self, ended: Ended) -> UI:
        if ended.state == "completed":
            return {"type": "finish", "finishReason": "stop"}
        if ended.state == "aborted":
            return {"type": "abort"}
        return error(self._reveal.error(ended.error) or "The answer failed.")


def error(text: str) -> UI:
    return {"type": "error", "errorText": text}


def _metadata(state: str, waits: object) -> UI:
    return {"type": "message-metadata", "messageMetadata": {"state": state, "waits": waits}}
