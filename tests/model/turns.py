"""Whose turn it should be, and what the queues' limits should hold back."""

from dataclasses import dataclass, replace
from datetime import datetime
from itertools import product

from ebbstore import Queue
from tests.model.model import Model


@dataclass(frozen=True)
class Start:
    conversation: str
    queue: str
    named: tuple  # the queues in which it counts as a turn
    counts_until: datetime | None
    owners: frozenset  # all that its conversation has had since
    turn_of: frozenset  # whose turn it was: after a rebuild any of those, and nobody's if forgotten


class TurnModel(Model):
    def __init__(self, now):
        super().__init__(now)
        self.queues = {}  # by name, its settings and when they last changed
        self.starts = []  # every claim, in order

    def settings(self, queue):
        return self.queues.get(queue, [Queue(queue)])[0]

    def set_queue(self, queue):
        if queue != self.settings(queue.name):
            self.queues[queue.name] = queue, self.now
            for start in self._counting(queue.name) if queue.rate else ():
                if start.counts_until > (end := self.now + queue.rate[1]):
                    self.seen.add("a rate's period gets shorter")
                    self.starts[self.starts.index(start)] = replace(start, counts_until=end)

    def owner(self, submission):
        return self.conversations[submission.conversation].owner

    def _counting(self, queue):
        starts = [each for each in self.starts if each.queue == queue and each.counts_until]
        return [each for each in starts if each.counts_until > self.now]

    def held_by(self, submission):
        it, running = self.settings(submission.queue), self.where(state="running")
        owners = [self.owner(each) for each in running if each.queue == it.name]
        reached = {
            "paused": it.paused,
            "concurrency": it.concurrency and len(owners) >= it.concurrency,
            "rate": it.rate and len(self._counting(it.name)) >= it.rate[0],
            "per_owner": it.per_owner and owners.count(self.owner(submission)) >= it.per_owner,
        }
        return next((limit for limit, is_reached in reached.items() if is_reached), None)

    def next_of(self, runnable, queues, claimed):
        """`runnable` is oldest first. The id that the store `claimed` decides only a doubt."""
        runnable = [each for each in runnable if each.queue in queues]
        self.seen |= {f"{limit} holds one back" for limit in map(self.held_by, runnable) if limit}
        free = [each for each in runnable if not self.held_by(each)]
        surely, perhaps = {}, {}  # each owner's last turn in each queue
        for number, start in enumerate(self.starts):
            turn = dict.fromkeys(product(start.turn_of, start.named), number)
            perhaps |= turn
            surely |= turn if len(start.turn_of) == 1 else {}

        def urgency(submission):
            return max(each.priority for each in self.line(submission.conversation))

        urgent = [each for each in free if urgency(each) == max(map(urgency, free))]

        def first(served):
            ranked = sorted(urgent, key=lambda it: served.get((self.owner(it), it.queue), -1))
            return next((it for it in urgent if self.owner(it) == self.owner(ranked[0])), None)

        chosen = first(surely)
        for each in (each for each in urgent if each.id == claimed):
            own = {key: surely.get(key, -1) for key in product([self.owner(each)], queues)}
            if each is first(perhaps | own):
                chosen = each
        if chosen and urgent[0] is not free[0]:
            is_own = chosen.priority == urgency(chosen)
            self.seen.add("a priority goes first" if is_own else "urgent work hurries its line")
        if chosen and chosen is not urgent[0]:
            where = "its queue" if chosen.queue == urgent[0].queue else "another queue"
            self.seen.add(f"an owner's turn comes before older work in {where}")
        return chosen

    def time_held(self, submission):
        """Since it could have had another attempt, if its queue has had a limit since."""
        settings, changed = self.queues.get(submission.queue, (None, None))
        since = submission.runnable_at
        is_limited = settings and (settings != Queue(settings.name) or changed >= since)
        return self.now - (since if is_limited else self.now)

    def note_start(self, submission, named):
        rate = self.settings(submission.queue).rate
        until, owner = rate and self.now + rate[1], frozenset([self.owner(submission)])
        self.starts.append(
            Start(submission.conversation, submission.queue, named, until, owner, owner)
        )

    def note_owners(self):
        for number, start in enumerate(self.starts):
            if chat := self.conversations.get(start.conversation):
                self.starts[number] = replace(start, owners=start.owners | {chat.owner})

    def forget_turns(self, owner):
        """A turn that may have been another's stays in doubt."""
        self.starts = [
            replace(each, turn_of=frozenset()) if each.turn_of == {owner} else each
            for each in self.starts
        ]

    def rebuild(self):
        """The log has no claim of an erased conversation."""
        kept = [each for each in self.starts if each.conversation not in self.erased]
        if len(kept) < len(self.starts):
            self.seen.add("a rebuild forgets a claim")
        self.starts = [replace(each, turn_of=each.owners) for each in kept]

    def moments(self):
        ends = {each.counts_until for queue in self.queues for each in self._counting(queue)}
        return sorted({*super().moments(), *ends})
