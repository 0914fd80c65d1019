"""LangGraph's saver interface, in both call styles."""

import builtins
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from ebbstore import AsyncStore, Erased, InvalidInput, Store
from ebbstore.integrations.core.journal import Journals
from ebbstore.integrations.langgraph.pending_writes import PendingWrites
from ebbstore.integrations.langgraph.runs import Runs
from ebbstore.integrations.langgraph.thread import SavedCheckpoint, Thread, config_of
from ebbstore.integrations.langgraph.unpacking import Unpacker
from ebbstore.toolkit import Bridge, check_count, check_thread_id, wrong_type

Found = tuple[str, str, str]  # a checkpoint's id, namespace and thread

_LARGEST_PAGE = 256

logger = logging.getLogger("ebbstore")


class EbbSaver(BaseCheckpointSaver[Any]):
    """A thread is a conversation. Its tool results are outputs, and so expire if large.

    `keep` replaces Retention.outputs.

    An AsyncStore refuses a blocking call that is made on an event loop. With any `serde` but the
    default, contents go through it too, and the timeline is not readable. The first use of a thread
    reads its timeline, and `list(None)` reads every thread. Each checkpoint, and each task's
    writes, is one synced commit. Several processes may write one thread.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        *,
        keep: timedelta | None = None,
        serde: SerializerProtocol | None = None,
    ) -> None:
        super().__init__(serde=serde)
        self.bridge = Bridge(store, allow_blocking=True)
        self._runs, self._pending = Runs(), PendingWrites()
        self._threads = Journals(Thread, self.bridge, keep, runs=self._runs)

    def get_next_version(self, current: int | str | None, channel: None) -> int | str:
        """A thread that was copied from one of LangGraph's own savers has text for versions."""
        if isinstance(current, str):
            return f"{int(current.partition('.')[0]) + 1:032}"
        return (current or 0) + 1

    async def _conversation(self, thread_id: str) -> str:
        """The conversation that holds the thread now."""
        return await self.bridge.store.conversations.of_thread(_id(thread_id))

    async def _get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        async def load(thread: Thread) -> CheckpointTuple | None:
            if not _ns(config):  # each run begins with this call
                self._runs.begin(config, thread.id, thread.name)
                thread.begin(self._runs.get(config, thread.id))
            saved = thread.find(_ns(config), get_checkpoint_id(config))
            return await thread.tuple_of(self._unpacker(thread, config), saved) if saved else None

        return await self._threads.use(_thread(config), load)

    def _unpacker(self, thread: Thread, config: RunnableConfig) -> Unpacker:
        return Unpacker(thread, self.serde, thread.is_used_by(self._runs.get(config, thread.id)))

    async def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        is_stored = False

        async def put(thread: Thread) -> None:
            nonlocal is_stored
            if not is_stored:
                parents = (metadata.get("parents") or {}).values()
                run = self._runs.get(config, id)
                thread.refuse_late(run, checkpoint["id"], parent, *parents)
                await thread.put(self.serde, run, ns, parent, checkpoint, metadata)
                is_stored = True
            await self._pending.save(place, thread)

        id, ns, parent = _thread(config), _ns(config), get_checkpoint_id(config)
        metadata, place = get_checkpoint_metadata(config, metadata), (id, ns, checkpoint["id"])
        try:
            await self._threads.use(id, put, read="if new")
        except BaseException:
            self._pending.drop(place)
            raise
        return config_of(config["configurable"]["thread_id"], ns, checkpoint["id"])

    async def _put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        async def save(thread: Thread) -> None:
            thread.refuse_late(run, None, id)
            await thread.put_writes(self.serde, run, ns, id, writes, task_id, task_path)

        async def put(thread: Thread) -> None:
            if run is None or thread.has(ns, id):
                await save(thread)
            else:
                thread.refuse_late(run, None, id)
                self._pending.hold((thread.id, ns, id), save)

        ns, id = _ns(config), str(config["configurable"]["checkpoint_id"])
        run = self._runs.get(config, _thread(config))
        await self._threads.use(_thread(config), put, read="if new")
        if place := self._pending.excess():
            try:
                await self._threads.use(place[0], partial(self._pending.save, place))
            except Erased:
                self._pending.drop(place)
            except Exception:  # it is another run's, whose own `put` will meet it again
                logger.exception("The writes of thread %r cannot be saved", place[0])

    async def _delta_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        async def load(thread: Thread) -> Mapping[str, DeltaChannelHistory]:
            saved = thread.find(_ns(config), get_checkpoint_id(config))
            unpacker = self._unpacker(thread, config)
            return {name: await thread.history(unpacker, saved, name) for name in channels}

        return await self._threads.use(_thread(config), load)

    async def _delete_thread(self, thread_id: str) -> None:
        """Erase the thread's conversation. Raises Pinned under a legal hold."""
        await self._threads.use(_id(thread_id), Thread.erase)

    async def _copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Fork the conversation. Raises Conflict if the target exists."""
        source = await self._conversation(source_thread_id)
        if (found := await self.bridge.store.conversations.get(source)) and found.entries:
            await self._threads.use(_id(target_thread_id), lambda new: new.fork_from(source))

    async def _prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """`keep_latest` retracts the older checkpoints, and `delete` erases the threads."""

        async def keep_latest(thread: Thread) -> None:
            latest = {
                saved.ns: saved for saved in sorted(thread.shown(), key=lambda saved: saved.id)
            }
            await thread.remove(self.serde, lambda saved: saved is not latest[saved.ns])

        if strategy not in ("keep_latest", "delete"):
            raise InvalidInput(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}.")
        for id in [_id(id) for id in _several(thread_ids, "thread_ids")]:
            await self._threads.use(id, Thread.erase if strategy == "delete" else keep_latest)

    async def _delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Retract the runs' checkpoints. It reads every thread to find them."""

        def is_of_runs(saved: SavedCheckpoint) -> bool:
            return saved.record["run"] in runs

        if runs := {str(id) for id in _several(run_ids, "run_ids")}:
            async for id, _, _ in self._threads.last_records():
                await self._threads.use(id, lambda thread: thread.remove(self.serde, is_of_runs))

    async def _matching(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> builtins.list[Found]:
        most = None if limit is None else check_count(limit, "limit")
        wanted = config["configurable"] if config else {}
        only, below = wanted.get("checkpoint_id"), get_checkpoint_id(before) if before else None

        async def search(thread: Thread) -> builtins.list[Found]:
            found: builtins.list[Found] = []
            checkpoints, unpacker = (
                thread.shown(wanted.get("checkpoint_ns")),
                Unpacker(thread, self.serde),
            )
            for saved in sorted(checkpoints, key=lambda saved: saved.id, reverse=True):
                if (
                    len(found) == most
                    or (only and saved.id != only)
                    or (below and saved.id >= below)
                ):
                    continue
                metadata = await unpacker.unpack(saved.record["metadata"]) if filter else {}
                if all(metadata.get(name) == value for name, value in (filter or {}).items()):
                    found.append((saved.id, saved.ns, thread.id))
            return found

        if config:
            ids = [_thread(config)]
        else:
            ids = [id async for id, _, _ in self._threads.last_records()]
        found = [each for id in ids for each in await self._threads.use(id, search)]
        return sorted(found, reverse=True)[:most]

    async def _load(self, thread_id: str, found: Sequence[Found]) -> builtins.list[CheckpointTuple]:
        async def load(thread: Thread) -> builtins.list[CheckpointTuple]:
            checkpoints = [thread.find(ns, id) for id, ns, _ in found]
            return [
                await thread.tuple_of(Unpacker(thread, self.serde), saved)
                for saved in checkpoints
                if saved
            ]

        return await self._threads.use(thread_id, load)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        search = partial(self._matching, config, filter, before, limit)
        for page in _pages(self.bridge.run_blocking(search)):
            yield from self.bridge.run_blocking(partial(self._load, *page))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        search = partial(self._matching, config, filter, before, limit)
        for page in _pages(await self.bridge.run(search)):
            for each in await self.bridge.run(partial(self._load, *page)):
                yield each

    conversation, aconversation = Bridge.methods(_conversation)
    get_tuple, aget_tuple = Bridge.methods(_get_tuple)
    put, aput = Bridge.methods(_put)
    put_writes, aput_writes = Bridge.methods(_put_writes)
    get_delta_channel_history, aget_delta_channel_history = Bridge.methods(_delta_history)
    delete_thread, adelete_thread = Bridge.methods(_delete_thread)
    copy_thread, acopy_thread = Bridge.methods(_copy_thread)
    prune, aprune = Bridge.methods(_prune)
    delete_for_runs, adelete_for_runs = Bridge.methods(_delete_for_runs)


def _pages(found: list[Found]) -> Iterator[tuple[str, list[Found]]]:
    """Each of one thread. They start small, since a caller may want only the first checkpoint."""
    size = 4
    for thread_id, group in groupby(found, key=itemgetter(2)):
        while page := list(islice(group, size)):
            yield thread_id, page
            size = min(4 * size, _LARGEST_PAGE)


def _id(thread_id: object) -> str:
    """As in LangGraph's own savers, a number or a UUID stands for its text."""
    return check_thread_id(None if thread_id is None else str(thread_id), "thread_id")


def _thread(config: RunnableConfig) -> str:
    return _id(config.get("configurable", {}).get("thread_id"))


def _ns(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns") or "")


def _several(ids: Sequence[str], what: str) -> Sequence[str]:
    if isinstance(ids, str | bytes):  # or each of its letters would be an id
        raise wrong_type(what, "a list", ids)
    return ids
