"""Which of its thread's conversations each run began in."""

import threading
from collections import OrderedDict

from langchain_core.runnables import RunnableConfig

_REMEMBERED = 10_000  # nothing tells a saver that a run has ended


class Runs:
    """A run is known by its RunControl, which its subgraphs share."""

    def __init__(self) -> None:
        self._conversations = OrderedDict[tuple[object, str], str]()
        self._mutex = threading.Lock()

    def begin(self, config: RunnableConfig, thread_id: str, conversation: str) -> None:
        if control := _control(config):
            with self._mutex:
                self._conversations.pop((control, thread_id), None)
                self._conversations[control, thread_id] = conversation
                if len(self._conversations) > _REMEMBERED:
                    self._conversations.popitem(last=False)

    def began_in(self, config: RunnableConfig, thread_id: str) -> str | None:
        with self._mutex:
            return self._conversations.get((_control(config), thread_id))


def _control(config: RunnableConfig) -> object:
    return getattr(config["configurable"].get("__pregel_runtime"), "control", None)
