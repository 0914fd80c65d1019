"""For each parameter of the public API: a good value, values to refuse, and odd ones to take."""

import io
import math
import os
import sys
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

from ebbstore import Attachment, InvalidInput, LimitExceeded, Limits, NotFound, Retention, Retry


class Kind(NamedTuple):
    good: object
    refused: dict  # the values that raise each error
    odd: tuple = ()
    cuts: tuple = ()  # the types of which a value past the limit counts as the limit

    def or_none(self):
        wrong = [value for value in self.refused[InvalidInput] if value is not None]
        return self._replace(refused={**self.refused, InvalidInput: wrong}, odd=(*self.odd, None))


def closed_file():
    file = io.BytesIO(b"x")
    file.close()
    return file


def circular():
    items = []
    items.append(items)
    return items


def doubled(times):
    items = ["x"]
    for _ in range(times):
        items = [items, items]
    return items


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"": value}
    return value


class Awaited:
    """Like a web framework's upload, whose `read` is a coroutine."""

    async def read(self, size):
        return b""


ODD_TEXT = (
    "'; DROP TABLE events; --",
    '"%s ? $1 {0} \\',
    "../../a/b",
    "a\0b",
    " \r\n\x1b[2J",
    "🙂" * 256,
)
NOT_JSON = ({"a": {1}}, {"a": b"x"}, {(1, 2): 3}, {"a": circular()}, {"a": 10**5000})
NOT_FILES = (
    io.StringIO("text"),
    io.TextIOWrapper(io.BytesIO(b"\xff"), "utf-8"),
    io.BufferedWriter(io.BytesIO()),
    closed_file(),
    Awaited(),
    Path("a.txt"),
)
BAD_ATTACHMENTS = (
    *map(Attachment, ("text", None, 7, {}, *NOT_FILES)),
    *(Attachment(b"x", media_type=wrong) for wrong in (None, 7, "", "\udc80")),
    *(Attachment(b"x", name=wrong) for wrong in (7, b"a", "", "\udc80")),
)
LONG_ATTACHMENTS = (Attachment(b"x", media_type="m" * 257), Attachment(b"x", name="n" * 257))
ODD_ATTACHMENTS = tuple(Attachment(b"", media_type=text, name=text) for text in ODD_TEXT)

