"""The chunks that writers have appended and that are not yet durable."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ebbstore.domain import checks
from ebbstore.domain.errors import EbbstoreError, StorageError, StoreClosed
from ebbstore.domain.policies import Limits
from ebbstore.domain.records import StreamState
from ebbstore.domain.stream_events import StreamStarted
from ebbstore.domain.text import to_bytes
from ebbstore.infrastructure.chunks import segments
from ebbstore.infrastructure.database.interface import Write
from ebbstore.infrastructure.threads.loop import Loop

CAPACITY = 4 * 2**20
_CHUNK_OVERHEAD = 48  # so that empty chunks fill the buffer too
_SHORT = 32 * 1024
_LINGER = 0.004
_RETRY = 0.5


class StreamBuffer:
    """One stream's share of the buffer."""

    __slots__ = ("chunks", "durable", "ended", "failure", "head", "room", "seq", "size", "started")

    def __init__(self, started: StreamStarted) -> None:
        self.started = started
        self.chunks: list[bytes] = []
        self.seq = 0  # of chunks[0]
        self.head: list[bytes] = []  # a short one's durable chunks, so that its end reads none
        self.durable = 0  # chunks; less than `seq` once some were refused
        self.size = 0
        self.room = 0  # bytes that are sure to be within the limits
        self.ended: EbbstoreError | None = None  # why no write can succeed again
        self.failure: BaseException | None = None  # a background write's, not yet reported

    def check(self) -> None:
        if self.ended:
            raise type(self.ended)(*self.ended.args)
        failure, self.failure = self.failure, None
        if failure:
            raise failure


Fenced = dict[StreamBuffer, EbbstoreError]


class Flush(NamedTuple):
    """A copy of what was buffered. Flushes may overlap, as each writes only what is not stored."""

    runs: dict[StreamBuffer, tuple[int, list[bytes]]]

    @property
    def entries(self) -> tuple[int, ...]:
        return tuple([stream.started.entry for stream in self.runs])

    def write(self, tx: Write) -> Fenced:
        """Returns the buffers that were fenced."""
        fenced: Fenced = {}
        for stream, (seq, chunks) in self.runs.items():
            if chunks and stream.durable >= seq + len(chunks):
                continue  # another flush came first
            try:
                tail = segments.tail(tx, started := stream.started)
                if tail.state != StreamState.STREAMING:
                    raise started.refusal(tail.state)
                if tail.stored < seq:
                    raise segments.missing(started, tail.stored)
                if new := chunks[tail.stored - seq :]:
                    segments.append(tx, started, new)
            except StorageError:
                raise
            except EbbstoreError as error:  # which must not stop the other streams
                fenced[stream] = error
        return fenced


class Buffer:
    def __init__(
        self,
        write: Callable[[Flush], Fenced],
        limits: Limits,
        require_open: Callable[[], None],
    ) -> None:
        self._require_open = require_open
        self._write = write
        self._limits = limits
        self._mutex = threading.Lock()
        self._dirty: set[StreamBuffer] = set()
        self._used = 0
        self._loop = Loop("flusher", self._step, lambda error: _RETRY)  # `_flush` tells the writers
        self._closed = False

    def offer(self, stream: StreamBuffer, text: str, typed: bytes = b"") -> bool:
        """False if the buffer is full: flush it, and offer the text or the typed chunk again."""
        limits = self._limits
        if not isinstance(text, str):
            raise checks.wrong_type("A chunk", "a str", text)
        if len(text) > stream.room:  # before it is encoded, which would copy it
            limits.check_chunk(len(text), 0)
        chunk = typed or to_bytes(text)
        size = len(chunk)
        self._require_open()
        with self._mutex:
            if stream.ended or stream.failure:
                stream.check()
            if self._closed:
                raise StoreClosed("The store is closed, and the stream takes no more chunks.")
            if size > stream.room:
                stream.room = limits.check_chunk(size, stream.size)
            if self._used >= CAPACITY:
                return False
            if not stream.chunks:
                self._mark_dirty(stream)
            stream.chunks.append(chunk)
            stream.size += size
            stream.room -= size
            self._used += size + _CHUNK_OVERHEAD
        return True

    def _mark_dirty(self, stream: StreamBuffer) -> None:
        self._dirty.add(stream)  # first, or the flusher could wake, find nothing and sleep on
        if len(self._dirty) == 1 or not self._loop.thread:
            self._loop.wake()

    def refuse(self, stream: StreamBuffer, refusal: EbbstoreError) -> None:
        with self._mutex:
            stream.ended = refusal

    def take(self, only: StreamBuffer | None = None) -> Flush:
        with self._mutex:
            streams = [only] if only else self._dirty
            return Flush({stream: (stream.seq, stream.chunks.copy()) for stream in streams})

    def settle(self, flush: Flush, fenced: Fenced) -> None:
        """Drop what a flush has made durable, or was refused for good."""
        with self._mutex:
            for stream, (seq, chunks) in flush.runs.items():
                done = max(0, seq + len(chunks) - stream.seq)
                if stream in fenced:
                    stream.ended, done = stream.ended or fenced[stream], len(stream.chunks)
                elif chunks:
                    stream.durable = max(stream.durable, seq + len(chunks))
                gone = stream.chunks[:done]
                del stream.chunks[:done]
                is_short = stream.size + _CHUNK_OVERHEAD * stream.seq <= _SHORT
                stream.head = stream.head + gone if is_short else []
                stream.seq += len(gone)
                self._used -= sum(map(len, gone)) + _CHUNK_OVERHEAD * len(gone)
                if not stream.chunks:
                    self._dirty.discard(stream)

    def close(self) -> None:
        with self._mutex:
            self._closed = True
        self._loop.close()
        self._flush()

    def _flush(self) -> None:
        flush = self.take()
        if not flush.runs:
            return
        try:
            self.settle(flush, self._write(flush))
        except BaseException as error:
            # The chunks stay buffered, so the stream has no gap if the disk recovers.
            for stream in flush.runs:
                stream.failure = error
            raise

    def _step(self) -> float | None:
        if self._closed or not self._dirty:
            return None
        time.sleep(_LINGER)
        self._flush()
        return 0
