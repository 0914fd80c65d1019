"""A walk that also has owners, holds, retention, rewinds, followers and moves."""

import re
from contextlib import closing
from functools import partial
from itertools import islice
from typing import ClassVar

import pytest

from ebbstore import Retention, ValueExpired
from tests.model.records import SETTLED
from tests.model.run_walk import RunWalk
from tests.model.walk import LARGE
from tests.model.walker import HOUR, MINUTE, Step

OWNERS = ["ada", "ada", "bob"]
LOG = "".join(f"{n}: é{'a' * (n % 5)}\n" for n in range(4000))


class ConversationWalk(RunWalk):
    FAMILIES: ClassVar = {
        **RunWalk.FAMILIES,
        "owning": {"update": 8, "spawn": 4, "list_chats": 2, "erase_owner": 2, "retain": 4},
        "talking": {"follow_up": 5, "attempt_record": 4, "compact_history": 3, "outcome": 3},
        "editing": {"rewind": 4, "fork": 5, "retry": 3, "pin": 2},
        "reading": {"follow": 6, "look": 4, "move": 1},
    }
    BATCHED: ClassVar = [*RunWalk.BATCHED, "update", "retain", "rewind"]
    RETENTIONS: ClassVar = [*RunWalk.RETENTIONS, Retention(outputs=MINUTE, conversations=HOUR)]
    VALUES: ClassVar = [*RunWalk.VALUES, LOG, LOG, "a\nba"]
    CHUNKS: ClassVar = [[LARGE], ["to", ("tool", {"n": 1}), "ken"], [("thought", "hm")]]

    def __init__(self, url, bucket, pick, new_url=lambda: None, **options):
        super().__init__(url, bucket, pick, **options)
        self.new_url = new_url
        self.followers = {}  # by conversation, a cursor and the last change to each entry

    def step(self, family):
        name = super().step(family)
        for erased in [each for each in self.names[1:] if each in self.model.erased]:
            self.names.remove(erased)  # or most steps would be refused
            self.names.append(f"new {next(self.serial)}")
        return name

    def _name(self):
        """Often one where an attempt has been at work."""
        busy = [each.submission.conversation for each in self.attempts[-1:]]
        return self.pick([super()._name(), *(n for n in busy if n not in self.model.erased)])

    def _helpers(self):
        return [f"helper {n} after {len(self.model.erased)}" for n in (1, 2)]

    def _hold(self):
        return self.pick(["default", "case 7"])

    def _chat(self):
        return self.pick([self._name(), self.pick([*self.model.conversations] or self.names)])

    def _turn(self, name):
        shown = self.model.where(conversation=name, kind="submission", retracted=False)
        return self.pick([None, *(each.id for each in shown[-2:])])

    def update(self):
        name, owner = self._chat(), {"owner": self.pick([*OWNERS, *OWNERS, None])}
        others = {"title": self.pick(["Tides", None]), "meta": self.pick([{"n": 1}, None])}
        changes = self.pick([owner, owner, others, owner | others])
        return Step(
            lambda: self.store.conversations.update(name, **changes),
            lambda m, _: m.update(name, changes),
        )

    def retain(self):
        name, keep = self._chat(), self.pick([MINUTE / 4, MINUTE, HOUR, None])
        return Step(
            lambda: self.store.conversations.retain(name, keep), lambda m, _: m.retain(name, keep)
        )

    def erase_owner(self):
        def predict(model, receipts):
            before = model.sidecars()
            sizes = [len(model.where(conversation=name)) for name in model.owned_by(owner)]
            assert model.erase_owner(owner) == [receipt.forks for receipt in receipts]
            assert sizes == [receipt.entries for receipt in receipts]
            assert len(before - model.sidecars()) == sum(receipt.values for receipt in receipts)

        owner = self.pick(OWNERS)
        return Step(lambda: self.store.conversations.erase_owner(owner), predict)

    def list_chats(self):
        model, owner = self.model, self.pick([*OWNERS, None])
        order, since = self.pick(["started", "recent"]), self.pick([None, None, model.now])
        expected = model.owned_by(owner) if owner else list(model.conversations)
        if since:
            expected = [n for n in expected if not (model.unsettled(n) or model.is_live(n))]
        if since or order == "recent":
            expected.sort(key=lambda name: model.conversations[name].active_at)
        found, wanted = [None], {"owner": owner, "order": order, "idle_since": since}
        while page := self.store.conversations.list(**wanted, after=found[-1], limit=1):
            found += page
        assert [each.id for each in found[1:]] == expected[:: -1 if order == "recent" else 1]
        if owner and order == "recent" and len(expected) > 1:
            model.seen.add("an owner's recent chats have pages")

    def follow_up(self):
        """A second message comes while the first is being answered, and may join it."""
        if not (attempt := self._attempt()):
            return self.admit()
        name, terms = attempt.submission.conversation, {"max_attempts": 3, "timeout": HOUR}
        admit = partial(self.store.submissions.admit, name, "and?", **terms)
        self._take(self._adding(admit, "admit", name, ["and?"], **terms))
        return self.pick([self.join, self.attempt_record])()

    def compact_history(self):
        """An attempt hides an entry that is not its own."""
        if not (attempt := self._attempt()):
            return None
        name, claim = attempt.submission.conversation, self.claims[attempt]
        shown = self.model.where(conversation=name, retracted=False)
        id = self.pick([e.id for e in shown if e.author != claim.id] or [claim.id])
        return Step(lambda: attempt.retract(id), lambda m, _: m.retract(name, id, True, claim))

    def rewind(self):
        if not (one := self._submission(lambda s: s.state not in SETTLED and not s.retracted)):
            return None
        name = self.pick([one.conversation] * 9 + [self._name()])
        return Step(
            lambda: self.store.conversations.rewind(name, to=one.id),
            lambda m, _: m.rewind(name, one.id),
        )

    def follow(self):
        """A follower drops out halfway, comes back, and then knows all that the model does."""
        model = self.model
        name = self.pick([n for n in self.followers if n not in model.erased] * 3 + [self._name()])
        if name in model.erased:
            return
        last = self.store.messages.append(name, "x", "so far").id  # or it would wait for ever
        model.add(last, name, "message", ["so far"], label="x")
        cursor, known = self.followers.get(name, (None, {}))
        for limit in (self.pick([1, 2, 3]), None):
            with closing(self.store.conversations.follow(name, after=cursor)) as changes:
                for change in islice(changes, 0 if last in known else limit):
                    if change.id in known:
                        model.seen.add(f"a follower sees {_KINDS[change.retracted]}")
                    cursor, known[change.id] = change.cursor, change
                    assert change.id in model.entries or change.retracted  # not a signal
                    if change.id == last:
                        break
        self.followers[name] = cursor, known
        shown = sorted((c for c in known.values() if not c.retracted), key=lambda c: c.position)
        expected = model.where(conversation=name, retracted=False)
        assert [(c.id, c.state, bool(c.ref)) for c in shown] == [
            (e.id, e.state, bool(e.shares)) for e in expected
        ]
        for change, entry in zip(shown, expected, strict=True):
            assert change.expired or not any(share.removed for share in entry.shares[:1])

    def look(self):
        listed = [e for e in self.model.where(retracted=False) if e.shares]
        if not (entry := self._likely(listed, lambda e: e.shares[0].value == LOG)):
            return
        timeline = self.store.conversations.timeline(entry.conversation, limit=1000)
        (ref,), values = (e.ref for e in timeline if e.id == entry.id), self.store.values
        data, start = entry.shares[0].data, self.pick([1, 2, 3999])
        text = self.pick(["aa", "é", "399"])
        if self.model.is_expired(entry.shares[0]):
            for call in (lambda: values.lines(ref, start, 3), lambda: values.grep(ref, text)):
                with pytest.raises(ValueExpired):
                    call()
            return
        lines = data.splitlines()[start - 1 : start + 2]
        for found, line in zip(values.lines(ref, start, 3), lines, strict=True):
            head, cut, _ = found.encode().partition(b"[... ")
            assert line.startswith(head) if len(line) > 4096 and cut else line == head
        offsets = [match.start() for match in islice(re.finditer(text.encode(), data), 20)]
        assert [(match.line, match.offset) for match in values.grep(ref, text, limit=20)] == [
            (1 + data.count(b"\n", 0, offset), offset) for offset in offsets
        ]
        if offsets and len(lines) > 1 and entry.shares[0].in_sidecar:
            self.model.seen.add("a sidecar is paged and searched")

    def move(self):
        """The walk goes on in a copy, whose values are in a bucket if they were not."""
        number, was_in_bucket = next(self.serial), bool(self.values)
        is_file = "://" not in self.url
        self.url = (is_file and self.new_url()) or str(self.folder / f"store {number}.db")
        self.values = None if was_in_bucket else (self.folder / f"bucket-{number}").as_uri()
        self.store.copy(self.url, values=self.values)
        self.store.close()
        self._start()
        self.model.rebuild()
        self.model.move(into_bucket=not was_in_bucket)
        if self.model.sidecars():
            self.upkeep.add("moving out of a bucket" if was_in_bucket else "moving into a bucket")
        if self.model.where(state="waiting"):
            self.upkeep.add("moving a waiting run")
        if is_file == ("://" in self.url):
            self.upkeep.add("moving to PostgreSQL" if is_file else "moving to SQLite")


_KINDS = {False: "a change", True: "a retraction"}
