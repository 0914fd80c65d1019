"""Every error that the store raises on purpose."""


class EbbstoreError(Exception):
    """The base of all of ebbstore's errors."""


class InvalidInput(EbbstoreError, ValueError, TypeError):
    """An argument has the wrong type or an impossible value."""


class LimitExceeded(EbbstoreError):
    """The input is past a limit. Nothing of it was kept."""


class NotFound(EbbstoreError, LookupError):
    """There is no such record, or it was erased."""


class Conflict(EbbstoreError):
    """The write contradicts what is already stored."""


class Stale(Conflict):
    """The conversation no longer has the revision that an `append` was made for."""


class Pinned(Conflict):
    """The conversation is under a legal hold."""


class StreamClosed(Conflict):
    """The stream has ended and takes no more writes."""


class Erased(EbbstoreError):
    """The conversation was erased, and its id cannot be used again."""


class LeaseLost(EbbstoreError):
    """The attempt no longer owns its submission."""


class AttemptErased(Erased, LeaseLost):
    """The attempt lost its submission because the conversation was erased."""


class AttemptStreamClosed(StreamClosed, LeaseLost):
    """The stream has ended because its attempt has."""


class ValueCorrupt(EbbstoreError):
    """Stored bytes are damaged."""


class ValueMissing(ValueCorrupt):
    """Bytes that should be stored are not there."""


class StoreCorrupt(EbbstoreError):
    """The log, a view or the database file is damaged."""


class UnsupportedFormat(EbbstoreError):
    """This is not an ebbstore store, or it comes from a newer version."""


class WrongKey(EbbstoreError):
    """The key is missing, or is not the store's. Nothing was changed."""


class StorageError(EbbstoreError):
    """The disk, the database server or the bucket failed."""


class ReadOnly(EbbstoreError):
    """A write was tried on a store opened with read_only=True."""


class StoreClosed(EbbstoreError):
    """The store was closed, or belongs to the process that this one was forked from."""


class WaitTimeout(EbbstoreError, TimeoutError):
    """What was awaited did not happen in time."""


class SignalTimeout(WaitTimeout):
    """It is recorded, so every later attempt meets it too."""


class StepInDoubt(EbbstoreError):
    """A step that may run only once was started, and has no result. It may have had its effect."""


class Suspended(BaseException):
    """Unwinds a handler whose submission now waits. Like a cancellation, it is no Exception."""
