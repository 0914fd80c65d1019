"""Measures and checks values as the store would."""

from ebbstore.domain.checks import MAX_NAME
from ebbstore.domain.errors import LimitExceeded
from ebbstore.domain.parts import preview as preview
from ebbstore.domain.text import CONTAINERS, compact_json, least_json_size, to_bytes, well_formed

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


def value_size(value: object) -> int:
    """The bytes that a text, bytes or JSON takes as a stored value."""
    if isinstance(value, str | bytes):
        return len(to_bytes(value) if isinstance(value, str) else value)
    return json_size(value)
