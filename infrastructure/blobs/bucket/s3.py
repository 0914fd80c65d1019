"""S3, through obstore and, for versions, botocore."""

import ctypes
import os
import ssl
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from ebbstore.domain.errors import InvalidInput
from ebbstore.infrastructure.blobs.bucket import aws_profiles
from ebbstore.infrastructure.blobs.bucket.interface import PAGE, Bucket

if TYPE_CHECKING:
    from obstore.store import S3Config, S3Store

_NEEDS_EXTRA = "An s3:// URL needs ebbstore's `s3` extra. Install it."


class S3(Bucket):
    """The endpoint, region and credentials come from the usual AWS_* variables."""

    # obstore's first request starts threads for the whole process. A forked child lacks them but
    # shares their descriptors, so its requests would hang, and could crash the parent.
    _started_by: ClassVar[int | None] = None

    def __init__(self, url: str) -> None:
        super().__init__(url)
        try:
            from obstore.exceptions import BaseError
        except ImportError:
            raise InvalidInput(_NEEDS_EXTRA) from None
        self._errors = (BaseError, OSError)
        self._name = urlsplit(url).netloc
        self._environment = dict(os.environ)  # as obstore is about to read it
        aws_profiles.refuse_ignored_profile()
        with self._reporting():
            self._store = _client(url, {})
            self._one_by_one = _client(url, {"disable_bulk_delete": True})
        weakref.finalize(self, _leak_if_inherited, os.getpid(), self._store, self._one_by_one)

    @contextmanager
    def _requesting(self, *, deleting: bool = False) -> Iterator[None]:
        with self._reporting(deleting=deleting):
            if S3._started_by not in (None, os.getpid()):
                raise OSError(
                    "S3 cannot be used after a fork() from a process that had used it. "
                    "Start this process with `spawn`, or open stores only after the fork."
                )
            S3._started_by = os.getpid()
            yield

    def put(self, key: str, data: bytes) -> None:
        with self._requesting():
            self._store.put(key, data, use_multipart=False)

    def get(self, key: str, start: int, end: int) -> bytes | None:
        with self._requesting():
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
        with self._requesting(deleting=True):
            try:
                self._store.delete(keys)
            except self._errors:  # servers without bulk delete each refuse it in their own way
                for key in keys:
                    with suppress(FileNotFoundError):
                        self._one_by_one.delete(key)

    def keys(self, folder: str) -> Iterator[list[str]]:
        with self._requesting():
            for page in self._store.list(folder, chunk_size=PAGE):
                yield [found["path"] for found in page]

    def is_versioned(self, key: str) -> bool:
        with self._requesting(deleting=True), suppress(FileNotFoundError):
            return bool(self._store.head(key)["version"])
        return False

    def delete_versions(self, prefix: str) -> str | None:
        with self._requesting(deleting=True):
            try:
                from botocore.exceptions import BotoCoreError, ClientError
            except ImportError:
                raise OSError(_NEEDS_EXTRA) from None
            try:
                found = self._versions(prefix)
                for key, version in found:
                    self._botocore.delete_object(Bucket=self._name, Key=key, VersionId=version)
                if found and self._versions(prefix):
                    return "The server still lists versions that it said it had deleted."
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status in (400, 403, 405, 501):  # servers differ in how they refuse
                    return str(error)
                raise OSError(error) from error
            except BotoCoreError as error:
                raise OSError(error) from error
            return None

    def _versions(self, prefix: str) -> list[tuple[str, str]]:
        """Delete markers come last, since deleting one would bring back the version under it."""
        prefix = f"{self._store.prefix}/{prefix}" if self._store.prefix else prefix
        pages = self._botocore.get_paginator("list_object_versions")
        listing = pages.paginate(Bucket=self._name, Prefix=prefix).build_full_result()
        found = listing.get("Versions", []) + listing.get("DeleteMarkers", [])
        return [(each["Key"], each["VersionId"]) for each in found]

    @cached_property
    def _botocore(self) -> Any:
        return _version_client(self._name, self._environment)


def _leak_if_inherited(maker: int, *clients: object) -> None:
    """Freeing a client takes locks that one of the parent's threads may have held at the fork."""
    if maker != os.getpid():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(clients))


def _client(url: str, config: "S3Config") -> "S3Store":
    from obstore.store import S3Store

    # The spool makes a failure harmless, so a caller is not kept waiting through retries.
    # Giving any client option would discard AWS_ALLOW_HTTP, AWS_TIMEOUT and their like.
    brief = timedelta(milliseconds=100)
    return S3Store.from_url(
        url,
        config=config,
        retry_config={
            "max_retries": 2,
            "retry_timeout": timedelta(seconds=5),
            "backoff": {"init_backoff": brief, "max_backoff": 2 * brief, "base": 2},
        },
    )


def _version_client(bucket: str, environment: dict[str, str]) -> Any:
    """obstore cannot list or delete versions. This client reads its variables as it does."""
    from botocore import UNSIGNED
    from botocore.config import Config

    def setting(*names: str) -> str | None:
        """Of several names for one setting, the last in the environment counts."""
        return next((v for name, v in reversed(environment.items()) if name in names), None)

    def is_on(name: str) -> bool:
        return environment.get(name, "").lower() in ("1", "true", "on", "yes", "y")

    region = setting("AWS_REGION") or setting("AWS_DEFAULT_REGION") or "us-east-1"
    is_virtual = is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
    endpoint = (
        setting("AWS_ENDPOINT_URL_S3")
        or setting("AWS_ENDPOINT", "AWS_ENDPOINT_URL")
        or f"https://{f'{bucket}.' if is_virtual else ''}s3.{region}.amazonaws.com"
    ).rstrip("/")
    proxy, authorities = setting("AWS_PROXY_URL"), ssl.get_default_verify_paths().cafile
    client = _session_without_profiles(environment).create_client(
        "s3",
        region_name=region,
        endpoint_url=endpoint,
        verify=False if is_on("AWS_ALLOW_INVALID_CERTIFICATES") else authorities,
        aws_access_key_id=setting("AWS_ACCESS_KEY_ID"),
        aws_secret_access_key=setting("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=setting("AWS_SESSION_TOKEN", "AWS_TOKEN"),
        config=Config(
            signature_version=UNSIGNED if is_on("AWS_SKIP_SIGNATURE") else "s3v4",
            s3={"addressing_style": "path"},
            use_fips_endpoint=False,
            use_dualstack_endpoint=False,
            proxies=proxy and {"http": proxy, "https": proxy},
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 2},
        ),
    )

    def drop_bucket(request: Any, **_: object) -> None:
        rest = request.url[len(f"{endpoint}/{bucket}") :]
        request.url = f"{endpoint}/{rest.removeprefix('/')}"

    if is_virtual:  # obstore then takes the endpoint to be the bucket's own address
        client.meta.events.register("before-sign.s3", drop_bucket)
    return client


def _session_without_profiles(environment: dict[str, str]) -> Any:
    """Like obstore, it knows only the roles of a web identity, a container and a machine."""
    from botocore.session import Session

    fixed = {
        "profile": None,
        "config_file": os.devnull,
        "credentials_file": os.devnull,
        "defaults_mode": "legacy",  # "auto" would ask the metadata service
        "ec2_metadata_service_endpoint": environment.get("AWS_METADATA_ENDPOINT"),
        "ignore_configured_endpoint_urls": "AWS_ENDPOINT_URL_STS" not in environment,
    }
    session = Session({name: (None, None, value, None) for name, value in fixed.items()})
    for source in ("env", "ec2-credentials-file", "boto-config"):
        session.get_component("credential_provider").remove(source)
    return session
