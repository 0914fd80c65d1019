"""What a call really asks of SQLite, so that tests can check its cost without timing it.

with Probe(url) as probe:
    store = open_store()  # only connections made inside the block are watched
    work = probe.watch(lambda: store.conversations.timeline("chat"))
assert work.scans == [] and "parts" not in work.tables
"""

import contextlib
import sqlite3
from dataclasses import dataclass, field
from unittest import mock

_connect = sqlite3.connect
_PLANNED = ("SELECT", "INSERT", "UPDATE", "DELETE", "WITH")


@dataclass
class Work:
    result: object = None
    statements: list = field(default_factory=list)  # with their parameters filled in
    plans: list = field(default_factory=list)  # the lines of every EXPLAIN QUERY PLAN
    tables: set = field(default_factory=set)  # those that were read
    steps: int = 0  # instructions of SQLite's virtual machine

    @property
    def scans(self):
        """The plan lines that walk a table or an index, sort, or build an index on the spot."""
        return [
            line
            for line in self.plans
            if line.startswith("SCAN") or "TEMP B-TREE" in line or "AUTOMATIC" in line
            if "CONSTANT ROW" not in line and line != "SCAN w"  # a list of the call's own arguments
        ]

    def uses(self, index):
        return any(index in line.split() for line in self.plans)

    def reading(self, table):
        """The queries that name this table."""
        return [s for s in self.statements if s.startswith("SELECT") and table in s.split()]


class Probe(contextlib.ExitStack):
    def __init__(self, url):
        super().__init__()
        self._url = url
        self._work = None

    def __enter__(self):
        self.enter_context(mock.patch("sqlite3.connect", self._connect))
        return self

    def watch(self, call):
        """Run `call`, and report what all threads did meanwhile."""
        work = self._work = Work()
        try:
            work.result = call()
        finally:
            self._work = None
        self._explain(work)
        return work

    def _connect(self, database, **options):
        connection = _connect(database, **options)
        if database:  # not a scratch database
            connection.set_trace_callback(self._trace)
            connection.set_progress_handler(self._step, 1)
        return connection

    def _trace(self, statement):
        if work := self._work:
            work.statements.append(statement.strip())

    def _step(self):
        if work := self._work:
            work.steps += 1

    def _explain(self, work):
        def note(action, table, *_):
            if action == sqlite3.SQLITE_READ:
                work.tables.add(table)
            return sqlite3.SQLITE_OK

        with contextlib.closing(_connect(self._url)) as connection:
            connection.set_authorizer(note)
            for statement in dict.fromkeys(work.statements):
                if statement.startswith(_PLANNED):
                    plan = connection.execute(f"EXPLAIN QUERY PLAN {statement}")
                    work.plans += [row[3] for row in plan]
