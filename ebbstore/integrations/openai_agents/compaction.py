"""The private hooks of the SDK's compaction. Without them it clears a history, and then adds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ebbstore import AsyncAttempt, AsyncStore, Conflict
from ebbstore.integrations.openai_agents import sdk
from ebbstore.integrations.openai_agents.edits import Edits
from ebbstore.integrations.openai_agents.history import ItemEntry
from ebbstore.integrations.session_items import Item, pack
from ebbstore.toolkit import Bridge


class Compactable(ABC):
    _store: AsyncStore
    _bridge: Bridge
    _attempt: AsyncAttempt | None
    _edits: Edits
    _read_ids: list[str] | None = None  # of the history that a compaction last read afresh

    @abstractmethod
    async def get_items(self, limit: int | None = None) -> list[Any]: ...

    @abstractmethod
    async def _last(self, limit: int | None) -> list[ItemEntry]: ...

    @abstractmethod
    async def _load(self, chosen: Sequence[ItemEntry]) -> list[Item]: ...

    @abstractmethod
    async def _start_again(self) -> None: ...

    @abstractmethod
    async def _is_in_a_turn(self) -> bool:
        """Has another's turn made edits that this session does not see yet?"""

    @abstractmethod
    def _transforms_items(self) -> bool:
        """Compaction must not pass by a subclass that changes what is stored."""

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Any], bool] | None = None
    ) -> object:
        if self._transforms_items():
            return None
        found = await self._last(limit + 1)
        window = found[-limit:]

        async def replace_suffix(start: int, output: list[Any]) -> bool:
            return await self._bridge.to_the_end(self._replace_suffix(window[start:], output))

        return sdk.snapshot(await self._load(window), len(found) <= limit, replace_suffix)

    async def _atomic_replace_items(self, items: list[Item]) -> bool:
        """False would have the SDK clear the history, so a replacement that gives way is True."""
        if self._transforms_items():
            return False
        await self._bridge.to_the_end(self._replace_all(items))
        return True

    async def _read_afresh(self, limit: int | None) -> tuple[list[Item], bool]:
        """For `_read_compaction_items`. Else the SDK expects what it added, and not a preview.

        It then no longer looks for other writers itself.
        """
        if limit is None:
            return await self.get_items(), False
        found = await self._last(limit)
        self._read_ids = [item.id for item in found]
        return await self._load(found), len(found) < limit

    async def _replace_all(self, new: list[Item]) -> None:
        await self._start_again()
        old = await self._last(None)
        if self._read_ids in (None, [item.id for item in old]) and not await self._is_in_a_turn():
            await self._replace(old, new, 0)

    async def _replace_suffix(self, old: Sequence[ItemEntry], new: list[Item]) -> bool:
        await self._start_again()
        now = await self._last(len(old) + 1)
        if not old or [item.id for item in now[-len(old) :]] != [item.id for item in old]:
            return False
        if await self._is_in_a_turn():
            return False
        # The key lets only one of several compactions have these items.
        key = f"compact:{old[-1].id}:{self._attempt and self._attempt.number}"
        try:
            await self._replace(old, new, now[0].position if len(now) > len(old) else 0, key)
        except Conflict:
            return False
        return True

    async def _replace(
        self, old: Sequence[ItemEntry], new: list[Item], after: int, key: str | None = None
    ) -> None:
        """`after` is the position of the last item that stays."""
        async with self._store.batch():
            await self._edits.close_notes(after)
            if old:
                await self._edits.remove(old, key)
            await self._edits.add([pack(item) for item in new])
