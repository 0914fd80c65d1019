"""All that a store keeps in memory of what it has decrypted. An erasure clears it here."""

import threading
from collections.abc import Hashable, Iterable
from operator import itemgetter
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")
PAGES_BYTES = 32 * 2**20
CIPHERS_BYTES = 4 * 2**20
HISTORIES_BYTES = 256 * 2**20
THREADS_BYTES = 128 * 2**20


class Cache(Generic[V]):
    """Drops what was used least recently, once its values take more than `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._mutex = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._items = LRUCache[Hashable, tuple[V, int]](self.size, itemgetter(1))

    def get(self, key: Hashable) -> V | None:
        return self.get_each([key])[0]

    def get_each(self, keys: Iterable[Hashable]) -> list[V | None]:
        items = self._items
        with self._mutex:
            return [items[key][0] if key in items else None for key in keys]

    def put(self, key: Hashable, value: V, size: int) -> None:
        with self._mutex:
            try:
                self._items[key] = value, min(size, self.size)
            except BaseException:  # Ctrl-C may have left its order and its sizes at odds
                self.clear()
                raise


class Caches:
    def __init__(self) -> None:
        self.pages = Cache[dict[int, bytes]](PAGES_BYTES)
        self.ciphers = Cache[Any](CIPHERS_BYTES)
        self.histories = Cache[Any](HISTORIES_BYTES)
        self.threads = Cache[Any](THREADS_BYTES)  # what the frameworks' adapters make of those
        self.clearings = 0  # so that a read which an erasure overtook keeps nothing
        self.known: Any = None  # the aggregates that the last commit left

    def clear(self) -> None:
        self.known, self.clearings = None, self.clearings + 1
        for cache in (self.pages, self.ciphers, self.histories, self.threads):
            cache.clear()
