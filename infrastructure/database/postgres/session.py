"""One PostgreSQL connection behind the Connection seam.

It stays in pipeline mode: writes travel with the next read or the commit, so the log's lock is held
for one round trip a read, not one a statement.

A pooler may give each transaction another server connection, and that one to another client next.
So settings and prepared statements outlast a transaction only on a direct connection.
"""

import secrets
from collections.abc import Callable, Iterable
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from ebbstore.domain.errors import EbbstoreError, StorageError
from ebbstore.infrastructure.database.deferring import Deferring
from ebbstore.infrastructure.database.postgres.dialect import definitions, translate, with_arrays
from ebbstore.infrastructure.database.postgres.errors import (
    CANCELLED,
    EXPECTED,
    LOST,
    Disconnected,
    error_for,
    first_line,
)
from ebbstore.projections.view import Answer, Params, Row, T

IDLE_LIMIT = 60  # seconds for which a frozen client may keep its locks
LOCK_WAIT = 5  # seconds after which a waiter looks whether the lock's holder is frozen
EXCLUSIVE_WAIT = 1.2  # autovacuum gives way after one second
_MAX_PREPARED_PARAMS = 16  # longer ones have many rows, and a variant for each count
_FLUSH_EVERY = 16
_FLUSH_BYTES = 32_768  # at twice this, libpq would send a part of them with no Sync
_DRAIN_EVERY = 2048
_IN_FLIGHT = 64  # Syncs that a drain does not wait for, so that it is no round trip
# For a host that vanishes in the middle of a statement.
_KEEPALIVES = (
    "tcp_keepalives_idle = 10",
    "tcp_keepalives_interval = 5",
    "tcp_keepalives_count = 3",
)
_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', ?)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)


