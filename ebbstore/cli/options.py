"""The arguments that commands share, and how they open a store."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from ebbstore import Conversation, Store

Url = Annotated[str, typer.Argument(metavar="URL", help="A file path or a postgresql:// URL.")]
Values = Annotated[
    str | None,
    typer.Option("--values", metavar="URL", help="The store's bucket, if it has one."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
After = Annotated[
    int | None, typer.Option(min=0, metavar="POSITION", help="Start after this position.")
]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _ago(duration: str) -> datetime:
    match = re.fullmatch(r"([0-9]+)([smhdw])", duration)
    if match is None:
        raise typer.BadParameter("Give a number and one of s, m, h, d, w, such as 30d.")
    try:
        return datetime.now(UTC) - timedelta(**{_UNITS[match[2]]: int(match[1])})
    except OverflowError:
        raise typer.BadParameter("That reaches back before the year 1.") from None


IdleSince = Annotated[
    datetime | None,
    typer.Option(
        "--idle",
        parser=_ago,
        metavar="DURATION",
        help="The conversations that have been idle this long, such as 12h or 30d.",
    ),
]


def reading(url: str, values: str | None) -> Store:
    """Looking at evidence must neither change it nor expire it."""
    return Store(url, values=values, read_only=True)


def changing(url: str, values: str | None) -> Store:
    reading(url, values).close()  # a mistyped URL fails here, where it cannot create a store
    return Store(url, values=values, scheduler=False)


def conversations(store: Store, idle_since: datetime | None) -> Iterator[Conversation]:
    last = None
    while page := store.conversations.list(idle_since=idle_since, after=last):
        yield from page
        last = page[-1]
