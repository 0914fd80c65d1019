"""How sizes, times and users' text are written for people, on a terminal and on a page."""

import re
from datetime import datetime, timedelta

from ebbstore import Queue, Usage

# What a terminal would obey, what would reorder or break a line, and what UTF-8 cannot carry.
_HIDDEN = "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
_IN_BLOCK = re.compile(f"[{_HIDDEN}\ud800-\udfff]|\r(?!\n)")
_IN_LINE = re.compile(f"[{_HIDDEN}\ud800-\udfff\t\r\n]")


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def line(text: str) -> str:
    """The text on one line, with each control character written as its escape."""
    return _IN_LINE.sub(_escape, text)


def block(text: str) -> str:
    """Like `line`, but tabs and line ends stay."""
    return _IN_BLOCK.sub(_escape, text)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def excerpt(text: str, length: int) -> str:
    """The start of a text, with its white space folded."""
    return cut(line(" ".join(text.split())), length)


def size(count: int) -> str:
    amount = float(count)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if amount < 1023.5 or unit == "TiB":
            break
        amount /= 1024
    return f"{amount:.{1 if unit != 'B' and amount < 99.95 else 0}f} {unit}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def minute(at: datetime) -> str:
    return at.isoformat(" ")[:16]


def second(at: datetime) -> str:
    return at.isoformat(" ")[:19]


def span(duration: timedelta) -> str:
    seconds = duration.total_seconds()
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second")


def due(at: datetime | None, now: datetime) -> str:
    if at is None:
        return "nothing is due to expire"
    return f"in {span(at - now)}" if at > now else f"overdue by {span(now - at)}"


def limits(queue: Queue) -> str:
    facts = [
        queue.paused and "paused",
        queue.concurrency and f"{queue.concurrency:,} at once",
        queue.per_owner and f"{queue.per_owner:,} for each owner",
        queue.rate and f"{counted(queue.rate[0], 'start')} in {span(queue.rate[1])}",
    ]
    return ", ".join(fact for fact in facts if fact)


def held(limit: str | None) -> str:
    reason = "its pause" if limit == "paused" else f"its {limit} limit"
    return f"work is held back by {reason}" if limit else ""


def used(usage: Usage) -> str:
    read = f"{usage.input_tokens:,} tokens in ({usage.cached_tokens:,} cached)"
    return f"{counted(usage.calls, 'call')}, {read}, {usage.output_tokens:,} out"
