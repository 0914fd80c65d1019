"""What a saver can tell about a run: where it began, and whether it is over."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import INTERRUPT, TASKS
from langgraph.constants import START

from ebbstore.integrations.core.journal import RunState

_REMEMBERED = 10_000  # nothing tells a saver that a run has ended
_THREADS = 256


@dataclass
class Run:
    control: object  # its RunControl, which its subgraphs share
    conversation: str  # that held its thread when it began
    state: RunState = RunState.UNFINISHED


@dataclass
class Past:
    """The ids of a thread's checkpoints. They alone outlive its erasure."""

    conversation: str
    stored: set[str] = field(default_factory=set)
    erased: set[str] = field(default_factory=set)
    may_be_running: bool = True  # false from an erasure until a run could have begun


class Runs:
    def __init__(self) -> None:
        self._runs = LRUCache[tuple[object, str], Run](_REMEMBERED)
        self._pasts = LRUCache[str, Past](_THREADS)
        self._mutex = threading.Lock()

    def begin(self, config: RunnableConfig, thread_id: str, conversation: str) -> None:
        if control := _control(config):
            with self._mutex:
                self._runs[control, thread_id] = Run(control, conversation)

    def get(self, config: RunnableConfig, thread_id: str) -> Run | None:
        """None for a call outside a run, such as `get_state` or `update_state`."""
        with self._mutex:
            return self._runs.get((_control(config), thread_id))

    def past(self, thread_id: str, conversation: str) -> Past:
        with self._mutex:
            past = self._pasts.setdefault(thread_id, Past(conversation))
            if past.conversation != conversation:
                gone = past.erased | past.stored
                past = Past(conversation, set(), gone, past.may_be_running and not past.stored)
                self._pasts[thread_id] = past
            return past


def state_at(values: Mapping[str, Any]) -> RunState:
    """By a checkpoint's channels, which say whether any node is still to run."""
    has_next = any(_triggers(channel, value) for channel, value in values.items())
    return RunState.UNFINISHED if has_next else RunState.OVER


def state_after(state: RunState, writes: Iterable[tuple[str, Any]]) -> RunState:
    """After one task's writes. A failure ends nothing, since its node can be run again."""
    return RunState.WAITING if INTERRUPT in dict(writes) else state


def _triggers(channel: str, value: Any) -> bool:
    if channel.startswith("join:"):  # such as join:a+b:c, which holds the nodes that have run
        seen = value[0] if isinstance(value, tuple | list) and value else value
        return isinstance(seen, set) and len("+".join(seen)) == len(channel.split(":")[1])
    return (
        channel == START or channel.startswith("branch:to:") or (channel == TASKS and bool(value))
    )


def _control(config: RunnableConfig) -> object:
    return getattr(config["configurable"].get("__pregel_runtime"), "control", None)
