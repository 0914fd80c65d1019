"""`store.batch()`: a unit of work that commits at the end of its block."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from ebbstore.api.bridge import finish
from ebbstore.api.runtime import Runtime
from ebbstore.api.units import Unit
from ebbstore.domain.errors import Conflict
from ebbstore.domain.event import EntryAggregate
from ebbstore.infrastructure import entries, shed
from ebbstore.infrastructure.entries import Draft
from ebbstore.infrastructure.lookahead import NOTHING, Needs
from ebbstore.infrastructure.staging import Staging
from ebbstore.infrastructure.transaction import Transaction, writable
from ebbstore.infrastructure.writer import Command


class Batch(Unit):
    """Holds no lock until its end. A nested block that fails drops only its own writes."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._marks: list[int] = []

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        if not self._marks:
            self._commands: list[Command[object]] = []
            self._drafts: list[Draft] = []
            self._keyed: dict[tuple[str, str], EntryAggregate[Any]] = {}
            self._staging, self.undo = Staging(self._runtime.engine, batched=True), []
            self._owner = self._runtime.caller()
            self._runtime.batches[self._owner] = self
        self._marks.append(len(self.undo))
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        mark = self._marks.pop()
        if kind:
            self._roll_back(mark)
        if self._marks:
            return
        del self._runtime.batches[self._owner]
        try:
            await self._commit()
        except BaseException:
            self._roll_back(0)
            raise
        finally:
            await super().__aexit__(None)

    async def add(self, draft: Draft) -> EntryAggregate[Any]:
        event = draft.event
        added: EntryAggregate[Any] = event.mutate(None)
        stored = None
        if event.key is not None:
            key = (event.conversation, event.key)
            if first := self._keyed.get(key):
                entries.require_same(first.origin, event)
                return first
            # The record is returned now, so it must already be the first under its key.
            stored = await self._runtime.read(
                lambda sql: entries.first_under_key(sql, writable(sql, event.conversation), event)
            )
            added = self._keyed[key] = stored or added
            self.undo.append(partial(self._keyed.__delitem__, key))
        if not stored:
            await self.check_twins(draft.values)
        await self.run(partial(self._add, draft=draft, promised=added.id))
        self._drafts.append(draft)
        self.undo.append(self._drafts.pop)
        return added

    async def run(self, command: Command[object], needs: Needs = NOTHING) -> None:
        # The undo comes first, so that Ctrl-C cannot leave a command without one.
        self.undo.append(partial(self._commands.__delitem__, slice(len(self._commands), None)))
        self._commands.append(command)

    @property
    def depth(self) -> int:
        return len(self._marks)

    def unwind(self, depth: int, caller: object, *_: object) -> None:
        """Drop the blocks past this depth, which Ctrl-C kept from being left."""
        if self.depth > depth:
            self._roll_back(self._marks[depth])
            del self._marks[depth:]
        if not self._marks and self._runtime.batches.get(caller) is self:
            del self._runtime.batches[caller]

    def _add(self, tx: Transaction, draft: Draft, promised: str) -> None:
        if entries.add(tx, self._runtime.engine, draft).id != promised:
            raise Conflict(
                f"Another writer used the key {draft.event.key!r} during this batch, which wrote "
                "nothing. Run it again."
            )

    async def _commit(self) -> None:
        # Copied, because a cancelled caller rolls back while the writer may still be at work.
        commands, engine = self._commands.copy(), self._runtime.engine
        if commands and self.staging.packing:
            await self._runtime.call(self.staging.finish, self.staging.cancel)
        if commands:
            await self._runtime.write(lambda tx: [command(tx) for command in commands])
        if engine.bucket:
            leaving = [value for draft in self._drafts for value in draft.for_bucket()]
            await self._runtime.call(partial(shed.upload_values, engine, leaving))


class _Exit:
    """Gives each `with` statement an __exit__ of its own, which lives as long as it runs."""

    def __get__(self, block: "BlockingBatch | None", _: type) -> Callable[..., None]:
        if block is None:
            return BlockingBatch.leave
        leave = partial(block.leave)
        block.statement = block.statement or weakref.ref(leave)
        return leave


class BlockingBatch:
    """Ctrl-C can skip a block's __exit__. A batch left open would swallow all later writes."""

    __exit__ = _Exit()

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._guard: object = None
        self.statement: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        self._depth, self._caller = self._batch.depth, self._batch._runtime.caller()
        if leave := self.statement and self.statement():
            self._guard = weakref.ref(leave, partial(self._batch.unwind, self._depth, self._caller))
        del leave  # a traceback would keep it alive
        finish(self._batch.__aenter__())
        return self

    def leave(self, kind: type[BaseException] | None, *_: object) -> None:
        self._batch.unwind(self._depth + 1, self._caller)
        finish(self._batch.__aexit__(kind))
        self._guard = self.statement = None
