"""A run's writes that reach the saver before their checkpoint does.

By default LangGraph saves from background threads, so a step's messages can overtake those of the
step before. Nothing can read a write until its checkpoint is stored. So it waits in memory for
that, and the timeline has the messages in the order of the steps.
"""

import threading
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from ebbstore import Stale
from ebbstore.integrations.langgraph.thread import Thread

Save: TypeAlias = Callable[[Thread], Awaitable[None]]
Place: TypeAlias = tuple[str, str, str]  # thread, namespace and checkpoint

_HELD = 1024  # checkpoints. Those of a run that has failed never come


class PendingWrites:
    def __init__(self) -> None:
        self._held: dict[Place, list[Save]] = {}
        self._mutex = threading.Lock()

    def hold(self, place: Place, save: Save) -> None:
        with self._mutex:
            self._held.setdefault(place, []).append(save)

    def excess(self) -> Place | None:
        """If too many wait, the first in line. It goes to the back, in case it cannot be saved."""
        with self._mutex:
            if len(self._held) <= _HELD:
                return None
            place = next(iter(self._held))
            self._held[place] = self._held.pop(place)
            return place

    async def save(self, place: Place, thread: Thread) -> None:
        """Call it in the thread's turn. Those that fail stay, for the next call.

        One task's failure must not lose the work that the others have finished.
        """
        saves, errors = self._held.get(place, []), []
        for save in list(saves):
            try:
                await save(thread)
            except Stale:
                raise
            except Exception as error:
                errors.append(error)
            else:
                saves.remove(save)
        if errors:
            raise errors[0]
        self.drop(place)

    def drop(self, place: Place) -> None:
        with self._mutex:
            self._held.pop(place, None)
