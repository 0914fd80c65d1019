"""What the public API returns."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from ebbstore.domain.errors import EbbstoreError
from ebbstore.domain.refs import Meta, Ref, Value, ValueInput

T = TypeVar("T")
EntryKind: TypeAlias = Literal["submission", "message", "stream", "output"]
Purpose: TypeAlias = Literal["step", "signal", "traceback"]
PURPOSES = get_args(Purpose)
WaitKind: TypeAlias = Literal["signal", "sleep", "submission"]
ProblemKind: TypeAlias = Literal[
    "chain", "seal", "view", "missing", "corrupt", "orphan", "stray", "copy"
]
DEFAULT_QUEUE = "default"
QUESTION, ANSWER = "question", "answer"  # what an entry may repeat of its own turn

_new, _set = object.__new__, object.__setattr__


def assemble(cls: type[T], fields: dict[str, Any]) -> T:
    """Make a frozen dataclass from trusted fields, several times faster than its __init__."""
    made = _new(cls)
    _set(made, "__dict__", fields)
    return made


def amend(original: T, **changes: object) -> T:
    return assemble(type(original), original.__dict__ | changes)


class SubmissionState(StrEnum):
    UNREADY = "unready"
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    JOINED = "joined"
    COMPLETED = "completed"
    FAILED = "failed"
    ABORTED = "aborted"

    @property
    def settled(self) -> bool:
        return self in ("completed", "failed", "aborted")


class StreamState(StrEnum):
    STREAMING = "streaming"
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Output:
    id: str
    conversation: str
    tool: str
    ref: Ref
    at: datetime
    meta: Meta | None


@dataclass(frozen=True)
class Message:
    id: str
    conversation: str
    role: str
    ref: Ref
    at: datetime
    meta: Meta | None


@dataclass(frozen=True)
class Wait:
    """`name` is the signal's or the sleep's, or the awaited submission's id."""

    kind: WaitKind
    name: str
    until: datetime | None = None


@dataclass(frozen=True)
class Submission:
    """`position` is its place in the timeline, or 0 inside the batch that admits it.

    `waits` is empty unless it is waiting. `traceback` is the ref of a retracted output, which
    expires like any other. `retry_of` is the id of the submission that this one succeeds.
    """

    id: str
    conversation: str
    state: SubmissionState
    attempts: int
    max_attempts: int
    message: Ref
    attachments: tuple[Ref, ...]
    error: str | None
    meta: Meta | None
    stream_id: str | None
    joined_to: str | None
    lease_until: datetime | None
    deadline: datetime | None
    at: datetime
    position: int = field(default=0, compare=False)  # 0 inside the batch that admits it
    queue: str = DEFAULT_QUEUE
    not_before: datetime | None = None
    waits: tuple[Wait, ...] = ()
    parent: str | None = None
    retry_of: str | None = None
    traceback: Ref | None = None
    retry_error: str | None = None  # why it is queued for another attempt
    priority: int = 0

    @property
    def waiting_for(self) -> str | None:
        return self.waits[0].name if self.waits else None


@dataclass(frozen=True)
class Stream:
    """`message` is the result, or the partial text. An interrupted one gets it from the tick."""

    id: str
    conversation: str
    state: StreamState
    chunk_count: int
    message: Ref | None
    error: str | None
    meta: Meta | None
    at: datetime
    follows: str | None = None  # the stream of the same run before a wait
    parts: Ref | None = None  # what outlives its typed chunks, for `streams.parts`


@dataclass(frozen=True)
class Chunk:
    """`data` is a str if `type` is "text", and otherwise any JSON."""

    seq: int
    data: Any
    type: str = "text"


@dataclass(frozen=True)
class Entry:
    """A line of a timeline. `value` is the whole value or None, never a preview.

    `expires_at` is the value's deadline as it stands, which a run or a pause may have moved. It is
    None if there is none, and while a run, a pause or a pin holds the value.
    """

    position: int
    kind: EntryKind
    id: str
    at: datetime
    role: str | None
    tool: str | None
    meta: Meta | None
    ref: Ref | None
    expired: bool
    value: Value | None
    submission: str | None = None  # the turn: itself, or the one whose attempt wrote it
    expires_at: datetime | None = None
    retracted: bool = False
    purpose: Purpose | None = None  # of an output that the store recorded for a run
    attempt: int | None = None  # the number of the attempt that wrote it
    repeats: str | None = None  # see NewEntry
    notes: Meta | None = None
    redacted: bool = False  # so its value is a placeholder


@dataclass(frozen=True)
class Hit:
    """An entry that has a text, with the words around its first match. `cursor` orders hits."""

    conversation: str
    entry: Entry
    excerpt: str
    cursor: int = 0


@dataclass(frozen=True)
class NewEntry:
    """An entry for `conversations.append`: a message if it has a `role`, an output if a `tool`.

    A `hidden` one is retracted from the start. `expires_at` is an output's deadline, in place of
    `keep`. `repeats` says that a message holds the words of its turn's "question" or "answer", or
    of the submission or stream with that id. Retracting that one then hides this one too.
    """

    value: ValueInput
    role: str | None = None
    tool: str | None = None
    meta: Meta | None = None
    key: str | None = None
    at: datetime | None = None
    keep: timedelta | None = None
    expires_at: datetime | None = None
    hidden: bool = False
    repeats: str | None = None


@dataclass(frozen=True)
class Appended:
    """The entries of one `append`, and the conversation's revision `before` and after it."""

    entries: tuple[Entry, ...]
    before: int
    revision: int


