"""Follows one answer across attempts and waits, and decides what a browser may see of it."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ebbstore import AsyncStore, Chunk, Entry, Meta, Ref, Stream, StreamBroken, StreamExpired, Wait
from ebbstore.integrations.withheld import is_blocked
from ebbstore.toolkit import check_flag

_CHUNKS_PER_YIELD = 64
_TOOL_ERROR = "The call did not succeed."


@dataclass(frozen=True)
class Reveal:
    """What the host lets a browser see: errors' texts, and tools' arguments and results.

    Every response passes its chunks and entries through this, whatever its protocol.
    """

    errors: bool
    tools: bool

    def __post_init__(self) -> None:
        check_flag(self.errors, "reveal_error")
        check_flag(self.tools, "reveal_tools")

    def error(self, text: str | None) -> str | None:
        """The error of a submission or a stream, if it may be sent."""
        return text if self.errors else None

    def chunk(self, type: str, data: object) -> object:
        """A chunk's data as it may be sent. A call and its result keep only names and state."""
        if self.tools or type not in ("tool_call", "tool_result"):
            return data
        given = data if isinstance(data, dict) else {}
        names = {key: given[key] for key in ("call_id", "tool") if isinstance(given.get(key), str)}
        if given.get("error"):
            return names | {"error": _TOOL_ERROR}
        return names | {key: None for key in ("arguments", "output") if key in given}

    def shows(self, entry: Entry) -> bool:
        """Whether an entry's value may be sent: only if it is known to be meant for the user."""
        if self.tools or entry.kind in ("submission", "stream"):
            return True
        # Frameworks keep calls in their messages. Those are JSON, but LangGraph's may be text.
        # An imported sub-agent's prompt and answer are a call's arguments and result.
        meta = entry.meta or {}
        if entry.kind != "message" or "langgraph" in meta or meta.get("sidechain"):
            return False
        if entry.role in ("user", "assistant"):
            return entry.ref is not None and entry.ref.kind != "json"
        return entry.role in ("approval_request", "approval")

    def meta(self, entry: Entry) -> Meta | None:
        """An entry's meta as it may be sent. Adapters keep parts of calls and results there."""
        if self.shows(entry):
            return entry.meta
        return {"is_error": True} if (entry.meta or {}).get("is_error") else None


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

    async def submission(self, id: str) -> AsyncIterator[AnswerEvent]:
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
            if not is_blocked(streams[part], error):
                async for each in self._rest(streams[part].id, streams[:part]):
                    yield each
            self._finished = streams[part].id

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
            if has_text:
                return
            message = given_message(await self.store.streams.get(id))
        except StreamExpired as expired:
            message = expired.stream.message
        if message:
            self.held = "result"
            yield Result(message, earlier, is_late=has_text)


def given_message(stream: Stream) -> Ref | None:
    """With no chunk of text, a message that was given to `complete` is all there is to show."""
    return stream.message if stream.message and stream.message.size else None


def for_a_browser(data: object) -> object:
    """JSON.parse refuses NaN and the infinities, so they become null."""
    return json.loads(json.dumps(data), parse_constant=lambda _: None)


def describe_waits(waits: Sequence[Wait]) -> dict[str, object]:
    each = [vars(wait) | {"until": wait.until and wait.until.isoformat()} for wait in waits]
    return {"waiting_for": waits[0].name if waits else None, "waits": each}
