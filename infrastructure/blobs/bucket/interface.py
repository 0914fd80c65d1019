"""What the store needs of a bucket, and how it backs off from one that fails."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from ebbstore.domain.errors import StorageError

RETRY_SECONDS = 5.0
PAGE = 256
_AVOIDANCE = 10  # writers avoid a bucket for this many times as long as it took to fail


class BucketDown(StorageError):
    """The bucket did not do what was asked. The work stays recorded, and is retried."""


class Bucket(ABC):
    """Keys are generated: users' text never reaches one."""

    _errors: tuple[type[Exception], ...] = (OSError,)  # those that mean an outage

    def __init__(self, url: str) -> None:
        self.url = url
        self._retry_at = self._avoid_until = float("-inf")

    def prepare(self, folder: str) -> None:  # noqa: B027
        """Make room for the keys of a store that has no objects yet."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Store an object durably, in one request, so that a crash leaves no hidden parts."""

    @abstractmethod
    def get(self, key: str, start: int, end: int) -> bytes | None:
        """As much of a range as the object has, or None if there is no such object."""

    @abstractmethod
    def delete(self, keys: list[str]) -> None:
        """Delete those that exist."""

    @abstractmethod
    def keys(self, folder: str) -> Iterator[list[str]]:
        """Those in a folder, a page at a time."""

    def is_versioned(self, key: str) -> bool:
        """Whether the server names a version for this object."""
        return False

    def delete_versions(self, prefix: str) -> str | None:
        """Delete all versions and delete markers under a prefix. Returns the refusal, if any."""
        return None

    def outage(self, reason: str) -> BucketDown:
        """The error to raise. The bucket is left alone for a while."""
        self._retry_at = time.monotonic() + RETRY_SECONDS
        return BucketDown(f"The bucket {self.url} failed: {reason}")

    def backoff(self) -> float:
        """Seconds for which unattended work should leave a failing bucket alone."""
        return max(0.0, self._retry_at - time.monotonic())

    def is_avoided(self) -> bool:
        """Whether a writer should leave its upload to others, rather than wait for a timeout."""
        return time.monotonic() < self._avoid_until

    @contextmanager
    def _reporting(self, *, deleting: bool = False) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except self._errors as error:
            now = time.monotonic()
            if not deleting:  # a bucket that refuses a deletion may still take uploads
                self._avoid_until = now + RETRY_SECONDS + _AVOIDANCE * (now - began)
            reason = str(error).partition("\n")[0]
            if "BadScheme" in str(error):
                reason = "its endpoint is not https. Set AWS_ALLOW_HTTP=true if that is meant."
            raise self.outage(reason) from error
        self._retry_at = self._avoid_until = float("-inf")
