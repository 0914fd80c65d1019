"""The store in a PostgreSQL schema.

Writers are serialized by one advisory lock, and number events themselves. So positions become
visible in order, and a follower cannot skip one whose transaction committed late.
"""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from hashlib import sha256

import psycopg

from ebbstore.domain.errors import EbbstoreError, NotFound, StorageError, StoreClosed
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.database import schema, settings
from ebbstore.infrastructure.database.interface import (
    Connection,
    Database,
    KeysRemain,
    Migrate,
    Sizes,
)
from ebbstore.infrastructure.database.postgres import compact as postgres_compact
from ebbstore.infrastructure.database.postgres import schema as postgres_schema
from ebbstore.infrastructure.database.postgres import statistics
from ebbstore.infrastructure.database.postgres import url as postgres_url
from ebbstore.infrastructure.database.postgres.errors import (
    Denied,
    Disconnected,
    Unreachable,
    first_line,
)
from ebbstore.infrastructure.database.postgres.locks import TablesInUse, retry_on_lock_timeout
from ebbstore.infrastructure.database.postgres.pool import Pool
from ebbstore.infrastructure.database.postgres.session import Session
from ebbstore.projections.view import T, moment, scalar

RECONNECT_SECONDS = 60.0  # how long a call waits for the server to come back
_CLOCK_LIFE = 10.0  # seconds after which a reader asks for the server's time again
_LISTEN_RETRY = 1.0
_WARN_EVERY = 10.0
_SCRUB_SECONDS = 3
_CLOCK = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
_SIZES = """
    SELECT relname::text, pg_total_relation_size(oid) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = to_regnamespace(quote_ident(?))
"""