@dataclass(frozen=True)
class Change(Entry):
    """An entry that is new or has changed, as it now stands. Go on after its `cursor`."""

    cursor: int = 0
    record: Submission | Stream | None = None

    @property
    def state(self) -> SubmissionState | StreamState | None:
        return self.record.state if self.record else None


@dataclass(frozen=True)
class Conversation:
    """`holds` are the names of its pins, and `erase_at` is when the tick erases it if idle."""

    id: str
    token: int
    started_at: datetime
    active_at: datetime
    entries: int
    unsettled: int
    pinned: bool
    owner: str | None = None
    title: str | None = None
    meta: Meta | None = field(default=None, hash=False)
    holds: tuple[str, ...] = ()
    erase_at: datetime | None = None
    spawned: bool = False  # a sub-agent's
    restores: int = 0  # grows when entries show again, which `entries` alone may not tell
    paused: bool = False
    retained: bool = False  # its retention has been set. With no `erase_at`, it is never erased
    revision: int = 0  # for `append`. It changes whenever a framework's history may have


@dataclass(frozen=True)
class ConversationState:
    """A conversation as it stood at a position. `expired` holds the ids of refs."""

    submissions: tuple[Submission, ...]
    messages: tuple[Message, ...]
    outputs: tuple[Output, ...]
    streams: tuple[Stream, ...]
    retracted: frozenset[str]
    expired: frozenset[str]
    pinned: bool
    more_after: int | None = None


@dataclass(frozen=True)
class LogEntry:
    """`conversation` is None for an erasure, which names only its token.

    `data` is the event's other fields as plain JSON, with `id` and `version`. Times are ISO 8601
    text, and durations are seconds.
    """

    position: int
    conversation: str | None
    topic: str
    at: datetime
    data: dict[str, Any]


@dataclass(frozen=True)
class Match:
    """One occurrence of a text. `line` counts from 1, and `offset` in the value's bytes from 0."""

    line: int
    offset: int
    excerpt: str


@dataclass(frozen=True)
class TickReport:
    values: int
    streams: int
    more: bool
    conversations: int = 0


@dataclass(frozen=True)
class ReconcileReport:
    requeued: int = 0
    failed: int = 0
    aborted: int = 0
    readied: int = 0
    errors: int = 0


@dataclass(frozen=True)
class Receipt:
    """What an erasure or a redaction removed. `shared` counts values that have another owner."""

    token: int
    position: int
    at: datetime
    events: int
    entries: int
    values: int
    value_bytes: int
    shared: int
    chunks: int
    pending: tuple[str, ...] = ()  # why some of the erased bytes have not been removed yet
    forks: tuple[str, ...] = ()  # the conversations that still hold copies of its entries
    calls_kept: int = 0  # of models, which stay in its owner's usage until `erase_owner`


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    detail: str
    position: int | None = None
    ref: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


@dataclass(frozen=True)
class Verification:
    """`values` were read and hashed, `expired` ones are rightly gone, `erased` counts events."""

    ok: bool
    problems: tuple[Problem, ...]
    seal: str
    events: int
    values: int
    expired: int
    erased: int
    redacted: int = 0  # events that a redaction has rewritten


@dataclass(frozen=True)
class QueueStats:
    """Each unsettled submission is in one count. `oldest` is the age of the first of them.

    `failed` counts the failures, including those that were retried. `held_by` is the limit that
    holds back runnable ones: "paused", "concurrency", "rate" or "per_owner".
    """

    name: str
    running: int = 0
    joined: int = 0
    runnable: int = 0
    behind: int = 0  # an earlier one of its conversation
    unready: int = 0
    waiting: int = 0
    delayed: int = 0
    retrying: int = 0  # after a requeue with a delay
    failed: int = 0
    oldest: timedelta | None = None
    held_by: str | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The unsettled, by whether they run and why not."""
        return {k: v for k, v in vars(self).items() if isinstance(v, int) and k != "failed"}

    @property
    def unsettled(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True)
class Space:
    """What takes the database's bytes. They add up to `Stats.file_bytes`.

    On SQLite, `free` includes the write-ahead log, so it can be most of a small store in use.
    """

    log: int
    values: int
    chunks: int
    views: int
    free: int


@dataclass(frozen=True)
class Stats:
    """`values` counts sidecars, equal ones once; `stored_bytes` is their size compressed.

    `spooled_bytes` wait for the bucket. `pending_bytes` are uploads in progress and deletions not
    yet done, in the bucket too. `file_bytes` leaves out the space reserved in the lock file.
    """

    events: int
    conversations: int
    values: int
    value_bytes: int
    stored_bytes: int
    spooled_bytes: int
    pending_bytes: int
    chunk_bytes: int
    file_bytes: int
    unready: int
    runnable: int
    running: int
    next_due: datetime | None
    queues: tuple[QueueStats, ...] = field(default=(), compare=False)  # ages differ by the moment
    space: Space = Space(0, 0, 0, 0, 0)


class StreamExpired(EbbstoreError):
    """The chunks are gone. The durable result is `stream.message`."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.stream = stream

    def __str__(self) -> str:
        return f"The chunks of stream {self.stream.id} have expired. Read its message instead."


class StreamBroken(EbbstoreError):
    """The stream failed or was interrupted, so its text is partial. `stream` says which."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.stream = stream

    def __str__(self) -> str:
        return f"Stream {self.stream.id} ended as {self.stream.state}, so its text is partial."