NAME = Kind(
    "name",
    {InvalidInput: [None, 7, b"a", ["a"], "", "a\udc80"], LimitExceeded: ["n" * 257]},
    ODD_TEXT,
)
ID = Kind(
    None,
    {
        InvalidInput: [None, 7, b"a", ["a"]],
        NotFound: ["", "\udc80", "f" * 32, "x" * 999, *ODD_TEXT],
    },
)
VALUE = Kind(
    "value",
    {
        InvalidInput: [None, 7, True, 1.5, {1}, iter("a"), *NOT_JSON, *NOT_FILES, *BAD_ATTACHMENTS],
        LimitExceeded: [nested(201), *LONG_ATTACHMENTS],
    },
    ("", b"", [], "\0\udc80", nested(200), *ODD_ATTACHMENTS[:4]),
)
SIGNAL = Kind(
    "value",
    {**VALUE.refused, InvalidInput: [10**5000, *VALUE.refused[InvalidInput][4:]]},
    (*VALUE.odd, None, True, 2**80, math.nan),
    (int,),
)
META = Kind(
    None,
    {
        InvalidInput: [7, "a", ["a"], *NOT_JSON[:-1]],
        LimitExceeded: [{"a": "x" * 4089}, NOT_JSON[-1], nested(201)],
    },
    ({}, {"a": "x" * 4088}, {"\0\udc80": math.nan}, nested(200)),
)
MOMENT = Kind(
    None,
    {
        InvalidInput: [
            datetime(2030, 1, 1),
            datetime(2030, 1, 1).date(),
            "2030-01-01T00:00:00Z",
            1.8e9,
            datetime.min.replace(tzinfo=timezone(timedelta(hours=1))),
        ]
    },
    (datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)),
)
DURATION = Kind(
    timedelta(hours=1),
    {InvalidInput: [None, 30, 1.5, "1h", timedelta(microseconds=-1), timedelta.min]},
    (timedelta(0), timedelta.max),
    (timedelta,),
)
POSITIVE_DURATION = Kind(
    DURATION.good,
    {InvalidInput: [*DURATION.refused[InvalidInput], timedelta(0)]},
    (timedelta.resolution, timedelta.max),
    (timedelta,),
)
SECONDS = Kind(
    60, {InvalidInput: ["1", -1, -0.5, math.nan, timedelta(seconds=-1)]}, (), (int, timedelta)
)
COUNT = Kind(
    1, {InvalidInput: [None, "1", 1.0, True, -1, -(2**70)]}, (0, sys.maxsize, 2**70), (int,)
)
POSITIVE = Kind(1, {InvalidInput: [*COUNT.refused[InvalidInput], 0]}, (sys.maxsize, 2**70), (int,))
TOKENS = Kind(1, {**COUNT.refused, LimitExceeded: [10**9 + 1]}, (0, 10**9))
POSITION = COUNT.or_none()
CURSOR = Kind(None, {InvalidInput: [7, "f" * 32, object()]})
SEQ = Kind(None, {InvalidInput: ["1", 1.0, True, -2]}, (-1, 0, 2**70), (int,))
SOUGHT = Kind("x", {InvalidInput: [None, 7, b"a", ""], LimitExceeded: ["x" * 1025]})
IDS = Kind([], {InvalidInput: [None, 7, "f" * 32, b"id", [7], [None]]})
FLAG = Kind(False, {InvalidInput: ["false", None]})
HOST_KEY = Kind(None, {InvalidInput: [7, "k" * 32, "ab" * 32, b"", bytes(31), bytes(33), [0] * 32]})
PATH = Kind(
    None,
    {
        InvalidInput: [None, 7, os.fsencode("a"), "", "a\0b", "a\ud800"],
        LimitExceeded: ["p" * 16_385],
    },
)

