"""A thread's checkpoints and pending writes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME

from ebbstore import Erased, Meta
from ebbstore.integrations.core.journal import MarkedEntry, RunState
from ebbstore.integrations.langgraph.packing import Contents, Packed, Packer
from ebbstore.integrations.langgraph.runs import Past, Run, Runs, state_after, state_at
from ebbstore.integrations.langgraph.unpacking import Unpacker


class Write(NamedTuple):
    task_path: str
    task_id: str
    idx: int
    channel: str
    value: Packed


@dataclass
class SavedCheckpoint:
    """A checkpoint, and the writes that follow it. They may arrive before it does."""

    ns: str
    id: str
    record: Meta = field(default_factory=dict)
    writes: dict[tuple[str, int], Write] = field(default_factory=dict)
    entries: list[str] = field(default_factory=list)
    ids: list[tuple[int, str]] = field(default_factory=list)  # that its entries gave to messages
    shown: bool = False  # a pruned one stays, hidden, while a DeltaChannel needs it

    def ordered_writes(self) -> list[Write]:
        return sorted(self.writes.values(), key=lambda write: writes_sort_key(*write[:3]))


def config_of(thread_id: object, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id}}


class Thread(Contents):
    MARK, ROLE = "langgraph", "checkpoint"

    runs: Runs

    @property
    def past(self) -> Past:
        return self.runs.past(self.id, self.name)

    def reset(self) -> None:
        super().reset()
        self._checkpoints = defaultdict[str, dict[str, SavedCheckpoint]](dict)
        self._head = ""  # the id of the outermost graph's latest checkpoint
        self._user: tuple[object, str] = None, ""  # the last run's control, and the head it found

    def begin(self, run: Run | None) -> None:
        """A run may read its first checkpoint, and then another before it writes."""
        self.past.may_be_running = True
        if run and self._user != (run.control, self._head):
            self._user = run.control, self._head
            self.begin_lending()

    def is_used_by(self, run: Run | None) -> bool:
        """Whether this is the run that began last, of which it is known what it has read."""
        return run is not None and run.control is self._user[0]

    def add_record(self, item: MarkedEntry, record: Meta) -> None:
        self.ids.update(record.get("ids", ()))
        self.last_message = max(self.last_message, record.get("last", 0))
        for ns, id in record.get("hide", ()):
            if id in self._checkpoints[ns]:
                self._checkpoints[ns][id].shown = False
        if "id" not in record:
            return
        ns, id = record["ns"], record["id"]
        saved = self._checkpoints[ns].setdefault(id, SavedCheckpoint(ns, id))
        saved.entries.append(item.id)
        saved.ids += record["ids"]
        if "writes" in record:
            for idx, channel, value in record["writes"]:
                task = record["task"]
                saved.writes[task, idx] = Write(record["path"], task, idx, channel, value)
        else:
            saved.record, saved.shown = record, True
            self._head = self._head if ns else max(self._head, id)
            (past := self.past).stored.add(id)
            past.erased.discard(id)  # it was copied back

    def shown(self, ns: str | None = None) -> list[SavedCheckpoint]:
        spaces = self._checkpoints.values() if ns is None else [self._checkpoints.get(ns, {})]
        return [saved for checkpoints in spaces for saved in checkpoints.values() if saved.shown]

    def id_of_copy(self, source: str) -> str | None:
        """The id of the message that repeats a submission. In a fork, the two ids differ."""
        copies = (each.meta or {} for each in self.entries if each.repeats == source)
        return next((self.ids.get(meta[self.MARK].get("message")) for meta in copies), None)

    def has(self, ns: str, id: str) -> bool:
        """Whether this checkpoint is stored, shown or not."""
        saved = self._checkpoints.get(ns, {}).get(id)
        return bool(saved and saved.record)

    def find(self, ns: str, id: str | None) -> SavedCheckpoint | None:
        """With no id, the latest."""
        if not id:
            return max(self.shown(ns), key=lambda saved: saved.id, default=None)
        saved = self._checkpoints.get(ns, {}).get(id)
        return saved if saved and saved.shown else None

    async def tuple_of(self, unpacker: Unpacker, saved: SavedCheckpoint) -> CheckpointTuple:
        unpack, record = unpacker.unpack, saved.record
        checkpoint = await unpack(record["checkpoint"])
        checkpoint["channel_values"] = {k: await unpack(v) for k, v in record["values"].items()}
        return CheckpointTuple(
            config_of(self.id, saved.ns, saved.id),
            checkpoint,
            await unpack(record["metadata"]),
            config_of(self.id, saved.ns, record["parent"]) if record["parent"] else None,
            [(w.task_id, w.channel, await unpack(w.value)) for w in saved.ordered_writes()],
        )

    async def put(
        self,
        serde: SerializerProtocol,
        run: Run | None,
        ns: str,
        parent: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
    ) -> None:
        self.past.may_be_running = True
        packer, run_id = await self._packer(serde, run, ns, parent), metadata.get("run_id")
        channels = checkpoint["channel_values"].copy()
        values = {name: packer.pack(value) for name, value in channels.items()}
        record = {
            "ns": ns,
            "id": checkpoint["id"],
            "parent": parent,
            "run": None if run_id is None else str(run_id),
            "deltas": list(metadata.get("counters_since_delta_snapshot") or ()),
            "checkpoint": packer.pack({**checkpoint, "channel_values": {}}),
            "metadata": packer.pack(metadata),
            "values": values,
        }
        if ns:
            state = _in_subgraph(run)
        else:
            state = state_at(channels) if checkpoint["id"] >= self._head else None
        await packer.commit(record, state)
        if run and not ns:
            run.state = RunState.UNFINISHED  # it has gone on, whatever its last step wrote

    async def put_writes(
        self,
        serde: SerializerProtocol,
        run: Run | None,
        ns: str,
        id: str,
        writes: Sequence[tuple[str, Any]],
        task: str,
        path: str,
    ) -> None:
        packer, saved = await self._packer(serde, run, ns, id), self._checkpoints[ns].get(id)
        new = []
        for position, (channel, value) in enumerate(writes):
            idx = WRITES_IDX_MAP.get(channel, position)
            if idx < 0 or not saved or (task, idx) not in saved.writes:
                new.append([idx, channel, packer.pack(value)])
        if not new:
            return
        state = _in_subgraph(run) if ns else None
        if not ns and id == self._head:  # the writes of earlier steps may come late
            state = state_after(run.state if run else RunState.UNFINISHED, writes)
            if run:
                run.state = state
            if state is RunState.UNFINISHED and not (run and path):
                state = None  # no node wrote it, so the graph may have ended long ago
        await packer.commit({"ns": ns, "id": id, "task": task, "path": path, "writes": new}, state)

    def refuse_late(self, run: Run | None, id: str | None, *builds_on: str | None) -> None:
        """A run that outlives its thread would write all of its messages to the next one.

        Not every writer knows the conversation that it began in: `update_state` does not.
        """
        older = {each for each in builds_on if each}
        has_no_run = older and not self.past.may_be_running and not self.shown()
        if (run and run.conversation != self.name) or has_no_run or older & self.past.erased:
            self.past.erased.update([id] if id else [])
            raise Erased(f"Thread {self.id!r} was deleted while this run was using it.")

    async def _packer(
        self, serde: SerializerProtocol, run: Run | None, ns: str, id: str | None
    ) -> Packer:
        # If the thread left the cache in mid-run, a read shows again what is stored already.
        # Writes may come late, and then the latest checkpoint has their messages.
        if self.messages and not self.known:
            for saved in filter(None, (self.find(ns, id), self.find("", None))):
                await self.tuple_of(Unpacker(self, serde), saved)
        return Packer(self, serde, self.is_used_by(run))

    async def resumes(self, serde: SerializerProtocol) -> dict[str, int]:
        """By id, how many values each open interrupt's node has had. Its interrupts share an id."""
        unpack, counts = Unpacker(self, serde).unpack, dict[str, int]()
        for saved in filter(None, [self.find(ns, None) for ns in self._checkpoints]):
            writes = saved.writes.values() if saved.id >= self._head else ()
            given = {w.task_id: len(await unpack(w.value)) for w in writes if w.channel == RESUME}
            for write in [each for each in writes if each.channel == INTERRUPT]:
                for each in await unpack(write.value):
                    counts[each.id] = max(counts.get(each.id, 0), given.get(write.task_id, 0))
        return counts

    def _lineage(self, saved: SavedCheckpoint, channel: str) -> Iterator[SavedCheckpoint]:
        """The ancestors, nearest first, up to and with one that has the channel's value."""
        checkpoints = self._checkpoints[saved.ns]
        for _ in range(len(checkpoints)):
            parent = checkpoints.get(saved.record["parent"])
            if not (parent and parent.record):
                return
            yield (saved := parent)
            if channel in saved.record["values"]:
                return

    async def history(
        self, unpacker: Unpacker, saved: SavedCheckpoint | None, channel: str
    ) -> DeltaChannelHistory:
        unpack = unpacker.unpack
        line = list(self._lineage(saved, channel))[::-1] if saved else []
        writes = [w for each in line for w in each.ordered_writes() if w.channel == channel]
        await unpacker.read_ahead([write.value for write in writes])
        history = DeltaChannelHistory(
            writes=[(write.task_id, channel, await unpack(write.value)) for write in writes]
        )
        if line and channel in line[0].record["values"]:
            history["seed"] = await unpack(line[0].record["values"][channel])
        return history

    async def remove(
        self, serde: SerializerProtocol, unwanted: Callable[[SavedCheckpoint], bool]
    ) -> None:
        """Retract checkpoints, but only hide those that a remaining DeltaChannel is built from."""
        if not (removed := {(saved.ns, saved.id) for saved in self.shown() if unwanted(saved)}):
            return
        checkpoints = [
            saved for each in self._checkpoints.values() for saved in each.values() if saved.record
        ]
        kept = [
            saved for saved in checkpoints if saved.shown and (saved.ns, saved.id) not in removed
        ]
        needed = {(saved.ns, saved.id) for saved in kept}
        for channel in {channel for saved in checkpoints for channel in saved.record["deltas"]}:
            walked = set()
            for saved in kept:
                if channel not in saved.record["values"]:
                    for ancestor in self._lineage(saved, channel):
                        if (ancestor.ns, ancestor.id) in walked:
                            break
                        walked.add((ancestor.ns, ancestor.id))
            needed |= walked
        gone = [saved for saved in checkpoints if (saved.ns, saved.id) not in needed]
        record = {
            "hide": sorted(removed & needed),
            "ids": [pair for saved in gone for pair in saved.ids],
        }
        state = await self._state_with(serde, kept) if ("", self._head) in removed else None
        await self.commit([], record, [id for saved in gone for id in saved.entries], state)

    async def _state_with(
        self, serde: SerializerProtocol, checkpoints: list[SavedCheckpoint]
    ) -> RunState:
        """Where the thread stands once only these are left."""
        if not (
            head := max([s for s in checkpoints if not s.ns], key=lambda s: s.id, default=None)
        ):
            return RunState.OVER
        found = await self.tuple_of(Unpacker(self, serde), head)
        writes = [(channel, value) for _, channel, value in found.pending_writes or ()]
        state = state_at(found.checkpoint["channel_values"])
        return state if state is RunState.OVER else state_after(state, writes)


def _in_subgraph(run: Run | None) -> RunState | None:
    """A subgraph's end or failure is not its parent's, so its records only show work under way."""
    return run.state if run else None
