"""A new store's schema: made, filled and checked in one transaction, which publishing commits."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from ebbstore.domain.errors import Conflict, StorageError
from ebbstore.infrastructure.database import settings
from ebbstore.infrastructure.database.interface import Connection, Migrate, NewStore, taken
from ebbstore.infrastructure.database.postgres import schema
from ebbstore.infrastructure.database.postgres.database import PostgresDatabase
from ebbstore.infrastructure.database.postgres.errors import LockTimeout
from ebbstore.infrastructure.database.postgres.session import Session
from ebbstore.projections.view import T


class _OnlySession(Session):
    def _lost(self, error: object) -> StorageError:
        """It is written inside the source's read, which would take Disconnected for its own."""
        return StorageError(str(super()._lost(error)))


class NewPostgresStore(PostgresDatabase, NewStore):
    _session_type = _OnlySession

    def __init__(self, url: str) -> None:
        super().__init__(url, read_only=False)
        self._opened = ExitStack()

    def open(self, migrate: Migrate) -> None:
        self._session = session = self._opened.enter_context(closing(self._start()))
        session.begin()
        self._require_new()  # first without the lock, which a live store's writers need
        session.all("COMMIT")
        try:
            self._lock(session, self._log_key)  # whoever opens the store meanwhile waits for it
            self._require_new()
        except LockTimeout:
            raise Conflict(f"Another process is creating {self.name}.") from None
        # It idles while the source and the buckets work, and holds up no store that exists.
        session.send("SET LOCAL idle_in_transaction_session_timeout = 0")
        schema.create_or_migrate(session, migrate)
        self.settings = settings.read(session)
        self._place = schema.place(session)

    def _require_new(self) -> None:
        if schema.tables_of(self._session):
            raise taken(self.name)

    def write(self, work: Callable[[Connection], T]) -> T:
        return work(self._session)

    def read(self, work: Callable[[Session], T]) -> T:
        return work(self._session)

    def place(self) -> str:
        return self._place

    def publish(self) -> None:
        self._session.all("SELECT 1")  # so that no earlier statement's error is left in doubt
        self.may_be_published = True
        try:
            self._session.all("COMMIT")
        except StorageError as error:
            raise StorageError(
                f"It is not known whether the copy was made. {error} If it was, it is whole, and "
                "another try raises Conflict."
            ) from None

    def close(self) -> None:
        self._opened.close()
