"""The store's own limits and checks, for those who write an integration or an importer."""

from ebbstore.domain.checks import MAX_META, MAX_NAME, MAX_TITLE, wrong_type
from ebbstore.domain.checks import count as check_count
from ebbstore.domain.checks import duration as check_duration
from ebbstore.domain.checks import flag as check_flag
from ebbstore.domain.checks import meta as check_meta
from ebbstore.domain.checks import moment as check_time
from ebbstore.domain.checks import name as check_name
from ebbstore.domain.checks import path as check_path
from ebbstore.domain.errors import LimitExceeded
from ebbstore.domain.generations import check_thread_id, thread_of
from ebbstore.domain.text import CONTAINERS, compact_json, least_json_size, to_bytes, well_formed

__all__ = [
    "MAX_META",
    "MAX_NAME",
    "MAX_TITLE",
    "check_count",
    "check_duration",
    "check_flag",
    "check_json",
    "check_meta",
    "check_name",
    "check_path",
    "check_thread_id",
    "check_time",
    "clean_name",
    "json_size",
    "thread_of",
    "wrong_type",
]

_MAX_JSON = 2 * 2**30


def _json(value: object) -> str:
    if isinstance(value, CONTAINERS) and least_json_size(value) > _MAX_JSON:
        raise LimitExceeded(f"This is over {_MAX_JSON} bytes as JSON.")
    return compact_json(value)


def check_json(value: object) -> None:
    """Raise what the store would raise if it cannot hold this dict or list as JSON."""
    _json(value)


def clean_name(text: object, default: str) -> str:
    """A role or a tool's name. Models invent names, and none may fail a write."""
    return well_formed(text[:MAX_NAME]) if isinstance(text, str) and text else default


def json_size(value: object) -> int:
    """The bytes that a value takes as stored JSON."""
    return len(to_bytes(_json(value)))
