"""The OverflowStore interface of Pydantic AI's harness."""

from contextlib import suppress
from datetime import timedelta

from ebbstore import AsyncStore, NewEntry, NotFound, Value, ValueExpired
from ebbstore.integrations.pydantic_ai.chat import Chat
from ebbstore.toolkit import (
    Bridge,
    check_duration,
    check_name,
    check_thread_id,
    wrong_type,
)
from ebbstore.toolkit.entries import newest_first


class EbbOverflowStore:
    """Spilled outputs, in the conversation that EbbConversationStore has under the same id."""

    def __init__(
        self, store: AsyncStore, conversation: str, *, keep: timedelta | None = None
    ) -> None:
        self._bridge, self._id = Bridge(store), check_thread_id(conversation, "conversation")
        self._keep = None if keep is None else check_duration(keep, "keep")

    async def write(self, key: str, data: bytes) -> str:
        """Returns the key as the handle. Writing a key again replaces what it reads as."""
        meta = {Chat.MARK: {"handle": check_name(key, "key")}}
        if not isinstance(data, bytes):
            raise wrong_type("data", "bytes", data)
        value: Value = data
        with suppress(UnicodeDecodeError):
            value = data.decode()  # text has a preview
        store = self._bridge.store
        name = await store.conversations.of_thread(self._id)
        spilled = NewEntry(value, tool="overflow", meta=meta, keep=self._keep)
        await store.conversations.append(name, [spilled])
        return key

    async def read(self, handle: str) -> bytes:
        """Raises FileNotFoundError if the output is unknown to this conversation, or is gone."""
        store, mark = self._bridge.store, Chat.MARK
        name = await store.conversations.of_thread(self._id)
        async for item in newest_first(store, name):
            if item.ref and (item.meta or {}).get(mark) == {"handle": handle}:
                try:
                    async with store.values.open(item.ref) as file:
                        return await file.read()
                except (ValueExpired, NotFound) as error:
                    raise FileNotFoundError(f"The output {handle!r} is gone. {error}") from error
        raise FileNotFoundError(f"Conversation {self._id!r} has no output {handle!r}.")
