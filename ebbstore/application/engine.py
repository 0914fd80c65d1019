"""Wires the parts together, and opens and closes them. Only the API is given the whole."""

import re
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from importlib import import_module

from ebbstore.application.maintenance.migration import migrate
from ebbstore.application.maintenance.stats import stats
from ebbstore.application.progress import Access, Progress, guarded
from ebbstore.application.queue.recovery import Recovery
from ebbstore.application.reading.past_states import PastStates
from ebbstore.application.reading.reader import Reader
from ebbstore.application.retention.erasure import Erasure
from ebbstore.application.retention.merging import Merging
from ebbstore.application.retention.tick import Tick
from ebbstore.application.values.old_objects import OldObjects
from ebbstore.application.values.reading import Values
from ebbstore.application.values.staging import Staging
from ebbstore.application.values.uploads import Uploads
from ebbstore.domain import checks
from ebbstore.domain.errors import InvalidInput, StorageError, StoreCorrupt
from ebbstore.domain.policies import Limits, Retention
from ebbstore.domain.records import Stats
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.blobs.bucket import urls
from ebbstore.infrastructure.blobs.bucket.interface import Bucket
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.chunks.buffer import Buffer, Fenced, Flush
from ebbstore.infrastructure.commit.needs import Needs
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database import schema, settings
from ebbstore.infrastructure.database.interface import Connection, Database, NewStore
from ebbstore.infrastructure.database.keyring import Keyring
from ebbstore.infrastructure.database.sqlite.database import SqliteDatabase
from ebbstore.infrastructure.database.sqlite.new_store import NewSqliteStore
from ebbstore.infrastructure.telemetry import meters
from ebbstore.infrastructure.threads.pool import Pool
from ebbstore.infrastructure.threads.scheduler import Scheduler

_MIGRATING = "Migrating %s from format %d to %d. Older releases will not be able to open it."


class Engine:
    def __init__(
        self,
        url: object,
        values: str | None,
        retention: Retention,
        limits: Limits,
        clock: Callable[[], datetime] | None,
        scheduler: bool,
        read_only: bool,
        key: bytes | None,
        progress: Progress,
    ) -> None:
        """Does no I/O, so that an event loop may call it."""
        self.retention, self.limits = retention, limits
        self.opened = False
        self.bucket = None if values is None else urls.connect(values)
        self.database = database = _database(url, read_only, self._copying)
        database.keyring = Keyring(database.name, key)
        self._progress = guarded(progress, database, "migration", Access.READ)
        self.now: Callable[[], datetime] = partial(_in_utc, clock) if clock else database.now
        self.transactions = transactions = Transactions(database, self.now, read_only)
        self.labels, self.pool = transactions.labels, Pool()
        self.buffer = Buffer(self._flush, limits, transactions.require_open)
        objects = Objects(self.bucket, database) if self.bucket else None
        self.uploads = Uploads(transactions, objects) if objects else None
        self.values = Values(transactions, objects, self.now)
        self.reader = Reader(self.values, self.pool)
        self.erasure = Erasure(transactions, self.uploads)
        self.old_objects = OldObjects(self.uploads, self.staging) if self.uploads else None
        self.ticks = tick = Tick(
            transactions,
            self.staging,
            self.erasure,
            Merging(transactions),
            self.uploads,
            self.old_objects,
            self.limits,
        )
        self.past_states = PastStates(transactions)
        self.recovery = Recovery(transactions, self.uploads)
        self._changing = threading.Lock()
        self._scheduler: Scheduler | None = None
        if scheduler and not read_only:
            poll = 0.02 if clock else 1.0
            self._scheduler = Scheduler(tick.scheduled_tick, tick.next_work, self.now, poll)

    def staging(self, *, batched: bool = False) -> Staging:
        return Staging(self.transactions, self.pool, self.limits, batched=batched)

    def _flush(self, flush: Flush) -> Fenced:
        return self.transactions.writer.run(flush.write, Needs(tails=flush.entries))

    def stats(self) -> Stats:
        return stats(self.transactions, self.ticks)

    def adopt(self, progress: Progress) -> None:
        if self.uploads and self.old_objects:
            self.uploads.adopt()
            self.old_objects.encrypt_all(progress)

    def _copying(self, done: int, total: int) -> None:
        self._progress("copy", done, total)

    def open(self) -> None:
        with self._changing:
            if self.opened:
                return
            self.transactions.require_open()
            self.transactions.bind_to_process()
            try:
                self._open()
            except BaseException:
                self.database.close()  # the next call tries again
                raise
            self.opened = True
            meters.stores.add(self)

    def _open(self) -> None:
        self.now()
        values = self.bucket.url if self.bucket else None

        def check_and_migrate(sql: Connection, version: int) -> None:
            if version:  # an opening that is refused must not migrate
                schema.check_values(self.database.name, settings.read(sql), values)
            if version and not self.transactions.read_only:
                logger.warning(_MIGRATING, self.database.name, version, schema.current_format())
            migrate(sql, version, values, self._progress)

        self.database.open(check_and_migrate)
        self.database.read(self.database.keyring.unlock)
        schema.check_values(self.database.name, self.database.settings, values)
        if self.transactions.read_only:
            return
        if self.uploads:
            self.uploads.objects.marker.record_place()
        try:
            self.erasure.resume()
        except (StorageError, StoreCorrupt):
            logger.exception("An interrupted erasure is left for the tick to finish")
        try:
            if self.old_objects:
                self.old_objects.encrypt_all(self._progress)
        except StorageError as error:
            logger.warning("The tick will encrypt the objects that format 1 uploaded. %s", error)
        if self._scheduler:
            self.transactions.notice = self._scheduler.notice
            self._scheduler.loop.wake()

    def close(self) -> None:
        if self.transactions.inherited:
            return
        with self._changing:
            if self.transactions.closed:
                return
            meters.stores.discard(self)
            try:
                if self._scheduler:
                    self._scheduler.loop.close()
                self.buffer.close()
            finally:
                self.transactions.close()
                self.pool.close()
                self.database.keyring.caches.clear()


