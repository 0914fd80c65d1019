"""`store.batch()`: a unit of work that commits at the end of its block."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from functools import partial
from typing import Self

from ebbstore.application.runtime import Runtime
from ebbstore.application.writing.entries import Draft
from ebbstore.application.writing.key_lookups import KeyLookups
from ebbstore.application.writing.units import Unit
from ebbstore.domain.entry import AnyEntry
from ebbstore.domain.errors import Conflict, InvalidInput
from ebbstore.infrastructure.commit.needs import NOTHING, Needs, together
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.writer import Command
from ebbstore.infrastructure.threads.signal import Signal, finish

_ROLLED_BACK = (
    "The batch that this write or its task began in was rolled back, and the write with it."
)

entered: ContextVar[tuple["Block", ...]] = ContextVar("ebbstore batches", default=())
"""The batch blocks, of any store, that the caller is in or was started in. Outermost first."""


def blocks(runtime: Runtime) -> list["Block"]:
    """Those of this store that the caller's writes belong to."""
    return [block for block in entered.get() if block.runtime is runtime and block.binds()]


def open_batch(runtime: Runtime) -> "Batch | None":
    return next((block.batch for block in blocks(runtime) if block.is_open), None)


def require_no_batch(runtime: Runtime, what: str) -> None:
    if any(block.failed for block in blocks(runtime)):
        raise Conflict(_ROLLED_BACK)
    if open_batch(runtime):
        raise InvalidInput(f"{what} cannot be part of a batch. Call it outside the block.")


def leave_batches() -> None:
    """From here on, this task or thread writes by itself, wherever it was started."""
    entered.set(())


def unit(runtime: Runtime) -> AbstractAsyncContextManager[Unit, None]:
    """One call's write: a part of the caller's open batch, or else a unit that writes at once."""
    around = blocks(runtime)
    return around[-1].write() if around else Unit(runtime)


class Batch:
    """The context manager. Each time it is entered, it opens a block."""

    def __init__(self, runtime: Runtime) -> None:
        runtime.transactions.require_writable()
        self.runtime = runtime
        self._blocks: list[Block] = []

    async def __aenter__(self) -> Self:
        self._blocks.append(await Block(self).__aenter__())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        caller = self.runtime.caller()
        block = ([block for block in self._blocks if block.owner == caller] or self._blocks)[-1]
        self._blocks.remove(block)
        await block.__aexit__(kind)


class _Deferred(Unit):
    """Writes that are held for a later commit."""

    _room = -1  # a batch's staging is shared, and may have to write

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.commands: list[Command[object]] = []
        self.needs: list[Needs] = []
        self.drafts: list[Draft] = []
        self.owner = runtime.caller()
        self.done = Signal()

    def take(self, other: "_Deferred") -> None:
        # The undo comes first, so that Ctrl-C cannot leave a command without one.
        self.undo += other.undo
        self.commands += other.commands
        self.needs += other.needs
        self.drafts += other.drafts
        other.undo = []


