"""Holds a store and the model, compares them, and does the upkeep that changes no answer."""

import copy
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from itertools import count, cycle
from pathlib import Path
from typing import ClassVar, NamedTuple

import pytest

from ebbstore import AsyncStore, EbbstoreError, Limits, Retention, Store, WrongKey
from tests.model.awaited import Caller
from tests.model.compare import compare, compare_snapshots
from tests.model.records import QUEUED_LIMIT, Refused
from tests.model.schedules import ScheduleModel
from tests.model.subscriber import Subscriber
from tests.support import START, drain, sql

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
HOST_KEYS = [None, b"1" * 32, b"2" * 32]
# Steps that change no answer, and check their own.
READING = {"backup", "list_chats", "list_submissions", "look", "recall", "subscribe"}


class Step(NamedTuple):
    act: Callable  # on the store
    predict: Callable  # on the model, given what the store returned, or None if it refused


class Walker:
    FAMILIES: ClassVar = {}  # how often each step is taken, against the others of its family
    RETENTIONS: ClassVar = [
        Retention(outputs=HOUR, attachments=20 * MINUTE),
        Retention(),
        Retention(outputs=5 * MINUTE, attachments=timedelta(0), abandoned_streams=2 * MINUTE),
    ]

    def __init__(self, url, bucket, pick, awaited=False):
        """If `awaited`, every store that it opens is an AsyncStore."""
        self.pick = pick
        self.caller = Caller() if awaited else None
        self.subscriber = Subscriber()
        self.last_step = None
        self.folder = Path(tempfile.mkdtemp(prefix="ebb-model-"))
        self.url = url or str(self.folder / "store.db")
        self.values = (self.folder / "bucket").as_uri() if bucket else None
        self.model = ScheduleModel(START)
        self.claims = {}  # the model's, by attempt
        self.refusals = Counter()
        self.names = ["a", "b"]
        self.serial = count()
        self.seal = self.store = None
        self.past = []
        self.upkeep = set()  # what has been done that the model cannot see
        self.keys = cycle(HOST_KEYS[::-1] if bucket else HOST_KEYS)
        self.key = next(self.keys)
        self.reopen()

    def step(self, family):
        steps = [name for name, weight in self.FAMILIES[family].items() for _ in range(weight)]
        if step := getattr(self, name := self.pick(steps))():
            self._take(step)
        self.last_step = name
        return name

    def check(self):
        if self.last_step in READING:
            return
        if self.last_step != "advance":  # which writes nothing
            self._check_what_is_stored()
        compare(self.store, self.model)

    def _check_what_is_stored(self):
        verified = self.store.audit.verify(self.seal)
        assert verified.problems == ()
        self.seal = verified.seal
        changed = self.subscriber.catch_up(verified.events)
        self.subscriber.compare(self.model)
        erased = self.model.erased if "" in changed else set()
        # The others' views were compared before, and verify has just held them to the same events.
        compare_snapshots(self.store, self.model, changed - {""} | erased)
        for name in self.model.conversations:
            submissions = self.model.where(conversation=name, kind="submission")
            self.past.append((name, verified.events, [(s.id, s.state) for s in submissions]))

    def check_nothing_remains(self):
        """Only the erasures do, and the queues' settings."""
        for name, chat in self.model.conversations.items():
            for hold in chat.holds:
                self.store.conversations.unpin(name, hold)
            self.store.conversations.erase(name)
        for _ in range(2 if self.model.had_outage else 0):  # a failed upload is swept twice
            self.model.now += HOUR
            drain(self.store)
        for table in ("blobs", "parts", "segments"):
            assert sql(self.url, f"SELECT count(*) FROM {table}") == [(0,)], table
        settings = {e.position for e in self.store.audit.replay() if e.topic == "ebb.queue.set"}
        secrets = sql(self.url, "SELECT token, wrapped FROM secrets WHERE token > 0")
        keys = [(wrapped,) for token, wrapped in secrets if token not in settings]
        assert set(keys) <= {(bytes(60),)}
        assert sql(self.url, "SELECT event_count FROM pages") == [(1,)] * len(secrets)
        objects = self.folder.glob(f"{Path(self.values).name}/*/*") if self.values else ()
        assert {path.name for path in objects} <= {"marker"}

    def close(self):
        self.store.close()
        if self.caller:
            self.caller.close()
        shutil.rmtree(self.folder)

    def _take(self, step):
        try:
            result = step.act()
        except EbbstoreError as error:
            with pytest.raises(Refused) as expected:
                step.predict(self.model, None)
            assert isinstance(error, expected.value.args)
            self.refusals[expected.value.args[0].__name__] += 1
        else:
            step.predict(self.model, result)

    def reopen(self):
        """With other settings, as after a deploy. Attempts and writers die with their store."""
        if self.store:
            self.rekey()
            self.store.close()
        self._start()

    def _start(self):
        self.model.retention = self.pick(self.RETENTIONS)
        self.attempts, self.writers = [], []
        self.store = self._open(self.url, values=self.values, retention=self.model.retention)
        self.subscriber.move_to(self.store)

    def rekey(self):
        old, self.key = self.key, next(self.keys)
        self.store.rekey(self.key)
        with pytest.raises(WrongKey):
            self._open(self.url, values=self.values, key=old)
        self.upkeep.add(
            "changing a key" if old and self.key else "removing a key" if old else "setting a key"
        )

    def _open(self, url, **options):
        options = {"key": self.key, "limits": Limits(queued=QUEUED_LIMIT), **options}
        options |= {"clock": lambda: self.model.now, "scheduler": False}
        if self.caller:
            return self.caller.wrap(AsyncStore(url, **options)).__enter__()
        return Store(url, **options)

    def rebuild(self):
        self.store.audit.rebuild()
        self.model.rebuild()

    def compact(self):
        """With a new key, under which the live attempts and writers go on."""
        self.rekey()
        self.store.compact()

    def backup(self):
        path = self.folder / f"backup {next(self.serial)}"
        self.store.backup(path)
        (model := copy.copy(self.model)).move(into_bucket=False)
        with self._open(path, read_only=True) as copied:
            compare(copied, model)
            compare_snapshots(copied, model, {*model.conversations, *model.erased})
            assert copied.audit.verify(self.seal).problems == ()

    def recall(self):
        if past := [one for one in self.past if one[0] not in self.model.erased]:
            name, position, submissions = self.pick(past)
            then = self.store.audit.state_at(name, position)
            assert [(s.id, s.state) for s in then.submissions] == submissions
