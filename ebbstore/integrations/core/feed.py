"""One answer's parts, across attempts and waits, live or long after. Each protocol encodes it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ebbstore import AsyncStore, Chunk, Ref, Stream, StreamBroken, StreamExpired, Wait
from ebbstore.toolkit.entries import no_sidecars
from ebbstore.toolkit.withheld import is_blocked

_CHUNKS_PER_YIELD = 64


@dataclass(frozen=True)
class Started:
    submission: str  # the host, for one that was joined
    attempt: int
    is_retry: bool  # what came before is void


@dataclass(frozen=True)
class Result:
    """A stream's message, in place of text chunks that have expired or never were."""

    ref: Ref
    earlier: Sequence[Stream]
    is_late: bool  # some of its chunks came before it
    has_parts: bool = False  # those that are typed came before it


@dataclass(frozen=True)
class Waiting:
    waits: Sequence[Wait]  # empty once the run goes on


@dataclass(frozen=True)
class Ended:
    state: str
    error: str | None


AnswerEvent: TypeAlias = Started | Chunk | Result | Waiting | Ended


@dataclass
class Follower:
    """Its fields say what the client holds after the last thing yielded. Set them to resume."""

    store: AsyncStore
    attempt: int = 0  # none yet, or a stream on its own
    part: int = 0  # which of the attempt's streams. Each wait may begin another
    held: int | Literal["result"] = 0  # a number counts that stream's chunks
    is_waiting: bool = False
    _finished: str | None = None

    async def stream(self, id: str) -> AsyncIterator[AnswerEvent]:
        if not is_blocked(await self.store.streams.get(id)):
            async for each in self._rest(id):
                yield each
        stream = await self.store.streams.get(id)
        yield Ended(stream.state, stream.error)

    async def submission(self, id: str) -> AsyncGenerator[AnswerEvent, None]:
        async for submission in self.store.submissions.follow(id):
            if submission.joined_to:
                async for each in self.submission(submission.joined_to):
                    yield each
                return
            if self.is_waiting and not submission.waits:
                self.is_waiting = False
                yield Waiting(())
            if submission.attempts > self.attempt:
                stale, self.attempt = self.attempt, submission.attempts
                self._finished, self.part, self.held = None, 0, 0
                yield Started(id, self.attempt, is_retry=bool(stale))
            # A stream ends no later than its attempt, so this cannot miss a change for long.
            if submission.stream_id and submission.stream_id != self._finished:
                async for each in self._answer(submission.stream_id, submission.error):
                    yield each
            if submission.waits:
                self.is_waiting = True
                yield Waiting(submission.waits)
            if submission.state.settled:
                yield Ended(submission.state, submission.error)

    async def streams(self, last: str | None) -> list[Stream]:
        """An answer's streams, in order."""
        streams = []
        while last:
            streams.append(await self.store.streams.get(last))
            last = streams[-1].follows
        return streams[::-1]

    async def _answer(self, last: str, error: str | None) -> AsyncIterator[AnswerEvent]:
        streams = await self.streams(last)
        for part in range(self.part, len(streams)):
            if part > self.part:
                self.part, self.held = part, 0
            elif streams[part].id == self._finished:
                continue  # its chunks may have expired during the wait
            if not (is_blocked(streams[part], error) or await self._is_retracted(streams[part])):
                async for each in self._rest(streams[part].id, streams[:part]):
                    yield each
            self._finished = streams[part].id

    async def _is_retracted(self, stream: Stream) -> bool:
        if stream.state == "streaming":
            return False
        fetch = self.store.conversations.fetch
        return (await fetch(stream.conversation, [stream.id], load=no_sidecars))[0].retracted

    async def _rest(self, id: str, earlier: Sequence[Stream] = ()) -> AsyncIterator[AnswerEvent]:
        """What the client lacks of a stream, to that stream's end."""
        if not isinstance(self.held, int):
            return
        has_text = self.held > 0
        try:
            with suppress(StreamBroken):  # the end or the retry tells the client
                async for chunk in self.store.streams.follow(id, after=self.held - 1):
                    self.held = held = chunk.seq + 1
                    has_text = has_text or chunk.type == "text"
                    yield chunk
                    if held % _CHUNKS_PER_YIELD == 0:
                        await asyncio.sleep(0)  # stored chunks and a quick client never suspend
            rest = [] if has_text else unsaid(await self.store.streams.get(id), [], earlier)
        except StreamExpired as expired:
            stream = expired.stream
            parts = (await self.store.streams.parts([id]))[0][1] if stream.parts else []
            rest = kept(stream, parts, earlier, self.held)
        for each in rest:
            self.held = each.seq + 1 if isinstance(each, Chunk) else "result"
            yield each


def kept(
    stream: Stream, parts: list[Chunk], earlier: Sequence[Stream], held: int = 0
) -> list[Chunk | Result]:
    """What a client that holds this many chunks lacks of a stream whose chunks have expired."""
    rest = [part for part in parts if part.seq >= held]
    is_cut = held > 0 and held - 1 not in [part.seq for part in parts]
    if not is_cut and any(part.type == "text" for part in parts):
        return [*rest]
    typed = [part for part in rest[is_cut:] if part.type != "text"]
    if stream.message and (stream.message.size or not parts):
        return [*typed, Result(stream.message, earlier, is_late=held > 0, has_parts=bool(parts))]
    return [*typed]


def unsaid(stream: Stream, chunks: list[Chunk], earlier: Sequence[Stream]) -> list[Chunk | Result]:
    """With no chunk of text, a message that was given to `complete` is all there is to show."""
    if stream.message and stream.message.size and not any(c.type == "text" for c in chunks):
        return [Result(stream.message, earlier, is_late=False, has_parts=bool(stream.parts))]
    return []
