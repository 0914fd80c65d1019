"""What whole conversations should do: owners, retention, forks and rewinds."""

from dataclasses import replace
from itertools import takewhile

from ebbstore import Conflict, NotFound, Pinned
from tests.model.records import SETTLED, Refused
from tests.model.runs import RunModel


class ConversationModel(RunModel):
    # Owners

    def update(self, name, changes):
        self._writable(name)
        chat = self._begin(name)
        before = chat.owner
        vars(chat).update(changes)
        if chat.owner != before:
            self._hand_down(name, before)
            self.note_owners()

    def _hand_down(self, source, before):
        owner = self.conversations[source].owner
        for name, heir in self.conversations.items():
            if heir.spawned_by == source and heir.owner in (None, before) and heir.owner != owner:
                self.seen.add("a sub-agent changes hands" if heir.owner else "an owner comes late")
            elif not (source in heir.forked_from and owner and not heir.owner):
                continue
            heir.owner = owner
            self._hand_down(name, before)

    def _inherit(self, source, name, is_new):
        giver, heir = self.conversations[source], self.conversations[name]
        heir.owner = heir.owner or giver.owner
        if is_new and giver.retained:
            heir.keep, heir.retained = giver.keep, True
            heir.postpone(self.now)
        return heir

    def admit(self, id, conversation, values, **fields):
        is_new = conversation not in self.conversations
        is_first = not self.where(conversation=conversation)
        parent = self.entries.get(fields.get("parent"))
        if parent and is_first and not is_new:
            owners = {self.owner(parent), self.conversations[conversation].owner}
            if len(owners - {None}) > 1:
                raise Refused(Conflict)
        first = super().admit(id, conversation, values, **fields)
        if is_first and fields.get("parent"):
            source = self.entries[fields["parent"]].conversation
            self._inherit(source, conversation, is_new).spawned_by = source
        return first

    def owned_by(self, owner):
        return [name for name, chat in self.conversations.items() if chat.owner == owner]

    def forks_of(self, source):
        return tuple(n for n, chat in self.conversations.items() if source in chat.forked_from)

    def erase_owner(self, owner):
        """The forks that outlive each."""
        names = self.owned_by(owner)
        if self.pinned & set(names):
            self.seen.add("a hold saves an owner")
            raise Refused(Pinned)
        for name in names:
            if self.conversations[name].spawned_by in names:
                self.seen.add("a sub-agent goes with its owner")
            if self.conversations[name].forked_from & set(names):
                self.seen.add("a fork goes with its owner")
            self.erase(name)
        self.forget_turns(owner)
        return [self.forks_of(name) for name in names]

    # Retention

    def retain(self, name, keep):
        self._writable(name)
        chat = self._begin(name)
        chat.keep, chat.retained = keep, True
        chat.postpone(max(chat.active_at, chat.settled_at))

    def deadlines(self):
        return {
            name: chat.erase_at
            for name, chat in self.conversations.items()
            if chat.erase_at and not chat.holds and not self.unsettled(name)
        }

    def is_streaming(self, name):
        return bool(self.where(conversation=name, state="streaming"))

    def is_live(self, name):
        return self.is_streaming(name)

    def _is_awaited(self, name):
        parents = {self.latest(e.parent) for e in self.where(conversation=name) if e.parent}
        return any(id in self.entries and self.is_unsettled(id) for id in parents)

    def tick(self):
        expired = super().tick()
        for name in [name for name, due in self.deadlines().items() if due <= self.now]:
            if self.is_live(name) or self._is_awaited(name):
                live = "stream" if self.is_streaming(name) else "schedule"
                self.seen.add(f"a {live if self.is_live(name) else 'parent'} spares a chat")
                self.conversations[name].postpone(self.now)
            else:
                self.seen.add("an idle chat is erased")
                self.erase(name)
        return expired

    def next_due(self):
        return min(filter(None, [super().next_due(), *self.deadlines().values()]), default=None)

    def moments(self):
        ends = {chat.erase_at for chat in self.conversations.values() if chat.erase_at}
        return sorted({*super().moments(), *(end for end in ends if end > self.now)})

    # Turns

    def _from_turn(self, name, id):
        """The ids of that turn and the later ones."""
        if not self.where(id=id, conversation=name):
            raise Refused(NotFound)
        self._ring(conversation=name, attempts=0)
        admitted = self.where(conversation=name, kind="submission")
        return {each.id for each in admitted if each.turn >= self.entries[id].turn}

    def _without(self, name, turns, first, doing):
        """What would show without these turns, and without what no turn wrote after `first`."""
        kept, is_past = [], False
        for entry in self.where(conversation=name):
            is_past = is_past or entry.id == first
            undone = len(list(takewhile(turns.__contains__, reversed(entry.shown_by))))
            if entry.author in turns if entry.author else is_past:
                continue
            if undone % 2:
                self.seen.add(f"a {doing} undoes what a turn hid or restored")
            if entry.retracted == undone % 2:
                kept.append(entry.id)
                if is_past:
                    self.seen.add(f"a {doing} keeps what an earlier turn wrote late")
        return kept

    def rewind(self, name, to):
        self._writable(name)
        turns = self._from_turn(name, to)
        if self.entries[to].rewound:
            return
        kept, is_past = self._without(name, turns, to, "rewind"), False
        for entry in self.where(conversation=name):
            is_past = is_past or entry.id == to
            is_taken = entry.author in turns if entry.author else is_past
            entry.hide(entry.id not in kept, None if is_taken else to)
            entry.rewound = entry.rewound or entry.id in turns
        for submission in self.unsettled(name):
            if submission.id in turns and submission.state not in SETTLED:
                self._cancel(self.entries.get(submission.host, submission), turns)

    def _cancel(self, run, turns):
        if run.id not in turns:
            self.seen.add("a rewind stops an earlier host")
            self._stop(run)
            return
        if run.state == "running":
            self.seen.add("a rewind ends an attempt")
        self._interrupt(run)
        self._settle(run, "aborted")
        self._stop_children(run)

    def fork(self, source, target, last, before, new_ids):
        """`last` is the id of the last entry to copy, or None for all."""
        self._writable(source)
        if source not in self.conversations:
            raise Refused(NotFound)
        for stream in self.where(conversation=source, state="interrupted"):
            self._keep_partial(stream)
        self._writable(target)
        if target in self.conversations:
            raise Refused(Conflict)
        turns = self._from_turn(source, before) if before else set()
        turns |= {each.id for each in self.unsettled(source)}
        kept, copied = self._without(source, turns, before, "fork"), []
        for entry in self.where(conversation=source):
            if entry.id in kept and entry.state != "streaming":
                copied.append(entry)
            if entry.id == last:
                break
        self._begin(target).forked_from = {source, *self.conversations[source].forked_from}
        self._inherit(source, target, True)
        renamed = dict(zip((entry.id for entry in copied), new_ids, strict=True))
        for entry in copied:
            self.entries[renamed[entry.id]] = replace(
                entry,
                id=renamed[entry.id],
                conversation=target,
                shares=[
                    replace(
                        s, holder=None, pinned=False, deadline=s.deadline if s.removed else s.due
                    )
                    for s in entry.shares
                ],
                key=None,
                submission=renamed.get(entry.submission),
                retracted=False,
                shown_by=[],
                rewound=False,
                turn=self.next_number(),
                host=renamed.get(entry.host),
                follows=renamed.get(entry.follows),
                chunks_due=None,
                copied=True,
                parent=None,
                retry_of=None,
                traceback=None,
            )
