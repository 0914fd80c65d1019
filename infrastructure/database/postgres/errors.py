"""What PostgreSQL's error codes mean for the store."""

from ebbstore.domain.errors import EbbstoreError, StorageError, StoreCorrupt
from ebbstore.infrastructure.database.interface import REBUILD_OR_RESTORE

CANCELLED = "57014"
LOST = ("08", "57P", "40P01", "25P03")
_DAMAGED = ("3F000", "42P01", "42703", "23505")


class Disconnected(StorageError):
    """The transaction did not survive, through no fault of its own."""


class Unreachable(StorageError):
    """No connection could be made."""


class LockTimeout(StorageError):
    """The transaction stopped waiting for a lock."""


class Denied(StorageError):
    """The role lacks a right."""


# After these, a session is rolled back and used again. After any other error it is closed.
EXPECTED = {"55P03": LockTimeout, "42501": Denied}


def error_for(name: str, state: str, reason: str) -> EbbstoreError:
    if state in _DAMAGED:
        return StoreCorrupt(f"{name} is damaged ({reason}). {REBUILD_OR_RESTORE}")
    kind = EXPECTED.get(state, StorageError)
    if kind is Denied:
        reason += (
            ". Connect as the role that owns the store's tables, or grant this one the right. "
            "Every role needs USAGE on the schema."
        )
    return kind(f"{name}: {reason}")


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("ERROR:  ")
