"""One answer as events: a stream's chunks, or those of a submission's streams."""

import asyncio
import base64
import codecs
import json
import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence

from ebbstore import AsyncStore, Chunk, Ref, Stream, StreamState, ValueExpired
from ebbstore.integrations.core.event_streams import EventStream, in_both_styles
from ebbstore.integrations.core.feed import AnswerEvent, Ended, Follower, Result, Started, Waiting
from ebbstore.integrations.core.reveal import Reveal, describe_waits, for_a_browser
from ebbstore.web.events import BadCursor, Events

_READ_BYTES = 2**18 // 3 * 3  # base64 pads any other size
_CURSOR = re.compile(
    r"(\w+)\.([0-9]{1,18})(?:-([0-9]{1,18}))?\.([0-9]{1,18}|result|end)(\.waiting)?"
)


@in_both_styles
async def stream_events(
    store: AsyncStore,
    id: str,
    *,
    last_event_id: str | None = None,
    reveal_error: bool = False,
    reveal_tools: bool = False,
) -> EventStream:
    """The stream's chunks, from the client's `last_event_id` to the stream's end.

    An error's text is sent only with `reveal_error`, and tools' arguments and results only with
    `reveal_tools`, since they may hold anything.
    """
    return await _StreamEvents(store, id, Reveal(reveal_error, reveal_tools)).open(last_event_id)


@in_both_styles
async def submission_events(
    store: AsyncStore,
    id: str,
    *,
    last_event_id: str | None = None,
    reveal_error: bool = False,
    reveal_tools: bool = False,
) -> EventStream:
    """The chunks of each attempt in turn, from the client's `last_event_id` until it settles.

    An error's text is sent only with `reveal_error`, and tools' arguments and results only with
    `reveal_tools`, since they may hold anything.
    """
    return await _SubmissionEvents(store, id, Reveal(reveal_error, reveal_tools)).open(
        last_event_id
    )


class _Events(Events):
    def __init__(self, store: AsyncStore, id: str, reveal: Reveal) -> None:
        super().__init__(store, id, reveal)
        self._at = Follower(store)

    @abstractmethod
    def _answer_events(self) -> AsyncIterator[AnswerEvent]: ...

    async def _resume(self, cursor: str) -> None:
        match = _CURSOR.fullmatch(cursor)
        if match is None or match[1] != self._id:
            await self._check()  # an unknown id is a 404, whatever comes with it
            raise BadCursor
        self._at.attempt, self._at.part, held = int(match[2]), int(match[3] or 0), match[4]
        self._at.is_waiting = bool(match[5])
        self._at.held, self.has_ended = int(held) if held.isdigit() else "result", held == "end"

    async def _follow(self) -> AsyncIterator[bytes]:
        async for each in self._answer_events():
            match each:
                case Chunk(type="text"):
                    yield self._event("chunk", each.data)
                case Chunk():  # its type is data, so that it can never name an event
                    data = for_a_browser(self._reveal.chunk(each.type, each.data))
                    yield self._event("typed", {"type": each.type, "data": data})
                case Result():
                    yield await self._result(each.ref, each.earlier)
                case Started(is_retry=True):
                    yield self._event("reset", {"attempt": each.attempt})
                case Waiting() if each.waits:
                    yield self._event("waiting", describe_waits(each.waits))
                case Waiting():
                    yield self._event("resumed", {})
                case Ended():
                    yield self._end(each.state, each.error)

    async def _result(self, ref: Ref, earlier: Sequence[Stream]) -> bytes:
        """It replaces all of the client's text, so it starts with that from before the waits."""
        texts = [s.message for s in earlier if s.message and s.message.kind == ref.kind == "text"]
        try:
            pieces = [piece for each in (*texts, ref) async for piece in self._content(each)]
        except ValueExpired:
            pieces = None
        about = {"kind": ref.kind, "media_type": ref.media_type}
        if pieces is None:
            return self._event("result", about | {"content": None, "preview": ref.preview})
        empty = self._event("result", about | {"content": "", "preview": None})
        head, _, tail = empty.rpartition(b'""')
        # Sent whole, or a ping could land inside it.
        return await asyncio.to_thread(b"".join, [head, b'"', *pieces, b'"', tail])

    async def _content(self, ref: Ref) -> AsyncIterator[bytes]:
        """The inside of a JSON string, in pieces that are too small to stall the loop."""
        # JSON goes as its text, since JSON.parse refuses NaN and rounds large integers.
        decode = codecs.getincrementaldecoder("utf-8")("surrogatepass").decode
        async with self._store.values.open(ref) as file:
            while data := await file.read(_READ_BYTES):
                if ref.kind == "bytes":
                    yield base64.b64encode(data)
                else:
                    yield json.dumps(decode(data))[1:-1].encode()

    def _cursor(self) -> str:
        part, waiting = f"-{self._at.part}" * bool(self._at.part), ".waiting" * self._at.is_waiting
        held = "end" if self.has_ended else self._at.held
        return f"{self._id}.{self._at.attempt}{part}.{held}{waiting}"

    def _check_stream(self, stream: Stream) -> None:
        if isinstance(self._at.held, int):
            ahead = self._at.held > stream.chunk_count
        else:
            ahead = stream.state is StreamState.STREAMING
        if ahead:
            raise BadCursor


class _StreamEvents(_Events):
    async def _check(self) -> None:
        self._check_stream(await self._store.streams.get(self._id))
        if self._at.attempt or self._at.part or self._at.is_waiting:
            raise BadCursor

    def _answer_events(self) -> AsyncIterator[AnswerEvent]:
        return self._at.stream(self._id)


class _SubmissionEvents(_Events):
    async def _check(self) -> None:
        submission = await self._store.submissions.get(self._id)
        if submission.joined_to:
            submission = await self._store.submissions.get(submission.joined_to)
        if self.has_ended:
            ahead = not submission.state.settled
        elif self._at.held:
            ahead = not 0 < self._at.attempt <= submission.attempts
        else:
            # A claim that is cancelled is uncounted again, perhaps after a client heard of it.
            ahead = self._at.attempt > submission.attempts + 1
        if ahead:
            raise BadCursor
        if self._at.attempt >= submission.attempts:
            streams = await self._at.streams(submission.stream_id)
            if self._at.part >= max(len(streams), 1):
                raise BadCursor
            if streams and self._at.attempt == submission.attempts:
                self._check_stream(streams[self._at.part])

    def _answer_events(self) -> AsyncIterator[AnswerEvent]:
        return self._at.submission(self._id)
