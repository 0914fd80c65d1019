"""The owners whose shared queue the soak interrupts, and what the log must show of them."""

from collections import Counter
from datetime import datetime, timedelta

from ebbstore import Worker

QUEUE = "tenants"
TERMS = {"queue": QUEUE, "max_attempts": 1000, "timeout": timedelta(days=365)}
PERIOD = timedelta(seconds=20)
# So a victim's clock stays behind its leases' ends, and those behind the next victim's clock.
PERIODS, LEASE = 45, timedelta(minutes=20)
_ENDS = {"requeued", "released", "completed"}


def work(store, clock, note, operation, names, random):
    def handle(attempt):
        note("claimed", attempt.submission.conversation, attempt.submission.id, attempt.number)
        if attempt.number == 1 and random.random() < 0.3:
            attempt.requeue(spend=False)

    def send(owner):
        store.conversations.update(name := next(names), owner=owner)
        sent = store.submissions.admit(name, "go", priority=random.choice([0, 0, 0, 1]), **TERMS)
        note("admitted", name, sent.id)

    def one_period():
        limits = {"concurrency": random.choice([2, 3]), "per_owner": random.choice([1, 2])}
        limits["rate"] = random.choice([4, 12]), PERIOD
        # A claim need not see what is admitted in its own commit. The pause keeps the two apart.
        store.queues.set(QUEUE, **limits, paused=True)
        for owner in "flood", "flood", "flood", "ada", "bob":
            send(owner)
        store.queues.set(QUEUE, **limits)
        store.tick()
        worker.drain()  # beside the one that runs all the time
        clock.now += PERIOD

    store.schedules.set("each minute", "scheduled", "go", cron="* * * * *", **TERMS)
    if random.random() < 0.3:
        store.audit.rebuild()
    # The attempts of the last victim still have their slots.
    if attempt := store.submissions.claim("first", queues=[QUEUE], lease=LEASE):
        attempt.complete()
    store.submissions.reconcile()
    with Worker(store, handle, concurrency=6, queues=[QUEUE], lease=LEASE) as worker:
        for _ in range(PERIODS // 5):
            with operation():
                for _ in range(5):
                    one_period()


def finish(store):
    """Whatever was held back can still be done."""
    store.queues.set(QUEUE)
    while attempt := store.submissions.claim("last", queues=[QUEUE]):
        attempt.complete()


class _Queue:
    """Follows the log, and holds each claim to the limits and the turns of its moment."""

    def __init__(self):
        self.limits, self.owners, self.served = {}, {}, {}
        self.fresh, self.running, self.ours = {}, {}, {}  # by entry
        self.starts = []

    def hear(self, event):
        what, data = event.topic.rpartition(".")[2], event.data
        if event.topic == "ebb.queue.set":
            self.limits = data
        elif event.topic == "ebb.conversation.updated":
            self.owners[event.conversation] = data["owner"]
        elif what == "admitted" and data["queue"] == QUEUE:
            self.ours[data["entry"]] = it = (
                self.owners.get(event.conversation),
                data["priority"] or 0,
            )
            if event.conversation != "scheduled":
                self.fresh[data["entry"]] = it
        elif what == "claimed" and data["entry"] in self.ours:
            self._claimed(event, data["entry"])
        elif what in _ENDS:
            self.running.pop(data["entry"], None)

    def _claimed(self, event, entry):
        (owner, _), busy, at = self.ours[entry], Counter(self.running.values()), event.position
        concurrency, per_owner, rate = (
            self.limits.get(name) or float("inf") for name in ("concurrency", "per_owner", "rate")
        )
        self.starts = [each for each in self.starts if each > event.at - PERIOD]
        assert not self.limits.get("paused"), f"claim {at} was made in a pause"
        assert busy.total() < concurrency, f"claim {at} exceeded the concurrency"
        assert busy[owner] < per_owner, f"claim {at} exceeded its owner's limit"
        assert len(self.starts) < rate, f"claim {at} exceeded the rate"
        for other, (its_owner, _) in self.fresh.items():
            is_due = busy[its_owner] < per_owner and self._rank(other) < self._rank(entry)
            assert not is_due, f"claim {at} took the turn of submission {other}"
        self.fresh.pop(entry, None)
        self.running[entry], self.served[owner] = owner, at
        self.starts += [event.at] if self.limits.get("rate") else []

    def _rank(self, entry):
        owner, priority = self.ours[entry]
        return -priority, self.served.get(owner, 0), entry


def check(store):
    queue = _Queue()
    for event in store.audit.replay():
        queue.hear(event)
    due, admitted, fired, unsettled = None, 0, 0, 0
    for event in store.audit.replay("scheduled"):
        admitted += event.topic == "ebb.submission.admitted"
        unsettled += {"admitted": 1, "completed": -1}.get(event.topic.rpartition(".")[2], 0)
        assert unsettled <= 1, "a schedule's runs piled up"
        if event.topic == "ebb.schedule.fired":
            assert event.at >= due, "a schedule's time came twice"
            assert event.data["submission"] or unsettled, "a schedule skipped a time for nothing"
            fired += bool(event.data["submission"])
        if event.topic.startswith("ebb.schedule."):
            due = datetime.fromisoformat(event.data["due"])
            assert event.at < due <= event.at + timedelta(minutes=1), "a schedule lost its time"
    assert admitted == fired, "a schedule's run and its record came apart"
