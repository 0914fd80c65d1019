"""One PostgreSQL connection behind the Sql seam.

It stays in pipeline mode: writes travel with the next read or the commit, so the log's lock is held
for one round trip a read, not one a statement.
"""

import re
import secrets
import select
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from ebbstore.domain.errors import EbbstoreError, StorageError, StoreCorrupt
from ebbstore.infrastructure.database import REBUILD_OR_RESTORE
from ebbstore.projections.view import Params, Row, T

_MAX_PREPARED_PARAMS = 16  # longer ones are IN lists, of which there is a variant for each length
_FLUSH_EVERY = 16
_DRAIN_EVERY = 2048
_TYPES = {"INTEGER": "BIGINT", "BLOB": "BYTEA", "TEXT": 'TEXT COLLATE "C"', "WITHOUT ROWID": ""}
_DAMAGED_VIEW = ("42P01", "42703", "23505")
_RETRIED = ("08", "57P", "40P01", "25P03")


class Disconnected(StorageError):
    """The transaction did not survive, through no fault of its own."""


@lru_cache(maxsize=1024)
def _numbered(statement: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()


class Session(psycopg.Connection[Any]):
    salt = b""
    writes = 0
    commits = 0
    _refusal: EbbstoreError | None = None

    def start(self, name: str, schema: str) -> None:
        self.name = name
        self.key = secrets.randbits(62)
        self._schema = schema
        self._prepared_names: dict[str, bytes] = {}
        self._unread = 0
        self._rows = Transformer(self)
        self.pgconn.enter_pipeline_mode()
        for setting in (
            f'search_path = "{schema}"',
            # Every query is written for an index, and a plan made for empty tables would last.
            "plan_cache_mode = force_generic_plan",
            *(f"enable_{way} = off" for way in ("seqscan", "bitmapscan", "hashjoin", "mergejoin")),
            "jit = off",
            "statement_timeout = 0",
            "lock_timeout = 0",
            # A frozen host must not hold the log's lock for ever.
            "idle_in_transaction_session_timeout = '60s'",
            # Nor one that vanishes in the middle of a statement.
            "tcp_keepalives_idle = 10",
            "tcp_keepalives_interval = 5",
            "tcp_keepalives_count = 3",
            "default_transaction_isolation = 'read committed'",
            "client_min_messages = error",
        ):
            self.send(f"SET {setting}", prepare=False)
        self.all(
            "SELECT set_config('synchronous_commit', 'on', false)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )

    def send(self, statement: str, params: Params = (), *, prepare: bool = True) -> None:
        if self._refusal:  # a caller went on, and must not take this for a lost connection
            raise self._refusal
        formats = [int(type(value) is bytes) for value in params]
        values: list[Any] = [
            value if value is None or binary else str(value).encode()
            for value, binary in zip(params, formats, strict=True)
        ]
        try:
            name = self._prepared_names.get(statement)
            if name is None and prepare and len(values) <= _MAX_PREPARED_PARAMS:
                name = self._prepared_names[statement] = b"ebb%d" % len(self._prepared_names)
                self.pgconn.send_prepare(name, _numbered(statement))
            if name:
                self.pgconn.send_query_prepared(name, values, formats, 1)
            else:
                self.pgconn.send_query_params(_numbered(statement), values, None, formats, 1)
            if self._unread % _FLUSH_EVERY == _FLUSH_EVERY - 1:
                self.pgconn.flush()  # so that the server works while the next are prepared
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        self._unread += 1

    def sync(self) -> PGresult:
        """Wait for all that was sent, and return the last result."""
        try:
            last, failed = self._exchange()
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        except BaseException:
            self.close()
            raise
        if failed:
            self._refusal = self._refused(failed)
            raise self._refusal
        assert last
        return last

    def _exchange(self) -> tuple[PGresult | None, PGresult | None]:
        connection, self._unread = self.pgconn, 0
        connection.pipeline_sync()
        while connection.flush():
            self._await(select.POLLIN | select.POLLOUT)
        last, ended = None, False
        while True:
            while connection.is_busy():
                self._await(select.POLLIN)
            result = connection.get_result()
            if result is None:
                if ended:
                    raise psycopg.OperationalError("the server closed the connection")
            elif result.status == ExecStatus.PIPELINE_SYNC:
                return last, None
            elif result.status == ExecStatus.FATAL_ERROR:
                return None, result
            last, ended = result or last, result is None

    def _await(self, events: int) -> None:
        poll = select.poll()
        poll.register(self.pgconn.socket, events)
        poll.poll()
        self.pgconn.consume_input()

    def _lost(self, error: object) -> Disconnected:
        self.close()
        return Disconnected(f"Lost the connection to {self.name}: {first_line(error)}")

    def _refused(self, result: PGresult) -> EbbstoreError:
        # Which statements were prepared before the failure is unknown, so the connection goes.
        self.close()
        state = (result.error_field(DiagnosticField.SQLSTATE) or b"08").decode()
        reason = first_line(result.error_message.decode(errors="replace"))
        if state.startswith(_RETRIED):
            return self._lost(reason)
        if state in _DAMAGED_VIEW:
            return StoreCorrupt(f"{self.name} is damaged ({reason}). {REBUILD_OR_RESTORE}")
        return StorageError(f"{self.name}: {reason}")

    def run(self, statement: str, params: Params = (), /) -> None:
        self.writes += 1
        self.send(statement, params)
        if self._unread >= _DRAIN_EVERY:
            self.sync()

    def many(self, statement: str, rows: Iterable[Params], /) -> None:
        for row in rows:
            self.run(statement, row)

    def all(self, query: str, params: Params = (), /) -> list[Row]:
        self.send(query, params)
        result = self.sync()
        if not result.ntuples:
            return []
        self._rows.set_pgresult(result)
        rows: list[Row] = self._rows.load_rows(0, result.ntuples, tuple)
        return rows

    def map(self, convert: Callable[[Row], T], query: str, params: Params, /) -> list[T]:
        return list(map(convert, self.all(query, params)))

    def one(self, query: str, params: Params = (), /) -> Row | None:
        rows = self.all(query, params)
        return rows[0] if rows else None

    def has_table(self, table: str, /) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = ?"
        return bool(self.all(query, (self._schema, table)))

    def define(self, script: str, /) -> None:
        # Readers lock this table before they take a snapshot, which would see new tables as empty.
        self.send("LOCK format IN ACCESS EXCLUSIVE MODE", prepare=False)
        script = re.sub("|".join(_TYPES), lambda m: _TYPES[m[0]], re.sub(r"--.*", "", script))
        for statement in filter(str.strip, script.split(";")):
            self.send(statement, prepare=False)
        self.writes += 1


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("ERROR:  ")
