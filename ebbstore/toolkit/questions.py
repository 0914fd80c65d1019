"""A submission's message and attachments, as a model should read them."""

import json
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from ebbstore.api.store import AsyncStore
from ebbstore.domain.frameworks import REDACTED as REDACTED
from ebbstore.domain.frameworks import REMOVED as REMOVED
from ebbstore.domain.refs import Ref, ValueExpired
from ebbstore.toolkit.entries import value_of


class File(NamedTuple):
    data: bytes
    media_type: str
    name: str


Part: TypeAlias = str | File


async def parts_of(store: AsyncStore, refs: Iterable[Ref]) -> list[Part]:
    """Text, JSON and files of text become texts. Other files keep their bytes."""
    parts = [await _part(store, ref) for ref in refs]
    return [part for part in parts if part] or parts  # providers refuse an empty text beside a file


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def expired(ref: Ref) -> str:
    return f"[The file {_name(ref)!r} has expired.]"


def _name(ref: Ref) -> str:
    return ref.name or "attachment"


async def _part(store: AsyncStore, ref: Ref) -> Part:
    try:
        value = await value_of(store, ref)
    except ValueExpired:
        return expired(ref)
    if not isinstance(value, bytes):
        return as_text(value)
    if ref.media_type.startswith(("text/", "application/json")):
        return f"[The file {_name(ref)!r}:]\n{value.decode(errors='replace')}"
    return File(value, ref.media_type, _name(ref))
