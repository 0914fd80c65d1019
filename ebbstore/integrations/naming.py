"""Finds the conversations that may hold a framework's threads."""

from collections.abc import AsyncIterator

from ebbstore import AsyncStore, Conversation

PAGE = 500
_NAMES, _THREADS = 8192, 1024


async def threads(store: AsyncStore, prefix: str) -> AsyncIterator[list[Conversation]]:
    """Pages of the conversations with the prefix. Names are encrypted, so it reads them all."""
    last = None
    while page := await store.conversations.list(after=last, limit=_NAMES):
        last, chosen = page[-1], [each for each in page if each.id.startswith(prefix)]
        for start in range(0, len(chosen), _THREADS):
            yield chosen[start : start + _THREADS]
        if len(page) < _NAMES:
            return