class Block(_Deferred):
    """Holds no lock until its end. Then a nested block becomes one write of the block around it."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.runtime)
        self.batch, self.runtime = batch, batch.runtime
        self.is_open, self.failed, self._was_left = True, False, False
        self.keyed: dict[tuple[str, str], list[AnyEntry]] = {}
        self.lookups = KeyLookups()
        self._staging = self.runtime.engine.staging(batched=True)
        self.around: list[Block] = []
        self._writing: set[_Write] = set()
        self.mutex = threading.Lock()

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        if outer := await _innermost(self.runtime, blocks(self.runtime)):
            self.around = [*outer.around, outer]
            self.keyed, self.lookups, self.mutex = outer.keyed, outer.lookups, outer.mutex
        entered.set((*_binding(), self))
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind:
                self.fail()
            else:
                await self._end()
        except BaseException:
            self.fail()
            raise
        finally:
            self.commands, self.needs, self.drafts = [], [], []  # a task may keep the block
            self._was_left = True
            self.done.fire()
            entered.set(_binding(without=self))
            await super().__aexit__(None)

    def binds(self) -> bool:
        """Whether the caller is still a part of it. The tasks of a failed one always are."""
        if not self.done.fired:
            return True
        return self.failed and self._was_left and self.owner != self.runtime.caller()

    def write(self) -> "_Joining":
        return _Joining(self.runtime, [*self.around, self])

    def fail(self, *_: object) -> None:
        if not self.done.fired:
            with self.mutex:
                self.is_open, self.failed = False, True
            self._roll_back()
            self.done.fire()

    def begin(self, write: "_Write") -> bool:
        with self.mutex:
            if self.is_open:
                self._writing.add(write)
            return self.is_open

    def end(self, write: "_Write", keep: bool) -> None:
        with self.mutex:
            if keep and not self.failed:
                self.take(write)
            self._writing.discard(write)
        if keep and self.failed:
            raise Conflict(_ROLLED_BACK)

    async def _end(self) -> None:
        with self.mutex:
            self.is_open, writing = False, list(self._writing)
        for write in writing:
            if write.owner != self.owner:  # its own can only have been left behind by Ctrl-C
                await self.runtime.wait(write.done.copy())
        async with _Joining(self.runtime, self.around) as into:
            if not isinstance(into, _Write):
                return await self._commit()
            if not self.staging.is_empty:
                await self.off_loop(partial(into.staging.absorb, self.staging))
            return into.take(self)

    async def _commit(self) -> None:
        runtime, engine, commands = self.runtime, self.runtime.engine, self.commands
        if commands and not self.staging.is_empty:
            await runtime.call_writing(self.staging.finish)
        if commands:
            await runtime.write(partial(_run_all, commands), None, together(self.needs))
        if engine.uploads:
            values = [value for draft in self.drafts for value in draft.values]
            await runtime.call_writing(partial(engine.uploads.upload_new, values))


def _run_all(commands: list[Command[object]], tx: Transaction) -> None:
    for command in commands:
        command(tx)


def _binding(without: Block | None = None) -> tuple[Block, ...]:
    return tuple([block for block in entered.get() if block is not without and block.binds()])


async def _innermost(runtime: Runtime, around: Sequence[Block]) -> Block | None:
    """The innermost open block. It waits for one that is ending, to keep writes in order."""
    for block in reversed(around):
        if not (block.is_open or block.done.fired):
            await runtime.wait(block.done.copy())
        if any(each.failed for each in around):
            raise Conflict(_ROLLED_BACK)
        if block.is_open:
            return block
    return None


class _Joining:
    """Gives a write in the innermost block that is still open, or else a unit of its own."""

    def __init__(self, runtime: Runtime, around: Sequence[Block]) -> None:
        self._runtime = runtime
        self._around = around

    async def __aenter__(self) -> Unit:
        while block := await _innermost(self._runtime, self._around):
            write = _Write(block)
            if block.begin(write):
                self._unit: Unit = write
                return write
        self._unit = await Unit(self._runtime).__aenter__()
        return self._unit

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._unit.__aexit__(kind)


class _Write(_Deferred):
    """One call in a block. The block gets all of it when it returns, or nothing."""

    def __init__(self, block: Block) -> None:
        super().__init__(block.runtime)
        self._block, self._staging = block, block.staging

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._block.end(self, keep=not kind)
        finally:
            self._roll_back()  # of what the block did not take
            self.done.fire()

    async def add(self, draft: Draft) -> AnyEntry:
        event, stored = draft.entry.origin, None
        added = draft.entry
        if event.key is not None:
            # The record is returned now, so it must already be the first under its key.
            claims = self._block.keyed.setdefault((event.conversation, event.key), [])
            lookups = self._block.lookups
            if not (claims or lookups.is_unused(event.conversation, event.key)):
                stored = await self._runtime.read(partial(lookups.repeated, draft=draft))
            added = self._claim(claims, stored or added)
            added.require_repeat(draft.entry)
            # A repeat can write the first one's record, in case a nested block drops that write.
            draft = draft._replace(entry=added)
        await self.bind_for_bucket(draft, check=not stored)
        await self.run(partial(self._add, draft=draft, promised=added.id), draft.needs)
        self.drafts.append(draft)
        return added

    async def run(self, command: Command[object], needs: Needs = NOTHING) -> None:
        self.commands.append(command)
        self.needs.append(needs)

    def _claim(self, claims: list[AnyEntry], record: AnyEntry) -> AnyEntry:
        """A key's record is listed once for each write that was given it, so each can let go."""
        with self._block.mutex:
            claims.append(claims[0] if claims else record)
            self.undo.append(claims.pop)
            return claims[0]

    def _add(self, tx: Transaction, draft: Draft, promised: str) -> None:
        if self.adding(draft)(tx).id != promised:
            raise Conflict(
                f"Another writer used the key {draft.entry.origin.key!r} during this batch, "
                "which wrote nothing. Run it again."
            )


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
        self._blocks: list[Block] = []
        self._guard: object = None
        self.statement: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        self._blocks.append(block := Block(self._batch))
        if leave := self.statement and self.statement():
            self._guard = weakref.ref(leave, block.fail)
        del leave  # a traceback would keep it alive
        finish(block.__aenter__())
        return self

    def leave(self, kind: type[BaseException] | None, *_: object) -> None:
        block = self._blocks.pop()
        for inner in blocks(block.runtime):
            if block in inner.around and inner.owner == block.owner:
                inner.fail()  # Ctrl-C kept it from being left
        finish(block.__aexit__(kind))
        self._guard = self.statement = None
