"""Runs the sides of a comparison in turn, and prints every figure at the end.

With --benchmark-disable each benchmark runs once, small, to show that it still works.
"""

import asyncio
import gc
import os
import platform
import sqlite3
import time
from collections import defaultdict
from contextlib import closing

import pytest
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import syncs
from benchmarks.figures import Growth, Row
from tests.conftest import require
from tests.servers import Postgres

_rows: list[Row | Growth] = []


class Bench:
    def __init__(self, benchmark, test, folders):
        self._benchmark, self._test, self._folders = benchmark, test, folders
        self.small = benchmark.disabled
        self.slow = syncs.MODE == syncs.SLOW

    def size(self, full, small, slow=None):
        """`slow` takes the place of `full` where syncs are slow, to keep the run short."""
        return small if self.small else slow if self.slow and slow else full

    def race(self, sides, rounds, check, clock=time.perf_counter):
        """Seconds per round for each side. `sides` maps a name to a function of the round.

        That function prepares and returns the work, and only the work is timed. `check` gets the
        name, the round and the result, off the clock.
        """
        times, turn = defaultdict(list), iter(range(-1, rounds))

        def one_round():
            number, order = next(turn) + 1, list(sides)
            start = number % len(order)
            for name in order[start:] + order[:start]:
                work = sides[name](number)
                began = clock()
                result = work()
                times[name].append(clock() - began)
                check(name, number, result)
                del result

        one_round()  # warms every side up
        times.clear()
        gc.collect()
        self._benchmark.pedantic(one_round, rounds=rounds)
        return times

    def again(self, times, mode=syncs.SLOW):
        """What `times` is when this same test runs in a child process, with other syncs."""
        folder = self._folders.mktemp("syncs")
        if syncs.MODE:
            syncs.hand_back(times, folder)
            return times
        return syncs.times_in_child(self._test, mode, folder, self.small)

    def only_slow(self, race):
        """The times that `race` gives with slow syncs. It runs only in the child process."""
        return self.again(race()) if self.slow else self.once(lambda: self.again(None))

    def once(self, measure):
        return self._benchmark.pedantic(measure, rounds=1)

    def report(self, row):
        self._benchmark.extra_info[" / ".join(row.cells()[:2])] = row.cells()
        _rows.append(row)


@pytest.fixture
def bench(benchmark, request, tmp_path_factory):
    # Or a full collection, over all the frameworks that earlier benchmarks loaded, would be timed.
    gc.collect()
    gc.freeze()
    return Bench(benchmark, request.node.nodeid, tmp_path_factory)


@pytest.fixture(scope="session")
def postgres():
    require(Postgres.programs(), "PostgreSQL")
    with closing(Postgres(syncs=True)) as server:
        yield server


@pytest.fixture
def run():
    """Runs a coroutine on the test's loop. Runner.run would put its result's repr on the clock."""
    with asyncio.Runner() as runner:
        yield runner.get_loop().run_until_complete


def _table(headings, rows):
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row.cells())
    console = Console(width=260, markup=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return "\n" + captured.get()


def pytest_terminal_summary(terminalreporter, config):
    if _rows and not config.getoption("benchmark_disable"):
        compared = [row for row in _rows if isinstance(row, Row)]
        swept = sorted((row for row in _rows if isinstance(row, Growth)), key=Growth.rank)
        for rows in filter(None, (compared, swept)):
            terminalreporter.write(_table(rows[0].HEADINGS, rows))
        terminalreporter.line(
            f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
            f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
        )
