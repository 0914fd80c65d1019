"""Object storage: S3 through obstore, or a folder."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput, StorageError

RETRY_SECONDS = 5.0
_AVOIDANCE = 10  # writers avoid a bucket for this many times as long as it took to fail


class BucketDown(StorageError):
    """The bucket did not do what was asked. The work stays recorded, and is retried."""


class Bucket(ABC):
    """Keys are made of hex digits, `/` and `.`: users' text never reaches one."""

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

    def rest(self) -> float:
        """Seconds for which unattended work should leave a failing bucket alone."""
        return max(0.0, self._retry_at - time.monotonic())

    def is_avoided(self) -> bool:
        """Whether a writer should leave its upload to others, rather than wait for a timeout."""
        return time.monotonic() < self._avoid_until

    @contextmanager
    def _reporting(self, *errors: type[Exception], deleting: bool = False) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except errors as error:
            now = time.monotonic()
            self._retry_at = now + RETRY_SECONDS
            if not deleting:  # a bucket that refuses a deletion may still take uploads
                self._avoid_until = self._retry_at + _AVOIDANCE * (now - began)
            reason = str(error).partition("\n")[0]
            if "BadScheme" in str(error):
                reason = "its endpoint is not https. Set AWS_ALLOW_HTTP=true if that is meant."
            raise BucketDown(f"The bucket {self.url} failed: {reason}") from error
        self._retry_at = self._avoid_until = float("-inf")


class Folder(Bucket):
    """obstore's local store does not sync, and the spool is deleted on this one's word.

    Only `prepare` makes folders. Where the store's own is absent later, the disk is not mounted or
    this is another host's, and that is an outage: nothing may be put there, or count as deleted.
    """

    def __init__(self, url: str, root: Path) -> None:
        super().__init__(url)
        self._root = root

    def prepare(self, folder: str) -> None:
        with self._reporting(OSError):
            for path in (*reversed(self._root.parents), self._root, self._root / folder):
                if not path.is_dir():
                    path.mkdir(0o700, exist_ok=True)
                    sync_folder(path.parent)

    def put(self, key: str, data: bytes) -> None:
        path = self._root / key
        with self._reporting(OSError):
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            sync_folder(path.parent)

    def get(self, key: str, start: int, end: int) -> bytes | None:
        with self._reporting(OSError):
            try:
                with (self._root / key).open("rb") as file:
                    file.seek(start)
                    return file.read(end - start)
            except FileNotFoundError:
                (self._root / key).parent.stat()
                return None

    def delete(self, keys: list[str]) -> None:
        with self._reporting(OSError, deleting=True):
            for key in keys:
                (self._root / key).unlink(missing_ok=True)
            for folder in {(self._root / key).parent for key in keys}:
                sync_folder(folder)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class S3(Bucket):
    """The endpoint, region and credentials come from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        try:
            from obstore.exceptions import BaseError
            from obstore.store import S3Store
        except ImportError:
            raise InvalidInput("An s3:// URL needs ebbstore's `s3` extra. Install it.") from None
        self._errors = (BaseError, OSError)
        brief = timedelta(milliseconds=100)
        with self._reporting(*self._errors):
            # The spool makes a failure harmless, so a caller is not kept waiting through retries.
            # Giving any client option would discard AWS_ALLOW_HTTP, AWS_TIMEOUT and their like.
            self._store = S3Store.from_url(
                url,
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=5),
                    "backoff": {"init_backoff": brief, "max_backoff": 2 * brief, "base": 2},
                },
            )

    def put(self, key: str, data: bytes) -> None:
        with self._reporting(*self._errors):
            self._store.put(key, data, use_multipart=False)

    def get(self, key: str, start: int, end: int) -> bytes | None:
        with self._reporting(*self._errors):
            try:
                return self._store.get_range(key, start=start, end=end).to_bytes()
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None
            except self._errors as error:
                if "416 Range Not Satisfiable" in str(error):  # the object was cut short
                    return b""
                raise

    def delete(self, keys: list[str]) -> None:
        with self._reporting(*self._errors, deleting=True):
            self._store.delete(keys)


def connect(url: object) -> Bucket:
    if not isinstance(url, str):
        raise checks.wrong_type("values", "a str", url)
    unusable = InvalidInput(
        "values must be s3://bucket/prefix or file:///folder. "
        "The endpoint and credentials go in AWS_* variables."
    )
    try:
        parsed = urlsplit(url)
    except ValueError:
        raise unusable from None
    if "@" in parsed.netloc or parsed.query or parsed.fragment or not url.isprintable():
        raise unusable
    # The client would drop a port and resolve dots, and so use another place than the one named.
    odd = {"", ".", ".."} & set(parsed.path.rstrip("/").split("/")[1:])
    if parsed.scheme == "s3" and re.fullmatch(r"[\w.-]+", parsed.netloc, re.ASCII) and not odd:
        return S3(f"s3://{parsed.netloc}{parsed.path}".rstrip("/"))
    if parsed.scheme == "file" and not parsed.netloc and parsed.path.startswith("/"):
        root = Path(url2pathname(parsed.path))
        return Folder(root.as_uri(), root)
    raise unusable
