"""Writing a stream."""

import asyncio
from functools import partial
from typing import Any, Self

from ebbstore.application.runtime import Runtime
from ebbstore.application.streams import keeping, lifecycle
from ebbstore.application.writing import drafts, entries
from ebbstore.application.writing.units import Unit
from ebbstore.domain import chunks, stream
from ebbstore.domain.errors import EbbstoreError
from ebbstore.domain.records import Stream, StreamState
from ebbstore.domain.refs import Meta, ValueInput
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.domain.submission import Fence
from ebbstore.domain.text import error_text
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.chunks.buffer import Flush, StreamBuffer
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.writer import Command


async def start(
    runtime: Runtime,
    conversation: str,
    meta: Meta | None,
    fence: Fence | None = None,
    follows: str | None = None,
) -> "AsyncStreamWriter":
    engine, header = runtime.engine, drafts.header(conversation, None, None, meta, fence)
    await runtime.open()
    new = stream.Stream.create(header, engine.now(), engine.retention, follows)
    draft = entries.Draft(new, (), fence)
    added = await runtime.write(
        Unit(runtime).adding(draft),
        lambda _: runtime.submit(partial(lifecycle.interrupt, id=header.id)),
        draft.needs,
    )
    return AsyncStreamWriter(runtime, added.origin)


class AsyncStreamWriter:
    """Leaving its block completes the stream, or fails it on an exception."""

    def __init__(self, runtime: Runtime, started: StreamStarted) -> None:
        self.id = started.originator_id
        self._runtime = runtime
        self._buffer = runtime.engine.buffer
        self._chunks = StreamBuffer(started)
        self._finished = False  # by this writer or its attempt, as opposed to fenced

    async def append(self, text: str) -> None:
        """Buffer a chunk. It is durable, and seen by readers, a few milliseconds later."""
        while not self._buffer.offer(self._chunks, text):
            await self._flush(None)

    async def emit(self, type: str, data: Any) -> None:
        """Buffer a chunk of JSON, such as a tool's start. It is no part of the message."""
        if type == chunks.TEXT:
            await self.append(data)
        else:
            await self._emit(type, data)

    async def _emit(self, type: str, data: Any, lasting: object = None) -> None:
        chunk = chunks.typed(type, data, self._runtime.engine.limits, lasting)
        while not self._buffer.offer(self._chunks, "", chunk):
            await self._flush(None)

    async def flush(self) -> None:
        """Return when every chunk appended so far is durable."""
        self._chunks.check()
        await self._flush(self._chunks)

    async def complete(self, message: ValueInput | None = None) -> Stream:
        """End the stream. Its durable result is `message`, or else the chunks joined."""
        return await self._end(message, None)

    async def fail(self, error: str | BaseException) -> Stream:
        """End the stream as failed. The text so far becomes its message."""
        return await self._end(None, error_text(error))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if not self._finished:
                await self._leave(error)
        except asyncio.CancelledError:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """Awaits nothing, because inside a cancel scope every await is cancelled again."""
        self._buffer.refuse(self._chunks, self._chunks.started.refusal(StreamState.INTERRUPTED))
        flush = self._buffer.take(self._chunks)
        self._runtime.submit(flush.write, partial(lifecycle.interrupt, id=self.id))

    async def _leave(self, error: BaseException | None) -> None:
        if error is None:
            try:
                await self.complete()
            except EbbstoreError as failure:
                # Nobody holds the writer after this, and followers should not wait an hour.
                await self._give_up(failure)
                raise
        else:
            await self._give_up(error)

    async def _give_up(self, error: BaseException) -> None:
        try:
            self._chunks.failure = None
            await self.fail(error)
        except EbbstoreError as secondary:
            logger.info("Stream %s could not be marked as failed. %s", self.id, secondary)

    async def _flush(self, only: StreamBuffer | None) -> None:
        flush = self._buffer.take(only)
        fenced = await self._runtime.write(flush.write, None, Needs(tails=flush.entries))
        self._buffer.settle(flush, fenced)
        if self._chunks in fenced:
            raise fenced[self._chunks]

    async def _end(self, message: object, error: str | None) -> Stream:
        self._chunks.check()
        async with Unit(self._runtime) as work:
            self._close(work, StreamState.COMPLETED if error is None else StreamState.FAILED)
            end, needs = await self._ending(work, message, error)
            ended = await self._runtime.write(end, None, needs)
        return ended.record()

    async def _follow_attempt(
        self, work: Unit, error: str | None, interrupt: bool
    ) -> tuple[Command[object], Needs]:
        """Prepare for the stream to end in the transaction in which its attempt does."""
        stream, is_finished = self._chunks, self._finished
        started = stream.started
        self._close(work, StreamState.INTERRUPTED, lost=True)
        flush, end, needs = self._buffer.take(stream), None, self._needs
        if not (is_finished or interrupt):
            end, needs = await self._ending(work, None, error, flush)
        ((seq, chunks),) = flush.runs.values()

        def follow(tx: Transaction) -> None:
            if end and segments.tail(tx, started).state == StreamState.STREAMING:
                end(tx)
            elif interrupt:
                flush.write(tx)
            elif error is None:
                lifecycle.require_stored(tx, started, seq + len(chunks))

        return follow, needs

    @property
    def _needs(self) -> Needs:
        return Needs(streams=[self.id], tails=[self._chunks.started.entry])

    async def _ending(
        self, work: Unit, given: object, error: str | None, flush: Flush | None = None
    ) -> tuple[Command[stream.Stream], Needs]:
        """One command that stores the last chunks and the message."""
        started, last = self._chunks.started, flush or self._buffer.take(self._chunks)
        (seq, buffered), head = last.runs[self._chunks], self._chunks.head
        pages: keeping.Pages = [head[:seq] + buffered].copy
        if len(head) < seq:
            pages = partial(keeping.stored, self._runtime.transactions, started, seq, buffered)
        message = None if given is None else await work.prepare(given)
        prepare = partial(keeping.prepare, work.staging, started, pages, message)
        kept = await work.stage(prepare, self._chunks.size if len(head) >= seq else None)
        await work.check_duplicates(kept)

        def end(tx: Transaction) -> stream.Stream:
            for refusal in last.write(tx).values():
                raise refusal
            tx.after.append(partial(self._buffer.settle, last, {}))
            return lifecycle.end(tx, started, kept, error)

        return end, self._needs._replace(values=[value for value in kept if value.blob])

    def _close(self, work: Unit, state: StreamState, lost: bool = False) -> None:
        """Refuse further chunks, unless the unit fails."""
        stream = self._chunks
        work.undo.append(partial(self._reopen, self._finished, stream.ended))
        self._finished = True
        self._buffer.refuse(stream, stream.started.refusal(state, lost))

    def _reopen(self, finished: bool, ended: EbbstoreError | None) -> None:
        self._finished, self._chunks.ended = finished, ended
