"""The private hooks of the SDK's compaction. Without them it clears a history, and then adds."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ebbstore import Entry
from ebbstore.integrations.core.session_items import Item, pack
from ebbstore.integrations.openai_agents import sdk
from ebbstore.integrations.openai_agents.edits import Edit
from ebbstore.integrations.openai_agents.items import Items

T = TypeVar("T")


class Compactable(ABC):
    _read_ids: list[str] | None = None  # of the history that a compaction last read afresh

    @abstractmethod
    async def get_items(self, limit: int | None = None) -> list[Any]: ...

    @abstractmethod
    async def _reading(self, work: Callable[[Items], Awaitable[T]]) -> T: ...

    @abstractmethod
    async def _editing(self, work: Callable[[Items], Awaitable[T]]) -> T:
        """First undoes what earlier attempts did. A cancellation takes effect only afterwards."""

    @abstractmethod
    def _edit(self, items: Items) -> Edit: ...

    @abstractmethod
    async def _last(self, items: Items, limit: int | None) -> list[Entry]: ...

    @abstractmethod
    async def _load(self, items: Items, chosen: Sequence[Entry]) -> list[Item]: ...

    @abstractmethod
    async def _is_in_a_turn(self, items: Items) -> bool:
        """Has another's turn made edits that this session does not see yet?"""

    @abstractmethod
    def _transforms_items(self) -> bool:
        """Compaction must not pass by a subclass that changes what is stored."""

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Any], bool] | None = None
    ) -> object:
        async def snapshot(items: Items) -> object:
            found = await self._last(items, limit + 1)
            window = found[-limit:]

            async def replace_suffix(start: int, new: list[Any]) -> bool:
                return await self._editing(lambda it: self._replace_suffix(it, window[start:], new))

            return sdk.snapshot(
                await self._load(items, window), len(found) <= limit, replace_suffix
            )

        return None if self._transforms_items() else await self._reading(snapshot)

    async def _atomic_replace_items(self, new: list[Item]) -> bool:
        """False would have the SDK clear the history, so a replacement that gives way is True."""

        async def replace_all(items: Items) -> None:
            old = await self._last(items, None)
            is_as_read = self._read_ids in (None, [each.id for each in old])
            if is_as_read and not await self._is_in_a_turn(items):
                await self._replace(items, old, new, 0)

        if not self._transforms_items():
            await self._editing(replace_all)
        return not self._transforms_items()

    async def _read_afresh(self, limit: int | None) -> tuple[list[Item], bool]:
        """For `_read_compaction_items`. Else the SDK expects what it added, and not a preview.

        It then no longer looks for other writers itself.
        """

        async def read(items: Items) -> tuple[list[Item], bool]:
            found = await self._last(items, limit)
            self._read_ids = [each.id for each in found]
            return await self._load(items, found), len(found) < (limit or 0)

        return (await self.get_items(), False) if limit is None else await self._reading(read)

    async def _replace_suffix(self, items: Items, old: Sequence[Entry], new: list[Item]) -> bool:
        now = await self._last(items, len(old) + 1)
        if not old or [each.id for each in now[-len(old) :]] != [each.id for each in old]:
            return False
        if await self._is_in_a_turn(items):
            return False
        await self._replace(items, old, new, now[0].position if len(now) > len(old) else 0)
        return True

    async def _replace(
        self, items: Items, old: Sequence[Entry], new: list[Item], after: int
    ) -> None:
        """`after` is the position of the last item that stays."""
        await (edit := self._edit(items)).close_notes(after)
        if old or items.conversation.entries:  # the note also keeps a stopped turn from coming back
            edit.remove(old)
        # What it keeps of the dialogue is not this turn's.
        await edit.add([replace(pack(item), repeats=None) for item in new], {})
        await edit.commit(if_unchanged=True)
