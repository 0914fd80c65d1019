"""The bucket that a `values` URL names."""

import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput
from ebbstore.infrastructure.blobs.bucket.folder import Folder
from ebbstore.infrastructure.blobs.bucket.interface import Bucket
from ebbstore.infrastructure.blobs.bucket.s3 import S3


def connect(url: object) -> Bucket:
    if not isinstance(url, str):
        raise checks.wrong_type("values", "a str", url)
    checks.at_most(url, "values", checks.MAX_PATH)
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
        return Folder(Path(url2pathname(parsed.path)))
    raise unusable
