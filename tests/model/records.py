"""What the model keeps."""

import json
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from ebbstore import Retention

GRACE = timedelta(seconds=60)
QUEUED_LIMIT = 4
SETTLED = ("completed", "failed", "aborted")


class Refused(Exception):
    """The store must raise one of the errors in `args`, and change nothing."""


def encoded(value):
    if not isinstance(value, str | bytes):
        value = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return value.encode() if isinstance(value, str) else value


@dataclass
class Share:
    value: object
    deadline: datetime | None = None
    holder: str | None = None
    pinned: bool = False
    removed: bool = False
    keep: timedelta | None = None  # counted anew when its holder settles
    moved: datetime | None = None  # the deadline since then. The ref keeps the first

    @property
    def due(self):
        return self.moved or self.deadline

    @cached_property
    def data(self):
        return encoded(self.value)

    @property
    def in_sidecar(self):
        return isinstance(self.value, bytes) or len(self.data) > 4096


@dataclass
class Entry:
    id: str
    conversation: str
    kind: str
    retention: Retention
    shares: list[Share] = field(default_factory=list)  # its value, then any attachments
    label: str | None = None  # the tool or the role
    key: str | None = None
    submission: str | None = None  # whose attempt wrote it
    state: str | None = None
    retracted: bool = False
    shown_by: list = field(default_factory=list)  # the turn, or None, of each hiding and restoring
    rewound: bool = False  # a rewind took its turn, and it has not been restored since
    copied: bool = False
    purpose: str | None = None  # of an output that is a step's, a signal's or a traceback
    unlisted: bool = False  # it never was on a timeline, so its id is made up
    # A submission's:
    attempts: int = 0
    max_attempts: int = 0
    spared: int = 0  # attempts that do not count
    priority: int = 0
    runnable_at: datetime | None = None  # after a requeue
    timeout: timedelta | None = None
    deadline: datetime | None = None
    lease: timedelta | None = None
    lease_until: datetime | None = None
    not_before: datetime | None = None
    abort_at: datetime | None = None
    host: str | None = None
    stream: str | None = None
    queue: str = "default"
    place: tuple = ()  # when it takes its place in line, and whether it does so on admission
    turn: int = 0  # orders the turns: given on admission, and anew at the end of a delay
    claims: int = 0
    wait: tuple | None = None  # the kind, the name and the end
    time_left: timedelta | None = None  # from a wait until the claim after it
    stream_before_wait: str | None = None
    parent: str | None = None
    retry_of: str | None = None
    traceback: str | None = None
    # A stream's:
    chunks: list = field(default_factory=list)  # a text, or a type with its data
    chunks_due: datetime | None = None  # None once they are removed
    abandoned_at: datetime | None = None  # by its last chunk, whatever lease keeps it live
    chunks_pinned: bool = False
    follows: str | None = None
    lost_chunks: bool | None = None  # known once its writer has learnt that it was interrupted

    @property
    def author(self):
        return self.id if self.kind == "submission" else self.submission

    @property
    def text(self):
        return "".join(chunk for chunk in self.chunks if isinstance(chunk, str))

    def hide(self, hidden=True, by=None):
        if hidden != self.retracted:
            self.retracted, self.rewound = hidden, self.rewound and hidden
            self.shown_by.append(by)

    def content(self):
        return self.kind, self.label, [share.value for share in self.shares]


@dataclass
class Claim:
    """What the holder of an attempt has done with it."""

    id: str
    number: int  # among the submission's claims, of which an attempt has one more for each wait
    follows: str | None
    stream: str | None = None
    has_waited: bool = False  # since it last asked for a stream
    suspended: bool = False
    names: set = field(default_factory=set)


@dataclass
class Chat:
    active_at: datetime
    settled_at: datetime  # when a submission last had an outcome
    keep: timedelta | None = None
    erase_at: datetime | None = None
    owner: str | None = None
    title: str | None = None
    meta: dict | None = None
    holds: set = field(default_factory=set)
    forked_from: set = field(default_factory=set)  # at any remove
    spawned_by: str | None = None
    retained: bool = False

    def postpone(self, since):
        self.erase_at = self.keep and since + self.keep
