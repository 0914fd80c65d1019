"""Object storage: S3 through obstore, or a folder."""

import os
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


class BucketDown(StorageError):
    """The bucket did not do what was asked. The work stays recorded, and is retried."""


class Bucket(ABC):
    """Keys are made of hex digits, `/` and `.`: users' text never reaches one."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._failed_at = float("-inf")

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Store an object durably, in one request, so that a crash leaves no hidden parts."""

    @abstractmethod
    def get(self, key: str, start: int, end: int) -> bytes | None:
        """A range of an object, or None if there is no such object."""

    @abstractmethod
    def delete(self, keys: list[str]) -> None:
        """Delete those that exist."""

    def rest(self) -> float:
        """Seconds for which unattended work should leave a failing bucket alone."""
        return max(0.0, self._failed_at + RETRY_SECONDS - time.monotonic())

    @contextmanager
    def _reporting(self, *errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except errors as error:
            self._failed_at = time.monotonic()
            reason = str(error).partition("\n")[0]
            raise BucketDown(f"The bucket {self.url} failed: {reason}") from error
        self._failed_at = float("-inf")


class Folder(Bucket):
    """obstore's local store does not sync, and the spool is deleted on this one's word."""

    def __init__(self, url: str, root: Path) -> None:
        super().__init__(url)
        self._root = root

    def put(self, key: str, data: bytes) -> None:
        path = self._root / key
        with self._reporting(OSError):
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            for folder in (path.parent, self._root, self._root.parent):
                sync_folder(folder)

    def get(self, key: str, start: int, end: int) -> bytes | None:
        with self._reporting(OSError):
            try:
                with (self._root / key).open("rb") as file:
                    file.seek(start)
                    return file.read(end - start)
            except FileNotFoundError:
                self._root.stat()  # a folder that is not mounted is an outage, not a loss
                return None

    def delete(self, keys: list[str]) -> None:
        with self._reporting(OSError):
            self._root.stat()
            for key in keys:
                (self._root / key).unlink(missing_ok=True)
            for folder in {(self._root / key).parent for key in keys}:
                if folder.exists():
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
            self._store = S3Store.from_url(
                url,
                client_options={"connect_timeout": timedelta(seconds=3)},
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

    def delete(self, keys: list[str]) -> None:
        with self._reporting(*self._errors):
            self._store.delete(keys)


def connect(url: object) -> Bucket:
    if not isinstance(url, str):
        raise checks.wrong_type("values", "a str", url)
    unusable = InvalidInput(
        "values must be s3://bucket/prefix or file:///folder. Credentials go in AWS_* variables."
    )
    try:
        parsed = urlsplit(url)
    except ValueError:
        raise unusable from None
    if "@" in parsed.netloc or parsed.query or parsed.fragment or not url.isprintable():
        raise unusable
    if parsed.scheme == "s3" and parsed.netloc:
        return S3(f"s3://{parsed.netloc}{parsed.path}".rstrip("/"))
    if parsed.scheme == "file" and not parsed.netloc and parsed.path.startswith("/"):
        root = Path(url2pathname(parsed.path))
        return Folder(root.as_uri(), root)
    raise unusable
