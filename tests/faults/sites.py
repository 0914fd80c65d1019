"""One store, and the victims that use it one after another."""

import random
import shutil
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial

import pytest

from ebbstore import Conflict, NotFound, Store, WrongKey
from tests.faults import journal, tenants
from tests.faults.places import Place
from tests.faults.runs import Runs
from tests.faults.victims import SHARED, Victim, note, sealed_pages, wrapped_salt
from tests.support import START, Clock, drain, is_postgres, sql


class Site:
    def __init__(self, place, servers, rng):
        """A copy is made on one of `servers`, where None stands for SQLite."""
        self.place, self.servers, self.rng = place, servers, rng
        self.journal = place.folder / "journal"
        self.journal.touch()
        self.clock = Clock(START)
        self.key = rng.choice([None, rng.randbytes(32)])
        self.seal = None

    def open(self, place=None, **options):
        place, options = place or self.place, {"key": self.key, **options}
        return Store(place.url, values=place.values, clock=self.clock, scheduler=False, **options)

    def kill(self, killer, kind, name):
        """Returns what is true of this kill, for the report."""
        self.clock.advance(minutes=40)
        seed, survivors = self.rng.random(), []
        shared = self.rng.random() < 0.5 and kind != "rekey"  # which shuts out other users
        notes = journal.read_notes(self.journal)
        known, rotations = len(notes["key"]), len(notes["rotating"])
        target = kind == "copy" and Place(self.rng.choice(self.servers), self.rng.random() < 0.5)

        def work(status):
            place, rng = self.place, random.Random(seed)
            victim = Victim(self.open(), place.url, self.clock, self.journal, status, rng, name)
            getattr(victim, kind)(*((target.url, target.values) if target else ()))

        def survive():
            if shared:  # then nobody gets to recover the WAL on opening
                survivors.append(stack.enter_context(self.open()))

        with ExitStack() as stack:
            facts = killer.kill(work, self.place.url, survive)
            if kind == "rekey":
                self._find_key(journal.read_notes(self.journal)["key"][known:])
                self._check_rotation(journal.read_notes(self.journal)["rotating"][rotations:][-1:])
            for survivor in survivors:
                survivor.messages.append("survivor", "user", name)
            with self.open() as store:
                if target:
                    facts |= self._check_copy(store, target)
                store.messages.append("checker", "user", name)
                self._check(store)
        return facts | {"survivor": shared and "kills" in facts}

    def _find_key(self, noted):
        """The last that was acknowledged, or the one after it: one of them, and never both."""
        keys = {self.key}
        for text, is_acknowledged in noted:
            keys = {text and bytes.fromhex(text), *(() if is_acknowledged else keys)}
        working = []
        for key in keys:
            with suppress(WrongKey), self.open(key=key):
                working.append(key)
        (self.key,) = working

    def _check_rotation(self, last):
        """If the last rekey took effect, ticks finish it: no page is still sealed as it was."""
        with self.open() as store:
            drain(store)
        for salt, nonces in last:
            if salt != wrapped_salt(self.place.url):
                assert not {*nonces} & {*sealed_pages(self.place.url)}, "a key was not rotated"

    def _check(self, store):
        notes = journal.read_notes(self.journal)
        self.seal = journal.check(store, notes, self.clock(), self.place.files(), self.seal)

    def _check_copy(self, source, target):
        """It is whole, or else there is no sign of it, and another try makes it."""
        try:
            self.open(target, read_only=True).close()
        except NotFound:
            is_there = False
            assert [target.url] not in journal.read_notes(self.journal)["copied"], "a copy was lost"
            _require_no_trace(target)
            shutil.rmtree(target.folder / "bucket", ignore_errors=True)
            source.copy(target.url, values=target.values)
        else:
            is_there = True
            assert not list(target.folder.glob("bucket/*/unfinished")), "a copy seems unfinished"
            with pytest.raises(Conflict):
                source.copy(target.url, values=target.values)
        before = journal.read_notes(self.journal, until=("copying", target.url))
        with self.open(target) as copy:
            seal = journal.check(copy, before, self.clock(), target.files(), self.seal)
        assert source.audit.verify(seal).ok, "the copy is not the source at any moment"
        assert not target.strays(), "the copy has objects that it does not know of"
        assert not list(target.folder.glob(".*/copy")), "a killed copy's file was left"
        target.remove()
        return {"took effect": is_there}

    def finish(self):
        """All interrupted work can be finished, and leaves nothing behind."""
        self.clock.now += timedelta(days=1)
        notes = journal.read_notes(self.journal)
        with self.open() as store:
            store.submissions.reconcile()
            while attempt := store.submissions.claim("last"):
                attempt.complete()
            Runs(store, self.clock, partial(note, self.journal)).finish(notes)
            tenants.finish(store)
            drain(store)
            self._check(store)
            assert all(
                store.submissions.get(id).state == "completed" for _, id in notes["admitted"]
            )
            stats = store.stats()
            assert (stats.pending_bytes, stats.spooled_bytes, stats.chunk_bytes) == (0, 0, 0), stats
            assert not self.place.strays()
        self.place.remove()
        return sum(map(len, notes.values()))


def _require_no_trace(target):
    if is_postgres(target.url):
        assert not sql(target.url, "SELECT 1 FROM pg_namespace WHERE nspname = ?", target.schema)
    assert not list(target.folder.glob("store.db*")), "half a copy has its name"
    for file in target.files():
        assert SHARED[:40] not in file.read_bytes(), f"{file} is not sealed"