def _database(url: object, read_only: bool, copying: Callable[[int, int], None]) -> Database:
    if not _is_postgres(url := checks.path(url, "url")):
        return SqliteDatabase(url, read_only, copying)
    from ebbstore.infrastructure.database.postgres.database import PostgresDatabase

    return PostgresDatabase(url, read_only)


def new_store(url: object, values: object) -> tuple[NewStore, Bucket | None]:
    """The places of a new store. Does no I/O."""
    bucket = None if values is None else urls.connect(values)
    if not _is_postgres(url := checks.path(url, "url")):
        return NewSqliteStore(url), bucket
    from ebbstore.infrastructure.database.postgres.new_store import NewPostgresStore

    return NewPostgresStore(url), bucket


def new_backup(path: object) -> NewStore:
    if _is_postgres(path := checks.path(path, "path")):
        raise InvalidInput("A backup is a file. To copy a store into PostgreSQL, use `copy`.")
    return NewSqliteStore(path)


def _is_postgres(url: str) -> bool:
    """Raises unless it names a database that can be used here."""
    scheme, is_url, _ = url.partition("://")
    if not is_url:
        if re.search(r"^postgres(ql)?:|(^| )(dbname|host|password) ?=", url):
            raise InvalidInput("Give PostgreSQL as a URL that starts with postgresql://.")
        return False
    if scheme not in ("postgresql", "postgres"):
        raise InvalidInput(f"A store is a file path or a postgresql:// URL, not {scheme}://.")
    try:
        import_module("ebbstore.infrastructure.database.postgres.database")
    except ImportError as error:
        raise InvalidInput("PostgreSQL needs ebbstore's `postgres` extra. Install it.") from error
    return True


def _in_utc(clock: Callable[[], datetime]) -> datetime:
    now = clock()
    if type(now) is datetime and now.tzinfo is UTC:
        return now
    return checks.moment(now, "The clock's time")
