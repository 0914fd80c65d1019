"""Takes a store and the model through the same steps. `pick` makes every choice."""

import copy
import io
from collections import Counter
from datetime import timedelta
from typing import ClassVar

import pytest

from ebbstore import Attachment, EbbstoreError, NotFound
from tests.model.records import Refused
from tests.model.walker import DAY, HOUR, MINUTE, Step, Walker
from tests.support import drain, sql

# Few, so that owners often share one, across kinds too.
LARGE = "a" * 32769
VALUES = [LARGE, "hello", LARGE.encode(), {"rows": ["é" * 3] * 4000}, "b" * 32768, LARGE, b"", [1]]
FILES = [(), (LARGE.encode(),), (), (b"png", b"png"), (b"png", LARGE.encode())]
KEYS = [None, None, None, "k"]
_UNDER_WAY = ("unready", "running", "joined", "waiting")


class _Abandoned(Exception):
    pass


class Walk(Walker):
    VALUES: ClassVar = VALUES
    CHUNKS: ClassVar = [[LARGE], ["to", "", "ken"], ["🙂"]]
    FAMILIES: ClassVar = {
        "writing": {"record": 3, "admit": 6, "batch": 3, "retract": 1},
        "working": {"claim": 4, "attempt_record": 2, "attempt_stream": 2, "join": 2, "renew": 1},
        "ending": {"outcome": 4, "abort": 2, "abort_all": 1, "reconcile": 4},
        "streaming": {"start_stream": 1, "append": 4, "end_stream": 1},
        "waiting": {"advance": 7, "tick": 4},
        "managing": {"pin": 3, "fork": 2, "erase": 1},
        "maintaining": {"reopen": 1, "rebuild": 1, "backup": 1, "compact": 1, "recall": 1},
    }
    BATCHED: ClassVar = ["record", "admit", "attempt_record", "outcome", "abort", "retract", "pin"]

    def _name(self):
        return self.pick(self.names[::-1][:3] * 3 + self.names)

    def _likely(self, everything, is_live):
        """Mostly a live one, because steps on dead ones lead nowhere."""
        live = [one for one in everything if is_live(one)]
        return self.pick(live * 6 + everything[-2:]) if everything else None

    def _attempt(self):
        def owns(attempt):
            return self.model.owns(self.claims[attempt])

        if not any(map(owns, self.attempts)):
            self.claim()
        return self._likely(self.attempts, owns)

    def _writer(self):
        return self._likely(self.writers, lambda w: self.model.where(id=w.id, state="streaming"))

    def _terms(self):
        return {
            "key": self.pick(KEYS),
            "max_attempts": self.pick([3, 2, 1]),
            "timeout": self.pick([DAY, 5 * MINUTE]),
        }

    def _queues(self):
        return ["default"]

    def _hold(self):
        return "default"

    def _turn(self, name):
        """Where to cut a fork."""
        return

    def _failure(self, attempt):
        return Step(lambda: attempt.fail("no"), lambda m, _: m.fail(self.claims[attempt]))

    def _adding(self, act, command, *args, **fields):
        stand_in = f"refused {next(self.serial)}"

        def predict(model, record):
            first = getattr(model, command)(record.id if record else stand_in, *args, **fields)
            assert record is None or record.id == first

        return Step(act, predict)

    # Steps that may be part of a batch

    def record(self, attempt=None):
        name = attempt.submission.conversation if attempt else self._name()
        value, key = self.pick(self.VALUES), self.pick(KEYS)
        kind, keep = self.pick([("output", None), ("output", MINUTE), ("message", None)])

        def act():
            given = io.BytesIO(value) if isinstance(value, bytes) else value
            if kind == "message" and attempt:
                return attempt.append("x", given, key=key)
            if kind == "message":
                return self.store.messages.append(name, "x", given, key=key)
            if attempt:
                return attempt.record(given, tool="x", key=key, keep=keep)
            return self.store.outputs.record(name, given, tool="x", key=key, keep=keep)

        fields = {"label": "x", "key": key, "keep": keep, "attempt": self.claims.get(attempt)}
        return self._adding(act, "add", name, kind, [value], **fields)

    def attempt_record(self):
        return self.record(self._attempt())

    def admit(self):
        name, message, files = self._name(), self.pick(VALUES[:2]), self.pick(FILES)
        options = self._terms()

        def act():
            attachments = list(map(Attachment, files))
            return self.store.submissions.admit(name, message, attachments=attachments, **options)

        return self._adding(act, "admit", name, [message, *files], **options)

    def outcome(self):
        if not (attempt := self._attempt()):
            return None
        handle, delay = self.claims.get(attempt), self.pick([None, MINUTE])
        steps = {
            "requeue": Step(lambda: attempt.requeue(delay), lambda m, _: m.requeue(handle, delay)),
            "complete": Step(attempt.complete, lambda m, _: m.complete(handle)),
            "fail": self._failure(attempt),
        }
        return steps[self.pick(list(steps))]

    def abort(self):
        submissions = self.model.where(kind="submission")
        if not (one := self._likely(submissions, lambda s: s.state in _UNDER_WAY)):
            return None
        return Step(lambda: self.store.submissions.abort(one.id), lambda m, _: m.abort(one.id))

    def abort_all(self):
        name = self._name()
        return Step(lambda: self.store.conversations.abort(name), lambda m, _: m.abort_all(name))

    def retract(self):
        if not (listed := self.model.where(unlisted=False)):
            return None
        entry, attempt = self.pick(listed), self.pick([None, *self.attempts[-1:]])
        call = self.pick(["retract", "restore"])
        if call == "restore":
            entry = self.pick([entry, *self.model.where(retracted=True, unlisted=False)])
        id, hide = entry.id, call == "retract"
        if attempt:
            return Step(
                lambda: getattr(attempt, call)(id),
                lambda m, _: m.retract(
                    attempt.submission.conversation, id, hide, self.claims.get(attempt)
                ),
            )
        return Step(
            lambda: getattr(self.store.conversations, call)(entry.conversation, id),
            lambda m, _: m.retract(entry.conversation, id, hide),
        )

    def pin(self):
        name = self.pick([*sorted(self.model.pinned), self._name()])
        pinned = self.pick([name not in self.model.pinned] * 3 + [name in self.model.pinned])
        call = self.store.conversations.pin if pinned else self.store.conversations.unpin
        hold = self._hold()
        return Step(lambda: call(name, hold), lambda m, _: m.pin(name, pinned, hold))

    def batch(self):
        steps = [getattr(self, self.pick(self.BATCHED))() for _ in range(self.pick([2, 3]))]
        steps, abandon = list(filter(None, steps)), self.pick([False, False, False, True])
        try:
            with self.store.batch():
                results = [step.act() for step in steps]
                if abandon:
                    raise _Abandoned
        except _Abandoned:
            self.refusals["abandoned batch"] += 1
        except EbbstoreError:
            trial = copy.deepcopy(self.model)
            with pytest.raises(Refused):
                for step in steps:
                    step.predict(trial, None)
            self.refusals["batch"] += 1
        else:
            for step, result in zip(steps, results, strict=True):
                step.predict(self.model, result)

    # Steps that act at once

    def claim(self):
        lease, queues = self.pick([MINUTE / 2, 10 * MINUTE]), self._queues()
        attempt = self.store.submissions.claim("worker", lease=lease, queues=queues)
        claim = self.model.claim(lease, queues, attempt and attempt.submission.id)
        assert (attempt and attempt.submission.id) == (claim and claim.id)
        if attempt:
            self.claims[attempt] = claim
            assert attempt.number == self.model.entries[claim.id].attempts
            line = self.model.line(attempt.submission.conversation)
            assert [s.id for s in attempt.joined] == [s.id for s in line if s.host == claim.id]
            self.attempts.append(attempt)

    def renew(self):
        def predict(model, _):
            assert model.renew(self.claims.get(attempt)) == attempt.abort_requested

        return (attempt := self._attempt()) and Step(attempt.renew, predict)

    def join(self):
        def predict(model, guests):
            assert model.join(self.claims.get(attempt)) == [guest.id for guest in guests]

        return (attempt := self._attempt()) and Step(attempt.join, predict)

    def reconcile(self):
        report, states = self.store.submissions.reconcile(), Counter(self.model.reconcile())
        if readied := self.model.upload(self.model.spooled()):
            self.model.seen.add(
                f"reconciling makes one ready {'with' if self.values else 'without'} a bucket"
            )
        assert report.readied == readied
        assert (report.requeued, report.failed, report.aborted, report.errors) == (
            *(states[state] for state in ("queued", "failed", "aborted")),
            0,
        )

    def start_stream(self, attempt=None):
        name = attempt.submission.conversation if attempt else self._name()

        def predict(model, writer):
            model.start_stream(writer and writer.id, name, self.claims.get(attempt))
            self.writers.append(writer)
            if self.pick([True, True, False]):
                self._take(self.append(writer))

        return Step(attempt.stream if attempt else lambda: self.store.streams.start(name), predict)

    def attempt_stream(self):
        return self.start_stream(self._attempt())

    def append(self, writer=None):
        writer, chunks = writer or self._writer(), self.pick(self.CHUNKS)

        def act():
            for chunk in chunks:
                writer.append(chunk) if isinstance(chunk, str) else writer.emit(*chunk)
            writer.flush()

        return writer and Step(act, lambda m, _: m.append(writer.id, chunks))

    def end_stream(self):
        writer = self._writer()
        state, message = self.pick([("failed", None), ("completed", None), ("completed", LARGE)])
        return writer and Step(
            lambda: writer.fail("no") if state == "failed" else writer.complete(message),
            lambda m, _: m.end_stream(writer.id, state, message),
        )

    def advance(self):
        """To the very instant of a deadline, or to the one before."""
        moments = self.model.moments() or [self.model.now + HOUR]
        moment = self.pick(moments[:2] * 2 + moments[:6])
        self.model.now = moment - self.pick([0, 0, 0, 1]) * timedelta.resolution

    def tick(self):
        before = sql(self.url, "SELECT count(*) FROM pages")
        expired, get = drain(self.store), self.store.submissions.get
        found = sorted(
            self.store.schedules.list(), key=lambda s: get(s.last).position if s.last else 0
        )
        self.model.fired = {each.name: each.last for each in found}
        assert expired == self.model.tick()
        if sql(self.url, "SELECT count(*) FROM pages") < before:
            self.upkeep.add("merging with a key" if self.key else "merging")

    def fork(self):
        source, target = self._name(), self.pick([f"fork {next(self.serial)}"] * 4 + self.names[:2])
        last = self.pick([None, *self.store.conversations.timeline(source)[-2:]])

        def predict(model, _):
            ids = [entry.id for entry in self.store.conversations.timeline(target, limit=1000)]
            model.fork(source, target, last and last.id, before, ids)
            self.names.insert(self.pick([0, len(self.names)]), target)

        cut = {"until": last and last.position, "before": (before := self._turn(source))}
        return Step(lambda: self.store.conversations.fork(source, target, **cut), predict)

    def erase(self):
        name = self.pick(self.names)
        lines = self.store.conversations.timeline(name)

        def predict(model, receipt):
            before = model.sidecars()
            model.erase(name)
            assert receipt.values == len(before - model.sidecars())
            assert receipt.forks == model.forks_of(name)
            if receipt.forks:
                model.seen.add("a receipt names a fork")
            assert list(self.store.audit.replay(name)) in ([], self._erasure(receipt))
            for ref in (line.ref for line in lines if line.ref):
                with pytest.raises(NotFound):
                    self.store.values.read(ref)
            self.names.remove(name)
            self.names = [name, *self.names, f"new {next(self.serial)}"]

        return Step(lambda: self.store.conversations.erase(name), predict)

    def _erasure(self, receipt):
        return list(self.store.audit.replay(after=receipt.position - 1, until=receipt.position))
