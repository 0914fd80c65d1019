"""The arguments that commands share, and how they open a store."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import typer

from ebbstore import Conversation, InvalidInput, Store, UnsupportedFormat
from ebbstore.cli.terminal import progress
from ebbstore.report import lookups

Url = Annotated[str, typer.Argument(metavar="URL", help="A file path or a postgresql:// URL.")]
Values = Annotated[
    str | None,
    typer.Option("--values", metavar="URL", help="The store's bucket, if it has one."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
After = Annotated[
    int | None, typer.Option(min=0, metavar="POSITION", help="Start after this position.")
]
ConversationName = Annotated[str | None, typer.Argument(metavar="CONVERSATION", help="Its name.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="CONVERSATION", help="Their names.")]
Owner = Annotated[
    str | None, typer.Option("--owner", metavar="OWNER", help="The conversations of this owner.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def duration(text: str) -> timedelta:
    match = re.fullmatch(r"([0-9]+)([smhdw])", text)
    if match is None:
        raise typer.BadParameter("Give a number and one of s, m, h, d, w, such as 30d.")
    try:
        span = timedelta(**{_UNITS[match[2]]: int(match[1])})
    except (OverflowError, ValueError):
        span = timedelta.max
    if span > datetime.now(UTC) - datetime.min.replace(tzinfo=UTC):
        raise typer.BadParameter("That reaches back before the year 1.")
    return span


def _ago(text: str) -> datetime:
    return datetime.now(UTC) - duration(text)


IdleSince = Annotated[
    datetime | None,
    typer.Option(
        "--idle",
        parser=_ago,
        metavar="DURATION",
        help="The conversations that have been idle this long, such as 12h or 30d.",
    ),
]


def key(variable: str = "EBBSTORE_KEY") -> bytes | None:
    """From the environment, since other users of a machine can see a command's arguments."""
    given = os.environ.get(variable, "").strip()
    if given and not re.fullmatch("[0-9a-fA-F]{64}", given):
        raise InvalidInput(f"{variable} must be 64 hex digits, as from `openssl rand -hex 32`.")
    return bytes.fromhex(given) or None


def reading(url: str, values: str | None) -> Store:
    """Looking at evidence must neither change it nor expire it."""
    with progress("Reading an older format", if_any=True) as advance:
        return Store(url, values=values, read_only=True, key=key(), progress=advance)


def writing(url: str, values: str | None) -> Store:
    """It creates the store if there is none, which a key that failed to load must not."""
    if "EBBSTORE_KEY" in os.environ and not key():
        raise InvalidInput("EBBSTORE_KEY is empty. Set it to the key, or unset it to use none.")
    return _opened(url, values)


def _opened(url: str, values: str | None) -> Store:
    with progress("Migrating", if_any=True) as advance:
        return Store(url, values=values, scheduler=False, key=key(), progress=advance)


def changing(url: str, values: str | None) -> Store:
    """A mistyped URL fails first, where it cannot create a store."""
    # To a reader, an older format is a migration of a copy if it is a file, and else an error.
    with suppress(UnsupportedFormat if "://" in url else _OlderFormat):
        Store(url, values=values, read_only=True, key=key(), progress=_stop_migrating).close()
    return _opened(url, values)


class _OlderFormat(Exception):
    """There is a store, which is all that was asked."""


def _stop_migrating(stage: str, done: int, total: int) -> None:
    raise _OlderFormat


def conversations(
    store: Store,
    idle_since: datetime | None = None,
    owner: str | None = None,
    order: Literal["started", "recent"] = "started",
) -> Iterator[Conversation]:
    last = None
    while page := store.conversations.list(
        owner=owner, order=order, idle_since=idle_since, after=last
    ):
        yield from page
        last = page[-1]


def chosen(store: Store, names: Sequence[str], owner: str | None) -> Iterable[Conversation]:
    """Those named, which are all checked at once, or else the owner's, or else all."""
    if names and owner is not None:
        raise typer.BadParameter("Give either conversations or --owner.")
    named = [lookups.existing(store, name) for name in dict.fromkeys(names)]
    return named or conversations(store, owner=owner)