class Session(Deferring, psycopg.Connection[Any]):
    IS_LOCAL = False
    commits = 0
    returned_at = 0.0
    direct = False
    is_exclusive = False
    check: Callable[[], None] | None = None
    """Called once, when the first answers of this transaction have come."""
    _beginning = False
    _refusal: EbbstoreError | None = None
    _selector: DefaultSelector | None = None

    def start(self, name: str, schema: str) -> None:
        self.name = name
        self.key = secrets.randbits(62)
        self.schema = schema
        self._prepared_names: dict[str, bytes] = {}
        self._unread = self._unsent_bytes = self._syncs = self._sent = self._received = 0
        self._asked: dict[int, list[PGresult]] = {}  # by the number of the statement
        self._rows = Transformer(self)
        self._selector = DefaultSelector()
        self._selector.register(self.pgconn.socket, EVENT_READ)
        self._settings = (
            "statement_timeout = 0",
            *(["transaction_timeout = 0"] if self.info.server_version >= 170_000 else []),
            f"lock_timeout = '{LOCK_WAIT}s'",
            f"idle_in_transaction_session_timeout = '{IDLE_LIMIT}s'",
            f'search_path = "{schema}"',  # so that no function or operator is the host's own
            # Every query is written for an index, and a plan made for empty tables would last.
            "plan_cache_mode = force_generic_plan",
            *(f"enable_{way} = off" for way in ("seqscan", "bitmapscan", "hashjoin", "mergejoin")),
            "cpu_index_tuple_cost = 1",  # or walking a small index would beat a few probes of it
            "jit = off",
            "client_min_messages = error",
        )
        self.pgconn.enter_pipeline_mode()
        # A pooler makes up the process id of its handshake, since no one process is behind it.
        if self.alone("SELECT pg_backend_pid()") == [(self.pgconn.backend_pid,)]:
            for setting in (*self._settings, *_KEEPALIVES):
                self.send(f"SET {setting}")
            self.all(_DURABLE, (False,))
            self.direct = True

    def close(self) -> None:
        if self._selector:
            self._selector.close()
        super().close()

    def begin(self, *, snapshot: bool = False) -> None:
        self.is_exclusive = False
        level = "REPEATABLE READ READ ONLY" if snapshot else "READ COMMITTED"
        self.send(f"BEGIN ISOLATION LEVEL {level}")
        if not self.direct:
            self._beginning = True
            for setting in self._settings:
                self.send(f"SET LOCAL {setting}")
            if not snapshot:
                self.send(_DURABLE, (True,))

    def exclusive(self, wait: float = EXCLUSIVE_WAIT) -> None:
        """This transaction will lock whole tables. All others queue behind it while it waits."""
        if not self.is_exclusive:
            self.require_checked()  # so that a wait for the log's lock does not pass for this one
            self.is_exclusive = True
            self.send(f"SET LOCAL lock_timeout = '{wait}s'", prepare=False)

    def alone(self, query: str, params: Params = ()) -> list[Row]:
        """Run a query in a transaction of its own."""
        self.begin()
        rows = self.all(query, params)
        self.all("COMMIT")
        return rows

    def end_read(self) -> None:
        """Nothing depends on the answer, so the next transaction takes it along with its own."""
        self.send("COMMIT")
        # A pooler may let go of the server at that answer, in the middle of the next request.
        self._flush() if self.direct else self.sync()

    def require_checked(self) -> None:
        if self.check:
            self.sync()

    def abort(self) -> None:
        self.check = None
        self.forget_pending()
        refused, self._refusal = self._refusal, None
        self.send("ROLLBACK", prepare=False)
        if refused and self.direct:  # which statements were prepared before the failure is unknown
            self._prepared_names.clear()
            self.send("DEALLOCATE ALL", prepare=False)
        self.sync()

    def send(self, statement: str, params: Params = (), *, prepare: bool = True) -> None:
        if self._refusal:  # a caller went on, and must not take this for a lost connection
            raise self._refusal
        statement, params = with_arrays(statement, params)
        formats = [int(type(value) is bytes) for value in params]
        values: list[Any] = [
            value if value is None or binary else str(value).encode()
            for value, binary in zip(params, formats, strict=True)
        ]
        try:
            name = self._prepared_names.get(statement)
            if name is None and prepare and self.direct and len(values) <= _MAX_PREPARED_PARAMS:
                name = self._prepared_names[statement] = b"ebb%d" % len(self._prepared_names)
                self.pgconn.send_prepare(name, translate(statement, self.schema))
                self._sent += 1
            if name:
                self.pgconn.send_query_prepared(name, values, formats, 1)
            else:
                text = translate(statement, self.schema)
                self.pgconn.send_query_params(text, values, None, formats, 1)
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        self._sent += 1
        self._unread += 1
        self._unsent_bytes += (0 if name else len(statement)) + sum(map(len, filter(None, values)))

    def _flush(self) -> None:
        """Always with a Sync, for only after one does the server time a client that is frozen."""
        try:
            self.pgconn.pipeline_sync()
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        self._syncs += 1
        self._unsent_bytes = 0

    def sync(self) -> None:
        """Wait for all that was sent."""
        self._drain(0)

    def _drain(self, leaving: int) -> None:
        try:
            self._flush()
            failed = self._exchange(leaving)
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        except BaseException:
            self.close()
            raise
        if failed:
            self._refusal = self._refused(failed)
        if self.check and (failed or not leaving):
            check, self.check = self.check, None
            check()  # first, since it may know why a later statement failed
        if self._refusal:
            raise self._refusal
        self._beginning = False

    def _exchange(self, leaving: int) -> PGresult | None:
        connection, self._unread = self.pgconn, 0
        while connection.flush():
            self._await_room()
        failed, ended = None, False
        while self._syncs > (0 if failed else leaving):
            while connection.is_busy():
                self._await()
            result = connection.get_result()
            if result is None:
                if ended:
                    raise psycopg.OperationalError("the server closed the connection")
            elif result.status == ExecStatus.PIPELINE_SYNC:
                self._syncs -= 1
            else:
                self._received += 1
                asked = self._asked.pop(self._received, [])
                if result.status != ExecStatus.FATAL_ERROR:
                    asked += [] if failed else [result]
                elif _state(failed := failed or result) not in EXPECTED:
                    break
            ended = result is None
        return failed

    def _await(self) -> None:
        assert self._selector
        self._selector.select(1)  # on Windows, Ctrl-C does not end a wait
        self.pgconn.consume_input()

    def _await_room(self) -> None:
        assert self._selector
        self._selector.modify(self.pgconn.socket, EVENT_READ | EVENT_WRITE)
        self._await()
        self._selector.modify(self.pgconn.socket, EVENT_READ)

    def _lost(self, error: object) -> StorageError:
        self.close()
        return Disconnected(f"Lost the connection to {self.name}: {first_line(error)}")

    def _refused(self, result: PGresult) -> EbbstoreError:
        state = _state(result)
        reason = first_line(result.error_message.decode(errors="replace"))
        # The role's own statement_timeout applies until a transaction has set ours.
        if state.startswith(LOST) or (state == CANCELLED and self._beginning):
            return self._lost(reason)
        if state not in EXPECTED:
            self.close()
        return error_for(self.name, state, reason)

    def run(self, statement: str, params: Params = (), /) -> None:
        self.write_pending()
        self.writes += 1
        self.send(statement, params)
        if self._unread >= _DRAIN_EVERY:
            self._drain(_IN_FLIGHT)
        elif self._unread % _FLUSH_EVERY == 0 or self._unsent_bytes > _FLUSH_BYTES:
            self._flush()  # so that the server works while the next are prepared

    def many(self, statement: str, rows: Iterable[Params], /) -> None:
        for row in rows:
            self.run(statement, row)

    def ask(self, query: str, params: Params = (), /) -> Answer[list[Row]]:
        self.write_pending()
        self.send(query, params)
        answered: list[PGresult] = []
        self._asked[self._sent] = answered
        if self._unsent_bytes > _FLUSH_BYTES:
            self._flush()

        def rows() -> list[Row]:
            if not (answered or self._refusal):
                self.sync()
            if not answered:
                assert self._refusal
                raise self._refusal
            if not (count := answered[0].ntuples):
                return []
            self._rows.set_pgresult(answered[0])
            found: list[Row] = self._rows.load_rows(0, count, tuple)
            return found

        return rows

    def all(self, query: str, params: Params = (), /) -> list[Row]:
        return self.ask(query, params)()

    def map(self, convert: Callable[[Row], T], query: str, params: Params, /) -> list[T]:
        return list(map(convert, self.all(query, params)))

    def one(self, query: str, params: Params = (), /) -> Row | None:
        rows = self.all(query, params)
        return rows[0] if rows else None

    def has_table(self, table: str, /) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = ?"
        return bool(self.all(query, (self.schema, table)))

    def define(self, script: str, /) -> None:
        self.write_pending()
        self.exclusive()
        # Readers lock this table before they take a snapshot, which would see new tables as empty.
        self.send("LOCK format IN ACCESS EXCLUSIVE MODE", prepare=False)
        for statement in definitions(script):
            self.send(statement, prepare=False)
        self.writes += 1


def _state(result: PGresult) -> str:
    return (result.error_field(DiagnosticField.SQLSTATE) or b"08").decode()
