"""Which conversation holds a framework's thread.

Frameworks use an id again after deleting it, but an erased conversation's name is barred. So a
thread has generations: `chat`, then `chat~1`, then `chat~2`. All but the last are erased.
"""

import re
from collections.abc import AsyncIterator

from ebbstore import AsyncStore, Conversation, LimitExceeded
from ebbstore.events import ConversationErased
from ebbstore.toolkit import MAX_NAME, check_name

MAX_ID = MAX_NAME - 16
PAGE = 500
_NAMES, _THREADS = 8192, 1024
_GENERATION = re.compile(r"~[0-9]+\Z")


def check_id(id: object, what: str) -> str:
    if isinstance(id, str) and len(id) > MAX_ID:
        raise LimitExceeded(f"{what} has {len(id)} characters. The limit is {MAX_ID}.")
    return check_name(id, what)


def name_of(id: str, generation: int) -> str:
    """An id that ends like a generation always gets one, so that no two threads share a name."""
    return f"{id}~{generation}" if generation or _GENERATION.search(id) else id


async def current_generation(store: AsyncStore, id: str, least: int = 0) -> int:
    """The first that is not erased. Doubles and then halves, for ids that are deleted often."""

    async def is_erased(generation: int) -> bool:
        name = name_of(id, generation)
        if not await store.conversations.get(name):
            async for event in store.audit.replay(name):
                return event.topic == ConversationErased.TOPIC
        return False

    low = high = least
    while await is_erased(high):
        low, high = high + 1, 2 * high - least + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if await is_erased(middle) else (low, middle)
    return low


async def current_name(store: AsyncStore, id: str) -> str:
    return name_of(id, await current_generation(store, id))


def id_of(name: str) -> str | None:
    """None if no thread could have this conversation."""
    id = _GENERATION.sub("", name)
    return id if 0 < len(id) <= MAX_ID else None


async def threads(store: AsyncStore, prefix: str) -> AsyncIterator[list[Conversation]]:
    """Pages of the conversations with the prefix. Names are encrypted, so it reads them all."""
    last = None
    while page := await store.conversations.list(after=last, limit=_NAMES):
        last, chosen = page[-1], [each for each in page if each.id.startswith(prefix)]
        for start in range(0, len(chosen), _THREADS):
            yield chosen[start : start + _THREADS]
        if len(page) < _NAMES:
            return
