"""What walks must reach, or their agreement with the model would prove little."""

from tests.model.records import SETTLED


def _past_deadline(m):
    return [s for s in m.shares() if s.deadline and s.deadline <= m.now and not m.is_expired(s)]


def _is_overdue(m, name):
    return (erase_at := m.conversations[name].erase_at) and erase_at <= m.now


DEEP_STATES = {
    "a pin holds a value": lambda m: any(s.pinned for s in _past_deadline(m)),
    "live work holds a value": lambda m: any(not s.pinned for s in _past_deadline(m)),
    "a pin came too late": lambda m: any(
        m.is_expired(s) and not s.removed for c in m.pinned for s in m.shares(conversation=c)
    ),
    "a pin holds chunks": lambda m: any(
        e.shares and e.chunks_due and e.chunks_due <= m.now for e in m.where(chunks_pinned=True)
    ),
    "shared bytes outlive an owner": lambda m: any(
        s.removed and s.data in m.sidecars() for s in m.shares()
    ),
    "an attachment was removed": lambda m: any(s.removed for e in m.where() for s in e.shares[1:]),
    "a retry has guests": lambda m: any(
        m.entries[e.host].attempts > 1 for e in m.where(state="joined")
    ),
    "a guest was aborted": lambda m: any(e.host for e in m.where(state="aborted")),
    "a guest shares an outcome": lambda m: any(e.host for e in m.where(state="completed")),
    "an abort was asked for in vain": lambda m: any(e.abort_at for e in m.where(state="completed")),
    "a lease has lapsed": lambda m: m.lapsed(),
    "a delay holds back a line": lambda m: any(
        e.not_before and e.not_before > m.now and len(m.line(e.conversation)) > 1
        for e in m.where(state="queued")
    ),
    "an attempt's stream was swept": lambda m: any(
        e.submission and e.chunks for e in m.where(state="interrupted", chunks_due=None)
    ),
    "a partial message expired": lambda m: any(s.removed for s in m.shares(kind="stream")),
    "a fork holds settled work": lambda m: any(
        e.conversation.startswith("fork") and e.state in SETTLED for e in m.where(kind="submission")
    ),
}
REFUSALS = {
    "Conflict",
    "Erased",
    "LeaseLost",
    "LimitExceeded",
    "NotFound",
    "Pinned",
    "StreamClosed",
    "batch",
}
UPKEEP = {"merging", "merging with a key", "setting a key", "changing a key", "removing a key"}
RUN_STATES = {
    "a wait holds a value": lambda m: any(
        m.where(id=s.holder, state="waiting") for s in _past_deadline(m) if not s.pinned
    ),
    "a wait holds back a line": lambda m: any(
        len(m.line(e.conversation)) > 1 for e in m.where(state="waiting")
    ),
    "a wait is over before any tick": lambda m: any(e.wait for e in m.runnable()),
    "a last attempt is resumed": lambda m: any(
        e.claims > e.attempts == e.max_attempts for e in m.where(state="running")
    ),
    "a stream follows one from before a wait": lambda m: any(
        e.follows and m.where(id=e.submission, stream_before_wait=e.follows) for e in m.where()
    ),
    "a delayed one was overtaken": lambda m: any(
        m.line(c) != m.unsettled(c) and len(m.line(c)) == len(m.unsettled(c))
        for c in m.conversations
    ),
    "another queue holds back a line": lambda m: any(
        len({e.queue for e in m.line(c)}) > 1 for c in m.conversations
    ),
    "a traceback expired": lambda m: any(s.removed for s in m.shares(purpose="traceback")),
    "a child was retried with its parent": lambda m: any(
        e.retry_of and e.parent for e in m.where()
    ),
    "a successor has a signal": lambda m: any(
        m.entries[e.submission].retry_of for e in m.where(purpose="signal")
    ),
}
RUN_RULES = {
    *("a step replays", "a successor replays a step", "a name was used twice", "StepInDoubt"),
    *("a signal wakes a run", "a signal is received", "a signal is repeated"),
    *("a second signal differs", "a signal comes after its timeout"),
    *("a wait times out", "a sleep ends", "a waiting run is aborted"),
    *("a run that must stop does not wait", "a wait could never end", "an outcome wakes a run"),
    *("a spawn replays", "an abort reaches a child", "ValueExpired", "a list has pages"),
}
CHAT_STATES = {
    "two holds": lambda m: any(len(chat.holds) > 1 for chat in m.conversations.values()),
    "a hold spares a chat": lambda m: any(_is_overdue(m, name) for name in m.pinned),
    "live work spares a chat": lambda m: any(
        _is_overdue(m, name) and m.unsettled(name) for name in m.conversations
    ),
    "a chat has its store's retention": lambda m: any(
        chat.keep and chat.keep == m.retention.conversations for chat in m.conversations.values()
    ),
    "a fork has its turns": lambda m: any(e.submission for e in m.where(copied=True)),
    "a message leaves out typed chunks": lambda m: any(
        e.shares and any(isinstance(chunk, tuple) for chunk in e.chunks) for e in m.where()
    ),
    "a follow-up was retried with its host": lambda m: any(
        e.retry_of for e in m.where(state="joined")
    ),
}
CHAT_RULES = {
    *("an owner comes late", "a sub-agent changes hands", "an owner's recent chats have pages"),
    *("a hold saves an owner", "a sub-agent goes with its owner", "a fork goes with its owner"),
    *("a receipt names a fork", "an idle chat is erased"),
    *("a stream spares a chat", "a parent spares a chat"),
    *("a rewind ends an attempt", "a rewind stops an earlier host"),
    *(f"a {cut} undoes what a turn hid or restored" for cut in ("fork", "rewind")),
    *(f"a {cut} keeps what an earlier turn wrote late" for cut in ("fork", "rewind")),
    *("a follower sees a change", "a follower sees a retraction"),
    *("a sidecar is paged and searched", "moving a waiting run"),
    *("moving into a bucket", "moving out of a bucket"),
}
SPOOL_STATES = {
    "an unready one holds back a line": lambda m: any(
        [each.state for each in m.line(c)[:2]] == ["unready", "queued"] for c in m.conversations
    ),
    "an unready one's delay is over": lambda m: any(
        e.place[0] <= m.now and not e.place[1] for e in m.where(state="unready")
    ),
    "a successor is unready": lambda m: any(e.retry_of for e in m.where(state="unready")),
    "one attachment of two has left the spool": lambda m: any(
        len({share.value in m.spooled() for share in e.shares[1:]}) > 1
        for e in m.where(state="unready")
    ),
}
SPOOL_RULES = {
    *("a tick makes one ready", "another's upload makes one ready"),
    *(f"reconciling makes one ready {how} a bucket" for how in ("with", "without")),
    *("joining stops at an unready one", "a subscriber comes after an erasure"),
}
TENANT_RULES = {
    *(f"{limit} holds one back" for limit in ("paused", "concurrency", "rate", "per_owner")),
    *(f"an owner's turn comes before older work in {q} queue" for q in ("its", "another")),
    *("a priority goes first", "urgent work hurries its line", "a child inherits a priority"),
    *("a limit moves a deadline", "a rate's period gets shorter", "a last attempt is not spent"),
    *("a time gives a run", "many times give one run", "a time is skipped"),
    *("a late run survives a new setting", "a schedule spares a chat", "a schedule is erased"),
    "a rebuild forgets a claim",
}
