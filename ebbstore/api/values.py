"""`store.values`"""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO

from ebbstore.api.bridge import (
    Blocking,
    Opening,
    Section,
    blocking,
    blocking_feed,
    drain,
    finish,
)
from ebbstore.application.reading.value_files import AsyncValueFile, Unreadable, ValueFeed
from ebbstore.application.runtime import Feed
from ebbstore.application.values import reading, search
from ebbstore.domain import checks
from ebbstore.domain.records import Match
from ebbstore.domain.refs import Ref, Value


class AsyncValues(Section):
    async def read(self, ref: Ref | str) -> Value:
        """The exact value of a ref, or of its id. Raises ValueExpired, ValueCorrupt or NotFound."""
        return await self._runtime.call(lambda: self._load(ref).value())

    async def lines(self, ref: Ref | str, start: int, count: int) -> list[str]:
        """Up to `count` lines from `start`, the first being 1. A long one is cut and marked.

        Lines end at LF or CRLF, which is left off. JSON is one line. The mark of a cut gives the
        offset from which to `open` and read on. Bytes that are not UTF-8 are shown as U+FFFD.
        """
        span = checks.count(start, "start", 1), checks.count(count, "count")
        return await self._runtime.call(lambda: search.lines(self._load(ref), *span))

    async def grep(self, ref: Ref | str, text: str, *, limit: int = 100) -> list[Match]:
        """The first `limit` occurrences of a literal text, several in one line too.

        Case counts, and matches do not overlap. An excerpt has up to 100 bytes of the line on each
        side. In JSON, the text is also found as a JSON string would escape it.
        """
        sought = search.sought(text), checks.count(limit, "limit")
        return await self._runtime.call(lambda: search.grep(self._load(ref), *sought))

    def grep_many(
        self, refs: Iterable[Ref | str], text: str, *, limit: int = 100
    ) -> Feed[list[Match] | Unreadable]:
        """For each in turn, what `grep` gives, or its NotFound, ValueExpired or ValueCorrupt."""
        sought = search.sought(text), checks.count(limit, "limit")
        return ValueFeed(self._runtime, refs, lambda owned: search.grep(owned, *sought))

    def open(self, ref: Ref | str) -> Opening[AsyncValueFile]:
        """The value's bytes as a seekable file, in constant memory."""
        return Opening(self._open(ref))

    def open_many(self, refs: Iterable[Ref | str]) -> Feed[AsyncValueFile | Unreadable]:
        """For each in turn, what `open` gives, or its error. Small values are read in pages."""
        return ValueFeed(self._runtime, refs, self._file)

    async def _open(self, ref: Ref | str) -> AsyncValueFile:
        return self._file(await self._runtime.call(partial(self._engine.values.resolve, ref)))

    def _load(self, ref: Ref | str) -> reading.Owned:
        return self._engine.values.resolve(ref, load=True)

    def _file(self, owned: reading.Owned) -> AsyncValueFile:
        return AsyncValueFile(self._runtime, io.BufferedReader(reading.ValueFile(owned)))


class Values(Blocking[AsyncValues]):
    read = blocking(AsyncValues.read)
    lines = blocking(AsyncValues.lines)
    grep = blocking(AsyncValues.grep)
    grep_many = blocking_feed(AsyncValues.grep_many)

    def open(self, ref: Ref | str) -> BinaryIO:
        """The value's bytes as a seekable file, in constant memory."""
        return finish(self._inner.open(ref)).file

    def open_many(self, refs: Iterable[Ref | str]) -> Iterator[BinaryIO | Unreadable]:
        """For each in turn, what `open` gives, or its error. Small values are read in pages."""
        opened = drain(self._inner.open_many(refs))
        return (each.file if isinstance(each, AsyncValueFile) else each for each in opened)
