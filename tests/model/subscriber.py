"""Stays subscribed through a whole walk, and knows nothing but the events that it was given."""

from itertools import islice

from ebbstore import events

_STATES = {
    events.SubmissionReadied: "queued",
    events.SubmissionClaimed: "running",
    events.SubmissionJoined: "joined",
    events.SubmissionRequeued: "queued",
    events.SubmissionSuspended: "waiting",
    events.SubmissionWoken: "queued",
    events.SubmissionCompleted: "completed",
    events.SubmissionFailed: "failed",
    events.SubmissionAborted: "aborted",
    events.StreamStarted: "streaming",
    events.StreamCompleted: "completed",
    events.StreamFailed: "failed",
    events.StreamInterrupted: "interrupted",
}


class Subscriber:
    def __init__(self):
        self.heard = {}  # by position, less what an erasure has told it to forget
        self._position, self._subscription = 0, None

    def move_to(self, store):
        """The store that it was subscribed to has closed."""
        assert next(self._subscription or iter(()), None) is None
        self._subscription = store.subscribe(after=self._position)

    def catch_up(self, end):
        """Returns the conversations that had events, with "" for an erasure or a queue."""
        names = set()
        while self._position < end:
            event, tracking = next(self._subscription)
            assert self._position < tracking.notification_id <= end
            self._position = tracking.notification_id
            if isinstance(event, events.ConversationErased):
                self.heard = {p: e for p, e in self.heard.items() if e.token != event.token}
            self.heard[self._position] = event
            names.add(event.conversation)
        return names

    def compare(self, model):
        entries, chats = {}, {}
        for event in self.heard.values():
            if not isinstance(event, events.ConversationErased | events.QueueSet):
                _apply(event, entries, chats.setdefault(event.conversation, [None, None, set()]))
        assert chats == {n: [c.owner, c.title, c.holds] for n, c in model.conversations.items()}
        assert len(entries) == len(model.entries)
        for entry in model.where(unlisted=False):
            is_removed = any(share.removed for share in entry.shares)
            expected = {"state": entry.state, "hidden": entry.retracted, "removed": is_removed}
            assert entries[entry.id] == expected, entry.id

    def compare_late(self, store, after, topics):
        """One who subscribes later is given the same, whatever was done to the log since."""
        expected = [(e, p) for p, e in self.heard.items() if p > after and e.TOPIC in topics]
        with store.subscribe(after=after, topics=topics) as late:
            assert [(e, t.notification_id) for e, t in islice(late, len(expected))] == expected
        assert next(late, None) is None


def _apply(event, entries, chat):
    if isinstance(event, events.EntryAdded):
        entries[event.originator_id] = {"state": None, "hidden": False, "removed": False}
    entry = entries.get(event.originator_id)
    match event:
        case events.SubmissionAdmitted():
            entry["state"] = "queued" if event.ready else "unready"
        case _ if type(event) in _STATES:
            entry["state"] = _STATES[type(event)]
        case events.ExpiryEvent():
            entry["removed"] = True
        case events.EntriesRetracted() | events.EntriesRestored():
            for id in event.ids:
                entries[id]["hidden"] = isinstance(event, events.EntriesRetracted)
        case events.ConversationUpdated():
            chat[:2] = event.owner, event.title
        case events.ConversationPinned():
            chat[2].add(event.name)
        case events.ConversationUnpinned():
            chat[2].remove(event.name)
