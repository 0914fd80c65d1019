"""A unit of work: one call's write, or all the writes of a batch."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ebbstore.api.runtime import Runtime
from ebbstore.domain.errors import EbbstoreError
from ebbstore.domain.event import EntryAdded, EntryAggregate
from ebbstore.domain.refs import Attachment
from ebbstore.infrastructure import entries, shed, twins
from ebbstore.infrastructure.blobs import Prepared
from ebbstore.infrastructure.entries import Draft
from ebbstore.infrastructure.lookahead import NOTHING, Needs
from ebbstore.infrastructure.staging import Staging, is_quick
from ebbstore.infrastructure.writer import Command

if TYPE_CHECKING:
    from ebbstore.api.batch import Batch

logger = logging.getLogger("ebbstore")


def open_batch(runtime: Runtime) -> "Batch | None":
    return runtime.batches.get(runtime.caller()) if runtime.batches else None


def unit(runtime: Runtime) -> "Unit":
    """The caller's open batch, or else a unit that writes at once."""
    return open_batch(runtime) or Unit(runtime)


class Unit:
    def __init__(self, runtime: Runtime) -> None:
        runtime.engine.require_writable()
        self._staging: Staging | None = None
        self.undo: list[Callable[[], object]] = []  # run if the unit does not commit
        self._runtime = runtime

    @property
    def staging(self) -> Staging:
        self._staging = self._staging or Staging(self._runtime.engine)
        return self._staging

    async def __aenter__(self) -> Self:
        if not self._runtime.engine.opened:
            await self._runtime.open()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._roll_back(0)
        if (staging := self._staging) and (staging.busy.locked() or staging.staged):
            await self._discard()

    async def prepare(self, value: object, room: int | None = None) -> Prepared:
        if is_quick(value):
            return self.staging.add(value, room)
        upload = hasattr(value.data if isinstance(value, Attachment) else value, "read")
        return await self.off_loop(partial(self.staging.add, value, room), upload)

    async def off_loop(self, prepare: Callable[[], Prepared], upload: bool = False) -> Prepared:
        def work() -> Prepared:
            with self.staging.busy:
                return prepare()

        self.staging.resume()
        return await self._runtime.call(work, self.staging.cancel, upload=upload)

    async def add(self, draft: Draft) -> EntryAggregate[Any]:
        runtime, engine = self._runtime, self._runtime.engine
        needs = Needs(draft.event.conversation, draft.fence.entry if draft.fence else None)
        await self.check_twins(draft.values, draft.event)
        added = await runtime.write(lambda tx: entries.add(tx, engine, draft), None, needs)
        if engine.bucket and draft.for_bucket():
            return await runtime.call(partial(shed.finish, engine, draft, added))
        return added

    async def run(self, command: Command[object], needs: Needs = NOTHING) -> None:
        await self._runtime.write(command, None, needs)

    async def check_twins(
        self, values: Sequence[Prepared], event: EntryAdded | None = None
    ) -> None:
        engine = self._runtime.engine
        if engine.bucket and any(value.blob for value in values):
            await self._runtime.call(partial(twins.check, engine, values, event))

    def _roll_back(self, mark: int) -> None:
        while len(self.undo) > mark:
            self.undo.pop()()

    async def _discard(self) -> None:
        try:
            await self._runtime.call(self.staging.discard, stop=lambda: None)
        except EbbstoreError as error:
            # The caller needs the write's own outcome. The tick takes these parts in an hour.
            logger.warning("Staged parts were not removed. %s", error)
