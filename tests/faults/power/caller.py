"""A workload's side of the recording: it opens stores, and says what has been acknowledged."""

import json
import os
from pathlib import Path
from random import Random

from ebbstore import Store
from tests.faults.power.contents import contents
from tests.support import Clock, sql


class Caller:
    def __init__(self, root):
        self.root, self.clock, self.random = Path(root), Clock(), Random(0)
        self.stores = {}  # what each must hold, by its file's name
        self.gone = set()  # bytes that no file may hold any more
        self.stale = set()  # the nonces of pages that must not outlast a rekey

    def text(self, size):
        return self.random.randbytes(size // 2).hex()

    def open(self, name="store.db", bucket=None, key=None, **options):
        values = bucket and (self.root / bucket).as_uri()
        self.name, self.values, self.key = name, values, key
        self.store = Store(
            self.root / name, values=values, key=key, clock=self.clock, scheduler=False, **options
        )
        return self.store

    def acknowledge(self, call, adopted=True):
        """Call after each call that has returned."""
        self.stores[self.name] = {
            "values": self.values,
            "key": self.key and self.key.hex(),
            "seal": self.store.audit.verify().seal,
            "contents": contents(self.store),
            "adopted": adopted,
            "stale": sorted(self.stale),
        }
        self.mark(call)

    def mark(self, call):
        gone, now = [each.hex() for each in self.gone], self.clock().isoformat()
        line = json.dumps({"call": call, "now": now, "stores": self.stores, "gone": gone})
        print(line, flush=True)
        os.read(0, 1)

    def advance(self, **duration):
        self.clock.advance(**duration)
        self.acknowledge("the clock moves")

    def close(self):
        self.store.close()
        self.mark("close")

    def query(self, statement):
        return {value for (value,) in sql(self.root / self.name, statement)}

    def wrapped_keys(self):
        return {key for key in self.query("SELECT wrapped FROM secrets") if any(key)}

    def objects(self):
        """Enough of each to know it by."""
        return {path.read_bytes()[-32:] for path in self.root.glob("bucket/*/*.*")}

    def destroy(self, call, work):
        """The keys and objects that `work` removes must stay out of the files."""
        before = self.wrapped_keys() | self.objects()
        work()
        gone = before - self.wrapped_keys() - self.objects()
        assert gone, f"{call} removed nothing"
        self.gone |= gone
        self.acknowledge(call)
