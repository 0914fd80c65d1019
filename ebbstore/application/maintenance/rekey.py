"""Sets, changes or removes the host's key. Then every conversation's key is rotated."""

from collections.abc import Callable

from ebbstore.application.progress import Progress, silent
from ebbstore.application.retention import rotating
from ebbstore.application.retention.erasure import Erasure
from ebbstore.application.values.old_objects import OldObjects
from ebbstore.domain.errors import StorageError, StoreCorrupt
from ebbstore.infrastructure.commit import rotation
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database import keyring
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log, purges


def rekey(
    transactions: Transactions,
    erasure: Erasure,
    old_objects: OldObjects | None,
    key: bytes | None,
    progress: Progress,
    changed: Callable[[], None],
) -> None:
    """`changed` is called once the new key holds, even if an error follows."""

    def rewrap(sql: Connection) -> None:
        done, total = 0, keyring.count(sql)
        for count in sql.keyring.rekey(sql, key):
            progress("keys", done := done + count, total)
        rotation.leave(sql, (1, log.last_position(sql)))
        purges.add_whole_store(sql)

    if old_objects and key:
        old_objects.encrypt_all(silent)
        if old_objects.may_remain:
            raise StorageError(
                "The bucket has objects from format 1 that could not be encrypted, so the key was "
                "not changed. Run `ebbstore verify`, or `ebbstore adopt` if this is the original."
            )
    keys = transactions.database.keyring
    with keys.changing:
        transactions.maintain(rewrap)
        keys.is_keyed = key is not None
        changed()
        try:
            damaged = rotating.finish(transactions, progress)
            pending = erasure.scrub_files(wait=True)
        except StorageError as error:
            pending = (str(error),)
        if pending:
            raise StorageError(f"The key was changed, but the old one's rows remain. {pending[0]}")
        keys.keep_only(key)
        if damaged:
            raise StoreCorrupt(
                f"The key was changed, but the conversation with token {damaged[0]} is damaged, "
                "and keeps its own. Run `ebbstore verify`."
            )
    if key:
        try:
            transactions.database.purge_salt()
        except StorageError as error:
            raise StorageError(f"The key was changed. {error}") from None
