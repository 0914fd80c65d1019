"""A unit of work: one call's write, or all the writes of a batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar, cast

from ebbstore.application.runtime import Runtime
from ebbstore.application.values.staging import Staging, inline, small_size
from ebbstore.application.writing import entries
from ebbstore.application.writing.entries import Draft
from ebbstore.domain.entry import AnyEntry
from ebbstore.domain.errors import EbbstoreError
from ebbstore.domain.records import SubmissionState
from ebbstore.domain.refs import PART_BYTES, is_file, least_size
from ebbstore.domain.submission import Submission
from ebbstore.domain.text import CONTAINERS
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.infrastructure.commit.needs import NOTHING, Needs
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.writer import Command
from ebbstore.infrastructure.threads.signal import Signal

T = TypeVar("T")


class Unit:
    _room = 32 * 1024  # bytes that it may still stage in its caller's thread

    def __init__(self, runtime: Runtime) -> None:
        runtime.transactions.require_writable()
        self._staging: Staging | None = None
        self.undo: list[Callable[[], object]] = []  # run if the unit does not commit
        self._runtime, self.engine = runtime, runtime.engine

    @property
    def staging(self) -> Staging:
        self._staging = self._staging or self._runtime.engine.staging()
        return self._staging

    async def __aenter__(self) -> Self:
        if not self._runtime.engine.opened:
            await self._runtime.open()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._roll_back()
        if self._staging and self._staging.close():
            await self._discard()

    async def prepare(self, value: object, used: int | None = None) -> Prepared:
        if prepared := inline(value, self.engine.limits.room(used)[0]):
            return prepared
        size = small_size(value, self._room)
        is_upload = size is None and (is_file(value) or least_size(value) > PART_BYTES)
        return await self.stage(partial(self.staging.add, value, used), size, is_upload)

    async def prepare_all(self, values: Sequence[object]) -> list[Prepared]:
        """With at most one thread hop."""
        found = [inline(value, self.engine.limits.value) for value in values]
        if not (rest := [value for value, each in zip(values, found, strict=True) if not each]):
            return cast(list[Prepared], found)
        size, add = small_size(rest, self._room), self.staging.add
        if size is not None and not all(isinstance(v, (str, *CONTAINERS)) for v in rest):
            size = None
        is_upload = size is None and any(is_file(v) or least_size(v) > PART_BYTES for v in rest)
        staged = await self.stage(lambda stop: [add(v, None, stop) for v in rest], size, is_upload)
        return [each or staged.pop(0) for each in found]

    async def stage(
        self, prepare: Callable[[Signal], T], size: int | None, upload: bool = False
    ) -> T:
        """Work on a few KiB in memory costs less than the hop to a thread would."""
        if size is None or size > self._room:
            return await self.off_loop(prepare, upload)
        self._room -= size
        return prepare(Signal())

    async def off_loop(self, prepare: Callable[[Signal], T], upload: bool = False) -> T:
        """`prepare` gets a signal that fires if the caller is cancelled."""
        stop = Signal()
        return await self._runtime.call_writing(partial(prepare, stop), stop.fire, upload=upload)

    async def add(self, draft: Draft) -> AnyEntry:
        runtime, engine = self._runtime, self._runtime.engine
        if engine.uploads and any(value.blob for value in draft.values):
            # A repeat stores nothing, so it need not wait for the bucket.
            key, repeated = draft.entry.origin.key, partial(entries.repeated, draft=draft)
            repeat = None if key is None else await runtime.read(repeated)
            await self.bind_for_bucket(draft, check=not repeat)
        added = await runtime.write(self.adding(draft), None, draft.needs)
        is_unready = isinstance(added, Submission) and added.state is SubmissionState.UNREADY
        if await self.upload(draft.values) and is_unready:
            with suppress(EbbstoreError):
                added = await runtime.read(lambda sql: Repository(sql).at(added.origin.entry))
        return added

    async def upload(self, values: Sequence[Prepared]) -> bool:
        """Send those that have been committed to the bucket. False if there are none for it."""
        uploads = self._runtime.engine.uploads
        if not (uploads and any(value.spool for value in values)):
            return False
        await self._runtime.call_writing(partial(uploads.upload_new, values))
        return True

    def adding(self, draft: Draft) -> Command[AnyEntry]:
        """The command that adds it, under this store's limits and retention."""
        if keep_idle := self.engine.retention.conversations:
            draft = draft._replace(keep_idle=keep_idle)
        return partial(draft.write, limits=self.engine.limits)

    async def run(self, command: Command[object], needs: Needs = NOTHING) -> None:
        await self._runtime.write(command, None, needs)

    async def bind_for_bucket(self, draft: Draft, *, check: bool) -> None:
        if self._runtime.engine.uploads:
            draft.spool()
        if check:
            await self.check_duplicates(draft.values)

    async def check_duplicates(self, values: Sequence[Prepared]) -> None:
        uploads = self._runtime.engine.uploads
        if uploads and any(value.blob for value in values):
            await self._runtime.call_writing(partial(uploads.check_duplicates, values))

    def _roll_back(self) -> None:
        while self.undo:
            self.undo.pop()()

    async def _discard(self) -> None:
        try:
            await self._runtime.call_writing(self.staging.discard, stop=lambda: None)
        except EbbstoreError as error:
            # The caller needs the write's own outcome. The tick takes these parts in an hour.
            logger.warning("Staged parts were not removed. %s", error)