BY_PARAMETER = {
    "after": POSITION,
    "at": MOMENT,
    "attachments": Kind(
        (),
        {
            InvalidInput: [None, 7, "a", b"a", Attachment(b"x"), [b"x"], *zip(BAD_ATTACHMENTS)],
            LimitExceeded: list(zip(LONG_ATTACHMENTS)),
        },
        ([], ODD_ATTACHMENTS),
    ),
    "before": POSITION,
    "budget": POSITION,
    "clock": Kind(None, {InvalidInput: [7, datetime.now(UTC), datetime.now, lambda: 1.8e9]}),
    "concurrency": POSITIVE,
    "conversation": NAME,
    "conversations": Kind(["chat"], {InvalidInput: [None, 7, "chat", [7], [""]]}, ([],)),
    "cron": Kind(
        "0 9 * * 1",
        {
            InvalidInput: [None, 7, "", "daily", "61 * * * *", "0 0 31 2 *", *ODD_TEXT],
            LimitExceeded: ["*" * 257],
        },
    ),
    "cached_tokens": TOKENS,
    "input_tokens": TOKENS,
    "output_tokens": TOKENS,
    "model": NAME,
    "notes": META,
    "outputs": FLAG,
    "since": MOMENT,
    "data": Kind(
        None,
        {InvalidInput: [b"a", {1}, *NOT_JSON], LimitExceeded: [nested(200)]},
        (math.nan, "\udc80", [], nested(199)),
        (int,),
    ),
    "delay": DURATION.or_none(),
    "duration": DURATION._replace(good=timedelta(0)),
    "entries": Kind([], {InvalidInput: [None, 7, "id", b"id", [7], [None]]}),
    "error": Kind(
        "oops", {InvalidInput: [None, 7, b"a", KeyError]}, ("", "\0\udc80", KeyError()), (str,)
    ),
    "full": FLAG,
    "function": Kind(list, {InvalidInput: [None, 7, "print"]}),
    "handler": Kind(print, {InvalidInput: [None, 7, Awaited.read]}),
    "hidden": FLAG,
    "id": ID,
    "ids": ID,
    "idle_since": MOMENT,
    "keep": DURATION.or_none(),
    "if_revision": COUNT.or_none()._replace(good=None, odd=(None,), cuts=()),
    "key": NAME.or_none()._replace(good=None),
    "lease": POSITIVE_DURATION,
    "limit": COUNT,
    "limits": Kind(Limits(), {InvalidInput: [None, {}, Limits, Retention()]}),
    "load": Kind(None, {InvalidInput: [7, True, "all", Awaited.read]}, (bool,)),
    "max_attempts": POSITIVE,
    "message": VALUE,
    "meta": META,
    "name": NAME,
    "not_before": MOMENT,
    "once": FLAG._replace(odd=(True,)),
    "order": Kind("started", {InvalidInput: [None, 7, "newest", ["recent"]]}, ("recent",)),
    "owner": NAME,
    "path": PATH,
    "paused": FLAG,
    "per_owner": POSITIVE.or_none()._replace(good=None, odd=(2**70, None)),
    "position": COUNT,
    "priority": Kind(
        0, {InvalidInput: [None, "1", 1.0, True, 10_001, -(2**70)]}, (10_000, -10_000)
    ),
    "rate": Kind(
        None,
        {InvalidInput: [7, "1/s", (1,), (0, timedelta(1)), (1, 60), (1, timedelta())]},
        ((2**70, timedelta.max), None),
    ),
    "spend": FLAG,
    "tz": Kind(
        "UTC",
        {InvalidInput: [None, 7, "", "Mars/Olympus", "Europe", "/etc/passwd", *ODD_TEXT]},
        ("Asia/Kolkata",),
    ),
    "progress": Kind(lambda *_: None, {InvalidInput: [7, "bar"]}),
    "projection": Kind(None, {InvalidInput: [None, 7, print]}),
    "queue": NAME,
    "queues": Kind(
        ["default"],
        {InvalidInput: [None, 7, "gpu", [], [7], [""]], LimitExceeded: [["q"] * 101, ["q" * 257]]},
        (ODD_TEXT, list(map(str, range(100))), {"gpu"}),
    ),
    "read_only": FLAG,
    "ref": ID,
    "refs": Kind([], {InvalidInput: [None, 7, "id", b"id", [7], [None]]}),
    "shared": FLAG,
    "retention": Kind(Retention(), {InvalidInput: [None, timedelta(1), Retention, Limits()]}),
    "restore": IDS,
    "retract": IDS,
    "retry": Kind(None, {InvalidInput: [3, Retry, KeyError]}, (Retry(),)),
    "role": NAME,
    "scheduler": FLAG,
    "seal": Kind(None, {InvalidInput: [7, b"a", "", "1:zz", "\udc80", *ODD_TEXT]}),
    "source": NAME,
    "store": Kind(None, {InvalidInput: [None, "store.db"]}),
    "streams": Kind([], {InvalidInput: [None, 7, "id", b"id", [7], [None]]}),
    "submission_id": ID,
    "target": NAME,
    "text": Kind("text", {InvalidInput: [None, 7, b"a", ["a"]]}, ("", "\0\udc80")),
    "thread": NAME._replace(odd=tuple(text[:240] for text in ODD_TEXT)),
    "timeout": SECONDS,
    "title": Kind(
        "A chat",
        {InvalidInput: [7, b"a", "\udc80"], LimitExceeded: ["t" * 1025]},
        (None, "", "t" * 1024, *ODD_TEXT),
    ),
    "to": ID,
    "tool": NAME,
    "type": NAME,
    "topics": Kind((), {InvalidInput: [None, 7, "ebb.output.recorded", ["nope"], [7], [[]]]}),
    "until": POSITION,
    "url": Kind(
        None,
        {**PATH.refused, InvalidInput: [*PATH.refused[InvalidInput], ":memory:", "mysql://x/y"]},
    ),
    "value": VALUE,
    "values": Kind(
        None, {**PATH.refused, InvalidInput: [7, b"a", "", "bucket", "s3://", "ftp://x/y"]}
    ),
}