class PostgresDatabase(Database):
    SYSTEM = "postgresql"
    READERS = 4  # they mostly wait for the server. With 4 callers, writes still get connections

    _session_type = Session

    def __init__(self, url: str, read_only: bool) -> None:
        self._address = address = postgres_url.parse(url)
        self.name = address.name
        self._read_only = read_only
        self._log_key = int.from_bytes(sha256(f"ebbstore {address.schema}".encode()).digest()[:7])
        self._channel = f"ebbstore_{self._log_key:x}"
        self._notifier = secrets.token_hex(8)  # tells this store's own notices from others'
        self._direct = False
        self._clock = (datetime.now(UTC), time.monotonic())
        self._write_lock = threading.Lock()
        self._beside = threading.BoundedSemaphore(4)  # stalled, they leave connections for reads
        self._listener: Session | None = None
        self._listen_at = self._warn_at = float("-inf")
        self._pool: Pool | None = None

    def open(self, migrate: Migrate) -> None:
        with closing(self._start()) as session:
            self._direct = session.direct
            retry_on_lock_timeout(session, lambda session: self._open(session, migrate))
            if not self._read_only:
                with suppress(Denied, TablesInUse):  # the store works without, and is tried again
                    retry_on_lock_timeout(session, self._add_missing, wait=0)
            if not self._read_only and self.settings.get(statistics.SETTING):
                try:
                    statistics.purge(session)
                except StorageError as error:
                    logger.warning("%s", error)
        self._pool = Pool(self.name, self._start)

    def _start(self) -> Session:
        session = self._connect()
        try:
            session.start(self.name, self._address.schema)
        except BaseException:
            session.close()
            raise
        session.keyring = self.keyring
        return session

    def _connect(self) -> Session:
        try:
            return self._session_type.connect(**self._address.options, autocommit=True)
        except psycopg.Error as error:
            raise Unreachable(f"Cannot connect to {self.name}: {first_line(error)}") from None

    def _open(self, session: Session, migrate: Migrate) -> None:
        session.begin()
        version = postgres_schema.format_of(session)
        if version == 0 and self._read_only:
            raise NotFound(f"There is no store at {self.name}. Check the URL.")
        schema.check_format(self.name, version, read_only=self._read_only)
        if version < schema.current_format():
            session.abort()  # its lock on `format` would be in the way of a host that came first
            self._lock(session, self._log_key)
            postgres_schema.create_or_migrate(session, migrate)
        if not self._read_only:
            session.send("DELETE FROM commits WHERE at < now() - interval '1 day'")
        self.settings = settings.read(session)
        self._set_clock(session)
        session.all("COMMIT")

    def _add_missing(self, session: Session) -> None:
        """A restore without data leaves the id of its place empty."""
        session.begin()
        lacks_id = postgres_schema.is_owner(session) and not postgres_schema.has_place_id(session)
        session.all("COMMIT")
        if lacks_id:
            self._lock(session, self._log_key)
            postgres_schema.add_place_id(session)
            session.all("COMMIT")

    def _lock(self, session: Session, key: int) -> None:
        session.begin()
        session.send("SELECT pg_advisory_xact_lock(?)", (key,))

    def _begin_write(self, session: Session, key: int) -> None:
        self._lock(session, key)
        # Reading `format` also locks it, so no migration can commit before this write does.
        answer = session.ask(f"{_CLOCK}, (SELECT version FROM format)")

        def check() -> None:
            ((micros, version),) = answer()
            self._clock = (moment(micros), time.monotonic())
            schema.check_format(self.name, postgres_schema.stored_format(session, version))

        session.check = check  # so that the work's first queries share this round trip

    def _set_clock(self, session: Session) -> None:
        self._clock = (moment(scalar(session, _CLOCK)), time.monotonic())

    def now(self) -> datetime:
        then, mark = self._clock
        return then + timedelta(seconds=time.monotonic() - mark)

    def _lend(self, work: Callable[[Session], T], *, writes: bool = True) -> T:
        """Run `work`, again on a new connection if the old one is lost."""
        give_up = None
        while pool := self._pool:
            try:
                return pool.lend(partial(retry_on_lock_timeout, work=work), writes=writes)
            except (Disconnected, Unreachable) as error:
                if isinstance(error, Unreachable) and time.monotonic() >= self._warn_at:
                    self._warn_at = time.monotonic() + _WARN_EVERY
                    logger.warning("%s. Calls wait, and try again.", error)
                give_up = give_up or time.monotonic() + RECONNECT_SECONDS
                if time.monotonic() > give_up:
                    raise StorageError(f"Cannot reach {self.name}: {error}") from None
                time.sleep(0.02)
        raise StoreClosed(f"{self.name} is closed. Open a new Store.")

    def read(self, work: Callable[[Session], T]) -> T:
        def snapshot(session: Session) -> T:
            session.begin(snapshot=True)
            session.send("LOCK format IN ACCESS SHARE MODE")
            result = work(session)
            with suppress(Disconnected):
                if time.monotonic() - self._clock[1] > _CLOCK_LIFE:
                    self._set_clock(session)
                session.end_read()
            return result

        return self._lend(snapshot, writes=False)

    def write(self, work: Callable[[Connection], T]) -> T:
        return self._commit(work, ordered=True)

    def write_beside(self, work: Callable[[Connection], None]) -> bool:
        with self._beside:
            self._commit(work, ordered=False)
        return True

    def _commit(self, work: Callable[[Connection], T], *, ordered: bool) -> T:
        """Each commit leaves a mark, by which one that went unanswered can be looked up.

        Transaction ids would not do: after a crash the server may give one out again.
        """
        in_doubt: tuple[int, int, int, T] | None = None

        def attempt(session: Session) -> T:
            nonlocal in_doubt
            if in_doubt:
                lock, key, number, result = in_doubt
                self._lock(session, lock)  # waits until the old transaction has ended either way
                marked = scalar(session, "SELECT number FROM commits WHERE session = ?", (key,))
                session.abort()
                if marked == number:
                    return result
                in_doubt = None
            lock, before = self._log_key if ordered else session.key, session.writes
            self._begin_write(session, lock)
            result = work(session)
            session.write_pending()
            session.require_checked()
            if session.writes != before:
                session.commits += 1
                in_doubt = lock, session.key, session.commits, result
                session.send(
                    "INSERT INTO commits VALUES (?, ?, now())"
                    " ON CONFLICT (session) DO UPDATE SET number = excluded.number, at = now()",
                    (session.key, session.commits),
                )
                if ordered:
                    session.send(f"NOTIFY {self._channel}, '{self._notifier}'")
            try:
                session.all("COMMIT")
            except Disconnected:
                raise
            except EbbstoreError:
                in_doubt = None
                raise
            return result

        def exclusively(session: Session) -> T:
            with self._write_lock:  # not held between attempts, when a rebuild waits for readers
                return attempt(session)

        try:
            return self._lend(exclusively if ordered else attempt)
        except EbbstoreError as error:
            if not in_doubt:
                raise
            raise StorageError(
                f"It is not known whether this write was committed. {error} "
                "Repeat it under the same key."
            ) from None

    def place(self) -> str:
        return self.read(postgres_schema.place)

    def changed(self) -> bool:
        if not self._direct:  # LISTEN would stay on a pooled connection. Waiters poll anyway.
            return False
        try:
            if self._listener is None:
                if time.monotonic() < self._listen_at:
                    return False
                self._listener = self._connect()
                self._listener.execute(f"LISTEN {self._channel}".encode())
                return True
            connection = self._listener.pgconn
            connection.consume_input()
            notifiers = {notice.extra for notice in iter(connection.notifies, None)}
            return bool(notifiers - {self._notifier.encode()})
        except (psycopg.Error, StorageError):
            # A standby refuses LISTEN, and a full server one more connection. Waiters poll anyway.
            self._listen_at = time.monotonic() + _LISTEN_RETRY
            self.unwatch()
            return True

    def unwatch(self) -> None:
        """A listener that reads nothing would fill the server's queue, and then fail all writes."""
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def scrub(self, *, wait: bool = True) -> None:
        try:
            self._lend(partial(postgres_compact.rewrite_keys, wait=_SCRUB_SECONDS if wait else 0))
        except (Denied, TablesInUse) as error:
            raise KeysRemain(f"Destroyed keys remain in the server's files. {error}") from None

    def purge_salt(self) -> None:
        self._lend(statistics.purge)

    def compact(self) -> None:
        self._lend(postgres_compact.compact)

    def sizes(self) -> Sizes:
        rows = self.read(lambda sql: sql.all(_SIZES, (self._address.schema,)))
        tables: dict[str, int] = dict(rows)
        return Sizes(sum(tables.values()), 0, tables)

    def close(self) -> None:
        self.unwatch()
        pool, self._pool = self._pool, None
        if pool:
            pool.close()
