"""What the store should do, in memory and with none of its code.

It keeps no queue, index or schedule: each answer is worked out from the list of entries.
Here are values, streams and expiry. Each of the other models adds to the one before.
"""

from ebbstore import (
    Conflict,
    Erased,
    LeaseLost,
    LimitExceeded,
    NotFound,
    Pinned,
    Retention,
    StreamClosed,
)
from tests.model.records import QUEUED_LIMIT, SETTLED, Chat, Entry, Refused, Share, encoded


class Model:
    def __init__(self, now):
        self.now = now
        self.retention = Retention()
        self.entries = {}
        self.conversations = {}
        self.erased = set()
        self.serial = 0
        self.seen = set()  # the rules that were applied, but leave no state to tell by

    @property
    def pinned(self):
        return {name for name, chat in self.conversations.items() if chat.holds}

    def next_number(self):
        self.serial += 1
        return self.serial

    def where(self, **wanted):
        found = list(self.entries.values())
        for name, value in wanted.items():
            found = [entry for entry in found if getattr(entry, name) == value]
        return found

    def shares(self, **wanted):
        return [share for entry in self.where(**wanted) for share in entry.shares]

    # Values

    def is_held(self, share):
        return share.pinned or bool(share.holder and self.is_unsettled(share.holder))

    def is_unsettled(self, id):
        return self.entries[id].state not in SETTLED

    def is_expired(self, share):
        due = share.due is not None and share.due <= self.now
        return share.removed or (due and not self.is_held(share))

    def sidecars(self):
        return {s.data for s in self.shares() if s.in_sidecar and not s.removed}

    def _share(self, entry, value, keep=None):
        expires = keep is not None and len(encoded(value)) > entry.retention.expire_over
        deadline, keep = (self.now + keep, keep) if expires else (None, None)
        pinned = entry.conversation in self.pinned
        return Share(value, deadline, entry.submission, pinned, keep=keep)

    def add(
        self, id, conversation, kind, values, *, keep=None, attempt=None, author=None, **fields
    ):
        """Returns the id that the caller must have been given."""
        if attempt and not self.owns(attempt) and (key := fields.get("key")):
            # With a bucket, a key is looked up before the write that checks the fence.
            taken = [Conflict] if self.where(conversation=conversation, key=key) else []
            raise Refused(LeaseLost, *taken, *([Erased] if conversation in self.erased else []))
        owner = self.owned(attempt).id if attempt else author
        self._writable(conversation)
        entry = Entry(id, conversation, kind, self.retention, submission=owner, **fields)
        if kind == "output" and keep is None:
            keep = self.retention.outputs
        entry.shares = [self._share(entry, value, keep) for value in values]
        for first in self.where(conversation=conversation, key=entry.key) if entry.key else ():
            if first.content() != entry.content():
                raise Refused(Conflict)
            return first.id
        if kind == "submission" and len(self.unsettled(conversation)) >= QUEUED_LIMIT:
            raise Refused(LimitExceeded)
        chat = self._begin(conversation)
        chat.active_at = self.now
        chat.postpone(self.now)
        self.entries[id] = entry
        return id

    # Conversations

    def _writable(self, conversation):
        if conversation in self.erased:
            raise Refused(Erased)

    def _begin(self, conversation):
        if conversation not in self.conversations:
            chat = Chat(self.now, self.now, self.retention.conversations)
            self.conversations[conversation], chat.retained = chat, bool(chat.keep)
            chat.postpone(self.now)
        return self.conversations[conversation]

    def retract(self, conversation, id, hide, attempt=None):
        if attempt:
            self.owned(attempt)
        self._writable(conversation)
        if not self.where(conversation=conversation, id=id):
            raise Refused(NotFound)
        self.entries[id].hide(hide, attempt and attempt.id)

    def pin(self, conversation, on, name):
        self._writable(conversation)
        if on:
            self._begin(conversation).holds.add(name)
        elif conversation in self.conversations:
            self.conversations[conversation].holds.discard(name)
        pinned = conversation in self.pinned
        for share in self.shares(conversation=conversation):
            share.pinned = pinned and not self.is_expired(share)
        for stream in self.where(conversation=conversation, kind="stream"):
            stream.chunks_pinned = pinned and not self.chunks_expired(stream)

    def erase(self, conversation):
        if conversation in self.pinned:
            raise Refused(Pinned)
        if conversation not in (*self.conversations, *self.erased):
            raise Refused(NotFound)
        self.erased.add(conversation)
        self.conversations.pop(conversation, None)
        self.entries = {id: e for id, e in self.entries.items() if e.conversation != conversation}

    # Streams

    def start_stream(self, id, conversation, attempt=None):
        if attempt:
            last = self.entries.get(attempt.stream)
            if attempt.has_waited and last and last.state in ("completed", "failed"):
                attempt.follows = last.id
            attempt.has_waited = False
            if self.owned(attempt).stream != attempt.follows:
                raise Refused(Conflict)
        self.add(id, conversation, "stream", [], attempt=attempt, state="streaming")
        self.entries[id].chunks_pinned = conversation in self.pinned
        self.append(id, [])
        if attempt:
            self.owned(attempt).stream = attempt.stream = id
            self.entries[id].follows = attempt.follows

    def _live(self, id):
        if id not in self.entries:
            raise Refused(Erased, StreamClosed)
        if self.entries[id].state != "streaming":
            raise Refused(StreamClosed)
        return self.entries[id]

    def append(self, id, chunks):
        for stream in self.where(id=id, state="interrupted", lost_chunks=None):
            stream.lost_chunks = bool(chunks)
        stream = self._live(id)
        stream.chunks += chunks
        stream.abandoned_at = self.now + stream.retention.abandoned_streams
        stream.chunks_due = max(stream.abandoned_at, stream.chunks_due or self.now)

    def end_stream(self, id, state, message=None):
        stream = self._live(id)
        stream.state, stream.chunks_due = state, self.now + stream.retention.finished_streams
        if state == "failed":
            self._keep_partial(stream)
        else:
            stream.shares = [self._share(stream, message or stream.text)]

    def _keep_partial(self, stream):
        if not stream.shares:
            stream.shares = [self._share(stream, stream.text, stream.retention.outputs)]

    def chunks_expired(self, stream):
        if stream.chunks_due is None:
            return True
        return bool(stream.shares) and not stream.chunks_pinned and stream.chunks_due <= self.now

    # Tick

    def tick(self):
        """How many values and streams expire."""
        self._ring()
        streams = 0
        for stream in self.where(kind="stream"):
            if stream.chunks_due and stream.chunks_due <= self.now:
                if stream.state == "streaming":
                    owner = self.entries.get(stream.submission)
                    if (
                        owner
                        and owner.lease_until + stream.retention.abandoned_streams / 4 > self.now
                    ):
                        window = self.now + stream.retention.abandoned_streams
                        stream.chunks_due = max(window, owner.lease_until)
                        continue
                    stream.state = "interrupted"
                self._keep_partial(stream)
                if self.chunks_expired(stream):
                    stream.chunks_due, streams = None, streams + 1
        values = [s for s in self.shares() if self.is_expired(s) and not s.removed]
        for share in values:
            share.removed = True
        return len(values), streams

    def next_due(self):
        values = [s.due for s in self.shares() if not s.removed and not self.is_held(s)]
        chunks = [e.chunks_due for e in self.entries.values() if not (e.chunks_pinned and e.shares)]
        alarms = [entry.not_before for entry in self.entries.values()]
        return min(filter(None, values + chunks + alarms), default=None)

    def moments(self):
        """The times to come at which some answer may change."""
        times = [share.due for share in self.shares()]
        for entry in self.entries.values():
            times.append(entry.chunks_due)
            if entry.state not in SETTLED:
                times += [entry.lease_until, entry.deadline, entry.not_before]
        return sorted({time for time in times if time and time > self.now})