# Where a name means something else than it does in the table above.
BY_METHOD = {
    "attempt.spawn": {"timeout": POSITIVE_DURATION, "priority": BY_PARAMETER["priority"].or_none()},
    "queues.set": {"concurrency": POSITIVE.or_none()},
    "schedules.set": {
        "timeout": POSITIVE_DURATION,
        "message": Kind(
            "go",
            {
                InvalidInput: [None, 7, b"a", *NOT_JSON[:-1]],
                LimitExceeded: [nested(201), "x" * 32_768],
            },
            ("", [], "\0\udc80", nested(200)),
        ),
    },
    "attempt.wait_for": {"timeout": DURATION.or_none()._replace(odd=(None, timedelta.max))},
    "audit.history": {"newest": BY_PARAMETER["full"]},
    "audit.replay": {"conversation": NAME.or_none()},
    "audit.state_at": {"limit": COUNT.or_none()},
    "conversations.fork": {"before": ID.or_none()},
    "conversations.list": {"after": CURSOR, "owner": NAME.or_none()},
    "conversations.map": {"function": Kind(repr, {InvalidInput: [None, 7, Awaited.read]})},
    "conversations.search": {
        "text": SOUGHT,
        "after": CURSOR,
        "owner": NAME.or_none(),
        "conversation": NAME.or_none(),
    },
    "store.usage": {"until": MOMENT, "owner": NAME.or_none(), "conversation": NAME.or_none()},
    "conversations.retain": {"keep": POSITIVE_DURATION.or_none()},
    "conversations.update": {"owner": NAME.or_none()},
    "run.wait": {
        "position": POSITION._replace(good=0, odd=(None,)),
        "timeout": SECONDS._replace(good=0),
    },
    "streams.follow": {"after": SEQ},
    "streams.get_many": {"ids": IDS},
    "streams.read": {"after": SEQ},
    "submissions.admit": {"timeout": POSITIVE_DURATION},
    "submissions.counted_as": {
        "after": CURSOR,
        "count": Kind("behind", {InvalidInput: [None, 7, "", "queued", "'; --"]}, ("failed",)),
    },
    "submissions.expired": {"after": CURSOR},
    "submissions.get_many": {"ids": IDS},
    "submissions.list": {
        "after": CURSOR,
        "conversation": NAME.or_none(),
        "queue": NAME.or_none(),
        "state": Kind(None, {InvalidInput: [7, "", "done", ["failed"], "'; --"]}, ("failed",)),
    },
    "submissions.signal": {"value": SIGNAL},
    "submissions.runnable": {"after": CURSOR},
    "submissions.running": {"after": CURSOR},
    "submissions.unready": {"after": CURSOR},
    "store.rekey": {"key": HOST_KEY},
    "values.grep": {"text": SOUGHT},
    "values.grep_many": {"text": SOUGHT},
    "values.lines": {"start": POSITIVE, "count": COUNT},
    "writer.complete": {"message": VALUE.or_none()},
    "Limits": dict.fromkeys(vars(Limits()), COUNT),
    "Retry": {
        "on": Kind(
            (KeyError,),
            {
                InvalidInput: [None, "KeyError", KeyError(), [int]],
                LimitExceeded: [[KeyError] * 101],
            },
            (KeyError, [], [KeyError] * 100),
        ),
        "delay": Kind(None, {InvalidInput: [7, timedelta(1)]}),
        "first": DURATION,
        "factor": Kind(2, {InvalidInput: [None, "2", True, 0.5, 1001, math.nan]}, (1, 1000.0)),
        "longest": DURATION,
    },
    "Store": {"key": HOST_KEY},
    "Retention": {
        "outputs": DURATION.or_none(),
        "expire_over": COUNT,
        "finished_streams": DURATION,
        "abandoned_streams": POSITIVE_DURATION,
        "attachments": DURATION.or_none(),
        "conversations": POSITIVE_DURATION.or_none(),
    },
}
