"""Checks on arguments. Each returns its argument in the form that is stored."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, TypeVar

from ebbstore.domain.errors import InvalidInput, LimitExceeded, NotFound
from ebbstore.domain.refs import Meta
from ebbstore.domain.text import compact_json, from_json, least_json_size, to_bytes, well_formed

F = TypeVar("F")

MAX_NAME = 256
MAX_TITLE = 1024
MAX_META = 4096
MAX_QUEUES = 100
MAX_FETCHED = 1_000_000
MAX_PATH = 16_384  # a URL may hold a long token
# Longer durations are cut to this, so that every deadline is a valid datetime.
LONGEST = timedelta(days=365_000)
LARGEST = 2**62
# The other surrogates are how Python spells a file name that is not UTF-8.
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
ID = re.compile(r"[0-9a-f]{32}")


def wrong_type(what: str, wanted: str, value: object) -> InvalidInput:
    return InvalidInput(f"{what} must be {wanted}, not {type(value).__name__}.")


def at_most(text: str, what: str, longest: int) -> None:
    if len(text) > longest:
        raise LimitExceeded(f"{what} has {len(text)} characters; the limit is {longest}.")


def name(value: object, what: str, longest: int = MAX_NAME) -> str:
    if not isinstance(value, str):
        raise wrong_type(what, "a str", value)
    at_most(value, what, longest)
    if not value:
        raise InvalidInput(f"{what} must not be empty.")
    if well_formed(value) != value:
        raise InvalidInput(f"{what} holds a lone surrogate: {value!r}. Use well-formed text.")
    return str.__str__(value)


def optional_name(value: object, what: str) -> str | None:
    return None if value is None else name(value, what)


def title(value: object) -> str | None:
    return None if value is None else "" if value == "" else name(value, "title", MAX_TITLE)


def several(value: object, what: str, of: str, most: int) -> list[Any]:
    """It may be endless, so no more of it is read than it takes to tell."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | dict):
        raise wrong_type(what, f"a list of {of}", value)
    if len(items := list(islice(value, most + 1))) > most:
        raise LimitExceeded(f"{what} may hold at most {most:,} {of}.")
    return items


def queues(value: object) -> tuple[str, ...]:
    given = several(value, "queues", "names", MAX_QUEUES)
    names = tuple([name(each, "A queue") for each in given])
    if not names:
        raise InvalidInput("queues must name at least one queue.")
    return names


def record_id(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(f"The id of a {what}", "a str", value)
    if not ID.fullmatch(value):
        raise no_such(what, value)
    return value


def no_such(what: str, id: str) -> NotFound:
    return NotFound(f"There is no {what} with the id {id[:MAX_NAME]!r}, or it was erased.")


def meta(value: object) -> Meta | None:
    if value is None:
        return None
    if not isinstance(value, dict):
        raise wrong_type("meta", "a dict", value)
    if least_json_size(value) > MAX_META or len(data := to_bytes(compact_json(value))) > MAX_META:
        raise LimitExceeded(f"meta is over {MAX_META} bytes as JSON. Put large data in a value.")
    # It is stored as ASCII, which makes one character of a surrogate pair.
    copy: Meta = from_json(data if data.isascii() else json.dumps(value).encode())
    return copy


def moment(value: object, what: str) -> datetime:
    if not isinstance(value, datetime):
        raise wrong_type(what, "a datetime", value)
    if value.utcoffset() is None:
        raise InvalidInput(f"{what} has no time zone. Use an aware datetime, such as one in UTC.")
    try:
        utc = value.astimezone(UTC)
    except OverflowError:
        raise InvalidInput(f"{what} is outside the range of dates in UTC.") from None
    # A subclass, such as a test library's frozen time, would not serialise.
    return datetime.combine(utc.date(), utc.timetz())


def duration(value: object, what: str, *, zero: bool = True) -> timedelta:
    if not isinstance(value, timedelta):
        raise wrong_type(what, "a timedelta", value)
    if value.days < 0 or not (zero or value):
        raise InvalidInput(f"{what} must be {'zero or more' if zero else 'positive'}, not {value}.")
    # The log holds seconds as a float, which over centuries has no room for microseconds.
    return timedelta(seconds=min(value, LONGEST).total_seconds())


def optional_duration(value: object, what: str) -> timedelta | None:
    return None if value is None else duration(value, what)


def seconds(value: object, what: str) -> float | None:
    """A timeout in real time."""
    if value is None:
        return None
    if isinstance(value, int | float) and value >= 0:
        return min(value, LONGEST.total_seconds())
    if isinstance(value, int | float):
        raise InvalidInput(f"{what} must be zero or more.")
    return duration(value, what).total_seconds()


def path(value: object, what: str) -> str:
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if not isinstance(text, str):
        raise wrong_type(what, "a path or a str", value)
    at_most(text, what, MAX_PATH)
    if not text or _NOT_IN_A_PATH.search(text):
        raise InvalidInput(f"{what} must not be empty, or hold a NUL or a lone surrogate.")
    return text


def key(value: object) -> bytes | None:
    if value is not None and not isinstance(value, bytes):
        raise wrong_type("key", "32 random bytes", value)
    if value is not None and len(value) != 32:
        raise InvalidInput(f"key must be 32 random bytes, not {len(value)}.")
    return value


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(what, "True or False", value)
    return value


def function(value: F, what: str) -> F:
    if not callable(value):
        raise wrong_type(what, "a function", value)
    return value


def count(value: object, what: str, least: int = 0) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise wrong_type(what, "an int", value)
    if value < least:
        raise InvalidInput(f"{what} must be at least {least}.")
    return min(int(value), LARGEST)


def position(value: object, what: str, default: int) -> int:
    return default if value is None else count(value, what)


def last_position(value: object, what: str) -> int:
    return position(value, what, LARGEST)


def record_ids(value: object, kind: str) -> list[str]:
    """Each once, less those that nothing could have."""
    found: dict[str, None] = {}
    for id in several(value, "ids", "ids", MAX_FETCHED):
        with suppress(NotFound):
            found[record_id(id, kind)] = None
    return list(found)
