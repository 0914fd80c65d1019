"""Kills the store's users with SIGKILL at random moments, and checks the store after each.

    python -m tests.faults.soak [--kills 3000] [--seed N] [--only copy migrate] [--databases sqlite]

The seed makes the choices. Where a kill lands also depends on the machine.
"""

import argparse
import random
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from itertools import count, cycle
from pathlib import Path

from tests.faults.killer import Killer
from tests.faults.migrations import kill_migration
from tests.faults.places import Place
from tests.faults.sites import Site
from tests.formats.conftest import start_old_process
from tests.servers import Postgres

KINDS = [
    *("writer", "worker", "steps", "waits", "tick", "erasure", "rebuild", "merge", "rekey"),
    *("redaction", "copy", "migrate", "tenants"),
]
DATABASES = ["sqlite", "postgres"]
# Each check reads the whole store, so a store that grew for ever would slow the kills down.
KILLS_PER_STORE = 2 * len(KINDS)
WINDOW = 0.05  # seconds: enough for several operations of most kinds


class Soak:
    def __init__(self, seed, servers, old_process, only):
        """`servers` has each database's URL, and None for SQLite."""
        self._rng, self._servers, self._old_process = random.Random(seed), servers, old_process
        self._only, self._serial = only, count()
        self._killers = {
            (kind, database): Killer(
                random.Random(self._rng.random()), servers.get("postgres"), WINDOW
            )
            for kind in only
            for database in servers
        }
        self.tally, self.facts = defaultdict(Counter), 0

    def run(self, kills):
        databases, buckets = cycle(self._servers), cycle([False, True, False])
        for first in range(0, kills, KILLS_PER_STORE):
            size = min(KILLS_PER_STORE, kills - first)
            kinds = self._rng.sample((self._only * size)[:size], size)
            self._use_a_store(next(databases), next(buckets), kinds)
            if (first + size) % (10 * KILLS_PER_STORE) == 0:
                print(f"{first + size} kills", flush=True)

    def _use_a_store(self, database, bucket, kinds):
        place = Place(self._servers[database], bucket)
        site = Site(place, list(self._servers.values()), self._rng)
        try:
            for kind in kinds:
                while not self._kill(site, kind, database):
                    pass
            self.facts += site.finish()
        except BaseException as error:
            error.add_note(f"The last victim was {kind}, on {database}. See {place.folder}.")
            raise

    def _kill(self, site, kind, database):
        """False if it came too late to interrupt anything."""
        killer = self._killers[kind, database]
        if kind == "migrate":
            place = Place(self._servers[database], self._rng.random() < 0.5)
            facts = kill_migration(killer, place, self._old_process, self._rng)
        else:
            facts = site.kill(killer, kind, f"{kind}{next(self._serial)}")
        if is_hit := "kills" in facts:
            self.tally[kind].update(facts | {database: 1})
        else:
            self.tally[kind]["too late"] += 1
        return is_hit

    def report(self):
        rows = {kind: self.tally[kind] for kind in self._only}
        columns = ["kills", *DATABASES, "survivor", "holding lock", "too late"]
        print(f"{'victim':8}", *(f"{column:>12}" for column in columns))
        for kind, row in (rows | {"all": sum(rows.values(), Counter())}).items():
            print(f"{kind:8}", *(f"{row[column]:12}" for column in columns))
        for kind, row in rows.items():
            if "took effect" in row:
                stages = (f"{key[1] or 'none'} {row[key]}" for key in row if key[0] == "after")
                print(f"Last stage that {kind} reported:", ", ".join(stages), end=". ")
                print(f"It had taken effect in {row['took effect']}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS, help="whom to kill")
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    parser.add_argument("--postgres", metavar="URL", help="use this server, and start none")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    started, servers, old_process = time.monotonic(), dict.fromkeys(options.databases), None
    with ExitStack() as stack:
        if "postgres" in servers:
            servers["postgres"] = options.postgres or stack.enter_context(closing(Postgres())).url
        if "migrate" in options.only:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            old_process = stack.enter_context(start_old_process(folder))
        soak = Soak(options.seed, servers, old_process, options.only)
        soak.run(options.kills)
    soak.report()
    seconds = time.monotonic() - started
    print(f"{soak.facts} noted facts held, and every store verified ({seconds:.0f} s)")


if __name__ == "__main__":
    main()
