"""What the store needs of a database, beyond the SQL that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from ebbstore.domain.errors import Conflict, StorageError, StoreCorrupt
from ebbstore.infrastructure.database.keyring import Keyring
from ebbstore.projections.view import Sql

T = TypeVar("T")


class Connection(Sql, Protocol):
    """An open transaction, with the keys to what it reads and writes."""

    IS_LOCAL: bool  # so that another query costs less than fetching what may not be needed
    keyring: Keyring
    unwritten: Callable[[], None] | None  # writes the events that the log still holds in memory
    writes: int  # how many writes have been given

    def write_pending(self) -> None: ...


Migrate: TypeAlias = Callable[[Connection, int], None]
"""Brings a store of this format, or an empty database (0), to the current format."""
REBUILD_OR_RESTORE = "Run `ebbstore rebuild`. If that fails, restore a backup."


def damaged_view(subject: str) -> StoreCorrupt:
    """For a view that disagrees with the log, or with another view."""
    return StoreCorrupt(f"The view of {subject} is damaged. {REBUILD_OR_RESTORE}")


class DiskFull(StorageError):
    """A write failed, most likely for lack of room."""


class ReaderInTheWay(StorageError):
    """An open read transaction keeps old bytes in the files."""


class KeysRemain(StorageError):
    """A server's files still hold destroyed keys, for a reason that is not the caller's."""


class Write:
    """An open write, and what the scheduler and the watcher must hear of once it has committed."""

    now: datetime

    def __init__(self, sql: Connection) -> None:
        self.sql = sql
        self.earliest: datetime | None = None  # the first deadline written
        self.touched: set[int] = set()  # the positions of entries, and tokens
        self.tails: dict[int, Any] = {}  # by position, the streams that it may write to
        self.unstored: set[bytes] = set()  # fingerprints that are known to have no blob
        self.sound: set[bytes] = set()  # and those whose kept blob was just read back
        self.after: list[Callable[[], object]] = []  # to call once it has committed
        self.freed = False  # whether a hold ended, which may have made an old deadline due

    def arm(self, deadline: datetime | None) -> None:
        if deadline and (self.earliest is None or deadline < self.earliest):
            self.earliest = deadline


class Sizes(NamedTuple):
    total: int
    free: int
    tables: dict[str, int]  # with their indexes. Empty where only a walk could tell


class Database(ABC):
    SYSTEM: str
    READERS: int
    """How many threads gain by reading at once."""

    name: str
    """For messages. It never holds a password."""

    keyring: Keyring
    """Set before it is opened. Each transaction is given it."""

    settings: dict[str, str]
    """The settings table, once open."""

    epoch = 0
    """Grows when another connection has written, where a database can tell that for nothing."""
    begun = 0
    """How many writes this store has begun. Only a database that has an `epoch` counts them."""

    @abstractmethod
    def open(self, migrate: Migrate, /) -> None:
        """Connect, and create or migrate the store."""

    @abstractmethod
    def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` on one snapshot. It may be run again if the connection is lost."""

    @abstractmethod
    def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` while no other writer in any process does, and commit it durably.

        It may be run again if the connection is lost, but it commits at most once.
        """

    def write_from_reserve(self, work: Callable[[Connection], T]) -> T:
        """After DiskFull: write with the room that is kept for steps that lead to more room."""
        return self.write(work)

    def write_beside(self, work: Callable[[Connection], None]) -> bool:
        """Commit `work` without excluding other writers. False if this database cannot."""
        return False

    @abstractmethod
    def place(self) -> str:
        """Names this copy of the store: equal for all of its users, and different for a copy."""

    def now(self) -> datetime:
        """The clock that all users of this database share. Does no I/O."""
        return datetime.now(UTC)

    @abstractmethod
    def changed(self) -> bool:
        """A cheap hint that another store has committed since the last call."""

    def unwatch(self) -> None:  # noqa: B027
        """Nobody will call `changed` for a while."""

    def damage(self) -> list[str]:
        """What the database's own check finds wrong with its pages and indexes."""
        return []

    def shrink(self) -> bool:
        """Give a few MiB of free space back to the file system. True if more is left."""
        return False

    def trim(self) -> None:  # noqa: B027
        """Apply and empty the write-ahead log, unless a reader is in the way."""

    @abstractmethod
    def scrub(self, *, wait: bool = True) -> None:
        """Remove from the files the keys that committed transactions have overwritten.

        Raises ReaderInTheWay or KeysRemain, after a few seconds if it is to `wait`.
        """

    def purge_salt(self) -> None:  # noqa: B027
        """Remove the copies that a server made of format 1's salt. Raises KeysRemain."""

    @abstractmethod
    def compact(self) -> None:
        """Rewrite the whole store. Raises StorageError if old bytes may remain in its files."""

    @abstractmethod
    def sizes(self) -> Sizes:
        """Bytes on disk."""

    @abstractmethod
    def close(self) -> None:
        """Release the connections. Later calls raise StoreClosed."""


class NewStore(Database):
    """A new store that nobody else sees until it is published. Closing it before leaves nothing.

    `open` raises Conflict if the place is taken. One thread uses it, and it is written once.
    """

    may_be_published = False
    """True from the moment at which an error no longer shows that the store did not appear."""

    @abstractmethod
    def publish(self) -> None:
        """Make the store appear, whole and durably. It never replaces another."""


def taken(name: object) -> Conflict:
    return Conflict(f"{name} exists already. A copy or a backup needs a new place.")
