"""Keeps what was lately decrypted, so that a page is not unpacked again for each of its events."""

from typing import Any

_HALF_BYTES = 8 * 2**20


class Cache:
    """Two generations in place of an order of use, so it needs no lock."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._new: dict[object, tuple[Any, int]] = {}
        self._old: dict[object, tuple[Any, int]] = {}
        self._bytes = 0

    def get(self, key: object) -> Any:
        if found := self._new.get(key):
            return found[0]
        if found := self._old.get(key):
            self.put(key, *found)
            return found[0]
        return None

    def put(self, key: object, value: object, size: int) -> None:
        if self._bytes > _HALF_BYTES:
            self._old, self._new, self._bytes = self._new, {}, 0
        self._new[key] = value, size
        self._bytes += size
