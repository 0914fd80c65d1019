"""Rewrites the whole store."""

from ebbstore.application.progress import Progress
from ebbstore.application.values import sweeping
from ebbstore.application.values.uploads import Uploads
from ebbstore.domain.errors import StorageError
from ebbstore.infrastructure.commit.transactions import Transactions


def compact(transactions: Transactions, uploads: Uploads | None, progress: Progress) -> None:
    sweeping.sweep(transactions, progress=progress)
    progress("rewriting", 0, 0)
    transactions.database.compact()
    if transactions.database.keyring.is_keyed:  # without a key, the salt is no secret
        transactions.database.purge_salt()
    if uploads and (pending := uploads.delete_all_garbage()):
        raise StorageError(" ".join(("The database was compacted, but not the bucket.", *pending)))
